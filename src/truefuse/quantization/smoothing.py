"""Moves the size of an input's large channels into the weights that they meet, as SmoothQuant and AWQ do.

The input is divided by a factor for each channel, and the weights are multiplied by it. That evens out a row that is to
be rounded, and gives the weights that matter most the finest levels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from truefuse.quantization.activations import Observer
from truefuse.quantization.arrays import on_host, squares
from truefuse.quantization.weights import on_grid, smoothed
from truefuse.verify.reference import Tensor

_STRENGTHS = (0.25, 0.5, 0.75)
_WORTHWHILE = 0.9
"""The division may cost time, so it must bring the squared error down to this share."""
_WIDEST_RATIO = 1e3


def factors(
    seen: Observer, weights: Sequence[Tensor], kind: str, rounded: Callable[[Observer], Tensor]
) -> np.ndarray | None:
    """None if smoothing is no help. `weights` has some rows of each layer that reads the input.

    The errors of the two operands are taken to be independent, so each counts by the size of what it is multiplied by.
    """
    powers = on_host(squares(seen.rows).mean(0))
    sizes = np.sqrt(powers) if kind == "int4" else np.abs(seen.ends).max(0)
    if not sizes.any():
        return None
    # A channel that happened to be quiet on the calibration data must not be made louder than the usual one.
    sizes = np.clip(sizes / np.median(sizes[sizes > 0]), 1, _WIDEST_RATIO)

    def by_channel(x: Tensor) -> np.ndarray:
        return on_host(squares(x).reshape(-1, len(sizes)).mean(0))

    def error(each: np.ndarray) -> float:
        smooth, total = seen.smoothed(each), 0.0
        noise = by_channel(rounded(smooth) - smooth.rows)
        for rows in (smoothed(x, each) for x in weights):
            total += by_channel(rows) @ noise + by_channel(on_grid(rows, kind) - rows) @ (powers / each**2)
        return total

    candidates = [(sizes**strength).astype(np.float32) for strength in _STRENGTHS]
    errors = list(map(error, candidates))
    return candidates[np.argmin(errors)] if min(errors) < _WORTHWHILE * error(np.ones_like(candidates[0])) else None
