"""Shortens the arithmetic between a product's integer sums and the next levels.

These rules change the last bit of a value, and so can move a tie to the other level. They apply only downstream of
integer sums, which differ from the model's float sums by as much already.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from truefuse.ir import DType, Graph, Node, Op, Value, primitives
from truefuse.passes import simplify
from truefuse.passes.dequantized import Factor
from truefuse.passes.rewrite import Facts, is_fn, rewrite, rule

_MOST_STEPS = 48


def scaled(sums: Value, scales: Sequence[Factor], facts: Facts) -> Value:
    """Multiplies the scales that are known at build time by each other first."""
    known = [x.spread(sums.dtype, sums.shape) for x in scales if facts.is_constant(x.value)]
    others = [x.spread(sums.dtype, sums.shape) for x in scales if not facts.is_constant(x.value)]
    joined = [functools.reduce(functools.partial(once, facts, "mul"), known)] if known else []
    return functools.reduce(lambda y, factor: y * factor, [*joined, *others], sums)


def fold_scales(graph: Graph) -> Graph:
    has_sums = any(_is_sums(node) for node in graph.nodes)
    return rewrite(graph, [scale_before_rounding]) if has_sums else graph


@rule(Op.ELEMENTWISE)
def scale_before_rounding(node: Node, facts: Facts) -> Value | None:
    """In round(y / scale), the division joins the scale and the bias of y, or else becomes a product."""
    if node["fn"] != "round" or node.output.dtype is not DType.F32 or not is_fn(ratio := node.inputs[0], "div", "mul"):
        return None
    y, scale = ratio.node.inputs
    if not is_repeated_constant(scale, facts) or not _follows_sums(y):
        return None
    fn = ratio.node["fn"]
    term, bias = y.node.inputs if is_fn(y, "add") and is_repeated_constant(y.node.inputs[1], facts) else (y, None)
    if is_fn(term, "mul") and is_repeated_constant(term.node.inputs[1], facts) and facts.is_private(y):
        folded = term.node.inputs[0] * once(facts, fn, term.node.inputs[1], scale)
        return primitives.elementwise("round", folded if bias is None else folded + once(facts, fn, bias, scale))
    if fn == "mul":
        return None
    return primitives.elementwise("round", y * once(facts, "div", primitives.full(y.shape, 1, y.dtype), scale))


def once(facts: Facts, fn: str, *operands: Value) -> Value:
    """An operation on broadcasts, done ahead of the broadcast. A cast is to float32."""
    if fn == "cast" and operands[0].dtype is DType.F32:
        return operands[0]
    node = (primitives.cast(operands[0], DType.F32) if fn == "cast" else primitives.elementwise(fn, *operands)).node
    for each in (simplify.fold_numbers, simplify.compute_before_broadcast):
        if isinstance(result := each.apply(node, facts), Value):
            return result
    return node.output


def is_repeated_constant(x: Value, facts: Facts) -> bool:
    """It may be repeated along a dynamic axis."""
    return x.node.op is Op.FULL or (x.node.op is Op.VIEW and facts.is_constant(x.node.inputs[0]))


def _is_sums(node: Node) -> bool:
    return node.op in (Op.MATMUL, Op.CONV) and node.output.dtype is DType.I32 and node.inputs[0].dtype.itemsize < 4


def _follows_sums(value: Value) -> bool:
    frontier = {value.node}
    for _ in range(_MOST_STEPS):
        if any(map(_is_sums, frontier)):
            return True
        frontier = {x.node for node in frontier if node.op is Op.ELEMENTWISE for x in node.inputs}
    return False
