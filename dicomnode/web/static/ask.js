// Requests to the node.
import { forgetViews } from "./views.js";

const GIVE_UP_MS = 60000;

// `why` is "refresh" where no person asked, so that sessions still end.
// The error of a request that the node refused has its `status`.
export async function ask(address, why = "person") {
  const options = { headers: { "X-Script": why }, signal: AbortSignal.timeout(GIVE_UP_MS) };
  const reply = await fetch(address, options).catch(() => {
    throw new Error("The node does not answer.");
  });
  if (reply.status === 401) {
    document.body.replaceChildren();
    forgetViews();
    // This leads to the login, and from there back to this page.
    location.replace(location.href);
  }
  if (!reply.ok) throw Object.assign(new Error(await reply.text()), { status: reply.status });
  return reply;
}
