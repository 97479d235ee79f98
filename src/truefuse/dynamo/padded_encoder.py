"""Traces `nn.TransformerEncoder` as it runs at inference, where eager skips padded positions and leaves zeros there.

PyTorch traces the path that it takes for training, which fills those positions with values.
"""

from __future__ import annotations

import contextlib
import math
from typing import Any
from unittest import mock

import torch

_stock_forward = torch.nn.TransformerEncoder.forward


def as_at_inference() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(torch.nn.TransformerEncoder, "forward", forward)


def forward(
    self: torch.nn.TransformerEncoder,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
) -> torch.Tensor:
    padding = src_key_padding_mask
    if padding is None or mask is not None or is_causal or src.ndim != 3 or not _skips_padding(self):
        return _stock_forward(self, src, mask, padding, is_causal)
    padded = padding.bool()
    # Eager skips nothing unless every sequence has its padding at the end.
    skipped = padded & (padded == (padded.cumsum(1) > 0)).all()
    if padding.is_floating_point():
        padding = padding.masked_fill(skipped, -math.inf)
    for layer in self.layers:
        src = layer(src, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    src = src.masked_fill(skipped.unsqueeze(-1), 0)
    return src if self.norm is None else self.norm(src)


def _skips_padding(encoder: torch.nn.TransformerEncoder) -> bool:
    enabled = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    return enabled and getattr(encoder, "use_nested_tensor", False) and not encoder.layers[0].training
