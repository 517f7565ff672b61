"""`gputrail serve` over 10M and 100M spans of the same nodes and time, and the timeline."""

import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks import simulated_job
from benchmarks.harness import MB, Row, in_fresh_process
from tests.support.chromium import chromium
from tests.support.server import Server
from tests.support.workspace import Workspace

SPANS = 10 * MB, 100 * MB
SECONDS = 3600
ROUNDS = 9
FRAMES = 300
EVENTS_IN_VIEW = 100_000

_NODE = {"kind": "range", "name": "train_step"}

# Pan and zoom a little in each frame, as a hand on the wheel does.
_MOVE = """async (canvas, count) => {
    const box = canvas.getBoundingClientRect();
    const at = { clientX: box.x + box.width / 2, clientY: box.y + 100, cancelable: true };
    const frame = () => new Promise(requestAnimationFrame);
    const frames = [];
    let before = await frame();
    for (let n = 0; n < count; n++) {
        const way = n % 40 < 20 ? 1 : -1;
        const turn = n % 2 ? { deltaX: 4 * way } : { deltaY: -4 * way };
        canvas.dispatchEvent(new WheelEvent("wheel", { ...at, ...turn }));
        const now = await frame();
        frames.push([now - before, Number(canvas.dataset.drawn)]);
        before = now;
    }
    return frames.slice(10);
}"""


def _data(server: Server, route: str, **parameters: object):
    reply = server.get(f"/api/page/{route}", **parameters)
    assert reply.status == 200, reply.text
    return reply.json()


def _everything(server: Server) -> dict[str, object]:
    [source] = _data(server, "sources")
    return {"service": source["service"], "since": source["first"], "until": source["last"]}


def overview(server: Server) -> None:
    """Each request that the page waits for before it shows the overview, one after another."""
    scope = _everything(server)
    _data(server, "losses", **scope)
    assert _data(server, "overview", **scope)["nodes"][0]["name"] == _NODE["name"]
    _data(server, "node", **scope, **_NODE)


def _slowest(server: Server) -> None:
    assert len(_data(server, "slowest", **_everything(server), **_NODE)) == 10


def _metrics(server: Server) -> None:
    reply = server.get("/metrics")
    assert reply.status == 200, reply.text
    assert "gputrail_last_arrival_timestamp_seconds" in reply.text  # which is from the ledger


def _cpu_ticks(server: Server) -> int:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


def _compare(
    work: str,
    ask: Callable[[Server], None],
    servers: Sequence[Server],
    rounds: int = ROUNDS,
    has_target: bool = True,
) -> Row:
    """Asks the stores alternately, so that a shared machine slows both alike."""

    def seconds(server: Server) -> float:
        began, cpu_before = time.perf_counter(), _cpu_ticks(server)
        ask(server)
        ticks[server] += _cpu_ticks(server) - cpu_before
        return time.perf_counter() - began

    ticks = dict.fromkeys(servers, 0)
    tries = [[seconds(server) for server in servers] for _ in range(rounds)]
    small, large = map(statistics.median, zip(*tries, strict=True))
    times = f"{small * 1000:,.0f} and {large * 1000:,.0f} ms"
    target = ("at most 2x", large <= 2 * small) if has_target else ()
    few, many = ticks.values()
    in_cpu = f"; {many / few:.2f}x the CPU time" if few >= 10 else ""
    return Row(work, times, "", f"{large / small:.2f}x{in_cpu}", *target)


def _timeline(server: Server, folder: Path) -> list[Row]:
    with chromium(folder) as browser:
        page = browser.new_page(viewport={"width": 1600, "height": 1100})
        page.set_default_timeout(120_000)
        began = time.perf_counter()
        page.goto(f"{server.url}/?view=timeline")
        canvas = page.wait_for_selector("canvas[data-drawn]")
        opened = time.perf_counter() - began
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        frames = canvas.evaluate(_MOVE, FRAMES)
        spent = {m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]}
    times, fewest = [ms for ms, _ in frames], min(drawn for _, drawn in frames)
    median, slow = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    return [
        Row(
            "a frame of the timeline",
            f"{median:.1f} ms; 95% within {slow:.1f}",
            "",
            f"{fewest:,} events or more in view",
            "95% at 30 a second",
            fewest >= EVENTS_IN_VIEW and slow < 34,
        ),
        Row("  the page's CPU time", f"{spent['TaskDuration'] / FRAMES * 1000:.1f} ms", "", ""),
        Row("  opening it", f"{opened:.1f} s", "", ""),
    ]


def run(folder: Path) -> list[Row]:
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder)
        spaces = [Workspace(folder / str(spans)) for spans in SPANS]
        for spans, space in zip(SPANS, spaces, strict=True):
            assert in_fresh_process(simulated_job.fill, space.store, spans, SECONDS) >= spans
        servers = []
        for space in spaces:
            cleanup.callback(space.clean_up)
            # Under `env` it is a new Python, as a user's is, and not a fork with Arrow loaded.
            flags = "--store", space.store, "--spool", space.spool
            servers.append(Server(space, *flags, under=["env"]))
        sizes = " and ".join(f"{spans / MB:g}M" for spans in SPANS)
        return [
            _compare(f"the page's overview, {sizes} spans", overview, servers),
            _compare("  a node's slowest executions", _slowest, servers, has_target=False),
            _compare("/metrics, the first scrape", _metrics, servers, rounds=1),
            _compare("  later scrapes", _metrics, servers),
            *_timeline(servers[-1], folder),
        ]
