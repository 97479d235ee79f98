"""Pairwise distances. Losses need no table: PyTorch's decompositions of them are plain arithmetic."""

from __future__ import annotations

import math

from truefuse import ops
from truefuse.frontends.aten.registry import converts
from truefuse.ir import Value, primitives


@converts("cdist", "_cdist_forward")
def cdist(a: Value, b: Value, p: float, _compute_mode: int | None) -> Value:
    # Always from the differences: the shortcut through a matrix product loses half the digits for nearby points.
    return ops.cast(_norm(ops.expand_dims(ops.widen(a), -2) - ops.expand_dims(ops.widen(b), -3), p), a.dtype)


@converts("pdist", "_pdist_forward")
def pdist(x: Value, p: float) -> Value:
    count = x.shape[0]
    # Where the pairs of each row with those after it start. Sizes cannot hold a square root, so a search inverts this.
    starts = ops.iota((count,), lambda i: i * (2 * count - i - 1) // 2)
    pairs = ops.arange(count * (count - 1) // 2)
    first = ops.searchsorted(starts, pairs, right=True) - 1
    second = pairs - ops.gather(starts, [first]) + first + 1
    a, b = (ops.gather(ops.widen(x), [ops.expand_dims(rows, 1), ops.arange(x.shape[1])]) for rows in (first, second))
    return ops.cast(_norm(a - b, p), x.dtype)


def _norm(x: Value, p: float) -> Value:
    if p == 0:
        return ops.sum(ops.cast(ops.not_equal(x, 0), x.dtype), -1)
    if p == 1:
        return ops.sum(ops.abs(x), -1)
    if p == 2:
        return ops.sqrt(ops.sum(x * x, -1))
    if p == math.inf:
        return ops.maximum(ops.max(ops.abs(x), -1), 0)
    return primitives.elementwise("pow", ops.sum(primitives.elementwise("pow", ops.abs(x), p), -1), 1 / p)
