"""Integer products, and weights that stay narrow, against the interpreter on the dequantised graph."""

import numpy as np
import pytest

from tests.cpu.harness import (
    assert_agrees,
    build,
    check,
    each_isa,
    each_isa_and,
    multiplies_bytes,
    normal,
    trace,
)
from truefuse import ops
from truefuse.backends.cpu import CpuBackend
from truefuse.backends.cpu.rewrites import integer
from truefuse.errors import UnsupportedError
from truefuse.ir import DType, primitives, sym

pytestmark = pytest.mark.usefixtures("fast_paths")
each_byte_isa = each_isa_and("vnni", "dot", "amx")


def levels(*shape, dtype=np.int8):
    """With the extremes in whole rows, whose products would saturate 16 bits."""
    limits = np.iinfo(dtype)
    x = np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x[0], x[-1] = limits.min, limits.max
    return x


def integer_products(a, a_zero, b, unsigned, b_zero):
    a = ops.cast(a, DType.I32) - ops.cast(a_zero, DType.I32)
    weights = ops.cast(b, DType.I32), ops.cast(unsigned, DType.I32) - ops.cast(b_zero, DType.I32)
    return [ops.matmul(a, ops.swapaxes(weight, 0, 1)) for weight in weights]


def integer_operands(rows, depth, columns, dtype=np.uint8):
    inputs = [levels(rows, depth, dtype=dtype), np.array(3, dtype)]
    return inputs, [levels(columns, depth), levels(columns, depth, dtype=np.uint8), levels(columns, 1, dtype=np.uint8)]


def convolution(groups, stride=(2, 1), padding=((1, 2), (2, 0)), dilation=(1, 2)):
    def convolve(x, zero, filters, scales, filter_zeros=None):
        image = ops.dequantize(x, ops.full((), 0.1, DType.F32), zero)
        return primitives.conv(image, ops.dequantize(filters, scales, filter_zeros), stride, padding, dilation, groups)

    return convolve


@each_byte_isa
@pytest.mark.parametrize("sign", [DType.I8, DType.U8])
def test_rows_of_either_sign_are_multiplied_exactly(arch, sign, monkeypatch):
    monkeypatch.setattr(integer, "type_to_multiply", lambda *_: sign)
    assert multiplies_bytes(check(integer_products, *integer_operands(29, 200, 37), arch).source)


@each_byte_isa
@pytest.mark.parametrize(("rows", "depth", "columns", "dtype"), [(1, 200, 37, np.int8), (29, 3402, 50, np.uint8)])
def test_integer_sums_are_exact(arch, rows, depth, columns, dtype):
    engine = check(integer_products, *integer_operands(rows, depth, columns, dtype), arch)
    assert multiplies_bytes(engine.source) and "_f32_" not in engine.source
    assert engine.target.arch == arch


@each_byte_isa
@pytest.mark.parametrize(("groups", "dtype"), [(1, np.uint8), (2, np.int8)])
def test_padding_is_the_zero_point(arch, groups, dtype):
    inputs = [levels(2, 20, 9, 11, dtype=dtype), np.array(101, dtype)]
    weights = [levels(26, 20 // groups, 3, 3), normal(26, 1, 1, 1), levels(26, 1, 1, 1)]
    assert multiplies_bytes(check(convolution(groups), inputs, weights[: groups + 1], arch).source)


@each_isa
def test_a_depthwise_convolution_reads_bytes(arch):
    inputs = [levels(2, 20, 9, 11, dtype=np.uint8), np.array(131, np.uint8)]
    engine = check(convolution(20), inputs, [levels(20, 1, 3, 3), normal(20, 1, 1, 1)], arch, uses="depthwise")
    assert "vload_where_u8" in engine.source or "vload_u8" in engine.source


@each_byte_isa
def test_a_thin_image_is_multiplied_in_whole_words(arch):
    inputs = [levels(1, 3, 64, 64, dtype=np.uint8), np.array(114, np.uint8)]
    stem = convolution(1, (2, 2), ((3, 3), (3, 3)), (1, 1))
    assert multiplies_bytes(check(stem, inputs, [levels(24, 3, 7, 7), normal(24, 1, 1, 1)], arch).source)


def test_the_zero_point_is_right_at_every_image_size():
    inputs = [levels(1, 8, 9, 11, dtype=np.uint8), np.array(77, np.uint8)]
    shapes = [(1, 8, sym.symbol("height", 1, 40, 9), sym.symbol("width", 3, 40, 11)), ()]
    graph, parameters = trace(convolution(1), inputs, [levels(26, 8, 3, 3), normal(26, 1, 1, 1)], shapes)
    engine = build(graph, parameters)
    assert multiplies_bytes(engine.source)
    for size in [(1, 3), (2, 4), (14, 9)]:
        assert_agrees(engine, graph, parameters, [levels(1, 8, *size, dtype=np.uint8) // 2 + 9, inputs[1]])


def test_a_scale_that_moves_along_the_sum_stays_in_it():
    def product(x, b, scales):
        return ops.matmul(ops.dequantize(x, ops.full((), 0.1, DType.F32)), ops.dequantize(b, scales))

    assert not multiplies_bytes(check(product, [levels(9, 64)], [levels(64, 80), normal(64, 1)]).source)


@each_isa
@pytest.mark.parametrize("rows", [3, 50])
def test_weights_alone_stay_in_8_bits(arch, rows):
    def product(x, b, scales):
        return ops.matmul(x, ops.dequantize(b, scales))

    engine = check(product, [normal(rows, 801)], [levels(801, 48), normal(48)], arch, uses="matmul")
    assert sum(engine.plan.weights) < 1.4 * 801 * 48


def block_scaled(bits, group, apart=1, signed=False):
    """A product with weights whose byte holds the levels that are `apart` steps from each other."""

    def product(x, packed, scales, zeros):
        shape = (packed.shape[0], x.shape[-1])
        stored = ops.cast(packed, DType.I32)
        if bits == 4:
            pairs = ops.view(stored, shape, lambda n, k: (n, k // (2 * apart) * apart + k % apart))
            stored = pairs >> ops.cast(ops.iota(shape, lambda n, k: k // apart % 2 * 4), DType.I32) & 15
            stored = (stored ^ 8) - 8 if signed else stored
        scales, zeros = (ops.view(y, shape, lambda n, k: (n, k // group)) for y in (scales, zeros))
        return ops.matmul(x, ops.swapaxes(ops.dequantize(stored, scales, zeros), 0, 1))

    return product


@each_isa
@pytest.mark.parametrize(
    ("bits", "group", "apart", "signed"), [(4, 32, 1, False), (4, 64, 32, True), (8, 256, 1, False)]
)
def test_block_scaled_weights_stay_narrow_for_any_number_of_rows(arch, bits, group, apart, signed):
    depth, columns = 1280, 120
    factors = (columns, depth // group)
    weights = [levels(columns, depth * bits // 8, dtype=np.uint8), normal(*factors), levels(*factors) % 8]
    shapes = [(sym.symbol("rows", 1, 64, 8), depth)]
    graph, parameters = trace(block_scaled(bits, group, apart, signed), [normal(8, depth)], weights, shapes)
    engine = build(graph, parameters, arch)
    assert f"tf_multiply_int{bits}_" in engine.source
    assert sum(engine.plan.weights) < 1.1 * sum(x.nbytes for x in weights)
    for rows in (1, 7, 30):
        assert_agrees(engine, graph, parameters, [normal(rows, depth)])
    lone = normal(1, depth)
    lone[0, 900] = np.inf
    assert not np.isfinite(engine.run([lone])["output0"]).any()


def test_a_float_engine_needs_no_extension():
    engine = check(ops.matmul, [normal(9, 64)], [normal(64, 80)])
    assert "+" not in engine.target.arch


def test_an_unknown_extension_is_refused_with_the_known_ones():
    with pytest.raises(UnsupportedError, match=r"no extension 'amx'; it has avx2\+vnni"):
        CpuBackend("avx2+amx")


@each_isa
@pytest.mark.parametrize(("dtype", "zero"), [(DType.U8, 0), (DType.U8, 131), (DType.I8, -5), (DType.U8, None)])
def test_rounding_to_levels_and_back_is_exact_at_ties_ends_and_nans(arch, dtype, zero):
    def there_and_back(x, stored):
        point = stored if zero is None else ops.full((), zero, dtype)
        whole = ops.quantize(x, point, dtype, int(dtype.lowest), int(dtype.highest))
        flipped = ops.bitcast(whole ^ dtype.convert(128), DType.I8 if dtype is DType.U8 else DType.U8)
        return [whole, flipped, ops.bitcast(ops.dequantize(whole, ops.full((), 0.5, DType.F32), point), DType.I32)]

    x = np.float32([*np.arange(-300, 300, 0.25), np.nan, np.inf, -np.inf, 1e30, -1e30, -0.0, 0.49999997])
    assert "nearest" in check(there_and_back, [x, np.array(77, np.uint8)], arch=arch).source
