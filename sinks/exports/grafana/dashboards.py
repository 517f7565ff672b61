"""The dashboards, in the JSON that Grafana imports and provisions."""

from typing import Any, NamedTuple

from gputrail.schemas import native

Json = dict[str, Any]

PROMETHEUS = {"type": "prometheus", "uid": "gputrail-prometheus"}
JAEGER = {"type": "jaeger", "uid": "gputrail-traces"}


class _Panel(NamedTuple):
    title: str
    description: str
    unit: str
    queries: dict[str, str]  # by legend
    type: str = "timeseries"


_NODES = '{service="$service", version=~"$version", kind=~"$kind", name=~"$name"}'
_PROCESSES = '{service=~"$service", host=~"$host"}'
_HOSTS = '{host=~"$host"}'

_DURATION = "gputrail_node_duration_seconds"
_NODE = "{{name}} ({{kind}}, {{version}})"
_PROCESS = "{{service}} {{host}} rank={{rank}} slot={{slot}} device={{device}}"
_DEVICE = "{{host}} {{uuid}}"
_TOTAL_TIME = f"increase({_DURATION}_sum{_NODES}[$__range])"


def _node_rate(metric: str, more: str = "") -> str:
    return f"sum by (version, kind, name{more}) (rate({metric}{_NODES}[$__rate_interval]))"


def _top(metric: str) -> dict[str, str]:
    return {_NODE: f"topk(10, {_node_rate(metric)} > 0)"}


def _of_the_largest(expression: str) -> dict[str, str]:
    return {_NODE: f"({expression}) and topk(10, {_node_rate(f'{_DURATION}_sum')} > 0)"}


def _percentile(percent: int) -> _Panel:
    buckets = _node_rate(f"{_DURATION}_bucket", ", le")
    return _Panel(
        f"p{percent} duration, within a factor of 2",
        "Prometheus estimates it from buckets that double, from 512 ns to 69 s, and shows anything "
        "longer as 69 s. `gputrail top` has it within 2%.",
        "s",
        _of_the_largest(f"histogram_quantile({percent / 100}, {buckets})"),
    )


_NODE_PANELS = [
    _Panel(
        "Time per second",
        "Summed over processes, threads and streams. A range's time includes those inside it. "
        f"{native.WHOLE_GRAPH} is all the graphs that were traced whole, with their inner gaps. "
        "Their kernels are not listed.",
        "s",
        _top(f"{_DURATION}_sum"),
    ),
    _Panel(
        "Executions per second",
        "An execution counts when it reaches the store.",
        "ops",
        _top(f"{_DURATION}_count"),
    ),
    _Panel(
        "Mean duration",
        "Exact, for the ten nodes that take the most time. Each version has its own line.",
        "s",
        _of_the_largest(f"{_node_rate(f'{_DURATION}_sum')} / {_node_rate(f'{_DURATION}_count')}"),
    ),
    _Panel(
        "Self time per second",
        "The time in which no range inside the node was running.",
        "s",
        _top("gputrail_node_self_seconds_total"),
    ),
    _percentile(50),
    _percentile(99),
    _Panel(
        "Bytes allocated per second",
        "Registered allocations, freed or not, nested ranges included.",
        "binBps",
        _top("gputrail_node_allocated_bytes_total"),
    ),
    _Panel(
        "Errors per second",
        "Ranges that an exception ended, and CUDA calls that failed.",
        "ops",
        _top("gputrail_node_errors_total"),
    ),
    _Panel(
        "Total time in the time range",
        "Prometheus estimates it from the scrapes. An import, or a job that has ended, shows here.",
        "s",
        {_NODE: f"sort_desc(topk(10, sum by (version, kind, name) ({_TOTAL_TIME}) > 0))"},
        "bargauge",
    ),
]


def _device(title: str, description: str, unit: str, **metrics: str) -> _Panel:
    queries = {
        f"{_DEVICE} {legend}": f"gputrail_device_{metric}{_HOSTS}"
        for legend, metric in metrics.items()
    }
    return _Panel(title, f"{description} It is the whole GPU's, from NVML.", unit, queries)


_GPU_PANELS = [
    _Panel(
        "GPU busy",
        "The share of the time in which a process had a kernel, copy or memset running. Work "
        "counts when it reaches the store, so a short window or a backlog can show over 100%. "
        "In the folded part, streams that ran at once may count twice. CUDA graphs that were "
        "traced whole count with their inner gaps, and hide their collectives.",
        "percentunit",
        {
            _PROCESS: f"rate(gputrail_gpu_busy_seconds_total{_PROCESSES}[$__rate_interval])",
            f"{_PROCESS}, the folded part": (
                f"rate(gputrail_gpu_busy_folded_seconds_total{_PROCESSES}[$__rate_interval]) > 0"
            ),
            f"{_PROCESS}, in whole graphs": (
                f"rate(gputrail_gpu_graph_seconds_total{_PROCESSES}[$__rate_interval]) > 0"
            ),
        },
    ),
    _Panel(
        "Memory of each process",
        "One allocator may lie inside another, so the lines do not add up.",
        "bytes",
        {
            f"{_PROCESS} {{{{allocator}}}}": f"gputrail_memory_in_use_bytes{_PROCESSES}",
            f"{_PROCESS} {{{{allocator}}}} reserved": f"gputrail_memory_reserved_bytes{_PROCESSES}",
        },
    ),
    _device(
        "Utilization",
        "The share of the time in which a kernel ran, and in which memory was read or written.",
        "percentunit",
        kernels="utilization_ratio",
        memory="memory_utilization_ratio",
    ),
    _device(
        "Device memory",
        "Memory in use, and in all.",
        "bytes",
        used="memory_used_bytes",
        capacity="memory_capacity_bytes",
    ),
    _device(
        "Power", "Power, and its limit.", "watt", drawn="power_watts", limit="power_limit_watts"
    ),
    _device("Temperature", "The die's temperature.", "celsius", GPU="temperature_celsius"),
    _device("Clocks", "The speed.", "hertz", SM="sm_clock_hertz", memory="memory_clock_hertz"),
    _Panel(
        "Throttled GPUs",
        "How many have their clocks held down, for each reason but being idle.",
        "short",
        {
            "{{reason}}": "count by (reason) "
            '(gputrail_device_throttled{host=~"$host", reason!="idle"})'
        },
    ),
]

_PIPELINE_PANELS = [
    _Panel(
        "Events stored per second",
        "From every source and worker of the store. The folded ones are a part of them: they came "
        "past a process's event budget or while its spool was filling, and count in totals but are "
        "missing from timelines.",
        "ops",
        {
            "stored": "rate(gputrail_stored_events_total[$__rate_interval])",
            "folded": "rate(gputrail_folded_events_total[$__rate_interval])",
        },
    ),
    _Panel(
        "Live processes",
        "Recording processes that have not ended, and were heard from in the last minute.",
        "short",
        {"{{service}}": "gputrail_processes"},
    ),
    _Panel(
        "Hung ranks",
        "The ranks of running jobs that hang, by role. A checkpoint or an evaluation is no hang. "
        "`gputrail hangs` has their stacks.",
        "short",
        {
            "{{service}} {{run}}: {{role}}": "sum by (service, run, role) (gputrail_hung_ranks)",
            "{{service}} {{run}}: rank {{rank}} on {{host}}, {{reason}}": "gputrail_hang_culprit",
        },
    ),
    _Panel(
        "Lag",
        "How old batches are when they are stored, and how long this server's spool has waited.",
        "s",
        {"ingest": "gputrail_ingest_lag_seconds", "spool": "gputrail_spool_oldest_seconds"},
    ),
    _Panel(
        "Spool", "What waits in this server's spool.", "bytes", {"spool": "gputrail_spool_bytes"}
    ),
    _Panel(
        "Events lost per second",
        "The `losses` view says by which process, and what to do.",
        "ops",
        {"{{reason}}": "rate(gputrail_lost_events_total[$__rate_interval]) > 0"},
    ),
    _Panel(
        "Loss incidents in the time range",
        "Processes that lost events, known in number or not, and messages that were rejected.",
        "short",
        {"{{reason}}": "round(increase(gputrail_loss_incidents_total[$__range])) > 0"},
        "bargauge",
    ),
    _Panel(
        "Missing events",
        "In batches that have not arrived, though later ones have.",
        "short",
        {"missing": "gputrail_missing_events"},
    ),
    _Panel(
        "Faults",
        "1 while there is one. The server's log gives the cause.",
        "short",
        {
            "pipeline failing": "gputrail_pipeline_failing",
            "store unreadable": "1 - gputrail_store_readable",
        },
    ),
]


def _panel(panel: _Panel) -> Json:
    over_time = panel.type == "timeseries"
    options: Json = {"orientation": "horizontal", "reduceOptions": {"calcs": ["lastNotNull"]}}
    if over_time:
        options = {
            "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom"},
            "tooltip": {"mode": "multi", "sort": "desc"},
        }
    return {
        "type": panel.type,
        "title": panel.title,
        "description": panel.description,
        "datasource": PROMETHEUS,
        "fieldConfig": {
            "defaults": {"unit": panel.unit, "min": 0, "color": {"mode": "palette-classic"}},
            "overrides": [],
        },
        "options": options,
        "targets": [
            {
                "refId": chr(ord("A") + number),
                "expr": expression,
                "legendFormat": legend,
                "range": over_time,
                "instant": not over_time,
            }
            for number, (legend, expression) in enumerate(panel.queries.items())
        ],
    }


_TRACES = {
    "type": "table",
    "title": "Newest traces",
    "description": "The service's, in the time range. An id opens its timeline.",
    "datasource": JAEGER,
    "targets": [{"refId": "A", "queryType": "search", "service": "$service", "limit": 20}],
}


def _variable(name: str, source: str, several: bool = True) -> Json:
    query = f"label_values({source}, {name})"
    every = {"allValue": ".*", "current": {"text": "All", "value": "$__all"}}
    return {
        "type": "query",
        "name": name,
        "datasource": PROMETHEUS,
        "query": query,
        "definition": query,
        "refresh": 2,  # when the time range changes
        "sort": 1,
        "multi": several,
        "includeAll": several,
    } | (every if several else {})


def _dashboard(name: str, title: str, variables: list[Json], panels: list[Json]) -> Json:
    return {
        "uid": f"gputrail-{name}",
        "title": f"gputrail: {title}",
        "tags": ["gputrail"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "links": [{"type": "dashboards", "tags": ["gputrail"], "keepTime": True}],
        "templating": {"list": variables},
        "panels": [
            {"id": at + 1, "gridPos": {"x": at % 2 * 12, "y": at // 2 * 9, "w": 12, "h": 9}} | panel
            for at, panel in enumerate(panels)
        ],
    }


def dashboards() -> dict[str, Json]:
    counts = f"{_DURATION}_count"
    of_service = f'{counts}{{service="$service"}}'
    node_variables = [
        _variable("service", counts, several=False),
        _variable("version", of_service),
        _variable("kind", of_service),
        _variable("name", f'{counts}{{service="$service", kind=~"$kind"}}'),
    ]
    on_gpus = '{__name__=~"gputrail_(gpu_busy_seconds_total|memory_.*|device_power_watts)"}'
    gpu_variables = [_variable("service", on_gpus), _variable("host", on_gpus)]
    return {
        "nodes": _dashboard(
            "nodes", "nodes", node_variables, [*map(_panel, _NODE_PANELS), _TRACES]
        ),
        "gpus": _dashboard("gpus", "GPUs and memory", gpu_variables, [*map(_panel, _GPU_PANELS)]),
        "pipeline": _dashboard("pipeline", "pipeline", [], [*map(_panel, _PIPELINE_PANELS)]),
    }
