// Joins the URL, the pickers and the screens.
//
// A screen is an async function of {scope, sources, signal}. It returns its `element`, and may return
// `update()`, for a change of the URL that needs no other data, and `shown(isRefresh)`.

import { get } from "./api.js";
import { showBanner } from "./banner.js";
import { restoreTheme, toggleTheme } from "./colours.js";
import { comparedScopes, diff } from "./diff.js";
import { el, failure, hideTip, isShortcut, message, put } from "./dom.js";
import { flame } from "./flame.js";
import { overview } from "./overview.js";
import { chooseNewest, matching, scopeOf, showPickers } from "./selection.js";
import { sql } from "./sql.js";
import { timeline } from "./timeline.js";
import { go, link, state } from "./url.js";

const ALL = ["service", "version", "run", "time"];
// `keys` are those of the URL that need other data, besides the pickers'.
const SCREENS = [
  { view: "overview", title: "Overview", make: overview, pickers: ALL, keys: [], isLive: true },
  {
    view: "flame",
    title: "Flame graph",
    make: flame,
    pickers: ALL,
    keys: ["measure"],
    isLive: true,
  },
  { view: "timeline", title: "Timeline", make: timeline, pickers: ALL, keys: ["process", "at"] },
  { view: "diff", title: "Diff", make: diff, pickers: ["service"], keys: ["a", "b", "per"] },
  { view: "sql", title: "SQL", make: sql, pickers: [], keys: [] },
];
const LIVE_MS = 10_000;
const EMPTY_MS = 2000;

const main = document.getElementById("screen");
const live = document.getElementById("live");
let sources = null;
let shownKey = null;
let current = { key: null, stop: new AbortController() };

const chosenScreen = () => SCREENS.find(({ view }) => view === state().view) ?? SCREENS[0];

function keyOf(screen) {
  const keys = ["service", "version", "run", "last", "since", "until", ...screen.keys];
  return JSON.stringify([screen.view, ...keys.map((key) => state()[key])]);
}

function welcome() {
  const way = (title, command) => el("li", null, title, el("pre", null, command));
  const ways = el(
    "ul",
    null,
    way("Try it on a small training job", "gputrail demo"),
    way("Record a program, unchanged", "gputrail run --service trainer -- python train.py"),
    way("Import a trace of PyTorch's profiler or Nsight Systems", "gputrail import trace.json.gz"),
    way(
      "Send OpenTelemetry spans. The header is for a server that has a token.",
      `export OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=${new URL("v1/traces", location)}\n` +
        'export OTEL_EXPORTER_OTLP_TRACES_HEADERS="Authorization=Bearer%20$GPUTRAIL_HTTP_TOKEN"',
    ),
  );
  const element = message(
    "Nothing is stored yet",
    "Data shows here by itself as soon as it arrives.",
  );
  element.append(ways);
  return { element };
}

function nothingMatches() {
  const newest = el("a", { href: "./" }, "Show the newest data");
  return { element: message("The store has no such service, version or run", newest) };
}

async function sourcesWithRuns(signal) {
  const [found, runs] = await Promise.all(["sources", "runs"].map((of) => get(of, {}, signal)));
  return found.map((each) => ({ ...each, runs: matching(runs, each.service, each.version) }));
}

async function build(screen, signal) {
  sources ??= await sourcesWithRuns(signal);
  if (sources.length > 0) chooseNewest(sources);
  current.key = keyOf(screen);
  const scope = scopeOf(sources);
  showPickers(sources, scope, screen.pickers);
  // With no data to show, the banner still tells of messages that were rejected.
  const scopes = screen.view === "diff" && scope ? comparedScopes(sources) : [scope ?? {}];
  const banner = showBanner(screen.view === "sql" ? [{}] : scopes, signal);
  let made;
  if (screen.view === "sql") made = screen.make({ signal });
  else if (sources.length === 0) made = welcome();
  else made = scope ? screen.make({ scope, sources, signal }) : nothingMatches();
  return (await Promise.all([made, banner]))[0];
}

async function show() {
  const screen = chosenScreen();
  document.title = `${screen.title} · gputrail`;
  for (const [index, tab] of [...document.getElementById("tabs").children].entries()) {
    tab.ariaCurrent = SCREENS[index] === screen ? "page" : null;
  }
  live.hidden = !screen.isLive;
  hideTip();
  if (current.key === keyOf(screen)) return current.update?.();

  current.stop.abort();
  const mine = (current = { key: null, stop: new AbortController() });
  main.ariaBusy = "true";
  let made;
  try {
    made = await build(screen, mine.stop.signal);
  } catch (error) {
    made = { element: failure(error) };
    made.element.append(el("button", { onclick: refresh }, "Try again"));
  }
  if (mine.stop.signal.aborted) return;
  const scrolled =
    main.dataset.view === screen.view ? main.querySelector(".scroller")?.scrollTop : 0;
  put(main, made.element);
  main.dataset.view = screen.view;
  main.ariaBusy = "false";
  main.querySelector(".scroller")?.scrollTo(0, scrolled ?? 0);
  mine.update = made.update;
  made.shown?.(shownKey === mine.key);
  shownKey = mine.key;
}

function refresh() {
  sources = current.key = null;
  show();
}

async function waitForData() {
  if (sources?.length !== 0 || chosenScreen().view === "sql" || document.hidden) return;
  if ((await get("sources", {}).catch(() => [])).length > 0) refresh();
}

function keepLive() {
  const isInUse = main.ariaBusy === "true" || document.activeElement.matches("input, select");
  if (live.ariaPressed === "true" && !live.hidden && !document.hidden && !isInUse) refresh();
}

function onKey(event) {
  if (!isShortcut(event)) return;
  const screen = SCREENS[Number(event.key) - 1];
  const action = screen
    ? () => go({ view: screen.view })
    : {
        r: refresh,
        t: toggleTheme,
        "?": () => document.getElementById("keys").togglePopover(),
        "/": () => main.querySelector("input[type=search], textarea")?.focus(),
      }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}

restoreTheme();
put(
  document.getElementById("tabs"),
  SCREENS.map(({ view, title }) => el("a", link({ view }), title)),
);
document.getElementById("refresh").onclick = refresh;
document.getElementById("theme").onclick = toggleTheme;
live.onclick = () => (live.ariaPressed = String(live.ariaPressed !== "true"));
addEventListener("keydown", onKey);
addEventListener("popstate", show);
addEventListener("statechange", show);
setInterval(waitForData, EMPTY_MS);
setInterval(keepLive, LIVE_MS);
show();
