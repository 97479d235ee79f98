"""Mends the places where PyTorch cannot trace an operator, or traces it with other shapes than eager gives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decompositions
from torch.export import _trace

from truefuse.torch_internals.operators import has_kernel
from truefuse.torch_internals.patches.scoped import TRACING_LOCK, patched


@contextlib.contextmanager
def mended_shapes() -> Iterator[None]:
    with TRACING_LOCK, contextlib.ExitStack() as stack:
        if not has_kernel(sampler := torch.ops.aten.cudnn_grid_sampler.default, "Meta"):
            library = stack.enter_context(torch.library._scoped_library("aten", "FRAGMENT"))
            torch.library.register_fake(sampler, _sampled_like, lib=library)
        if torch.__version__ < (2, 14):  # type: ignore[operator]
            stack.enter_context(patched(decompositions, "one_layer_lstm", _keeping_states_in_shape()))
            stack.enter_context(patched(_trace, "make_constraints", _with_keywords_listed_once()))
        yield


def _sampled_like(x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    return x.new_empty((*x.shape[:2], *grid.shape[1:3]))


def _keeping_states_in_shape() -> Callable[..., Any]:
    """Older releases squeeze the wrong axis, so that the last states are traced as [layers, 1, batch, width]."""
    stock = decompositions.one_layer_lstm

    def one_layer_lstm(x: torch.Tensor, initial: Any, *args: Any, **kwargs: Any) -> Any:
        output, final = stock(x, initial, *args, **kwargs)
        return output, tuple(new.reshape(old.shape) for new, old in zip(final, initial))

    return one_layer_lstm


def _with_keywords_listed_once() -> Callable[..., Any]:
    """Older releases list what `**kwargs` gathers both as a dict and by name, and its dynamic shapes only as a dict."""
    stock = _trace.make_constraints

    def make_constraints(mode: Any, module: Any, arguments: dict[str, Any], shapes: Any, *others: Any) -> Any:
        if isinstance(shapes, dict) and (gathered := arguments.keys() - shapes.keys()):
            holder = next(name for name, x in arguments.items() if isinstance(x, dict) and x.keys() == gathered)
            arguments = {name: x for name, x in arguments.items() if name != holder}
            shapes = {name: (shapes | shapes[holder])[name] for name in arguments}
        return stock(mode, module, arguments, shapes, *others)

    return make_constraints
