"""From a transformers model to a checked `Generator`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from truefuse.engine import Bundle, Engine
from truefuse.errors import InputError, UnsupportedError, VerificationError
from truefuse.generation import checking, sampling
from truefuse.generation.entries import long_prompts, model_graphs
from truefuse.generation.generator import Generator, as_array, describe
from truefuse.generation.state import FEW_CANDIDATES, Extents, next_of
from truefuse.generation.tracing import trace
from truefuse.generation.trials import Inventor, TrialBatch
from truefuse.ir import DType, Graph, Op, sym
from truefuse.ir.quantized import is_rounded
from truefuse.passes.rewrite import Facts
from truefuse.pipeline.build import build
from truefuse.pipeline.model import BuildInput, Built
from truefuse.pipeline.quantize import QuantizedBuild
from truefuse.pipeline.report import Report
from truefuse.pipeline.settings import Settings
from truefuse.pipeline.stack import with_room
from truefuse.pipeline.variants import with_one_target
from truefuse.pytorch.settings import CompilationSettings
from truefuse.pytorch.trace.arguments import Arguments, weights_of
from truefuse.pytorch.trace.export import placed
from truefuse.quantization.settings import Quantize
from truefuse.verify.compare import FLOORS, Tolerance
from truefuse.verify.reference import Feed
from truefuse.verify.results import Verification, Verify
from truefuse.weights import Parameters

_SETTINGS = [
    "device",
    "verify",
    "debug",
    "quantize",
    "calibration",
    "disable_tf32",
    "optimization_level",
    "num_avg_timing_iters",
    "timing_cache_path",
    "cache_built_engines",
    "reuse_cached_engines",
    "engine_cache_dir",
    "engine_cache_size",
    "custom_engine_cache",
]
_DEFAULT_LENGTH = 2048
_CHUNK = {"cpu": 256, "cuda": 2048}
"""So many tokens of a row keep the device's multipliers busy. More would only take more memory."""
_FLOPS_TO_CHECK = {"cpu": 1e11, "cuda": 1e14}
"""What the source may spend on one trial."""
_FEWEST_CHECKED = 64
_OWN_TEXTS = 16


def compile(
    model: Any,
    max_length: int | None = None,
    max_batch: int = 8,
    *,
    encoder_example: torch.Tensor | None = None,
    **settings: Any,
) -> Generator:
    """Builds and checks one engine for up to `max_batch` sequences of up to `max_length` tokens, prompt included.

    The default length is the model's, or 2,048 if that is less. `encoder_example` gives the shape of an encoder's
    input where the model's config does not. `settings` are those of `truefuse.compile` that apply here.
    """
    if not (isinstance(model, transformers.PreTrainedModel) and model.can_generate()):
        raise TypeError(
            f"truefuse.generation compiles a transformers model with `generate`, not {type(model).__name__}"
        )
    if unknown := sorted(settings.keys() - _SETTINGS):
        raise UnsupportedError(
            f"truefuse.generation.compile has no setting {unknown[0]}; it has {', '.join(_SETTINGS)}"
        )
    if max_length is None:
        max_length = min(_positions(model) or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    for name, value, least in (("max_length", max_length, 2), ("max_batch", max_batch, 1)):
        if not isinstance(value, int) or value < least:
            raise InputError(f"{name} must be a whole number from {least} up, and got {value!r}")
    parsed = CompilationSettings.parse(settings)
    device = Arguments((), {}).device(parsed.device, weights_of(model))
    extents = Extents(max_length, max_batch, min(_CHUNK[device.type], max_length))
    how, vocabulary = parsed.for_build(device), getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    with _evaluating(model := placed(model, device)):
        # Sorting takes dozens of short kernels, which are compiled while the trace leaves all cores but one idle.
        with ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(_built_samplers, extents, vocabulary, how) if vocabulary and not how.debug else None
            job = GeneratorBuild(model, extents, how, encoder_example)
        return job.run(parsed.calibration, ahead.result() if ahead and job.vocabulary == vocabulary else None)


class GeneratorBuild:
    def __init__(
        self, model: Any, extents: Extents, settings: Settings, encoder_example: torch.Tensor | None = None
    ) -> None:
        started = time.perf_counter()
        self.model, self.extents = model, extents
        self.settings = dataclasses.replace(settings, shares_at_any_cost=True, splits_ranges=False)
        self.traced = trace(model, extents, encoder_example)
        self.vocabulary = sym.hint(self.traced.graph.outputs[0].shape[1])
        self.inventor = Inventor(self.traced.graph, self.traced.encoder_inputs, extents, _positions(model))
        self.seconds = {"import": time.perf_counter() - started}
        self.results = Verification(skipped="verification was turned off")
        self._floats: Engine | None = None
        self._tf32 = settings.tf32 and settings.device == "cuda"

    @with_room
    def run(
        self, calibration: Iterable[Any] | None = None, samplers: dict[str, list[Built]] | None = None
    ) -> Generator:
        """`samplers` are those that draw tokens, if they have been built already."""
        whole, graph, parameters = None, self.traced.graph, self.traced.parameters
        if how := self.settings.quantize:
            whole, graph, parameters = self._quantized(how, calibration)
        built = {
            name: [self._built(name, x, parameters) for x in variants] for name, variants in self.graphs(graph).items()
        }
        built |= samplers or _built_samplers(self.extents, self.vocabulary, self.settings)
        engines = iter(with_one_target([x.engine for variants in built.values() for x in variants]))
        entries = {name: [next(engines) for _ in variants] for name, variants in built.items()}
        report = Report.merge(x.report for variants in built.values() for x in variants)
        generator = Generator(Bundle(entries, _state_of(entries), self._description()), report)
        if self.settings.verify:
            try:
                self.results = self.check(generator, self.settings.verify, whole)
            except VerificationError:
                trials = self._trials(self.settings.verify, Verification())
                checking.require_any_capacity(self.model, self.extents, trials, self._tolerance(Verify()))
                raise
        generator.bundle.metadata.update(self.results.to_metadata())
        self._complete(report, whole)
        return generator

    def graphs(self, traced: Graph) -> dict[str, list[Graph]]:
        """By entry point, each with its variants. The samplers that draw are not among them."""
        found = model_graphs(traced, self.traced.encoder_inputs, self.extents, self.settings.device == "cuda")
        found["start"] = [sampling.start_graph(self.extents, self.vocabulary)]
        sizes = (self.extents, self.vocabulary, self.settings.device == "cuda")
        return found | {"penalize": [sampling.penalty_graph(*sizes)], "greedy": [sampling.sampler_graph(*sizes, 1)]}

    def _built(self, name: str, graph: Graph, parameters: Parameters) -> Built:
        settings = dataclasses.replace(self.settings, verify=None, quantize=None)
        return build(BuildInput(graph, parameters, name=name), settings)

    def _quantized(self, how: Quantize, calibration: Iterable[Any] | None) -> tuple[Built, Graph, Parameters]:
        """The traced graph is quantised once, so that all entry points have the same levels."""
        example = self.inventor.trial("example", 2, 16, 0).feed(self.extents)
        if calibration is None and not (how.has_activations or how.scales or self.traced.encoder_inputs):
            # Random tokens are nothing like text, and would overstate the error.
            first_tokens = np.random.default_rng(0).integers(self.vocabulary // 8 + 1, size=(_OWN_TEXTS, 1))
            calibration = [[checking.own_text(self.model, first_tokens, min(32, self.inventor.longest))]]
        model = BuildInput(
            self.traced.graph,
            self.traced.parameters,
            None,
            [example],
            self._calibration(() if calibration is None else calibration),
            "the model",
        )
        checks = self.settings.verify and Verify(generated=False, conversions=False)
        settings = dataclasses.replace(self.settings, verify=checks)
        search = QuantizedBuild(model, settings, how, build, is_a_reference=True)
        whole = search.run()
        self._floats = search.floats.engine if checks else None
        assert whole.engine.portable is not None
        return whole, whole.engine.portable.graph, search.quantizer.parameters

    def _calibration(self, calls: Iterable[Any]) -> Iterator[Feed]:
        """Each row is a call of its own without its padding, whose activations would otherwise set scales."""
        for given in map(self._named, calls):
            for row in range(len(given[self.model.main_input_name])):
                one = {name: x[row : row + 1] for name, x in given.items()}
                if "input_ids" in one:
                    kept = np.flatnonzero(one["attention_mask"])[: self.inventor.longest]
                    one |= {name: one[name][:, kept] for name in ("input_ids", "attention_mask")}
                if self.traced.encoder_inputs and "decoder_input_ids" not in one:
                    one["decoder_input_ids"] = checking.source_tokens(self.model, one, self.inventor.longest)
                yield self.inventor.continued("calibration", one, 0).feed(self.extents)

    def _named(self, call: Any) -> dict[str, np.ndarray]:
        main = self.model.main_input_name
        if not isinstance(call, Mapping):
            call = dict(zip((main, "attention_mask"), call if isinstance(call, list | tuple) else [call]))
        if main not in call:
            raise InputError(f"a call needs {main}, and one has only {list(call)}")
        given = {name: as_array(name, call[name]) for name in (main, "decoder_input_ids") if name in call}
        if main == "input_ids":
            given["attention_mask"] = as_array("attention_mask", call.get("attention_mask", np.ones_like(given[main])))
        return given

    def check(self, generator: Generator, checks: Verify, whole: Built | None = None) -> Verification:
        started, model, results = time.perf_counter(), self.model, Verification(True, reference="the model")
        trials, tolerance = self._trials(checks, results), self._tolerance(checks)
        if whole is None:
            stepped = functools.partial(checking.stepped_logits, generator)
            results.attempts = checking.check_floats(model, trials, stepped, tolerance, self._tf32)
        else:
            floats = self._floats
            assert floats is not None
            in_one_go = lambda trial, _: checking.traced_logits(floats, self.extents, trial)  # noqa: E731
            results.attempts = checking.check_floats(model, trials, in_one_go, tolerance, self._tf32)
            attempts = checking.check_quantized(model, trials, generator, whole.engine, tolerance)
            results.attempts += [dataclasses.replace(x, inputs=f"{x.inputs}, quantised") for x in attempts]
            results.attempts += whole.report.verification.attempts
            results.reference = "the quantised graph, and in floats against the model"
        results.seconds = self.seconds["verify"] = time.perf_counter() - started
        return results

    def _trials(self, checks: Verify, results: Verification) -> list[TrialBatch]:
        affordable = _FLOPS_TO_CHECK[self.settings.device] / (2 * self.model.num_parameters())
        trials = list(self.inventor.trials(max(int(affordable), _FEWEST_CHECKED)))
        if not checks.generated:
            del trials[1:]
            results.omitted.append("skipped other values and sizes, as asked")
        elif (longest := trials[-1].tokens.shape[1]) < self.inventor.longest:
            results.omitted.append(f"skipped sequences of more than {longest} tokens, which take the model long")
        if checks.generated and self.settings.device == "cuda" and (sizes := long_prompts(self.extents)):
            trials.append(self.inventor.trial("many tokens", *sizes, 1))
        given = (
            self.inventor.continued(f"given inputs {i}", self._named(x), 8) for i, x in enumerate(checks.inputs, 1)
        )
        return [*trials, *given]

    def _tolerance(self, checks: Verify) -> Tolerance:
        nodes = self.traced.graph.nodes
        floor = max(FLOORS.get(x.dtype, 0.0) for node in nodes for x in node.outputs)
        if _rounds_activations(self.traced.graph):
            # A value beside a tie may take either level, which moves it as far as rounding to 8 bits does.
            floor = max(floor, FLOORS[DType.BF16])
        if self._tf32:
            floor = max(floor, FLOORS[DType.F16])
        is_fixed = checks.rtol is not None or checks.atol is not None
        return Tolerance(floor, (checks.rtol or 0.0, checks.atol or 0.0) if is_fixed else None)

    def _complete(self, report: Report, whole: Built | None) -> None:
        """The entry points were checked together, so the first has the details, and the others the verdict."""
        first, *others = report.engines
        first.verification, first.seconds = self.results, self.seconds | first.seconds
        for engine in others:
            engine.verification = dataclasses.replace(self.results, attempts=[], omitted=[], seconds=0.0)
        if whole:
            first.layers, first.quantization_error = whole.report.engines[0].layers, whole.report.quantization_error
            first.seconds["quantize"] = whole.report.seconds

    def _description(self) -> dict[str, Any]:
        config = {name: x for name, x in self.model.generation_config.to_dict().items() if x is not None}
        is_speech = hasattr(self.model, "detect_language")
        for unused in ("compile_config", *(_FOR_TIMESTAMPS if is_speech else ())):
            config.pop(unused, None)
        return describe(
            self.extents,
            self.vocabulary,
            config=config | ({"language_codes": TO_LANGUAGE_CODE} if is_speech else {}),
            name_or_path=self.model.name_or_path,
            positions=_positions(self.model),
            is_speech=is_speech,
        )


_FOR_TIMESTAMPS = ("alignment_heads", "max_initial_timestamp_index", "prev_sot_token_id")


@with_room
def _built_samplers(extents: Extents, vocabulary: int, settings: Settings) -> dict[str, list[Built]]:
    """Those that draw a token. Tuning their many kernels would lengthen a build more than the model does."""
    settings = dataclasses.replace(settings, verify=None, quantize=None, effort=0, splits_ranges=False)
    candidates = {"sample": vocabulary} | ({"sample_few": FEW_CANDIDATES} if vocabulary > FEW_CANDIDATES else {})
    sizes = (extents, vocabulary, settings.device == "cuda")
    graphs = {name: sampling.sampler_graph(*sizes, count) for name, count in candidates.items()}
    return {name: [build(BuildInput(graph, {}, name=name), settings)] for name, graph in graphs.items()}


def _state_of(entries: Mapping[str, list[Engine]]) -> dict[str, str]:
    read = {x.name for variants in entries.values() for engine in variants for x in engine.inputs}
    written = {x.name for variants in entries.values() for engine in variants for x in engine.outputs}
    return {name: next_of(name) for name in sorted(read) if next_of(name) in written}


def _rounds_activations(graph: Graph) -> bool:
    facts = Facts()
    for node in graph.nodes:
        facts.learn(node)
        if node.op is Op.ELEMENTWISE and is_rounded(node.output) and not facts.is_constant(node.output):
            return True
    return False


def _positions(model: Any) -> int | None:
    config = model.config.get_text_config(decoder=True)
    found = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    return found if found and found > 0 else None


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """A model that was made from a config is in training mode, whose dropout no one wants in generation."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
