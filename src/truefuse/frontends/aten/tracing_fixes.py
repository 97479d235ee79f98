"""Mends the places where PyTorch cannot trace an operator, or traces it with other shapes than eager gives."""

from __future__ import annotations

from typing import Any

import torch
from torch._decomp import decompositions


def apply() -> None:
    _give_cudnn_grid_sampler_a_shape()
    if torch.__version__ < (2, 14):  # type: ignore[operator]
        _keep_lstm_states_in_shape()


def _give_cudnn_grid_sampler_a_shape() -> None:
    name = "aten::cudnn_grid_sampler"
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"):
        torch.library.register_fake(name, lambda x, grid: x.new_empty((*x.shape[:2], *grid.shape[1:3])))


def _keep_lstm_states_in_shape() -> None:
    """Older releases squeeze the wrong axis, so that the last states are traced as [layers, 1, batch, width]."""
    original = decompositions.one_layer_lstm

    def one_layer_lstm(x: torch.Tensor, initial: Any, *args: Any, **kwargs: Any) -> Any:
        output, final = original(x, initial, *args, **kwargs)
        return output, tuple(new.reshape(old.shape) for new, old in zip(final, initial))

    decompositions.one_layer_lstm = one_layer_lstm  # type: ignore[assignment]
