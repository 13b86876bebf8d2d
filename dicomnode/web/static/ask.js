// A request to the node. `why` is "refresh" where no person asked, so that sessions still end.
export async function ask(address, why = "person") {
  const reply = await fetch(address, { headers: { "X-Script": why } });
  if (reply.status === 401) {
    document.body.replaceChildren();
    location.replace("/login");
  }
  if (!reply.ok) throw new Error(await reply.text());
  return reply;
}
