"""Reading and writing at positions that depend on data."""

from __future__ import annotations

from collections.abc import Sequence

from truefuse.ir import DType, Size, Value, control, primitives, sym
from truefuse.ir.primitives import check, gather, scatter
from truefuse.ops.creation import arange, cast, full, iota, positions
from truefuse.ops.elementwise import where
from truefuse.ops.reduction import cumsum
from truefuse.ops.shape import narrow, normalize_axis, replaced, reshape, stack

__all__ = [
    "check",
    "checked_index",
    "flat_nonzero",
    "gather",
    "nonzero",
    "put_along_axis",
    "scatter",
    "take",
    "take_along_axis",
]


def checked_index(index: Value, size: Size, negative: bool = True) -> Value:
    """`index` as a position in range(size). The call fails on any other, bar `negative` ones, which count back."""
    index = index if index.dtype is DType.I32 and sym.bounds(size)[1] < 2**31 else cast(index, DType.I64)
    check(
        (index >= (-size if negative else 0)) & (index < size), f"an index is out of range for an axis of size {size}"
    )
    return where(index < 0, index + size, index) if negative else index


def take(x: Value, index: Value, axis: int = 0, negative: bool = True) -> Value:
    """As `numpy.take`: the shape of `index` replaces `axis`."""
    axis = normalize_axis(axis, x.ndim)
    shape = replaced(x.shape, axis, *index.shape)
    chosen = reshape(checked_index(index, x.shape[axis], negative), (*index.shape, *[1] * (x.ndim - axis - 1)))
    others = [positions(shape, i if i < axis else i + index.ndim - 1) for i in range(x.ndim) if i != axis]
    return gather(x, [*others[:axis], chosen, *others[axis:]])


def _along(x: Value, index: Value, axis: int, negative: bool) -> Sequence[Value]:
    axis = normalize_axis(axis, x.ndim)
    chosen = checked_index(index, x.shape[axis], negative)
    return [chosen if i == axis else positions(index.shape, i) for i in range(x.ndim)]


def take_along_axis(x: Value, index: Value, axis: int, negative: bool = True) -> Value:
    """As `torch.gather`: the result has the shape of `index`."""
    return gather(x, _along(x, index, axis, negative))


def put_along_axis(
    x: Value, index: Value, updates: Value, axis: int, combine: str = "set", negative: bool = True
) -> Value:
    """As `torch.scatter`, with `updates` in the shape of `index`."""
    return scatter(x, _along(x, index, axis, negative), updates, combine)


def flat_nonzero(x: Value) -> Value:
    """The row-major positions of the nonzero elements. The host reads their count, which becomes a symbol."""
    chosen = reshape(cast(x, DType.BOOL), (x.size,))
    ranks = cumsum(cast(chosen, DType.I64), 0)
    last = (
        narrow(ranks, 0, x.size - 1, 1)
        if sym.always_le(1, x.size)
        else gather(ranks, [iota((1,), lambda _: x.size - 1)], 0)
    )
    count = control.read_size(last, 0, sym.bounds(x.size)[1], sym.hint(x.size) // 2)
    return primitives.scatter(full((count,), 0, DType.I64), [where(chosen, ranks - 1, -1)], arange(x.size))


def nonzero(x: Value) -> Value:
    """[count, x.ndim] int64 positions, in row-major order."""
    flat = flat_nonzero(x)
    columns = [primitives.elementwise("rem", flat / step, n) for step, n in zip(sym.dense_strides(x.shape), x.shape)]
    return stack(columns, 1) if columns else full((flat.shape[0], 0), 0, DType.I64)
