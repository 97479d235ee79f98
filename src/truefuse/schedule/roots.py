"""Decides which values are roots, computed once in one kernel. All others are inlined wherever they are read.

A root reaches memory only if another kernel reads it, so marking one too many seldom costs anything.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from truefuse.ir import Node, Op, Value, sym
from truefuse.ir.quantized import is_widening
from truefuse.ir.scalar import SCALAR_OPS, TRANSCENDENTAL
from truefuse.schedule.constants import is_broadcast, unpacked_values
from truefuse.schedule.gates import Gates

VIEWS = (Op.RESHAPE, Op.TRANSPOSE, Op.VIEW)
ONE_TO_ONE = (Op.ELEMENTWISE, Op.RESHAPE, Op.TRANSPOSE)
ANCHORS = (Op.MATMUL, Op.CONV, Op.ATTENTION, Op.SCAN, Op.ARGSORT)
"""The operations that each begin a kernel of their own kind, which takes what follows them as its epilogue."""

LONGEST_PRIVATE_LOOP = 64
MOST_INLINED_PARTS = 8
_DEEPEST = 96
_MOST_USES = 32
_CHEAP = 12
_EXPENSIVE = 600


@dataclass(frozen=True)
class _Cost:
    """Of evaluating one element inline. `reads` are the stored tensors read at full size, up to two of them."""

    operations: int = 0
    reads: frozenset[Hashable] = frozenset()
    heavy: bool = False
    depth: int = 0


@dataclass(frozen=True)
class _Reading:
    """One pattern of reading a value: how many evaluations it makes, and how many are not repeats of a broadcast."""

    points: float
    distinct: float


def base_of(value: Value) -> Value:
    """The value that `value` is a view of, or itself."""
    while value.node.op in VIEWS:
        value = value.node.inputs[0]
    return value


def streamed_operands(node: Node) -> Sequence[Value]:
    """The operands that a template reads many times over, and so reads from memory."""
    if node.op in (Op.MATMUL, Op.CONV):
        return node.inputs[:2]
    return node.inputs[1:3] if node.op is Op.ATTENTION else ()


class Roots:
    """`private` are the reductions short enough to be a loop inside the body of whatever reads them."""

    def __init__(self, nodes: Sequence[Node], outputs: Iterable[Value], gates: Gates) -> None:
        self._nodes, self.gates = nodes, gates
        self.gate_views = {view for views in gates.values() for view in views}
        self._position = {node: position for position, node in enumerate(nodes)}
        self._outputs = set(outputs)
        self._users: dict[Value, list[Node]] = defaultdict(list)
        for node in nodes:
            for value in node.inputs:
                self._users[value].append(node)
        self.private = {node for node in nodes if node.op is Op.REDUCE and self._is_short(node)}
        self.values, self._unpacked = set(self._outputs), unpacked_values(nodes)
        for node in nodes:
            self._mark_forced(node)
        self._mark_reused(self._costs())

    def _is_short(self, node: Node) -> bool:
        """Short rows still get a kernel if a result returns to them, as in a softmax, which then stays whole."""
        row = node.inputs[0]
        length = sym.product(row.shape[axis] for axis in node["axes"])
        if not isinstance(length, int) or length > LONGEST_PRIVATE_LOOP or _is_second_pass(node):
            return False
        frontier = [node.output]
        for _ in range(8):
            users = [user for value in frontier for user in self._users[value]]
            if any(is_broadcast(user) and user.output.shape == row.shape for user in users):
                return False
            frontier = list({user.output for user in users if user.op in ONE_TO_ONE})
        return True

    def _mark_forced(self, node: Node) -> None:
        if node.op in ANCHORS or (node.op is Op.REDUCE and node not in self.private):
            for anchor in (node.output, *self.gates.get(node, ())):
                self.values.add(anchor)
                self._mark_epilogue(anchor)
        elif node.op is Op.SCATTER or (node.op is Op.CONCAT and len(node.inputs) > MOST_INLINED_PARTS):
            self.values.add(node.output)
        for operand in streamed_operands(node):
            while operand.node.op in VIEWS and operand.node in self._position:
                operand = operand.node.inputs[0]
            if operand.node in self._position and operand.node.op is not Op.FULL and operand not in self._unpacked:
                self.values.add(operand)

    def _mark_epilogue(self, anchor: Value) -> None:
        """Marks each later value that all of the anchor's data flows through and that is no wider in memory."""
        waiting = {anchor: self._use_count(anchor)}
        queue = sorted({self._position[user] for user in self._users[anchor]})
        narrowest = anchor.dtype.itemsize
        for _ in range(_DEEPEST):
            if not queue or (node := self._nodes[heapq.heappop(queue)]).op not in ONE_TO_ONE:
                return
            for value in node.inputs:
                if value in waiting:
                    waiting[value] -= 1
            waiting = {value: count for value, count in waiting.items() if count}
            if not waiting and node.op is Op.ELEMENTWISE and node.output.dtype.itemsize <= narrowest:
                self.values.add(node.output)
                narrowest = node.output.dtype.itemsize
            waiting[node.output] = self._use_count(node.output)
            for position in {self._position[user] for user in self._users[node.output]}.difference(queue):
                heapq.heappush(queue, position)

    def _use_count(self, value: Value) -> int:
        return len(self._users[value]) + int(value in self._outputs)

    def _costs(self) -> dict[Value, _Cost]:
        costs: dict[Value, _Cost] = {}
        for node in self._nodes:
            if not node.outputs or node.output in self.values:
                continue
            operands = [costs.get(value) or _Cost(reads=frozenset([value])) for value in node.inputs]
            # Operands often share their work, so the sum would count it again and again.
            ranked = sorted((x.operations for x in operands), reverse=True)
            operations = sum(ranked[:1]) + sum(min(count, _CHEAP) for count in ranked[1:])
            reads = list(dict.fromkeys(read for x in operands for read in x.reads))[:2]
            heavy = any(x.heavy for x in operands)
            if node.op is Op.ELEMENTWISE:
                own = SCALAR_OPS[node["fn"]].cost if node["fn"] in SCALAR_OPS else 1
                operations, heavy = operations + own, heavy or own >= TRANSCENDENTAL
            elif node.op is Op.REDUCE:
                operations, heavy = operations + _CHEAP + 1, True
            elif node.op is Op.GATHER:
                operations += 4
            elif node.op is Op.VIEW and _count(node.output) >= 4 * _count(node.inputs[0]):
                reads = []
            depth = 1 + max((x.depth for x in operands), default=0)
            if depth > _DEEPEST:
                self.values.add(node.output)
            else:
                costs[node.output] = _Cost(operations, frozenset(reads), heavy, depth)
        return costs

    def _mark_reused(self, costs: dict[Value, _Cost]) -> None:
        """Walks back from the roots, and makes a root of what would otherwise be worked out too often."""
        uses: dict[Value, dict[Hashable, _Reading]] = defaultdict(dict)
        patterns: dict[Hashable, int] = {}
        for node in reversed(self._nodes):
            value = node.output if node.outputs else node.inputs[0]
            own = uses.pop(value, {}) if node.outputs else {}
            is_open = node.outputs and value not in self.values and value not in self._unpacked
            if is_open and self._is_wasteful(node, costs[value], own):
                self.values.add(value)
            is_root = not node.outputs or value in self.values
            if is_root:
                own = {node: _Reading(_count(value), _count(value))}
            for position, operand in enumerate(node.inputs):
                step, more, fresh = _reading(node, position, is_root)
                for pattern, use in own.items():
                    key = pattern if step is None else patterns.setdefault((pattern, step), len(patterns))
                    uses[operand][key] = _Reading(use.points * more, use.distinct * fresh)

    @staticmethod
    def _is_wasteful(node: Node, cost: _Cost, uses: dict[Hashable, _Reading]) -> bool:
        if node.op in (Op.FULL, Op.IOTA):
            return False
        if len(uses) > _MOST_USES:
            return node.op not in VIEWS or len(uses) > 8 * _MOST_USES
        if node.op in VIEWS or is_widening(node):
            return False
        size = _count(node.output)
        if sum(use.distinct for use in uses.values()) > 1.2 * size:
            return len(cost.reads) > 1 or cost.operations > _CHEAP
        return sum(use.points for use in uses.values()) >= 4 * size and (cost.heavy or cost.operations > _EXPENSIVE)


def _is_second_pass(node: Node) -> bool:
    """Whether a reduction's rows are computed from an earlier reduction of the same rows, as a variance's are."""
    frontier, rows = {x.node for x in node.inputs}, (node.inputs[0].shape, node["axes"])
    for _ in range(8):
        frontier = {x.node for y in frontier if y.op is Op.ELEMENTWISE or is_broadcast(y) for x in y.inputs}
        if any(x.op is Op.REDUCE and (x.inputs[0].shape, x["axes"]) == rows for x in frontier):
            return True
    return False


def _count(value: Value) -> int:
    return max(sym.hint(value.size), 1)


def _reading(node: Node, position: int, is_root: bool) -> tuple[Hashable, float, float]:
    """How each evaluation of `node` reads an operand: a name for the index map, and the factors for a `_Reading`."""
    operand = node.inputs[position]
    if node.op in (Op.ELEMENTWISE, Op.CHECK) or (node.op is Op.GATHER and position > 0):
        return None, 1, 1
    ratio = _count(operand) / _count(node.output)
    if node.op in VIEWS:
        step = (operand.shape, node.attrs.get("at"), node.attrs.get("perm"))
        return step, 1, ratio if node.op is Op.VIEW and is_broadcast(node) else 1
    if node.op is Op.CONCAT and len(node.inputs) > MOST_INLINED_PARTS:
        # Parts of one shape share a kernel, and so their work.
        return (node, operand.shape), ratio, ratio
    if node.op is Op.GATHER or (node.op is Op.CONCAT and not is_root):
        return (node, position), 1, 1
    return (node, position), ratio, ratio
