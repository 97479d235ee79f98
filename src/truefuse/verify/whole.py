"""Level 2: the whole engine against the source model, on the examples and on inputs generated from them."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Sequence

import numpy as np

from truefuse.errors import InputError
from truefuse.ir import DType, Graph, Op, Value, scalar, sym
from truefuse.ir.interpreter import failure_message
from truefuse.verify import draws
from truefuse.verify.compare import MULTIPLE, Tolerance, Verdict, compare, floors_along, identical
from truefuse.verify.localise import Localiser, engine_draws
from truefuse.verify.probes import Probe, whole_model_probes
from truefuse.verify.reference import Fault, Feed, Reference, Tap, Tensor, try_run
from truefuse.verify.results import Attempt, Verification, Verify
from truefuse.verify.subject import FIXED_SEED, Subject, products, record
from truefuse.verify.trace import Trace

# These count operations and not seconds, so that what is checked does not depend on the machine's load.
_COSTLY = {"cpu": 3e10, "cuda": 1e13}
_WIDENED = 4
"""How many times as long a check takes if the source must also run in float64, for which it has no fast kernels."""
_WORTH_SHARING = {"cpu": 1e9, "cuda": math.inf}
"""Above this, one call of the engine shows both its values and its boundary."""


class _Refused(Exception):
    """The probe is no valid input to the model."""


def check_engine(
    subject: Subject,
    reference: Reference,
    examples: Sequence[Feed],
    settings: Verify,
    results: Verification,
    trace: Trace | None = None,
) -> Fault | None:
    """Tries each probe, adds it to `results`, and stops at the first fault. `trace` is taken on the first."""
    checker = _Checker(subject, settings, trace)
    for first in whole_model_probes(subject.graph, examples, settings.generated or not examples):
        for probe in first.and_fallbacks():
            attempt = Attempt(probe.name, {name: list(x.shape) for name, x in probe.inputs.items()}, "matches")
            if probe.optional and (cost := _too_costly_to_repeat(subject, results.attempts[0])):
                attempt.outcome, attempt.note = "skipped", f"{cost}, and the example is varied already"
                break
            try:
                fault = checker.consult(reference, probe, attempt)
            except _Refused as refusal:
                attempt.outcome, attempt.note = "skipped", str(refusal)
                continue
            if fault:
                return dataclasses.replace(fault, problem=f"on the {probe.name}, {fault.problem}")
            break
        results.attempts.append(attempt)
    return None


def _too_costly_to_repeat(subject: Subject, example: Attempt) -> str:
    """Why, or nothing if it is not."""
    widened = any(output.source_error is not None for output in example.outputs)
    if example.outcome == "skipped" or not is_costly(subject, _WIDENED if widened else 1):
        return ""
    return f"a run takes {subject.flops / 1e9:.0f} GFLOP" + " and must be repeated in wider floats" * widened


def is_costly(subject: Subject, times: float = 1) -> bool:
    """Whether a run takes so long, beside the build, that none is made which is not needed."""
    return subject.flops * times > _COSTLY[subject.engine.target.kind]


def is_worth_running_ahead(graph: Graph, device: str) -> bool:
    """Whether its engine is likely to be costly, so that the source's first run is a long one, and takes no trace.

    On a GPU the run is short, and would disturb the tuner.
    """
    flops = (2 * products(node) * sym.hint(value.size) for node in graph.walk() for value in node.outputs)
    return device == "cpu" and sum(flops) > _COSTLY[device]


class _Checker:
    def __init__(self, subject: Subject, settings: Verify, trace: Trace | None) -> None:
        self.subject, self.trace = subject, trace
        self.floors = floors_along(subject.graph, subject.tf32)
        given = settings.rtol is not None or settings.atol is not None
        self.fixed = (settings.rtol or 0.0, settings.atol or 0.0) if given else None
        self.boundaries: list[dict[str, list[int]]] = []

    def consult(self, reference: Reference, probe: Probe, attempt: Attempt) -> Fault | None:
        """Checks one probe, and asks for a second opinion where the reference itself may be what is wrong."""
        engine, found = self.subject.engine, None
        shares = self.subject.flops > _WORTH_SHARING[engine.target.kind] and attempt.shapes not in self.boundaries
        if shares and (called := reference.call_engine(engine, probe.inputs)) is not None:
            if (found := self._check(reference, probe, called, attempt)) is None:
                return None
            # A run without the boundary tells whether that or the engine is to blame.
            self.boundaries.clear()
        return self._run_and_check(reference, probe, attempt) or found

    def _run_and_check(self, reference: Reference, probe: Probe, attempt: Attempt) -> Fault | None:
        try:
            # The engine goes first: it refuses an index out of range, on which a framework may lose its GPU.
            outputs = self.subject.engine.run(probe.inputs, seed=FIXED_SEED)
        except InputError as error:
            return self._refusal(reference, probe, error)
        got = [outputs[name] for name in self.subject.graph.output_names]
        try:
            fault = self._check(reference, probe, got, attempt)
        except _Refused:
            if reference.at_worst() or (other := reference.second_opinion()) is None:
                raise
            attempt.note = f"{reference.name} cannot run it, so it was compared with {other.name}"
            return self._check(other, probe, got, attempt)
        if fault and fault.stage in ("converter", "tolerance") and (other := reference.second_opinion()) is not None:
            try:
                if (coarse := reference.at_worst()) and (beyond := self._check(coarse, probe, got, attempt)):
                    return beyond
                if self._check(other, probe, got, attempt) is None:
                    attempt.note = f"{reference.name} disagrees at {fault.source}, but {other.name} agrees"
                    return None
            except _Refused:
                return fault
        return fault

    def _refusal(self, reference: Reference, probe: Probe, error: InputError) -> Fault:
        if probe.generated:
            raise _Refused(f"the engine refuses these inputs: {error}")
        if self.subject.engine.target.kind != "cpu" or try_run(reference, probe.inputs) is None:
            raise InputError(f"the engine cannot be checked on the {probe.name}: {error}") from error
        guards = (node for node in self.subject.graph.walk() if node.op in (Op.CHECK, Op.ASSUME))
        source = next((node.source for node in guards if failure_message(node) in str(error)), None)
        return Fault("engine", f"it refuses inputs that {reference.name} takes: {error}", source)

    def _check(self, reference: Reference, probe: Probe, got: list[np.ndarray], attempt: Attempt) -> Fault | None:
        graph, drawn, reached = self.subject.graph, engine_draws(self.subject, probe.inputs, {}), set()
        tap = Tap(drawn.keys(), lambda name, _: reached.add(name), drawn) if drawn else None
        trace, self.trace = self.trace, None
        want = trace.take(reference, probe.inputs, drawn) if trace else None
        try:
            want = reference.run(probe.inputs, tap=tap) if want is None or tap else want
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            raise _Refused(f"{reference.name} cannot run these inputs: {first_line}") from error
        if len(want) != len(got):
            return Fault("converter", f"the engine has {len(got)} outputs instead of {len(want)}")
        for name, value, expected in zip(graph.output_names, graph.outputs, want):
            if expected is not None and (dtype := reference.dtype(expected)) is not value.dtype:
                problem = f"the dtype of {name} is {value.dtype.value} instead of {dtype.value}"
                return Fault("converter", problem, value.node.source)
        random = draws.unrepeatable(graph, reached)
        judged = [i for i, value in enumerate(graph.outputs) if value not in random and want[i] is not None]
        if not random.isdisjoint(graph.outputs):
            attempt.note = "the values of random outputs were not compared"

        verdicts = self._verdicts(reference, probe, {i: (got[i], want[i]) for i in judged}, tap)
        attempt.outputs = [verdict.measurement for verdict in verdicts.values()]
        doubtful = {graph.outputs[i]: verdict for i, verdict in verdicts.items() if verdict.problem or verdict.loose}
        if doubtful and (fault := self._look_inside(reference, probe, got, doubtful, attempt)):
            return fault
        if attempt.shapes in self.boundaries:
            return None
        self.boundaries.append(attempt.shapes)
        return reference.check_boundary(self.subject.engine, probe.inputs)

    def _verdicts(
        self, reference: Reference, probe: Probe, pairs: dict[int, tuple[np.ndarray, Tensor]], tap: Tap | None
    ) -> dict[int, Verdict]:
        """Judges the engine's outputs by the source's. Above the floor it measures what the source errs."""
        graph = self.subject.graph

        def judge(position: int, precise: Tensor = None, multiple: float = MULTIPLE) -> Verdict:
            tolerance = Tolerance(self.floors[graph.outputs[position]], self.fixed, probe.generated, multiple)
            return compare(graph.output_names[position], *pairs[position], tolerance, precise=precise, arrays=reference)

        verdicts = {position: judge(position) for position in pairs}
        failed = [position for position, verdict in verdicts.items() if verdict.problem]
        if not failed or self.fixed:
            return verdicts
        if is_costly(self.subject):
            if any(verdicts[position].gross for position in failed):
                return verdicts  # level 3 follows in any case
            if not tap and (start := reference.first_samples(probe.inputs)):
                # The other samples lie no further from the precise run than the source's whole error, and that is at
                # least its error on these. So what passes with one multiple less would pass the full test.
                early = {i: judge(i, _spliced(reference, start[i], pairs[i][1]), MULTIPLE - 1) for i in failed}
                if not any(verdict.problem or verdict.loose for verdict in early.values()):
                    return verdicts | early
        if precise := try_run(reference, probe.inputs, precise=True, tap=tap):
            verdicts.update((position, judge(position, precise[position])) for position in failed)
        return verdicts

    def _look_inside(
        self,
        reference: Reference,
        probe: Probe,
        got: list[np.ndarray],
        doubtful: dict[Value, Verdict],
        attempt: Attempt,
    ) -> Fault | None:
        wrong = [(value, verdict) for value, verdict in doubtful.items() if verdict.problem]
        value, verdict = (wrong or list(doubtful.items()))[0]
        problem = f"in {verdict.measurement.name}, {verdict.problem or 'the source errs too much to tell'}"
        try:
            recording = record(self.subject, probe.inputs)
            localiser = Localiser(self.subject, reference, probe, recording)
            if fault := localiser.first_fault():
                return fault
        except Exception as error:
            # A wrong engine can hold sizes and indices that nothing can be recomputed from.
            logging.getLogger(__name__).debug("the search for the first wrong node failed", exc_info=True)
            return Fault("engine", f"{problem}, and the search for the first wrong node ended in {error!r}")
        if wrong:
            # Unless kernels race by design, as atomic sums do, a run gives the bits that it gives kernel by kernel.
            if not identical(got, recording.outputs):
                again = record(self.subject, probe.inputs, lambda value: False)
                if identical(again.outputs, recording.outputs):
                    problem += ", although the kernels are right when run one at a time"
                    return Fault("launch order", problem, value.node.source)
            if self.fixed:
                return Fault(
                    "tolerance", f"{problem}; no kernel errs by more than rounding, so rtol or atol is too tight"
                )
        attempt.outcome = "rounding"
        decided = ", ".join(list(dict.fromkeys(localiser.undecided))[:3])
        cause = f"near-ties at {decided} fall differently" if decided else "the model amplifies rounding"
        attempt.note = f"{cause}, and each kernel is right for what it read"
        return None


def _spliced(reference: Reference, start: Tensor, whole: Tensor) -> np.ndarray:
    """`whole` in float64, with `start` in the place of its first samples."""
    spliced = scalar.cast(reference.numpy(whole), DType.F64).copy()
    spliced[tuple(map(slice, start.shape))] = reference.numpy(start)
    return spliced
