"""The folded epilogue of a product of levels, against the interpreter on the graph as it was."""

import numpy as np
import pytest

from tests.cpu.harness import normal, trace
from truefuse import ops
from truefuse.ir import DType, Op, interpret, primitives, sym, validate
from truefuse.passes import simplify
from truefuse.passes.affine import fold_affine
from truefuse.passes.quantized import multiply_bytes
from truefuse.passes.rewrite import to_fixed_point

F16, F32 = DType.F16, DType.F32
WIDTH = 32


def half(x):
    return ops.cast(x, F16)


def chain(y, other, skip, a, b):
    return [(y * a + b) * 0.5 - a]


def subtraction(y, other, skip, a, b):
    return [(b - y * a) * 3 - (skip - a) * b]


def two_products(y, other, skip, a, b):
    return [(y * a + b) - (other * b + a) * 2 + skip]


def limits(y, other, skip, a, b):
    return [ops.minimum(ops.maximum(y * a + b, 0) * b - skip, 0.5) * -2]


def outputs_in_the_middle(y, other, skip, a, b):
    first = y * a + b
    second = half(first * b + skip)
    return [first, second, ops.widen(second) * a + 1]


def read_twice(y, other, skip, a, b):
    z = y * a + b
    return [(z + z) * b + z * z, z * 2 + skip, other - skip * a]


def halves(y, other, skip, a, b):
    return [ops.maximum(half(ops.widen(half(y)) * a + b) + half(skip), 0)]


def flipped_bits(y, other, skip, a, b):
    """It looks like levels that are stored with the other sign."""
    bits = primitives.bitcast(half(skip), DType.I16) ^ 128
    return [y * a + ops.widen(primitives.bitcast(bits, F16))]


def random_steps(seed):
    def steps(y, other, skip, a, b):
        random, values = np.random.default_rng(seed), [other, skip, y]
        for _ in range(10):
            x, z = values[-1], [*values, a, b, 0.75, -2][random.integers(len(values) + 4)]
            choices = [x + z, x - z, z - x, x * [a, b, -0.5][random.integers(3)], ops.maximum(x, -1), ops.tanh(x)]
            values.append(choices[random.integers(len(choices))])
        return [values[-1], values[random.integers(3, 12)]]

    return steps


def graphs(epilogue, rows):
    def program(x, first, second, scales, a, b):
        skip = ops.dequantize(ops.maximum(x, 1), ops.full((), 0.01, F32), ops.full((), 100, DType.U8))
        return epilogue(*(ops.matmul(skip, ops.dequantize(w, scales)) for w in (first, second)), skip, a, b)

    random = np.random.default_rng(0)
    x = random.integers(256, size=(7, WIDTH)).astype(np.uint8)
    weights = [*random.integers(-127, 128, (2, WIDTH, WIDTH)).astype(np.int8), normal(WIDTH) / 500]
    graph, parameters = trace(program, [x], [*weights, normal(WIDTH, seed=1), normal(WIDTH, seed=2)], [(rows, WIDTH)])
    products = multiply_bytes(to_fixed_point(graph, simplify.RULES), lambda *_: DType.I8)
    validate(folded := fold_affine(products))
    assert folded is not products
    return folded, *(interpret(each, [x], parameters) for each in (folded, graph))


@pytest.mark.parametrize("rows", [7, sym.symbol("rows", 1, 20, 4)], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "epilogue",
    [
        *(chain, subtraction, two_products, limits, outputs_in_the_middle, read_twice, halves, flipped_bits),
        *map(random_steps, range(20)),
    ],
)
def test_the_results_are_the_same_to_rounding(epilogue, rows):
    _, ours, theirs = graphs(epilogue, rows)
    has_halves = any(x.dtype == np.float16 for x in theirs)
    for got, want in zip(ours, theirs, strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, rtol=0, atol=(2e-3 if has_halves else 2e-5) * abs(want).max())


@pytest.mark.parametrize("rows", [7, sym.symbol("rows", 1, 20, 4)], ids=["static", "dynamic"])
@pytest.mark.parametrize(("epilogue", "operands"), [(chain, 1), (subtraction, 2), (halves, 2)])
def test_one_product_is_left_for_each_operand(epilogue, operands, rows):
    nodes = (x for x in graphs(epilogue, rows)[0].nodes if x.op is Op.ELEMENTWISE and x.output.shape[:1] == (rows,))
    assert sum(x["fn"] == "mul" for x in nodes) == operands


def test_a_rounding_that_an_output_in_float32_shows_is_kept():
    _, (got,), _ = graphs(lambda y, other, skip, a, b: [ops.widen(half(y * a + b)) * 2], 7)
    assert np.array_equal(got, got.astype(np.float16))
