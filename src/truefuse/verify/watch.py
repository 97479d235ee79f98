"""Reads an engine's tensors while it runs, and keeps each one only until the last job that needs it is done."""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from truefuse.engine.format.plan import Launch, Segment, Space
from truefuse.ir import SEED, Node, Op, Size, Value, Var, sym
from truefuse.ir.graph import VIEW_OPS
from truefuse.ir.interpreter import Interpreter
from truefuse.ir.validator import node_symbols
from truefuse.schedule.lowering import part_starts
from truefuse.schedule.task import Buffer
from truefuse.verify.probes import symbols_of
from truefuse.verify.provenance import cone
from truefuse.verify.reference import Feed
from truefuse.verify.subject import FIXED_SEED, Subject, can_undo, download, undone

Arrays = dict[Value, np.ndarray]


@dataclass(frozen=True, eq=False)
class Job:
    """The `nodes` compute `target` from the inputs, the parameters and the stored tensors in `reads`.

    `kernel` is the number of the one that writes it, if it is stored.
    """

    target: Value
    nodes: tuple[Node, ...]
    reads: frozenset[Value]
    symbols: frozenset[Var]
    kernel: int | None


@dataclass(frozen=True)
class _Part:
    """Of a concatenation."""

    axis: int
    start: Size
    stop: Size

    def of(self, whole: np.ndarray, symbols: Mapping[Var, int]) -> np.ndarray:
        return whole[(*[slice(None)] * self.axis, slice(*(sym.evaluate(x, symbols) for x in (self.start, self.stop))))]


@dataclass(frozen=True)
class _Place:
    """Where a tensor is whole. `steps` are the values of the lowered graph from the buffer's back to the tensor.

    A merged matmul has labels only on its slices, to which the `views` then lead.
    """

    launch: tuple[Segment, int]
    argument: int
    buffer: Buffer
    steps: tuple[Value | _Part, ...] = ()
    views: tuple[Node, ...] = ()


class Watcher:
    """`stored` has the values of the subject's graph that reach memory outside loops and branches."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.stored: dict[Value, _Place] = {}
        self._writers: dict[Buffer, list[Launch]] = defaultdict(list)
        self._views: dict[Value, list[Node]] = defaultdict(list)
        written = (x.value for launches in subject.written.values() for buffers in launches for x in buffers)
        for node in cone((x for x in written if x is not None), ()):
            if node.op in VIEW_OPS:
                self._views[node.inputs[0]].append(node)
        for segment in (step for step in subject.engine.plan.program.steps if isinstance(step, Segment)):
            for position, buffers in enumerate(subject.buffers[segment]):
                for argument, buffer in enumerate(buffers):
                    if buffer in subject.written[segment][position] and buffer.space in (Space.OUTPUT, Space.SLOT):
                        self._writers[buffer].append(segment.launches[position])
                        self._add(buffer.value, _Place((segment, position), argument, buffer))

    def recomputing(self, value: Value) -> Job:
        """The job that computes `value` from the stored tensors before it. It also reads the engine's own, if any."""
        nodes = cone([value], self.stored)
        reads = self.stored.keys() & {value, *(x for node in nodes for x in node.inputs)}
        symbols, place = frozenset(x for node in nodes for x in node_symbols(node)), self.stored.get(value)
        kernel = None
        if place:
            writers, is_part = self._writers[place.buffer], any(isinstance(x, _Part) for x in place.steps)
            kernel = next((x for x in writers if is_part and value.node.source in x.sources), writers[-1]).kernel
        return Job(value, tuple(nodes), frozenset(reads), symbols, kernel)

    def run(
        self, inputs: Feed, jobs: Collection[Job], do: Callable[[Job, Arrays, Interpreter], None]
    ) -> list[np.ndarray]:
        """Calls `do` for each job, as soon as what it reads has been written. Gives the engine's outputs."""
        graph, given = self.subject.graph, {**inputs, SEED: np.array(FIXED_SEED, np.int64)}
        arguments = {value: np.asarray(given[name]) for name, value in zip(graph.input_names, graph.inputs)}
        sizes, arrays, waiting = dict(symbols_of(graph, inputs)), Arrays(), dict.fromkeys(jobs)
        uses, written = Counter(value for job in jobs for value in job.reads), defaultdict(list)
        for value in uses:
            written[self.stored[value].launch].append(value)

        def finish(ready: Iterable[Job]) -> None:
            for job in ready:
                do(
                    job,
                    arguments | {x: arrays[x] for x in job.reads},
                    Interpreter(self.subject.parameters, dict(sizes)),
                )
                del waiting[job]
                uses.subtract(job.reads)
                for value in (value for value in job.reads if not uses[value]):
                    del arrays[value]

        def after(segment: Segment, position: int, addresses: Sequence[int], symbols: Mapping[Var, int]) -> None:
            @functools.cache
            def read(buffer: Buffer, argument: int) -> np.ndarray:
                return download(self.subject.engine, buffer, addresses[argument], symbols)

            for value in written.get((segment, position), ()):
                place = self.stored[value]
                sizes.update(symbols)
                array = read(place.buffer, place.argument)
                for step in place.steps:
                    array = step.of(array, symbols) if isinstance(step, _Part) else undone(step, array, symbols)
                for view in place.views:
                    (array,) = Interpreter({}, sizes).run(view, [array])
                arrays[value] = array
            if (segment, position) in written:
                finish([job for job in waiting if job.reads <= arrays.keys() and job.symbols <= sizes.keys()])

        outputs = self.subject.engine.step(inputs, after, seed=FIXED_SEED)
        finish(list(waiting))
        return [outputs[name] for name in graph.output_names]

    def _add(self, value: Value | None, place: _Place) -> None:
        if value is None:
            return
        held, steps = value, list(place.steps)
        while can_undo(held):
            steps.append(held)
            held = held.node.inputs[0]
        if held.labels:
            self._name(held, replace(place, steps=tuple(steps)))
        else:
            self._add_views(value, place)
        # Levels that a kernel has read must be known, and a dense block's lie only in its last concatenation.
        if held.node.op is Op.CONCAT and held.dtype.itemsize == 1:
            for part, ends in zip(held.node.inputs, itertools.pairwise(part_starts(held.node))):
                self._add(part, replace(place, steps=(*steps, _Part(held.node["axis"], *ends))))

    def _add_views(self, held: Value, place: _Place) -> None:
        for node in self._views.get(held, ()):
            if node_symbols(node) <= sym.symbols(*held.shape):
                further = replace(place, views=(*place.views, node))
                (self._name if node.output.labels else self._add_views)(node.output, further)

    def _name(self, held: Value, place: _Place) -> None:
        """Of several launches that write one buffer, the last counts. Of several copies, the first."""
        for value in {self.subject.labelled[label] for label in held.labels if label in self.subject.labelled}:
            is_first = value not in self.stored or self.stored[value].buffer is place.buffer
            if is_first and (value.dtype, value.shape) == (held.dtype, held.shape) and value.node.op is not Op.INPUT:
                self.stored[value] = place


def computed(nodes: Sequence[Node], known: Arrays, machine: Interpreter) -> Arrays:
    """The results of `nodes`, each from the `known` arrays where there are any."""
    found: Arrays = {}
    for node in nodes:
        found.update(zip(node.outputs, machine.run(node, [known[x] if x in known else found[x] for x in node.inputs])))
    return found
