"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Literal

from truefuse.ir import DType, Value, primitives
from truefuse.ops.creation import cast, full
from truefuse.ops.elementwise import where
from truefuse.ops.shape import broadcast_shapes, broadcast_to, coerce, expand_dims, replaced, squeeze, transpose, view

__all__ = ["attention", "linear", "matmul", "matmul_wide"]


def matmul_wide(a: Value, b: Value) -> Value:
    """As `numpy.matmul`, but left in the type it was summed in, so that a bias can be added before rounding."""
    if a.ndim == 1:
        return squeeze(matmul_wide(expand_dims(a, 0), b), -1 if b.ndim == 1 else -2)
    if b.ndim == 1:
        return squeeze(matmul_wide(a, expand_dims(b, 1)), -1)
    a = coerce(a, (*a.shape[:-1], b.shape[-2]))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.ndim > 2 and b.shape[-2] == 1 and a.dtype is b.dtype is DType.F32:
        # An outer product, as of positions and frequencies, sums nothing, and so can join the kernels around it.
        return a * b
    b = b if b.ndim == 2 else broadcast_to(b, (*batch, *b.shape[-2:]))
    return primitives.matmul(broadcast_to(a, (*batch, *a.shape[-2:])), b)


def matmul(a: Value, b: Value) -> Value:
    return cast(matmul_wide(a, b), a.dtype)


def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """x @ weightᵀ + bias, rounded once."""
    product = matmul_wide(x, transpose(weight))
    return cast(product if bias is None else product + cast(bias, product.dtype), x.dtype)


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    scale: float | Value | None = None,
    causal: bool = False,
    masked_rows: Literal["zero", "nan"] = "zero",
    only_adds: bool = False,
) -> Value:
    """Scaled dot-product attention. `mask` is added to the scores or, if bool, says which keys are seen.

    A NaN in a key that the mask hides does no harm, unless the mask `only_adds`.

    Batch axes broadcast, and keys and values may have fewer heads (axis -3) than the queries, which then share them.
    """
    if scale is None:
        width = q.shape[-1]
        root = max(width, 1) ** -0.5 if isinstance(width, int) else None
        scale = root or 1 / primitives.elementwise("sqrt", full((), width, q.dtype.wide))
    if isinstance(scale, Value):
        q, scale = cast(cast(q, q.dtype.wide) * cast(scale, q.dtype.wide), q.dtype), 1.0
    k, v = (_share_heads(x, q) for x in (k, v))
    batch = broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, mask) if x is not None))
    q, k, v = (broadcast_to(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    if mask is not None and mask.dtype is DType.BOOL:
        mask = where(mask, full((), 0, q.dtype.wide), -math.inf)
    k = coerce(k, (*k.shape[:-1], q.shape[-1]))
    v = coerce(v, (*k.shape[:-1], v.shape[-1]))
    return primitives.attention(q, k, v, mask, scale, causal, masked_rows, only_adds=only_adds)


def _share_heads(x: Value, q: Value) -> Value:
    if min(x.ndim, q.ndim) < 3 or 1 in (x.shape[-3], q.shape[-3]) or x.shape[-3] == q.shape[-3]:
        return x
    axis, group = x.ndim - 3, q.shape[-3] // x.shape[-3]
    return view(x, replaced(x.shape, axis, q.shape[-3]), lambda *i: replaced(i, axis, i[axis] // group))
