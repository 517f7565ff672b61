// Two versions of a service, node by node.

import { get } from "./api.js";
import { el, failure, message, picker, searchBox } from "./dom.js";
import { matching } from "./selection.js";
import * as spell from "./spell.js";
import { table, withBar } from "./table.js";
import { NO_PLACE, go, link, remember, state } from "./url.js";

const BASES = [
  [undefined, "automatic"],
  ["step", "step"],
  ["second", "second"],
  ["process", "process"],
];

function verdict(change, node) {
  const evidence =
    Math.abs(node.from_speed_ns) > Math.abs(node.from_calls_ns)
      ? node.speed_evidence
      : node.calls_evidence;
  const isBetter = ["faster", "called less", "gone"].includes(change);
  const tone = change === "noise" ? "" : isBetter ? "better" : "worse";
  const doubts = [
    node.evidence === "weak" && " (weak)",
    change !== "noise" && evidence === "noise" && " + noise",
  ];
  return el("span", { class: `badge ${tone} ${node.evidence ?? ""}` }, change, doubts);
}

function columns(nodes, a, b) {
  const most = nodes.reduce((most, node) => Math.max(most, Math.abs(node.added_ns)), 0);
  const nameCell = (text, { kind, name, b_count }) => {
    const changes = {
      ...NO_PLACE,
      view: "overview",
      version: b_count ? b : a,
      kind,
      name,
      last: "all",
      since: null,
      until: null,
    };
    return el("a", { ...link(changes), title: name }, text);
  };
  const added = (ns, node) =>
    withBar(spell.signed(ns), Math.abs(ns) / most, node.change === "noise" ? 5 : ns > 0 ? 3 : 1);
  return [
    { key: "change", heading: "change", isText: true, cell: verdict },
    {
      key: "name",
      heading: "name",
      isText: true,
      class: "wide",
      value: spell.nodeName,
      cell: nameCell,
    },
    { key: "kind", heading: "kind", isText: true, class: "muted" },
    { key: "added_ns", heading: "added", title: "B's time less A's", cell: added },
    {
      key: "from_speed_ns",
      heading: "from speed",
      title: "The part from each call's time",
      cell: spell.signed,
    },
    {
      key: "from_calls_ns",
      heading: "from calls",
      title: "The part from the number of calls",
      cell: spell.signed,
    },
    { key: "a_calls", heading: "calls A", cell: spell.number },
    { key: "b_calls", heading: "calls B", cell: spell.number },
    { key: "a_avg_ns", heading: "avg A", cell: spell.duration },
    { key: "b_avg_ns", heading: "avg B", cell: spell.duration },
  ];
}

function results({ nodes, summary }, a, b) {
  const changed = nodes.filter((node) => node.change !== "noise");
  const empty = changed.length > 0 ? "No node matches." : "No change stands out from the noise.";
  const list = table({ label: "Changes", columns: columns(nodes, a, b), sort: "-added_ns", empty });
  const noise = el("input", {
    type: "checkbox",
    checked: state().noise != null,
    onchange: () => filter({ noise: noise.checked ? 1 : null }),
  });
  const filter = (changes) => {
    remember(changes);
    const words = (state().find ?? "").toLowerCase();
    list.setRows(
      (noise.checked ? nodes : changed).filter((node) => node.name.toLowerCase().includes(words)),
    );
  };
  filter({});
  const clear = changed.filter((node) => node.evidence === "clear").length;
  const tally = `${spell.plural(clear, "clear change")} and ${spell.count(changed.length - clear)} weak, of ${spell.plural(nodes.length, "node")}`;
  const tools = [
    el("label", { class: "check" }, noise, "Show noise"),
    searchBox("Filter by name", state().find, (find) => filter({ find: find || null })),
  ];
  return {
    about: `${tally} · ${summary[0].toUpperCase()}${summary.slice(1)}`,
    tools,
    body: list.element,
  };
}

export async function diff({ sources, signal }) {
  const { service, version, per } = state();
  if (service == null)
    return { element: message("Choose a service", "A diff compares two versions of one service.") };
  const versions = matching(sources, service)
    .map((source) => source.version)
    .filter(Boolean);
  if (versions.length < 2) {
    const how = el("pre", null, "gputrail run --service trainer --version v2 -- python train.py");
    const element = message(
      "A diff needs two versions",
      `This service has ${versions.length ? "one" : "none"}. Record or import another.`,
    );
    element.append(how);
    return { element };
  }
  const newer = versions.includes(version) && version !== versions.at(-1) ? version : versions[0];
  const b = versions.includes(state().b) ? state().b : newer;
  const a = versions.includes(state().a)
    ? state().a
    : (versions[versions.indexOf(b) + 1] ?? versions[0]);
  const options = versions.map((each) => [each, each]);

  let found;
  try {
    found = results(await get("diff", { service, a, b, per }, signal), a, b);
  } catch (error) {
    found = { about: "", body: failure(error) };
  }
  const bar = el(
    "div",
    { class: "bar" },
    picker("A, before", options, a, (value) => go({ a: value, b })),
    el("button", { title: "Swap", "aria-label": "Swap", onclick: () => go({ a: b, b: a }) }, "⇄"),
    picker("B, after", options, b, (value) => go({ a, b: value })),
    picker("Per", BASES, per, (value) => go({ per: value })),
    el("span", { class: "gap" }),
    found.tools,
  );
  const card = el("section", { class: "card" }, bar, found.body);
  return {
    element: el("div", { class: "filling" }, el("p", { class: "covered" }, found.about), card),
  };
}
