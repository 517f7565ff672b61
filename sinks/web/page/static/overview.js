// The first screen: four charts, and the table of nodes.

import { get } from "./api.js";
import { timeChart } from "./chart.js";
import { el, message, picker, put, searchBox } from "./dom.js";
import { nodeCards } from "./node.js";
import { covered } from "./selection.js";
import * as spell from "./spell.js";
import { table, withBar } from "./table.js";
import { go, link, remember, state } from "./url.js";

const ALLOCATORS = new Map([
  ["registered", "registered"],
  ["device", "whole device (NVML)"],
]);

function card(title, subtitle, ...content) {
  const about = el("p", { class: "subtitle", title: subtitle }, subtitle);
  return el("section", { class: "card chart" }, el("h2", null, title), about, content);
}

const absent = (text) => el("p", { class: "none" }, text);

function gpuCard({ gpu, since, close_up }, signal) {
  if (!gpu) return card("GPU busy", "", absent("No kernels or copies in this time."));
  const series = Object.entries(gpu.shares).map(([sort, values], n) => ({
    label: close_up && n > 0 ? `exposed ${sort}` : sort,
    tone: [1, 2, 3][n],
    values,
  }));
  const chart = timeChart({
    since: BigInt(since),
    edges: gpu.edges,
    series,
    format: spell.percent,
    stacked: true,
    least: 1,
    signal,
  });
  const mean = gpu.devices > 1 ? `Mean of ${spell.count(gpu.devices)} devices. ` : "";
  return close_up
    ? card(
        "GPU busy",
        `${mean}Busy for ${spell.duration(gpu.total / gpu.devices)}, ${spell.percent(gpu.total / gpu.lived)} of this time`,
        chart,
      )
    : card("GPU work, summed", `${mean}Overlapping streams count twice`, chart);
}

function memoryCard({ memory, since }, signal) {
  if (!memory)
    return card(
      "Memory in use",
      "",
      absent(
        "No totals of memory in this time. For allocations that came without one, run gputrail memory.",
      ),
    );
  const series = memory.lines.map(({ allocator, on_host, bytes }, n) => ({
    label:
      (ALLOCATORS.get(allocator) ?? `${allocator}, read each second`) + (on_host ? ", host" : ""),
    tone: [4, 1, 0, 2, 3][n % 5],
    values: bytes,
  }));
  const chart = timeChart({
    since: BigInt(since),
    edges: memory.edges,
    series,
    format: spell.bytes,
    least: 4,
    signal,
  });
  return card("Memory in use", "Peak of the fullest process and device", chart);
}

function columns(nodes) {
  const most = nodes.reduce((most, node) => Math.max(most, node.total), 0);
  const time = (key, title) => ({ key, heading: key, title, cell: spell.duration });
  const nameCell = (name, node) => el("span", { title: node.name }, name);
  return [
    {
      key: "name",
      heading: "name",
      isText: true,
      class: "wide",
      value: spell.nodeName,
      cell: nameCell,
    },
    { key: "kind", heading: "kind", isText: true, class: "muted" },
    { key: "count", heading: "count", cell: spell.count },
    {
      ...time("total", "The time of all executions"),
      cell: (ns) => withBar(spell.duration(ns), ns / most),
    },
    time("self", "The part in which no range inside it ran"),
    time("avg", "The mean"),
    time("p50", "The median, within 2%"),
    time("p99", "The 99th percentile, within 2%"),
    time("max", "The longest execution"),
    nodes.some((node) => node.allocated) && {
      key: "allocated",
      heading: "allocated",
      title: "Over all executions, freed or not",
      cell: spell.bytes,
    },
    nodes.some((node) => node.errors) && { key: "errors", heading: "errors", cell: spell.count },
  ].filter(Boolean);
}

/** The node that the URL names, or else the heaviest range that ran often enough for a chart. */
function chosenNode(nodes) {
  const { kind, name } = state();
  const often = nodes.filter((node) => node.count >= 20);
  const named = nodes.find((node) => node.kind === kind && node.name === name);
  return named ?? often.find((node) => node.kind === "range") ?? often[0] ?? nodes[0];
}

function noData(found) {
  const all = el("a", link({ last: "all", since: null, until: null }), "Show all the data");
  return message("Nothing ran in this time", covered(found), all);
}

export async function overview({ scope, signal }) {
  const found = await get("overview", scope, signal);
  const { nodes } = found;
  if (nodes.length === 0 && !found.memory && !found.gpu) return { element: noData(found) };

  let chosen = chosenNode(nodes);
  const cards = nodeCards(scope, signal);
  const list = table({
    label: "Nodes",
    columns: columns(nodes),
    sort: state().sort ?? "-total",
    onsort: (sort) => remember({ sort }),
    isChosen: (node) => node === chosen,
    empty: "No node matches.",
    onchoose: ({ kind, name }) => {
      go({ kind, name });
      cards.details.scrollIntoView({ block: "nearest", behavior: "smooth" });
    },
  });
  const tally = el("span", { class: "muted" });
  const filter = (changes) => {
    remember(changes);
    const [only, words] = [state().only, (state().find ?? "").toLowerCase()];
    const rows = nodes.filter(
      (node) => (only ?? node.kind) === node.kind && node.name.toLowerCase().includes(words),
    );
    list.setRows(rows);
    const part = rows.length < nodes.length ? `${spell.count(rows.length)} of ` : "";
    put(
      tally,
      part,
      spell.count(nodes.length),
      found.has_more && " with the most time; there are more",
    );
  };
  const kinds = [...new Set([...nodes.map((node) => node.kind), state().only ?? []].flat())].sort();
  const bar = el(
    "div",
    { class: "bar" },
    el("h2", null, "Nodes"),
    tally,
    el("span", { class: "gap" }),
    picker(
      "Kind",
      [[undefined, "All kinds"], ...kinds.map((kind) => [kind, kind])],
      state().only,
      (only) => filter({ only }),
    ),
    searchBox("Filter by name", state().find, (find) => filter({ find: find || null })),
  );
  filter({});

  const processes = spell.plural(found.processes, "process", "processes");
  const element = el(
    "div",
    { class: "overview" },
    el(
      "p",
      { class: "covered" },
      `${covered(found)} · ${processes}`,
      el("span", null, "Drag across a chart to zoom in"),
    ),
    el(
      "div",
      { class: "charts" },
      cards.throughput,
      cards.percentiles,
      gpuCard(found, signal),
      memoryCard(found, signal),
    ),
    el("section", { class: "card nodes" }, bar, list.element),
    cards.details,
  );
  await cards.show(chosen);
  const update = () => {
    if (chosen === (chosen = chosenNode(nodes))) return;
    list.markChosen();
    cards.show(chosen);
  };
  return { element, update };
}
