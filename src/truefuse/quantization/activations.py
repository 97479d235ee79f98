"""Rounds a layer's input to 8 bits, by a calibrated scale or by one for each row, and observes it for that."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from truefuse import ops
from truefuse.ir import DType, Value, coming_from, sym
from truefuse.quantization.arrays import beside, cast, library
from truefuse.verify.reference import Tensor

_SAMPLE, _FEWEST_ROWS = 1 << 15, 64
"""How many elements are taken from a tensor on each call, in at least so many rows."""
_CALLS_KEPT = 4
_STRIDE = 1_000_003
"""A prime, so that a sample goes through every position."""
_CLIPPINGS = tuple(1 - step / 20 for step in range(11))
_LEAST_SCALE = 1e-30
_HEADROOM = 4
"""Fp8 keeps its precision over many powers of two, so an input may be this much larger than any that was seen."""


def by_rows(x: Value) -> Value:
    """Nothing saturates, and one token's outliers cost the others nothing. A NaN gets through in the scale."""
    wide = ops.widen(x)
    scale = ops.maximum(ops.max(ops.abs(wide), -1, keepdims=True) * (1 / 127), _LEAST_SCALE)
    levels = ops.quantize(wide * (1 / scale), None, DType.I8, -127, 127)
    return ops.cast(ops.dequantize(levels, scale), x.dtype)


def by_range(x: Value, steps: Value, zero: Value | None) -> Value:
    """Uint8 levels, or with no `zero` fp8."""
    ratio = ops.widen(x) * (1 / steps)
    if zero is None:
        return ops.saturate(ratio, DType.F8E4M3)
    with shared_with_residuals():
        zero = ops.broadcast_to(ops.cast(zero, DType.F32), x.shape)
    return ops.quantize(ratio, zero, DType.U8, 0, 255)


def shared_with_residuals() -> AbstractContextManager[None]:
    """Nodes made inside are no layer's, or the time of the kernel with the residual add would count as that layer's."""
    return coming_from(None)


def summary(x: Value, axis: int) -> Value:
    """What calibration reads of a tensor: each channel's least value, its greatest, and a sample of rows."""
    width = sym.hint(x.shape[axis])
    rows = ops.reshape(ops.moveaxis(ops.widen(x), axis, -1), (x.size // width, width))
    shape = (max(_SAMPLE // width, _FEWEST_ROWS), width)
    at = [ops.iota(shape, lambda i, _: i * _STRIDE % rows.shape[0]), ops.iota(shape, lambda _, k: k)]
    return ops.concat([ops.min(rows, 0, keepdims=True), ops.max(rows, 0, keepdims=True), ops.gather(rows, at, 0)], 0)


@dataclass
class Observer:
    """Gathers one tensor's summaries in memory that does not grow. Each call has an equal chance to be among `rows`.

    Once all are added, the `rows` may be moved to a device.
    """

    ends: np.ndarray = field(default_factory=lambda: np.zeros((2, 1), np.float32))
    rows: Tensor = field(default_factory=lambda: np.zeros(0, np.float32))
    calls: int = 0

    def add(self, summary: np.ndarray) -> None:
        self.ends = np.stack([np.minimum(self.ends[0], summary[0]), np.maximum(self.ends[1], summary[1])])
        self.calls, rows = self.calls + 1, summary[2:]
        if self.calls <= _CALLS_KEPT:
            self.rows = np.concatenate([self.rows.reshape(-1, rows.shape[1]), rows])
            return
        random = np.random.default_rng(self.calls)
        taken = rows[random.random(len(rows)) < _CALLS_KEPT / self.calls]
        self.rows[random.choice(len(self.rows), len(taken), replace=False)] = taken

    def smoothed(self, factors: np.ndarray) -> Observer:
        return Observer(self.ends / factors, self.rows / beside(self.rows, factors), self.calls)

    def fp8_scale(self) -> np.ndarray:
        return np.array(max(np.abs(self.ends).max(), _LEAST_SCALE) * _HEADROOM / DType.F8E4M3.largest, np.float32)

    def scale_and_zero(self, clippings: Sequence[float] = _CLIPPINGS) -> tuple[np.ndarray, np.ndarray]:
        """For the clipping of least squared error. Zero is one of the levels, so padding is exact."""
        least, greatest = float(self.ends.min()), float(self.ends.max())
        whole = max((greatest - least) / 255, _LEAST_SCALE)
        values, zero = library(self.rows).concatenate([self.rows, beside(self.rows, self.ends)]), round(-least / whole)
        scales = [whole * share for share in clippings]
        errors = [float(((_in_range(values, scale, zero) - values) ** 2).sum()) for scale in scales]
        return np.array(scales[np.argmin(errors)], np.float32), np.array(zero, np.uint8)

    def rounded(self, scale: np.ndarray, zero: np.ndarray | None = None) -> Tensor:
        """Its rows after rounding to uint8, or with no `zero` to fp8."""
        if zero is None:
            return cast(cast(self.rows / float(scale), DType.F8E4M3), DType.F32) * float(scale)
        return _in_range(self.rows, float(scale), int(zero))


def _in_range(values: Tensor, scale: float, zero: int) -> Tensor:
    return (values / scale).round().clip(-zero, 255 - zero) * scale
