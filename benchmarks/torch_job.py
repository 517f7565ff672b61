"""Runs in PyTorch's environment: times ranges and a training loop, and prints them as JSON."""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import nn

import gputrail
from benchmarks.with_blocks import ns_each

ROUNDS, RANGES = 31, 50_000
TURNS, STEPS, PROFILER_EVERY = 600, 10, 30
_WORDS, _WIDTH, _LAYERS, _BATCH, _LENGTH = 1000, 64, 4, 8, 32


def _range_costs(spool: str) -> dict[str, float]:
    assert gputrail.start(spool=spool)
    samples = defaultdict(list)
    for _ in range(ROUNDS):
        samples["range"].append(ns_each(gputrail.range, RANGES))
        gputrail.flush()
        samples["record_function"].append(ns_each(torch.profiler.record_function, 5000))
    gputrail.stop()
    return {name: statistics.median(values) for name, values in samples.items()}


def _trainer() -> tuple[nn.Module, Callable[[], None]]:
    layer = nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, batch_first=True)
    encoder = nn.TransformerEncoder(layer, _LAYERS)
    model = nn.Sequential(nn.Embedding(_WORDS, _WIDTH), encoder, nn.Linear(_WIDTH, _WORDS))
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> None:
        words = torch.randint(_WORDS, (_BATCH, _LENGTH + 1))
        optimiser.zero_grad()
        guesses = model(words[:, :-1]).flatten(0, 1)
        nn.functional.cross_entropy(guesses, words[:, 1:].flatten()).backward()
        optimiser.step()

    return model, step


def _training_costs(spool: str) -> dict[str, list[float]]:
    """For each turn, a step's CPU time in all threads, and that over its unprofiled neighbours'."""
    model, step = _trainer()

    @contextmanager
    def recording() -> Iterator[None]:
        assert gputrail.start(spool=spool)
        hooks = gputrail.instrument_torch(model)
        yield
        hooks.remove()
        gputrail.stop()

    def seconds(profiler: Callable = nullcontext) -> float:
        with profiler():
            step()  # starting is paid for once in a job's life
            gputrail.flush()
            began = time.process_time()
            for _ in range(STEPS):
                step()
            gputrail.flush()
            return (time.process_time() - began) / STEPS

    costs = defaultdict(list)
    seconds(recording), seconds(torch.profiler.profile)
    before = seconds()
    for turn in range(TURNS):
        turns = {"gputrail": recording}
        if turn % PROFILER_EVERY == 0:
            turns["torch.profiler"] = torch.profiler.profile
        for name, profiler in turns.items():
            profiled, after = seconds(profiler), seconds()
            costs[name].append(2 * profiled / (before + after))
            costs["step"].append(before := after)
    return costs


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder = sys.argv[1]
    found = _range_costs(f"{folder}/ranges/spool") | _training_costs(f"{folder}/training/spool")
    print(json.dumps(found | {"ranges": ROUNDS * RANGES, "steps": (TURNS + 1) * (STEPS + 1)}))
