"""The flame graph: the tree of paths, with each range's GPU work as its leaves."""

from dataclasses import dataclass, field
from typing import Literal

from gputrail.sinks.query.store import Store
from gputrail.sinks.web.page.nodes import running
from gputrail.sinks.web.page.scope import Json, TimeRange, fetch, with_display_names

Measure = Literal["host", "gpu"]

MAX_FRAMES = 20_000

_PARTS = "list_transform(_path_parts(path), lambda part: _unescaped(part))"


@dataclass(eq=False)
class _Frame:
    name: str
    kind: str
    parent: "_Frame | None" = None
    count: int | None = None
    total: int | None = None
    self_ns: int | None = None
    children_ns: int = 0
    children: "dict[tuple[str, str], _Frame]" = field(default_factory=dict)

    @property
    def width(self) -> int:
        """Children on other threads can add up to more than their parent, which may still run."""
        return max(self.total or 0, self.children_ns)


def flame(store: Store, time_range: TimeRange, measure: Measure) -> Json:
    """Lists the frames, parents first. Those left out still count in their parent's width."""
    is_wanted = "kind = 'range'" if measure == "host" else "_is_gpu_work(kind)"
    rows = fetch(
        store,
        f"""
        SELECT {_PARTS}, * EXCLUDE (path) FROM (
            SELECT path, kind, name, sum(execution_count),
                   sum(total_time_ns), sum(self_time_ns)
            FROM {time_range.rows} WHERE {is_wanted} GROUP BY path, kind, name
        )
        """,
    )
    frames = [_Frame("all", "")]
    for parts, kind, name, count, total, self_ns in rows:
        stack = [("range", part) for part in parts or []]
        if kind != "range" or not stack:
            no_range = "(launch not seen)" if parts is None else "(outside any range)"
            stack = [*(stack or [("", no_range)]), (kind, name)]
        frame = frames[0]
        for key in stack:
            if key not in frame.children:
                frame.children[key] = _Frame(key[1], key[0], frame)
                frames.append(frame.children[key])
            frame = frame.children[key]
        frame.count, frame.total = (frame.count or 0) + count, (frame.total or 0) + total
        frame.self_ns = None if self_ns is None else (frame.self_ns or 0) + self_ns
    for frame in reversed(frames):
        if frame.parent:
            frame.parent.children_ns += frame.width

    # The sort is stable, and no frame is wider than its parent, so parents stay first.
    kept = sorted(frames, key=lambda frame: -frame.width)[:MAX_FRAMES]
    index_of = {frame: index for index, frame in enumerate(kept)}
    listed = [
        {
            "parent": index_of[frame.parent] if frame.parent else None,
            "name": frame.name,
            "kind": frame.kind,
            "width": frame.width,
            "count": frame.count,
            "total": frame.total,
            "self": frame.self_ns,
        }
        for frame in kept
    ]
    spans = f"SELECT 1 FROM {time_range.rows} WHERE kind = 'span' LIMIT 1"
    return running(store, time_range, is_wanted) | {
        "frames": with_display_names(listed),
        "left_out": len(frames) - len(kept),
        "has_only_spans": measure == "host" and not rows and bool(fetch(store, spans)),
    }
