"""The index algebra against plain integers, on seeded random formulas."""

import itertools
import json
import math
import operator
import os
import pickle
import random

import numpy as np
import pytest

from truefuse.ir import sym

ROUNDS = int(os.environ.get("TRUEFUSE_SYM_ROUNDS", "250"))

N, M, K = sym.symbol("n"), sym.symbol("m", 1, 9), sym.symbol("k", 2)
SYMBOLS = (N, M, K)
INDICES = tuple(sym.loop_var(f"v{i}", extent) for i, extent in enumerate([4, 6, 35, M, K * 2, M * K, N + 1]))


OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (sym.floordiv, operator.floordiv),
    "%": (sym.mod, operator.mod),
    "min": (sym.minimum, min),
    "max": (sym.maximum, max),
}


def formula(rng, depth, leaves=SYMBOLS + INDICES):
    """A tree of (operation, left, right), weighted towards what reshapes, slices and windows make."""
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(leaves) if rng.random() < 0.8 else rng.randint(-7, 12)
    name = rng.choice(["+", "+", "+", "-", "*", "*", "//", "//", "%", "%", "min", "max"])
    left = formula(rng, depth - 1, leaves)
    if name not in ("*", "//", "%"):
        return name, left, formula(rng, depth - 1, leaves)
    if rng.random() < 0.7:
        return name, left, rng.choice([2, 2, 3, 4, 4, 6, 8, 12, 24, 35, 1, -1, -2, -3])
    return name, left, formula(rng, rng.randint(0, 1), SYMBOLS)


def symbolic(tree):
    return OPERATIONS[tree[0]][0](symbolic(tree[1]), symbolic(tree[2])) if isinstance(tree, tuple) else tree


def plain(tree, values):
    if not isinstance(tree, tuple):
        return values.get(tree, tree)
    return OPERATIONS[tree[0]][1](plain(tree[1], values), plain(tree[2], values))


def points(rng, *trees, count=25):
    """Values for all variables, often at the ends of their ranges, each with the value of every tree there."""
    for _ in range(count):
        values = {s: rng.choice([s.lo, s.lo + 1, rng.randint(s.lo, min(s.hi, 40)), min(s.hi, 1000)]) for s in SYMBOLS}
        for index in INDICES:
            last = sym.evaluate(index.extent, values) - 1
            values[index] = rng.choice([0, last, rng.randint(0, last)])
        try:
            yield values, *(plain(tree, values) for tree in trees)
        except ZeroDivisionError:
            continue


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


@pytest.mark.parametrize("depth", [2, 3, 5])
def test_simplifying_keeps_the_value_within_the_bounds(rng, depth):
    for _ in range(ROUNDS):
        tree = formula(rng, depth)
        size = symbolic(tree)
        (lo, hi), joined, divisor = sym.bounds(size), sym.recombine(size), sym.divisor(size)
        for values, expected in points(rng, tree):
            assert sym.evaluate(size, values) == expected, (tree, size, values)
            assert sym.evaluate(joined, values) == expected, (size, joined, values)
            assert lo <= expected <= hi, (size, values)
            assert math.gcd(expected, divisor) == divisor


def test_what_always_le_proves_is_true(rng):
    proved = 0
    for _ in range(ROUNDS * 2):
        a, b = formula(rng, rng.randint(1, 4)), formula(rng, rng.randint(0, 2))
        samples = list(points(rng, a, b))
        # The tightest claim that the samples refute, which is where an off-by-one would show.
        worst = max((x - y for _, x, y in samples), default=None)
        if worst is not None:
            assert not sym.always_le(symbolic(a), symbolic(b) + worst - 1), (a, b, worst)
            proved += sym.always_le(symbolic(a), symbolic(b) + worst)
    assert proved > ROUNDS // 10


def test_substituting_equals_evaluating_the_replacements_first(rng):
    for _ in range(ROUNDS):
        tree = formula(rng, 3)
        replaced = rng.sample(INDICES, 3)
        # A replacement must stay inside the range of the index that it stands for.
        inner = [("%", formula(rng, 2), index.extent) for index in replaced]
        size = sym.substitute(symbolic(tree), dict(zip(replaced, map(symbolic, inner))))
        for values, _ in points(rng, tree, count=10):
            try:
                moved = {i: plain(part[1], values) % sym.evaluate(i.extent, values) for i, part in zip(replaced, inner)}
                expected = plain(tree, values | moved)
            except ZeroDivisionError:
                continue
            assert sym.evaluate(size, values) == expected, (tree, inner, values)


def test_substituting_every_variable_gives_an_integer(rng):
    for _ in range(ROUNDS):
        tree = formula(rng, 4)
        for values, expected in points(rng, tree, count=3):
            assert sym.substitute(symbolic(tree), values) == expected, (tree, values)


def test_substitution_is_simultaneous():
    assert sym.substitute(N - 2 * K, {N: K, K: N}) == K - 2 * N


def test_arrays_evaluate_like_integers(rng):
    for _ in range(ROUNDS // 2):
        tree = formula(rng, 3)
        samples = [sample for sample in points(rng, tree, count=8) if max(sample[0].values()) < 1000]
        columns = {var: np.array([values[var] for values, _ in samples], np.int64) for var in SYMBOLS + INDICES}
        assert (sym.evaluate(symbolic(tree), columns) == np.array([value for _, value in samples])).all()


def test_coefficient_is_the_step_between_neighbours(rng):
    linear = 0
    for _ in range(ROUNDS):
        tree, var = formula(rng, 3), rng.choice(INDICES)
        size = symbolic(tree)
        if (slope := sym.coefficient_of(size, var)) is not None:
            linear += slope != 0
            for values, expected in points(rng, tree, count=5):
                start = sym.evaluate(size, values | {var: 0})
                assert start + sym.evaluate(slope, values) * values[var] == expected
    assert linear


def test_sizes_survive_json_and_pickle(rng):
    for _ in range(ROUNDS):
        size = symbolic(formula(rng, 4))
        assert sym.from_json(json.loads(json.dumps(sym.to_json(size)))) == size
        assert pickle.loads(pickle.dumps(size)) == size


@pytest.mark.parametrize("data", [None, "n", 1.5, [], ["symbol", "n"], ["Pow", 1, 2], ["index", 3, 4]])
def test_other_json_is_refused(data):
    with pytest.raises(ValueError, match="not a size"):
        sym.from_json(data)


def regroup(rng, factors):
    """A shape whose sizes multiply to the same as `factors`, with some axes of size 1."""
    factors = rng.sample(factors, len(factors)) if rng.random() < 0.5 else factors
    cuts = sorted(rng.choices(range(len(factors) + 1), k=rng.randint(0, 4)))
    return [sym.product(factors[start:stop]) for start, stop in itertools.pairwise([0, *cuts, len(factors)])]


def test_a_chain_of_reshapes_and_transposes_reads_what_numpy_reads(rng):
    for _ in range(ROUNDS):
        factors = rng.choices([2, 2, 3, 4, 5, M, K, N, M + 1], k=rng.randint(1, 4))
        values = {N: rng.randint(1, 3), M: rng.randint(1, 3), K: rng.randint(2, 4)}
        shape = first = regroup(rng, factors)
        array = np.arange(sym.evaluate(sym.product(factors), values))
        steps = []
        for _ in range(rng.randint(1, 3)):
            target = regroup(rng, factors)
            perm = rng.sample(range(len(target)), len(target))
            array = array.reshape([sym.evaluate(size, values) for size in target]).transpose(perm)
            steps.append((shape, target, perm))
            shape = [target[axis] for axis in perm]
        index = variables = sym.indices("i", shape)
        for before, target, perm in reversed(steps):
            index = sym.reshape_index([index[perm.index(axis)] for axis in range(len(perm))], target, before)
        grid = dict(zip(variables, np.indices(array.shape, sparse=True)))
        assert (sym.evaluate(sym.flatten(index, first), values | grid) == array).all(), steps
        for part, size in zip(index, first, strict=True):
            assert np.all(sym.evaluate(part, values | grid) < sym.evaluate(size, values))


@pytest.mark.parametrize("shape", [(2, 3, 4), (1, 5, 1, 7), (N, 3, 4), (2, M, K), (N, M, K), (8, N, 1)])
def test_flattening_undoes_unflattening_without_a_division(shape):
    flat = sym.loop_var("flat", sym.product(shape))
    assert sym.flatten(sym.unflatten(flat, shape), shape) == flat


@pytest.mark.parametrize("shape", [(2, 3, 4), (N, 3, 4), (2, M, K), (N, M, K)])
def test_unflattening_undoes_flattening(shape):
    index = sym.indices("i", shape)
    assert sym.unflatten(sym.flatten(index, shape), shape) == index


def test_the_facts_that_kernels_rely_on_are_proved():
    i = sym.loop_var("i", N)
    half = sym.loop_var("half", N // 2)
    assert sym.in_range(N - 1 - i, N)
    assert sym.in_range(2 * half + 1, N)
    assert not sym.in_range(2 * half + 2, N)
    assert sym.in_range(i * K + sym.loop_var("j", K), N * K)
    assert sym.always_le(sym.minimum(N, 4), N)
    assert sym.clamp(i, 0, N) == i


def test_dense_strides_match_numpy(rng):
    for _ in range(50):
        shape = [rng.randint(2, 5) for _ in range(rng.randint(0, 4))]
        order = rng.sample(range(len(shape)), len(shape))
        array = np.empty([shape[axis] for axis in order], np.uint8).transpose(np.argsort(order).astype(int))
        assert sym.dense_strides(shape, order) == array.strides


def test_ceildiv_rounds_up():
    for a, b in itertools.product(range(-9, 10), range(1, 5)):
        assert sym.evaluate(sym.ceildiv(N - 9, b), {N: a + 9}) == math.ceil(a / b)


def test_a_symbolic_size_has_no_truth_value_and_no_order():
    with pytest.raises(TypeError, match="symbolic"):
        bool(N)
    with pytest.raises(TypeError):
        sorted([N, K])


def test_hints_stay_inside_the_range():
    assert sym.hint(sym.symbol("s", 1, 4) * 3 + sym.symbol("t", hint=100)) == 112


def test_dividing_by_an_empty_size_does_not_fail():
    assert N * K // N == K
    assert sym.evaluate(K // N + K % N, {K: 5, N: 0}) == 0
