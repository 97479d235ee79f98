"""Normalisation layers. Statistics are taken in float32 at least, and the result is rounded once."""

from __future__ import annotations

import math
from collections.abc import Sequence

from truefuse.ir import Value
from truefuse.ops import reduction
from truefuse.ops.arithmetic import power
from truefuse.ops.creation import cast, widen
from truefuse.ops.elementwise import abs, maximum, not_equal, rsqrt
from truefuse.ops.shape import coerce, pad, reshape, view

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "moments",
    "per_channel",
    "rms_norm",
    "split_groups",
    "vector_norm",
]


def per_channel(x: Value, ndim: int) -> Value:
    """The vector `x`, shaped to broadcast along axis 1 of a tensor with `ndim` axes."""
    return reshape(x, (x.size, *[1] * (ndim - 2)))


def vector_norm(x: Value, order: float, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> Value:
    """As `numpy.linalg.vector_norm`."""
    size = widen(x) if order == 2 else abs(widen(x))
    if order == 0:
        result = reduction.sum(cast(not_equal(size, 0), size.dtype), axes, keepdims)
    elif math.isinf(order):
        result = maximum((reduction.max if order > 0 else reduction.min)(size, axes, keepdims), 0)
    else:
        result = power(reduction.sum(power(size, order), axes, keepdims), 1 / order)
    return cast(result, x.dtype)


def moments(x: Value, axes: int | Sequence[int], eps: float) -> tuple[Value, Value]:
    """The mean and the inverse standard deviation, in `x.dtype.wide` and with `axes` kept."""
    wide = widen(x)
    return reduction.mean(wide, axes, keepdims=True), rsqrt(reduction.var(wide, axes, keepdims=True) + eps)


def layer_norm(
    x: Value, axes: int | Sequence[int], weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    """`weight` and `bias` broadcast against `x`."""
    mean, inverse_deviation = moments(x, axes, eps)
    return cast(_affine((widen(x) - mean) * inverse_deviation, weight, bias), x.dtype)


def rms_norm(x: Value, axes: int | Sequence[int], weight: Value | None = None, eps: float = 1e-5) -> Value:
    wide = widen(x)
    return cast(_affine(wide * rsqrt(reduction.mean(wide * wide, axes, keepdims=True) + eps), weight, None), x.dtype)


def split_groups(x: Value, groups: int) -> Value:
    """[N, C, *space] as [N, groups, C / groups, *space]."""
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def group_norm(
    x: Value, groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    """`weight` and `bias` have one element for each channel."""
    normal = layer_norm(split_groups(widen(x), groups), range(2, x.ndim + 1), eps=eps)
    return cast(_affine(reshape(normal, x.shape), *_channel_vectors(x, weight, bias)), x.dtype)


def instance_norm(x: Value, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5) -> Value:
    weight, bias = _channel_vectors(x, weight, bias)
    return layer_norm(x, range(2, x.ndim), weight, bias, eps)


def batch_norm(
    x: Value, mean: Value, variance: Value, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    """Normalises axis 1 with the given statistics, as a scale and a shift that fold when those are weights."""
    wide = widen(x)
    scale = _affine(rsqrt(cast(variance, wide.dtype) + eps), weight, None)
    shift = _affine(-cast(mean, wide.dtype), scale, bias)
    return cast(_affine(wide, *_channel_vectors(x, scale, shift)), x.dtype)


def local_response_norm(x: Value, before: int, after: int, alpha: float, beta: float, k: float) -> Value:
    """x / (k + alpha * mean(x²)) ** beta, with the mean over each channel and its neighbours on both sides."""
    wide = widen(x)
    squares = pad(wide * wide, [(before, after) if axis == 1 else (0, 0) for axis in range(x.ndim)])
    near = view(squares, (*x.shape, before + after + 1), lambda n, c, *rest: (n, c + rest[-1], *rest[:-1]))
    return cast(wide / power(reduction.mean(near, -1) * alpha + k, beta), x.dtype)


def _channel_vectors(x: Value, *vectors: Value | None) -> list[Value | None]:
    return [None if v is None else per_channel(coerce(reshape(v, (v.size,)), x.shape[1:2]), x.ndim) for v in vectors]


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)
