// Keeps the list as the reader left it: its address, the ticks of all pages, the scrolling and the focus.
// Airflow makes a new frame at each visit, so they are kept in the session storage of the browser's tab.
"use strict";

const STORAGE_KEY = `airflow-mpi:${location.pathname}`;
const MAX_VIEWS = 20;
const remembered = { query: "?search=", ticks: [], views: [], ...JSON.parse(sessionStorage.getItem(STORAGE_KEY)) };

function remember(change) {
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify(Object.assign(remembered, change)));
}

// Links spell the same filter, order and page in several ways.
function viewName(query) {
  const given = new URLSearchParams(query);
  const isActive = given.get("active")?.toLowerCase() === "true";
  return JSON.stringify([given.get("search") ?? "", isActive, given.get("sort") ?? "", given.get("page") ?? "1"]);
}

function rememberView() {
  const name = viewName(location.search);
  const view = { name, top: scrollY, left: document.getElementById("jobs").scrollLeft };
  remember({ views: [...remembered.views.filter((each) => each.name !== name), view].slice(-MAX_VIEWS) });
}

function restoreView() {
  const view = remembered.views.find((each) => each.name === viewName(location.search));
  if (view) {
    scrollTo(0, view.top);
    document.getElementById("jobs").scrollLeft = view.left;
  }
  document.getElementById(remembered.focus)?.focus({ preventScroll: true });
}

function showTicks() {
  for (const box of document.querySelectorAll("[name=job]")) box.checked = remembered.ticks.includes(box.value);
  const untick = document.getElementById("untick");
  untick.hidden = remembered.ticks.length === 0;
  untick.textContent = `Untick ${remembered.ticks.length}`;
}

function setTicks(ticks) {
  remember({ ticks });
  showTicks();
}

function noteTick({ target }) {
  if (target.name !== "job") return;
  const others = remembered.ticks.filter((tick) => tick !== target.value);
  setTicks(target.checked ? [...others, target.value] : others);
}

// The form holds only this page's boxes. The server takes at most 50 jobs.
function sendAllTicks({ formData }) {
  formData.delete("job");
  for (const tick of remembered.ticks.slice(0, 50)) formData.append("job", tick);
}

function start() {
  remember({ query: location.search });
  showTicks();
  restoreView();
  document.addEventListener("scroll", rememberView, { capture: true });
  document.addEventListener("focusin", ({ target }) => remember({ focus: target.id }));
  document.addEventListener("change", noteTick);
  document.addEventListener("refreshed", showTicks);
  document.getElementById("untick").addEventListener("click", () => setTicks([]));
  document.getElementById("chosen").addEventListener("formdata", sendAllTicks);
}

// Airflow's side bar and the comparison open the list without a query, which means "as it was left".
if (!location.search && viewName(remembered.query) !== viewName("")) {
  document.documentElement.hidden = true;
  location.replace(remembered.query);
} else {
  // Going back to this entry of the history must not lead on to a later view.
  if (!location.search) history.replaceState(null, "", "?search=");
  document.addEventListener("DOMContentLoaded", start);
}
