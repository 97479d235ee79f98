"""Branches, loops and sizes read from data, run by the interpreter."""

import numpy as np
import pytest

from truefuse.errors import GraphError, InputError
from truefuse.ir import SEED, DType, Tracer, control, interpret, primitives, sym, validate

N = sym.symbol("n")


def traced(function, *types):
    """`function` as a validated graph, wrapped to run on arrays."""
    with Tracer() as tracer:
        inputs = [tracer.input(f"x{i}", dtype, shape) for i, (dtype, shape) in enumerate(types)]
        graph = tracer.finish(function(*inputs))
    validate(graph)

    def run(*arrays):
        return interpret(graph, [np.asarray(a, x.dtype.numpy) for a, x in zip(arrays, graph.inputs, strict=True)])

    run.graph = graph
    return run


def prefix(x, count):
    return primitives.view(x, (count,), lambda i: [i])


def test_branches_capture_values_and_may_differ_in_size():
    def function(flag, x):
        shifted = x + 1
        (y,) = control.cond(flag, lambda: [primitives.concat([x, shifted], 0)], lambda: [shifted * 2])
        return [y + primitives.iota(y.shape, lambda i: i)]

    run = traced(function, (DType.BOOL, ()), (DType.I64, (N,)))
    assert run(True, [5, 7])[0].tolist() == [5, 8, 8, 11]
    assert run(False, [5, 7])[0].tolist() == [12, 17]
    assert "then = graph(" in str(run.graph)


def test_a_size_read_inside_a_branch_does_not_leak_out():
    def function(flag, count, x):
        return control.cond(flag, *[lambda: [prefix(x, control.read_size(count, 0, 4))]] * 2)

    run = traced(function, (DType.BOOL, ()), (DType.I32, (1,)), (DType.F32, (4,)))
    assert run(False, [3], [9, 8, 7, 6])[0].tolist() == [9, 8, 7]


def test_branches_must_agree_in_type():
    with pytest.raises(GraphError, match="different types"):
        traced(
            lambda flag: control.cond(flag, lambda: [flag], lambda: [primitives.cast(flag, DType.F32)]),
            (DType.BOOL, ()),
        )


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_a_loop_grows_what_it_carries_and_stacks_its_rows(trips):
    def function(limit, x):
        def body(step, grown):
            return step + 1 < limit, [step + 1, primitives.concat([grown, x * step], 0)], [x + step]

        (_, grown), (rows,) = control.loop(limit > 0, [primitives.full((), 0, DType.I64), x], body)
        return [grown, rows]

    x = np.array([2, 5])
    grown, rows = traced(function, (DType.I64, ()), (DType.I64, (2,)))(trips, x)
    assert grown.tolist() == np.concatenate([x, *(x * step for step in range(trips))]).tolist()
    assert rows.shape == (trips, 2)
    assert rows.tolist() == [(x + step).tolist() for step in range(trips)]


def test_nested_loops_reach_the_outermost_values():
    def function(limit):
        zero = primitives.full((), 0, DType.I64)

        def outer(i, total):
            (_, total), _ = control.loop(limit > 0, [zero, total], lambda j, t: (j + 1 < limit, [j + 1, t + i * j], []))
            return i + 1 < limit, [i + 1, total], []

        return control.loop(limit > 0, [zero, zero], outer)[0][1:]

    assert traced(function, (DType.I64, ()))(4)[0] == 36


def test_a_loop_body_may_not_change_a_type():
    with pytest.raises(GraphError, match="turns"):
        traced(lambda x: control.loop(x, [x], lambda y: (y, [primitives.cast(y, DType.I32)], []))[0], (DType.BOOL, ()))


def test_random_keys_differ_between_uses_trips_and_calls():
    def function(limit):
        def body(step):
            return step + 1 < limit, [step + 1], [control.random_key(), control.random_key()]

        return [control.random_key(), *control.loop(limit > 0, [limit * 0], body)[1]]

    run = traced(function, (DType.I64, ()))
    assert run.graph.input_names == ("x0", SEED)
    keys = [int(key) for seed in (1, 1000) for output in run(3, seed) for key in output.ravel()]
    assert len(set(keys)) == len(keys) == 14


def test_a_size_from_data_is_checked_against_its_range():
    run = traced(lambda count, x: [prefix(x, control.read_size(count, 1, 3))], (DType.I64, ()), (DType.F32, (3,)))
    assert run(2, [4, 5, 6])[0].tolist() == [4, 5]
    with pytest.raises(InputError, match=r"is 4, outside \[1, 3\]"):
        run(4, [4, 5, 6])


def test_an_assumption_fails_while_tracing_if_it_can_and_otherwise_in_the_call():
    def function(x):
        control.assume_le(2, x.shape[0], "x is too short")
        return [prefix(x, 2)]

    with pytest.raises(GraphError, match="too short"):
        traced(function, (DType.F32, (1,)))
    run = traced(function, (DType.F32, (N,)))
    assert run([1, 2, 3])[0].tolist() == [1, 2]
    with pytest.raises(InputError, match="too short"):
        run([1])


def test_symbols_are_solved_from_derived_sizes_in_any_order():
    m, known = sym.symbol("m"), {}
    control.bind_symbols([(N * m + 1,), (2 * N + 3, 7)], [(21,), (11, 7)], known)
    assert known == {N: 4, m: 5}
    with pytest.raises(InputError, match="cannot be worked out"):
        control.bind_symbols([(N // 2,)], [(3,)], {})
