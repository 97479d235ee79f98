"""Decides which values are computed once, at build time, and stored as weights."""

from __future__ import annotations

from truefuse.ir import Graph, Node, Op, Value, sym
from truefuse.ir.graph import HOST_OPS
from truefuse.ir.validator import node_symbols

LARGEST_LITERAL = 1 << 22
"""Folding may make a tensor of this many elements out of smaller ones. A bigger one is left to a kernel."""

_FREE = (Op.PARAMETER, Op.CONSTANT, Op.FULL, Op.IOTA, Op.RESHAPE, Op.TRANSPOSE, Op.VIEW)


def known_values(graph: Graph) -> set[Value]:
    """The values that depend on no input and on no run-time size."""
    stored: dict[Value, int] = {}
    for node in graph.nodes:
        if node.op in HOST_OPS or not node.outputs or any(x not in stored for x in node.inputs) or node_symbols(node):
            continue
        size, given = sym.hint(node.output.size), sum(stored[x] for x in node.inputs)
        if node.op in _FREE:
            stored[node.output] = size if node.op in (Op.PARAMETER, Op.CONSTANT) else given
        elif size <= max(LARGEST_LITERAL, 8 * given):
            stored[node.output] = size
    return set(stored)


def split_weights(graph: Graph) -> tuple[list[Node], set[Value]]:
    """The nodes left for kernels, and the weights that those read."""
    known = known_values(graph)
    needed, weights, nodes = set(graph.outputs), set(), []
    for node in reversed(graph.nodes):
        if node.outputs and node.output not in needed:
            continue
        if node.outputs and node.output in known and node.output not in graph.outputs and not _is_formula(node):
            weights.add(node.output)
        else:
            nodes.append(node)
            needed.update(node.inputs)
    return nodes[::-1], weights


def is_broadcast(node: Node) -> bool:
    """Whether a view only repeats its operand."""
    whole = (at == 0 if size == 1 else isinstance(at, sym.Var) and not at.is_symbol and at.extent == size
             for at, size in zip(node.attrs.get("at", ()), node.inputs[0].shape))  # fmt: skip
    moving = [at for at in node.attrs.get("at", ()) if at != 0]
    return node.op is Op.VIEW and all(whole) and len(set(moving)) == len(moving)


def _is_formula(node: Node) -> bool:
    """Such a node stays in the kernels: it takes no storage, and tied weights keep sharing theirs."""
    if node.op is Op.RESHAPE:
        return [n for n in node.inputs[0].shape if n != 1] == [n for n in node.output.shape if n != 1]
    return node.op in (Op.FULL, Op.IOTA, Op.TRANSPOSE) or (node.op is Op.VIEW and is_broadcast(node))
