"""Folds the scales, biases, norms and residuals after a product of levels into one multiply-add for each operand.

An epilogue that follows the model step by step takes longer than a short 8-bit sum does. The roundings to 16 bits
between the steps go too, so the result is nearer to the exact one. Nothing changes for a product of floats.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass

from truefuse.ir import DType, Graph, Node, Op, Value, coming_from, primitives
from truefuse.ir.quantized import is_dequantized
from truefuse.passes.quantized import before_sign_change
from truefuse.passes.requantize import is_repeated_constant, once
from truefuse.passes.rewrite import Facts, Rule, is_fn, number, rewrite

F32 = DType.F32


@dataclass(frozen=True)
class _Affine:
    """The sum of each term times its factor, and `offset`. Factors and offset are constants, or None for 1 and 0."""

    terms: tuple[tuple[Value, Value | None], ...]
    offset: Value | None = None

    def times(self, factor: Value, facts: Facts) -> _Affine:
        terms = tuple((x, factor if own is None else once(facts, "mul", own, factor)) for x, own in self.terms)
        return _Affine(terms, None if self.offset is None else once(facts, "mul", self.offset, factor))

    def plus(self, other: _Affine, facts: Facts) -> _Affine:
        offsets = [x for x in (self.offset, other.offset) if x is not None]
        offset = functools.reduce(functools.partial(once, facts, "add"), offsets) if offsets else None
        return _Affine(self.terms + other.terms, offset)

    def value(self) -> Value:
        first, *others = (x if factor is None else x * factor for x, factor in self.terms)
        return functools.reduce(operator.add, others, first if self.offset is None else first + self.offset)


def fold_affine(graph: Graph) -> Graph:
    if not any(map(_sums_levels, graph.nodes)):
        return graph
    known, steps = Facts(), set[Node]()
    product: dict[Node, int] = {}
    """For each node of an epilogue, the position of the last product that it follows."""
    for position, node in enumerate(graph.nodes):
        known.learn(node)
        if _sums_levels(node):
            product[node] = position
        elif node.op is Op.ELEMENTWISE and not known.is_constant(node.output):
            if earlier := [product[x.node] for x in node.inputs if x.node in product and x.dtype.itemsize > 1]:
                product[node] = max(earlier)
            if _is_step(node, known) and (earlier or is_dequantized(node.output)):
                steps.add(node)
    users, outputs, inner = graph.users(), set(graph.outputs), set[Node]()
    narrowed: set[Node] = set()
    """Those whose results are stored in under 32 bits, or only go on in their epilogue to some that are."""
    for node in (x for x in reversed(graph.nodes) if x.op is Op.ELEMENTWISE and (x in product or x in steps)):
        after, is_narrow = users[node.output], node.output.dtype.itemsize < 4
        goes_on = node.output not in outputs and all(product.get(x) == product.get(node, product.get(x)) for x in after)
        ends_narrow = goes_on and narrowed.issuperset(after)
        if is_narrow or ends_narrow:
            narrowed.add(node)
        # Each of several residual adds reads the levels for itself.
        is_private = len(after) == 1 or node not in product
        if steps.issuperset([node, *after]) and goes_on and is_private and (ends_narrow or not is_narrow):
            inner.add(node)
    ends = steps.intersection(product) - inner

    def affine(x: Value, facts: Facts, is_end: bool = False) -> _Affine:
        node = x.node
        if is_repeated_constant(x, known):
            return _Affine((), once(facts, "cast", facts.new(x)))
        if not (is_end or node in inner):
            # Other epilogues may share it, and would then count as this layer's.
            with coming_from(None):
                return _leaf(facts.new(x))
        first, *others = (affine(operand, facts) for operand in node.inputs)
        if node["fn"] == "cast":
            return first
        (second,) = others
        if node["fn"] in ("max", "min"):
            limit = number(node.inputs[1])
            assert limit is not None
            return _Affine(((primitives.elementwise(node["fn"], first.value(), limit), None),))
        if node["fn"] == "mul":
            moving, fixed = (first, second) if first.terms else (second, first)
            assert fixed.offset is not None
            return moving.times(fixed.offset, facts)
        if node["fn"] == "sub":
            second = second.times(primitives.full(x.shape, -1, F32), facts)
        return first.plus(second, facts)

    def fold(node: Node, facts: Facts) -> Value | None:
        if facts.original not in ends:
            return None
        ends.remove(facts.original)
        return primitives.cast(affine(facts.original.output, facts, is_end=True).value(), node.output.dtype)

    return rewrite(graph, [Rule(Op.ELEMENTWISE, fold)])


def _sums_levels(node: Node) -> bool:
    return node.op in (Op.MATMUL, Op.CONV) and node.inputs[0].dtype.itemsize == 1


def _is_step(node: Node, facts: Facts) -> bool:
    if all(is_repeated_constant(x, facts) for x in node.inputs):
        return False
    if not all(x.dtype.wide is F32 and x.dtype.itemsize > 1 for x in (*node.inputs, node.output)):
        return False
    if node["fn"] in ("max", "min"):
        return number(node.inputs[1]) is not None
    if node["fn"] == "mul":
        return any(is_repeated_constant(x, facts) for x in node.inputs)
    return node["fn"] in ("cast", "add", "sub")


def _leaf(x: Value) -> _Affine:
    """Levels that are stored with the other sign are read as they are, and the 128 joins the offset."""
    if is_fn(x, "cast") and x.dtype is F32 and (stored := before_sign_change(x.node.inputs[0])) is not None:
        shift = x.node.inputs[0].dtype.lowest - stored.dtype.lowest
        return _Affine(((primitives.cast(stored, F32), None),), primitives.full(x.shape, shift, F32))
    return _Affine(((primitives.cast(x, F32), None),))
