// The server renders the pages. This keeps them current, in Airflow's theme and in the reader's time zone.
"use strict";

const framed = window.parent !== window;

function followTheme() {
  const airflow = parent.document.documentElement;
  const copy = () => {
    document.documentElement.dataset.theme = airflow.classList.contains("dark") ? "dark" : "light";
  };
  new MutationObserver(copy).observe(airflow, { attributeFilter: ["class"] });
  copy();
}

// Airflow's frame may not load another page into the window, so Airflow's own router is asked.
function openInAirflow(event) {
  const link = event.target.closest("a[data-airflow]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  parent.history.pushState(null, "", link.href);
  parent.dispatchEvent(new PopStateEvent("popstate"));
}

// Airflow's own address names the chosen pass of a task loop, but Airflow does not pass that on to the frame.
function followPass() {
  const chosen = new URLSearchParams(parent.location.search);
  const wanted = new URL(location.href);
  const names = ["region_id", "region_index"];
  if (names.every((name) => chosen.get(name) === wanted.searchParams.get(name))) {
    setTimeout(followPass, 250);
    return;
  }
  for (const name of names) {
    if (chosen.has(name)) wanted.searchParams.set(name, chosen.get(name));
    else wanted.searchParams.delete(name);
  }
  document.documentElement.hidden = true;
  location.replace(wanted);
}

function showTimes(main) {
  // Airflow keeps the chosen zone here. The Swedish format is the ISO one, as in the rest of its UI.
  const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
  for (const time of main.querySelectorAll("time")) {
    const text = new Date(time.dateTime).toLocaleString("sv", { timeZone });
    if (time.textContent !== text) time.textContent = text;
  }
}

// The reader opens and closes a <details>, so that attribute is never taken from the server.
function copyAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

// Each fresh child paired with the old one of the same id. Without an id it gets the next one of its kind.
function pairChildren(old, fresh) {
  const key = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const unpaired = new Map();
  for (const node of old.childNodes) {
    if (!unpaired.has(key(node))) unpaired.set(key(node), []);
    unpaired.get(key(node)).push(node);
  }
  return [...fresh.childNodes].map((node) => ({ kept: unpaired.get(key(node))?.shift(), node }));
}

// Elements are changed in place, so that focus, scrolling, selections, ticks and typed text all survive.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-kept") || old.isEqualNode(fresh)) return;
  copyAttributes(old, fresh);
  const pairs = pairChildren(old, fresh);
  const staying = new Set(pairs.map(({ kept }) => kept));
  for (const node of [...old.childNodes]) if (!staying.has(node)) node.remove();
  let place = old.firstChild;
  for (const { kept, node } of pairs) {
    if (kept) update(kept, node);
    if (kept === place) place = place.nextSibling;
    else old.insertBefore(kept ?? node, place);
  }
}

function merge(main, fresh) {
  const focused = document.activeElement;
  showTimes(fresh);
  update(main, fresh);
  // An element loses the focus when its row moves.
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  document.dispatchEvent(new Event("refreshed"));
}

async function refresh(main) {
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(60_000) });
    if (!response.ok) {
      throw new Error(response.status === 401 ? "log in again" : `Airflow answers ${response.status}`);
    }
    merge(main, new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main"));
    stale.hidden = true;
  } catch (error) {
    stale.textContent = `This page is not being updated: ${error.message}.`;
    stale.hidden = false;
  }
}

if (framed) {
  followTheme();
  document.addEventListener("click", openInAirflow);
  if (location.pathname.endsWith("/job")) followPass();
}

document.addEventListener("DOMContentLoaded", async () => {
  const main = document.querySelector("main");
  showTimes(main);
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, main.dataset.refresh * 1000));
    if (!document.hidden) await refresh(main);
  }
});
