"""Scans along rows and down columns, against NumPy's accumulations."""

import numpy as np
import pytest

from tests.cpu.harness import build, each_isa, normal, run, trace
from truefuse import ops
from truefuse.ir import DType, primitives, sym

pytestmark = pytest.mark.usefixtures("fast_paths")

ACCUMULATE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def operands(*shape):
    """Sums of these floats are exact, and the integers wrap."""
    floats = np.round(normal(*shape) * 4)
    floats[0, -1], floats[1, shape[1] // 2], floats[2, 0] = np.nan, np.nan, -np.inf
    bits = np.random.default_rng(0).integers(0, 1 << 64, shape, np.uint64) | 1
    return [floats, floats.astype(np.float64), *(bits.astype(dtype) for dtype in (np.int8, np.int32, np.int64))]


@each_isa
@pytest.mark.parametrize("axis", [0, 1])
@np.errstate(invalid="ignore")
def test_every_combination_of_every_type_at_any_size(arch, axis):
    cases = [(i, fn) for i in range(5) for fn in ACCUMULATE if i > 1 or fn != "mul"]
    shape = sym.symbol("rows", 1, 999, 200), sym.symbol("columns", 1, 999, 200)
    graph, _ = trace(lambda *x: [primitives.scan(x[i], fn, axis) for i, fn in cases], operands(3, 3), (), [shape] * 5)
    engine = build(graph, arch=arch)
    assert ("totals" if axis == 0 else "RUNNING") in engine.source
    for inputs in (operands(3, 1), operands(5, 16), operands(150, 611)):
        for (i, fn), got in zip(cases, run(engine, inputs), strict=True):
            np.testing.assert_array_equal(got, ACCUMULATE[fn].accumulate(inputs[i], axis, inputs[i].dtype), fn)


@each_isa
def test_int64_is_scanned_in_32_bits_only_where_it_fits(arch):
    inputs = [normal(2, 999) > 0, np.full((2, 40_000), 65_535, np.uint16)]
    engine = build(trace(lambda *x: [ops.cumsum(ops.cast(y, DType.I64), 1) for y in x], inputs)[0], arch=arch)
    assert engine.source.count("RUNNING") == 1
    for got, x in zip(run(engine, inputs), inputs):
        np.testing.assert_array_equal(got, np.cumsum(x, 1, np.int64))


@each_isa
def test_long_sums_down_columns_keep_their_digits(arch):
    x = np.full((40_001, 37), 0.1, np.float32)
    (got,) = run(build(trace(lambda x: ops.cumsum(x, 0), [x])[0], arch=arch), [x])
    np.testing.assert_array_equal(got, np.cumsum(x, 0, np.float64).astype(np.float32))
