// What every page does: keep itself up to date, confirm actions, and start its viewer.
import { ask } from "./ask.js";
import { startViewer } from "./viewer.js";

const LIVE_MS = 1500;
const STILL_MS = 15000;

// A part with `data-live` is replaced when that value changes or, if it is empty, its content.
const version = (part) => part.dataset.live || part.innerHTML;
const liveParts = () => [...document.querySelectorAll("[data-live]")];
const versions = new Map(liveParts().map((part) => [part.id, version(part)]));
const interval = versions.size ? LIVE_MS : STILL_MS;

function startViewers(within) {
  within.querySelectorAll("[data-scene]").forEach(startViewer);
}

async function update() {
  const reply = await ask(location.href, "refresh");
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  for (const next of fresh.querySelectorAll("[data-live]")) {
    if (version(next) === versions.get(next.id)) continue;
    versions.set(next.id, version(next));
    const copy = document.importNode(next, true);
    document.getElementById(next.id).replaceWith(copy);
    startViewers(copy);
  }
}

async function refresh() {
  let answered = true;
  try {
    await (versions.size && !document.hidden ? update() : ask("/session", "refresh"));
  } catch {
    answered = false;
  }
  const banner = document.getElementById("offline");
  if (banner) banner.hidden = answered;
  setTimeout(refresh, interval);
}

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
document.addEventListener("change", (event) => {
  if ("submit" in event.target.dataset) event.target.form.submit();
});
// The Back button must not bring a patient back from memory after a logout.
addEventListener("pageshow", (event) => event.persisted && location.reload());

startViewers(document);
setTimeout(refresh, interval);
