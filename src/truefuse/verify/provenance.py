"""What a value is computed from, and which of the decisions on the way no data reaches."""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable

from truefuse.ir import Graph, Node, Op, Value

_STEPS = frozenset({"floor", "ceil", "trunc", "round"})
_OPAQUE = (Op.INPUT, Op.IF, Op.LOOP, Op.EXTERNAL)
_SUMS = frozenset({Op.MATMUL, Op.CONV, Op.ATTENTION, Op.REDUCE, Op.SCAN})


def cone(targets: Iterable[Value], known: Container[Value]) -> list[Node]:
    """The nodes that compute `targets` from `known` values, in order. A target is computed even if it is known."""
    seen: set[Node] = set()
    pending = [value.node for value in targets if value.node.op is not Op.INPUT]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += (value.node for value in node.inputs if value not in known)
    return sorted(seen, key=lambda node: node.serial)


def decides(value: Value) -> bool:
    """Whether it is the result of a comparison, a rounding or a sort, or is computed from such results alone."""
    return not value.dtype.is_float or value.dtype.is_float8 or value.node.attrs.get("fn") in _STEPS


class Provenance(enum.IntEnum):
    """What a value is computed from. A sum over weights counts as data, because its order is free."""

    SIZES = 0
    WEIGHTS = 1
    DATA = 2


class Provenances(dict[Value, Provenance]):
    def __missing__(self, value: Value) -> Provenance:
        for node in cone([value], self) or [value.node]:
            provenance = max((self[x] for x in node.inputs), default=Provenance.SIZES)
            if node.op in _OPAQUE or (node.op in _SUMS and provenance is Provenance.WEIGHTS):
                provenance = Provenance.DATA
            self.update(dict.fromkeys(node.outputs, Provenance.WEIGHTS if node.op is Op.PARAMETER else provenance))
        return self[value]

    def is_settled(self, value: Value) -> bool:
        """Whether `value` compares or rounds floats that no data reaches."""
        reads_floats = value.node.op is Op.ELEMENTWISE and value.node.inputs[-1].dtype.is_float
        return reads_floats and decides(value) and self[value] < Provenance.DATA

    def after_settled(self, nodes: Iterable[Node]) -> set[Value]:
        """The results of `nodes` that follow from such a decision among them. In wider floats it may fall otherwise."""
        found: set[Value] = set()
        for node in nodes:
            inner = (x for graph in node.attrs.values() if isinstance(graph, Graph) for x in graph.walk())
            if not found.isdisjoint(node.inputs) or any(self.is_settled(x) for y in (node, *inner) for x in y.outputs):
                found.update(node.outputs)
        return found
