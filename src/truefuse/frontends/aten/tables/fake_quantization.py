"""Operators that round floats to levels and give floats back: PyTorch's for QAT, and NVIDIA Model Optimizer's."""

from __future__ import annotations

import numpy as np

from truefuse import ops
from truefuse.errors import UnsupportedError
from truefuse.frontends.aten.promotion import Operand, as_value
from truefuse.frontends.aten.registry import RefusedError, TracedCall, converts
from truefuse.ir import DType, Op, Value
from truefuse.ir.dtype import numpy_named

_LEAST_SCALE = float(np.float32(6.1e-5))
"""On a CPU, an observer's scale is at least the smallest normal float16."""
_BLOCK_FORMATS = {(4, 2): 6.0, (8, 4): 448.0, (8, 5): 57344.0, (8, 0): 127.0}
"""The largest level, by the count of all bits and of the exponent's."""


@converts("fake_quantize_per_tensor_affine")
def fake_quantize(x: Value, scale: Operand, zero_point: Operand, lo: int, hi: int) -> Value:
    wide = ops.widen(x)
    step, given = (as_value(part, wide.dtype) for part in (scale, zero_point))
    ops.check((given >= lo) & (given <= hi), f"a zero point is not among the levels from {lo} to {hi}")
    zero = ops.cast(zero_point if isinstance(zero_point, Value) else given, _holder(lo, hi))
    # Eager multiplies by the reciprocal, which decides the way that some ties go.
    levels = ops.quantize(wide * (1 / step), zero, _holder(lo, hi), lo, hi)
    return ops.reshape(ops.cast(ops.dequantize(levels, step, zero), x.dtype), x.shape)


@converts("fake_quantize_per_tensor_affine_cachemask")
def fake_quantize_with_mask(x: Value, scale: float, zero_point: int, lo: int, hi: int) -> tuple[Value, None]:
    return fake_quantize(x, scale, zero_point, lo, hi), None


@converts("fake_quantize_per_channel_affine_cachemask")
def fake_quantize_channels(
    x: Value, scale: Value, zero_point: Value, axis: int, lo: int, hi: int
) -> tuple[Value, None]:
    if zero_point.dtype.is_float:
        raise UnsupportedError("a zero point that is not an integer is not supported")
    shape = (scale.size, *[1] * (x.ndim - 1 - ops.normalize_axis(axis, x.ndim)))
    return fake_quantize(x, ops.reshape(scale, shape), ops.reshape(zero_point, shape), lo, hi), None


@converts("fused_moving_avg_obs_fake_quant")
def observe_and_fake_quantize(
    x: Value,
    observes: Value,
    rounds: Value,
    least: Value,
    greatest: Value,
    _scale: Value,
    _zero_point: Value,
    _momentum: float,
    lo: int,
    hi: int,
    axis: int,
    by_channel: bool,
    symmetric: bool,
    *,
    call: TracedCall,
) -> Value:
    """Even a frozen observer works out its scale and zero point afresh on each call, from the range that it saw."""
    unfrozen = "its observer is on, so each call would change the model: freeze it with model.apply(disable_observer)"
    if observes.node.op is Op.FULL and observes.node["value"]:
        raise RefusedError(unfrozen)
    ops.check(ops.equal(observes, 0), unfrozen)
    if rounds.node.op is Op.FULL and not rounds.node["value"]:
        return x
    if least.size != (x.shape[axis] if by_channel else 1):
        raise RefusedError("its observer has seen no data")
    scale, zero = _scale_and_zero(least, greatest, lo, hi, symmetric, call.on_cuda)
    if by_channel:
        y, _ = fake_quantize_channels(x, scale, zero, axis, lo, hi)
    else:
        y = fake_quantize(x, ops.reshape(scale, ()), ops.reshape(zero, ()), lo, hi)
    return y if rounds.node.op is Op.FULL else ops.where(ops.reshape(ops.not_equal(rounds, 0), ()), y, x)


def _scale_and_zero(least: Value, most: Value, lo: int, hi: int, symmetric: bool, on_cuda: bool) -> tuple[Value, Value]:
    """Each step rounds as FBGEMM's does, because a range that is its own mirror image puts the zero point on a tie."""
    least, most, span = ops.cast(least, DType.F32), ops.cast(most, DType.F32), hi - lo
    is_centred = (least < 0) & (most > 0) & symmetric
    below, above = -(span // 2 + 1), span // 2
    step = ops.cast(ops.maximum(least / below, most / above), DType.F64)
    least = ops.minimum(ops.where(is_centred, ops.cast(step * below, DType.F32), least), 0)
    most = ops.maximum(ops.where(is_centred, ops.cast(step * above, DType.F32), most), 0)
    scale = ops.cast((ops.cast(most, DType.F64) - ops.cast(least, DType.F64)) / span, DType.F32)
    scale = ops.where(ops.isinf(1 / scale), 0.1, scale)
    if not on_cuda:
        is_small = scale < _LEAST_SCALE
        growth = ops.where(is_small, _LEAST_SCALE / scale, 1)
        least, most = (
            ops.where(is_small & ops.equal(most, 0) & (least < 0), -_LEAST_SCALE * span, least * growth),
            ops.where(is_small & ops.equal(least, 0), _LEAST_SCALE * span, most * growth),
        )
        scale = ops.maximum(scale, _LEAST_SCALE)
    first, last = (ops.cast(end, DType.F64) / ops.cast(scale, DType.F64) for end in (least, most))
    zero = ops.where(abs(lo) + ops.abs(first) < abs(hi) + ops.abs(last), lo - first, hi - last)
    return scale, ops.quantize(ops.where(is_centred, (lo + hi) / 2, zero), None, DType.I32, lo, hi)


@converts("tensorrt.quantize_op")
def model_optimizer_quantize(
    x: Value, amax: Value | None, bits: int, exponent_bits: int, unsigned: bool, narrow_range: bool, *_hints: object
) -> Value:
    """Rounds to int or fp8 levels, the largest of which stands for `amax`."""
    if amax is None:
        raise UnsupportedError("it has no amax: calibrate the model")
    wide, amax = (ops.cast(part, DType.F32) for part in (x, amax))
    if (bits, exponent_bits) == (8, 4):
        top = DType.F8E4M3.largest
        scale = 1 / ops.where(amax <= top / DType.F32.largest, 1, amax) * top
        return ops.cast(ops.dequantize(ops.saturate(wide * scale, DType.F8E4M3), 1 / scale), x.dtype)
    if exponent_bits:
        raise UnsupportedError(f"floats of {bits} bits with {exponent_bits} for the exponent are not supported")
    top = 2 ** (bits if unsigned else bits - 1) - 1
    bottom = 0 if unsigned else -top if narrow_range else -top - 1
    is_zero, scale = amax <= 2.0**-24, top / amax
    levels = ops.quantize(wide * ops.where(is_zero, 0, scale), None, _holder(bottom, top), bottom, top)
    return ops.cast(ops.dequantize(levels, 1 / ops.where(is_zero, 1, scale)), x.dtype)


def _holder(lo: int, hi: int) -> DType:
    return next((dtype for dtype in (DType.U8, DType.I8) if dtype.lowest <= lo and hi <= dtype.highest), DType.F32)


@converts("tensorrt.dynamic_block_quantize_op")
def model_optimizer_quantize_blocks(
    x: Value,
    block: int,
    amax: Value | None,
    bits: int,
    exponent_bits: int,
    scale_bits: int,
    scale_exponent_bits: int,
    *_hints: object,
) -> Value:
    """Each block of a row has a scale: a power of two in the MX formats, and fp8 times a tensor's scale in NVFP4."""
    kind, scale_kind = (bits, exponent_bits), (scale_bits, scale_exponent_bits)
    is_mx = scale_kind == (9, 8) and kind in _BLOCK_FORMATS
    if not (is_mx or (kind, scale_kind) == ((4, 2), (8, 4))):
        raise UnsupportedError("of the block formats, only NVFP4, MXFP4, MXFP8 and MXINT8 are supported")
    if not isinstance(width := x.shape[-1], int):
        raise UnsupportedError("its blocks lie along a dynamic axis")
    wide, top = ops.cast(x, DType.F32), _BLOCK_FORMATS[kind]
    shape = (*x.shape[:-1], -(-width // block), block)
    greatest = ops.max(ops.abs(ops.view(wide, shape, lambda *at: (*at[:-2], at[-2] * block + at[-1]), 0)), -1)
    if is_mx:
        scales = ops.where(greatest > 0, ops.round_to_power_of_two(greatest / top, "up", saturate=True), 1)
    elif amax is None:
        raise UnsupportedError("it has no amax: calibrate the model")
    else:
        whole = ops.max(ops.cast(amax, DType.F32)) / (top * DType.F8E4M3.largest)
        scales = ops.dequantize(ops.saturate(greatest / (top * whole), DType.F8E4M3), whole)
        scales = ops.where((whole > 0) & ops.isfinite(whole), scales, 1)
    scales = ops.view(scales, x.shape, lambda *at: (*at[:-1], at[-1] // block))
    ratio = wide / ops.where(scales > 0, scales, 1)
    if exponent_bits == 0:
        levels = ops.cast(ops.clip(ops.round(ratio), -top, top), DType.I8)
    elif bits == 4:
        levels = ops.cast(ops.round_to_float(ratio, numpy_named("float4_e2m1fn"), saturate=True), DType.F8E4M3)
    else:
        levels = ops.saturate(ratio, DType.F8E4M3 if exponent_bits == 4 else DType.F8E5M2)
    return ops.cast(ops.dequantize(levels, scales), x.dtype)
