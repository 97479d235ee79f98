"""The primitives that the host runs: sizes read from data, assumptions about sizes, branches and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from truefuse.errors import GraphError, InputError
from truefuse.ir import primitives, sym
from truefuse.ir.dtype import DType
from truefuse.ir.graph import SEED, Graph, Op, Tracer, Value, coming_from, current_tracer, emit
from truefuse.ir.sym import Shape, Size, Var

_GOLDEN = 0x9E3779B97F4A7C15


def read_size(x: Value, lo: int = 0, hi: float = math.inf, hint: int | None = None) -> Size:
    """The one element of the integer tensor `x`, as a symbol. The call fails if it lies outside [lo, hi]."""
    if x.size != 1 or x.dtype.is_float:
        raise GraphError(f"a size must come from one integer, not from {x}")
    if x.node.op is Op.FULL:
        return int(x.node["value"])
    tracer = current_tracer()
    # One symbol for one number: the host reads it once, and the shapes made from it agree.
    if (x, lo, hi) not in tracer.sizes_read:
        tracer.sizes_read[x, lo, hi] = symbol = tracer.fresh_symbol(lo, hi, hint)
        emit(Op.READ_SIZE, [primitives.reshape(primitives.cast(x, DType.I64), ())], [], symbol=symbol)
    return tracer.sizes_read[x, lo, hi]


def assume_le(a: Size, b: Size, message: str) -> None:
    """Makes the call fail with `message`, before any kernel that follows, unless a <= b."""
    if sym.is_static(b - a) and not sym.always_le(a, b):
        raise GraphError(message)
    if not sym.always_le(a, b):
        emit(Op.ASSUME, [], [], nonnegative=b - a, message=message)


def assume_equal(a: Size, b: Size, message: str) -> None:
    assume_le(a, b, message)
    assume_le(b, a, message)


def random_key() -> Value:
    """An int64 scalar that differs between calls of the engine, uses of this function and trips round a loop."""
    tracer = current_tracer()
    scope = tracer
    while scope.seed is None and scope.parent is not None:
        scope = scope.parent
    if scope.seed is None:
        scope.seed = scope.input(SEED, DType.I64, ())
    return (scope.seed + tracer.count("random")) * _GOLDEN


def cond(
    predicate: Value, if_true: Callable[[], Sequence[Value]], if_false: Callable[[], Sequence[Value]]
) -> tuple[Value, ...]:
    """Runs one branch. The branches may use any value in scope, and where their sizes differ the result has a symbol.

    The node's operands are the predicate and then what the branches captured, which are both graphs' inputs.
    """
    outer = current_tracer()
    traced = []
    for branch in (if_true, if_false):
        with Tracer(outer) as tracer:
            traced.append(tracer.finish(list(branch())))
    first, second = (graph.outputs for graph in traced)
    if [(x.dtype, x.ndim) for x in first] != [(x.dtype, x.ndim) for x in second]:
        raise GraphError(f"the branches give different types: {list(first)} and {list(second)}")
    captured = _captures(*traced)
    local = _bound_inside(*traced)
    types = [
        (x.dtype, tuple(_either(a, b, local, outer) for a, b in zip(x.shape, y.shape))) for x, y in zip(first, second)
    ]
    then, otherwise = (_close(graph, captured) for graph in traced)
    return emit(Op.IF, [_flag(predicate), *captured], types, then=then, otherwise=otherwise).outputs


def loop(
    proceed: Value, carried: Sequence[Value], body: Callable[..., tuple[Value, Sequence[Value], Sequence[Value]]]
) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Runs `proceed, carried, rows = body(*carried)` while `proceed`, and gives the last carried values and the rows.

    Each of the rows is stacked over the trips along a new first axis. A carried size that the body changes becomes a
    symbol, and the body is traced again. The node's operands are `proceed`, the carried values and the captured ones.
    Its graph takes all but the first of those, and gives `proceed`, the carried values and the rows.
    """
    outer = current_tracer()
    shapes = [x.shape for x in carried]
    while True:
        with Tracer(outer) as tracer:
            formals = [tracer.input(f"carried{i}", x.dtype, shape) for i, (x, shape) in enumerate(zip(carried, shapes))]
            tracer.seed = seed = Tracer().input("seed", DType.I64, ())
            again, updated, rows = body(*formals)
            graph = tracer.finish([_flag(again), *updated, *rows])
        if [(x.dtype, x.ndim) for x in updated] != [(x.dtype, x.ndim) for x in carried]:
            raise GraphError(f"the loop body turns {list(carried)} into {list(updated)}")
        loosened = [
            tuple(_either(a, b, frozenset(), outer) if a == first else a for first, a, b in zip(x.shape, old, y.shape))
            for x, old, y in zip(carried, shapes, updated)
        ]
        if loosened == shapes:
            break
        shapes = loosened
    if seed in _captures(graph):
        return _loop_with_seed(proceed, carried, body)
    local = _bound_inside(graph) | {
        size for x, shape in zip(carried, shapes) for first, size in zip(x.shape, shape) if size != first
    }
    trips = outer.fresh_symbol()
    types = [(x.dtype, tuple(_either(size, size, local, outer) for size in x.shape)) for x in (*formals, *rows)]
    types[len(carried) :] = [(dtype, (trips, *shape)) for dtype, shape in types[len(carried) :]]
    captured = _captures(graph)
    node = emit(
        Op.LOOP, [_flag(proceed), *carried, *captured], types, body=_close(graph, captured), carried=len(shapes)
    )
    return node.outputs[: len(carried)], node.outputs[len(carried) :]


def bind_symbols(patterns: Sequence[Shape], shapes: Sequence[Sequence[int]], known: dict[Var, int]) -> None:
    """Adds to `known` each symbol that a size of the form `a * symbol + b` in `patterns` determines from `shapes`."""
    pending = [
        (p, n) for pattern, shape in zip(patterns, shapes) for p, n in zip(pattern, shape) if not sym.is_static(p)
    ]
    while pending := [(p, n) for p, n in pending if not sym.variables(p) <= known.keys()]:
        before = len(known)
        for pattern, size in pending:
            unknown = list(sym.variables(pattern) - known.keys())
            if len(unknown) == 1 and (slope := sym.coefficient_of(pattern, unknown[0])) is not None:
                rest = sym.evaluate(pattern, {**known, unknown[0]: 0})
                known[unknown[0]] = (int(size) - rest) // (sym.evaluate(slope, known) or 1)
        if len(known) == before:
            raise InputError(f"the size {pending[0][0]} cannot be worked out from the shapes of the inputs")


def check_range(symbol: Var, value: int) -> int:
    if not symbol.lo <= value <= symbol.hi:
        raise InputError(f"a size computed from the data is {value}, outside [{symbol.lo}, {symbol.hi}]")
    return value


def _loop_with_seed(proceed: Value, carried: Sequence[Value], body: Callable[..., Any]) -> Any:
    """A body that draws random numbers carries its own seed, so that each trip draws new ones."""

    def seeded(seed: Value, *values: Value) -> tuple[Value, Sequence[Value], Sequence[Value]]:
        current_tracer().seed = seed
        again, updated, rows = body(*values)
        return again, [seed + (1 << 32), *updated], rows

    finals, rows = loop(proceed, [random_key(), *carried], seeded)
    return finals[1:], rows


def _flag(x: Value) -> Value:
    return primitives.reshape(primitives.cast(x, DType.BOOL), ())


def _either(a: Size, b: Size, local: frozenset[Any], tracer: Tracer) -> Size:
    if a == b and local.isdisjoint(sym.variables(a)):
        return a
    return tracer.fresh_symbol(hint=max(sym.hint(a), sym.hint(b)))


def _bound_inside(*graphs: Graph) -> frozenset[Var]:
    """The symbols that have a value only while one of `graphs` runs."""
    bound: set[Var] = set()
    for node in (node for graph in graphs for node in graph.nodes):
        if node.op is Op.READ_SIZE:
            bound.add(node["symbol"])
        elif node.op in (Op.IF, Op.LOOP):
            bound |= sym.symbols(*(size for value in node.outputs for size in value.shape))
    return frozenset(bound)


def _captures(*graphs: Graph) -> list[Value]:
    found: dict[Value, None] = {}
    for graph in graphs:
        own = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
        used = (*(value for node in graph.nodes for value in node.inputs), *graph.outputs)
        found.update((value, None) for value in used if value not in own)
    return [value for value in found if not _is_literal(value)]


def _is_literal(value: Value) -> bool:
    return value.node.op in (Op.PARAMETER, Op.CONSTANT, Op.FULL, Op.IOTA)


def _close(graph: Graph, captured: Sequence[Value]) -> Graph:
    """`graph`, with `captured` as further inputs. Literals are copied in, so that they still fold and pack."""
    with Tracer() as tracer:
        formals = (*graph.inputs, *captured)
        new: dict[Value, Value] = {x: tracer.input(f"arg{i}", x.dtype, x.shape) for i, x in enumerate(formals)}
        for node in graph.nodes:
            with coming_from(node.source):
                for old, copy in zip(node.outputs, node.clone([_inside(x, new) for x in node.inputs]).outputs):
                    new[old] = copy
        return tracer.finish([_inside(x, new) for x in graph.outputs])


def _inside(value: Value, new: Mapping[Value, Value]) -> Value:
    return new[value] if value in new else value.node.clone([]).output
