"""Picks each kernel's candidate, and the way to launch it, by timing: first alone, and then between its neighbours."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from truefuse.backends.base import Options
from truefuse.backends.cuda.compiler import Compiled
from truefuse.backends.cuda.gpu import Gpu
from truefuse.backends.cuda.timing import Stopwatch, Trial, exclusive_use
from truefuse.engine.cuda.driver import Device
from truefuse.engine.plan import Space
from truefuse.ir import sym
from truefuse.schedule.body import is_indirect
from truefuse.schedule.kernel import Kernel
from truefuse.schedule.memory import plan_memory
from truefuse.schedule.ordering import Access
from truefuse.schedule.task import Task

logger = logging.getLogger(__name__)
_FINALISTS = 4
_WITHIN_REACH = 1.25
_WORTH_A_CHANGE = 0.995
_RESERVED_SHARED_BYTES = 1024
_SAMPLED = 4096


@dataclass(frozen=True)
class Choice:
    """A candidate and how it is launched.

    A kernel that starts "early" takes whatever room the one before leaves, which can crowd its blocks onto a few
    multiprocessors. A "spread" one asks for so much shared memory that they cannot crowd. A "late" one waits.
    """

    label: str
    start: str = "early"

    def __str__(self) -> str:
        return f"{self.label}|{self.start}"

    def applied(self, compiled: Compiled, gpu: Gpu) -> Compiled:
        code = compiled.code
        if self.start == "late":
            code = dataclasses.replace(code, overlaps=False)
        elif self.start == "spread" and (each := math.ceil(sym.hint(code.grid[0]) / gpu.processors)) <= 4:
            crowded = (gpu.shared_bytes + _RESERVED_SHARED_BYTES) // (max(each, 1) + 1) - _RESERVED_SHARED_BYTES
            code = dataclasses.replace(code, shared_bytes=max(code.shared_bytes, crowded + 256))
        return dataclasses.replace(compiled, code=code)


def tune(
    tasks: Sequence[Task],
    usable: Mapping[Kernel, Mapping[str, Compiled]],
    settled: Mapping[Kernel, Choice],
    device: Device,
    gpu: Gpu,
    options: Options,
) -> dict[Kernel, Choice]:
    """A choice for every kernel. Those that are `settled` are not timed again."""
    winners = {kernel: settled.get(kernel) or Choice(next(iter(found))) for kernel, found in usable.items()}
    open_kernels = [kernel for kernel in usable if kernel not in settled]
    if not open_kernels:
        return winners
    contents = {task.kernel: _contents(task, options) for task in reversed(tasks)}

    @functools.cache
    def trial_of(kernel: Kernel, choice: Choice) -> Trial:
        return Trial(kernel, choice.applied(usable[kernel][choice.label], gpu), contents[kernel])

    def trial(kernel: Kernel, choice: Choice | None = None) -> Trial:
        return trial_of(kernel, choice or winners[kernel])

    alone: dict[Kernel, dict[str, float]] = {}
    close: dict[Kernel, dict[Choice, float]] = {}
    with exclusive_use(), device.current():
        stopwatch = Stopwatch(device, options.timing_repeats)
        for done, kernel in enumerate(open_kernels, 1):
            labels = usable[kernel] if len(usable[kernel]) > 1 else ()
            alone[kernel] = {label: stopwatch.seconds([trial(kernel, Choice(label))]) for label in labels}
            winners[kernel] = Choice(min(usable[kernel], key=lambda label: alone[kernel].get(label, 0)))
            options.progress("timing", done, 2 * len(open_kernels))
        neighbours = _neighbours(tasks)
        for done, kernel in enumerate(open_kernels, len(open_kernels) + 1):
            before, after = ([trial(x) for x in side] for side in neighbours[kernel])
            between = close[kernel] = {}
            if (
                gpu.has_dependent_launch
                and alone[kernel]
                and not any(x.is_long for x in (*before, trial(kernel), *after))
            ):
                for choice in _finalists(alone[kernel], usable[kernel], gpu):
                    between[choice] = stopwatch.seconds([*before, trial(kernel, choice), *after])
                    if between[choice] < _WORTH_A_CHANGE * between[winners[kernel]]:
                        winners[kernel] = choice
            details = {"kernel": kernel, "times": alone[kernel], "between": between, "choice": winners[kernel]}
            logger.debug("timed %s", trial(kernel).compiled.code.entry, extra=details)
            options.progress("timing", done, 2 * len(open_kernels))
        if WHOLE:
            run, offsets, size = laid_out(tasks)
            for kernel, count in Counter(task.kernel for task in run).most_common():
                if count >= 3 and close.get(kernel):
                    whole: dict[Choice, float] = {}
                    was = winners[kernel]
                    for choice in dict.fromkeys([was, *close[kernel]]):
                        trials = [trial(x.kernel, choice if x.kernel == kernel else None) for x in run]
                        whole[choice] = stopwatch.seconds_in_place(trials, offsets, size)
                        if whole[choice] < 0.997 * whole[winners[kernel]]:
                            winners[kernel] = choice
                    details = {"kernel": kernel, "times": {}, "between": whole, "choice": winners[kernel]}
                    logger.debug("timed %s", trial(kernel).compiled.code.entry, extra=details)
    return winners


WHOLE = False


def laid_out(tasks: Sequence[Task]) -> tuple[Sequence[Task], list[list[int]], int]:
    accesses = [Access(x.buffers, frozenset(x.buffers[s.arg.position] for s in x.kernel.stores), ()) for x in tasks]
    memory = plan_memory(accesses, concurrent=False)
    starts = [0, *itertools.accumulate(map(sym.hint, memory.slots))]
    offsets, size = {buffer: starts[slot] for buffer, slot in memory.slot_of.items()}, starts[-1]
    for buffer in (buffer for task in tasks for buffer in task.buffers if buffer not in offsets):
        offsets[buffer], size = size, size + (sym.hint(buffer.size) * buffer.dtype.itemsize // 256 + 1) * 256
    return tasks, [[offsets[buffer] for buffer in task.buffers] for task in tasks], size


def _finalists(times: Mapping[str, float], compiled: Mapping[str, Compiled], gpu: Gpu) -> list[Choice]:
    ranked = sorted(times, key=times.__getitem__)[:_FINALISTS]
    found = []
    for label in (label for label in ranked if times[label] <= _WITHIN_REACH * times[ranked[0]]):
        spread = Choice(label, "spread")
        found += [Choice(label), *[spread] * (spread.applied(compiled[label], gpu) != compiled[label])]
    return [*found, Choice(ranked[0], "late")]


def _neighbours(tasks: Sequence[Task]) -> dict[Kernel, tuple[tuple[Kernel, ...], tuple[Kernel, ...]]]:
    """The kernels that most often come just before and just after each one."""
    kernels = [task.kernel for task in tasks]
    counts: dict[Kernel, Counter[tuple[tuple[Kernel, ...], tuple[Kernel, ...]]]] = defaultdict(Counter)
    for i, kernel in enumerate(kernels):
        counts[kernel][tuple(kernels[max(i - 2, 0) : i]), tuple(kernels[i + 1 : i + 2])] += 1
    return {kernel: count.most_common(1)[0][0] for kernel, count in counts.items()}


def data_signature(task: Task, options: Options) -> str:
    """Tells examples apart that call for different choices: positions that run smoothly, and scattered ones."""
    return "".join(f" smooth{position}" for position, x in _contents(task, options).items() if _is_smooth(x))


def _is_smooth(array: np.ndarray) -> bool:
    """Coordinates may be interleaved, so an element's neighbour is one of the next few."""
    if array.size < _SAMPLED:
        return False
    flat = array.reshape(-1)
    at = np.linspace(0, flat.size - 4, _SAMPLED, dtype=np.int64)
    with np.errstate(all="ignore"):
        own, *near = (flat[at + lag].astype(np.float64) for lag in range(4))
        return bool(min(np.median(abs(x - own)) for x in near) < np.median(abs(own - np.median(own))) / 4)


def _contents(task: Task, options: Options) -> dict[int, np.ndarray]:
    """The example inputs that a gather reads: how scattered its positions are decides what is fastest."""
    sizes = (size for node in task.kernel.nodes for size in node.sizes)
    if not is_indirect(*sizes):
        return {}
    found = {}
    for position, buffer in enumerate(task.buffers):
        if buffer.space is Space.INPUT and buffer.value is not None:
            example = options.example(buffer.value.node["name"])
            if example is not None and example.shape == tuple(map(sym.hint, buffer.value.shape)):
                found[position] = np.ascontiguousarray(example.transpose(buffer.order), buffer.dtype.numpy)
    return found
