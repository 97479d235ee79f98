"""Folds nearest upsampling into the convolution after it.

Taps that fall on copies of one pixel are summed at build time. What is left is a transposed convolution of the small
image, which for a doubling and 3 × 3 taps has four ninths of the products.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence

from truefuse import ops
from truefuse.ir import Graph, Node, Op, Size, Value, Var, primitives, sym
from truefuse.ir.graph import VIEW_OPS, emit
from truefuse.ops.window import depth_to_space
from truefuse.passes.rewrite import Facts, Rule, rewrite

_FACTORS = (8, 4, 3, 2)
_FEWEST_PIXELS = 1024
"""With fewer, reading the larger weights costs more than the products that are saved."""


def fold_upsampling(graph: Graph, layers: Container[Node] | None = None) -> Graph:
    """With `layers`, which are about to be quantised: only those, and only where that leaves their filters no holes."""
    crops: dict[Value, tuple[Value, Sequence[Size]]] = {}

    def cropped(whole: Value, starts: Sequence[Size], like: Value) -> Value:
        crop = primitives.view(whole, like.shape, lambda *at: [i + start for i, start in zip(at, starts)])
        crops[crop] = whole, starts
        return crop

    def fold(node: Node, facts: Facts) -> Value | None:
        factors = [_repeats(node.inputs[0], axis) for axis in range(2, node.output.ndim)]
        if not _gains(node, factors, facts):
            return None
        has_holes = any((count - 1) % factor for count, factor in zip(node.inputs[1].shape[2:], factors))
        if layers is not None and (has_holes or facts.original not in layers):
            return None
        return cropped(*_transposed(node, factors), node.output)

    def before_the_crop(node: Node, facts: Facts) -> Value | None:
        """The bias and the activation then stay in the convolution's epilogue."""
        found = {crops[x][0].shape: crops[x][1] for x in node.inputs if x in crops}
        if len(found) != 1 or not all(x in crops or _is_alike_at_each_pixel(x) for x in node.inputs):
            return None
        ((shape, starts),) = found.items()
        if any(crops[x][1] is not starts for x in node.inputs if x in crops):
            return None
        operands = [crops[x][0] if x in crops else primitives.view(x, shape, _first_pixel) for x in node.inputs]
        return cropped(emit(node.op, operands, [(node.output.dtype, shape)], **node.attrs).output, starts, node.output)

    convolutions = (node for node in graph.nodes if node.op is Op.CONV)
    if not any(_repeats(node.inputs[0], axis) > 1 for node in convolutions for axis in range(2, node.output.ndim)):
        return graph
    return rewrite(graph, [Rule(Op.CONV, fold), Rule(Op.ELEMENTWISE, before_the_crop)])


def _gains(conv: Node, factors: Sequence[int], facts: Facts) -> bool:
    weight, result = conv.inputs[1], conv.output
    is_plain = set(conv["stride"]) | set(conv["dilation"]) | {conv["groups"]} == {1} and "holes" not in conv.attrs
    if not (
        is_plain and facts.is_constant(weight) and sym.is_static(*weight.shape, *itertools.chain(*conv["padding"]))
    ):
        return False
    # Quantised weights would lose their narrow form.
    if not all(x.dtype.is_float and not x.dtype.is_float8 for node in Graph.of([weight]).nodes for x in node.outputs):
        return False
    taps = list(map(sym.hint, weight.shape[2:]))
    if any(max(pads) >= count or min(pads) < 0 for pads, count in zip(conv["padding"], taps)):
        return False
    left = math.prod(math.ceil((count + factor - 1) / factor) for count, factor in zip(taps, factors))
    return 3 * left <= 2 * math.prod(taps) and sym.hint(result.size) >= _FEWEST_PIXELS * sym.hint(result.shape[1])


def _transposed(conv: Node, factors: Sequence[int]) -> tuple[Value, list[Size]]:
    """The convolution's sums with a border round them, and where they start in that."""
    (x, weight), taps = conv.inputs, conv.inputs[1].shape[2:]
    shape = (*x.shape[:2], *(size // factor for size, factor in zip(x.shape[2:], factors)))
    small = primitives.view(x, shape, lambda n, c, *at: (n, c, *(i * factor for i, factor in zip(at, factors))))
    # Phase p of the output at i covers the pixels from i - reach on. Each tap falls on one of those.
    reaches = [sym.ceildiv(count - 1, factor) for count, factor in zip(taps, factors)]
    rank, (filters, channels) = len(taps), weight.shape[:2]

    def tap(*index: Size) -> list[Size]:
        phase, (o, c), pixel, copy = index[:rank], index[rank : rank + 2], index[rank + 2 : -rank], index[-rank:]
        axes = zip(phase, pixel, copy, factors, reaches, taps)
        return [o, c, *((j - reach) * factor + r + count - 1 - p for p, j, r, factor, reach, count in axes)]

    spans = [reach + 1 for reach in reaches]
    each = primitives.view(ops.widen(weight), (*factors, filters, channels, *spans, *factors), tap, 0)
    summed = ops.cast(primitives.reduce(each, "add", range(each.ndim - rank, each.ndim)), weight.dtype)
    summed = primitives.reshape(summed, (math.prod(factors) * filters, channels, *spans))

    def holes(row: Size, channel: Size, *pixel: Size) -> Size:
        """Where not even the last copy of a pixel lies under a tap."""
        phase = sym.unflatten(row // filters, factors)
        axes = zip(phase, pixel, factors, reaches, taps)
        return sym.total(
            sym.maximum(p + 2 - count - (j - reach + 1) * factor, 0) for p, j, factor, reach, count in axes
        )

    sums = primitives.conv(small, summed, [1] * rank, [(reach, reach) for reach in reaches], [1] * rank, 1, holes)
    whole = depth_to_space(ops.expand_dims(sums, 1), factors, channels_inner=True)
    whole = primitives.reshape(whole, (x.shape[0], filters, *whole.shape[3:]))
    return whole, [0, 0, *(count - 1 - before for count, (before, _) in zip(taps, conv["padding"]))]


def _repeats(x: Value, axis: int) -> int:
    """How many times in a row `x` holds each element along an axis, as far as its views show."""
    for factor in _FACTORS:
        if sym.mod(x.shape[axis], factor) == 0 and x.node.op in VIEW_OPS:
            at, copy = list(primitives.axis_indices(x.shape)), sym.loop_var("copy", factor)
            at[axis] = (original := sym.loop_var("original", x.shape[axis] // factor)) * factor + copy
            used = _variables_read(x, at)
            if original in used and copy not in used:
                return factor
    return 1


def _first_pixel(sample: Size, channel: Size, *pixel: Size) -> list[Size]:
    return [sample, channel, *[0] * len(pixel)]


def _is_alike_at_each_pixel(x: Value) -> bool:
    at = primitives.axis_indices(x.shape)
    return x.node.op is Op.FULL or _variables_read(x, at).isdisjoint(i for i in at[2:] if isinstance(i, Var))


def _variables_read(x: Value, at: Sequence[Size]) -> frozenset[Var]:
    """Those in the position, in what `x` is a view of, of its element `at`. A padded view ends the search."""
    while x.node.op in VIEW_OPS and x.node.attrs.get("fill") is None:
        node = x.node
        at = (
            primitives.index_at(node["at"], x.shape, at)
            if node.op is Op.VIEW
            else primitives.operand_index(node, tuple(at))
        )
        x = node.inputs[0]
    return sym.variables(*at)
