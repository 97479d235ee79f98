"""Recomputes part of a graph, along with how far rounding alone could move each element.

That radius is what tells a fault from a comparison, a `floor` or a sort that fell the other way: such an operation is
undecided exactly where its operands lie within their radii of the point at which it jumps. That holds only where the
data moves those operands. Arithmetic on sizes and constants must fall as the source's does, or every call is wrong.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from truefuse.ir import DType, Graph, Node, Op, Value, Var, scalar
from truefuse.ir.control import bind_symbols
from truefuse.ir.graph import MOVEMENT_OPS
from truefuse.ir.interpreter import Interpreter
from truefuse.ir.quantized import is_widening
from truefuse.verify.provenance import Provenances, cone
from truefuse.weights import Parameters

_EPSILON = {DType.F64: 2.0**-50, DType.F32: 2.0**-21, DType.F16: 2.0**-10, DType.BF16: 2.0**-7}
"""The relative error of one operation: the last digit, or four times that where devices use approximations."""

_EXACT = frozenset({"neg", "abs", "max", "min", "where", "floor", "ceil", "trunc", "round", "bitcast"})
_PIECEWISE_MONOTONIC = frozenset({"add", "sub", "mul", "neg", "abs", "max", "min"})


@dataclass(frozen=True)
class Bounded:
    """An array and the radius of each element. None stands for an exact array."""

    array: np.ndarray
    radius: np.ndarray | None = None

    @property
    def real(self) -> np.ndarray:
        return scalar.cast(self.array, DType.F64)

    @property
    def reach(self) -> np.ndarray:
        return np.broadcast_to(0.0, self.array.shape) if self.radius is None else self.radius


@dataclass(frozen=True)
class Recomputer:
    """`ties` leaves the order of equal keys in a sort undecided, as frameworks do. `tails` gives a sigmoid and its
    relatives an absolute error. `settled` allows no other outcome for a decision that no data reaches.
    """

    parameters: Parameters
    symbols: Mapping[Var, int]
    tf32: bool
    ties: bool = False
    tails: bool = False
    settled: bool = True
    provenances: Provenances = field(default_factory=Provenances)

    def __call__(
        self,
        targets: Sequence[Value],
        known: Mapping[Value, np.ndarray],
        bounded: bool = True,
        hosts: Graph | None = None,
    ) -> dict[Value, Bounded]:
        """Every value between `known` and `targets`. Sizes that are not known yet are read as in the graph `hosts`."""
        nodes = cone(targets, known)
        if hosts is not None and nodes:
            readers = [x for x in hosts.nodes if x.op is Op.READ_SIZE and x.serial < nodes[-1].serial]
            needed = cone([x.inputs[0] for x in readers], known)
            nodes = sorted({*nodes, *readers, *needed}, key=lambda node: node.serial)
        given = {value: Bounded(array) for value, array in known.items()}
        with np.errstate(all="ignore"):
            found = self._run(Interpreter(self.parameters, dict(self.symbols)), nodes, given, bounded)
        return {**{value: given[value] for value in targets if value.node.op is Op.INPUT}, **found}

    def _run(
        self, machine: Interpreter, nodes: Iterable[Node], given: Mapping[Value, Bounded], bounded: bool = True
    ) -> dict[Value, Bounded]:
        found: dict[Value, Bounded] = {}
        for node in nodes:
            operands = [given[x] if x in given else found[x] for x in node.inputs]
            arrays = machine.run(node, [x.array for x in operands])
            if not (bounded and arrays):
                radii = [None] * len(arrays)
            elif node.op in (Op.IF, Op.LOOP):
                radii = self._control(machine, node, *operands)
            else:
                radii = [self._radius(machine, node, operands, Bounded(arrays[0])) if arrays[0].size else None]
            for value, array, radius in zip(node.outputs, arrays, radii):
                if radius is not None and self.settled and self.provenances.is_settled(value):
                    radius = None
                if radius is not None:
                    radius = np.broadcast_to(np.where(np.isnan(radius), np.inf, radius), array.shape)
                found[value] = Bounded(array, radius)
        return found

    def _control(self, machine: Interpreter, node: Node, proceed: Bounded, *operands: Bounded) -> list[Any]:
        """Follows the branch that was taken or the trips that were made, unless rounding could have changed which."""

        def call(graph: Graph, arguments: Sequence[Bounded]) -> list[Bounded]:
            inner, given = Interpreter(self.parameters, dict(machine.symbols)), dict(zip(graph.inputs, arguments))
            bind_symbols([x.shape for x in given], [x.array.shape for x in arguments], inner.symbols)
            found = {**given, **self._run(inner, graph.nodes, given)}
            return [found[x] for x in graph.outputs]

        undecided = [np.array(np.inf)] * len(node.outputs)
        if node.op is Op.IF:
            branch = node["then" if proceed.array else "otherwise"]
            return undecided if proceed.reach else [x.radius for x in call(branch, operands)]
        count = node["carried"]
        carried, trips = list(operands[:count]), []
        while proceed.array and not proceed.reach:
            proceed, *results = call(node["body"], [*carried, *operands[count:]])
            carried = results[:count]
            trips.append([x.reach for x in results[count:]])
        rows = list(map(np.stack, zip(*trips))) if trips else [None] * (len(node.outputs) - count)
        return undecided if proceed.reach else [*(x.radius for x in carried), *rows]

    def _radius(self, machine: Interpreter, node: Node, operands: list[Bounded], result: Bounded) -> Any:
        dtype = DType.of(result.array.dtype)
        exact = all(x.radius is None for x in operands)
        if node.op is Op.ELEMENTWISE:
            moved = None if exact else _elementwise(node, operands, result)
            return _add(_add(moved, _rounding(node, operands, result)), _tail(node, operands) if self.tails else None)
        if node.op is Op.ARGSORT:
            return None if exact and not self.ties else _undecided_places(node, operands[0], result)
        if node.op in (Op.MATMUL, Op.CONV) and dtype.is_float:
            return self._contraction(machine, node, operands[0], operands[1], result)
        if node.op is Op.ATTENTION:
            return self._attention(machine, node, *operands)
        if node.op in (Op.REDUCE, Op.SCAN):
            return _accumulation(machine, node, operands[0], result)
        if node.op is Op.SCATTER:
            return _scatter(machine, node, operands, result)
        if exact:
            return None
        if node.op in MOVEMENT_OPS:
            return _on_reals(machine, node, [x.reach for x in operands])
        if node.op is Op.GATHER:
            x, *indices = operands
            moved = _on_reals(machine, node, [x.reach, *(index.array for index in indices)])
            undecided = sum(index.reach for index in indices) > 0
            return np.where(undecided, 2 * np.max(abs(x.real)) + abs(result.real), moved)
        return np.array(np.inf)

    def _operand_error(self, node: Node) -> float:
        dtype = node.inputs[0].dtype
        # Tensor cores keep few bits of a sum of 8-bit floats.
        return _EPSILON[DType.F16 if dtype.is_float8 or (self.tf32 and dtype is DType.F32) else dtype]

    def _contraction(self, machine: Interpreter, node: Node, a: Bounded, b: Bounded, result: Bounded) -> Any:
        # Rounding errors add up as a random walk. The worst case would grow with every layer until it excused anything.
        def walk(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return np.sqrt(_on_reals(machine, node, [x * x, y * y]))

        depth = a.array.shape[-1] if node.op is Op.MATMUL else math.prod(b.array.shape[1:])
        error = 2 * self._operand_error(node) + _EPSILON[node.output.dtype] * math.sqrt(depth)
        radius = error * (2 * walk(a.real, b.real) + abs(result.real))
        radius = _add(radius, None if a.radius is None else 2 * walk(a.radius, b.real))
        return _add(radius, None if b.radius is None else 2 * walk(a.real, b.radius))

    def _attention(self, machine: Interpreter, node: Node, q: Bounded, k: Bounded, v: Bounded, *masks: Bounded) -> Any:
        error = self._operand_error(node)
        moved_q, moved_k = (x.reach + 2 * error * abs(x.real) for x in (q, k))
        shift = np.square(moved_q) @ np.square(k.real).swapaxes(-1, -2)
        shift = np.sqrt(shift + np.square(q.real) @ np.square(moved_k).swapaxes(-1, -2)) * abs(node["scale"])
        for x in masks[:1]:
            # A masked score has no weight, however uncertain it is.
            shift = shift + np.where(x.real > x.real.max(-1, keepdims=True) - 100, x.reach, 0)
        weighed = [
            _on_reals(machine, node, [q.real, k.real, values, *(x.real for x in masks)])
            for values in (abs(v.real), v.reach)
        ]
        return weighed[0] * 2 * (shift.max(-1, keepdims=True) + error) + weighed[1]


def _add(a: Any, b: Any) -> Any:
    if a is None:
        return b
    return a if b is None else a + b


def _on_reals(machine: Interpreter, node: Node, operands: Sequence[np.ndarray], **changes: Any) -> np.ndarray:
    """Runs `node` with a float64 result, and with zero for whatever it would fill in."""
    attrs = {**node.attrs, **changes, "fill": None if node.attrs.get("fill") is None else 0}
    return machine.run(Node(node.op, node.inputs, attrs, [(DType.F64, node.output.shape)]), operands)[0]


def _rounding(node: Node, operands: list[Bounded], result: Bounded) -> Any:
    fn, dtype = node["fn"], node.output.dtype
    if not dtype.is_float or dtype.is_float8 or fn in _EXACT or is_widening(node):
        return None
    size = np.nan_to_num(abs(result.real), posinf=0)
    if fn in ("add", "sub", "mul") and dtype is not DType.F64:
        # Where nothing was rounded, a tie is a true tie, and how it is broken can be checked.
        size = size * (scalar.SCALAR_OPS[fn].numpy(*(x.real for x in operands)) != result.real)
    # Approximations of these functions are accurate in absolute terms, even where the result is near zero.
    absolute = _EPSILON[dtype.wide] if fn in ("log", "log2", "sin", "cos", "tan", "tanh", "erf", "lgamma") else 0.0
    return _EPSILON[dtype] * size + absolute


def _tail(node: Node, operands: list[Bounded]) -> Any:
    """What is lost where a small result is worked out as the difference between 1 and nearly 1."""
    if node["fn"] in ("expm1", "log1p") or _divides_by_exponential(node):
        return _EPSILON[DType.F32] * (np.nan_to_num(abs(operands[0].real), posinf=0) if node["fn"] == "div" else 1.0)
    return None


def _divides_by_exponential(node: Node) -> bool:
    """As `x / (1 + exp(y))` does, in a sigmoid and in what is gated by one."""
    divisor = node.inputs[-1].node
    is_sum = node["fn"] == "div" and divisor.attrs.get("fn") == "add"
    return is_sum and any(x.node.attrs.get("fn") == "exp" for x in divisor.inputs)


def _elementwise(node: Node, operands: list[Bounded], result: Bounded) -> Any:
    fn, dtype = node["fn"], node.inputs[-1].dtype
    if fn == "where":
        condition, a, b = operands
        either = abs(a.real - b.real) + a.reach + b.reach
        return np.where(condition.reach > 0, either, np.where(condition.array, a.reach, b.reach))
    reach = sum(x.reach for x in operands)
    if fn == "cast":
        x, to = operands[0].real, node.output.dtype
        if to is DType.BOOL:
            return ((abs(x) <= reach) & (reach > 0)) * 1.0
        if to.is_float8 and dtype is not to:
            ends = (scalar.cast(np.clip(x + side * reach, -to.largest, to.largest), to) for side in (1, -1))
            return np.maximum(*(abs(scalar.cast(end, DType.F64) - result.real) for end in ends))
        return reach if to.is_float else np.trunc(x + reach) - np.trunc(x - reach)
    if fn != "bitcast" and scalar.SCALAR_OPS[fn].compares:
        if node.inputs[0] is node.inputs[1]:
            return None
        gap = abs(operands[0].real - operands[1].real)
        undecided = (gap <= reach) & (reach > 0)
        # However the values round, the greatest of them equals their maximum.
        return (undecided & (gap > 0) if _meets_own_extreme(node) else undecided) * 1.0
    if dtype is DType.BOOL:
        return np.minimum(reach, 1)
    if fn == "bitcast" or not (dtype.is_float or fn in _PIECEWISE_MONOTONIC):
        return np.where(reach > 0, np.inf, 0)
    if fn in ("sin", "cos"):
        return np.minimum(reach, 2)
    function = scalar.SCALAR_OPS[fn].numpy
    centre, radius = function(*(x.real for x in operands)), np.array(0.0)
    limits = [[x.real] if x.radius is None else [x.real - x.radius, x.real + x.radius] for x in operands]
    for corner in itertools.product(*limits):
        moved = function(*map(np.asarray, corner))
        radius = np.maximum(radius, np.where(moved == centre, 0, abs(moved - centre)))
    return np.where(reach > 0, np.maximum(radius, _jump(fn, *operands)), 0)


def _jump(fn: str, x: Bounded, y: Bounded | None = None) -> Any:
    """How far a function leaps between the ends of its operands' ranges, where those ends alone may not show it."""
    if fn == "tan":
        return np.where(abs(np.cos(x.real)) <= x.reach, np.inf, 0)
    if fn == "div" and y:
        return np.where(abs(y.real) < y.reach, np.inf, 0)
    if fn == "rem" and y:
        turns = abs(x.real / y.real)
        return np.where(abs(turns - np.rint(turns)) * abs(y.real) <= x.reach + turns * y.reach, abs(y.real), 0)
    return 0


def _meets_own_extreme(node: Node) -> bool:
    for x, other in (node.inputs, node.inputs[::-1]):
        while other.node.op in (Op.VIEW, Op.RESHAPE):
            other = other.node.inputs[0]
        if other.node.op is Op.REDUCE and other.node["combine"] in ("max", "min") and other.node.inputs[0] is x:
            return True
    return False


def _accumulation(machine: Interpreter, node: Node, x: Bounded, result: Bounded) -> Any:
    combine, dtype = node["combine"], node.output.dtype

    def over(array: np.ndarray, how: str = "add") -> np.ndarray:
        return _on_reals(machine, node, [array], combine=how)

    if combine in ("max", "min"):
        if x.radius is None:
            return None
        return np.maximum(*(abs(over(x.real + sign * x.radius, combine) - result.real) for sign in (1, -1)))
    if not dtype.is_float:
        return None if x.radius is None else np.where(over(x.radius) > 0, np.inf, 0)
    reach = x.reach + 2 * _EPSILON[dtype.wide] * abs(x.real)
    own = _EPSILON[dtype] * abs(result.real)
    if combine == "mul":
        return over(abs(x.real) + reach, "mul") - abs(result.real) + 2 * own
    if combine == "spread":
        return over(reach * (2 * abs(x.real - x.real.mean(node["axes"], keepdims=True)) + reach)) + 4 * own
    return over(reach) + own


def _scatter(machine: Interpreter, node: Node, operands: list[Bounded], result: Bounded) -> Any:
    x, updates, *indices = operands
    if any(index.reach.any() for index in indices):
        return np.array(np.inf)

    def landed(start: float, values: np.ndarray, how: str) -> np.ndarray:
        base = np.full(x.array.shape, start)
        return _on_reals(machine, node, [base, values, *(index.array for index in indices)], combine=how)

    radius = x.reach + landed(0.0, updates.reach, "add")
    if node["combine"] == "set":
        # Any one of several updates to a position may win.
        return radius + np.maximum(landed(-np.inf, updates.real, "max") - landed(np.inf, updates.real, "min"), 0)
    if node.output.dtype.is_float:
        size = abs(result.real) + landed(0.0, abs(updates.real), "add")
        return radius + 2 * _EPSILON[node.output.dtype] * size
    return radius


def _undecided_places(node: Node, keys: Bounded, result: Bounded) -> Any:
    """Places in a sort whose key cannot be told from the one before or after it."""
    real, reach = (np.moveaxis(x, node["axis"], -1) for x in (keys.real, keys.reach))
    order = np.argsort(real, -1)[..., :: -1 if node["descending"] else 1]
    real, reach = (np.take_along_axis(x, order, -1) for x in (real, reach))
    close = ~(abs(np.diff(real)) > reach[..., 1:] + reach[..., :-1])
    edge = np.zeros((*close.shape[:-1], 1), bool)
    undecided = np.concatenate([edge, close], -1) | np.concatenate([close, edge], -1)
    kept = undecided[..., : result.array.shape[node["axis"]]]
    return np.moveaxis(kept, -1, node["axis"]) * float(real.shape[-1])
