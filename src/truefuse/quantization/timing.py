"""How long each layer takes in an engine."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from truefuse.engine import Engine
from truefuse.engine.execution.limits import Limits
from truefuse.engine.execution.profile import KernelTime

_MOST_ROUNDS, _AMPLE_SECONDS = 4, 0.3
_ANY_LIMITS = Limits(1.0, 1.0)
_MARGIN, _LEAST_LOSS = 0.1, 1e-5
_WORTH_A_BUILD = 0.02
"""As a share of the whole engine's time."""

Kernels = Sequence[Sequence[KernelTime]]
Seconds = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Times:
    """Seconds for each layer in a quantised engine and in the float one, and for the whole of the first."""

    ours: dict[str, float]
    floats: dict[str, float]
    whole: float

    @property
    def saved(self) -> dict[str, float]:
        return {name: self.floats[name] - seconds for name, seconds in self.ours.items() if name in self.floats}

    def slower(self, layers: Collection[str]) -> set[str]:
        """Those that lose more than timings differ from one build to the next, if together they lose enough."""
        saved = self.saved
        found = {name for name in layers if name in saved and is_slower(self.ours[name], self.floats[name])}
        return found if -sum(saved[name] for name in found) > _WORTH_A_BUILD * self.whole else set()


def layer_times(
    engines: Sequence[Engine], inputs: Mapping[str, np.ndarray], layers: Set[str], optional: Collection[str]
) -> Times:
    """For a quantised engine and the float one. The `optional` layers could go back to floats."""

    def times(kernels: Kernels, seconds: Seconds) -> Times:
        # Both engines have the same attention, say, but only one is tuned.
        common = set.intersection(*({x.sources for x in each if layers.isdisjoint(x.sources)} for each in kernels))
        ours, floats = (
            by_layer(each, [0 if x.sources in common else t for x, t in zip(each, best)], layers)
            for each, best in zip(kernels, seconds)
        )
        return Times(ours, floats, sum(seconds[0]))

    return times(*_in_turns(engines, inputs, lambda *found: bool(times(*found).slower(optional))))


def is_faster(engine: Engine, other: Engine, inputs: Mapping[str, np.ndarray]) -> bool:
    def is_close(_: Kernels, seconds: Seconds) -> bool:
        return sum(seconds[0]) > (1 - _MARGIN) * sum(seconds[1])

    ours, theirs = map(sum, _in_turns([engine, other], inputs, is_close)[1])
    return ours < theirs


def _in_turns(
    engines: Sequence[Engine], inputs: Mapping[str, np.ndarray], is_in_doubt: Callable[[Kernels, Seconds], bool]
) -> tuple[Kernels, Seconds]:
    """Each kernel's best time counts. A busy machine makes any look slower, but a slow model's turns are dear."""
    start, rounds = time.perf_counter(), []
    for _ in range(_MOST_ROUNDS):
        kernels = [engine.profile(inputs, 1, _ANY_LIMITS).kernels for engine in engines]
        rounds.append([[x.seconds for x in each] for each in kernels])
        best = [np.min(each, 0).tolist() for each in zip(*rounds)]
        if time.perf_counter() - start > _AMPLE_SECONDS and not is_in_doubt(kernels, best):
            break
    return kernels, best


def by_layer(kernels: Sequence[KernelTime], seconds: Sequence[float], layers: Collection[str]) -> dict[str, float]:
    """A layer has all the time from the end of the one before, where its input is rounded. Merged layers share it."""
    ends = defaultdict(list)
    for name, position in {name: i for i, x in enumerate(kernels) for name in x.sources if name in layers}.items():
        ends[position].append(name)
    found, start = dict[str, float](), 0
    for position in sorted(ends):
        found |= dict.fromkeys(ends[position], float(sum(seconds[start : position + 1])) / len(ends[position]))
        start = position + 1
    return found


def is_slower(quantized: float, floats: float) -> bool:
    """By more than timings differ from one build to the next."""
    return quantized - floats > max(_MARGIN * floats, _LEAST_LOSS)
