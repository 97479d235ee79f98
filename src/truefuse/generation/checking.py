"""Checks the logits of many steps against a model that takes each whole sequence at once, and so has no cache."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from truefuse.engine import Engine
from truefuse.errors import UnsupportedError, VerificationError
from truefuse.generation.generator import Generator
from truefuse.generation.options import GenerationOptions
from truefuse.generation.state import FEW_CANDIDATES, FREE, Extents
from truefuse.generation.tracing import FixedCacheStep, decoder_arguments, takes
from truefuse.generation.trials import TrialBatch
from truefuse.torch_internals import pytree
from truefuse.verify.compare import Tolerance, compare
from truefuse.verify.reference import Feed
from truefuse.verify.results import Attempt

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "conv1d", "scaled_dot_product_attention")
_TF32_BITS = -1 << 13
_SAMPLERS = (
    GenerationOptions(top_k=1),
    GenerationOptions(do_sample=True, top_k=3),
    GenerationOptions(do_sample=True, top_k=FEW_CANDIDATES),
)


def source_logits(model: Any, trial: TrialBatch, precise: bool = False, tf32: bool = False) -> np.ndarray:
    """As [step, row, token]: after the prompt, and after each token that is fed in but the last."""
    steps = trial.tokens.shape[1] - trial.prompt_length
    rows = (torch.tensor(x[:, :-1], device=model.device) for x in (trial.tokens, trial.whole_mask * 1, trial.positions))
    arguments = decoder_arguments(model, *rows) | ({"logits_to_keep": steps} if takes(model, "logits_to_keep") else {})
    arguments |= _tensors(model, trial.encoded)
    with torch.no_grad(), _InWiderFloats(model.dtype) if precise else _InTf32() if tf32 else contextlib.nullcontext():
        logits = model(**arguments, use_cache=False, return_dict=True).logits
    return logits[:, -steps:].transpose(0, 1).float().numpy(force=True)


def source_tokens(model: Any, inputs: Feed, most: int) -> np.ndarray:
    """The start of what an encoder-decoder model says to these inputs, as its decoder is fed it."""
    said = model.generate(**_tensors(model, inputs), max_new_tokens=min(most // 2, 32), return_dict_in_generate=True)
    return said["sequences"].numpy(force=True)


def own_text(model: Any, first_tokens: np.ndarray, length: int) -> np.ndarray:
    """What a decoder writes after these. It is the same each time, and leaves PyTorch's generators as they were."""
    inputs = _tensors(model, {"input_ids": first_tokens, "attention_mask": np.ones_like(first_tokens)})
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), length - first_tokens.shape[1])
    with torch.random.fork_rng([] if model.device.type == "cpu" else [model.device]):
        torch.default_generator.manual_seed(0)
        if model.device.type == "cuda":
            torch.cuda.default_generators[model.device.index].manual_seed(0)
        said = model.generate(**inputs, **lengths, do_sample=True, num_beams=1, return_dict_in_generate=True)
    return said["sequences"].numpy(force=True)


def traced_logits(engine: Engine, extents: Extents, trial: TrialBatch) -> np.ndarray:
    """The last step's, from an engine of the traced graph. They depend on all that earlier steps cached."""
    return engine.run(trial.feed(extents, trial.tokens.shape[1] - 1))["logits"][None]


def stepped_logits(generator: Generator, trial: TrialBatch, number: int) -> np.ndarray:
    """The last token is left to one of the samplers, which must take it from among the best."""
    options, tokens, found = _SAMPLERS[number % len(_SAMPLERS)], trial.tokens.copy(), list[np.ndarray]()
    tokens[:, -1] = FREE
    with generator.session() as session:
        if trial.encoded:
            session.encode(trial.encoded)
        session.prefill(tokens, trial.mask, options)
        for step in range(tokens.shape[1] - trial.prompt_length):
            if step:
                session.decode()
            found.append(session.read("logits"))
            session.choose()
        chosen = np.take_along_axis(found[-1], session.read("tokens")[:, tokens.shape[1] - 1, None], 1)
    if ((found[-1] > chosen).sum(1) >= options.top_k).any():
        raise VerificationError(f"on {trial.name}, the engine chose a token that is not among its {options.top_k} best")
    return np.stack(found)


def judged(
    trial: TrialBatch,
    got: np.ndarray,
    want: np.ndarray,
    own_error: Callable[[], tuple[np.ndarray, np.ndarray]],
    tolerance: Tolerance,
) -> Attempt:
    """The steps that both have, which are the last.

    If they differ by more than the floor, `own_error` gives a reference at the engine's precision and a more exact one.
    """
    count = min(len(got), len(want))
    name = f"the logits of {len(got)} steps" if count == len(got) > 1 else "the last logits"
    verdict = compare(name, got[-count:], want[-count:], tolerance)
    if verdict.problem and not tolerance.fixed:
        # A custom operator may have no kernel for wider floats. The first verdict then stands.
        with contextlib.suppress(RuntimeError, AssertionError):
            coarse, precise = own_error()
            verdict = compare(name, got[-count:], coarse[-count:], tolerance, precise=precise[-count:])
    if verdict.problem:
        raise VerificationError(
            f"the engine differs from the model on {trial.name}, with prompts of {list(trial.mask.shape)} tokens\n"
            f"  in {name}, as [step, row, token]: {verdict.problem}\n"
            "  fix: truefuse.compile of the model names the first wrong node. If it finds none, the model's code may "
            "not work with a cache of fixed size, which cache_implementation='static' in transformers shows"
        )
    shapes = {"tokens": list(trial.tokens.shape)} | {key: list(x.shape) for key, x in trial.encoded.items()}
    note = "the reference is itself so far from a more exact run that the match says little" if verdict.loose else ""
    return Attempt(trial.name, shapes, "matches", [verdict.measurement], note)


def check_floats(
    model: Any,
    trials: Sequence[TrialBatch],
    logits: Callable[[TrialBatch, int], np.ndarray],
    tolerance: Tolerance,
    tf32: bool = False,
) -> list[Attempt]:
    def check(number: int, trial: TrialBatch) -> Attempt:
        got, want = logits(trial, number), source_logits(model, trial)

        def own_error() -> tuple[np.ndarray, np.ndarray]:
            return source_logits(model, trial, tf32=True) if tf32 else want, source_logits(model, trial, precise=True)

        return judged(trial, got, want, own_error, tolerance)

    return [check(number, trial) for number, trial in enumerate(trials)]


def check_quantized(
    model: Any, trials: Sequence[TrialBatch], generator: Generator, whole: Engine, tolerance: Tolerance
) -> list[Attempt]:
    """A level that rounding moves across a tie changes all that follows, by about as much as quantising does."""

    def check(number: int, trial: TrialBatch) -> Attempt:
        got, want = stepped_logits(generator, trial, number), traced_logits(whole, generator.extents, trial)
        return judged(trial, got, want, lambda: (want, source_logits(model, trial)), replace(tolerance, multiple=2))

    return [check(number, trial) for number, trial in enumerate(trials)]


def require_any_capacity(model: Any, extents: Extents, trials: Sequence[TrialBatch], tolerance: Tolerance) -> None:
    """Raises if the model's own code, with no engine, goes wrong in a cache that has room to spare."""

    def in_pytorch(trial: TrialBatch, number: int) -> np.ndarray:
        with torch.no_grad():
            logits, *_ = FixedCacheStep(model)(**_tensors(model, trial.feed(extents, trial.tokens.shape[1] - 1)))
        return logits.numpy(force=True)[None]

    try:
        check_floats(model, trials, in_pytorch, tolerance)
    except VerificationError:
        raise UnsupportedError(
            f"{type(model).__name__} does not work with a cache of fixed size\n"
            "  cause: in PyTorch too its logits change if the cache has room to spare, as when a model's code takes "
            "the newest key to be the last\n"
            "  fix: use torch.compile(model.forward, backend='truefuse', dynamic=True), whose cache grows"
        ) from None


def _tensors(model: Any, arrays: Feed) -> dict[str, torch.Tensor]:
    return {
        name: torch.tensor(x, device=model.device)
        if x.dtype.kind in "iub"
        else torch.tensor(x.astype(np.float32), dtype=model.dtype, device=model.device)
        for name, x in arrays.items()
    }


class _InTf32(torch.overrides.TorchFunctionMode):
    """Products drop the last bits of float32, as tensor cores do. PyTorch's own switch may leave small ones exact."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def cut(x: Any) -> Any:
            is_float32 = type(x) in (torch.Tensor, torch.nn.Parameter) and x.dtype is torch.float32
            return (x.view(torch.int32) & _TF32_BITS).view(torch.float32) if is_float32 else x

        is_product = getattr(func, "__name__", "").strip("_") in _PRODUCTS
        return func(*(map(cut, args) if is_product else args), **(kwargs or {}))


class _InWiderFloats(torch.overrides.TorchFunctionMode):
    """Each weight is widened as it is read, so the model is not held twice."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        wide = _WIDER.get(dtype, dtype)
        self._wider = {narrow: wide for narrow in _WIDER if narrow.itemsize < wide.itemsize}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Any) -> Any:
            if type(x) in (torch.Tensor, torch.nn.Parameter) and x.dtype in self._wider:
                return x.to(self._wider[x.dtype])
            return self._wider.get(x, x) if isinstance(x, torch.dtype) else x

        if getattr(func, "__name__", "") == "__get__":
            return func(*args)
        args, kwargs = pytree.tree_map(widened, (args, kwargs or {}))
        # A tensor that stayed narrow would lose what is written to it.
        return widened(func(*args, **kwargs))
