"""Embedding tables."""

from __future__ import annotations

from typing import Any

from truefuse import ops
from truefuse.errors import UnsupportedError
from truefuse.frontends.aten.registry import TracedCall, converts
from truefuse.ir import DType, Op, Size, Value, Var, primitives, sym

_BAG_MODES = {0: "sum", 1: "mean", 2: "max"}


@converts("embedding")
def embedding(weight: Value, indices: Value, *_gradient_settings: object) -> Value:
    return ops.take(weight, indices, negative=False)


@converts("embedding_renorm", "embedding_renorm_")
def embedding_renorm(weight: Value, indices: Value, limit: float, order: float) -> Value:
    chosen = ops.checked_index(ops.reshape(indices, (indices.size, 1)), weight.shape[0])
    at = [chosen, ops.arange(weight.shape[1])]
    rows = ops.widen(ops.gather(weight, at))
    norms = ops.vector_norm(rows, order, 1, keepdims=True)
    return ops.scatter(
        weight, at, ops.cast(ops.where(norms > limit, rows * (limit / (norms + 1e-7)), rows), weight.dtype)
    )


@converts("embedding_bag.padding_idx")
def embedding_bag_with_padding(weight: Value, *arguments: Any, call: TracedCall) -> list[Value | None]:
    """Only here does a negative padding index count from the end. To the private operators it means none."""
    *others, padding = arguments
    settings: list[Any] = [*others, padding if padding is None or padding >= 0 else weight.shape[0] + padding]
    return embedding_bag(weight, *settings, call=call)


@converts("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    _scale_gradient: bool,
    mode: int,
    _sparse: bool,
    sample_weights: Value | None,
    includes_end: bool,
    padding_index: Size | None = None,
    *,
    call: TracedCall,
) -> list[Value | None]:
    if mode not in _BAG_MODES or indices.ndim != 1:
        raise UnsupportedError(f"bags need a vector of indices and a known mode, not {indices} and mode {mode}")
    rows = ops.widen(embedding(weight, indices))
    if sample_weights is not None:
        rows = rows * ops.expand_dims(ops.widen(sample_weights), 1)
    count = offsets.size - 1 if includes_end else offsets.size
    if padding_index is None and (length := _common_length(offsets)) and count * length == indices.size:
        pool = {"sum": ops.sum, "mean": ops.mean, "max": ops.max}[_BAG_MODES[mode]]
        return [ops.cast(pool(ops.reshape(rows, (count, length, weight.shape[1])), 1), weight.dtype), None, None, None]
    starts = ops.cast(offsets, DType.I64)
    # Each bag starts where the one before did or later, and the first at 0.
    is_in_order = starts >= ops.view(starts, starts.shape, lambda i: [i - 1], fill=0)
    most = ops.iota(starts.shape, lambda i: sym.minimum(i, 1) * indices.size)
    ops.check(is_in_order & (starts <= most), "the offsets of bags must rise from 0, and stay inside the indices")
    # A row whose bag is out of range is dropped by the scatter.
    bags = _bags_begun(starts, indices.size, call.on_cuda) - 1
    if padding_index is not None:
        bags = ops.where(ops.equal(indices, padding_index), -1, bags)
    shape = (count, weight.shape[1])
    if padding_index is None:
        limits = ops.concat([starts, ops.iota((1,), lambda _: indices.size)], 0)
        counts = ops.cast(ops.narrow(limits, 0, 1, count) - ops.narrow(limits, 0, 0, count), rows.dtype)
    else:
        counts = ops.scatter(ops.zeros(shape[:1], rows.dtype), [bags], ops.full((), 1, rows.dtype), "add")
    counts, at = ops.expand_dims(counts, 1), [ops.expand_dims(bags, 1), ops.positions(rows.shape, 1)]
    if _BAG_MODES[mode] == "max":
        pooled = ops.where(counts > 0, ops.scatter(ops.full(shape, rows.dtype.lowest, rows.dtype), at, rows, "max"), 0)
    else:
        pooled = ops.scatter(ops.zeros(shape, rows.dtype), at, rows, "add")
    if _BAG_MODES[mode] == "mean":
        pooled = pooled / ops.maximum(counts, 1)
    return [ops.cast(pooled, weight.dtype), None, None, None]


def _bags_begun(starts: Value, rows: Size, on_cuda: bool) -> Value:
    """How many bags start at or before each row. A search takes no kernels of its own, but counting is less work."""
    if on_cuda:
        return ops.searchsorted(starts, ops.arange(rows), right=True)
    return ops.cumsum(ops.scatter(ops.zeros((rows,), DType.I64), [starts], ops.full((), 1, DType.I64), "add"), 0)


def _common_length(offsets: Value) -> Size | None:
    """How long the bags are if they start at 0, n, 2n and so on, as those of a matrix of indices do."""
    while offsets.node.attrs.get("fn") == "cast" and offsets.dtype is DType.I32:
        offsets = offsets.node.inputs[0]
    (bag,) = primitives.axis_indices(offsets.shape)
    if offsets.node.op is not Op.IOTA or not isinstance(bag, Var):
        return None
    length = sym.coefficient_of(offsets.node["at"], bag)
    return length if length is not None and sym.always_le(1, length) and offsets.node["at"] == bag * length else None
