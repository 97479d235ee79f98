"""Decides which values are computed once, at build time, and stored as weights."""

from __future__ import annotations

from collections.abc import Iterable

from truefuse.ir import DType, Graph, Node, Op, Value, primitives, sym
from truefuse.ir.graph import HOST_OPS, VIEW_OPS
from truefuse.ir.quantized import is_dequantized, is_widening, unpacking
from truefuse.ir.scalar import SCALAR_OPS, TRANSCENDENTAL
from truefuse.ir.validator import node_symbols

_LARGEST_LITERAL = 1 << 22
"""Folding may make a tensor of this many elements out of smaller ones. A bigger one is left to a kernel."""

_FREE = (Op.PARAMETER, Op.CONSTANT, Op.FULL, Op.IOTA, Op.RESHAPE, Op.TRANSPOSE, Op.VIEW)
_WORK = (Op.ELEMENTWISE, Op.GATHER)
_INLINED = (*_WORK, Op.RESHAPE, Op.TRANSPOSE, Op.VIEW)
_LARGE = 1 << 17
_MOST_STEPS = 32


def known_values(graph: Graph) -> set[Value]:
    """The values that depend on no input and on no run-time size."""
    stored: dict[Value, int] = {}
    for node in graph.nodes:
        if node.op in HOST_OPS or not node.outputs or any(x not in stored for x in node.inputs) or node_symbols(node):
            continue
        size, given = sym.hint(node.output.size), sum(stored[x] for x in node.inputs)
        if node.op in _FREE:
            stored[node.output] = size if node.op in (Op.PARAMETER, Op.CONSTANT) else given
        elif size <= max(_LARGEST_LITERAL, 8 * given):
            stored[node.output] = size
    return set(stored)


def unpacked_values(nodes: Iterable[Node]) -> set[Value]:
    """The values on the way from stored levels to a weight. Only the levels are stored, and kernels unpack them."""
    found: set[Value] = set()
    for node in nodes:
        if node.op is Op.GATHER:
            found.update(unpacking(node.inputs[0]))
        elif node.op in (Op.MATMUL, Op.CONV) and _unpacks_its_weight(node):
            found.update(unpacking(node.inputs[1]))
    return found.union(*(_made_of_indices(x) or () for value in found for x in value.node.inputs))


def _made_of_indices(value: Value, depth: int = 8) -> list[Value] | None:
    """If no stored tensor goes into `value`, as into the shift that picks a nibble: the values on the way."""
    if value.node.op not in (Op.FULL, Op.IOTA, Op.ELEMENTWISE, *VIEW_OPS) or not depth:
        return None
    parts = [_made_of_indices(x, depth - 1) for x in value.node.inputs]
    return None if None in parts else [value, *(x for part in parts for x in part or ())]


def _unpacks_its_weight(layer: Node) -> bool:
    """A product of integers reads its levels as they are stored.

    Where both operands of a convolution of floats are dequantised, no back end has taken their levels. It is then
    fastest on plain floats, as a depthwise convolution is, which has few weights.
    """
    x, weight = layer.inputs
    return x.dtype.is_float and weight.shape[1] != 1 and not (layer.op is Op.CONV and is_dequantized(x))


def split_weights(graph: Graph) -> tuple[list[Node], set[Value]]:
    """The nodes left for kernels, and the weights that those read."""
    known = known_values(graph)
    grown, streamed = _grown_cheaply(graph, known), set[Value]()
    unpacked = unpacked_values(graph.nodes)
    needed, weights, nodes = set(graph.outputs), set(), []
    for node in reversed(graph.nodes):
        if node.outputs and node.output not in needed:
            continue
        value = node.output if node.outputs else None
        is_inlined = _is_formula(node) or ((value in grown or is_widening(node)) and value not in streamed)
        if value in known and value not in graph.outputs and not is_inlined and value not in unpacked:
            weights.add(node.output)
        else:
            nodes.append(node)
            needed.update(node.inputs)
            if node.op not in _INLINED or (node.op not in _WORK and value in streamed):
                streamed.update(node.inputs)
    return nodes[::-1], weights


def _grown_cheaply(graph: Graph, known: set[Value]) -> set[Value]:
    """Large constants that a few operations make from half the bytes or fewer, which is quicker than reading them."""
    recipes: dict[Value, frozenset[Value]] = {}
    sources: dict[Value, frozenset[Value]] = {}
    for node in (node for node in graph.nodes if node.outputs and node.output in known):
        value, rule = node.output, SCALAR_OPS.get(node.attrs.get("fn", ""))
        is_expensive = rule is not None and rule.cost >= TRANSCENDENTAL
        if _is_formula(node) or (node.op in _INLINED and _bytes(value) >= _LARGE and not is_expensive):
            steps = frozenset[Value]().union(*(recipes.get(x, ()) for x in node.inputs))
            if node.op in _WORK:
                steps |= {value}
            reads = frozenset[Value]().union(*(sources.get(x, [x]) for x in node.inputs))
            if _is_formula(node) or (len(steps) <= _MOST_STEPS and 2 * sum(map(_bytes, reads)) <= _bytes(value)):
                recipes[value], sources[value] = steps, reads
    return set(recipes)


def _bytes(value: Value) -> int:
    return sym.hint(value.size) * value.dtype.itemsize


def is_broadcast(node: Node) -> bool:
    """Whether a view only repeats its operand."""
    if node.op is not Op.VIEW:
        return False
    for at, size in zip(node["at"], node.inputs[0].shape):
        runs_over_it = isinstance(at, sym.Var) and not at.is_symbol and at.extent == size
        if not (at == 0 if size == 1 else runs_over_it):
            return False
    moving = [at for at in node["at"] if at != 0]
    return len(set(moving)) == len(moving)


def _is_formula(node: Node) -> bool:
    """Such a node stays in the kernels: it takes no storage, and tied weights keep sharing theirs."""
    if node.op is Op.RESHAPE:
        return [n for n in node.inputs[0].shape if n != 1] == [n for n in node.output.shape if n != 1]
    if node.op is Op.VIEW:
        return is_broadcast(node) or _stretches_a_table(node) or _splits_a_sum(node)
    return node.op in (Op.FULL, Op.IOTA, Op.TRANSPOSE)


def _splits_a_sum(view: Node) -> bool:
    """As split-K does with a matrix, which variants that split it in other ways, or not at all, then share."""
    if view.output.ndim != 3 or view.output.size != view.inputs[0].size:
        return False
    piece, k, n = primitives.axis_indices(view.output.shape)
    return set(view["at"]) == {piece * view.output.shape[1] + k, n}


def _stretches_a_table(view: Node) -> bool:
    """As the corrections of a quantised convolution do, which are the same everywhere but near the borders."""
    return view.output.dtype is DType.I32 and sym.hint(view.output.size) > sym.hint(view.inputs[0].size)
