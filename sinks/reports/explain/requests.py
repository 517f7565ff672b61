"""What the slowest 1% of a model's requests spent their time on, beside its typical requests.

The view `slowest_requests` picks a bounded number of each, and shares out their time.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from statistics import fmean
from typing import Any

from gputrail.schemas.models.reports import Selection
from gputrail.sinks.query import filters
from gputrail.sinks.query.store import Store
from gputrail.sinks.reports.explain.findings import MIN_SHARE, Finding
from gputrail.sinks.reports.render import format_duration

# With fewer requests than this, the slowest is as likely to be chance.
_MIN_REQUESTS = 20
# Only about this many of the latest are read, which bounds the time and the memory.
_MAX_REQUESTS = 50_000
# The slowest requests, and each part of them, are slow if they take this many times what a typical
# request would for as many tokens. All their parts together must also lose this much.
_SLOW_FACTOR = 1.5
_MIN_LOST_NS = 20_000_000
# The model's own work varies with whatever else the machine does. It takes this factor, if the
# slowest 1% are fewer than this many.
_SLOW_FACTOR_OF_FEW, _FEW = 3.0, 5
# A span or a function is named if it holds this share of the time that a part lost.
_MOST = 0.5
# This share of the slow requests, and of the typical, must have all their figures.
_MIN_WHOLE = 0.9

# The parts of a request, which add up: their columns, and what the time was spent on.
_PARTS = {
    "queue_ns": "queueing",
    "prefill_ns": "prefill",
    "decode_ns": "decoding",
    "gc_ns": "garbage collection",
    "compile_ns": "compiling",
    "overtaken_ns": "either queueing or the handler",
    "other_ns": "the handler's own code",
}

_Row = dict[str, Any]


def explain_requests(
    store: Store, selection: Selection
) -> tuple[list[Finding], list[str], list[str]] | None:
    """Return findings, unknowns and notes, or None if the selection has no requests."""
    notes = []
    if since_ns := _start_of_latest(store, selection):
        selection = replace(selection, since_ns=since_ns)
        notes.append(
            f"Only about the latest {_MAX_REQUESTS:,} requests for the model were judged. "
            "--until selects earlier ones."
        )
    [(requests, for_a_model, names)] = store.rows(
        f"""SELECT count(*), count(source), count(DISTINCT peers) FILTER (source IS NOT NULL)
            FROM {filters.view_where("_compared_requests", selection)}"""
    )
    if not requests:
        return None
    if not for_a_model:
        if store.rows("SELECT 1 FROM _step_minutes WHERE step IS NOT NULL LIMIT 1"):
            return None  # a job that also answers health checks
        unknown = (
            f"None of the {requests:,} request(s) is known to have called generate, or is vLLM's "
            "or SGLang's, so they were not judged. `gputrail requests` has their durations."
        )
        return [], [unknown], []

    source = filters.view_where("slowest_requests", selection)
    found = store.sql(f"FROM {source} ORDER BY request_count DESC, run, service, version, name")
    rows = found.to_arrow_table().to_pylist(maps_as_pydicts="strict")
    grouped = groupby(rows, lambda row: (row["run"], row["service"], row["version"], row["name"]))
    tails = [_Tail(list(peers), source) for _, peers in grouped]
    judged = [tail for tail in tails if tail.count >= _MIN_REQUESTS]
    findings = [finding for tail in judged for finding in tail.findings()]
    unknowns = [unknown for tail in judged for unknown in tail.unknowns()]
    notes += [tail.describe() for tail in tails]
    if not judged:
        unknowns.append(
            f"With {for_a_model:,} request(s) for the model, there are too few to tell why the "
            f"slowest are slow. That takes {_MIN_REQUESTS} of one name, after each process's first."
        )
    elif names > len(tails):
        notes.append(
            f"Requests with {names - len(tails):,} other name(s) were few or took little of the "
            "time, and were not judged."
        )
    return sorted(findings, key=lambda finding: -finding.lost_ns), unknowns, notes


def _start_of_latest(store: Store, selection: Selection) -> int | None:
    """Return the time from which to read, or None if all the selection can be."""
    found = store.rows(
        f"""SELECT start_ns FROM _spans
            WHERE (kind = 'marker' AND name = 'gputrail.generation'
                   OR kind = 'span' AND _has_engine_figures(attributes))
              AND {filters.labelled(selection)} AND {filters.in_time(selection, "start_ns")}
            ORDER BY start_ns DESC LIMIT 1 OFFSET {_MAX_REQUESTS}"""
    )
    return found[0][0] if found else None


def _mean(rows: list[_Row], column: str) -> float:
    known = [row[column] for row in rows if row[column] is not None]
    return fmean(known) if known else 0.0


def _time(nanoseconds: float) -> str:
    return format_duration(round(nanoseconds)) if nanoseconds >= 1 else "no time"


class _Tail:
    """The slowest requests of one name, and the typical ones. Times are means over requests."""

    def __init__(self, rows: list[_Row], source: str) -> None:
        self._first, self._source = rows[0], source
        self.count: int = rows[0]["request_count"]
        self._slow = [row for row in rows if row["is_slow"]]
        self._typical = [row for row in rows if not row["is_slow"]]
        self._duration_ns = _mean(self._slow, "duration_ns")
        self._spent_ns = {part: _mean(self._slow, part) for part in _PARTS}
        self._typical_ns = {part: _mean(self._typical, part) for part in _PARTS}
        # More tokens take longer, and that is no fault. A call that raised has no count of them.
        for_their_tokens_ns = fmean(
            self._typical_ns["decode_ns"] if row["tokens"] is None else row["usual_decode_ns"] or 0
            for row in self._slow
        )
        self._expected_ns = self._typical_ns | {"decode_ns": for_their_tokens_ns}
        self._lost_ns = self._duration_ns - sum(self._expected_ns.values())
        self._is_whole = all(
            _mean(side, "is_whole") >= _MIN_WHOLE for side in (self._slow, self._typical) if side
        )

    def findings(self) -> Iterator[Finding]:
        ranks = sorted({row["rank"] for row in self._slow} - {None})
        for part in self._slow_parts():
            if self._can_tell(part):
                cause, location, detail, advice = self._diagnose(part)
                lost_ns = self._lost_in(part)
                yield Finding(
                    cause=cause,
                    ranks=ranks,
                    location=location,
                    lost_ns=round(lost_ns * self._first["slow_count"] / max(len(ranks), 1)),
                    share=lost_ns / self._duration_ns,
                    evidence=f"{self._durations()} {self._comparison(part)} {detail}".rstrip(),
                    advice=advice,
                    sql=self._sql(part),
                )

    def unknowns(self) -> Iterator[str]:
        name = self._first["name"]
        unclear = {part for part in self._slow_parts() if not self._can_tell(part)}
        if "overtaken_ns" in unclear:
            yield (
                f"The slowest requests named {name} lost {_time(self._lost_in('overtaken_ns'))} "
                "before generate, while later requests went first. Either the handler was busy, "
                "or they lost their place in the queue, as threading.Lock allows. A span or range "
                "named queue around the wait for the model settles it."
            )
        if unclear - {"overtaken_ns"}:
            yield (
                f"The slowest requests named {name} are slow, but lack the figures that tell "
                "queueing, prefill, more tokens and slower tokens apart. `gputrail requests` shows "
                "which. A call of generate must not raise, and on a GPU may need a streamer."
            )
        if count := self._first["unexplained_count"]:
            yield (
                f"{count:,} request(s) named {name} were as slow as the slowest 1%, and no call of "
                "generate is known for them. They ended before it, or it is in `losses`. "
                "`gputrail requests` has their traces."
            )

    def describe(self) -> str:
        shares = sorted(self._spent_ns.items(), key=lambda spent: -spent[1])
        spent = ", ".join(
            f"{time_ns / self._duration_ns:.0%} on {_PARTS[part]}"
            for part, time_ns in shares
            if time_ns >= self._duration_ns / 100
        )
        sentences = [self._durations(), f"That time went {spent}."]
        if not self._is_whole:
            sentences.append("Some lack a figure, so that split is rough.")
        if self.count < _MIN_REQUESTS:
            sentences.append("They are too few to judge.")
        elif not self._slow_parts():
            extra_ns = self._duration_ns - _mean(self._typical, "duration_ns")
            if extra_ns >= _MIN_LOST_NS and self._lost_ns <= _MOST * extra_ns:
                sentences.append(f"The difference is mostly more tokens: {self._tokens('tokens')}.")
            else:
                sentences.append("The difference is too small to be a finding.")
        if warm_up := self._first["warm_up_count"]:
            sentences.append(f"The first {warm_up:,} were warm-up, and are left out.")
        return " ".join(sentences)

    def _is_slow(self) -> bool:
        expected_ns = self._duration_ns - self._lost_ns
        return self._lost_ns >= _MIN_LOST_NS and self._duration_ns >= _SLOW_FACTOR * expected_ns

    def _lost_in(self, part: str) -> float:
        # A compile on another thread takes moments from the other parts, without adding as many.
        return min(self._spent_ns[part] - self._expected_ns[part], self._lost_ns)

    def _slow_factor(self, part: str) -> float:
        if part in ("prefill_ns", "decode_ns") and len(self._slow) < _FEW:
            return _SLOW_FACTOR_OF_FEW
        return _SLOW_FACTOR

    def _slow_parts(self) -> list[str]:
        return [
            part
            for part in _PARTS
            if self._is_slow()
            and self._lost_in(part) >= MIN_SHARE * self._duration_ns
            and self._spent_ns[part] >= self._slow_factor(part) * self._expected_ns[part]
        ]

    def _can_tell(self, part: str) -> bool:
        """Where a figure is missing, its time counts as decoding, or for an engine as the rest."""
        if part == "overtaken_ns":
            return False
        if part == "other_ns" and not self._first["is_engines"]:
            return True
        return self._is_whole or part not in ("decode_ns", "other_ns")

    def _durations(self) -> str:
        slow_count, name = self._first["slow_count"], self._first["name"]
        which = "The slowest" if slow_count == 1 else f"On average, the slowest {slow_count:,}"
        text = f"{which} of {self.count:,} request(s) named {name} took {_time(self._duration_ns)}"
        if self._typical:
            text += f", and a typical one {_time(_mean(self._typical, 'duration_ns'))}"
        return f"{text}."

    def _comparison(self, part: str) -> str:
        usual = "at the usual pace of tokens" if part == "decode_ns" else "in a typical one"
        return (
            f"Of that, {_time(self._spent_ns[part])} went on {_PARTS[part]}, against "
            f"{_time(self._expected_ns[part])} {usual}."
        )

    def _tokens(self, column: str) -> str:
        return f"{_mean(self._slow, column):,.0f} against {_mean(self._typical, column):,.0f}"

    def _holder(self, column: str, part: str) -> tuple[str, float] | None:
        """The innermost name in this column that holds most of the part's loss, and its time."""
        slow_ns: Counter[str] = Counter()
        typical_ns: Counter[str] = Counter()
        for rows, totals in ((self._slow, slow_ns), (self._typical, typical_ns)):
            for row in rows:
                totals.update({name: ns / len(rows) for name, ns in row[column].items() if ns})
        least_ns = _MOST * self._lost_in(part)
        holders = [name for name in slow_ns if slow_ns[name] - typical_ns[name] >= least_ns]
        name = min(holders, key=lambda name: (slow_ns[name], name), default=None)
        return None if name is None else (name, slow_ns[name])

    def _diagnose(self, part: str) -> tuple[str, str | None, str, str]:
        """The cause, its location, more evidence, and the next step."""
        if part == "queue_ns":
            advice = (
                "Serve more requests at once, by batching them or with another replica. Until "
                "then, refuse requests while the queue is long."
            )
            return "queueing", None, "", advice
        if part == "gc_ns":
            advice = (
                "Call gc.freeze() once the model has loaded, and after building any large cache, "
                "so that collections skip those objects."
            )
            detail = "A collection on any thread holds up every request of its process."
            return "garbage_collection", None, detail, advice
        if part == "compile_ns":
            advice = (
                "Run `gputrail jit` to see what changed, and warm the server up with those shapes "
                "before it takes requests."
            )
            if function := self._holder("compiles_ns", part):
                return "compile", function[0], f"Most of that was for {function[0]}.", advice
            return "compile", None, "", advice
        if part == "other_ns":
            return "stall", *self._diagnose_stall()
        if part == "prefill_ns":
            return "prefill", None, *self._diagnose_prefill()
        detail = f"Their count of tokens does not explain that: {self._tokens('tokens')}."
        sharing, advice = self._diagnose_model()
        return "decode", None, f"{detail} {sharing}", advice

    def _diagnose_stall(self) -> tuple[str | None, str, str]:
        if span := self._holder("spans_ns", "other_ns"):
            name, time_ns = span
            advice = f"Give {name} a time limit, cache its result, or move it out of the request."
            return name, f"The span or range {name} took {_time(time_ns)}.", advice
        if self._first["is_engines"]:
            advice = (
                "Look at the engine's front end, which tokenises prompts and loads their media."
            )
            return None, "That is outside the engine's queue and the model's work.", advice
        advice = (
            "Put a span or a gputrail.range around each thing that the handler does before and "
            "after the model's work, and this finding will name the slow one. Name any wait for "
            "the model queue."
        )
        return None, "No span or range holds most of that.", advice

    def _diagnose_prefill(self) -> tuple[str, str]:
        usual = _mean(self._typical, "prompt_tokens")
        if not usual:
            return self._diagnose_model()
        lengths = self._tokens("prompt_tokens")
        if _mean(self._slow, "prompt_tokens") >= _SLOW_FACTOR * usual:
            advice = "Limit the length of prompts, or cache the prefix that long prompts share."
            return f"The prompts had more tokens: {lengths}.", advice
        sharing, advice = self._diagnose_model()
        return f"The prompts' tokens do not explain that: {lengths}. {sharing}", advice

    def _diagnose_model(self) -> tuple[str, str]:
        """Why the model was slower at the same work."""
        slow, typical = (
            _mean(rows, "shared_ns") / max(_mean(rows, "prefill_ns") + _mean(rows, "decode_ns"), 1)
            for rows in (self._slow, self._typical)
        )
        if slow >= _MOST:
            return (
                f"Other calls of generate ran in the process for {slow:.0%} of the model's time, "
                f"against {typical:.0%}.",
                "Limit how many calls of generate run at once, or batch the requests into one.",
            )
        return (
            "",
            "Look for other work on the GPU or the CPU at these requests' start_ns, such as larger "
            "batches or another job. `gputrail top` takes that time with --since and --until.",
        )

    def _sql(self, part: str) -> str:
        labels = " AND ".join(
            f"{column} = {filters.literal(self._first[column])}"
            for column in ("run", "service", "name")
            if self._first[column] is not None
        )
        more = {
            "prefill_ns": ", prompt_tokens, shared_ns",
            "decode_ns": ", usual_decode_ns, tokens, shared_ns",
            "compile_ns": ", compiles_ns",
            "other_ns": ", spans_ns",
        }.get(part, "")
        return (
            f"SELECT trace_id, is_slow, start_ns, duration_ns, {part}{more} FROM {self._source} "
            f"WHERE {labels} ORDER BY duration_ns DESC"
        )
