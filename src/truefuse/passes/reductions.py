"""Splits reductions that have too few rows to fill the machine, writes out variances, and widens 16-bit sums."""

from __future__ import annotations

from typing import NamedTuple

from truefuse import ops
from truefuse.ir import Graph, Node, Op, Value, primitives, scalar, sym
from truefuse.passes.rewrite import Facts, Rule, rewrite, rule

_SHORTEST_SPLIT = 2048
_LONGEST_WHOLE_ROW = 16384
_LONGEST_WHOLE_GROUP = 8192
_SHORTEST_CHUNK = 256
_LONGEST_WHOLE_AXIS = 64
_NARROW_GROUP = 8
"""In a group of fewer channels, the first stage keeps each apart, so that it reads whole vectors."""


class Splitting(NamedTuple):
    """Reductions with fewer long `rows` than this are split, or fewer `contiguous_rows` if they lie in one piece.

    To `save_launches`, the norm of small groups stays whole: it is then one kernel in place of three.
    """

    rows: int = 1
    contiguous_rows: int = 1
    save_launches: bool = False


def lower_reductions(graph: Graph, splitting: Splitting) -> Graph:
    def lowered(node: Node, facts: Facts) -> Value | None:
        (x,), axes = node.inputs, node["axes"]
        rows, length = sym.hint(node.output.size), sym.hint(sym.product(x.shape[axis] for axis in axes))
        if length >= _SHORTEST_SPLIT and 0 < rows < _enough_rows(node, length, splitting) and not facts.is_constant(x):
            chunks = min(16 * splitting.rows // rows, length // _SHORTEST_CHUNK, _SHORTEST_SPLIT - 1)
            return _in_two_stages(node, chunks, _lies_channels_last(x))
        if node["combine"] != "spread":
            return None
        # Two passes, because E[x²] - E[x]² cancels: in float32, a mean of 1e4 with unit spread leaves no correct digit.
        centred = x - ops.mean(x, axes, keepdims=True)
        return primitives.reduce(centred * centred, "add", axes)

    return rewrite(graph, [Rule(Op.REDUCE, lowered), widen_scattered_sums])


@rule(Op.SCATTER)
def widen_scattered_sums(node: Node, facts: Facts) -> Value | None:
    """A scatter keeps its running totals in its result. In bfloat16, adding 1 to 256 would leave it at 256."""
    x, updates, *indices = node.inputs
    if not x.dtype.is_half or node["combine"] not in ("add", "mul"):
        return None
    return ops.cast(primitives.scatter(ops.widen(x), indices, ops.widen(updates), node["combine"]), x.dtype)


def _enough_rows(node: Node, length: int, splitting: Splitting) -> int:
    """One worker gets through a contiguous row quickly. Rows whose elements lie apart are taken several at once."""
    (x,) = node.inputs
    if node["axes"] == (x.ndim - 1,) and not _lies_channels_last(x):
        return splitting.contiguous_rows if length > _LONGEST_WHOLE_ROW else 0
    if splitting.save_launches and length <= _LONGEST_WHOLE_GROUP and _channels_of_group(node) >= _NARROW_GROUP:
        return 0
    return splitting.rows * (4 if length > _LONGEST_WHOLE_ROW // 2 else 1)


def _channels_of_group(node: Node) -> int:
    """How many there are, if the reduction is that of a group norm."""
    (x,) = node.inputs
    while x.node.op is Op.ELEMENTWISE:
        x = x.node.inputs[0]
    if x.ndim < 4 or node["axes"] != tuple(range(2, x.ndim)) or x.node.op is not Op.RESHAPE:
        return 0
    batch, groups, channels, *space = x.shape
    return sym.hint(channels) if x.node.inputs[0].shape == (batch, groups * channels, *space) else 0


def _lies_channels_last(x: Value) -> bool:
    """Whether `x` comes from a convolution with its axes in the same order."""
    frontier = {x.node}
    for _ in range(12):
        if any(node.op is Op.CONV for node in frontier):
            return True
        frontier = {y.node for node in frontier if node.op in (Op.ELEMENTWISE, Op.RESHAPE) for y in node.inputs}
    return False


def _in_two_stages(node: Node, chunks: int, is_channels_last: bool) -> Value:
    (x,), axes, combine = node.inputs, node["axes"], node["combine"]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows, reduced = [x.shape[axis] for axis in kept], [x.shape[axis] for axis in axes]
    # A short first axis, such as a group's channels, stays whole in each chunk: it may be the one that is contiguous.
    is_short = len(axes) > 1 and isinstance(reduced[0], int) and reduced[0] <= _LONGEST_WHOLE_AXIS
    whole, length = (reduced[0], sym.product(reduced[1:])) if is_short else (1, sym.product(reduced))
    if by_channel := is_channels_last and 1 < sym.hint(whole) < _NARROW_GROUP:
        chunks = min(chunks, sym.hint(length) // _SHORTEST_CHUNK)
    if isinstance(length, int):
        # Chunks of one size need no mask, and those of whole vectors none at their ends either.
        even = (n for multiple in (16, 1) for n in range(chunks, chunks // 2, -1) if length % (multiple * n) == 0)
        chunks = next(even, chunks)
    size, first = sym.ceildiv(length, chunks), len(rows)
    shape, within, across = (*rows, whole, chunks, size), [first, first + 2], [first + 1]
    if by_channel:
        within, across = [first + 2], [first, first + 1]
    flat = primitives.reshape(primitives.transpose(x, [*kept, *axes]), (*rows, whole, length))
    fill = scalar.identity("add" if combine == "spread" else combine, x.dtype)
    if chunks * size == length:
        pieces = primitives.reshape(flat, shape)
    else:
        pieces = primitives.view(flat, shape, lambda *i: (*i[:-2], i[-2] * size + i[-1]), fill)
    if combine != "spread":
        result = primitives.reduce(primitives.reduce(pieces, combine, within), combine, across)
        return primitives.reshape(result, node.output.shape)
    # Each chunk's spread about its own mean, and then the spread of those means: the data is read in one kernel.
    sums = primitives.reduce(pieces, "add", within)
    counts = ops.cast(
        ops.iota(sums.shape, lambda *i: (1 if by_channel else whole) * sym.clamp(length - i[-2] * size, 0, size)),
        x.dtype,
    )
    means = sums / ops.maximum(counts, 1)
    centred = pieces - means
    if chunks * size != length:
        centred = ops.where(ops.iota(shape, lambda *i: i[-2] * size + i[-1]) < length, centred, 0)
    apart = means - primitives.reduce(sums, "add", across) / sym.maximum(whole * length, 1)
    spreads = primitives.reduce(centred * centred, "add", within) + counts * apart * apart
    return primitives.reshape(primitives.reduce(spreads, "add", across), node.output.shape)
