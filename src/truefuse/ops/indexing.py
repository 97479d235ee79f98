"""Reading and writing at positions that depend on data."""

from __future__ import annotations

from collections.abc import Sequence

from truefuse.ir import DType, Size, Value, control, primitives, sym
from truefuse.ir.primitives import check, gather, scatter
from truefuse.ops.creation import arange, cast, full, positions
from truefuse.ops.elementwise import where
from truefuse.ops.shape import normalize_axis, replaced, reshape, stack

__all__ = [
    "check",
    "checked_index",
    "flat_nonzero",
    "gather",
    "nonzero",
    "nonzero_columns",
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
    ones, most = cast(chosen, _counted_in(x)), sym.bounds(x.size)[1]
    count = control.read_size(cast(primitives.reduce(ones, "add", [0]), DType.I64), 0, most, sym.hint(x.size) // 2)
    places = where(chosen, primitives.scan(ones, "add", 0) - 1, -1)
    return primitives.scatter(full((count,), 0, DType.I64), [places], arange(x.size))


def _counted_in(x: Value) -> DType:
    return DType.I32 if sym.bounds(x.size)[1] < 2**31 else DType.I64


def nonzero_columns(x: Value) -> list[Value]:
    """For each axis, the int64 positions of the nonzero elements, in row-major order."""
    flat = flat_nonzero(x)
    if x.ndim == 1:
        return [flat]
    flat, steps = cast(flat, _counted_in(x)), sym.dense_strides(x.shape)
    return [cast(primitives.elementwise("rem", flat / step, n), DType.I64) for step, n in zip(steps, x.shape)]


def nonzero(x: Value) -> Value:
    """[count, x.ndim] int64 positions, in row-major order."""
    return stack(nonzero_columns(x), 1) if x.ndim else full((flat_nonzero(x).shape[0], 0), 0, DType.I64)
