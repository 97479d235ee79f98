"""The tracer, the validator and the printer."""

import dataclasses

import numpy as np
import pytest

from truefuse.errors import GraphError
from truefuse.ir import DType, Graph, Op, Source, Tracer, coming_from, interpret, primitives, sym, validate
from truefuse.ir.graph import emit

N = sym.symbol("n")


def small_graph():
    with Tracer() as tracer:
        x = tracer.input("x", DType.F32, (N, 3))
        with coming_from(Source("scale", "aten.mul", "model.py:7")):
            doubled = x * 2.0
        return tracer.finish([primitives.reduce(doubled, "add", [1])], ["y"])


def test_a_repeated_operation_is_recorded_once_and_unused_ones_are_dropped():
    with Tracer() as tracer:
        x = tracer.input("x", DType.F32, (4,))
        assert x + x is x + x
        primitives.elementwise("exp", x)
        graph = tracer.finish([x + x])
    assert [node["fn"] for node in graph.nodes] == ["add"]


def test_the_two_zeros_are_different_constants():
    with Tracer() as tracer:
        graph = tracer.finish([primitives.full((), zero, DType.F32) for zero in (0.0, -0.0)])
    assert [bool(np.signbit(zero)) for zero in interpret(graph)] == [False, True]


def test_a_check_stays_although_nothing_reads_it():
    with Tracer() as tracer:
        x = tracer.input("x", DType.I64, (4,))
        primitives.check(x > 0, "x must be positive")
        assert Op.CHECK in [node.op for node in tracer.finish([x]).nodes]


def test_users_are_listed_once_for_each_operand():
    with Tracer() as tracer:
        x = tracer.input("x", DType.F32, (4,))
        square = x * x
        assert tracer.finish([square]).users() == {x: [square.node] * 2, square: []}


def test_graph_of_finds_what_the_outputs_need():
    graph = small_graph()
    found = Graph.of(graph.outputs)
    assert (found.inputs, found.nodes) == (graph.inputs, graph.nodes)


def test_the_printer_shows_types_attributes_and_sources():
    assert str(small_graph()).splitlines() == [
        "graph(x: f32[n, 3]):",
        "  %2: f32[n, 3] = mul(x, 2.0)  # scale (aten.mul)",
        "  %3: f32[n, 1] = reduce(%2, combine=add, axes=(1,))",
        "  return y=%3",
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: {"nodes": graph.nodes[::-1]}, "not computed before it"),
        (lambda graph: {"nodes": graph.nodes[:-1]}, "does not compute"),
        (lambda graph: {"inputs": ()}, "nothing determines"),
        (lambda graph: {"outputs": graph.outputs * 2, "output_names": ("y", "y")}, "its own name"),
    ],
)
def test_the_validator_finds_damage(damage, message):
    graph = small_graph()
    validate(graph)
    with pytest.raises(GraphError, match=message):
        validate(dataclasses.replace(graph, **damage(graph)))


def test_the_validator_names_the_source_of_mismatched_operands():
    with Tracer() as tracer, coming_from(Source("sum", "Add")):
        x, y = tracer.input("x", DType.F32, (2,)), tracer.input("y", DType.F32, (3,))
        graph = tracer.finish([emit(Op.ELEMENTWISE, [x, y], [(DType.F32, (2,))], fn="add").output])
    with pytest.raises(GraphError, match=r"sum \(Add\).*different shapes"):
        validate(graph)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x, i: x + i,
        lambda x, i: primitives.elementwise("add", i, 0.5),
        lambda x, i: primitives.elementwise("frobnicate", x),
        lambda x, i: primitives.elementwise("where", x, x, x),
        lambda x, i: primitives.reshape(x, (5,)),
        lambda x, i: primitives.transpose(x, (0, 0)),
        lambda x, i: primitives.broadcast_to(x, (2, 4)),
        lambda x, i: primitives.concat([x, i], 0),
        lambda x, i: primitives.gather(x, [i]),
        lambda x, i: primitives.gather(x, [x, x]),
        lambda x, i: primitives.scatter(x, [i, i], x, "median"),
        lambda x, i: primitives.reduce(x, "add", [2]),
        lambda x, i: primitives.argsort(x, 0, count=3),
        lambda x, i: primitives.matmul(x, x),
        lambda x, i: primitives.bitcast(x, DType.I64),
        lambda x, i: primitives.check(x, "not a condition"),
        lambda x, i: primitives.full((-1,), 0, DType.F32),
    ],
)
def test_primitives_refuse_operands_that_do_not_fit(misuse):
    with Tracer() as tracer:
        x, i = tracer.input("x", DType.F32, (2, 3)), tracer.input("i", DType.I64, (2, 3))
        with pytest.raises(GraphError):
            misuse(x, i)
