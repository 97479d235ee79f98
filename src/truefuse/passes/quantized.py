"""Turns products of dequantised tensors into products of their 8-bit levels, summed in 32 bits.

With zero points za and zb, Σ (a - za)(b - zb) is Σ ab - za Σ (b - zb) - zb Σ a. The corrections and the scales are
elementwise work on the sums, so they become the product's epilogue.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from truefuse import ops
from truefuse.ir import DType, Graph, Node, Op, Size, Value, coming_from, primitives, sym
from truefuse.ir.graph import emit
from truefuse.passes.dequantized import (
    LONGEST_SUM,
    Dequantized,
    Factor,
    after_the_sum,
    dequantized,
    moves_along_the_sum,
    on_operands,
    summed_length,
)
from truefuse.passes.requantize import scaled
from truefuse.passes.rewrite import Facts, Rule, is_fn, number, rewrite

I8, U8, I32 = DType.I8, DType.U8, DType.I32
_MOST_BORDERS = 1024
"""A convolution with a zero point has a correction for each way in which its window can overhang the image."""

Choice = Callable[[Node, DType], DType | None]
"""Takes a product and the type that its first operand is stored in. Gives the type to multiply that in, or None."""


def multiply_bytes(graph: Graph, choose: Choice) -> Graph:
    """Integer weights become int8, and the other operand int8 or uint8 as `choose` says. Fp8 stays as it is."""
    facts, chosen = Facts(), dict[Node, DType]()
    retyped: set[Value] = set()
    for node in graph.nodes:
        facts.learn(node)
        operands = _operands(node, facts) if node.op in (Op.MATMUL, Op.CONV) else None
        if operands and (dtype := choose(node, operands[0].stored.dtype)):
            chosen[node] = dtype
            if dtype is not (stored := operands[0].stored).dtype:
                retyped.update([stored, *(stored.node.inputs if stored.node.op is Op.CONCAT else ())])

    def store_as_multiplied(node: Node, facts: Facts) -> Value | None:
        """Its other readers convert it back, so that only one copy is stored."""
        if facts.original.output not in retyped:
            return None
        retyped.remove(facts.original.output)
        if node.op is Op.CONCAT:
            return _with_other_sign(primitives.concat(list(map(_in_other_sign, node.inputs)), node["axis"]))
        # The way back may be unused, and verification must still find the levels.
        node.output.label(*facts.original.output.labels)
        stored = _with_other_sign(node.output)
        with coming_from(None):
            return _with_other_sign(stored)

    def multiply(node: Node, facts: Facts) -> Value | None:
        dtype = chosen.pop(facts.original, None)
        operands = _operands(node, facts) if dtype else None
        return _product(node, *operands, dtype, facts) if dtype and operands else None

    storing = [Rule(Op.ELEMENTWISE, store_as_multiplied), Rule(Op.CONCAT, store_as_multiplied)]
    return rewrite(graph, [*storing, Rule(Op.MATMUL, multiply), Rule(Op.CONV, multiply)]) if chosen else graph


def _operands(node: Node, facts: Facts) -> tuple[Dequantized, Dequantized] | None:
    x, weight = node.inputs
    if x.dtype.itemsize == 1 or node.output.dtype not in (DType.F32, I32) or "holes" in node.attrs:
        return None
    if not facts.is_constant(weight) or facts.is_constant(x) or summed_length(node) > LONGEST_SUM:
        return None
    if (a := dequantized(x)) is None or (b := dequantized(weight)) is None:
        return None
    if a.stored.dtype is not b.stored.dtype and (a.stored.dtype.is_float8 or b.stored.dtype.is_float8):
        return None
    for position, operand in enumerate((a, b)):
        if moves_along_the_sum(node, position, [*operand.scales, *filter(None, [operand.zero])]):
            return None
    return None if math.prod(border.count for border in _borders(node)) > _MOST_BORDERS else (a, b)


def _product(node: Node, a: Dequantized, b: Dequantized, dtype: DType, facts: Facts) -> Value:
    scales = [*after_the_sum(node, 0, a.scales), *after_the_sum(node, 1, b.scales)]
    if dtype.is_float8:
        return scaled(on_operands(node, a.moved(a.stored), b.moved(b.stored), DType.F32), scales, facts)
    (x, x_zero), (weight, weight_zero) = _as_type(a, dtype), _as_type(b, I8)
    shape, sums = node.output.shape, on_operands(node, x, weight, I32)
    if x_zero is not None:
        (zero,) = after_the_sum(node, 0, [x_zero])
        table = _weight_sums(node, b.centred(I32))
        if zero.value.size == 1:
            sums -= Factor(table.value * ops.reshape(zero.value, ()), table.at).spread(I32, shape)
        else:
            sums -= table.spread(I32, shape) * zero.spread(I32, shape)
    if weight_zero is not None:
        (zero,) = after_the_sum(node, 1, [weight_zero])
        sums -= _input_sums(node, x) * zero.spread(I32, shape)
    return scaled(primitives.cast(sums, node.output.dtype), scales, facts)


def _as_type(operand: Dequantized, dtype: DType) -> tuple[Value, Factor | None]:
    """Its levels as `dtype`, and their zero point in 32 bits."""
    stored, zero, shift = operand.stored, operand.zero, int(dtype.lowest - operand.stored.dtype.lowest)
    if shift:
        stored = _in_other_sign(stored)
    if zero is None or zero.literal is not None:
        level = shift + int(zero.literal or 0 if zero else 0)
        return operand.moved(stored), Factor(primitives.full((), level, I32), ()) if level else None
    return operand.moved(stored), Factor(primitives.cast(zero.value, I32) + shift, zero.at)


def _with_other_sign(x: Value) -> Value:
    """Int8 plus 128 as uint8, or the reverse."""
    return primitives.bitcast(x ^ x.dtype.convert(128), U8 if x.dtype is I8 else I8)


def _in_other_sign(x: Value) -> Value:
    earlier = before_sign_change(x)
    return _with_other_sign(x) if earlier is None else earlier


def before_sign_change(x: Value) -> Value | None:
    if is_fn(x, "bitcast") and is_fn(flipped := x.node.inputs[0], "xor") and {x.dtype, flipped.dtype} == {I8, U8}:
        return flipped.node.inputs[0] if number(flipped.node.inputs[1]) == flipped.dtype.convert(128) else None
    return None


@dataclass(frozen=True)
class _Border:
    """Along one axis of a convolution: at most `early` taps lie before the image, and `late` after it."""

    taps: int
    early: int
    late: int

    @property
    def count(self) -> int:
        return (self.early + 1) * (self.late + 1)


def _borders(node: Node) -> list[_Border]:
    if node.op is not Op.CONV:
        return []
    found = []
    for size, padding, dilation in zip(node.inputs[1].shape[2:], node["padding"], node["dilation"]):
        taps = sym.hint(size)
        early, late = (math.ceil(min(max(sym.bounds(x)[1] / dilation, 0), taps)) for x in padding)
        found.append(_Border(taps, early, late))
    return found


def _weight_sums(node: Node, weight: Value) -> Factor:
    """For each element of the result, the sum of the weights that meet the input and not its padding."""
    at = primitives.axis_indices(node.output.shape)
    if node.op is Op.MATMUL:
        return Factor(primitives.reduce(weight, "add", [weight.ndim - 2]), (*at[: weight.ndim - 2], 0, at[-1]))
    table, where = ops.sum(ops.moveaxis(weight, 0, -1), 0), []
    for axis, border in enumerate(_borders(node)):
        table = _sums_inside(table, axis, border)
        dilation, first = node["dilation"][axis], at[axis + 2] * node["stride"][axis] - node["padding"][axis][0]
        beyond = first + (border.taps - 1) * dilation - (node.inputs[0].shape[axis + 2] - 1)
        early = sym.clamp(sym.ceildiv(-first, dilation), 0, border.early)
        where.append(early * (border.late + 1) + sym.clamp(sym.ceildiv(beyond, dilation), 0, border.late))
    return Factor(table, (*where, at[1]))


def _sums_inside(table: Value, axis: int, border: _Border) -> Value:
    """Replaces the taps along `axis` by their sum for each way of cutting some off both ends."""

    def margin(cut: Size, tap: Size, *_: Size) -> Size:
        return sym.minimum(tap - cut // (border.late + 1), border.taps - 1 - tap - cut % (border.late + 1))

    is_inside = ops.iota((border.count, border.taps, *[1] * (table.ndim - axis - 1)), margin) >= 0
    return ops.sum(ops.where(is_inside, ops.expand_dims(table, axis), 0), axis + 1)


def _input_sums(node: Node, x: Value) -> Value:
    """For each element of the result, the sum of the input's levels that go into it."""
    shape = node.output.shape
    if node.op is Op.MATMUL:
        return primitives.broadcast_to(primitives.reduce(primitives.cast(x, I32), "add", [x.ndim - 1]), shape)
    groups, (filters, *window) = node["groups"], node.inputs[1].shape
    ones = primitives.full((groups, *window), 1, I8)
    sums = emit(Op.CONV, [x, ones], [(I32, (shape[0], groups, *shape[2:]))], **node.attrs).output
    return primitives.view(
        sums, shape, lambda sample, channel, *pixel: (sample, channel // (filters // groups), *pixel)
    )
