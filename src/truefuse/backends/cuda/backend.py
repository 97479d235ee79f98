"""Renders candidates for each distinct kernel, compiles them, and keeps the fastest."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from truefuse._version import __version__
from truefuse.backends.base import Generated, KernelCall, Options
from truefuse.backends.cuda.codegen.serpentine import alternate
from truefuse.backends.cuda.codegen.source import Rendered
from truefuse.backends.cuda.compile.compiler import Compiled, compile_all, triton_version
from truefuse.backends.cuda.compile.pool import start_ahead
from truefuse.backends.cuda.rewrites.pipeline import prepare
from truefuse.backends.cuda.target import AMPERE_AND_ADA, Gpu
from truefuse.backends.cuda.templates.table import candidates
from truefuse.backends.cuda.tune import examples
from truefuse.backends.cuda.tune.timing_cache import TimingCache
from truefuse.backends.cuda.tune.tuner import Choice, tune
from truefuse.backends.template import Candidate
from truefuse.cache.store import content_key
from truefuse.engine.cuda import driver
from truefuse.engine.cuda.limits import gpu_limits
from truefuse.engine.cuda.weights import CudaHome
from truefuse.engine.format.plan import KernelCode, Target
from truefuse.errors import BuildError
from truefuse.ir import Graph, sym
from truefuse.ir.graph import CONTRACTION_OPS
from truefuse.schedule.kernel import Kernel
from truefuse.schedule.task import Buffer, Task
from truefuse.weights import HOST, Home

logger = logging.getLogger(__name__)
_TIMED_AT_EFFORT = (1, 2, 4, 6, 12, 24)
_OFTEN, _MANY = 4, 128

Users = Mapping[Kernel, Sequence[Task]]
Shortlist = tuple[list[Candidate[Gpu, Rendered]], int]
"""A kernel's candidates, and how many of them are compiled at a time."""


class CudaBackend:
    """Builds for the GPU at `device_index`, or, with no timing, for an `arch` that need not be present.

    With `compatible`, a card of Ampere or Ada gets code that the others of those load too.
    """

    def __init__(self, arch: str | None = None, device_index: int = 0, compatible: bool = False) -> None:
        self.device = device = None if arch else driver.device(device_index)
        if device:
            self.machine = Gpu.named(f"sm_{device.capability}", device.processors, gpu_limits(device_index, half=True))
        else:
            self.machine = Gpu.named(arch or "")
        self.target = Target("cuda", self.machine.arch)
        if compatible and self.machine.arch in AMPERE_AND_ADA:
            self.machine, self.target = self.machine.compatible(), Target("cuda", AMPERE_AND_ADA[0], AMPERE_AND_ADA[1:])
        self.home: Home = CudaHome(device_index) if device else HOST

    def prepare(self, graph: Graph, in_place: bool = False) -> Graph:
        start_ahead(jobs=sum(node.op in CONTRACTION_OPS for node in graph.nodes))
        return prepare(graph, self.machine, in_place)

    def generate(self, tasks: Sequence[Task], options: Options) -> Generated:
        users: dict[Kernel, list[Task]] = defaultdict(list)
        for task in tasks:
            users[task.kernel].append(task)
        chosen, first = self.choose(tasks, users, options), {}
        codes: list[KernelCode] = []
        for kernel, compiled in chosen.items():
            first[kernel] = len(codes)
            for step in compiled.steps:
                source = _heading(users[kernel]) + step.code.source
                codes.append(dataclasses.replace(step.code, module=len(codes), source=source))
        calls = [_calls(task, first[task.kernel], chosen[task.kernel].rendered) for task in tasks]
        steps = [step for compiled in chosen.values() for step in compiled.steps]
        reversible = {position for position, step in enumerate(steps) if step.rendered.is_reversible}
        tuned = self.device is not None and options.effort > 0
        return Generated(tuple(step.cubin for step in steps), *alternate(calls, codes, reversible), tuned)

    def choose(self, tasks: Sequence[Task], users: Users, options: Options) -> dict[Kernel, Compiled]:
        """The code for each kernel: the timing cache's choice, or else the tuner's, or the first that compiles."""
        if self.device is None or options.effort == 0:
            usable = self._compile(lambda kernel: (candidates(kernel, self.machine, options), 1), users, options)
            return {kernel: next(iter(found.values())) for kernel, found in usable.items()}
        cache, keys, settled = TimingCache(options.timing_cache), {}, {}
        context = f"{self.device.name} {triton_version()} {__version__} {options.effort}"
        contents = {kernel: examples.contents(own[0], options) for kernel, own in users.items()}

        def shortlist(kernel: Kernel) -> Shortlist:
            found = candidates(kernel, self.machine, options)
            sizes, data = [x.hint for x in kernel.symbols], examples.signature(contents[kernel])
            # With the labels in the key, a new or renamed candidate makes a miss, and no stale winner holds the place.
            labels = " ".join(x.label for x in found)
            keys[kernel] = content_key(found[0].rendered.source, labels, context, f"{sizes}{data}")
            known = Choice.parse(cache.get(keys[kernel]) or "")
            if same := [x for x in found if x.label == known.label]:
                settled[kernel] = known
                return same + found, 1
            return found, _timed(options.effort, len(users[kernel]), len(users)) if kernel.takes_any_data else 1

        usable = self._compile(shortlist, users, options)
        settled = {kernel: choice for kernel, choice in settled.items() if choice.label in usable[kernel]}
        timed = [task for task in tasks if task.kernel.takes_any_data]
        winners = tune(timed, usable, settled, contents, self.device, self.machine, options)
        cache.update({keys[kernel]: str(choice) for kernel, choice in winners.items()})
        return {
            kernel: choice.applied(usable[kernel][choice.label], self.machine) for kernel, choice in winners.items()
        }

    def _compile(
        self, shortlist: Callable[[Kernel], Shortlist], users: Users, options: Options
    ) -> dict[Kernel, dict[str, Compiled]]:
        """The first candidates of each kernel, or later ones where none of those fits the card."""
        usable: dict[Kernel, dict[str, Compiled]] = {kernel: {} for kernel in users}
        failures: dict[Kernel, str] = {}
        progress, shortlist = functools.partial(options.progress, "compiling"), functools.cache(shortlist)

        def batch(kernels: Sequence[Kernel], turn: int) -> Iterator[tuple[Kernel, Candidate[Gpu, Rendered]]]:
            for kernel in kernels:
                found, count = shortlist(kernel)
                if len(found) <= turn * count:
                    names = ", ".join(map(str, users[kernel][0].sources))
                    raise BuildError(f"Triton could not compile the kernel for {names}:\n{failures[kernel]}")
                yield from ((kernel, x) for x in found[turn * count : (turn + 1) * count])

        # Products take longest to compile. They go first, so that none of them is left to run alone at the end.
        waiting, turn = sorted(users, key=lambda kernel: -sym.hint(kernel.flops)), 0
        while waiting:
            results = compile_all((x.rendered for _, x in batch(waiting, turn)), self.machine, progress)
            for (kernel, candidate), result in zip(batch(waiting, turn), results):
                if isinstance(result, Compiled):
                    usable[kernel][candidate.label] = result
                else:
                    logger.debug("%s cannot be used: %s", candidate.label, result)
                    failures.setdefault(kernel, result)
            waiting, turn = [kernel for kernel in waiting if not usable[kernel]], turn + 1
        return usable


def _timed(effort: int, runs: int, kernels: int) -> int:
    """How many candidates are timed for a kernel that `runs` so often, in a model with so many distinct `kernels`.

    With many kernels, compiling is most of a build, and the second half of the candidates gains under 1%.
    """
    count = _TIMED_AT_EFFORT[effort] * (2 if runs >= _OFTEN or kernels < _OFTEN else 1)
    return max(count // 2, 2) if kernels > _MANY else count


def _calls(task: Task, position: int, rendered: Rendered) -> tuple[KernelCall, ...]:
    """`position` is that of the kernel's first code."""
    scratch = tuple(Buffer(x.space, x.dtype, x.size) for x in rendered.scratch)
    buffers, written = task.buffers + scratch, task.written.union(scratch)
    donated = tuple(task.buffers[i] for i in rendered.donatable)
    if rendered.before is None:
        return (KernelCall(position, buffers, written, donated),)
    return KernelCall(position, buffers, frozenset(scratch)), KernelCall(position + 1, buffers, written, donated)


def _heading(tasks: Sequence[Task]) -> str:
    """A comment that names the model's nodes. Names come from the model, so only harmless characters are kept."""
    names = re.sub(r"[^\w.,()/ -]", "_", ", ".join(map(str, tasks[0].sources[:24])), flags=re.ASCII) or "a copy"
    text = f"Computes {names}"
    if len(tasks) > 1:
        text += f", and the like in {len(tasks) - 1} more places"
    return textwrap.fill(text, 120, initial_indent="# ", subsequent_indent="# ") + "\n"
