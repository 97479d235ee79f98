"""Every scalar operation and cast, in scalar and in vector code, against its NumPy twin."""

import itertools
import math

import mpmath
import numpy as np
import pytest

from tests.cpu.harness import RUNNABLE, build, each_isa, normal, run, trace
from truefuse import ops
from truefuse.backends.cpu import backend
from truefuse.backends.cpu.codegen import lanes
from truefuse.ir import DType, interpret, primitives
from truefuse.ir.scalar import SCALAR_OPS, TRANSCENDENTAL

FLOATS = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.3, -7.7, 100.25, 1e-7, 6e-5, 65519, 65520, 3e38, 1e-40]


@pytest.fixture(params=["scalar", *RUNNABLE])
def arch(request, monkeypatch):
    scalar = request.param == "scalar"
    monkeypatch.setattr(backend, "SMALL_WORK", math.inf if scalar else 0)
    # Vectors are used even where they would not pay, so that every form is tested.
    monkeypatch.setattr(lanes, "cost", lambda item, var, width: 1)
    return None if scalar else request.param


def edge_values(dtype):
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return np.array([*FLOATS, math.inf, -math.inf, math.nan]).astype(dtype.numpy)
    numbers = [0, 1, -1, 2, -2, 7, -7, 31, 32, 33, 64, 100, dtype.lowest, dtype.highest, dtype.lowest + 1]
    return np.array([dtype.convert(number) for number in numbers], dtype.numpy)


def assert_same(graph, inputs, arch, names):
    for name, got, wanted in zip(names, run(build(graph, arch=arch), inputs), interpret(graph, inputs), strict=True):
        dtype = DType.of(got.dtype)
        if dtype.is_float:
            inexact = name in SCALAR_OPS and SCALAR_OPS[name].cost >= TRANSCENDENTAL
            step = {DType.F16: 2**-10, DType.BF16: 2**-7, DType.F32: 4e-7, DType.F64: 1e-14}.get(dtype, 0)
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            np.testing.assert_allclose(got, wanted, rtol=step * inexact, atol=3e-45 * inexact, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if not dtype.is_float8])
def test_operations(dtype, arch):
    if arch not in (None, RUNNABLE[0]) and dtype.is_half:
        pytest.skip("the code for this type is the same on every instruction set")
    a, b = (x.ravel() for x in np.meshgrid(edge_values(dtype), edge_values(dtype)))
    names = [name for name, op in SCALAR_OPS.items() if op.accepts(dtype)]

    def everything(choice, a, b):
        operands = {1: (a,), 2: (a, b), 3: (choice, a, b)}
        return [primitives.elementwise(name, *operands[SCALAR_OPS[name].arity]) for name in names]

    inputs = [np.arange(a.size) % 3 == 0, a, b]
    assert_same(trace(everything, inputs)[0], inputs, arch, names)


def test_casts(arch):
    inputs = [np.tile(edge_values(dtype), 2) for dtype in DType]
    # Past the range of int64, a float's cast to an integer is unspecified.
    tame = [np.where((abs(x.astype(np.float64)) < 1e18), x, x.dtype.type(3)) for x in inputs]
    for x in (x for x in tame if x.dtype in (np.float32, np.float64)):
        x[:2] = 5e9, -3e9
    pairs = [(a, b) for a, b in itertools.permutations(DType, 2) if not (a.is_float and b is DType.U64)]
    if arch not in (None, RUNNABLE[0]):
        pairs = [pair for pair in pairs if DType.F32 in pair]

    def everything(*values):
        sources = dict(zip(itertools.product([False, True], DType), values))
        return [primitives.cast(sources[b.is_integer, a], b) for a, b in pairs]

    assert_same(trace(everything, inputs + tame)[0], inputs + tame, arch, list(map(str, pairs)))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_every_half_float_widens_and_every_midpoint_rounds_to_even(dtype, arch):
    bits = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(all="ignore"):
        exact = bits.view(dtype.numpy).astype(np.float32)
        middle = (exact[:-1].astype(np.float64) / 2 + exact[1:] / np.float64(2)).astype(np.float32)
        around = np.concatenate([middle, np.nextafter(middle, np.float32(0)), np.nextafter(middle, middle * 2)])

    def convert(bits, wide):
        narrow = primitives.cast(wide, dtype)
        return primitives.cast(primitives.bitcast(bits, dtype), DType.F32), narrow

    assert_same(trace(convert, [bits, around])[0], [bits, around], arch, ["widen", "narrow"])


@each_isa
@pytest.mark.parametrize(
    ("names", "units"),
    [
        (["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos"], 2.5),
        (["tan", "asin", "acos", "atan", "erfc"], 4),
        (["sinh", "cosh", "asinh", "acosh", "atanh", "lgamma"], 1),
    ],
)
def test_vector_functions_are_within_their_stated_error(arch, names, units):
    everywhere = np.arange(0, 1 << 32, 16411, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate(
        [everywhere, np.linspace(-5, 5, 200_001, dtype=np.float32), np.linspace(-110, 130, 50_001, dtype=np.float32)]
    )
    engine = build(trace(lambda x: [primitives.elementwise(name, x) for name in names], [x])[0], arch=arch)
    for name, got in zip(names, run(engine, [x])):
        assert f"v{name}_f32" in engine.source
        with np.errstate(all="ignore"):
            assert_within(units, got, SCALAR_OPS[name].numpy(x.astype(np.float64)), name)


FLOAT64_UNITS = {
    **dict.fromkeys(["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos"], 2.5),
    **dict.fromkeys(["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"], 4),
    **dict.fromkeys(["erfc", "lgamma"], 6),
}


def exactly(name, x):
    """In more digits than float64 has. NumPy lacks some functions, and mpmath is slow, so give it few numbers."""
    if name not in ("erf", "erfc", "lgamma"):
        return SCALAR_OPS[name].numpy(x.astype(np.longdouble))
    function = {"erf": mpmath.erf, "erfc": mpmath.erfc, "lgamma": mpmath.loggamma}[name]
    with mpmath.workdps(22):
        return np.array([str(function(number)) for number in x], np.longdouble)


def assert_within(units, got, exact, name):
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite], err_msg=name)
    assert (np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= units, name


@each_isa
@np.errstate(all="ignore")
def test_float64_functions_are_within_their_stated_error(arch):
    generator = np.random.default_rng(0)
    everywhere = generator.integers(0, 1 << 64, 40_000, np.uint64).view(np.float64)
    # Sorted, so that few vectors have a lane for which the C library is called.
    turns = np.arange(20_000) ** 2 * (np.pi / 2)
    edges = [5e-324, 1e-310, 710.3, -710.3, 1023.9, -1074.2, *(1 + 2.0 ** -np.arange(53)), *(2.0 ** -np.arange(53) - 1)]
    x = np.sort(np.concatenate([everywhere, turns, np.linspace(-3, 3, 60_001), np.linspace(-750, 720, 20_001), edges]))
    few = np.sort(np.concatenate([np.arange(1, 60) / 2, generator.uniform(0, 3, 900), generator.uniform(3, 28, 600)]))
    special = {"erf": few - 6, "erfc": few - 1, "lgamma": np.concatenate([few, 10.0 ** np.arange(-320, 308, 7)])}
    inputs = [special.get(name, x) for name in FLOAT64_UNITS]
    graph, _ = trace(lambda *values: list(map(primitives.elementwise, FLOAT64_UNITS, values)), inputs)
    for (name, units), given, got in zip(FLOAT64_UNITS.items(), inputs, run(engine := build(graph, arch=arch), inputs)):
        assert f"v{name}_f64" in engine.source
        assert_within(units, got, exactly(name, given), name)


@each_isa
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_powers_of_any_size_and_angles_are_within_their_stated_error(arch, dtype):
    generator, limit = np.random.default_rng(0), np.log(np.finfo(dtype).max)
    logarithms = np.concatenate([generator.uniform(-reach, reach, 20_000) for reach in (limit, 1, 1e-4)])
    x, y = np.exp(logarithms).astype(dtype), (generator.uniform(-1.1, 1.1, 60_000) * limit / logarithms).astype(dtype)
    x[np.flatnonzero(y > 0)[::50]] = 0
    graph, _ = trace(lambda x, y: [primitives.elementwise("pow", x, y), ops.atan2(x - 1, 1 / y)], [x, y])
    powers, angles = run(build(graph, arch=arch), [x, y])
    assert_within(5 if dtype is np.float32 else 2.5, powers, x.astype(np.longdouble) ** y, "pow")
    assert_within(4, angles, np.arctan2((x - 1).astype(np.longdouble), 1 / y), "atan2")


@each_isa
def test_vector_powers_are_within_their_stated_error(arch):
    generator = np.random.default_rng(0)
    x = np.exp(np.concatenate([generator.uniform(-103, 88, 50_000), generator.uniform(-1, 1, 50_000)])).astype("f")
    x[::7], y = 0, generator.uniform(-4, 4, x.size).astype("f")
    y[::7] = abs(y[::7])
    (got,) = run(build(trace(lambda x, y: primitives.elementwise("pow", x, y), [x, y])[0], arch=arch), [x, y])
    with np.errstate(all="ignore"):
        exact = x.astype(np.float64) ** y
        rounded = exact.astype(np.float32)
        error = np.where(got == rounded, 0, np.abs(got - exact) / np.spacing(rounded))
    assert error.max() <= 5


@each_isa
def test_vector_angles_are_within_their_stated_error_and_remainders_exact(arch):
    y = normal(120_000) * np.exp(normal(120_000, seed=1) * 3)
    # Near a multiple of the divisor, a rounded quotient is one too many.
    multiples = y[:60_000] * np.round(normal(60_000) * 1000)
    x = np.concatenate([np.nextafter(multiples, np.float32(0)), normal(60_000, seed=2)])
    graph, _ = trace(lambda x, y: [primitives.elementwise(name, x, y) for name in ("atan2", "rem")], [x, y])
    angles, remainders = run(engine := build(graph, arch=arch), [x, y])
    assert "vatan2_f32" in engine.source and "vrem_f32" in engine.source
    exact = np.arctan2(x.astype(np.float64), y)
    assert (np.abs(angles - exact) <= 4 * np.spacing(np.abs(exact).astype("f"))).all()
    np.testing.assert_array_equal(remainders.view(np.int32), np.fmod(x, y).view(np.int32))
