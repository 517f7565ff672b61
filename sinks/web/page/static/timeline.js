// The timeline's screen.

import { get } from "./api.js";
import { el, message, picker, searchBox } from "./dom.js";
import { listen } from "./gestures.js";
import { startOf } from "./lanes.js";
import * as spell from "./spell.js";
import { NO_PLACE, go, instant, link, remember, state } from "./url.js";
import { Viewport } from "./viewport.js";

const MOST_PROCESSES_AT_ONCE = 8;

function placeInUrl() {
  const [from, to] = [instant(state().from), instant(state().to)];
  return from != null && to != null && from < to ? [from, to] : null;
}

function toolbar(line, processes, process) {
  const isMixed =
    new Set(processes.map(({ service, version }) => `${service} ${version}`)).size > 1;
  const options = processes.map((each) => [
    each.process,
    [isMixed && each.service, isMixed && each.version, spell.processName(each)]
      .filter(Boolean)
      .join(" · "),
  ]);
  const all = processes.length > MOST_PROCESSES_AT_ONCE ? "all" : undefined;
  const choose = (value) => go({ process: value, at: null });
  const box = searchBox("Highlight by name", state().find, (text) => {
    remember({ find: text || null });
    line.search(text);
  });
  box.onkeydown = (key) => key.key === "Enter" && line.nextMatch();
  const button = (text, title, onclick) =>
    el("button", { title, "aria-label": title, onclick }, text);
  return el(
    "div",
    { class: "bar" },
    processes.length > 1 &&
      picker("Process", [[all, `All ${processes.length}`], ...options], process ?? all, choose),
    el(
      "div",
      { class: "switch" },
      button("−", "Zoom out (S)", () => line.zoom(2)),
      button("+", "Zoom in (W)", () => line.zoom(0.5)),
      button("Fit", "Fit all (0)", () => line.fit(null)),
    ),
    line.tally,
    el("span", { class: "gap" }),
    box,
  );
}

export async function timeline({ scope, signal }) {
  const place = placeInUrl();
  // A slow execution may reach past the chosen time.
  if (place)
    scope = {
      ...scope,
      since: place[0] < scope.since ? place[0] : scope.since,
      until: place[1] > scope.until ? place[1] : scope.until,
    };
  const processes = await get("processes", scope, signal);
  if (processes.length === 0) {
    const all = el(
      "a",
      link({ ...NO_PLACE, last: "all", since: null, until: null }),
      "Show all the data",
    );
    return { element: message("Nothing ran in this time", all) };
  }
  const usual = processes.length > MOST_PROCESSES_AT_ONCE ? processes[0].process : undefined;
  const process = state().process === "all" ? undefined : (state().process ?? usual);
  const line = new Viewport({ ...scope, process }, processes, signal);
  const at = startOf(state().event) ?? instant(state().at);
  const isAtInView = at != null && (place == null || (place[0] <= at && at < place[1]));
  await line.load(isAtInView ? at : place && (place[0] + place[1]) / 2n);

  const showPlace = () => line.show(...(placeInUrl()?.map(line.offset) ?? line.extent()));
  const update = () => {
    showPlace();
    line.markFromUrl();
    line.settle();
  };
  const shown = () => {
    const { lanes, view } = line;
    const { kind, name, event } = state();
    const isNamed = (each) => lanes.nodeOf(each).kind === kind && lanes.nodeOf(each).name === name;
    if (view.chosen != null) line.reveal(view.chosen);
    else if (isAtInView && event == null) line.jump(lanes.find(at, isNamed));
  };
  showPlace();
  listen(line);
  const covered = `${spell.stretch(scope.since, scope.until)} ${spell.zone(scope.since)}`;
  const element = el(
    "div",
    { class: "filling" },
    el("p", { class: "covered" }, covered, el("span", null, "Wheel to zoom, drag to pan")),
    el(
      "section",
      { class: "card timeline" },
      toolbar(line, processes, process),
      line.holder,
      line.panel,
    ),
  );
  return { element, update, shown };
}
