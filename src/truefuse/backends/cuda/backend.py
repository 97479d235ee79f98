"""Renders candidates for each distinct kernel, compiles them, and keeps the fastest."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from truefuse._version import __version__
from truefuse.backends.base import Call, Generated, Options
from truefuse.backends.cuda import attention, loops, ordered, tiling
from truefuse.backends.cuda.choices import Choices
from truefuse.backends.cuda.compiler import Compiled, compile_all, triton_version
from truefuse.backends.cuda.gpu import Gpu
from truefuse.backends.cuda.prepare import prepare
from truefuse.backends.cuda.source import Rendered
from truefuse.backends.cuda.timing import Stopwatch, exclusive_use
from truefuse.engine.cuda import driver
from truefuse.engine.plan import Target
from truefuse.engine.store import content_key
from truefuse.errors import BuildError
from truefuse.ir import Graph, sym
from truefuse.schedule.kernel import Attention, Contraction, Kernel, Loops, Ordered, extent, typical_step
from truefuse.schedule.loops import normalized
from truefuse.schedule.task import Buffer, Task

logger = logging.getLogger(__name__)
_TIMED_AT_EFFORT = (1, 2, 4, 6, 12, 24)


@dataclass(frozen=True)
class Candidate:
    """One way to render a kernel."""

    label: str
    render: Callable[[], Rendered]


class CudaBackend:
    """Builds for the GPU at `device_index`, or, with no timing, for an `arch` that need not be present."""

    lanes = 512

    def __init__(self, arch: str | None = None, device_index: int = 0) -> None:
        self.device = None if arch else driver.device(device_index)
        self.gpu = (
            Gpu.named(f"sm_{self.device.capability}", self.device.processors) if self.device else Gpu.named(arch or "")
        )
        self.target = Target("cuda", self.gpu.arch)

    def prepare(self, graph: Graph) -> Graph:
        return prepare(graph)

    def generate(self, tasks: Sequence[Task], options: Options) -> Generated:
        users: dict[Kernel, list[Task]] = defaultdict(list)
        for task in tasks:
            users[task.kernel].append(task)
        chosen = self.choose(users, options)
        number = {kernel: position for position, kernel in enumerate(users)}
        codes = (
            dataclasses.replace(
                chosen[kernel].code, module=position, source=_heading(users[kernel]) + chosen[kernel].code.source
            )
            for kernel, position in number.items()
        )
        calls = tuple((_call(task, number[task.kernel], chosen[task.kernel].rendered),) for task in tasks)
        modules = tuple(chosen[kernel].cubin for kernel in users)
        return Generated(modules, tuple(codes), calls, tuned=self.device is not None and options.effort > 0)

    def choose(self, users: dict[Kernel, list[Task]], options: Options) -> dict[Kernel, Compiled]:
        choices, keys, waiting, limits = Choices(options.timing_cache), {}, {}, {}
        for kernel in users:
            found = candidates(kernel, self.gpu, options.tf32)
            limits[kernel] = _TIMED_AT_EFFORT[options.effort] if self.device and len(found) > 1 else 1
            if self.device and limits[kernel] > 1:
                context = f"{self.device.name} {triton_version()} {__version__} {options.effort} {[x.hint for x in kernel.symbols]}"
                keys[kernel] = content_key(found[0].render().source, context)
                if known := [x for x in found if x.label == choices.get(keys[kernel])]:
                    found, limits[kernel] = known + found, 1
            waiting[kernel] = found
        usable = self._compile(waiting, limits, users, options)
        winners = self._fastest(usable, options)
        choices.update({key: winners[kernel][0] for kernel, key in keys.items()})
        return {kernel: compiled for kernel, (_, compiled) in winners.items()}

    def _compile(
        self,
        waiting: dict[Kernel, list[Candidate]],
        limits: dict[Kernel, int],
        users: dict[Kernel, list[Task]],
        options: Options,
    ) -> dict[Kernel, dict[str, Compiled]]:
        """The first candidates of each kernel, or later ones where none of those fits the card."""
        usable: dict[Kernel, dict[str, Compiled]] = {kernel: {} for kernel in waiting}
        failures: dict[Kernel, str] = {}
        while batch := [(kernel, x) for kernel, found in waiting.items() for x in found[: limits[kernel]]]:
            results = compile_all(
                [x.render() for _, x in batch], self.gpu, functools.partial(options.progress, "compiling")
            )
            for (kernel, candidate), result in zip(batch, results):
                if isinstance(result, Compiled):
                    usable[kernel][candidate.label] = result
                else:
                    logger.debug("%s cannot be used: %s", candidate.label, result)
                    failures.setdefault(kernel, result)
            waiting = {kernel: found[limits[kernel] :] for kernel, found in waiting.items() if not usable[kernel]}
        for kernel in (kernel for kernel, found in usable.items() if not found):
            names = ", ".join(map(str, users[kernel][0].sources))
            raise BuildError(f"Triton could not compile the kernel for {names}:\n{failures[kernel]}")
        return usable

    def _fastest(
        self, usable: dict[Kernel, dict[str, Compiled]], options: Options
    ) -> dict[Kernel, tuple[str, Compiled]]:
        winners = {kernel: next(iter(found.items())) for kernel, found in usable.items()}
        contests = [(kernel, list(found.values())) for kernel, found in usable.items() if len(found) > 1]
        if self.device is None or not contests:
            return winners
        with exclusive_use(), self.device.current():
            stopwatch = Stopwatch(self.device, contests, options.timing_repeats)
            for done, (kernel, _) in enumerate(contests, 1):
                times = {label: stopwatch.seconds(kernel, compiled) for label, compiled in usable[kernel].items()}
                best = min(times, key=times.__getitem__)
                winners[kernel] = best, usable[kernel][best]
                logger.debug("timed %s", winners[kernel][1].code.entry, extra={"kernel": kernel, "times": times})
                options.progress("timing", done, len(contests))
        return winners


def candidates(kernel: Kernel, gpu: Gpu, tf32: bool) -> list[Candidate]:
    """Every way to render `kernel` that is worth a try, the likeliest first."""
    configs: Sequence[object]
    if isinstance(kernel, Contraction) and not tiling.suits_tensor_cores(kernel):
        # A long sum over neighbouring elements is shared by a block's threads, and any other is each thread's own.
        is_long = sym.hint(extent(kernel.k)) > 64 or not sym.is_static(extent(kernel.k))
        is_row = is_long and (
            sym.hint(kernel.points) < 1 << 16 or typical_step(getattr(kernel.b, "offset", 0), kernel.k[-1]) == 1
        )
        return candidates(normalized(kernel.as_loops(rows=is_row)), gpu, tf32)
    if isinstance(kernel, Contraction):
        configs = tiling.candidates(kernel, gpu, tf32)
    elif isinstance(kernel, Attention):
        configs = attention.candidates(kernel, gpu, tf32)
    elif isinstance(kernel, Loops):
        configs = loops.candidates(kernel, gpu)
    else:
        assert isinstance(kernel, Ordered)
        configs = ordered.candidates(kernel)
    return [Candidate(repr(x), functools.cache(functools.partial(x.render, kernel, gpu))) for x in configs]  # type: ignore[attr-defined]


def _call(task: Task, position: int, rendered: Rendered) -> Call:
    scratch = tuple(Buffer(x.space, x.dtype, x.size) for x in rendered.scratch)
    written = {task.buffers[store.arg.position] for store in task.kernel.stores}
    return Call(position, task.buffers + scratch, frozenset(written.union(scratch)))


def _heading(tasks: Sequence[Task]) -> str:
    """A comment that names the model's nodes. Names come from the model, so only harmless characters are kept."""
    names = re.sub(r"[^\w.,()/ -]", "_", ", ".join(map(str, tasks[0].sources[:24])), flags=re.ASCII) or "a copy"
    text = f"Computes {names}" + f", and the like in {len(tasks) - 1} more places" * (len(tasks) > 1)
    return textwrap.fill(text, 120, initial_indent="# ", subsequent_indent="# ") + "\n"
