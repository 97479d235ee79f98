"""Moves the size of an input's large channels into the weights that they meet, as SmoothQuant and AWQ do.

The input is divided by a factor for each channel, and the weights are multiplied by it. That evens out a row that is to
be rounded, and gives the weights that matter most the finest levels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from truefuse.quantization.activations import Observer
from truefuse.quantization.arrays import on_host, squares
from truefuse.quantization.layers import Layer
from truefuse.quantization.weights import on_grid, smoothed
from truefuse.verify.reference import Tensor

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
"""The last is for convolutions of levels, whose error lies mostly in their input."""
_WORTHWHILE = 0.9
"""The division may cost time, so it must bring the squared error down to this share."""
_WIDEST_RATIO = 1e3

Rounding = Callable[[Observer], Tensor]


def factors(
    seen: Observer, weights: Sequence[Tensor], layer: Layer, rounded: Rounding, parts: Sequence[int] = ()
) -> np.ndarray | None:
    """None if smoothing is no help. `weights` has some rows of `layer`, and of each other that reads its input.

    With the widths of its `parts`, one factor for each of those is tried too.
    """
    sizes = np.sqrt(_by_channel(seen.rows, seen)) if layer.kind == "int4" else np.abs(seen.ends).max(0)
    if not sizes.any():
        return None
    # A channel that happened to be quiet on the calibration data must not be made louder than the usual one.
    ratios = [sizes / np.median(sizes[sizes > 0])]
    if parts:
        largest = np.repeat([x.max() for x in np.split(sizes, np.cumsum(parts)[:-1])], parts)
        ratios.append(largest / largest[largest > 0].min())
    strengths = _STRENGTHS if layer.keeps_mean and layer.has_range else _STRENGTHS[:-1]
    candidates = [(x.clip(1, _WIDEST_RATIO) ** strength).astype(np.float32) for x in ratios for strength in strengths]
    plain, *errors = (error(seen, weights, layer, rounded, x) for x in (np.ones_like(candidates[0]), *candidates))
    return candidates[np.argmin(errors)] if min(errors) < _WORTHWHILE * plain else None


def error(seen: Observer, weights: Sequence[Tensor], layer: Layer, rounded: Rounding, each: np.ndarray) -> float:
    """In proportion to the squared error of the layers' results, with these factors.

    The errors of the two operands are taken to be independent, so each counts by the size of what it is multiplied by.
    """
    smooth, total = seen.smoothed(each), 0.0
    noise = _by_channel(rounded(smooth) - smooth.rows, seen)
    powers = _by_channel(smooth.rows - smooth.rows.mean(0) if layer.keeps_mean else smooth.rows, seen)
    for rows in (smoothed(x, each) for x in weights):
        total += _by_channel(rows, seen) @ noise + _by_channel(on_grid(rows, layer.kind) - rows, seen) @ powers
    return total


def _by_channel(x: Tensor, seen: Observer) -> np.ndarray:
    return on_host(squares(x).reshape(-1, seen.rows.shape[1]).mean(0))
