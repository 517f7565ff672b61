// Light and dark, and the colours of canvases, which cannot take theirs from the style sheet.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
let resolved = null;

function changed() {
  resolved = null;
  dispatchEvent(new Event("themechange"));
}

function stored(action) {
  try {
    return action(localStorage);
  } catch {
    return null; // storage is turned off, and the choice lasts until the page is left
  }
}

export function restoreTheme() {
  root.dataset.theme = stored((storage) => storage.getItem("gputrail-theme")) ?? "";
  prefersDark.addEventListener("change", changed);
}

export function toggleTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : prefersDark.matches;
  root.dataset.theme = isDark ? "light" : "dark";
  stored((storage) => storage.setItem("gputrail-theme", root.dataset.theme));
  changed();
}

export function theme() {
  if (resolved) return resolved;
  const probe = document.body.appendChild(document.createElement("i"));
  resolved = { font: getComputedStyle(probe).fontFamily };
  for (const name of ["text", "muted", "line", "panel", "raised", "accent"]) {
    probe.style.color = `var(--${name})`;
    resolved[name] = getComputedStyle(probe).color;
  }
  probe.remove();
  return resolved;
}

const HOST = ["8ab4f0", "7fcbdc", "a5a6f0", "86cfb6", "c3a6e8", "9cc3d9", "aad08f", "b3bcd6"];
const DEVICE = ["f5b66b", "f29e85", "ebcb6e", "eea3b8", "e0b48f", "f7c99b"];
const NEUTRAL = "b9c0cc";

/** A node's colour as [r, g, b]: the program's own, or else cool on the host and warm on the GPU. */
export function colourOf({ kind, name, color }) {
  const choices = ["kernel", "memcpy", "memset"].includes(kind) ? DEVICE : HOST;
  let hash = 2166136261;
  for (let at = 0; at < (name?.length ?? 0); at++)
    hash = Math.imul(hash ^ name.charCodeAt(at), 16777619);
  const hex = kind === "runtime" || !kind ? NEUTRAL : choices[(hash >>> 8) % choices.length];
  const channels = (text) => [0, 2, 4].map((at) => parseInt(text.slice(at, at + 2), 16));
  // Mixed with white, so that the same dark text reads on any of them.
  if (/^#[0-9a-f]{6}/i.test(color ?? ""))
    return channels(color.slice(1)).map((c) => (130 + c * 0.45) | 0);
  return channels(hex);
}

export const INK = "#161b26";

/** Size a canvas for the screen's pixels, and return its context, which draws in CSS pixels. */
export function context(canvas, width, height) {
  const [across, down] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  if (canvas.width !== across || canvas.height !== down) {
    Object.assign(canvas, { width: across, height: down });
  }
  const pen = canvas.getContext("2d", { alpha: false });
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.font = `11px ${theme().font}`;
  pen.textBaseline = "middle";
  pen.fillStyle = theme().panel;
  pen.fillRect(0, 0, width + 1, height + 1);
  return pen;
}

/** Write as much of the text as fits in `room` pixels. */
export function write(pen, text, x, y, room) {
  text = text.slice(0, room / 3);
  const width = pen.measureText(text).width;
  if (width > room) text = `${text.slice(0, Math.max(0, (text.length * (room - 10)) / width))}…`;
  if (text !== "…") pen.fillText(text, x, y, room);
}
