"""Checks a quantised engine one stored tensor at a time, against what the graph makes of the engine's own operands.

Comparing outputs would not do. Float rounding moves a value across a tie, its level changes by one, and a few layers on
the two runs differ as much as either does from the float model. Step by step nothing piles up: floats must agree to
rounding, and a level may differ only where the value that was rounded lies beside a tie.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Sequence

import numpy as np

from truefuse.errors import InputError
from truefuse.ir import DType, Node, Op, Value, scalar
from truefuse.ir.graph import CONTRACTION_OPS
from truefuse.ir.interpreter import Interpreter
from truefuse.ir.quantized import LAYER_OPS, weight_position
from truefuse.passes.rewrite import Facts
from truefuse.verify.bounds import Recomputer
from truefuse.verify.checker import Checker
from truefuse.verify.compare import Tolerance, Verdict, compare, identical, node_floor
from truefuse.verify.interpreted import Interpreted
from truefuse.verify.localise import Localiser
from truefuse.verify.probes import Probe, symbols_of
from truefuse.verify.provenance import cone
from truefuse.verify.rationing import Rationer
from truefuse.verify.reference import Fault, Reference
from truefuse.verify.results import Attempt, Measurement
from truefuse.verify.subject import FIXED_SEED, record
from truefuse.verify.watch import Arrays, Job, Watcher, computed
from truefuse.weights.sources import part_of

_SAMPLE = 4096


class QuantizedGraph(Interpreted):
    """The reference for an engine that was built from just this graph. It is checked step by step."""

    name = "the quantised graph"


class _Wrong(Exception):
    def __init__(self, job: Job, problem: str) -> None:
        self.job, self.problem = job, problem


class StepwiseChecker(Checker):
    slowdown = 8

    def consult(self, reference: Reference, probe: Probe, attempt: Attempt) -> Fault | None:
        engine, graph = self.subject.engine, self.subject.graph
        try:
            whole = engine.run(probe.inputs, seed=FIXED_SEED)
        except InputError as error:
            return self._refusal(reference, probe, error)
        got, found = [whole[name] for name in graph.output_names], dict[Value, Measurement]()
        # A user's Triton kernel cannot be recomputed. It was checked in the float engine.
        jobs = [job for job in self._jobs if not any(node.op is Op.EXTERNAL for node in job.nodes)]
        last: list[tuple[Job, Arrays, Interpreter]] = []
        rationer = Rationer(jobs, symbols_of(graph, probe.inputs), len(self.attempts))

        def judge(job: Job, known: Arrays, machine: Interpreter) -> None:
            if job.target in job.reads:
                found[job.target] = self._judged(job, known[job.target], known, machine, rationer, probe, attempt)
            else:
                last.append((job, known, machine))

        try:
            stepped = self._watcher.run(probe.inputs, jobs, judge)
            for job, known, machine in last:
                output = stepped[graph.outputs.index(job.target)]
                found[job.target] = self._judged(job, output, known, machine, rationer, probe, attempt)
        except _Wrong as wrong:
            return self._placed(wrong, reference, probe, may_search=rationer.is_ample)
        if rationer.sampled:
            attempt.remark("compared a sample of each large tensor with the quantised graph, and skipped the rest")
        outputs = [(name, x) for name, x in zip(graph.output_names, graph.outputs) if x in found]
        attempt.outputs = [dataclasses.replace(found[x], name=name) for name, x in outputs]
        if self.trace:
            self.trace.points, self.trace = [x for value, x in found.items() if value.dtype.itemsize > 1], None
        # Unless kernels race by design, as atomic sums do, a run gives the bits that it gives kernel by kernel.
        if not identical(got, stepped) and identical(self._watcher.run(probe.inputs, (), judge), stepped):
            problem = "the outputs differ, although the kernels are right when run one at a time"
            return Fault("launch order", problem, graph.outputs[0].node.source)
        return None

    @functools.cached_property
    def _watcher(self) -> Watcher:
        return Watcher(self.subject)

    @functools.cached_property
    def _jobs(self) -> list[Job]:
        outputs = (x for x in self.subject.graph.outputs if x.node.op is not Op.INPUT)
        return list(map(self._watcher.recomputing, dict.fromkeys([*self._watcher.stored, *outputs])))

    @functools.cached_property
    def _weights(self) -> set[Value]:
        facts, found = Facts(), set[Value]()
        for node in self.subject.graph.nodes:
            facts.learn(node)
            weight = node.inputs[weight_position(node)] if node.op in LAYER_OPS else None
            if weight is not None and facts.is_constant(weight) and not facts.is_constant(node.output):
                found.add(weight)
        return found

    def _judged(
        self,
        job: Job,
        got: np.ndarray,
        stored: Arrays,
        machine: Interpreter,
        rationer: Rationer,
        probe: Probe,
        attempt: Attempt,
    ) -> Measurement:
        portion, name = rationer.portion(job, stored, got.shape, machine), next(iter(job.target.labels), "")
        target, known, got = portion.target, portion.known, got if portion.grid is None else part_of(got, portion.grid)
        arrays = computed(cone([target], known), known, machine)
        # Weights count as exact: they are the same on every call.
        origins = portion.origins or {}
        known = known | {x: array for x, array in arrays.items() if origins.get(x, x) in self._weights}
        nodes, want = cone([target], known), arrays[target]
        floor = max(node_floor(x, self.subject.tf32) for x in cone([job.target], self._weights.union(stored)))

        def verdict(slack: np.ndarray | None = None) -> Verdict:
            return compare(name, got, want, Tolerance(floor, lenient=probe.generated), slack=slack, grid=portion.grid)

        if target.dtype.itemsize == 1 and _differs_only_at_ties(got, nodes, known, arrays, machine, floor):
            return Measurement(name, 0, 0, 0)
        if not (plain := verdict()).problem:
            return plain.measurement
        bounded = Recomputer(self.subject.parameters, machine.symbols, self.subject.tf32)([target], known)
        if (excused := verdict(bounded[target].radius)).problem:
            raise _Wrong(job, excused.problem)
        attempt.outcome = "rounding"
        if not attempt.note:
            attempt.note = f"{job.target.node.source} is sensitive to it, and each kernel is right for what it read"
        return excused.measurement

    def _placed(self, wrong: _Wrong, reference: Reference, probe: Probe, may_search: bool) -> Fault:
        """The tensor is wrong in any case. Level 3, which recomputes all, tells if a pass or a kernel is to blame."""
        try:
            if may_search:
                fault = Localiser(self.subject, reference, probe, record(self.subject, probe.inputs)).first_fault()
                if fault and fault.stage != "engine":
                    return fault
        except Exception:
            logging.getLogger(__name__).debug("the search for the first wrong node failed", exc_info=True)
        nodes = wrong.job.nodes
        anchor = next((node for node in reversed(nodes) if node.op in CONTRACTION_OPS), nodes[-1])
        suspects = tuple(dict.fromkeys(node.source for node in nodes if node.source))
        kernel = None if wrong.job.kernel is None else self.subject.engine.plan.kernels[wrong.job.kernel].entry
        return Fault("engine", wrong.problem, anchor.source, kernel, suspects)


def _differs_only_at_ties(
    got: np.ndarray, nodes: Sequence[Node], known: Arrays, arrays: Arrays, machine: Interpreter, floor: float
) -> bool:
    """Whether the levels `got` lie between those for values a little lower and a little higher than were rounded."""
    want = arrays[target := nodes[-1].output] if len(nodes[-1].outputs) == 1 else None
    roundings = [node for node in nodes if _rounds(node)]
    if want is None or want.shape != got.shape or not roundings:
        return False
    if not (at := np.flatnonzero(got.view(np.uint8) != want.view(np.uint8))).size:
        return True
    arrays, tail = arrays | known, _downstream(roundings, nodes)
    margins = {x: _typical(arrays[x.inputs[0]]) for x in roundings}
    differing: tuple[np.ndarray, ...] | tuple[()] = np.unravel_index(at, got.shape) if got.ndim else ()
    # Elementwise nodes are recomputed only where the levels differ.
    is_sparse = all(node.op is Op.ELEMENTWISE for node in tail)
    ends = []
    for sign in (-1, 1):
        moved: Arrays = {}
        for node in tail:
            operands = [moved[x] if x in moved else arrays[x][differing if is_sparse else ()] for x in node.inputs]
            if node in margins:
                operands = [_nudged(operands[0], sign * floor, margins[node], node.output.dtype)]
            if is_sparse:
                moved[node.output] = scalar.apply(node["fn"], node.output.dtype, *operands)
            else:
                moved.update(zip(node.outputs, machine.run(node, operands)))
        ends.append(scalar.cast(moved[target][() if is_sparse else differing], DType.F32))
    ours = scalar.cast(got[differing], DType.F32)
    return bool(((np.minimum(*ends) <= ours) & (ours <= np.maximum(*ends))).all())


def _rounds(node: Node) -> bool:
    fn = node.attrs.get("fn")
    return fn == "round" or (fn == "cast" and node.output.dtype.is_float8)


def _downstream(starts: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    found = dict.fromkeys(starts)
    for node in nodes:
        if any(x.node in found for x in node.inputs):
            found[node] = None
    return [node for node in nodes if node in found]


def _typical(x: np.ndarray) -> float:
    sample = abs(scalar.cast(x.flat[:: x.size // _SAMPLE | 1], DType.F64))
    return float(np.mean(sample[np.isfinite(sample)])) if np.isfinite(sample).any() else 0.0


def _nudged(x: np.ndarray, share: float, typical: float, to: DType) -> np.ndarray:
    wide = scalar.cast(x, DType.of(x.dtype).wide)
    with np.errstate(all="ignore"):
        moved = np.where(np.isfinite(wide), wide + share * (abs(wide) + typical), wide)
    return np.clip(moved, -to.largest, to.largest) if to.is_float8 else moved
