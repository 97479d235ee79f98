"""A quantised build. Its two verdicts: the engine computes the quantised graph, and it keeps to the error budget.

The float engine is built and verified first. It then stands for the model wherever an error or a time is measured.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from truefuse.backends import backend_for
from truefuse.engine import Engine
from truefuse.errors import InputError, UnsupportedError
from truefuse.ir import Graph
from truefuse.passes.precision import truncate_double
from truefuse.pipeline.model import BuildInput, Built
from truefuse.pipeline.progress import progress_bar
from truefuse.pipeline.report import EngineReport
from truefuse.pipeline.report.records import LayerReport
from truefuse.pipeline.settings import Settings
from truefuse.quantization import calls, choices, timing
from truefuse.quantization.errors import Outputs, error_of
from truefuse.quantization.layers import ARRIVED, Layer, find_layers
from truefuse.quantization.quantizer import Quantizer
from truefuse.quantization.settings import Quantize
from truefuse.verify.probes import synthetic_inputs
from truefuse.verify.reference import Feed
from truefuse.verify.stepwise import QuantizedGraph
from truefuse.verify.subject import FIXED_SEED

_WAYS_OUT = (
    "give calibration=[call, ...], or on a command line its inputs from a file; or quantise only the weights, with "
    "'int8_weights' or 'int4_weights' (--int4)"
)


class QuantizedBuild:
    """`build` makes an engine of a graph as it stands.

    If the result `is_a_reference` for engines that the caller makes of its graph, its speed does not matter and says
    nothing about theirs. The caller then checks `floats` against the model, too.
    """

    def __init__(
        self,
        model: BuildInput,
        settings: Settings,
        how: Quantize,
        build: Callable[[BuildInput, Settings], Built],
        is_a_reference: bool = False,
    ) -> None:
        backend = backend_for(settings.device, arch=settings.arch, device_index=settings.device_index)
        target = backend.target
        if how.scheme == "fp8" and not target.has_fp8:
            raise UnsupportedError(
                f"{target.arch} cannot multiply fp8, which takes a GPU from sm_89 on; quantise to 'int8'"
            )
        self.started, self.how, self.build = time.perf_counter(), how, build
        self.settings, self.model = dataclasses.replace(settings, quantize=None), model
        self.is_a_reference = is_a_reference
        # A CPU's packing of weights is tuned too, and the caller's engines will share it.
        if is_a_reference and not target.on_host:
            self.settings = dataclasses.replace(self.settings, effort=0)
        self._plain = dataclasses.replace(self.settings, effort=0, autocast=None)
        if is_a_reference:
            self._plain = dataclasses.replace(self._plain, follow_weights=True)
        self._mixes = settings.autocast is not None and not is_a_reference
        self._quantizer_of = functools.partial(Quantizer, parameters=model.parameters, how=how, home=backend.home)
        truncates = self._mixes and settings.truncate_double
        self.quantizer = self._quantizer_of(truncate_double(model.graph) if truncates else model.graph)
        self.budget = math.inf if how.budget is None else how.budget
        self.held_out: list[Feed] = []
        self.saved: dict[str, float] = {}
        self.is_invented = False

    def run(self) -> Built:
        stream = iter(self.model.calibration)
        first = list(itertools.islice(stream, 1))
        path = None if self.how.scales is None else Path(self.how.scales)
        if (stored := path and choices.load(path, self._key)) and not first:
            self.quantizer.choices = stored
            self._round_weights()
            return self._reported(self._built())
        self._require_possible(bool(first), path)
        self._calibrate(itertools.chain(first, stream))
        self._round_weights()
        built = self._search()
        if path:
            choices.save(path, self._key, self.quantizer.choices)
        return self._reported(built)

    @functools.cached_property
    def floats(self) -> Built:
        """One that need not be verified here also serves for calibration, which saves a build."""
        if self._mixes:
            model = dataclasses.replace(self.model, calibration=self.held_out)
            return self.build(model, dataclasses.replace(self._plain, autocast=self.settings.autocast))
        graph = self.quantizer.observing(keeps_outputs=True) if self.is_a_reference else self.model.graph
        return self.build(dataclasses.replace(self.model, graph=graph, calibration=()), self._plain)

    @functools.cached_property
    def _wanted(self) -> list[Outputs]:
        return [_run(self.floats.engine, inputs)[: len(self.model.graph.outputs)] for inputs in self.held_out]

    @functools.cached_property
    def _key(self) -> str:
        return choices.key_of([layer.source.name for layer in self.quantizer.found], self.model.parameters, self.how)

    def _require_possible(self, has_data: bool, path: Path | None) -> None:
        if self.how.has_activations and not has_data and self.quantizer.found:
            missed = f", and {path} has none for these weights and settings" if path else ""
            raise InputError(f"{self.how.scheme} needs real data for its scales{missed}: {_WAYS_OUT}")
        if not self.settings.runs_here:
            raise UnsupportedError(
                f"quantising measures errors by running the model, so it cannot build for {self.settings.arch} from "
                "afar; build here, and then give its scales to this build or use `truefuse convert` with --target"
            )

    def _calibrate(self, stream: Iterator[Feed]) -> None:
        observers, engine, total = self.quantizer.observers, None, operator.length_hint(self.model.calibration)
        if not observers:
            self.held_out += itertools.islice(stream, calls.MOST_HELD_OUT)
        with progress_bar(not self.settings.debug) as progress:
            for done, inputs in enumerate(calls.setting_scales(stream, self.held_out) if observers else ()):
                engine = engine or self._observer()
                progress("calibrating", done, max(total, done + 1))
                for observer, summary in zip(observers.values(), _run(engine, inputs)[-len(observers) :]):
                    observer.add(summary)
        if engine is None and any(layer.has_range for layer in self.quantizer.found):
            raise InputError(
                f"{self.how.scheme} needs at least two calibration calls: errors are measured on one that sets no scale"
            )
        self.quantizer.calibrate()
        if not self.held_out:
            self.is_invented = not self.model.examples
            self.held_out += self.model.examples or [next(synthetic_inputs(self.model.graph)).inputs]

    def _observer(self) -> Engine:
        return (
            self.floats.engine if self.is_a_reference else self._helper(self.quantizer.observing(keeps_outputs=False))
        )

    def _round_weights(self) -> None:
        """Mixed precision is chosen first, for the float model, whose own framework can measure its ranges."""
        if self._mixes and self.quantizer.layers:
            portable = self.floats.engine.portable
            assert portable is not None
            unmixed, self.quantizer = self.quantizer, self._quantizer_of(portable.graph)
            self.quantizer.adopt(unmixed)
        self.quantizer.round_weights()

    def _search(self) -> Built:
        built = self._built()
        slower = [] if self.is_a_reference else self._slower(built.engine)
        error = self._error(built.engine, len(self.held_out))
        self.quantizer.leave(slower, "it is faster in floats")
        if slower and error <= self.budget:
            # Layers change what their neighbours cost, and only now are both sides tuned.
            if timing.is_faster((other := self._built()).engine, built.engine, self._timed_inputs):
                built, error = other, self._error(other.engine, len(self.held_out))
            else:
                self.quantizer.take_back(slower)
            slower = []
        while not error <= self.budget and (self.quantizer.layers or slower):
            self._leave_most_sensitive(fewest=0 if slower else 1)
            built, slower = self._built(), []
            error = self._error(built.engine, len(self.held_out))
        self.quantizer.choices.error = error
        return built

    def _built(self) -> Built:
        model = dataclasses.replace(self.model, calibration=self.held_out)
        if not self.quantizer.layers:
            return self.build(model, self.settings)
        floats, graph, parameters = self.floats, self.quantizer.quantized(), self.quantizer.parameters
        model = dataclasses.replace(
            model, graph=graph, parameters=parameters, reference=QuantizedGraph(graph, parameters)
        )
        built = self.build(model, dataclasses.replace(self.settings, autocast=None) if self._mixes else self.settings)
        self._join_verdicts(built, floats)
        return built

    @property
    def _timed_inputs(self) -> Feed:
        return (*self.model.examples, *self.held_out)[0]

    def _slower(self, engine: Engine) -> list[Layer]:
        """Weights alone are quantised for their size too, so those stay."""
        if not (layers := self.quantizer.layers):
            return []
        names, optional = {x.source.name for x in layers}, {x.source.name for x in layers if x.rounds_input}
        times = timing.layer_times([engine, self.floats.engine], self._timed_inputs, names, optional)
        self.saved, slower = times.saved, times.slower(optional)
        return [layer for layer in layers if layer.rounds_input and layer.source.name in slower]

    def _leave_most_sensitive(self, fewest: int) -> None:
        """Tries each layer alone, and puts the worst back in floats: as few as meet the budget, from `fewest` up."""
        if not self.quantizer.layers:
            return
        found, engine = self.quantizer.found, self._helper(self.quantizer.switchable())
        positions = np.array([layer.position for layer in self.quantizer.layers])

        def error(chosen: np.ndarray, count: int) -> float:
            return self._error(engine, count, self.quantizer.switches(chosen.tolist()))

        alone = {position: error(np.array([position]), 1) for position in positions}
        worst_first, enough = np.array(sorted(alone, key=lambda x: -alone[x])), len(positions)
        while fewest < enough:
            middle = (fewest + enough) // 2
            if error(worst_first[middle:], len(self.held_out)) <= self.budget:
                enough = middle
            else:
                fewest = middle + 1
        for position in worst_first[:enough]:
            reason = f"alone it errs by {alone[position]:.2g}, for a budget of {self.budget:g}"
            self.quantizer.leave([found[position]], reason)

    def _helper(self, graph: Graph) -> Engine:
        """An engine that only guides the choices. What comes of those is verified and measured."""
        quick = dataclasses.replace(self._plain, verify=None, cache=None, debug=False)
        return self.build(BuildInput(graph, self.quantizer.parameters), quick).engine

    def _error(self, engine: Engine, count: int, more: Feed | None = None) -> float:
        results = (_run(engine, {**inputs, **(more or {})}) for inputs in self.held_out[:count])
        return error_of(zip(results, self._wanted), self.how.metric)

    def _join_verdicts(self, built: Built, plain: Built) -> None:
        """An engine is only as well checked as the float graph that it was quantised from."""
        ours, floats = built.report.engines[0].verification, plain.report.verification
        ours.passed, ours.skipped = ours.passed and floats.passed, floats.skipped or ours.skipped
        if ours.reference:
            ours.reference += f", and in floats against {floats.reference}"
        ours.conversions, ours.unchecked_conversions = floats.conversions, floats.unchecked_conversions
        ours.omitted += (f"in floats, {reservation}" for reservation in floats.reservations if floats.passed)
        if self.is_invented:
            ours.omitted.append("measured the error of quantisation on invented inputs")
        built.engine.metadata.update(ours.to_metadata())

    def _reported(self, built: Built) -> Built:
        report: EngineReport = built.report.engines[0]
        left, found = self.quantizer.left, {layer.source: layer for layer in self.quantizer.found}
        for source in {**found, **left}:
            scheme = "" if source in left else found[source].scheme
            error = self.quantizer.error_of(found[source]) if source in found else None
            saved = self.saved.get(source.name)
            report.layers.append(LayerReport(source.name, source.module, scheme, left.get(source, ""), error, saved))
        if self._mixes and self.quantizer.layers:
            (floats,) = self.floats.report.engines
            report.precision, report.kept_in_float32 = floats.precision, floats.kept_in_float32
            report.precision_error, report.precision_note = floats.precision_error, floats.precision_note
        report.quantization_error = self.quantizer.choices.error
        spent = time.perf_counter() - self.started + self.model.seconds
        report.seconds["quantize"] = spent - sum(report.seconds.values())
        return built


def require_quantized(graph: Graph, scheme: str) -> None:
    """A precision that is enabled with no data suits only a model that brings its own scales."""
    layers, left = find_layers(graph, Quantize(scheme))
    if layers and ARRIVED not in left.values():
        raise InputError(f"the model is not quantised, and {scheme} needs real data for its scales: {_WAYS_OUT}")


def _run(engine: Engine, inputs: Feed) -> Outputs:
    return list(engine.run(inputs, seed=FIXED_SEED).values())
