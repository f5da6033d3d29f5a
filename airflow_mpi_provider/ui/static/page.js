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

function showTimes() {
  // Airflow keeps the chosen zone here. The Swedish format is the ISO one, as in the rest of its UI.
  const timeZone = JSON.parse(localStorage.getItem("timezone")) ?? undefined;
  for (const time of document.querySelectorAll("time")) {
    const text = new Date(time.dateTime).toLocaleString("sv", { timeZone });
    if (time.textContent !== text) time.textContent = text;
  }
}

// The HTML of each part of the page, as the server sent it.
const served = new WeakMap();

// Only parts that changed are replaced, so that selections, scrolling and typed text survive.
function merge(main, fresh) {
  const parts = [...fresh.children].map((part) => {
    const old = document.getElementById(part.id);
    if (served.get(old) === part.outerHTML) return old;
    served.set(part, part.outerHTML);
    if (old?.open) part.open = true;
    const chosen = [...(old?.querySelectorAll("[name=job]:checked") ?? [])].map((box) => box.value);
    for (const box of part.querySelectorAll("[name=job]")) box.checked = chosen.includes(box.value);
    return part;
  });
  for (const old of [...main.children]) if (!parts.includes(old)) old.remove();
  parts.forEach((part, index) => {
    if (main.children[index] !== part) main.insertBefore(part, main.children[index] ?? null);
  });
  main.dataset.refresh = fresh.dataset.refresh;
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
  for (const part of main.children) served.set(part, part.outerHTML);
  for (;;) {
    showTimes();
    await new Promise((resolve) => setTimeout(resolve, main.dataset.refresh * 1000));
    if (!document.hidden) await refresh(main);
  }
});
