// Figures and times in words. What is not known is a dash, never 0.

const UNKNOWN = "–";
const TIME_UNITS = [
  [1, "ns"],
  [1e3, "µs"],
  [1e6, "ms"],
  [1e9, "s"],
];
// These begin at ten, as "3.58 min" reads like 3:58.
const LONG_UNITS = [
  [6e10, "min"],
  [36e11, "h"],
  [864e11, "days"],
  [31_557_600e9, "years"],
];
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"].map((unit, n) => [1024 ** n, unit]);
const YEAR_NS = 365n * 86_400n * 10n ** 9n;

const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const rounded = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });
const compact = new Intl.NumberFormat("en-US", {
  notation: "compact",
  maximumSignificantDigits: 3,
});

const known = (spell) => (value) => (value == null ? UNKNOWN : spell(value));

function scaled(amount, units) {
  const [size, unit] = units.findLast(([size]) => Math.abs(amount) >= size * 0.9995) ?? units[0];
  return `${number(amount / size)} ${unit}`;
}

export const number = known((n) => (Math.abs(n) >= 100 ? whole : rounded).format(n));
export const count = known((n) => whole.format(n));
export const rate = known(
  (n) => `${n > 0 && n < 0.001 ? Number(n.toPrecision(2)).toExponential() : compact.format(n)}/s`,
);
export const percent = known((share) => `${number(share * 100)}%`);
export const longUnit = (ns) => LONG_UNITS.findLast(([size]) => Math.abs(ns) >= size * 9.995);
export const duration = known((ns) =>
  ns === 0 ? "0" : scaled(ns, longUnit(ns) ? [longUnit(ns)] : TIME_UNITS),
);
export const bytes = known((size) => (size === 0 ? "0" : scaled(size, SIZE_UNITS)));
export const signed = known((ns) => (ns < 0 ? "−" : ns > 0 ? "+" : "") + duration(Math.abs(ns)));
export const plural = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;

export const nodeName = (node) => node.display_name || "(no name)";

/** CUTLASS calls every kernel Kernel or Kernel2. */
export function shortName(node) {
  return /^Kernel\d*$/.test(node.short_name) ? nodeName(node) : (node.short_name ?? node.name);
}

export function processName({ rank, host, pid, process }) {
  const parts = [rank != null && `rank ${rank}`, host, pid != null && `pid ${pid}`];
  return parts.filter(Boolean).join(" · ") || `process ${process.slice(0, 8)}`;
}

/** Some traces count from their own start, or from boot. Those times are no dates. */
export const isDate = (ns) => ns >= YEAR_NS;

const dateOf = (ns) => new Date(Number(ns / 1_000_000n));

/** In local time, as in 2024-05-23T00:15:22.422. */
export function local(ns) {
  const date = dateOf(ns);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, -1);
}

export function instant(ns, digits = 0) {
  const fraction = digits
    ? `.${String(ns % 10n ** 9n)
        .padStart(9, "0")
        .slice(0, digits)}`
    : "";
  if (!isDate(ns)) return `${ns / 10n ** 9n}${fraction} s`;
  return local(ns).slice(0, 19).replace("T", " ") + fraction;
}

export function stretch(since, until) {
  const length = Number(until - since);
  const digits = length < 1e6 ? 9 : length < 1e9 ? 6 : length < 1e10 ? 3 : 0;
  return `${duration(length)} from ${instant(since, digits)}`;
}

export function zone(ns) {
  if (!isDate(ns)) return "on the trace's own clock";
  const parts = new Intl.DateTimeFormat("en-US", { timeZoneName: "short" }).formatToParts(
    dateOf(ns),
  );
  return parts.find((part) => part.type === "timeZoneName").value;
}

/** 1, 2 or 5 times a power of ten, and at least `least`. */
export function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].find((factor) => factor * power >= least) * power;
}

const CLOCK_STEPS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10800, 21600, 43200];

/** About `most` ticks between two offsets from `origin`, as pairs of offset and label. Steps of a
 * second or more are on the wall clock. Shorter ones count from the offset `zero`. */
export function timeTicks(origin, from, to, most, zero = 0) {
  const least = Math.max(1, (to - from) / Math.max(most, 1));
  const onClock = least > 5e8 && isDate(origin + BigInt(Math.round(to)));
  let step = roundStep(least);
  if (onClock) {
    const seconds = least / 1e9;
    step = (CLOCK_STEPS.find((s) => s >= seconds) ?? Math.ceil(seconds / 86400) * 86400) * 1e9;
    const shift = BigInt(dateOf(origin).getTimezoneOffset()) * 60n * 10n ** 9n;
    zero = -Number((origin - shift) % BigInt(step));
  }
  const reach = Math.max(Math.abs(from - zero), Math.abs(to - zero));
  const [size, unit] = TIME_UNITS.findLast(([size]) => reach >= size) ?? TIME_UNITS[0];
  const decimals = Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9));
  const first = Math.ceil((from - zero) / step);
  const ticks = [];
  for (let n = 0; n <= most + 1 && zero + (first + n) * step <= to; n++) {
    const after = (first + n) * step;
    let label = after === 0 ? "0" : `${(after / size).toFixed(decimals)} ${unit}`;
    if (onClock) {
      const time = local(origin + BigInt(zero + after));
      const isMidnight = time.includes("T00:00:00");
      const clock = time.slice(11, step < 6e10 ? 19 : 16);
      label = step >= 864e11 || isMidnight ? time.slice(0, 10) : clock;
    }
    ticks.push([zero + after, label]);
  }
  return ticks;
}
