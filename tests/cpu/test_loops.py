"""Loop kernels in vector form: tails, masks, strides, gathers, reductions and sorts."""

import numpy as np
import pytest

from tests.cpu.harness import assert_agrees, build, check, each_isa, guarded, normal, run, trace
from truefuse import ops
from truefuse.ir import DType, primitives, sym

pytestmark = pytest.mark.usefixtures("fast_paths")


def views(x):
    shape = x.shape
    return [
        ops.transpose(x) + 1,
        ops.flip(x, -1) * x,
        ops.narrow(x, 2, 1, (shape[2] - 1) // 2, 2),
        ops.narrow(x, 2, shape[2] - 1, (shape[2] + 1) // 2, -2),
        ops.pad(ops.narrow(x, 2, shape[2] - 2, shape[2] // 2, -2), [(0, 0), (0, 0), (1, 2)]),
        ops.pad(x, [(0, 0), (1, 2), (3, 1)], value=7),
        ops.pad(x, [(0, 0), (1, 1), (2, 2)], "reflect"),
        primitives.view(x, shape, lambda i, j, k: (i, j, (k * 5 + j) // 3 % shape[2])),
        ops.cast(ops.iota(shape, lambda i, j, k: (i - 3 * k) // 4), DType.F32) + ops.cast(x, DType.F32),
    ]


@each_isa
def test_views(arch):
    check(views, [normal(3, 5, 37)], arch=arch)


@pytest.mark.parametrize("dtype", [DType.F16, DType.I8, DType.I64])
def test_views_of_other_types(dtype):
    check(views, [(normal(3, 5, 37) * 20).astype(dtype.numpy)])


def reductions(x):
    whole, flags = ops.cast(x * 9, DType.I32), x > 1.5
    found = [ops.softmax(x), ops.layer_norm(x, [-2, -1], None, None), ops.argmax(x, -1), ops.prod(x, 0)]
    for axis in (1, 2):
        found += [ops.sum(x, axis), ops.max(x, axis), ops.min(whole, axis), ops.any(flags, axis)]
        found += [ops.all(~flags, axis), ops.sum(ops.cast(whole, DType.I64), axis)]
    return found


@each_isa
def test_reductions(arch):
    check(reductions, [normal(3, 150, 83)], arch=arch)


@each_isa
def test_reductions_down_the_columns_of_a_large_tensor(arch):
    def columns(x, v):
        return [ops.softmax(x, 1), ops.argmax(x, 1), ops.sum(x * x, (0, 1)), ops.any(x > 3, 1), ops.matmul(v, x)]

    engine = check(columns, [normal(2, 67, 1101), normal(2, 3, 67)], arch=arch)
    assert sum(kernel.entry.startswith("columns") for kernel in engine.plan.kernels) >= 3


@each_isa
@pytest.mark.parametrize("rows", [4, 7])
def test_a_few_rows_share_one_pass_over_a_large_matrix(arch, rows):
    engine = check(ops.matmul, [normal(rows, 1030), normal(1030, 1101)], arch=arch)
    assert [kernel.entry.split("_")[0] for kernel in engine.plan.kernels] == ["columns"]


@each_isa
@pytest.mark.parametrize("side", [48, 47])
def test_narrow_groups_are_summed_a_channel_at_a_time(arch, side):
    def normed(x, weight):
        return ops.conv(ops.group_norm(ops.conv(x, weight) + 100, 8, None, None), weight)

    engine = check(normed, [normal(2, 32, side, side)], [normal(32, 32, 1, 1)], arch, tolerance=1e-5)
    (_, _, first_stage, *_) = engine.plan.kernels
    assert first_stage.entry.startswith("loops") and "vgather_f32" not in first_stage.source


@each_isa
@pytest.mark.parametrize("channels", [96, 128])
def test_each_channel_reads_the_moments_of_its_group(arch, channels):
    def normed(x, up, down):
        return ops.conv(ops.group_norm(ops.conv(x, up), channels // 4, None, None), down)

    weights = [normal(channels, 4, 1, 1), normal(4, channels, 1, 1)]
    check(normed, [normal(1, 4, 80, 80)], weights, arch, tolerance=1e-5, uses="columns")


@each_isa
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_the_ends_of_padded_rows_have_their_own_loops(arch, mode):
    for widths in ((3, 1), (0, 19)):
        check(lambda x, w=widths: ops.pad(x, [(0, 0), (2, 1), w], mode) * 2, [normal(7, 9, 43)], arch=arch, uses="rows")


@each_isa
@pytest.mark.parametrize("count", [3, 16, 37])
def test_records_are_loaded_in_fours_and_stored_in_pairs(arch, count):
    def mixed(x):
        a, b, c, d, e = (ops.select(x, -1, i) for i in range(1, 6))
        return ops.stack([ops.sin(a * b - c) + ops.cos(d), ops.flip(ops.sin(d) + ops.cos(e), -1)], -1)

    check(mixed, [normal(3, count, 6)], arch=arch)


@each_isa
@pytest.mark.parametrize("count", [2, 3, 4])
def test_planes_are_interleaved_without_a_scatter(arch, count):
    def pixels(*images):
        return [ops.swapaxes(x, 0, 1) * 3 for x in images]

    types = (np.float32, np.float16, np.uint8, np.int16, np.int32)
    images = [(normal(count, 100 + i) * 40 + 128).astype(dtype) for i, dtype in enumerate(types)]
    for kernel in check(pixels, images, arch=arch, tolerance=0).plan.kernels:
        assert "vinterleaved" in kernel.source or kernel.entry.startswith("transposing")
    graph, _ = trace(pixels, images[:3], shapes=[(count, sym.symbol(name, 1, 999, 200)) for name in "abc"])
    engine = build(graph, arch=arch)
    for length in (1, 5, 7, 11, 16, 29):
        assert_agrees(engine, graph, {}, [x[:, :length].copy() for x in images[:3]], tolerance=0)


@each_isa
def test_every_small_step_reads_no_further_than_its_last_element(arch):
    def spaced(*rows):
        return [ops.tanh(ops.narrow(x, 0, 0, 48, step)) for step, x in enumerate(rows, 3)]

    check(spaced, [guarded(normal(47 * step + 1)) for step in range(3, 11)], arch=arch)


@each_isa
def test_part_of_a_vector_of_narrow_elements_reads_no_further(arch):
    rows = [guarded(np.arange(1, 14).astype(dtype)) for dtype in (np.int8, np.float16, np.uint16, np.uint32)]
    check(lambda *rows: [ops.tanh(ops.cast(x, DType.F32) / 9) for x in rows], rows, arch=arch)


@each_isa
def test_masks_and_narrow_integers_fill_whole_registers(arch):
    def narrow(a, b, x, y, wide):
        joined = ops.concat([x, ops.flip(y, -1)], 0)
        return [a & ~b, ops.any(a & b, 1), joined, ops.where(x < y, x * y, x - y), ops.max(x, 1), -wide]

    masks, levels = ([normal(9, 331, seed=i + j) for i in range(2)] for j in (0, 2))
    inputs = [*(x > 1.7 for x in masks), *((x * 60).astype(np.int8) for x in levels), (masks[0] * 9e3).astype("h")]
    check(narrow, inputs, arch=arch, uses="narrow")


@each_isa
@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_half_floats_that_are_only_moved_keep_their_bits(arch, dtype):
    def moved(x, y):
        return [ops.pad(ops.concat([x, y], 1), [(0, 1), (0, 0)], value=-1.5), ops.where(ops.flip(x, 0) > 0, x, 7)]

    x, y = np.arange(1 << 16, dtype=np.uint16).reshape(2, 256, 128).view(dtype.numpy)
    joined, chosen = run(build(trace(moved, [x, y])[0], arch=arch), [x, y])
    assert joined.tobytes() == np.vstack([np.hstack([x, y]), np.full((1, 256), -1.5, dtype.numpy)]).tobytes()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(chosen.astype("f"), np.where(x[::-1] > 0, x.astype("f"), 7))


@each_isa
def test_a_channels_first_input_is_filtered_along_its_rows(arch):
    def filtered(x, square, wide):
        spaced = primitives.conv(x, wide, (2, 1), ((0, 1), (4, 0)), (1, 3), 6)
        return [primitives.conv(x, square, (1, 1), ((1, 1), (1, 1)), (1, 1), 6), spaced]

    engine = check(filtered, [normal(2, 6, 45, 77)], [normal(6, 1, 3, 3), normal(6, 1, 2, 4)], arch)
    assert all(kernel.entry.startswith(("loops", "rows")) for kernel in engine.plan.kernels)


@each_isa
@pytest.mark.parametrize("count", [4, 20, 37])
def test_evenly_spaced_elements(arch, count):
    def spaced(x, pixels):
        return [ops.tanh(ops.select(x, -1, 2)), ops.tanh(ops.cast(ops.select(pixels, -1, 1), DType.F32) / 255)]

    x = normal(2, count + 1, 3)[:, 1:].copy()
    assert "vload_spaced" in check(spaced, [x, np.abs(x * 60).astype(np.uint8)], arch=arch).source


@each_isa
@pytest.mark.parametrize("count", [80, 81, 83])
def test_distances_between_rows_are_summed_along_four_rows_at_a_time(arch, count):
    def distances(a, b):
        return ops.sum(ops.abs(ops.expand_dims(a, 1) - ops.expand_dims(b, 0)), -1)

    source = check(distances, [normal(64, 125), guarded(normal(count, 125))], arch=arch).source
    assert "vsum_fours" in source and "vload_spaced" not in source


@each_isa
@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.uint32, np.int16])
def test_integer_reductions_over_the_whole_range(arch, dtype):
    x = np.random.default_rng(0).integers(0, 1 << 64, (3, 70, 83), np.uint64).astype(dtype)
    combiners = ("add", "mul", "max", "min")
    check(lambda x: [primitives.reduce(x | 1, fn, [axis]) for fn in combiners for axis in (1, 2)], [x], arch=arch)


@each_isa
def test_float64_reductions(arch):
    check(lambda x: [ops.softmax(x), ops.min(x, 2), ops.max(x, 1)], [normal(3, 150, 83).astype(np.float64)], arch=arch)


@each_isa
def test_gathers_by_a_table_or_a_formula(arch):
    # The table rises slowly, then quickly, then falls, and then rises with one entry out of place.
    table = np.concatenate([np.arange(32) // 3, np.arange(32) * 2, 40 - np.arange(32) // 2, 50 + np.arange(32) // 4])
    table[-3] = 2

    def gathers(x, grouped, scales, table):
        return [ops.take(x, table, 1), ops.resize(x, [192], "linear"), ops.tanh(grouped) * ops.expand_dims(scales, 1)]

    engine = check(gathers, [normal(3, 64), normal(50, 16, 3), normal(16)], [table.astype(np.int32)], arch)
    assert "vgather_near" in engine.source


def test_sizes_without_bounds():
    graph, _ = trace(
        lambda x: views(x) + reductions(x), [normal(1)], shapes=[(3, sym.symbol("m", 2), sym.symbol("n", 3))]
    )
    engine = build(graph)
    for shape in [(3, 2, 3), (3, 140, 49)]:
        assert_agrees(engine, graph, {}, [normal(*shape)])


@each_isa
def test_long_sums_keep_their_digits_and_their_infinities(arch):
    x = np.full((130, 40_001), 0.1, np.float32)
    x[1, 77], x[2, 40_000], x[3, 5] = np.inf, -np.inf, np.nan
    rows, columns = run(
        build(trace(lambda x, y: [ops.sum(x, 1), ops.sum(y, 0)], [x, x.T])[0], arch=arch), [x, x.T.copy()]
    )
    for sums in (rows, columns):
        np.testing.assert_allclose(sums, x.astype(np.float64).sum(1), rtol=5e-7)


def test_each_part_of_a_concatenation_is_computed_only_where_it_is_kept():
    def joined(*parts):
        return ops.concat([ops.tanh(x) for x in parts], 1)

    engine = check(joined, [normal(40, 19), normal(40, 50), normal(40, 21)])
    assert engine.source.count("for (i64 piece") == 3


@each_isa
def test_division_by_a_constant_rounds_as_division_does(arch):
    x = np.concatenate([normal(100_000), np.arange(-3000, 3000), [np.inf, -np.inf, np.nan, -0.0, 3e38]]).astype("f")
    divisors = [6, -3, 255, 0.25, 0.1, 2**0.5]
    with np.errstate(over="ignore"):
        wanted = [x / np.float32(divisor) for divisor in divisors]
    np.testing.assert_array_equal(
        run(build(trace(lambda x: [x / d for d in divisors], [x])[0], arch=arch), [x]), wanted
    )


@each_isa
@pytest.mark.parametrize("channels", [2, 3, 8])
def test_sampling_from_a_copy_with_channels_side_by_side(arch, channels):
    inputs = [normal(3, channels, 9, 11), normal(3, 13, 15, 2), normal(1, 13, 15, 2)]

    def samples(image, grid, shared):
        return [
            ops.grid_sample(image, grid),
            ops.grid_sample(image, ops.broadcast_to(shared, grid.shape), padding="border"),
        ]

    check(samples, inputs, arch=arch, uses="sampling")


@each_isa
@pytest.mark.parametrize("width", [1, 2, 23])
def test_neighbours_are_gathered_in_pairs(arch, width):
    # Many points lie on and past the edges, where a pair holds a pixel that must not count, even if it is infinite.
    image, grid = normal(2, 5, 3, width), normal(2, 7, 9, 2)
    image[0, 0, 1, 0] = image[1, 4, 2, -1] = np.inf

    def samples(image, grid):
        return [ops.grid_sample(image, grid), ops.grid_sample(image * 1.5, grid * 0.9, padding="border")]

    engine = check(samples, [image, grid], arch=arch)
    assert "vgather_2" in engine.source


@each_isa
def test_transposing_a_square_at_a_time(arch):
    def crossed(x, y, halves):
        return [ops.swapaxes(x, 1, 2) * y + ops.cast(ops.swapaxes(halves, 1, 2), DType.F32)]

    check(
        crossed, [normal(2, 67, 45), normal(2, 45, 67), normal(2, 67, 45, dtype=np.float16)], arch=arch, uses="transp"
    )


@each_isa
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.uint32, np.int64, np.float64])
def test_transposing_keeps_every_bit_of_every_width(arch, dtype):
    bits = np.random.default_rng(0).integers(0, 1 << 64, (67, 45), np.uint64)
    x = bits.view(dtype) if dtype is np.float64 else (bits % 2 if dtype is np.bool_ else bits).astype(dtype)
    engine = build(trace(lambda x: primitives.copy(ops.transpose(x)), [x])[0], arch=arch)
    assert "tf_transpose" in engine.source and run(engine, [x])[0].tobytes() == x.T.tobytes()


@pytest.mark.parametrize("length", [5, 100, 1500])
def test_sorts_are_stable(length):
    floats = np.round(normal(3, length) * 4)
    floats[:, 1], floats[0, 3], floats[1, 2], floats[2, 0] = np.nan, -np.inf, -0.0, np.nan
    whole = (normal(3, length) * 50).astype(np.int8)

    def everything(*values):
        return [primitives.argsort(x, 1, down, count) for x in values for down in (False, True) for count in (None, 4)]

    check(everything, [floats, whole])


@each_isa
@pytest.mark.parametrize("length", [67, 1003])
def test_sorts_and_selections_of_every_width_of_key(arch, length):
    # The rows are distinct, full of ties, all equal, and in order.
    x = np.stack([normal(length), np.round(normal(length)), np.ones(length), np.linspace(-2, 2, length)])
    bits = np.random.default_rng(0).integers(0, 1 << 64, x.shape, np.uint64)
    inputs = [x.astype("f"), 1 + x * 1e-12, *(bits.astype(t) for t in (np.int32, np.uint32, np.int64, np.uint64))]
    cases = [(down, count) for down in (False, True) for count in (None, 1, 7, length // 9)]
    graph, _ = trace(lambda *values: [primitives.argsort(x, 1, *case) for x in values for case in cases], inputs)
    results = iter(run(build(graph, arch=arch), inputs))
    for keys in inputs:
        for down, count in cases:
            turned = -keys if keys.dtype.kind == "f" else ~keys
            np.testing.assert_array_equal(next(results), np.argsort(turned if down else keys, 1, "stable")[:, :count])
