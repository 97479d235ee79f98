"""Small graphs that between them reach every GPU template, with sizes that end inside a tile."""

import numpy as np

from truefuse import ops
from truefuse.backends.base import Options
from truefuse.engine.execution.executor import Executor
from truefuse.ir import DType, Tracer, interpret, primitives, sym
from truefuse.ir.scalar import COMBINERS, SCALAR_OPS
from truefuse.pipeline.lower import lower
from truefuse.weights import pack_weights

F16, F32, I32, I64 = DType.F16, DType.F32, DType.I32, DType.I64
PROGRAMS = {}


class Maker:
    """Hands out inputs and parameters, and remembers random contents for them."""

    def __init__(self, tracer):
        self.tracer, self.random, self.inputs, self.parameters = tracer, np.random.default_rng(0), [], {}

    def draw(self, dtype, shape, scale=1.0):
        shape = [sym.hint(size) for size in shape]
        values = self.random.standard_normal(shape) * scale if dtype.is_float else self.random.integers(-9, 10, shape)
        return np.asarray(values > 0 if dtype is DType.BOOL else values).astype(dtype.numpy)

    def given(self, array, shape=None):
        self.inputs.append(array)
        return self.tracer.input(f"x{len(self.inputs)}", DType.of(array.dtype), shape or array.shape)

    def input(self, dtype, *shape):
        return self.given(self.draw(dtype, shape), shape)

    def weight(self, dtype, *shape):
        self.parameters[name := f"w{len(self.parameters)}"] = self.draw(dtype, shape, np.prod(shape[1:]) ** -0.5)
        return ops.parameter(name, dtype, shape)

    def conv(self, x, filters, taps, stride=1, groups=1, dilation=1):
        weight = self.weight(x.dtype, filters, x.shape[1] // groups, *[taps] * (x.ndim - 2))
        geometry = [[value] * (x.ndim - 2) for value in (stride, (taps // 2, taps // 2), dilation)]
        return ops.maximum(ops.cast(primitives.conv(x, weight, *geometry, groups), x.dtype), -0.5)


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@program
def linear(m, dtype=F16, depth=256):
    x = m.input(dtype, 2, 35, depth)
    y = ops.widen(ops.linear(x, m.weight(dtype, 72, depth), m.weight(dtype, 72)))
    return [ops.cast(y * (1 + ops.erf(y)) + ops.gelu(y * 3), dtype) + m.input(dtype, 2, 35, 72)]


@program
def linear_float32(m):
    return linear(m, F32, 40)


@program
def divided(m):
    """A division comes before the sum is first rounded."""
    product = primitives.matmul(m.input(F16, 70, 128), m.weight(F16, 128, 72))
    return [ops.cast(product / (ops.abs(m.weight(F32, 72)) + 1), F16)]


@program
def gated(m):
    """Sibling layers, the halves of one layer, and sibling convolutions that are needed separately."""
    x = m.input(F16, 2, sym.symbol("length", 1, 99, 35), 128)
    siblings = ops.silu(ops.linear(x, m.weight(F16, 72, 128))) * ops.linear(
        x, m.weight(F16, 72, 128), m.weight(F16, 72)
    )
    value, gate = ops.split(ops.linear(m.input(F16, 70, 128), m.weight(F16, 80, 128), m.weight(F16, 80)), [40, 40], 1)
    image = m.conv(m.input(F16, 2, 64, 7, 6), 64, 1)
    return [siblings, value * ops.gelu(gate), m.conv(image, 24, 3) + 1, ops.tanh(m.conv(image, 24, 3))]


@program
def cells(m):
    """Four gates and three, for several rows and for one."""

    def weights(gates):
        return ops.CellWeights(*(m.weight(F32, gates * 40, *rest) for rest in ([8], [40], [], [])))

    states = [(m.input(F32, 2, rows, 8), m.input(F32, rows, 40), m.input(F32, rows, 40)) for rows in (5, 1)]
    return [y for x, h, c in states for y in (*ops.lstm(x, h, c, weights(4)), *ops.gru(x, h, weights(3)))]


@program
def odd_matmuls(m):
    rows = sym.symbol("rows", 1, 100, 37)
    batched = ops.matmul(m.input(F16, 3, rows, 21), m.input(F16, 3, 21, 19))
    vector = ops.linear(m.input(F32, 1, 200), m.weight(F32, 13, 200))
    small = ops.matmul(m.input(F16, 5, 6, 24), m.input(F16, 5, 24, 7))
    return [batched, vector, small, ops.matmul(m.input(I32, 5, 7), m.input(I32, 7, 3))]


@program
def convolution(m):
    return [m.conv(m.conv(m.input(F16, 2, 64, 7, 6), 64, 3), 24, 1, stride=2)]


@program
def residuals(m):
    x = m.conv(m.input(F16, 2, 64, 7, 6), 64, 1)
    for taps in (1, 3):
        x = x + m.conv(m.conv(x, 64, 1), 64, taps)
    return [m.conv(x + m.conv(x, 64, 1), 16, 1)]


@program
def odd_convolutions(m):
    stem = m.conv(m.input(F16, sym.symbol("batch", 1, 8, 2), 3, 13, 11), 18, 7, stride=2)
    joined = m.conv(ops.concat([stem, ops.narrow(stem, 1, 0, 3)], 1), 32, 3, dilation=2)
    return [m.conv(joined, 32, 3, groups=2), m.conv(m.input(F32, 1, 16, 8, 8), 16, 3, groups=16)]


@program
def dense_block(m):
    parts = [m.conv(m.input(F16, 1, 64, 9, 8), 64, 1)]
    for _ in range(3):
        parts.append(m.conv(ops.concat(parts, 1), 32, 3))
    return [m.conv(ops.concat(parts, 1), 16, 1)]


@program
def enlarged(m):
    small = m.conv(m.input(F16, 1, 32, 17, 16), 32, 1)
    return [m.conv(m.conv(ops.resize(small, [34, 32], "nearest"), 32, 3), 16, 3)]


@program
def attention(m):
    q, k, v = (m.input(F16, 2, 2, length, 24) for length in (40, 150, 150))
    mask = m.random.random((2, 1, 40, 150)) > 0.4
    mask[0, 0, 3] = False
    return [ops.attention(q, k, v, m.given(mask)), ops.attention(k, k, v, causal=True)]


@program
def rows(m):
    x, long, columns = m.input(F16, 5, 70), m.input(F32, 2, 5003) + 100, m.input(F32, 90, 20)
    normed = (ops.widen(x) - ops.mean(ops.widen(x), -1, True)) * ops.rsqrt(ops.var(ops.widen(x), -1, True))
    dynamic = m.input(F32, 3, sym.symbol("length", 0, hint=75))
    flags = ops.any(m.input(DType.BOOL, 3, 70), 1)
    return [normed, ops.var(long, 1), ops.max(columns, 0), ops.softmax(dynamic), ops.argmax(x, 1), flags]


@program
def group_norms(m):
    """Groups that one block can hold, and groups whose statistics take two stages. Their means are far from zero."""
    images = (m.conv(m.input(F16, 1, 16, side, 8), 80, 1) + 3 for side in (7, 32))
    return [m.conv(ops.group_norm(x, 2, m.weight(F16, 80), m.weight(F16, 80)), 16, 1) for x in images]


@program
def ragged_rows(m):
    """Rows that begin at every place in a vector. Each has its largest element at one of its ends."""
    scores = m.draw(F16, (9, 8203))
    scores[range(9), [0, 1, 5, -1, 3, -2, -7, 0, -10]] = 9
    x = m.given(scores, (sym.symbol("rows", 1, 99, 9), 8203))
    return [ops.log_softmax(x * m.input(F16, 8203)), ops.argmax(x, 1), ops.sum(ops.cast(m.input(I32, 5, 8201), I64), 1)]


@program
def rearranging(m):
    x, index = m.input(F32, 3, 10, 12), m.given(np.array([9, -10, 3, 3, 0]))
    padded = [ops.pad(x, [(0, 0), (2, 1), (3, 2)], mode, 7) for mode in ("constant", "reflect", "wrap")]
    windows = ops.view(x, (3, 5, 12, 3), lambda n, h, w, i: (n, 2 * h + i - 1, w), -np.inf)
    return [*padded, ops.transpose(x, (2, 0, 1)) + 1, ops.take(x, index, 1), ops.max(windows, 3), ops.nonzero(x > 1.5)]


@program
def stem(m):
    return [m.conv(m.input(F16, 2, 3, 18, 30), 48, 7, stride=2)]


@program
def sampling(m):
    return [ops.grid_sample(m.input(F32, 2, 3, 9, 11), m.input(F32, 2, 51, 55, 2))]


@program
def sparse_sampling(m):
    return [ops.grid_sample(m.input(F32, 1, 3, 200, 180), m.input(F32, 1, 75, 75, 2))]


@program
def sampling_halves(m):
    return [ops.grid_sample(m.input(F16, 1, 16, 9, 11), m.input(F16, 1, 33, 33, 2), padding="border")]


@program
def many_tiles(m):
    batch = sym.symbol("batch", 0, hint=2)
    return [m.conv(m.conv(m.input(F16, batch, 64, 13, 12), 64, 1), 64, 3, groups=2), *linear(m, F32, 72)]


@program
def windows(m):
    """Images that end inside a box, with a dilation, a residual, and a result in float32."""
    x = m.conv(m.input(F16, sym.symbol("batch", 1, 4, 2), 64, 19, 11), 64, 1)
    x = m.conv(x, 64, 3, dilation=2)
    x = x + m.conv(m.conv(x, 96, 3), 64, 3)
    image, filters = ops.moveaxis(m.input(F16, 1, 19, 11, 64), -1, 1), m.weight(F16, 64, 64, 3, 1)
    return [x, ops.moveaxis(primitives.conv(image, filters, [1, 1], [(2, 0), (0, 0)], [1, 1], 1), 1, -1)]


@program
def wide(m):
    return [ops.linear(m.input(F16, 300, 64), m.weight(F16, 320, 64), m.weight(F16, 320)) + m.input(F16, 300, 320)]


@program
def three_blocks(m):
    """The queries are whole blocks of 64, but no whole tiles of 128."""
    q, k, v = (m.input(F16, 3, 2, length, 32) for length in (320, 150, 150))
    return [ops.attention(q, k, v, m.given(m.random.random((3, 1, 1, 150)) > 0.3))]


@program
def strided(m):
    x = m.conv(m.input(F16, 2, 32, 10, 12), 32, 3, stride=2)
    return [m.conv(x, 32, 5, stride=2), m.conv(m.input(F16, 1, 32, 9, 12), 16, 5, stride=3)]


@program
def activations(m):
    special = [-200, 200, 0, 3e38, np.inf, -np.inf, np.nan]
    x = m.given(np.concatenate([np.linspace(-12, 12, 249), special]).astype(np.float32))
    return [ops.gelu(x), ops.gelu(x, "tanh"), ops.silu(x), ops.sigmoid(x), ops.tanh(x), ops.tanh(x * 1e-4) * 1e4]


@program
def quotients(m):
    """As bits, because a division must round exactly."""
    special = np.array([0.0, -0.0, np.inf, -np.inf, 3e38], np.float32)
    x = m.given(np.concatenate([special, np.arange(1, 500, dtype=np.float32), m.draw(F32, (500,))]))
    return [ops.bitcast(x / divisor, I32) for divisor in (3, 6, 49, 255, 1.7, 2 - 2**-23, 0.3, -7)]


@program
def normed_product(m):
    x = m.input(F16, sym.symbol("rows", 1, 300, 70), 96)
    y = x + ops.linear(m.input(F16, x.shape[0], 3072), m.weight(F16, 96, 3072), m.weight(F16, 96))
    return [ops.layer_norm(y, -1), y]


@program
def windowed(m):
    """A sliding window. One row sees nothing, and a mask of low numbers leaves another seeing everything alike."""
    q, k, v = (m.input(F16, 1, 4, length, 32) for length in (150, 540, 540))
    behind = 3 * np.arange(150)[:, None] + 80 - np.arange(540)
    seen = (behind >= 0) & (behind < 100) & (np.arange(150)[:, None] != 70)
    low = np.where(seen, m.draw(F16, seen.shape), np.finfo(np.float16).min)
    return [ops.attention(q, k, v, m.given(seen)), ops.attention(q * 0, k, v, m.given(low))]


@program
def long_attention(m):
    """Heads that share their keys, a depth that is no power of two, and more keys than the stages hold."""
    length = sym.symbol("length", 1, 4096, 410)
    q, k, v = m.input(F16, 1, 2, 270, 40), m.input(F16, 1, 1, length, 40), m.input(F16, 1, 1, length, 16)
    k, v = (ops.view(x, (1, 2, *x.shape[2:]), lambda n, h, *rest: (n, 0, *rest)) for x in (k, v))
    both = m.input(F16, 2, 300, 2, 2, 32)
    keys, values = (ops.view(both, (2, 4, 300, 32), lambda n, h, s, d, i=i: (n, s, i, h // 2, d)) for i in range(2))
    keys, values = (ops.reshape(x, (8, 300, 32)) for x in (keys, values))
    return [ops.attention(q, k, v, causal=True), ops.attention(m.input(F16, 8, 65, 32) * 2, keys, values) + 1]


@program
def padded_text(m):
    """Sizes without bounds, and samples of which the mask leaves nothing, a little and all."""
    batch, length = sym.symbol("batch", 1, hint=3), sym.symbol("length", 1, hint=520)
    q, k, v = m.input(F16, batch, 1, 70, 16), m.input(F16, batch, 1, length, 16), m.input(F16, batch, 1, length, 16)
    mask = m.given(np.arange(520) < np.array([0, 130, 520])[:, None, None, None], (batch, 1, 1, length))
    return [ops.attention(q, k, v, mask), ops.attention(q, k, v, mask, causal=True)]


@program
def spoilt_keys(m):
    """NaNs in hidden keys, a last block whose only score is -inf, and rows whose NaNs an exporter's guard zeroes."""
    q, k, v = np.abs(m.draw(F16, (1, 2, 70, 16))), m.draw(F16, (1, 2, 193, 16)), m.input(F16, 1, 2, 193, 16)
    hidden, last, seen = k.copy(), k.copy(), k.copy()
    hidden[:, :, 100:], last[:, :, -1], seen[:, 0, 7] = np.nan, -np.inf, np.nan
    q, hidden, last, seen = map(m.given, (q + np.float16(0.1), hidden, last, seen))
    masked = ops.attention(q, hidden, v, m.given(np.arange(193) < 100))
    return [masked, ops.attention(q, last, v), primitives.attention(q, seen, v, None, 0.25, zeroes_nans=True)]


@program
def extreme_scores(m):
    """Scores near 1e9 of either sign, with ties, and heads whose depth is summed in two pieces."""
    levels = m.random.integers(1, 9, (1, 2, 200, 1)) * np.array([512, -512])[:, None, None]
    q, k = (m.given(np.broadcast_to(x, (1, 2, n, 80)).astype(np.float16)) for x, n in ((4096, 70), (levels, 200)))
    usual = (m.input(F16, 2, 130, 96) for _ in "qkv")
    return [ops.attention(q, k, m.input(F16, 1, 2, 200, 80)), ops.attention(*usual)]


@program
def equal_rows(m):
    """Sums that are the same for every row, in kernels that take several rows at once."""
    short, long = (ops.broadcast_to(m.input(F32, length), (9, length)) for length in (96, 9000))
    return [ops.softmax(x) * m.input(F32, *x.shape) for x in (short, long)]


@program
def wide_window(m):
    return [m.conv(m.conv(m.conv(m.input(F16, 1, 32, 8, 12), 32, 1), 32, 7, groups=32), 16, 1)]


@program
def decoding(m):
    length = sym.symbol("length", 1, 4096, 700)
    q, k, v = m.input(F16, 3, 4, 1, 16), m.input(F16, 3, 2, length, 16), m.input(F16, 3, 2, length, 16)
    mask = (m.random.random((3, 1, 1, 700)) > 0.2) & (np.arange(700) < np.array([0, 130, 700])[:, None, None, None])
    k, v = (ops.view(x, (3, 4, length, 16), lambda n, h, *rest: (n, h // 2, *rest)) for x in (k, v))
    return [ops.attention(q, k, v, m.given(mask, (3, 1, 1, length))), ops.attention(ops.narrow(k, 2, 0, 1) * 2, k, v)]


@program
def scatters(m):
    at = m.given(m.random.integers(-1, 7, 40))
    bases = [(m.input(dtype, 6), m.input(dtype, 40)) for dtype in (F32, DType.I8)]
    return [ops.scatter(base, [at], updates, combine) for base, updates in bases for combine in COMBINERS]


@program
def scattered_rows(m):
    at = [m.given(m.random.integers(-1, 7, (45, 1))), ops.arange(32)]
    return [ops.scatter(m.input(F32, 6, 32), at, m.input(F32, 45, 32), combine) for combine in ("add", "max")]


@program
def scans_and_sorts(m):
    keys = m.draw(F32, (2, 45)).round(1)
    keys[0, :4] = np.nan, -0.0, 0.0, -np.inf
    x = m.given(keys)
    sums = [ops.cumsum(m.input(I64, 3, 70), axis) for axis in (0, 1)]
    sums += [ops.logcumsumexp(x, 1), ops.erfinv(ops.tanh(x / 2))]
    return [*sums, primitives.scan(x, "max", 1), primitives.argsort(x, 1), primitives.argsort(x, 1, True, 5)]


@program
def many_sorts(m):
    keys = m.draw(F32, (3, 45)).round(1)
    keys[0, :5] = np.nan, -0.0, 0.0, -np.inf, np.inf
    x = m.given(keys, (3, sym.symbol("length", 6, 60, 45)))
    limits = m.given(np.array([[2**31 - 1, -(2**31), 0, -(2**31), 7]], np.int32))
    sorts = [primitives.argsort(y, 1, descending) for y in (x, limits) for descending in (False, True)]
    return [*sorts, primitives.argsort(x, 1, True, 5), primitives.argsort(x, 1, False, 1)]


@program
def long_sorts(m):
    keys = m.draw(F32, (2, 200)).round(1)
    keys[0, :5] = np.nan, -0.0, 0.0, -np.inf, np.inf
    limits = m.given(m.random.choice([2**31 - 1, -(2**31), 0], (1, 130)).astype(np.int32))
    return [primitives.argsort(m.given(keys), 1, True, 20), primitives.argsort(limits, 1)]


@program
def turned(m):
    """Neither operand lies along the sum."""
    a, b = m.input(F16, 2, 136, 152), m.given(m.draw(F16, (2, 136, 104), 0.1))
    return [ops.matmul(ops.swapaxes(a, 1, 2), b), ops.matmul(m.input(F16, 70, 136), ops.select(b, 0, 1))]


@program
def scalar_operations(m):
    special = np.array([0.0, -0.0, 0.5, -2.5, 1.0, 6.0, np.inf, np.nan], np.float32)
    pairs = [(m.given(np.repeat(special, 8)), m.given(np.tile(special, 8)))]
    pairs += [(m.input(dtype, 64), m.input(dtype, 64)) for dtype in (I64, DType.U8, DType.BOOL)]
    applied = [
        (name, pair[: op.arity]) for name, op in SCALAR_OPS.items() for pair in pairs if op.accepts(pair[0].dtype)
    ]
    results = [primitives.elementwise(name, *operands) for name, operands in applied if name != "where"]
    half = m.input(F16, 64)
    return [*results, ops.bitcast(half, DType.I16), ops.cast(half * 9, DType.I8), ops.where(half > 0, half, -0.0)]


def traced(name):
    with Tracer() as tracer:
        outputs = PROGRAMS[name](maker := Maker(tracer))
    return tracer.finish(outputs), maker


def assert_runs_right(graph, maker, backend, make_runtime, tf32=False):
    """Builds the graph, runs it on the maker's inputs, and compares with the NumPy interpreter."""
    lowered = lower(graph, backend, Options(tf32=tf32))
    runtime = make_runtime(lowered, pack_weights(lowered.folding, maker.parameters))
    expected = interpret(graph, maker.inputs, maker.parameters)
    assert_agree(graph, run(Executor(lowered.plan, runtime), maker.inputs), expected, tf32)


def run(executor, inputs, times=1):
    """The outputs of the last of so many calls. The first finds its outputs poisoned."""
    runtime, made = executor.runtime, {}
    blocks = [runtime.allocate(array.nbytes, 0) for array in inputs]
    for block, array in zip(blocks, inputs):
        runtime.upload(block.pointer, np.ascontiguousarray(array), 0)

    def allocate(position, dense):
        if position not in made:
            made[position] = runtime.allocate(dense.nbytes, 0)
            runtime.upload(made[position].pointer, np.full(dense.nbytes, 0xFF, np.uint8), 0)
        return dense, made[position].pointer

    for _ in range(times):
        stepper = getattr(runtime, "stepper", None)
        results = executor.run([x.pointer for x in blocks], tuple(x.shape for x in inputs), 0, allocate, stepper)
    executor.finish(0)
    return [
        runtime.download(made[position].pointer, dense.nbytes, 0).view(dense.dtype.numpy).reshape(dense.shape)
        for position, dense in enumerate(results)
    ]


def assert_agree(graph, results, expected, tf32=False):
    for value, got, want in zip(graph.outputs, results, expected, strict=True):
        if value.dtype.is_float:
            tolerance = {F16: 4e-3, DType.BF16: 3e-2}.get(value.dtype, 8e-3 if tf32 else 2e-5)
            np.testing.assert_allclose(
                got.astype(float), want.astype(float), tolerance, tolerance, err_msg=str(value.node)
            )
        else:
            np.testing.assert_array_equal(got, want, err_msg=str(value.node))
