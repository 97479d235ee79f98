"""Fourier transforms and mel filters. A complex tensor has a last axis of 2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from truefuse import ops
from truefuse.errors import GraphError
from truefuse.frontends.onnx.context import Context
from truefuse.frontends.onnx.registry import converts
from truefuse.frontends.onnx.types import holder
from truefuse.ir import DType, Size, Value


def _transform(cx: Context, x: Value, axis: int, length: Size | None, inverse: bool, onesided: bool) -> Value:
    if axis == x.ndim - 1 or (width := cx.static(x.shape[-1], "the last axis")) not in (1, 2):
        raise GraphError(f"axis {axis} of {x} is not a real or a complex signal")
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    ops.assume_le(1, length, "the length of a transform must be positive")
    padded = ops.view(ops.widen(x), (*x.shape[:axis], length, *x.shape[axis + 1 :]), lambda *i: i, 0)
    real = ops.select(padded, -1, 0)
    imaginary = ops.select(padded, -1, 1) if width == 2 else ops.zeros(real.shape, real.dtype)
    parts: Sequence[Value]
    if inverse and onesided:
        parts = [ops.inverse_real_dft(real, imaginary, [axis], length)]
    else:
        parts = ops.dft(real, imaginary, [axis], inverse, onesided)
    return ops.cast(ops.stack([y / length if inverse else y for y in parts], -1), x.dtype)


@converts("DFT")
def dft(cx: Context, x: Value, length: Value | None = None, axis: Any = None, *, inverse: int, onesided: int) -> Value:
    along = ops.normalize_axis(-2 if axis is None else cx.number(axis, "axis"), x.ndim)
    return _transform(
        cx, x, along, None if length is None else cx.size(length, "length"), bool(inverse), bool(onesided)
    )


@converts("STFT")
def stft(
    cx: Context, x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int
) -> Value:
    x = x if x.ndim == 3 else ops.expand_dims(x, 2)
    default = x.shape[1] if window is None else window.size
    size = default if length is None else cx.size(length, "frame length", 1)
    hop = cx.size(step, "frame step", 1)
    ops.assume_le(1, hop, "the frame step must be positive")
    ops.assume_le(size, x.shape[1], "the signal is shorter than one frame")
    shape = (x.shape[0], (x.shape[1] - size) // hop + 1, size, x.shape[2])
    frames = ops.widen(ops.view(x, shape, lambda n, frame, i, part: (n, frame * hop + i, part)))
    frames = frames if window is None else frames * ops.reshape(ops.widen(window), (size, 1))
    return ops.cast(_transform(cx, frames, 2, None, False, bool(onesided)), x.dtype)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    cx: Context, bands: Value, length: Value, rate: Value, low: Value, high: Value, *, output_datatype: int
) -> Value:
    count, points = cx.size(bands, "number of bands"), cx.size(length, "length")
    rate, low, high = (ops.cast(ops.reshape(x, ()), DType.F64) for x in (rate, low, high))
    ops.check((low >= 0) & (low <= high) & (rate > 0), "a mel filter needs 0 ≤ lower edge ≤ upper edge, and a rate")
    # The mel scale's constant factor cancels between the way there and the way back.
    first, last = ops.log1p(low / 700), ops.log1p(high / 700)
    hertz = 700 * ops.expm1(first + ops.arange(count + 2, DType.F64) * (last - first) / (count + 2))
    left, centre, right = (ops.narrow(ops.floor(hertz * (points + 1) / rate), 0, i, count) for i in range(3))
    at = ops.expand_dims(ops.arange(points // 2 + 1, DType.F64), 1)
    slope = ops.where(at < centre, (at - left) / (centre - left), (right - at) / (right - centre))
    return ops.cast(ops.where(ops.equal(at, centre), 1, ops.maximum(slope, 0)), holder(output_datatype))
