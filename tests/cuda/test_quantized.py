"""Int8 and fp8 products, and narrow weights: in Triton's interpreter, compiled for each architecture, and on a GPU."""

import functools
import re

import numpy as np
import pytest

from tests.cuda.interpreted import InterpretedBackend, InterpretedRuntime
from tests.cuda.picks import first, having, only, pipelined, warp_specialised
from tests.cuda.programs import Maker, assert_runs_right
from truefuse import ops
from truefuse.backends.base import Options
from truefuse.backends.cuda import CudaBackend
from truefuse.engine import Engine
from truefuse.engine.cuda import CudaRuntime
from truefuse.ir import DType, Tracer, primitives, sym
from truefuse.pipeline.lower import lower
from truefuse.quantization.weights import QuantizedMatrix
from truefuse.verify.subject import Subject
from truefuse.verify.watch import Watcher

F16, F32, I8, U8, F8 = DType.F16, DType.F32, DType.I8, DType.U8, DType.F8E4M3


def weight(m, kind, *shape):
    matrix = QuantizedMatrix.of(f"w{len(m.parameters)}", m.draw(F32, (shape[0], int(np.prod(shape[1:]))), 0.1), kind)
    m.parameters |= matrix.arrays
    rows = ops.reshape(matrix.dequantized(), (shape[0], *shape[2:], shape[1]))
    return ops.moveaxis(rows, -1, 1)


def levels(m, kind, *shape):
    """An input that is quantised already. Integers have a zero point."""
    if kind == "fp8":
        return ops.dequantize(m.given(m.draw(F8, shape, 8), shape), ops.full((), 0.125, F32))
    stored = m.given(m.random.integers(0, 256, [sym.hint(n) for n in shape]).astype(np.uint8), shape)
    return ops.dequantize(ops.maximum(stored, 1), ops.full((), 0.02, F32), ops.full((), 100, U8))


def linear(m, kind):
    x = levels(m, kind, sym.symbol("rows", 2, 300, 150), 256)
    return [ops.cast(ops.linear(x, weight(m, kind, 96, 256), m.weight(F32, 96)), F16)]


def convolution(m, kind):
    x = ops.moveaxis(levels(m, kind, 2, 9, 8, 64), -1, 1)
    y = primitives.conv(x, weight(m, kind, 64, 64, 3, 3), [1, 1], [(1, 1)] * 2, [1, 1], 1)
    return [ops.moveaxis(ops.maximum(y, 0), 1, -1)]


def block(m, kind):
    """As a 16-bit model has them: a convolution, a norm, a residual from levels, and a ReLU."""
    x = ops.moveaxis(levels(m, kind, 2, 11, 9, 64), -1, 1)
    y = ops.cast(primitives.conv(x, weight(m, kind, 64, 64, 3, 3), [1, 1], [(1, 1)] * 2, [1, 1], 1), F16)
    y = ops.cast(ops.widen(y) * m.weight(F32, 64, 1, 1) * 0.1 - m.weight(F32, 64, 1, 1), F16)
    return [ops.moveaxis(ops.maximum(y + ops.cast(x * 0.25, F16), 0), 1, -1)]


def gated(m, kind):
    x = levels(m, kind, 70, 128)
    return [ops.tanh(ops.linear(x, weight(m, kind, 64, 128))) * ops.linear(x, weight(m, kind, 64, 128))]


def one_row(m, kind):
    return [ops.linear(levels(m, kind, 1, 256), weight(m, kind, 48, 256))]


def heads(m, kind):
    x = m.input(F16, 5, 128) if kind == "int4" else levels(m, kind, 5, 128)
    layers = (ops.linear(x, ops.cast(weight(m, kind, n, 128), x.dtype)) for n in (64, 32, 32))
    return [ops.sum(ops.reshape(y, (5, -1, 8)), 1) for y in layers]


def traced(program, kind):
    with Tracer() as tracer:
        outputs = program(maker := Maker(tracer), kind)
    return tracer.finish(outputs), maker


def multiplies_levels(plan, kind):
    sources = [code.source for code in plan.kernels if "tl.dot(" in code.source or "warpgroup_mma(" in code.source]
    mark = r"zeros\(\(\d+, \d+\), tl.int32" if kind == "int8" else r"pointer_type\(tl.float8e4nv|tensordesc<fp8e4nv"
    return len(sources) == 1 and re.search(mark, sources[0])


CASES = [
    (linear, first),
    (linear, pipelined(64, 32, 64, stages=2, split_k=2)),
    (linear, pipelined(64, 48, 128, stages=2, tma=True)),
    (linear, warp_specialised(64, 32, 64, stages=3, persistent=1, consumers=2)),
    (linear, warp_specialised(128, 96, 64, warps=8, stages=3, split_k=2)),
    (convolution, pipelined(32, 64, 64, stages=3)),
    (convolution, warp_specialised(64, 64, 64, stages=4)),
    (linear, warp_specialised(128, 128, 64, stages=3, persistent=1, consumers=2, runs=8)),
    (linear, warp_specialised(256, 128, 64, warps=8, stages=3)),
    (linear, warp_specialised(128, 128, 256, stages=2, runs=8)),
    (block, warp_specialised(128, 128, 64, stages=3, persistent=1, consumers=2, runs=8, halo=3)),
    (block, warp_specialised(64, 32, 32, stages=3, runs=8, halo=3)),
    (gated, pipelined(64, 64, 64, stages=2)),
    (gated, warp_specialised(64, 64, 64, stages=2)),
    (gated, warp_specialised(64, 64, 64, stages=2, runs=8)),
]
KINDS = pytest.mark.parametrize("kind", ["int8", "fp8"])


@KINDS
@pytest.mark.parametrize(("program", "pick"), [*CASES, (one_row, first), (heads, first)])
def test_in_the_interpreter(program, pick, kind):
    assert_runs_right(*traced(program, kind), InterpretedBackend(pick=pick), InterpretedRuntime)


@KINDS
@pytest.mark.parametrize(("program", "pick"), CASES)
def test_the_tensor_cores_get_the_levels(program, pick, kind, monkeypatch):
    only(pick, monkeypatch)
    assert multiplies_levels(lower(traced(program, kind)[0], CudaBackend("sm_90"), Options()).plan, kind)


@KINDS
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_120"])
def test_other_cards_and_fp8_in_floats_on_one_without_it(arch, kind):
    plan = lower(traced(linear, kind)[0], CudaBackend(arch), Options()).plan
    assert bool(multiplies_levels(plan, kind)) == ((arch, kind) != ("sm_80", "fp8"))


@pytest.mark.parametrize(("kind", "bytes_each"), [("int8", 1), ("fp8", 1), ("int4", 0.5625)])
def test_siblings_are_joined_and_stay_narrow(kind, bytes_each):
    graph, maker = traced(heads, kind)
    plan = lower(graph, InterpretedBackend(), Options()).plan
    assert sum(code.entry.startswith(("matmul", "matvec")) for code in plan.kernels) == 1
    assert sum(plan.weights) < 1.1 * bytes_each * 128 * 128
    assert_runs_right(graph, maker, InterpretedBackend(), InterpretedRuntime)


@pytest.mark.gpu
@KINDS
@pytest.mark.parametrize(("program", "pick"), [*CASES, (one_row, first), (heads, first)])
def test_on_a_gpu(program, pick, kind, monkeypatch):
    if not CudaBackend().machine.is_hopper:
        pytest.skip("these tiles are Hopper's")
    only(pick, monkeypatch)
    assert_runs_right(
        *traced(program, kind),
        CudaBackend(),
        lambda lowered, weights: CudaRuntime(lowered.plan, weights),
        tf32=kind == "fp8",
    )


ROUNDED = [
    0.5,
    1.5,
    -2.5,
    126.5,
    127.5,
    -127.5,
    254.5,
    255.5,
    0.49999997,
    5e6,
    -5e6,
    -2e7,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
]


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_levels_are_rounded_to_even_and_saturate(where):
    with Tracer() as tracer:
        maker = Maker(tracer)
        x = maker.given(np.concatenate([ROUNDED, np.arange(-300, 300, 0.25)]).astype(np.float32))
        zero = maker.given(np.array(3, np.uint8))
        ranges = [(None, I8, -127, 127), (ops.full((), -5, I8), I8, -128, 127), (zero, U8, 0, 15), (zero, U8, 0, 255)]
        outputs = [ops.quantize(x, *each) for each in ranges]
        graph = tracer.finish([*outputs[:-1], primitives.bitcast(outputs[-1] ^ 128, I8)])
    sources = "".join(code.source for code in lower(graph, InterpretedBackend(), Options()).plan.kernels)
    assert "flipped_levels" in sources and "rint" not in sources
    if where == "gpu":
        assert_runs_right(graph, maker, CudaBackend(), lambda lowered, weights: CudaRuntime(lowered.plan, weights))
    else:
        assert_runs_right(graph, maker, InterpretedBackend(), InterpretedRuntime)


def test_a_row_that_gives_a_single_level_compiles():
    with Tracer() as tracer:
        total = ops.sum(Maker(tracer).input(F32, 3, 4096), 1)
        graph = tracer.finish([ops.quantize(total, None, I8, -127, 127), ops.saturate(total, F8)])
    assert "_alone" in lower(graph, CudaBackend("sm_90"), Options()).plan.kernels[0].source


def test_an_epilogue_has_one_scale_and_one_bias_however_many_the_model_has():
    plan = lower(traced(block, "int8")[0], InterpretedBackend(), Options()).plan
    (source,) = (code.source for code in plan.kernels if code.entry.startswith("conv"))
    assert ".to(tl.float16).to(tl.float32)" not in source and sorted(plan.weights)[:-2] == [4 * 64] * 2


def narrow_weights(m, kind, rows=3):
    """Two gates over a sum that is no whole number of steps, and a lone layer whose columns are no whole tiles."""
    x = m.input(F16, sym.symbol("rows", 1, max(rows, 4), rows), 1152)

    def layer(columns):
        if kind != "pairs":
            return ops.linear(x, ops.cast(weight(m, kind, columns, 1152), F16))
        m.parameters[name := f"w{len(m.parameters)}"] = m.random.integers(0, 256, (columns, 576)).astype(np.uint8)
        signed = ops.cast(ops.unpack_bits(ops.parameter(name, U8, (columns, 576)), 4, 1152) ^ 8, F32) - 8
        scales = ops.view(m.weight(F32, columns, 36), signed.shape, lambda n, k: (n, k // 32))
        return ops.linear(x, ops.cast(signed * scales * 0.05, F16))

    return [ops.tanh(layer(16)) * layer(16), layer(21) + ops.narrow(x, 1, 0, 21)]


NARROW = pytest.mark.parametrize(
    ("kind", "rows", "pick"),
    [(kind, 3, having("FewRows")) for kind in ("int4", "int8", "pairs")]
    + [("int4", 1, having("Nibble", "=16")), ("pairs", 3, having("Nibble", "=32")), ("int4", 7, having("Nibble"))],
)


def with_rows(kind, rows):
    return traced(functools.partial(narrow_weights, rows=rows), kind)


@NARROW
def test_a_few_rows_in_the_interpreter(kind, rows, pick):
    assert_runs_right(*with_rows(kind, rows), InterpretedBackend(pick=pick), InterpretedRuntime)


@NARROW
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_few_rows_compile(kind, rows, pick, arch, monkeypatch):
    only(pick, monkeypatch)
    plan = lower(with_rows(kind, rows)[0], CudaBackend(arch), Options()).plan
    assert [code.entry.partition("_")[0] for code in plan.kernels] == ["matvec"] * 2
    assert all(("mma_v2(" in code.source) == ("Nibble" in pick.words) for code in plan.kernels)


@pytest.mark.gpu
@NARROW
def test_a_few_rows_on_a_gpu(kind, rows, pick, monkeypatch):
    only(pick, monkeypatch)
    assert_runs_right(
        *with_rows(kind, rows), CudaBackend(), lambda lowered, weights: CudaRuntime(lowered.plan, weights)
    )


def test_verification_finds_the_levels_that_a_convolution_reads():
    with Tracer() as tracer:
        maker = Maker(tracer)
        real = ops.tanh(tracer.input("x", F32, (2, 32, 8, 8))) * 99
        (rounded := ops.quantize(real, ops.full((), 100, U8), U8, 0, 255)).label("levels")
        x = ops.dequantize(rounded, ops.full((), 0.5, F32), ops.full((), 100, U8))
        graph = tracer.finish(
            [primitives.conv(x, weight(maker, "int8", 32, 32, 3, 3), (1, 1), [(1, 1)] * 2, (1, 1), 1)]
        )
    lowered = lower(graph, InterpretedBackend(), Options())
    subject = Subject(Engine(lowered.plan, ()), graph, graph, {}, False, (), lowered.buffers, lowered.written)
    assert Watcher(subject).stored[rounded].buffer.dtype is I8
