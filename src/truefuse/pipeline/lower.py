"""From a graph to a plan: optimise, cut at host steps, schedule, generate code and plan memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from truefuse import ops
from truefuse.backends.base import Backend, KernelCall, Machine, Options
from truefuse.engine.format import plan as p
from truefuse.ir import Graph, Node, Op, Size, Value, sym, validate
from truefuse.ir.float_mode import default_float_mode
from truefuse.ir.interpreter import failure_message
from truefuse.passes.pipeline import optimize
from truefuse.passes.trip_count import trip_count
from truefuse.pipeline.stack import with_room
from truefuse.schedule.body import deep_recursion
from truefuse.schedule.constants import known_values
from truefuse.schedule.external import schedule_external
from truefuse.schedule.memory import plan_memory
from truefuse.schedule.ordering import Access
from truefuse.schedule.scheduler import layout_of, schedule, with_copies
from truefuse.schedule.segments import SegmentGraph, cut
from truefuse.schedule.task import Buffer, Task


@dataclass(frozen=True)
class Lowered:
    """`folding` computes the plan's weights from the parameters. `buffers` has each launch's arguments."""

    plan: p.Plan
    graph: Graph
    folding: Graph
    buffers: dict[p.Segment, tuple[tuple[Buffer, ...], ...]]
    written: dict[p.Segment, tuple[frozenset[Buffer], ...]]


@with_room
@default_float_mode()
def lower(
    graph: Graph, backend: Backend, options: Options, on_pass: Callable[[str, Graph], None] | None = None
) -> Lowered:
    """`on_pass` is called with the name and the result of each pass that changed the graph."""
    validate(graph)
    machine = backend.machine
    in_place = options.follows_weights and machine.reads_plain_weights

    def prepare(inner: Graph) -> Graph:
        return with_copies(backend.prepare(inner, in_place))

    with deep_recursion():
        graph = optimize(graph, prepare, machine.splitting, on_pass, in_place)
        builder = _PlanBuilder(machine, in_place)
        known = known_values(graph)
        settled = [node for node in graph.nodes if node.op is Op.CHECK and node.inputs[0] in known]
        outline = builder.outline(replace(graph, nodes=tuple(node for node in graph.nodes if node not in settled)))
        generated = backend.generate(builder.tasks, options)
    builder.calls = dict(zip(builder.tasks, generated.calls, strict=True))
    program = builder.program(outline)
    weights = [ops.transpose(value, order) for value, order in builder.weights]
    sizes = tuple(sym.hint(value.size) * value.dtype.itemsize for value in weights)
    plan = p.Plan(
        target=generated.target or backend.target,
        program=program,
        kernels=generated.kernels,
        modules=generated.modules,
        weights=sizes,
        checks=tuple(builder.checks),
        tuned=generated.tuned,
    )
    return Lowered(plan, graph, _folding(weights, settled), builder.buffers, builder.written)


def _folding(weights: Sequence[Value], checks: Sequence[Node]) -> Graph:
    """Checks that need only the parameters are made once, as the weights are packed."""
    needed = Graph.of([*weights, *(node.inputs[0] for node in checks)])
    return Graph((), (*needed.nodes, *checks), tuple(weights), needed.output_names[: len(weights)])


@dataclass(frozen=True)
class _Scheduled:
    segment: SegmentGraph
    tasks: list[Task]


@dataclass(frozen=True)
class _HostNode:
    """`inner` has its branches, or its body."""

    node: Node
    inner: list[_Outline]


@dataclass(frozen=True)
class _Outline:
    """A graph that has been cut and scheduled, and has no code yet."""

    graph: Graph
    items: list[_Scheduled | _HostNode]


class _PlanBuilder:
    """Schedules everything first, so that the back end can compile and tune all kernels together."""

    def __init__(self, machine: Machine, in_place: bool) -> None:
        self.machine, self.in_place = machine, in_place
        self.tasks: list[Task] = []
        self.checks: list[str] = []
        self.calls: dict[Task, tuple[KernelCall, ...]] = {}
        self.weights: dict[tuple[Value, tuple[int, ...]], int] = {}
        self.buffers: dict[p.Segment, tuple[tuple[Buffer, ...], ...]] = {}
        self.written: dict[p.Segment, tuple[frozenset[Buffer], ...]] = {}

    def outline(self, graph: Graph) -> _Outline:
        outline = _Outline(graph, [])
        for item in cut(graph):
            if isinstance(item, SegmentGraph):
                if item.is_external:
                    tasks = schedule_external(item.graph, self.checks)
                else:
                    tasks = schedule(item.graph, self.checks, self.machine.has_costly_launches, self.in_place)
                self.tasks += tasks
                outline.items.append(_Scheduled(item, tasks))
            else:
                inner = [self.outline(item[name]) for name in ("then", "otherwise", "body") if name in item.attrs]
                outline.items.append(_HostNode(item, inner))
        return outline

    def program(self, outline: _Outline) -> p.Program:
        graph = outline.graph
        register = {value: position for position, value in enumerate(graph.inputs)}
        # A row-major copy of an input is for host nodes: later segments were scheduled for the input's own layout.
        original = dict(register)
        count, first, steps = len(register), 0, []
        for item in outline.items:
            if isinstance(item, _Scheduled):
                places = register if item.segment.is_external else original
                reads = tuple(places.get(value, register[value]) for value in item.segment.reads)
                steps.append(self._segment(item.segment.graph, reads, item.tasks))
                results = item.segment.gives
            else:
                reads = tuple(register[value] for value in item.node.inputs)
                steps.append(_host_step(item.node, reads, [self.program(inner) for inner in item.inner]))
                results = item.node.outputs
            first, count = count, count + len(results)
            register.update(zip(results, range(first, count)))
        inputs = _specs(graph, graph.input_names, graph.inputs)
        outputs = _specs(graph, graph.output_names, graph.outputs)
        return p.Program(inputs, tuple(steps), tuple(range(first, count)), outputs)

    def _segment(self, graph: Graph, reads: tuple[int, ...], tasks: Sequence[Task]) -> p.Step:
        calls = [(task, call) for task in tasks for call in self.calls[task]]
        accesses = [Access(call.buffers, call.written, call.donated) for _, call in calls]
        memory = plan_memory(accesses, self.machine.runs_concurrently)
        uses = Counter(buffer for _, call in calls for buffer in call.buffers)
        zeroed: dict[Buffer, int] = {}

        def ref(buffer: Buffer) -> p.Ref:
            if buffer.space is p.Space.WEIGHT:
                assert buffer.value is not None
                return p.Ref(buffer.space, self.weights.setdefault((buffer.value, buffer.order), len(self.weights)))
            if buffer.space is p.Space.ZEROED:
                return p.Ref(buffer.space, zeroed.setdefault(buffer, len(zeroed)))
            return p.Ref(buffer.space, memory.slot_of.get(buffer, buffer.position))

        launches = tuple(
            p.Launch(
                kernel=call.kernel,
                args=tuple(map(ref, call.buffers)),
                after=after,
                sources=task.sources,
                flops=task.kernel.flops // len(self.calls[task]),
                traffic=_traffic(task, call.buffers),
                only_copies=task.starts_a_scatter and uses[call.buffers[0]] == 1,
            )
            for (task, call), after in zip(calls, memory.after)
        )
        sizes = tuple(buffer.size * buffer.dtype.itemsize for buffer in zeroed)
        segment = p.Segment(reads, _specs(graph, graph.output_names, graph.outputs), memory.slots, sizes, launches)
        self.buffers[segment] = tuple(call.buffers for _, call in calls)
        self.written[segment] = tuple(call.written for _, call in calls)
        return segment


def _traffic(task: Task, buffers: Sequence[Buffer]) -> Size:
    """The bytes that a launch moves. A back end's scratch space does not count, and what it packed counts in full."""
    touched = dict(enumerate(zip(task.buffers, task.kernel.touched)))
    counts = (touched[i][1] if i in touched and touched[i][0] is x else x.size for i, x in enumerate(buffers))
    return sym.total(count * x.dtype.itemsize for count, x in zip(counts, buffers) if x.value is not None)


def _host_step(node: Node, reads: tuple[int, ...], programs: Sequence[p.Program]) -> p.Step:
    if node.op is Op.ASSUME:
        return p.Assume(node["nonnegative"], failure_message(node))
    if node.op is Op.READ_SIZE:
        return p.ReadSize(reads[0], node["symbol"])
    specs = tuple(
        p.TensorSpec(f"output{i}", x.dtype, x.shape, tuple(range(x.ndim))) for i, x in enumerate(node.outputs)
    )
    if node.op is Op.IF:
        return p.Branch(reads, specs, programs[0], programs[1])
    return p.Loop(reads, specs, programs[0], node["carried"], trip_count(node))


def _specs(graph: Graph, names: Sequence[str], values: Sequence[Value]) -> tuple[p.TensorSpec, ...]:
    return tuple(p.TensorSpec(name, x.dtype, x.shape, layout_of(graph, name, x)) for name, x in zip(names, values))
