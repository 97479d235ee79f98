"""Sorting, order statistics, searching and duplicates. Sorts are stable, and NaN is the greatest value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from truefuse.ir import DType, Size, Value, control, primitives, sym
from truefuse.ops import reduction
from truefuse.ops.creation import arange, cast, full, positions, zeros
from truefuse.ops.elementwise import isnan, maximum, not_equal, where
from truefuse.ops.indexing import flat_nonzero, gather, scatter
from truefuse.ops.shape import moveaxis, narrow, normalize_axis, reshape, view

__all__ = ["argsort", "kthvalue", "median", "pick", "searchsorted", "sort", "topk", "unique", "unique_consecutive"]


def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return primitives.argsort(x, normalize_axis(axis, x.ndim), descending)


def pick(x: Value, order: Value, axis: int) -> Value:
    """`take_along_axis` for positions that are known to be in range."""
    axis = normalize_axis(axis, x.ndim)
    return gather(x, [order if a == axis else positions(order.shape, a) for a in range(x.ndim)])


def sort(x: Value, axis: int = -1, descending: bool = False) -> tuple[Value, Value]:
    """The sorted values, and where each came from."""
    order = argsort(x, axis, descending)
    return pick(x, order, axis), order


def topk(x: Value, k: Size, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    control.assume_le(k, x.shape[axis], f"cannot take the top {k} along an axis of {x.shape[axis]}")
    order = primitives.argsort(x, normalize_axis(axis, x.ndim), largest, k)
    return pick(x, order, axis), order


def kthvalue(x: Value, k: Size, axis: int = -1) -> tuple[Value, Value]:
    """The k-th smallest element, counting from 1, and its position. `axis` keeps size 1."""
    order = narrow(topk(x, k, axis, largest=False)[1], axis, k - 1, 1)
    return pick(x, order, axis), order


def median(x: Value, axis: int = -1, skip_nan: bool = False) -> tuple[Value, Value]:
    """The lower median and its position. `axis` keeps size 1."""
    numbers = reduction.sum(cast(~isnan(x), DType.I64), axis, keepdims=True)
    middle = maximum(numbers - 1, 0) / 2
    order = pick(argsort(x, axis), middle if skip_nan else where(numbers < x.shape[axis], numbers, middle), axis)
    return pick(x, order, axis), order


def searchsorted(boundaries: Value, x: Value, right: bool = False) -> Value:
    """How many of the ascending `boundaries` lie below each element, or with `right`, do not lie above it.

    `boundaries` is a vector, or has a row for each row of `x`. The probes are PyTorch's, so the two agree even on
    boundaries that are out of order.
    """
    size, start = boundaries.shape[-1], zeros(x.shape, DType.I64)
    rows, end = [positions(x.shape, axis) for axis in range(boundaries.ndim - 1)], start + size
    # No axis that fits in memory reaches 2⁴⁰ elements. Once `start` has reached `end`, further steps leave `end` alone.
    for _ in range(int(min(sym.bounds(size)[1], 2**40 - 1)).bit_length()):
        middle = (start + end) >> 1
        boundary = gather(boundaries, [*rows, middle])
        is_past = boundary > x if right else boundary >= x
        start, end = where(is_past, start, middle + 1), where(is_past, middle, end)
    return end


class Unique(NamedTuple):
    """Distinct slices; where each first occurs; which of them each slice of the input is; and how often each occurs."""

    values: Value
    first: Value
    inverse: Value
    counts: Value


def unique(x: Value, axis: int = 0, ascending: bool = True) -> Unique:
    """The distinct slices along `axis`, in lexicographic order or else in order of first occurrence."""
    found = _runs(x, axis, _lexicographic_order(_rows(x, axis)))
    if ascending:
        return found
    order = argsort(found.first)
    first, counts = (gather(vector, [order]) for vector in (found.first, found.counts))
    return Unique(_slices(x, first, axis), first, gather(_inverted(order), [found.inverse]), counts)


def unique_consecutive(x: Value, axis: int = 0) -> Unique:
    """One slice along `axis` from each run of equal ones."""
    return _runs(x, axis, arange(x.shape[axis]))


def _rows(x: Value, axis: int) -> Value:
    moved = moveaxis(x, axis, 0)
    return reshape(moved, (moved.shape[0], sym.product(moved.shape[1:])))


def _slices(x: Value, chosen: Value, axis: int) -> Value:
    moved = moveaxis(x, axis, -1)
    shape = (*moved.shape[:-1], chosen.shape[0])
    return moveaxis(gather(moved, [*(positions(shape, a) for a in range(x.ndim - 1)), chosen]), -1, axis)


def _inverted(order: Value) -> Value:
    return scatter(zeros(order.shape, DType.I64), [order], arange(order.shape[0]))


def _lexicographic_order(rows: Value) -> Value:
    count, width = rows.shape
    if width == 1:
        return argsort(reshape(rows, (count,)))

    def sort_by_column(column: Value, order: Value) -> tuple[Value, Sequence[Value], Sequence[Value]]:
        return column > 0, [column - 1, gather(order, [argsort(gather(rows, [order, column]))])], []

    last = full((), width - 1, DType.I64)
    return control.loop(last >= 0, [last, arange(count)], sort_by_column)[0][1]


def _runs(x: Value, axis: int, order: Value) -> Unique:
    rows, count = _slices(_rows(x, axis), order, 0), order.shape[0]
    previous = view(rows, rows.shape, lambda i, j: (sym.maximum(i - 1, 0), j))
    opens = reduction.any(not_equal(rows, previous), 1) | (arange(count) < 1)
    starts = flat_nonzero(opens)
    first = gather(order, [starts])
    inverse = scatter(zeros((count,), DType.I64), [order], reduction.cumsum(cast(opens, DType.I64), 0) - 1)
    ends = view(starts - count, starts.shape, lambda i: [i + 1], 0) + count
    return Unique(_slices(x, first, axis), first, inverse, ends - starts)
