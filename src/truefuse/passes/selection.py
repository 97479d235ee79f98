"""Slice pushdown: where only one position of a result is read, the layers before it compute only that position.

A classifier reads the first token and a prefill the last, so their last layer needs the others only as keys and values.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from truefuse import ops
from truefuse.ir import Graph, Node, Op, Shape, Size, Value, primitives, sym
from truefuse.ir.graph import VIEW_OPS, emit
from truefuse.passes.rewrite import Facts, Rule, rewrite

Selection = Mapping[int, Size]
"""For some of a value's axes, the one position that is needed."""

_SELECTABLE = (*VIEW_OPS, Op.ELEMENTWISE, Op.REDUCE, Op.CONCAT, Op.MATMUL, Op.ATTENTION)


def compute_only_selected(graph: Graph) -> Graph:
    selections = _selections(graph)
    if not any(x.node.op in (Op.MATMUL, Op.ATTENTION) for x in selections):
        return graph
    parts: dict[Value, Value] = {}
    visited: set[Node] = set()

    def selected(_: Node, facts: Facts) -> Value | None:
        node = facts.original
        if node in visited or not (node.output in selections or any(x in parts for x in node.inputs)):
            return None
        visited.add(node)

        def read(x: Value, shape: Shape, at: Shape) -> Value:
            """Of a value that is computed in part, the selected positions are at zero."""
            index = [0 if axis in selections.get(x, ()) else i for axis, i in enumerate(at)]
            return primitives.view(parts[x] if x in parts else facts.new(x), shape, lambda *_: index)

        own = selections.get(node.output, {})
        shape = _part(node.output.shape, own)
        if node.op in VIEW_OPS:
            result = read(node.inputs[0], shape, _viewed(node, own))
        else:
            operands = [read(x, _part(x.shape, each), _index(x.shape, each)) for x, each in _operands(node, own)]
            result = _computed(node, operands, shape, own)
        if own:
            parts[node.output] = result
        return None if own else result

    return rewrite(graph, [Rule(op, selected) for op in _SELECTABLE])


def _selections(graph: Graph) -> dict[Value, Selection]:
    """What all the readers of each value agree on, found from the outputs back."""
    facts, found = Facts(), {}
    for node in graph.nodes:
        facts.learn(node)
    wanted: dict[Value, Selection] = {x: {} for x in graph.outputs}
    for node in reversed(graph.nodes):
        own: Selection = {}
        is_selectable = node.op in _SELECTABLE and node.attrs.get("fill") is None
        if is_selectable and not facts.is_constant(node.output):
            own = {axis: at for axis, at in wanted.get(node.output, {}).items() if _is_independent(node, axis)}
        if own:
            found[node.output] = own
        for x, each in _operands(node, own) if is_selectable else ((x, {}) for x in node.inputs):
            wanted[x] = dict(each.items() & wanted.get(x, each).items())
    return found


def _is_independent(node: Node, axis: int) -> bool:
    """Whether one position along `axis` can be computed alone. A column is not, as weights are packed whole."""
    if node.op is Op.CONCAT:
        return bool(axis != node["axis"])
    return node.op not in (Op.MATMUL, Op.ATTENTION) or axis < node.output.ndim - 1


def _operands(node: Node, own: Selection) -> Iterator[tuple[Value, Selection]]:
    """Each operand, and what is needed of it for that selection of the result."""
    for position, x in enumerate(node.inputs):
        if node.op in VIEW_OPS:
            yield x, {axis: at for axis, at in enumerate(_viewed(node, own)) if _is_one_position(at, x.shape[axis])}
        elif node.op in (Op.MATMUL, Op.ATTENTION) and position in (1, 2):
            yield x, {axis: at for axis, at in own.items() if axis < x.ndim - 2}
        else:
            yield x, own


def _is_one_position(at: Size, size: Size) -> bool:
    """It must exist even if the view is empty, and be known as early as the size is."""
    return size != 1 and sym.variables(at) <= sym.symbols(size) and sym.in_range(at, size)


def _computed(node: Node, operands: list[Value], shape: Shape, own: Selection) -> Value:
    attrs = dict(node.attrs)
    if attrs.get("causal") and (query := own.get(len(shape) - 2)) is not None:
        q, k, v, *bias = operands
        seen, attrs["causal"] = sym.minimum(query + 1, k.shape[-2]), False
        operands = [q, *(ops.narrow(x, -2, 0, seen) for x in (k, v)), *(ops.narrow(x, -1, 0, seen) for x in bias)]
    return emit(node.op, operands, [(node.output.dtype, shape)], **attrs).output


def _viewed(node: Node, own: Selection) -> Shape:
    """Where a view reads its operand, for that selection of its result."""
    at = _index(node.output.shape, own)
    if node.op is Op.VIEW:
        return primitives.index_at(node["at"], node.output.shape, at)
    return primitives.operand_index(node, at)


def _part(shape: Shape, selection: Selection) -> Shape:
    return tuple(1 if axis in selection else size for axis, size in enumerate(shape))


def _index(shape: Shape, selection: Selection) -> Shape:
    return tuple(selection.get(axis, i) for axis, i in enumerate(primitives.axis_indices(shape)))
