"""Layers compute only the position that is read, and that position keeps its value."""

import numpy as np
import pytest
import torch
from torch import nn

import truefuse
from tests.cuda.programs import F32
from tests.passes.test_rules import optimized
from truefuse import ops
from truefuse.ir import Op, sym


def layer(m, x, keys=None, **how):
    """A transformer layer with two heads."""

    def heads(y):
        return ops.swapaxes(ops.reshape(ops.linear(y, m.weight(F32, 8, 8)), (*y.shape[:2], 2, 4)), 1, 2)

    normed = ops.layer_norm(x, -1)
    keys = normed if keys is None else keys
    mixed = ops.attention(heads(normed), heads(keys), heads(keys), **how)
    x = x + ops.reshape(ops.swapaxes(mixed, 1, 2), x.shape)
    wide = ops.linear(x, m.weight(F32, 12, 8), m.weight(F32, 12))
    return x + ops.linear(ops.concat([ops.tanh(wide), wide], -1), m.weight(F32, 8, 24))


def test_an_earlier_layer_stays_whole_for_the_keys_of_the_last():
    found = optimized(lambda m: [ops.select(layer(m, layer(m, m.input(F32, 3, 7, 8))), 1, 0)], Op.ATTENTION)
    assert [x.output.shape[2] for x in found] == [7, 1]


@pytest.mark.parametrize("position", [0, 2, 6])
@pytest.mark.parametrize("keys", [4, 7, 9])
@pytest.mark.parametrize("causal", [False, True])
def test_the_last_layer_keeps_one_query(position, keys, causal):
    def build(m):
        x, mask = m.input(F32, 3, 7, 8), m.input(F32, 3, 1, 7, keys)
        return [ops.select(layer(m, x, m.input(F32, 3, keys, 8), mask=mask, causal=causal), 1, position)]

    assert [x.output.shape[2] for x in optimized(build, Op.ATTENTION)] == [1]
    assert [x.output.shape[1] for x in optimized(build, Op.MATMUL)[-2:]] == [1, 1]


def test_the_last_position_of_a_dynamic_length_and_one_sample():
    def build(m):
        length = sym.symbol("length", 1, 99, 5)
        return [ops.select(ops.select(layer(m, m.input(F32, 3, length, 8), causal=True), 1, length - 1), 0, 2)]

    assert [x.output.shape for x in optimized(build, Op.ATTENTION)] == [(1, 2, 1, 4)]


READERS = {
    "two positions": lambda y: [ops.select(y, 0, 1), ops.select(y, 0, 2)],
    "an output": lambda y: [ops.select(y, 0, 1), y],
    "a column": lambda y: [ops.select(y, 1, 1)],
    "a sum over the rows": lambda y: [ops.select(y - ops.mean(y, 0, True), 0, 1)],
    "a running sum": lambda y: [ops.select(ops.cumsum(y, 0), 0, 1)],
    "a join along the rows": lambda y: [ops.select(ops.tanh(ops.concat([y, y], 0)), 0, 5)],
    "padding": lambda y: [ops.select(ops.tanh(ops.pad(y, [(1, 0), (0, 0)])), 0, 0)],
}


@pytest.mark.parametrize("name", READERS)
def test_a_layer_stays_whole_for(name):
    (product,) = optimized(lambda m: READERS[name](ops.linear(m.input(F32, 4, 8), m.weight(F32, 6, 8))), Op.MATMUL)
    assert product.output.shape == (4, 6)


def test_a_position_that_an_empty_input_lacks_is_not_computed():
    def build(m):
        rows = sym.symbol("rows", 0, 9, 4)
        y = ops.linear(m.input(F32, rows, 8), m.weight(F32, 6, 8))
        return [ops.view(y, (rows, 6), lambda _, column: (rows - 1, column))]

    (product,) = optimized(build, Op.MATMUL)
    assert product.output.shape[0] != 1


class LastToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, norm_first=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        return self.layer(x, mask, is_causal=True)[:, -1]


def test_an_engine_agrees_with_eager_at_every_length(device):
    model = LastToken().eval().to(device)
    ranged = truefuse.Input(min_shape=(2, 1, 32), opt_shape=(2, 9, 32), max_shape=(2, 300, 32))
    fast = truefuse.compile(model, inputs=[ranged], disable_tf32=True, verify=False)
    for length in (1, 2, 9, 300):
        x = torch.randn(2, length, 32, device=device)
        np.testing.assert_allclose(fast(x).cpu(), model(x).detach().cpu(), rtol=1e-4, atol=1e-5)


def random_step(m, x):
    pick, axis = m.random.integers, int(m.random.integers(x.ndim))
    steps = [
        lambda: ops.linear(x, m.weight(F32, int(pick(1, 5)), x.shape[-1])),
        lambda: ops.matmul(x, m.input(F32, *x.shape[:-2], x.shape[-1], 4)),
        lambda: ops.transpose(x, m.random.permutation(x.ndim).tolist()),
        lambda: ops.reshape(x, m.random.permutation(x.shape).tolist()),
        lambda: ops.narrow(x, axis, int(pick(x.shape[axis])), 1),
        lambda: ops.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1),
        lambda: ops.concat([x, ops.tanh(x)], axis),
        lambda: ops.softmax(x, axis) + x,
        lambda: x + ops.narrow(x, axis, 0, 1),
        lambda: ops.attention(x, *[m.input(F32, *x.shape[:-2], 3, x.shape[-1])] * 2, causal=True),
    ]
    return steps[pick(len(steps))]()


@pytest.mark.parametrize("seed", range(60))
def test_random_chains_keep_their_values(seed):
    def build(m):
        m.random = np.random.default_rng(seed)
        x = ops.linear(m.input(F32, 2, 3, 4, 5), m.weight(F32, 4, 5))
        for _ in range(5):
            x = random_step(m, x)
        axis = int(m.random.integers(x.ndim))
        return [ops.select(x, axis, int(m.random.integers(x.shape[axis])))]

    assert optimized(build, Op.MATMUL)
