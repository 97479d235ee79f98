"""A sample of a computation has the values that the whole has there, and takes little work."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import truefuse
from truefuse import ops
from truefuse.frontends.aten.tensor_source import TensorSource
from truefuse.ir import DType, Tracer, interpret, primitives, sym
from truefuse.ir.interpreter import Interpreter
from truefuse.verify import rationing
from truefuse.verify.cutout import Cutout, TooMuchWork, spread
from truefuse.verify.provenance import cone
from truefuse.verify.watch import computed

BATCH = sym.symbol("batch", 1, 8)


def weight(*shape):
    return ops.parameter(f"w{shape}", DType.F32, shape)


def conv(groups, **more):
    padding = [(2, 1), (-1, 3)]
    return lambda x: primitives.conv(x, weight(24, 12 // groups, 3, 2), (2, 1), padding, (1, 2), groups, **more)


def group_norm(x):
    groups = ops.reshape(x, (BATCH, 4, 3 * 11 * 10))
    return ops.reshape(groups / primitives.reduce(groups, "spread", [2]), x.shape)


def positions(shape, axis):
    return ops.iota(shape, lambda *i: i[axis])


def cache(x):
    at = [positions(x.shape, axis) for axis in range(4)]
    return primitives.scatter(ops.full((BATCH, 12, 20, 10), 1, DType.F32), [*at[:2], at[2] * 2 - 1, at[3]], x)


def lookup(ids):
    return lambda x: primitives.gather(weight(50, 10), [ids(x), positions(x.shape, 3)], 0)


CASES = {
    "a matmul": lambda x: primitives.matmul(ops.tanh(x), ops.swapaxes(weight(17, 10), 0, 1)),
    "a batch of matmuls": lambda x: primitives.matmul(x, ops.swapaxes(x, 2, 3)),
    "a convolution": conv(1),
    "a grouped convolution": conv(4),
    "a convolution with holes": conv(1, holes=lambda o, c, y, x: x),
    "attention": lambda x: primitives.attention(x, x * 2, x + 1, weight(11, 11), 0.3),
    "causal attention": lambda x: primitives.attention(x, x * 2, x + 1, None, 0.3, causal=True),
    "causal attention with a bias": lambda x: primitives.attention(x, x, x, weight(11, 11), 0.3, causal=True),
    "a group norm": group_norm,
    "a reshape across axes": lambda x: ops.reshape(ops.transpose(x, (2, 0, 3, 1)), (BATCH * 15, 88)),
    "padding and upsampling": lambda x: ops.view(x, (BATCH, 12, 30, 10), lambda n, c, y, z: (n, c, y // 2 - 2, z), 7),
    "a slice": lambda x: ops.narrow(x, 1, 3, 5),
    "a concatenation": lambda x: ops.concat([x, ops.narrow(x, 1, 0, 1), -x], 1),
    "a scan": lambda x: primitives.scan(x, "add", 2),
    "a scatter": cache,
    "an embedding": lookup(lambda x: positions(x.shape, 2) * 7 - 3),
    "a gather by rounded floats": lookup(lambda x: ops.cast(x * 20, DType.I64)),
    "a sum of all": lambda x: ops.sum(x),
}


@pytest.mark.parametrize("name", CASES)
def test_a_sample_equals_that_part_of_the_whole(name):
    with Tracer() as tracer:
        graph = tracer.finish([CASES[name](tracer.input("x", DType.F32, (BATCH, 12, 11, 10)))])
    random = np.random.default_rng(0)
    x = random.standard_normal((3, 12, 11, 10), np.float32)
    parameters = {
        n["name"]: random.standard_normal(n.output.shape, np.float32) for n in graph.nodes if "name" in n.attrs
    }
    (whole,), machine = interpret(graph, [x], parameters), Interpreter(parameters, {BATCH: 3})
    for count in (1, 2, 3, 5, 8, 1000):
        grid = tuple(spread(size, count, random) for size in whole.shape)
        cutout = Cutout({graph.inputs[0]: x}, machine)
        known = cutout.known(part := cutout.of(graph.outputs[0], grid))
        got = computed(cone([part], known), known, machine)[part]
        np.testing.assert_allclose(got, whole[np.ix_(*grid)], rtol=1e-4, atol=1e-4)


def test_the_work_does_not_grow_with_the_rows_and_columns_that_are_left_out():
    with Tracer() as tracer:
        y = primitives.matmul(x := tracer.input("x", DType.F32, (1 << 20, 64)), weight(64, 1 << 20) * 2)
    ones, grid = np.broadcast_to(np.float32(1), (1 << 20, 64)), (np.arange(8), np.arange(8))
    machine = Interpreter({"w(64, 1048576)": ones.T}, {})
    Cutout({x: ones}, machine, 2000).of(y, grid)
    with pytest.raises(TooMuchWork):
        Cutout({x: ones}, machine, 1000).of(y, grid)


def test_a_sample_has_the_ends_and_the_edge_of_the_last_tile():
    found = spread(1000, 20, np.random.default_rng(0))
    assert {0, 895, 896, 999} <= set(found) and np.diff(found).max() <= 2 * math.ceil(1000 / 16)


@pytest.mark.parametrize("scheme", ["int8", "int8_weights", "int4_weights"])
def test_a_large_model_is_quantised_and_checked_without_reading_a_matrix_to_the_host(scheme, device, monkeypatch):
    sizes, right = [0], TensorSource.read
    monkeypatch.setattr(TensorSource, "read", lambda source: sizes.append(source.size) or right(source))
    monkeypatch.setattr(rationing, "WORK", 4e5)
    model = nn.Sequential(
        nn.Embedding(999, 512), nn.LayerNorm(512), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)
    )
    calls = [[torch.randint(999, (2, 40), device=device)] for _ in range(4)]
    model, how = model.to(device).eval(), truefuse.Quantize(scheme, None)
    report = truefuse.report(truefuse.compile(model, calls[0], quantize=how, calibration=calls, optimization_level=0))
    assert report.verified and "compared a sample of each large tensor" in str(report)
    assert 1e-3 < report.quantization_error < 0.2 and max(sizes) < 512 * 256
