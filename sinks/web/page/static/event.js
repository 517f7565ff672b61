// The panel below the timeline: all that is known of the chosen event.

import { get } from "./api.js";
import { el, facts, failure, put } from "./dom.js";
import * as spell from "./spell.js";
import { link } from "./url.js";

export function lengthOf(lanes, event) {
  if (lanes.duration[event] < 0) return "an instant";
  return (
    spell.duration(lanes.duration[event]) +
    (lanes.nodeOf(event).unfinished ? ", and never ended" : "")
  );
}

function ties(lanes, event, tied, jump) {
  const call = lanes.launch[event];
  const to = (other, text) => el("button", { class: "link", onclick: () => jump(other) }, text);
  if (call >= 0) {
    const wait = lanes.start[event] - lanes.start[call];
    const when = `, ${spell.duration(Math.abs(wait))} ${wait < 0 ? "later, by the host's clock" : "earlier"}`;
    return ["launched by", [to(call, lanes.nodeOf(call).label), when]];
  }
  if (tied.length === 0) return [];
  const time = tied.reduce((sum, work) => sum + lanes.end[work] - lanes.start[work], 0);
  const what =
    tied.length === 1
      ? lanes.nodeOf(tied[0]).label
      : `${spell.count(tied.length)} kernels and copies`;
  return [
    "launched",
    [
      to(tied[0], what),
      `, ${spell.duration(time)} on the GPU${lanes.isPart ? " among the loaded events" : ""}`,
    ],
  ];
}

export async function showEvent(panel, lanes, event, tied, jump, signal) {
  const [node, track] = [lanes.nodeOf(event), lanes.trackOf(event)];
  const start = lanes.origin + BigInt(lanes.start[event]);
  const isNode = lanes.duration[event] >= 0 && !node.unfinished;
  const fill = (more = {}, trouble = null) =>
    put(
      panel,
      el(
        "div",
        { class: "trail" },
        el("h2", { title: node.name }, spell.nodeName(node)),
        isNode &&
          el(
            "a",
            link({ view: "overview", kind: node.kind, name: node.name }),
            "Histogram and slowest",
          ),
      ),
      facts([
        [node.kind, lengthOf(lanes, event)],
        ["self", node.kind === "range" && more.self != null ? spell.duration(more.self) : null],
        ["start", spell.instant(start, 9)],
        ["step", more.step],
        ties(lanes, event, tied, jump),
        ["path", more.path],
        ["bytes", more.bytes ? spell.bytes(more.bytes) : null],
        ["flops", more.flops],
        ["grid", more.grid?.join(" × ")],
        ["block", more.block?.join(" × ")],
        ["error", more.status === "error" ? (more.status_message ?? "yes") : null],
        ["attributes", more.attributes],
      ]),
      trouble,
    );
  fill();
  const { process, number } = track;
  const asked = {
    process,
    number,
    kind: node.kind,
    name: node.name,
    start,
    duration: lanes.duration[event],
  };
  try {
    fill((await get("event", asked, signal)) ?? {});
  } catch (error) {
    if (!signal.aborted) fill({}, failure(error));
  }
}
