"""What a back end is given and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from truefuse.engine.format.plan import KernelCode, Target
from truefuse.ir import Graph, Value
from truefuse.passes.reductions import Splitting
from truefuse.schedule.task import Buffer, Task
from truefuse.weights import Home


def _quietly(stage: str, done: int, total: int) -> None:
    """Reports no progress."""


def _no_example(name: str) -> None:
    """Leaves timing to made-up data."""


@dataclass(frozen=True)
class Options:
    """How code is made. `effort` runs from 0 (no timing) to 5, and `progress` gets (stage, done, total)."""

    tf32: bool = True
    effort: int = 3
    timing_repeats: int = 1
    timing_cache: Path | None = None
    device_index: int = 0
    progress: Callable[[str, int, int], None] = _quietly
    example: Callable[[str], np.ndarray | None] = _no_example
    """Gives the example for a named input, which is used to time kernels whose speed depends on their data."""
    is_packed: Callable[[Value], bool] | None = None
    """Whether another engine holds this weight already. None if no engine holds any of the model's."""
    shares_at_any_cost: bool = False
    """Whether to read such a weight as it is packed, even if another packing would be much faster."""
    follows_weights: bool = False
    """Whether the engine will follow its model. A packed copy of a weight must then be checked on each call."""


@dataclass(frozen=True)
class KernelCall:
    """One launch of `Generated.kernels[kernel]`. It writes the buffers in `written` and only reads the others.

    Its result may be given the memory of one of the `donated` buffers, each element of which it reads just before it
    writes the element at the same offset.
    """

    kernel: int
    buffers: tuple[Buffer, ...]
    written: frozenset[Buffer]
    donated: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class Generated:
    """`calls` has a list for each task. Calls may bring buffers of their own: packed weights and scratch space.

    `target` is given if the code may need less of a machine than the back end's own target has.
    """

    modules: tuple[bytes, ...]
    kernels: tuple[KernelCode, ...]
    calls: tuple[tuple[KernelCall, ...], ...]
    tuned: bool = True
    target: Target | None = None


class Machine(Protocol):
    """The facts about a device that the passes and the scheduler go by. A back end's target has more."""

    @property
    def splitting(self) -> Splitting:
        """How many rows a reduction needs to keep the machine busy."""

    @property
    def has_costly_launches(self) -> bool:
        """Whether it pays to put a layer's gates in one epilogue, and a lone scalar in some other kernel."""

    @property
    def runs_concurrently(self) -> bool:
        """Whether kernels that do not depend on each other can run side by side."""

    @property
    def reads_plain_weights(self) -> bool:
        """Whether its matmuls are about as fast on a 16-bit weight as it lies in the model."""


class Backend(Protocol):
    @property
    def machine(self) -> Machine: ...

    @property
    def target(self) -> Target:
        """What an engine records of the machine."""

    @property
    def home(self) -> Home:
        """Where weights are packed: on the device, or on the host for a device that is not at hand."""

    def prepare(self, graph: Graph, in_place: bool = False) -> Graph:
        """Rewrites that suit this target, made just before scheduling. Branches and loop bodies come one by one.

        With `in_place`, it leaves out those that copy a weight for a small gain.
        """

    def generate(self, tasks: Sequence[Task], options: Options) -> Generated: ...
