"""Puts convolutions into the shapes that the tensor cores and TMA are fast at."""

from __future__ import annotations

from truefuse import ops
from truefuse.backends.cuda.rewrites.alignment import is_dense_float, missing_zeros, vector_length, with_zeros
from truefuse.ir import DType, Node, Op, Size, Value, primitives, sym
from truefuse.passes.grouped_conv import join_groups
from truefuse.passes.rewrite import Facts, rule
from truefuse.schedule.lowering import Lowering, Read
from truefuse.schedule.roots import base_of

_WIDE_GROUP = 32
_MANY_READS = 1 << 24
"""A convolution that reads this many elements, repeats included, can pay for a kernel that speeds it up."""


@rule(Op.CONV)
def fold_taps_into_channels(node: Node, facts: Facts) -> Value | None:
    """An image of a few channels is stored padded, pixel after pixel, so that a row of taps is one run of memory."""
    x, weight = node.inputs
    channels, taps, stride, vector = x.shape[1], weight.shape[-1], node["stride"][-1], vector_length(x)
    if not (isinstance(channels, int) and isinstance(taps, int) and is_dense_float(node)) or x.ndim < 3:
        return None
    if channels > 4 or taps == 1 or node["dilation"][-1] != 1:
        return None
    pixel = next(n for n in range(channels, 9) if stride * n % vector == 0 and taps * n % (vector // 2) == 0)
    run, columns, before = taps * pixel, node.output.shape[-1], node["padding"][-1][0]
    depth = _round_up(run, 16)
    row = _round_up((columns - 1) * stride * pixel + depth, vector * pixel)
    # TMA cannot both skip rows and pad them, so the padding of the other axes is stored too if they have a stride.
    stored = [pads if step > 1 else (0, 0) for pads, step in zip(node["padding"][:-1], node["stride"])]
    left = [(0, 0) if step > 1 else pads for pads, step in zip(node["padding"][:-1], node["stride"])]
    pixels = ops.moveaxis(x := ops.pad(x, [(0, 0), (0, 0), *stored, (0, 0)]), 1, -1)
    padded = primitives.view(
        pixels, (*pixels.shape[:-2], row // pixel, pixel), lambda *i: (*i[:-2], i[-2] - before, i[-1]), 0
    )
    flat = primitives.copy(primitives.reshape(padded, (*pixels.shape[:-2], row)))
    runs = primitives.view(
        flat, (x.shape[0], run, *x.shape[2:-1], columns), lambda n, j, *i: (n, *i[:-1], i[-1] * stride * pixel + j)
    )
    spread = ops.pad(ops.moveaxis(weight, -1, 1), [(0, 0), (0, 0), (0, pixel - channels), *[(0, 0)] * (x.ndim - 3)])
    spread = primitives.reshape(spread, (weight.shape[0], run, *weight.shape[2:-1], 1))
    runs, spread = (ops.pad(v, _at_end(v, 1, depth - run)) for v in (runs, spread))
    strides, padding = (*node["stride"][:-1], 1), (*left, (0, 0))

    def holes(o: Size, j: Size, *index: Size) -> Size:
        return primitives.holes_of(node)(o, j % pixel, *index[:-1], j // pixel)

    return primitives.reconvolve(node, runs, spread, stride=strides, padding=padding, holes=holes)


@rule(Op.CONV)
def fold_taps_into_filters(node: Node, facts: Facts) -> Value | None:
    """With few filters, each tap of a row becomes a filter too, so a pixel is read once for each row of taps."""
    x, weight = node.inputs
    if not (is_dense_float(node) and sym.is_static(*weight.shape)) or x.ndim < 3 or _reads(node) < _MANY_READS:
        return None
    filters, taps = sym.hint(weight.shape[0]), sym.hint(weight.shape[-1])
    if taps < 3 or filters * taps > _WIDE_GROUP or 4 * filters > sym.hint(x.shape[1]) or node["stride"][-1] != 1:
        return None
    spread = primitives.reshape(ops.moveaxis(weight, -1, 0), (taps * filters, *weight.shape[1:-1], 1))
    spacing, (before, _) = node["dilation"][-1], node["padding"][-1]

    def holes(row: Size, *index: Size) -> Size:
        return primitives.holes_of(node)(row % filters, *index[:-1], row // filters)

    sums = primitives.reconvolve(node, x, spread, padding=(*node["padding"][:-1], (0, 0)), holes=holes)
    shifted = primitives.view(
        sums,
        (*node.output.shape, taps),
        lambda n, o, *i: (n, i[-1] * filters + o, *i[:-2], i[-2] + i[-1] * spacing - before),
        0,
    )
    return primitives.reshape(primitives.reduce(shifted, "add", [x.ndim]), node.output.shape)


@rule(Op.CONV)
def store_rearranged_image(node: Node, facts: Facts) -> Value | None:
    """TMA cannot follow a pixel shuffle or a reflection. The image's producer can mostly write it so."""
    x, weight = node.inputs
    if not is_dense_float(node) or _reads(node) < _MANY_READS:
        return None
    read = Lowering({base_of(x)}).read(x, primitives.axis_indices(x.shape))
    if isinstance(read, Read):
        moving = (atom for at in read.at for atom in sym.atoms(at) if atom.vars != sym.symbols(atom))
        if all(isinstance(atom, sym.Var) for atom in moving):
            return None
    return node.clone([primitives.copy(x), weight]).output


@rule(Op.CONV)
def merge_narrow_groups(node: Node, facts: Facts) -> Value | None:
    """Groups too narrow for the tensor cores are taken several at a time, with holes between their weights."""
    (x, weight), groups = node.inputs, node["groups"]
    if not (isinstance(groups, int) and sym.is_static(*weight.shape) and facts.is_constant(weight)):
        return None
    filters, channels = sym.hint(weight.shape[0]) // groups, sym.hint(weight.shape[1])
    most = _WIDE_GROUP // max(filters, channels, 1)
    count = next((n for n in range(most, 1, -1) if groups % n == 0 and n * channels % vector_length(x) == 0), 1)
    if count == 1 or min(filters, channels) < 2 or not x.dtype.is_float or x.dtype is DType.F64:
        return None
    return join_groups(node, count)


@rule(Op.CONV)
def pad_channels(node: Node, facts: Facts) -> Value | None:
    x, weight = node.inputs
    if not is_dense_float(node) or not (extra := missing_zeros(x.shape[1], x)):
        return None
    return primitives.reconvolve(node, with_zeros(x, 1, extra), with_zeros(weight, 1, extra))


def _reads(conv: Node) -> int:
    pixels = sym.hint(conv.output.size) // max(sym.hint(conv.output.shape[1]), 1)
    return pixels * sym.hint(sym.product(conv.inputs[1].shape[1:]))


def _at_end(x: Value, axis: int, after: Size) -> list[tuple[Size, Size]]:
    return [(0, after if i == axis else 0) for i in range(x.ndim)]


def _round_up(size: Size, multiple: int) -> Size:
    return sym.ceildiv(size, multiple) * multiple
