"""Reshapes convolutions whose channels would leave the lanes of a vector idle."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from truefuse import ops
from truefuse.backends.cpu.templates.depthwise import fits_lanes
from truefuse.ir import DType, Graph, Node, Op, Size, Value, primitives, sym
from truefuse.ir.graph import emit
from truefuse.passes.grouped_conv import join_groups
from truefuse.passes.rewrite import Facts, rule
from truefuse.schedule.scheduler import layout_of

_THIN, _MOST_TAPS = 8, 9
_LEAST_OUTPUTS = 1 << 14


def merge_narrow_groups(lanes: int, node: Node, facts: Facts) -> Value | None:
    """Joins groups until their filters fill a vector. The zeros between them take lanes that were idle anyway."""
    (x, weight), groups = node.inputs, node["groups"]
    if groups == 1 or x.dtype.wide is not DType.F32 or not facts.is_constant(weight) or weight.shape[1] == 1:
        return None
    filters, channels = sym.hint(weight.shape[0]) // groups, sym.hint(weight.shape[1])
    joined = max(count for count in range(1, max(lanes // filters, 1) + 1) if groups % count == 0)
    if joined == 1 or fits_lanes(filters, channels, lanes) or sym.hint(node.output.size) < _LEAST_OUTPUTS:
        return None
    return join_groups(node, joined)


@rule(Op.CONV)
def filter_planes_apart(node: Node, facts: Facts) -> Value | None:
    """A few channels that are filtered separately, as in a blur, would leave most lanes idle side by side."""
    (x, weight), groups = node.inputs, node["groups"]
    if not 1 < groups < 4 or weight.shape[1] != 1 or sym.hint(node.output.size) < _LEAST_OUTPUTS:
        return None
    if node.output.dtype is not x.dtype.wide:
        return None
    filters, holes = weight.shape[0] // groups, primitives.holes_of(node)

    def filtered(group: int) -> Value:
        first = group * filters
        plane, own = ops.narrow(x, 1, group, 1), ops.narrow(weight, 0, first, filters)
        return primitives.reconvolve(node, plane, own, groups=1, holes=lambda o, *rest: holes(first + o, *rest))

    return primitives.concat([filtered(group) for group in range(groups)], 1)


def filter_along_rows(graph: Graph, lanes: int, node: Node, facts: Facts) -> Value | None:
    """A small depthwise filter takes less time than transposing a channels-first input would."""
    (x, weight), taps = node.inputs, node.inputs[1].shape[2:]
    if x.node.op is not Op.INPUT or weight.shape[:2] != (x.shape[1], 1) or node["groups"] != x.shape[1]:
        return None
    is_planar = layout_of(graph, x.node["name"], x)[-1] == x.ndim - 1 and sym.hint(node.output.shape[-1]) >= 4 * lanes
    if not is_planar or node["stride"][-1] > 1 or sym.bounds(sym.product(taps))[1] > _MOST_TAPS:
        return None
    if node.output.dtype is not x.dtype.wide or "holes" in node.attrs or sym.hint(node.output.size) < _LEAST_OUTPUTS:
        return None
    # A later convolution would want its channels last in any case.
    if any(other.op is Op.CONV and other.inputs[0].node.op is not Op.INPUT for other in graph.nodes):
        return None

    def term(tap: Sequence[int]) -> Value:
        def pixel(n: Size, c: Size, *out: Size) -> list[Size]:
            axes = zip(out, tap, node["stride"], node["dilation"], node["padding"])
            return [n, c, *(i * stride + t * dilation - before for i, t, stride, dilation, (before, _) in axes)]

        factors = ops.view(weight, weight.shape[:1], lambda c: (c, 0, *tap))
        return ops.widen(ops.view(x, node.output.shape, pixel, 0)) * ops.per_channel(ops.widen(factors), x.ndim)

    return functools.reduce(operator.add, map(term, itertools.product(*(range(sym.hint(n)) for n in taps))))


@rule(Op.CONV)
def pad_thin_image(node: Node, facts: Facts) -> Value | None:
    """Stores an image of a few channels with its padding, so that a whole row of taps is one run of memory."""
    x, weight = node.inputs
    if sym.bounds(x.shape[1])[1] >= _THIN or node["groups"] > 1 or node["dilation"][-1] > 1:
        return None
    if sym.hint(node.output.size) < _LEAST_OUTPUTS:
        return None
    if node.output.dtype is DType.I32 and x.dtype.itemsize == 1:
        return _with_whole_words(node)
    if node["padding"][-1] == (0, 0) or not x.dtype.is_float:
        return None
    stored = primitives.copy(ops.pad(x, [(0, 0), (0, 0), *node["padding"]]))
    return primitives.reconvolve(node, stored, weight, padding=[(0, 0)] * (x.ndim - 2))


def _with_whole_words(node: Node) -> Value | None:
    """Bytes are multiplied four at a time, so a row of taps is also lengthened to a multiple of that, with zeros."""
    (x, weight), (*others, (before, after)) = node.inputs, node["padding"]
    extra = next(n for n in range(4) if sym.hint((weight.shape[-1] + n) * weight.shape[1]) % 4 == 0)
    if (before, after, extra) == (0, 0, 0):
        return None
    stored = primitives.copy(ops.pad(x, [(0, 0), (0, 0), *others, (before, after + extra)]))
    longer = ops.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, extra)])
    attrs = {**node.attrs, "padding": ((0, 0),) * (x.ndim - 2)}
    return emit(Op.CONV, [stored, longer], [(DType.I32, node.output.shape)], **attrs).output
