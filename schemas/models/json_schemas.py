"""The JSON Schemas in schemas/json, generated from the models."""

import json
from typing import Any

from pydantic import BaseModel

from gputrail.schemas.models.jit_trace import JitBackendOptimizationTrace
from gputrail.schemas.models.node_stats import NodeStats
from gputrail.schemas.models.trace_opts import TraceOpts

MODELS: list[type[BaseModel]] = [NodeStats, TraceOpts, JitBackendOptimizationTrace]


def json_schema(model: type[BaseModel]) -> str:
    schema: dict[str, Any] = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema |= model.model_json_schema()
    # Pydantic would give a default in its Python form, which for a duration the schema rejects.
    for name, default in model().model_dump(mode="json").items():
        schema["properties"][name]["default"] = default
    return json.dumps(schema, indent=2) + "\n"
