// Requests. URLs are relative, so the page works behind a path prefix.

import { query } from "./url.js";

export async function request(path, options) {
  let reply;
  try {
    reply = await fetch(path, options);
  } catch (error) {
    if (options.signal?.aborted) throw error;
    throw new Error("The server does not answer. Is gputrail serve still running?");
  }
  if (reply.ok) return reply;
  const said = await reply.json().catch(() => ({}));
  const text = said.error ?? `The server answered ${reply.status}. Check the page's address.`;
  throw new Error(text[0].toUpperCase() + text.slice(1));
}

export async function get(route, parameters, signal) {
  return (await request(`api/page/${route}?${query(parameters)}`, { signal })).json();
}
