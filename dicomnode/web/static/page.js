// What every page does: keep itself up to date, confirm actions, and start its viewer.
import { ask } from "./ask.js";
import { startViewer } from "./viewer.js";
import { forgetViews } from "./views.js";

const LIVE_MS = 1500;
const STILL_MS = 15000;
// Without an answer in this time, the page says that it may be out of date.
const LATE_MS = 5000;
// A page that is slow to make is asked for less often, so that it takes this share of the node.
const BUSY_SHARE = 0.1;

// A part with `data-live` is replaced when that value changes or, if it is empty, its content.
const version = (part) => part.dataset.live || part.innerHTML;
const liveParts = (page) => [...page.querySelectorAll("[data-live]")];
const versions = new Map(liveParts(document).map((part) => [part.id, version(part)]));
const staleBanner = document.getElementById("stale");
let answeredAt = new Date();
let timer = null;

function start(within) {
  within.querySelectorAll("[data-scene]").forEach(startViewer);
  within.querySelectorAll("[data-fill]").forEach(fill);
}

async function fill(part) {
  try {
    part.innerHTML = await (await ask(part.dataset.fill)).text();
  } catch (error) {
    part.textContent = `The volumes cannot be shown. ${error.message}`;
  }
}

async function update() {
  const reply = await ask(location.href, "refresh");
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  for (const next of liveParts(fresh)) {
    if (version(next) === versions.get(next.id)) continue;
    versions.set(next.id, version(next));
    const copy = document.importNode(next, true);
    document.getElementById(next.id).replaceWith(copy);
    start(copy);
  }
}

function showStale(why) {
  const since = answeredAt.toLocaleTimeString("en-GB");
  staleBanner.textContent = why ? `${why} What you see is from ${since}, and may be out of date.` : "";
  staleBanner.hidden = !why;
  document.body.classList.toggle("stale", Boolean(why));
}

async function refresh() {
  timer = null;
  const began = performance.now();
  const late = setTimeout(() => showStale("The node does not answer."), LATE_MS);
  let waitMs = LIVE_MS;
  try {
    if (versions.size && !document.hidden) {
      await update();
      answeredAt = new Date();
      const tookMs = performance.now() - began;
      waitMs = Math.min(Math.max(tookMs / BUSY_SHARE, LIVE_MS), STILL_MS);
    } else {
      await ask("/session", "refresh");
      waitMs = STILL_MS;
    }
    showStale(null);
  } catch (error) {
    // What the page showed has been deleted.
    if (error.status === 404) location.reload();
    showStale(error.message);
  }
  clearTimeout(late);
  timer = setTimeout(refresh, waitMs);
}

document.addEventListener("visibilitychange", () => {
  if (document.hidden || timer === null) return;
  clearTimeout(timer);
  refresh();
});
document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
  if (event.target.id === "logout") forgetViews();
});
document.addEventListener("change", (event) => {
  if ("submit" in event.target.dataset) event.target.form.submit();
});
// The Back button must not bring a patient back from memory after a logout.
addEventListener("pageshow", (event) => event.persisted && location.reload());

start(document);
timer = setTimeout(refresh, versions.size ? LIVE_MS : STILL_MS);
