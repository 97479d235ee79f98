"""The determinant, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

from collections.abc import Sequence

from truefuse.ir import DType, Value, control
from truefuse.ops.creation import cast, full, positions, widen
from truefuse.ops.elementwise import abs, equal, where
from truefuse.ops.reduction import argmax
from truefuse.ops.shape import broadcast_to, coerce, reshape
from truefuse.ops.sorting import pick

__all__ = ["det"]


def det(x: Value) -> Value:
    """The determinant of each matrix in the last two axes."""
    lead, size = x.shape[:-2], x.shape[-1]
    row = positions((size, 1), 0)

    def eliminate(k: Value, matrix: Value, product: Value) -> tuple[Value, Sequence[Value], Sequence[Value]]:
        column = pick(matrix, broadcast_to(k, (*lead, size, 1)), -1)
        best = argmax(where(row >= k, abs(column), -1), -2, keepdims=True)
        order = where(equal(row, k), best, where(equal(row, best), k, row))
        pivot, top = pick(column, best, -2), pick(matrix, broadcast_to(best, (*lead, 1, size)), -2)
        factors = where((row > k) & ~equal(pivot, 0), pick(column, order, -2) / pivot, 0)
        reduced = pick(matrix, broadcast_to(order, matrix.shape), -2) - factors * top
        return k + 1 < size, [k + 1, reduced, product * where(equal(best, k), pivot, -pivot)], []

    start, matrix = full((), 0, DType.I64), widen(coerce(x, (*lead, size, size)))
    (_, _, product), _ = control.loop(start < size, [start, matrix, full((*lead, 1, 1), 1, matrix.dtype)], eliminate)
    return cast(reshape(product, lead), x.dtype)
