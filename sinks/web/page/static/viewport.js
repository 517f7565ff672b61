// A timeline's state: which events are loaded, what is in view, and which event is chosen.

import { get } from "./api.js";
import { el, failure, put, whenResized } from "./dom.js";
import { showEvent } from "./event.js";
import { LANE, Lanes } from "./lanes.js";
import { RULER, paint } from "./paint.js";
import * as spell from "./spell.js";
import { remember, state } from "./url.js";

const SHORTEST_VIEW_NS = 10;
const SETTLE_MS = 250;

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

export class Viewport {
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
    this.lanes = new Lanes(found, this.processes, this.folds);
    this.around = around ?? this.scope.until;
    this.isCut = found.is_cut;
    const shift = before ? this.offset(before.origin) : 0;
    const bounds = [this.offset(this.scope.since), this.offset(this.scope.until)];
    this.lanes.isPart = bounds[0] < 0 || bounds[1] > this.lanes.loaded;
    Object.assign(view, {
      from: view.from + shift,
      to: view.to + shift,
      bounds,
      zero: bounds[0],
      hovered: null,
    });
    this.search(state().find ?? "");
    this.markFromUrl();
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
    return [
      Math.max(0, start[0]),
      Math.min(
        loaded,
        end.reduce((a, b) => Math.max(a, b)),
      ),
    ];
  }

  fit(event) {
    if (event == null) return this.move(...this.extent());
    const [from, to] = [this.lanes.start[event], this.lanes.end[event]];
    const margin = (to - from || 1e5) / 4;
    this.move(from - margin, to + margin);
  }

  /** `at` only leads to an execution from the overview, so the user's choice replaces it. */
  choose(event) {
    remember({ event: event == null ? null : this.lanes.idOf(event), at: null });
    this.#mark(event);
  }

  markFromUrl() {
    this.#mark(this.lanes.withId(state().event));
  }

  #mark(event) {
    this.describing.abort();
    this.describing = new AbortController();
    this.view.chosen = event;
    this.view.tied = event == null ? [] : this.lanes.tiedWork(event);
    const signal = AbortSignal.any([this.signal, this.describing.signal]);
    const hint = "Click an event for its details, and to tie launches to their kernels.";
    if (event == null) put(this.panel, el("p", { class: "muted" }, hint));
    else
      showEvent(this.panel, this.lanes, event, this.view.tied, (other) => this.jump(other), signal);
    this.redraw();
  }

  /** Unfold and scroll to an event's lane. */
  reveal(event) {
    const { lanes, view } = this;
    const track = lanes.trackOf(event);
    if (lanes.lane[event] >= track.shown) lanes.fold(track, false);
    const top = lanes.topOf(event);
    view.scroll = clamp(view.scroll, top + 3 * LANE + RULER - this.holder.clientHeight, top - LANE);
    this.redraw();
  }

  /** Choose an event, and bring it into view. */
  jump(event) {
    if (event == null) return;
    const { lanes, view } = this;
    this.reveal(event);
    if (lanes.end[event] < view.from || lanes.start[event] > view.to) {
      const half = (view.to - view.from) / 2;
      this.move(lanes.start[event] - half, lanes.start[event] + half);
    }
    this.choose(event);
  }

  search(text) {
    const words = text.toLowerCase();
    this.view.matches = words
      ? Uint8Array.from(this.lanes.nodes, ({ name }) => name.toLowerCase().includes(words))
      : null;
    this.redraw();
  }

  nextMatch() {
    const { lanes, view } = this;
    const isMatch = (node) => view.matches?.[node];
    const isNext = (event) =>
      view.chosen == null ? lanes.start[event] >= view.from : event > view.chosen;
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
    const loaded =
      spell.plural(lanes.count, "event") +
      (lanes.isPart ? ` loaded, which cover ${spell.duration(lanes.loaded)}` : "");
    const cut = this.isCut ? " · more run at once than can be shown" : "";
    const text = `${spell.duration(view.to - view.from)} in view · ${loaded}${cut}`;
    if (this.tally.textContent !== text) this.tally.textContent = text;
  }
}
