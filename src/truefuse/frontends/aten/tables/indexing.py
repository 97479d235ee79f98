"""Reading at positions that come from tensors, and the operators whose result sizes depend on data."""

from __future__ import annotations

from collections.abc import Sequence

from truefuse import ops
from truefuse.frontends.aten.promotion import Operand, aligned, as_value, axis_of, result_type
from truefuse.frontends.aten.registry import TracedCall, converts
from truefuse.ir import DType, Size, Value, sym
from truefuse.ops.shape import replaced

Indices = Sequence[Value | None]


def flat(x: Value) -> Value:
    return ops.reshape(x, (x.size,))


def at_least_vector(x: Value) -> Value:
    return x if x.ndim else flat(x)


def is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.U8)


def addresses(x: Value, indices: Indices) -> list[Value]:
    """One index for each axis of `x`, all in the shape of `x[indices]`.

    The axes of the index tensors take the place of the axes that they index if those are neighbours, and else go first.
    """
    given: list[Value | None] = []
    for index in indices:
        if index is not None and is_mask(index):
            given += ops.nonzero_columns(ops.coerce(index, x.shape[len(given) : len(given) + index.ndim]))
        else:
            given.append(index)
    indexed = [axis for axis, index in enumerate(given) if index is not None]
    chosen = aligned([index for index in given if index is not None])
    block = ops.broadcast_shapes(*(index.shape for index in chosen))
    others = [axis for axis in range(x.ndim) if axis not in indexed]
    before = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    shape = (*(x.shape[axis] for axis in others[:before]), *block, *(x.shape[axis] for axis in others[before:]))
    at = {axis: ops.positions(shape, i if i < before else i + len(block)) for i, axis in enumerate(others)}
    for axis, index in zip(indexed, chosen):
        checked = index if 0 in block else ops.checked_index(index, x.shape[axis])
        at[axis] = ops.broadcast_to(ops.reshape(checked, (*index.shape, *[1] * (len(others) - before))), shape)
    return [at[axis] for axis in range(x.ndim)]


@converts("index.Tensor", "index.Tensor_hacked_twin", "_unsafe_index")
def index(x: Value, indices: Indices) -> Value:
    return ops.gather(x, addresses(x, indices))


@converts("index_select")
def index_select(x: Value, axis: int, positions: Value) -> Value:
    taken = ops.take(at_least_vector(x), flat(positions), axis, negative=False)
    return taken if x.ndim else ops.reshape(taken, ())


@converts("gather")
def gather(x: Value, axis: int, positions: Value, *, sparse_grad: bool) -> Value:
    if positions.size == 0:
        return ops.zeros(positions.shape, x.dtype)
    x, spread = at_least_vector(x), at_least_vector(positions)
    fits_inside(spread, x, axis)
    return ops.reshape(ops.take_along_axis(x, spread, axis, negative=False), positions.shape)


def fits_inside(positions: Value, x: Value, axis: int | None = None) -> None:
    for other in range(x.ndim):
        if axis is None or other != axis_of(axis, x):
            ops.assume_le(positions.shape[other], x.shape[other], f"the index {positions} is larger than {x}")


@converts("take_along_dim")
def take_along_dim(x: Value, positions: Value, axis: int | None) -> Value:
    if axis is None:
        return ops.take(flat(x), flat(positions))
    axis = axis_of(axis, x)
    frame = ops.broadcast_shapes(replaced(x.shape, axis, 1), replaced(positions.shape, axis, 1))
    x, positions = (ops.broadcast_to(part, replaced(frame, axis, part.shape[axis])) for part in (x, positions))
    return ops.take_along_axis(x, positions, axis)


@converts("take")
def take(x: Value, positions: Value) -> Value:
    return ops.take(flat(x), positions)


@converts("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    x, mask = aligned([x, mask])
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    return ops.gather(flat(ops.broadcast_to(x, shape)), [ops.flat_nonzero(ops.broadcast_to(mask, shape))])


converts("nonzero", "argwhere")(ops.nonzero)


@converts("nonzero_static")
def nonzero_static(x: Value, *, size: Size, fill_value: int) -> Value:
    chosen = flat(ops.cast(x, DType.BOOL))
    ranks = ops.where(chosen, ops.cumsum(ops.cast(chosen, DType.I64), 0) - 1, -1)
    columns = [flat(ops.positions(x.shape, axis)) for axis in range(x.ndim)]
    found = [ops.scatter(ops.full((size,), fill_value, DType.I64), [ranks], column) for column in columns]
    return ops.stack(found, 1) if found else ops.zeros((size, 0), DType.I64)


@converts("repeat_interleave.Tensor")
def repeated_positions(counts: Value, *, output_size: Size | None) -> Value:
    wide = ops.cast(counts, DType.I64)
    ops.check(wide >= 0, "a count of repeats is negative")
    if output_size is None:
        output_size = ops.read_size(ops.sum(wide), hint=2 * sym.hint(counts.size))
    else:
        ops.check(ops.equal(ops.sum(wide), output_size), "the counts of repeats do not add up to output_size")
    return ops.cast(ops.searchsorted(ops.cumsum(wide, 0), ops.arange(output_size), right=True), counts.dtype)


@converts("repeat_interleave.self_Tensor", "repeat_interleave.self_int")
def repeat_interleave(x: Value, counts: Value | Size, axis: int | None, *, output_size: Size | None) -> Value:
    x, axis = (flat(x), 0) if axis is None else (x, axis_of(axis, x))
    if isinstance(counts, Value):
        each = ops.broadcast_to(flat(counts), (x.shape[axis],))
        return ops.take(x, repeated_positions(each, output_size=output_size), axis, negative=False)
    shape = replaced(x.shape, axis, x.shape[axis] * counts)
    return ops.view(x, shape, lambda *i: replaced(i, axis, sym.floordiv(i[axis], counts)))


@converts("searchsorted")
def searchsorted(
    boundaries: Value, x: Operand, *, out_int32: bool, right: bool, side: str | None = None, sorter: Value | None = None
) -> Value:
    if sorter is not None:
        boundaries = ops.take_along_axis(boundaries, sorter, -1, negative=False)
    boundaries, x = _common(boundaries, x)
    found = ops.searchsorted(boundaries, x, right or side == "right")
    return ops.cast(found, DType.I32 if out_int32 else DType.I64)


def _common(a: Operand, b: Operand) -> list[Value]:
    return [as_value(x, result_type(a, b)) for x in (a, b)]


@converts("bucketize")
def bucketize(x: Operand, boundaries: Value, *, out_int32: bool, right: bool) -> Value:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


@converts("isin")
def isin(x: Operand, candidates: Operand, *, assume_unique: bool, invert: bool) -> Value:
    x, candidates = _common(x, candidates)
    found = ops.any(ops.equal(ops.expand_dims(x, -1), flat(candidates)), -1)
    return ~found if invert else found


@converts("one_hot")
def one_hot(x: Value, count: Size) -> Value:
    if count == -1:
        count = ops.read_size(ops.max(x) + 1, 1)
    chosen = ops.expand_dims(ops.checked_index(x, count, negative=False), -1)
    return ops.cast(ops.equal(chosen, ops.arange(count, chosen.dtype)), DType.I64)


def _distinct(x: Value, axis: int | None, consecutive: bool, call: TracedCall) -> list[Value]:
    find = ops.unique_consecutive if consecutive else ops.unique
    found = find(flat(x), 0) if axis is None else find(x, axis_of(axis, x))
    inverse = ops.reshape(found.inverse, x.shape) if axis is None else found.inverse
    results = [found.values, inverse, found.counts][: call.result_count]
    # A result that was not asked for is empty.
    return [ops.zeros((0,), part.dtype) if call.is_empty(i) and i else part for i, part in enumerate(results)]


@converts("_unique", "_unique2")
def unique(x: Value, *_flags: bool, call: TracedCall) -> list[Value]:
    return _distinct(x, None, False, call)


@converts("unique_dim")
def unique_dim(x: Value, axis: int, *_flags: bool, call: TracedCall) -> list[Value]:
    return _distinct(x, axis, False, call)


@converts("unique_consecutive")
def unique_consecutive(x: Value, _inverse: bool, _counts: bool, axis: int | None, *, call: TracedCall) -> list[Value]:
    return _distinct(x, axis, True, call)
