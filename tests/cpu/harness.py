"""Builds small graphs for one instruction set and compares them with the NumPy interpreter."""

import ctypes
import dataclasses
import mmap
import re

import numpy as np
import pytest

from truefuse import ops
from truefuse.backends.base import Options
from truefuse.backends.cpu import CpuBackend
from truefuse.engine import Engine
from truefuse.engine.cpu.isa import EXTENSIONS, ISAS, host_features, named
from truefuse.ir import DType, Tracer, interpret, primitives
from truefuse.pipeline.lower import lower
from truefuse.weights import pack_weights

RUNNABLE = [name for name, isa in ISAS.items() if host_features().issuperset(isa.features)]
each_isa = pytest.mark.parametrize("arch", RUNNABLE)


def each_isa_and(*extensions):
    """Each instruction set that runs here, alone and with each of these extensions that does."""
    extended = [f"{name}+{x}" for name in RUNNABLE for x in extensions if x in EXTENSIONS[name]]
    usable = [arch for arch in extended if host_features().issuperset(named(arch).all_features)]
    return pytest.mark.parametrize("arch", RUNNABLE + usable)


def multiplies_bytes(source):
    return re.search(r"tf_multiply_i8_\d_", source) is not None


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def guarded(array, at_end=True):
    """A copy of `array` that touches an unreadable page, as nearly as its alignment allows."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (room - array.nbytes) // 16 * 16 * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def trace(function, inputs, weights=(), shapes=None):
    """The graph of `function(*inputs, *weights)`, and its parameters."""
    parameters = {f"w{i}": weight for i, weight in enumerate(weights)}
    with Tracer() as tracer:
        shapes = shapes or [x.shape for x in inputs]
        values = [tracer.input(f"x{i}", DType.of(x.dtype), shape) for i, (x, shape) in enumerate(zip(inputs, shapes))]
        values += [primitives.parameter(name, DType.of(w.dtype), w.shape) for name, w in parameters.items()]
        results = function(*values)
        return tracer.finish(results if isinstance(results, list | tuple) else [results]), parameters


def build(graph, parameters=None, arch=None, **facts):
    """`facts` replace those of the processor."""
    backend = CpuBackend(arch)
    backend.machine = dataclasses.replace(backend.machine, **facts)
    lowered = lower(graph, backend, Options())
    return Engine(lowered.plan, pack_weights(lowered.folding, parameters or {}))


def run(engine, inputs):
    return list(engine.run(list(inputs)).values())


def assert_agrees(engine, graph, parameters, inputs, tolerance=2e-6):
    """Floats may differ by `tolerance` times the largest finite value; all else must be equal."""
    for position, (got, wanted) in enumerate(
        zip(run(engine, inputs), interpret(graph, inputs, parameters), strict=True)
    ):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if DType.of(got.dtype).is_float:
            got, wanted = got.astype(np.float64), wanted.astype(np.float64)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, err_msg=f"output {position}")
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=f"output {position}")


def check(function, inputs, weights=(), arch=None, tolerance=2e-6, uses=None):
    """Builds and compares. `uses` is the start of the name of a kernel that the engine must have."""
    graph, parameters = trace(function, inputs, weights)
    engine = build(graph, parameters, arch)
    assert uses is None or any(kernel.entry.startswith(uses) for kernel in engine.plan.kernels), engine.source
    assert_agrees(engine, graph, parameters, inputs, tolerance)
    return engine


def every_template(x, filters, depthwise, w):
    image = ops.relu(primitives.conv(x, filters, (1, 1), ((1, 1), (1, 1)), (1, 1), 1))
    image = ops.gelu(primitives.conv(image * 0.1, depthwise, (2, 2), ((1, 1), (1, 1)), (1, 1), 48))
    tokens = ops.layer_norm(ops.matmul(ops.swapaxes(ops.reshape(image, (1, 48, -1)), 1, 2), w), [-1], None, None)
    attended = primitives.attention(tokens, tokens, tokens, None, 0.1, causal=True)
    warped = ops.grid_sample(ops.narrow(x, 1, 0, 3), ops.moveaxis(ops.narrow(x, 1, 3, 2), 1, -1))
    halves = [ops.cast(ops.cast(ops.floor(x * 9), dtype) * 2, DType.F32) for dtype in (DType.F16, DType.BF16, DType.I8)]
    levels = ops.dequantize(ops.cast(ops.floor(ops.clip(w, -3, 3) * 40), DType.I8), ops.full((), 2.0**-12, DType.F32))
    rows = ops.dequantize(ops.cast(ops.floor(x * 20), DType.I8), ops.full((), 2.0**-6, DType.F32))
    integers = ops.matmul(ops.reshape(rows, (-1, 48)), levels)
    places = ops.cast(ops.floor(ops.abs(x) * 9), DType.I64)
    scans = [primitives.scan(x, "max", 1), primitives.scan(ops.reshape(x, (40, -1)), "min", 1)]
    scattered = ops.put_along_axis(x, ops.minimum(places, 29), ops.floor(x), -1, "add")
    wide = ops.cast(x, DType.F64)
    rare = ops.erfc(wide) + ops.sin(wide) * ops.atan(wide) + ops.power(ops.abs(wide), ops.tanh(wide) + 1)
    return [attended, warped, ops.argsort(x), integers, *halves, *scans, scattered, rare]


EVERY_TEMPLATE_OPERANDS = [normal(1, 40, 30, 30)], [normal(48, 40, 3, 3), normal(48, 1, 3, 3), normal(48, 40)]
