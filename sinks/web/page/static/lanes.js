// The timeline's events, laid out in tracks and lanes. An event is its index in the server's columns.

import { colourOf } from "./colours.js";
import { processName, shortName } from "./spell.js";
import { digest, instant } from "./url.js";

export const LANE = 18;
const [HEADING, PADDING] = [24, 4];
const FOLDED_LANES = 3;
const ORDER = {
  "host gaps": -1,
  thread: 0,
  spans: 0,
  "GPU gaps": 0.5,
  "stream ranges": 1,
  stream: 1,
};

const isOnGpu = (sort) => ORDER[sort] > 0;

function titleOf({ sort, device, number, thread_name }) {
  if (ORDER[sort] === 1) {
    const stream = `GPU${device == null ? "" : ` ${device}`} · stream ${number ?? "?"}`;
    return sort === "stream" ? stream : `${stream} ranges`;
  }
  const thread = thread_name || (number == null ? "" : `thread ${number}`);
  return sort === "spans" ? [thread, "spans"].filter(Boolean).join(" · ") : thread || "thread";
}

/** The first place in a sorted list at which `isPast` holds. */
export function firstWhere(list, isPast) {
  let [low, high] = [0, list.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isPast(list[middle])) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** When the event with this id began; or null. */
export const startOf = (id) => instant(id?.split("-")[0]);

export class Lanes {
  /** Times are offsets from `origin`. `folds` keeps the user's folding from one load to the next. */
  constructor(found, processes, folds) {
    this.origin = BigInt(found.since);
    this.loaded = Number(BigInt(found.until) - this.origin);
    this.count = found.start.length;
    this.start = Float64Array.from(found.start);
    this.end = this.start.map((start, event) => start + Math.max(0, found.duration[event]));
    this.duration = found.duration;
    this.node = Int32Array.from(found.node);
    this.track = Int32Array.from(found.track);
    this.launch = Int32Array.from(found.launch);
    this.lane = new Int32Array(this.count);
    this.folds = folds;
    this.nodes = found.nodes.map((node) => {
      const label = shortName(node) + (node.unfinished ? " (never ended)" : "");
      return { ...node, label };
    });
    this.colours = Uint32Array.from(found.nodes, (node) => {
      const [r, g, b] = colourOf(node);
      return r | (g << 8) | (b << 16);
    });
    const labels = new Map(
      processes.map((labels, place) => [labels.process, { ...labels, place }]),
    );
    this.tracks = found.tracks.map((track) => {
      const owner = labels.get(track.process) ?? {
        process: track.process,
        place: processes.length,
      };
      const key = JSON.stringify([track.process, track.sort, track.device, track.number]);
      return { ...track, key, owner, title: titleOf(track), lanes: [] };
    });
    // A row above the threads, or the streams, for the times in which their events were folded.
    for (const { process, on_gpu, times } of found.folded) {
      const owner = labels.get(process) ?? { process, place: processes.length };
      const [sort, title] = on_gpu
        ? ["GPU gaps", "folded on GPUs"]
        : ["host gaps", "folded on the host"];
      this.tracks.push({ process, sort, owner, title, lanes: [], gaps: times });
    }
    this.work = new Map();
    for (let event = 0; event < this.count; event++) {
      this.#place(event);
      const call = this.launch[event];
      if (call >= 0) this.work.get(call)?.push(event) ?? this.work.set(call, [event]);
    }
    this.arrange();
  }

  // Events come in the order of start. One goes below the deepest that contains it, or else in the
  // first free lane, so no two in a lane overlap. A stream's work does not nest.
  #place(event) {
    const { lanes, sort } = this.tracks[this.track[event]];
    const reach = (lane) => this.end[lanes[lane].at(-1)];
    const isBusy = (lane) => reach(lane) > this.start[event];
    let lane = sort === "stream" ? 0 : lanes.length;
    while (lane > 0 && !(isBusy(lane - 1) && reach(lane - 1) >= this.end[event])) lane--;
    while (lane < lanes.length && isBusy(lane)) lane++;
    (lanes[lane] ??= []).push(event);
    this.lane[event] = lane;
  }

  /** Work out the rows: each process's heading, then its threads, then its streams. */
  arrange() {
    const sorted = this.tracks.toSorted(
      (a, b) =>
        a.owner.place - b.owner.place ||
        a.process.localeCompare(b.process) ||
        ORDER[a.sort] - ORDER[b.sort] ||
        a.device - b.device ||
        a.number - b.number ||
        b.sort.localeCompare(a.sort),
    );
    this.rows = [];
    this.height = 0;
    const add = (row, height) => {
      this.rows.push(Object.assign(row, { top: this.height, height }));
      this.height += height;
    };
    for (const [at, track] of sorted.entries()) {
      if (track.process !== sorted[at - 1]?.process)
        add({ title: processName(track.owner) }, HEADING);
      track.canFold = track.lanes.length > FOLDED_LANES;
      track.isFolded = track.canFold && (this.folds.get(track.key) ?? track.lanes.length > 16);
      track.shown = track.isFolded ? FOLDED_LANES : track.lanes.length;
      add(track, (track.gaps ? 1 : track.shown) * LANE + 2 * PADDING);
    }
  }

  fold(track, isFolded) {
    this.folds.set(track.key, isFolded);
    this.arrange();
  }

  /** The rows that lack events in the times of this one. */
  thinnedBy = ({ process, sort }) =>
    this.tracks.filter(
      (track) => track.process === process && isOnGpu(track.sort) === isOnGpu(sort),
    );

  trackOf = (event) => this.tracks[this.track[event]];
  nodeOf = (event) => this.nodes[this.node[event]];
  laneTop = (track, lane) => track.top + PADDING + Math.min(lane, track.shown - 1) * LANE;
  topOf = (event) => this.laneTop(this.trackOf(event), this.lane[event]);
  rowAt = (y) => this.rows[firstWhere(this.rows, (row) => row.top + row.height > y)];

  /** What stands for an event in the URL, whichever events are loaded with it. */
  idOf(event) {
    const { kind, name } = this.nodeOf(event);
    const rest = digest(this.trackOf(event).key, kind, name, this.duration[event]);
    return `${this.origin + BigInt(this.start[event])}-${rest}`;
  }

  /** The event that began at this instant and passes the test; or null. */
  find(start, isWanted) {
    if (start == null) return null;
    const offset = Number(start - this.origin);
    const found = this.start.findIndex((time, event) => time === offset && isWanted(event));
    return found < 0 ? null : found;
  }

  withId = (id) => this.find(startOf(id), (event) => this.idOf(event) === id);

  /** The event at this height that is nearest the time, within `slack`; or null. */
  eventAt(time, y, slack) {
    const track = this.rowAt(y);
    const depth = Math.floor((y - track?.top - PADDING) / LANE);
    if (!track?.lanes || depth < 0 || depth >= track.shown) return null;
    const lane = track.lanes[depth];
    const next = firstWhere(lane, (event) => this.end[event] >= time);
    const away = (event) =>
      event == null ? Infinity : Math.max(this.start[event] - time, time - this.end[event]);
    const nearest = away(lane[next]) <= away(lane[next - 1]) ? lane[next] : lane[next - 1];
    return away(nearest) <= slack ? nearest : null;
  }

  neighbour(event, by) {
    const lane = this.trackOf(event).lanes[this.lane[event]];
    return lane[firstWhere(lane, (other) => other >= event) + by];
  }

  /** The GPU work that ties to an event: itself, or what it or the calls inside it launched. */
  tiedWork(event) {
    if (this.launch[event] >= 0) return [event];
    const found = [];
    for (let inner = event; inner < this.count && this.start[inner] <= this.end[event]; inner++) {
      const isInside =
        this.track[inner] === this.track[event] && this.lane[inner] > this.lane[event];
      if (inner === event || (isInside && this.end[inner] <= this.end[event])) {
        for (const work of this.work.get(inner) ?? []) found.push(work);
      }
    }
    return found;
  }
}
