"""Bounds the work of a stepwise check: a tensor that would take more than its share is recomputed on a sample."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from truefuse.ir import Value, Var
from truefuse.ir.interpreter import Interpreter
from truefuse.verify.cutout import Cutout, TooMuchWork, spread, work_of
from truefuse.verify.watch import Arrays, Job
from truefuse.weights.sources import Grid

WORK = 4e8
"""About how many elements NumPy may go through for one set of inputs. Seconds would depend on the machine's load."""
_POWERS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.42, 0.35)
"""A sample has so many positions along each axis: its size to one of these powers. The last is taken at any cost."""


@dataclass(frozen=True)
class Portion:
    """`target` follows from the `known` arrays. It is a job's own, or with a `grid` stands for that part of it."""

    target: Value
    known: Arrays
    grid: Grid | None = None
    origins: Mapping[Value, Value] | None = None


class Rationer:
    """Half the work goes to the first use of each kernel, and half to all jobs alike. Each has other positions."""

    def __init__(self, jobs: Collection[Job], symbols: Mapping[Var, int], seed: int) -> None:
        self._work = {job: sum(work_of(node, symbols) for node in job.nodes) for job in jobs}
        self._unseen, self._random = {job.kernel for job in jobs}, np.random.default_rng(seed)
        self.is_ample = sum(self._work.values()) <= WORK
        self._each = math.inf if self.is_ample else WORK / 2 / len(jobs)
        self._first = WORK / 2 / max(len(self._unseen), 1)
        self._powers: dict[int | None, float] = {}
        self.sampled = 0
        """How many jobs were cut down."""

    def portion(self, job: Job, known: Arrays, shape: tuple[int, ...], machine: Interpreter) -> Portion:
        is_repeat = job.kernel not in self._unseen
        limit = self._each if is_repeat else self._each + self._first
        self._unseen.discard(job.kernel)
        if self._work[job] <= limit or 0 in shape or not job.symbols <= machine.symbols.keys():
            return Portion(job.target, known)
        for power in (x for x in _POWERS if x <= self._powers.get(job.kernel, 1)):
            grid = tuple(spread(size, math.ceil(size**power), self._random) for size in shape)
            cutout = Cutout(known, machine, math.inf if power == _POWERS[-1] else limit)
            with contextlib.suppress(TooMuchWork):
                target = cutout.of(job.target, grid)
                break
        if is_repeat:
            self._powers[job.kernel] = power
        self.sampled += tuple(map(len, grid)) != shape
        return Portion(target, cutout.known(target), grid, cutout.origins)
