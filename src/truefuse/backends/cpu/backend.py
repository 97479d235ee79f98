"""Picks a template for each task, and compiles the results."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence

from truefuse.backends.base import Generated, KernelCall, Options
from truefuse.backends.cpu.codegen.function import CFunction, work
from truefuse.backends.cpu.codegen.writer import Routine, Writer
from truefuse.backends.cpu.rewrites.pipeline import prepare
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.cpu.templates.table import candidates
from truefuse.backends.cpu.tied_weights import PackedWeights, reading_panels
from truefuse.backends.cpu.toolchain import SOURCES, Toolchain, Unit, jobs
from truefuse.backends.template import Candidate, other_packings
from truefuse.engine.cpu import isa
from truefuse.engine.format.plan import KernelCode, Target
from truefuse.errors import UnsupportedError
from truefuse.ir import Graph, Op, Source, sym
from truefuse.schedule.kernel import Contraction, Kernel
from truefuse.schedule.task import Buffer, Task
from truefuse.weights import HOST

SMALL_WORK = 20_000
"""A kernel with fewer operations takes microseconds however it is written, so it is made cheap to compile.

Once one kernel needs the optimising compiler, others cost little more, and only far smaller ones are left plain.
"""

_SLACK_TO_SHARE = 1.25
"""A second packing of a model's weights must be estimated to be this many times as fast."""

_UNIT_CHARACTERS = 12_000
"""Less code than this is not worth another compiler process."""


class CpuBackend:
    """`arch` is as `isa.named` takes it. By default it is the best that this machine has."""

    def __init__(self, arch: str | None = None) -> None:
        self.machine = Cpu.here() if arch is None else Cpu(isa.named(arch))
        self.target = _target(self.machine.isa)
        self.home = HOST

    def prepare(self, graph: Graph, in_place: bool = False) -> Graph:
        if external := next((node for node in graph.nodes if node.op is Op.EXTERNAL), None):
            raise UnsupportedError(f"{external.source} is a Triton kernel; build this model for a GPU")
        return prepare(graph, self.machine)

    def generate(self, tasks: Sequence[Task], options: Options) -> Generated:
        sources: dict[CFunction, list[Source]] = {}
        is_toy = all(_is_below(task.kernel, SMALL_WORK) for task in tasks)
        least = SMALL_WORK if is_toy else SMALL_WORK // 16

        @functools.cache
        def choices(kernel: Kernel) -> list[Candidate[Cpu, CFunction]]:
            best, *_ = candidates(kernel, self.machine, options, is_small=_is_below(kernel, least))
            if options.is_packed is None or not best.rendered.packed:
                return [best]
            slack = math.inf if options.shares_at_any_cost else _SLACK_TO_SHARE
            return [best, *other_packings(best, options, slack)]

        @functools.cache
        def render(task: Task) -> CFunction:
            return _sharing_weights(choices(task.kernel), task, options)

        weights: PackedWeights = {}
        for task in (task for task in tasks if isinstance(task.kernel, Contraction)):
            _with_packed(task, render(task), weights)
        tasks = [reading_panels(task, weights) for task in tasks]
        for task in tasks:
            sources.setdefault(render(task), []).extend(task.sources)
        numbers = {function: number for number, function in enumerate(sources)}
        calls = tuple((_call(numbers[render(task)], task, render(task), weights),) for task in tasks)
        modules, homes = self._compile(list(sources), options)
        kernels = tuple(
            KernelCode(
                entry=function.name,
                module=homes[function.name],
                source=_comment(sources[function]) + _source([function]),
                scalars=(function.scratch, function.work, *function.symbols),
                grid=(function.pieces,),
            )
            for function in sources
        )
        used = {routine.extension for function in sources for routine in function.links}
        return Generated(modules, kernels, calls, target=_target(self.machine.isa.extended(used)))

    def _compile(self, functions: Sequence[CFunction], options: Options) -> tuple[tuple[bytes, ...], dict[str, int]]:
        """The modules, and which of them holds each function."""
        if not functions:
            return (), {}
        toolchain = Toolchain(self.machine.isa)
        routines = sorted({name for function in functions for name in function.links})
        objects = toolchain.build([_routine(name) for name in routines])
        groups = _groups(functions)
        units = []
        for level, group in groups:
            linked = {name for function in group for name in function.links}
            needed = tuple(code for name, code in zip(routines, objects) if name in linked)
            units.append(Unit(_source(group), (level,), objects=needed))
        modules = toolchain.build(units, lambda done: options.progress("compiling", done, len(units)))
        return tuple(modules), {f.name: number for number, (_, group) in enumerate(groups) for f in group}


def _target(chosen: isa.Isa) -> Target:
    return Target("cpu", chosen.full_name, chosen.all_features)


def _sharing_weights(choices: Sequence[Candidate[Cpu, CFunction]], task: Task, options: Options) -> CFunction:
    """The best code, or a later choice that can read this task's weights as another engine has packed them."""
    best, is_packed = choices[0], options.is_packed
    if is_packed is None:
        return best.rendered
    for candidate in choices:
        if all(is_packed(pack(task.buffers[pack.source].flat())) for _, pack in candidate.rendered.packed):
            return candidate.rendered
    return best.rendered


def _with_packed(task: Task, function: CFunction, weights: PackedWeights) -> tuple[Buffer, ...]:
    """The function's arguments. Those that it wants packed are added to `weights`."""
    buffers = dict(enumerate(task.buffers))
    for position, pack in function.packed:
        plain = task.buffers[pack.source]
        if (key := (plain.value, plain.order, pack)) not in weights:
            weights[key] = Buffer.weight(pack(plain.flat()))
        buffers[position] = weights[key]
    return tuple(buffers.values())


def _call(number: int, task: Task, function: CFunction, weights: PackedWeights) -> KernelCall:
    buffers = _with_packed(task, function, weights)
    return KernelCall(number, buffers, frozenset(buffers[store.arg.position] for store in task.kernel.stores))


def _routine(routine: Routine) -> Unit:
    return Unit((SOURCES / routine.file).read_text(), ("-O2", "-ffp-contract=fast", *routine.macros), library=False)


def _is_below(kernel: Kernel, operations: int) -> bool:
    return sym.bounds(work(kernel))[1] < operations


def _level(function: CFunction, is_large: bool) -> str:
    """Of optimisation. Scalar code that matters is left to the C compiler to vectorise."""
    if function.header != Writer.header:
        return "-O2"
    return "-O3" if is_large else "-O0"


def _groups(functions: Sequence[CFunction]) -> list[tuple[str, list[CFunction]]]:
    """Shares the functions out among compiler processes, each with its level of optimisation."""
    large = {function.name for function in functions if sym.bounds(function.work)[1] >= SMALL_WORK}
    distinct = sorted({f.name: f for f in functions}.values(), key=lambda f: (-len(f.statements), f.name))
    groups = []
    for level in ("-O2", "-O3", "-O0"):
        chosen = [function for function in distinct if _level(function, function.name in large) == level]
        count = min(-(-sum(len(f.statements) for f in chosen) // _UNIT_CHARACTERS), 2 * jobs(), len(chosen))
        groups += [(level, chosen[start::count]) for start in range(count)]
    return groups


def _source(functions: Sequence[CFunction]) -> str:
    includes = "".join(f'#include "{header}"\n' for header in sorted({function.header for function in functions}))
    return "\n".join([includes, *(function.definition for function in functions)])


def _comment(sources: Sequence[Source]) -> str:
    """Names the model's nodes, in characters that cannot end a comment. The compiler is not shown it."""
    names = list(dict.fromkeys(source.name for source in sources))
    text = ", ".join(names[:12])
    if len(names) > 12:
        text += f" and {len(names) - 12} more"
    harmless = re.sub(r"[^\w ,.:/-]", "_", text, flags=re.ASCII)
    return f"// {harmless}\n" if text else ""
