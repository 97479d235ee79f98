"""Reductions, running reductions and softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence

from truefuse.ir import DType, Size, Value, primitives, sym
from truefuse.ops.creation import cast, positions, widen
from truefuse.ops.elementwise import equal, exp, isinf, isnan, log, maximum, where
from truefuse.ops.shape import Axes, expand_dims, moveaxis, normalize_axes, normalize_axis, select, squeeze

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "cumprod",
    "cumsum",
    "log_softmax",
    "logcumsumexp",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "softmax",
    "sum",
    "var",
]

_BLOCK, _MOST_LEVELS = 16, 5


def _reduce(x: Value, combine: str, axes: Axes, keepdims: bool) -> Value:
    axes = normalize_axes(axes, x.ndim)
    result = primitives.reduce(x, combine, axes)
    return result if keepdims else squeeze(result, axes)


def _count(x: Value, axes: Axes) -> Size:
    return sym.product(x.shape[axis] for axis in set(normalize_axes(axes, x.ndim)))


def sum(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return cast(_reduce(widen(x), "add", axes, keepdims), x.dtype)


def prod(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return cast(_reduce(widen(x), "mul", axes, keepdims), x.dtype)


def max(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(x, "max", axes, keepdims)


def min(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return _reduce(x, "min", axes, keepdims)


def any(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return max(cast(x, DType.BOOL), axes, keepdims)


def all(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return min(cast(x, DType.BOOL), axes, keepdims)


def mean(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    return cast(sum(widen(x), axes, keepdims) / _count(x, axes), x.dtype)


def var(x: Value, axes: Axes = None, keepdims: bool = False, correction: float = 0) -> Value:
    spread = _reduce(widen(x), "spread", axes, keepdims)
    freedom = primitives.full((), _count(x, axes), spread.dtype)
    if correction:
        freedom = primitives.elementwise("max", freedom - correction, 0)
    return cast(spread / freedom, x.dtype)


def _position_of(x: Value, best: Value, axis: int, keepdims: bool, last: bool) -> Value:
    size = x.shape[axis]
    dtype = DType.I32 if sym.bounds(size)[1] < 2**31 else DType.I64
    found = equal(x, best) | isnan(x) if x.dtype.is_float else equal(x, best)
    candidates = where(found, cast(positions(x.shape, axis), dtype), 0 if last else size - 1)
    return cast((max if last else min)(candidates, axis, keepdims), DType.I64)


def argmax(x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    """The first position of the greatest element, or the `last`. NaN beats everything."""
    return _position_of(x, max(x, axis, keepdims=True), normalize_axis(axis, x.ndim), keepdims, last)


def argmin(x: Value, axis: int, keepdims: bool = False, last: bool = False) -> Value:
    return _position_of(x, min(x, axis, keepdims=True), normalize_axis(axis, x.ndim), keepdims, last)


def cumsum(x: Value, axis: int) -> Value:
    return cast(primitives.scan(widen(x), "add", normalize_axis(axis, x.ndim)), x.dtype)


def cumprod(x: Value, axis: int) -> Value:
    return cast(primitives.scan(widen(x), "mul", normalize_axis(axis, x.ndim)), x.dtype)


def softmax(x: Value, axes: int | Sequence[int] = -1) -> Value:
    wide = widen(x)
    weights = exp(wide - max(wide, axes, keepdims=True))
    return cast(weights / sum(weights, axes, keepdims=True), x.dtype)


def log_softmax(x: Value, axes: int | Sequence[int] = -1) -> Value:
    wide = widen(x)
    shifted = wide - max(wide, axes, keepdims=True)
    return cast(shifted - log(sum(exp(shifted), axes, keepdims=True)), x.dtype)


def logsumexp(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    wide, axes = widen(x), normalize_axes(axes, x.ndim)
    top = max(wide, axes, keepdims=True)
    shift = where(isinf(top), 0, top)
    result = cast(log(sum(exp(wide - shift), axes, keepdims=True)) + shift, x.dtype)
    return result if keepdims else squeeze(result, axes)


def logcumsumexp(x: Value, axis: int) -> Value:
    return cast(moveaxis(_log_prefixes(widen(moveaxis(x, axis, -1)), _MOST_LEVELS), -1, axis), x.dtype)


def _log_prefixes(rows: Value, levels: int) -> Value:
    """Each prefix is shifted by its own maximum, since one shift for all would lose the early terms.

    That is quadratic work. So it is done within blocks, and then for the blocks' totals.
    """
    *others, length = rows.shape
    if not levels or sym.always_le(length, _BLOCK):
        earlier = primitives.iota((length, length), lambda end, position: end - position) >= 0
        return logsumexp(where(earlier, expand_dims(rows, -2), -math.inf), -1)
    shape = (*others, sym.ceildiv(length, _BLOCK), _BLOCK)
    blocks = primitives.view(rows, shape, lambda *at: (*at[:-2], sym.minimum(at[-2] * _BLOCK + at[-1], length - 1)))
    within = _log_prefixes(blocks, 0)
    totals = _log_prefixes(select(within, -1, _BLOCK - 1), levels - 1)
    before = primitives.view(totals, shape, lambda *at: (*at[:-2], sym.maximum(at[-2] - 1, 0)))
    before = where(positions(shape, len(others)) > 0, before, -math.inf)
    top = maximum(before, within)
    shift = where(isinf(top), 0, top)
    both = log(exp(before - shift) + exp(within - shift)) + shift
    return primitives.view(both, rows.shape, lambda *at: (*at[:-1], at[-1] // _BLOCK, at[-1] % _BLOCK))
