"""JitBackendOptimizationTrace: what a just-in-time compiler did in one run."""

from typing import Literal

from pydantic import BaseModel, Field

from gputrail.schemas.models.node_stats import Count


class Decline(BaseModel):
    """Code that the compiler would not take. It handed that code to no other back end."""

    unit: Literal["function", "region"] = Field(description="A whole function, or a part of one.")
    reason: str = Field(description="The compiler's reason, in lower case with underscores.")
    count: Count = Field(description="How often.")


class Fallback(BaseModel):
    """Functions that the compiler left to a slower back end."""

    to: str = Field(description="That back end: `eager` or `object_mode`.")
    reason: str = Field(description="The compiler's reason, in lower case with underscores.")
    count: Count = Field(description="How often.")


class BackendOptimizationTrace(BaseModel):
    """What ran, in one vocabulary for all compilers. A stage that ran may have changed nothing."""

    backend: str = Field(default="", description="The compiler.")
    optimizer_stages: list[str] = Field(
        default=[], description="Those of optimize_ir and optimize_loops that were seen to run."
    )
    lowering_stages: list[str] = Field(
        default=[], description="The same for capture, infer_types, lower and generate_code."
    )
    declines: list[Decline] = Field(default=[], description="By unit and reason.")
    fallbacks: list[Fallback] = Field(default=[], description="By back end and reason.")


class JitStage(BaseModel):
    """A stage, under the compiler's own name for it."""

    name: str
    runs: Count = Field(description="How often it ran.")
    self_ns: Count = Field(description="Its time, less the stages and compiles inside it.")


class JitOptimizationTrace(BaseModel):
    """The compiler's own account. Its stages are not claimed to be optimiser passes."""

    lowering_stages: list[JitStage] = Field(default=[], description="In order of their first run.")
    compile_ns: Count = Field(default=0, description="All its time, less other compilers' inside.")


class RunOutcome(BaseModel):
    """How the traced code ended."""

    output: str = Field(default="", description="What the program gave as its result, if anything.")
    error: str | None = Field(default=None, description="The exception that ended it.")


class JitBackendOptimizationTrace(BaseModel):
    """Evidence of what a just-in-time compiler did in one run, stage by stage."""

    shared: BackendOptimizationTrace = Field(default_factory=BackendOptimizationTrace)
    native: JitOptimizationTrace = Field(default_factory=JitOptimizationTrace)
    function_attempts: Count = Field(
        default=0, description="Dynamo frames; Numba, Triton, JAX and CuPy compiles."
    )
    function_successes: Count = Field(default=0, description="Those that ended with no error.")
    region_attempts: Count = Field(
        default=0,
        description="Parts of functions: graphs and graph breaks; lifted or parallel loops.",
    )
    region_successes: Count = Field(default=0, description="Those that were compiled.")
    declines: str = Field(
        default="",
        description="`functions[reason=n,…]; loops[reason=n,…]`. Each group sums to its attempts "
        "less its successes, and an empty one is left out.",
    )
    execution: str = Field(
        default="",
        description="`functions deopts=n`, the recompiles. A figure that the compiler does not "
        "expose is left out.",
    )
    outcome: RunOutcome = Field(default_factory=RunOutcome)
