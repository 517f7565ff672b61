// The timeline's screen: what is loaded, what is in view, and the mouse and keys that move it.

import { get } from "./api.js";
import { el, failure, hideTip, isShortcut, message, picker, put, searchBox, showTip, whenResized } from "./dom.js";
import { lengthOf, showEvent } from "./event.js";
import { LANE, Lanes } from "./lanes.js";
import { RULER, gutterOf, paint } from "./paint.js";
import * as spell from "./spell.js";
import { NO_PLACE, go, instant, link, remember, state } from "./url.js";

const MOST_PROCESSES_AT_ONCE = 8;
const SHORTEST_VIEW_NS = 10;
const SETTLE_MS = 250;

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

class Timeline {
  canvas = el("canvas", { tabindex: 0, role: "application", "aria-label": "Timeline" });
  holder = el("div", { class: "canvas" }, this.canvas);
  panel = el("div", { class: "status", "aria-live": "polite" });
  tally = el("span", { class: "muted" });
  view = { scroll: 0, chosen: null, hovered: null, tied: [], matches: null };
  folds = new Map();
  loading = new AbortController();
  describing = new AbortController();

  constructor(scope, processes, signal) {
    Object.assign(this, { scope, processes, signal });
    whenResized(this.holder, signal, () => this.draw());
    this.listen();
  }

  offset = (ns) => Number(ns - this.lanes.origin);
  instant = (offset) => this.lanes.origin + BigInt(Math.round(offset));

  /** Load the events around a moment, and keep the same time in view. */
  async load(around) {
    this.loading.abort();
    this.loading = new AbortController();
    const signal = AbortSignal.any([this.signal, this.loading.signal]);
    const found = await get("timeline", { ...this.scope, around }, signal);
    const [before, view] = [this.lanes, this.view];
    const chosen = view.chosen != null && { start: this.instant(before.start[view.chosen]), ...before.nodeOf(view.chosen) };
    this.lanes = new Lanes(found, this.processes, this.folds);
    this.around = around ?? this.scope.until;
    this.isCut = found.is_cut;
    const shift = before ? this.offset(before.origin) : 0;
    const bounds = [this.offset(this.scope.since), this.offset(this.scope.until)];
    Object.assign(view, { from: view.from + shift, to: view.to + shift, bounds, zero: bounds[0], hovered: null });
    this.search(state().find ?? "");
    this.choose(chosen ? this.find(chosen) : null);
  }

  find({ start, kind, name }) {
    const [lanes, offset] = [this.lanes, this.offset(start)];
    const found = lanes.start.findIndex(
      (time, event) => time === offset && lanes.nodeOf(event).kind === kind && lanes.nodeOf(event).name === name,
    );
    return found < 0 ? null : found;
  }

  show(from, to) {
    const [first, last] = this.view.bounds;
    const margin = (last - first) * 0.01 + SHORTEST_VIEW_NS;
    const length = clamp(to - from, SHORTEST_VIEW_NS, last - first + 2 * margin);
    this.view.from = clamp((from + to - length) / 2, first - margin, last + margin - length);
    this.view.to = this.view.from + length;
    this.redraw();
  }

  /** After the user has moved the view. */
  move(from, to) {
    this.show(from, to);
    clearTimeout(this.settling);
    this.settling = setTimeout(() => this.signal.aborted || this.settle(), SETTLE_MS);
  }

  async settle() {
    const { lanes, view } = this;
    const [from, to] = [Math.max(view.from, view.bounds[0]), Math.min(view.to, view.bounds[1])];
    remember({ from: this.instant(from), to: this.instant(to) });
    const middle = this.instant((from + to) / 2);
    const hasMoved = Math.abs(Number(middle - this.around)) > lanes.loaded / 8;
    if ((from >= 0 && to <= lanes.loaded) || !hasMoved) return;
    this.holder.ariaBusy = "true";
    try {
      await this.load(middle);
    } catch (error) {
      if (error.name === "AbortError") return;
      put(this.panel, failure(error));
    }
    this.holder.ariaBusy = "false";
  }

  zoom(factor, around = (this.view.from + this.view.to) / 2) {
    const { from, to } = this.view;
    factor = Math.max(factor, SHORTEST_VIEW_NS / (to - from));
    this.move(around - (around - from) * factor, around + (to - around) * factor);
  }

  pan(share) {
    const by = (this.view.to - this.view.from) * share;
    this.move(this.view.from + by, this.view.to + by);
  }

  scrollBy(pixels) {
    this.view.scroll += pixels;
    this.redraw();
  }

  /** The loaded events' own time, which can be a small part of the selection. */
  extent() {
    const { start, end, loaded, count } = this.lanes;
    if (count === 0) return [0, loaded];
    const [from, to] = [Math.max(0, start[0]), Math.min(loaded, end.reduce((a, b) => Math.max(a, b)))];
    return [from, to];
  }

  fit(event) {
    if (event == null) return this.move(...this.extent());
    const [from, to] = [this.lanes.start[event], this.lanes.end[event]];
    const margin = (to - from || 1e5) / 4;
    this.move(from - margin, to + margin);
  }

  choose(event) {
    this.describing.abort();
    this.describing = new AbortController();
    this.view.chosen = event;
    this.view.tied = event == null ? [] : this.lanes.tiedWork(event);
    const signal = AbortSignal.any([this.signal, this.describing.signal]);
    const hint = "Click an event for its details, and to tie launches to their kernels.";
    if (event == null) put(this.panel, el("p", { class: "muted" }, hint));
    else showEvent(this.panel, this.lanes, event, this.view.tied, (other) => this.jump(other), signal);
    this.redraw();
  }

  /** Choose an event, and bring it into view. */
  jump(event) {
    if (event == null) return;
    const { lanes, view } = this;
    const track = lanes.trackOf(event);
    if (lanes.lane[event] >= track.shown) lanes.fold(track, false);
    const top = lanes.topOf(event);
    view.scroll = clamp(view.scroll, top + 3 * LANE + RULER - this.holder.clientHeight, top - LANE);
    if (lanes.end[event] < view.from || lanes.start[event] > view.to) {
      const half = (view.to - view.from) / 2;
      this.move(lanes.start[event] - half, lanes.start[event] + half);
    }
    this.choose(event);
  }

  search(text) {
    const words = text.toLowerCase();
    this.view.matches = words ? Uint8Array.from(this.lanes.nodes, ({ name }) => name.toLowerCase().includes(words)) : null;
    this.redraw();
  }

  nextMatch() {
    const { lanes, view } = this;
    const isMatch = (node) => view.matches?.[node];
    const isNext = (event) => (view.chosen == null ? lanes.start[event] >= view.from : event > view.chosen);
    const next = lanes.node.findIndex((node, event) => isMatch(node) && isNext(event));
    const found = next < 0 ? lanes.node.findIndex(isMatch) : next;
    if (found >= 0) this.jump(found);
  }

  redraw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if (this.holder.clientWidth > 0) this.draw();
    });
  }

  draw() {
    const { lanes, view, canvas } = this;
    const { clientWidth: width, clientHeight: height } = this.holder;
    view.scroll = clamp(view.scroll, 0, Math.max(0, lanes.height + RULER - height));
    canvas.dataset.drawn = paint(canvas, width, height, lanes, view);
    const isPart = view.bounds[0] < 0 || view.bounds[1] > lanes.loaded;
    const loaded = spell.plural(lanes.count, "event") + (isPart ? ` loaded, of ${spell.duration(lanes.loaded)}` : "");
    const cut = this.isCut ? " · more run at once than can be shown" : "";
    const text = `${spell.duration(view.to - view.from)} in view · ${loaded}${cut}`;
    if (this.tally.textContent !== text) this.tally.textContent = text;
  }

  /** What is under the pointer. */
  under({ clientX, clientY }) {
    const { lanes, view } = this;
    const box = this.holder.getBoundingClientRect();
    const gutter = gutterOf(box.width);
    const perPixel = (view.to - view.from) / (box.width - gutter);
    const [x, y] = [clientX - box.left - gutter, clientY - box.top - RULER];
    const time = view.from + x * perPixel;
    const event = x >= 0 && y >= 0 ? lanes.eventAt(time, y + view.scroll, 3 * perPixel) : null;
    return { time, perPixel, event, isLabel: x < 0, row: x < 0 && y >= 0 ? lanes.rowAt(y + view.scroll) : null };
  }

  hover(pointer) {
    const { event, row } = pointer ? this.under(pointer) : {};
    if (this.view.hovered !== (this.view.hovered = event ?? null)) this.redraw();
    this.canvas.style.cursor = event != null || row?.canFold ? "pointer" : "";
    if (event == null) return hideTip();
    const node = this.lanes.nodeOf(event);
    showTip(pointer, el("b", null, spell.nodeName(node)), `${node.kind} · ${lengthOf(this.lanes, event)}`);
  }

  listen() {
    const { canvas, view } = this;
    let drag = null;
    canvas.onpointerdown = (pointer) => {
      if (pointer.button !== 0) return;
      drag = { x: pointer.clientX, y: pointer.clientY, hasMoved: false };
      canvas.setPointerCapture(pointer.pointerId);
    };
    canvas.onpointermove = (pointer) => {
      if (!drag) return this.hover(pointer);
      const [across, down] = [drag.x - pointer.clientX, drag.y - pointer.clientY];
      if (!drag.hasMoved && Math.hypot(across, down) < 4) return;
      drag = { x: pointer.clientX, y: pointer.clientY, hasMoved: true };
      this.hover(null);
      this.scrollBy(down);
      const by = across * this.under(pointer).perPixel;
      this.move(view.from + by, view.to + by);
    };
    canvas.onpointerup = (pointer) => {
      const { event, row } = this.under(pointer);
      if (drag?.hasMoved === false && row?.canFold) this.lanes.fold(row, !row.isFolded);
      else if (drag?.hasMoved === false) this.choose(event);
      drag = null;
      this.redraw();
    };
    canvas.onpointerleave = canvas.onpointercancel = () => ((drag = null), this.hover(null));
    canvas.ondblclick = () => view.chosen != null && this.fit(view.chosen);
    canvas.addEventListener("wheel", (wheel) => this.onWheel(wheel), { passive: false });
    addEventListener("keydown", (key) => this.onKey(key), { signal: this.signal });
  }

  onWheel(wheel) {
    wheel.preventDefault();
    const unit = wheel.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const [across, down] = [wheel.deltaX * unit, wheel.deltaY * unit];
    const { time, isLabel } = this.under(wheel);
    this.hover(null);
    if (isLabel || wheel.shiftKey) this.scrollBy(down || across);
    else if (Math.abs(across) > Math.abs(down)) this.pan(across / this.holder.clientWidth);
    else this.zoom(Math.exp(clamp(down * (wheel.ctrlKey ? 0.01 : 0.003), -1, 1)), time);
  }

  onKey(key) {
    if (!isShortcut(key) || !this.canvas.isConnected) return;
    const { lanes, view } = this;
    const { chosen } = view;
    const isInView = chosen != null && lanes.start[chosen] >= view.from && lanes.end[chosen] <= view.to;
    const middle = isInView ? (lanes.start[chosen] + lanes.end[chosen]) / 2 : undefined;
    const step = (by) => {
      const first = lanes.start.findIndex((start) => start >= view.from);
      this.jump(chosen != null ? lanes.neighbour(chosen, by) : first < 0 ? null : first);
    };
    const actions = [
      [["w", "+", "="], () => this.zoom(1 / 1.4, middle)],
      [["s", "-"], () => this.zoom(1.4, middle)],
      [["a", "ArrowLeft"], () => this.pan(-0.12)],
      [["d", "ArrowRight"], () => this.pan(0.12)],
      [["ArrowUp"], () => this.scrollBy(-3 * LANE)],
      [["ArrowDown"], () => this.scrollBy(3 * LANE)],
      [["f"], () => this.fit(chosen)],
      [["0"], () => this.fit(null)],
      [[","], () => step(-1)],
      [["."], () => step(1)],
      [["l"], () => this.jump(lanes.launch[chosen] >= 0 ? lanes.launch[chosen] : view.tied[0])],
      [["Escape"], () => this.choose(null)],
    ];
    const [, action] = actions.find(([keys]) => keys.includes(key.key)) ?? [];
    if (!action) return;
    if (key.key !== "Escape") key.preventDefault();
    this.hover(null);
    action();
  }
}

function placeInUrl() {
  const [from, to] = [instant(state().from), instant(state().to)];
  return from != null && to != null && from < to ? [from, to] : null;
}

function toolbar(line, processes, process) {
  const isMixed = new Set(processes.map(({ service, version }) => `${service} ${version}`)).size > 1;
  const options = processes.map((each) => [
    each.process,
    [isMixed && each.service, isMixed && each.version, spell.processName(each)].filter(Boolean).join(" · "),
  ]);
  const all = processes.length > MOST_PROCESSES_AT_ONCE ? "all" : undefined;
  const choose = (value) => go({ process: value, at: null });
  const box = searchBox("Highlight by name", state().find, (text) => {
    remember({ find: text || null });
    line.search(text);
  });
  box.onkeydown = (key) => key.key === "Enter" && line.nextMatch();
  const button = (text, title, onclick) => el("button", { title, "aria-label": title, onclick }, text);
  return el(
    "div",
    { class: "bar" },
    processes.length > 1 && picker("Process", [[all, `All ${processes.length}`], ...options], process ?? all, choose),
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
  if (place) scope = { ...scope, since: place[0] < scope.since ? place[0] : scope.since, until: place[1] > scope.until ? place[1] : scope.until };
  const processes = await get("processes", scope, signal);
  if (processes.length === 0) {
    const all = el("a", link({ ...NO_PLACE, last: "all", since: null, until: null }), "Show all the data");
    return { element: message("Nothing ran in this time", all) };
  }
  const usual = processes.length > MOST_PROCESSES_AT_ONCE ? processes[0].process : undefined;
  const process = state().process === "all" ? undefined : (state().process ?? usual);
  const line = new Timeline({ ...scope, process }, processes, signal);
  await line.load(instant(state().at) ?? (place && (place[0] + place[1]) / 2n));

  const update = () => line.show(...(placeInUrl()?.map(line.offset) ?? line.extent()));
  const shown = () => {
    const { kind, name, at } = state();
    if (instant(at) != null) line.jump(line.find({ start: instant(at), kind, name }));
    line.settling ??= placeInUrl() && setTimeout(() => signal.aborted || line.settle(), SETTLE_MS);
  };
  update();
  const covered = `${spell.stretch(scope.since, scope.until)} ${spell.zone(scope.since)}`;
  const element = el(
    "div",
    { class: "filling" },
    el("p", { class: "covered" }, covered, el("span", null, "Wheel to zoom, drag to pan")),
    el("section", { class: "card timeline" }, toolbar(line, processes, process), line.holder, line.panel),
  );
  return { element, update, shown };
}
