"""The GPU's own rewrites must not change what a graph computes."""

import numpy as np
import pytest

from tests.cuda.interpreted import InterpretedBackend
from tests.cuda.programs import F16, F32, I32, Maker, normed_product, traced, windowed
from truefuse import ops
from truefuse.backends.base import Options
from truefuse.backends.cuda.rewrites import convolution
from truefuse.backends.cuda.rewrites.pipeline import prepare
from truefuse.backends.cuda.target import Gpu
from truefuse.ir import DType, Graph, Op, Tracer, interpret, primitives, sym, validate
from truefuse.pipeline.lower import lower
from truefuse.schedule.kernel import typical_step
from truefuse.schedule.scheduler import schedule
from truefuse.verify.bounds import Recomputer
from truefuse.weights.recipes import recipes_of


def prepared(build):
    with Tracer() as tracer:
        outputs = build(maker := Maker(tracer))
    graph = tracer.finish(outputs)
    validate(rewritten := prepare(graph, Gpu.named("sm_90")))
    assert rewritten is not graph
    results = (interpret(each, maker.inputs, maker.parameters) for each in (rewritten, graph))
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(
            got.astype(float), want.astype(float), rtol=1e-3 * (got.dtype.kind == "f"), atol=1e-3
        )
    return rewritten


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("count", [7, 1500, None])
@pytest.mark.parametrize("length", [5000, sym.symbol("length", 2000, 9000, 5000)], ids=str)
@pytest.mark.parametrize("dtype", [F32, DType.U8], ids=str)
def test_long_sorts_stay_stable(dtype, length, count, descending):
    def build(m):
        keys = m.draw(dtype, (length, 2)).round()
        if dtype.is_float:
            keys[::97], keys[5::89] = np.nan, -np.inf
        return [primitives.argsort(m.given(keys, (length, 2)), 0, descending, count)]

    sorts = [node for node in prepared(build).nodes if node.op is Op.ARGSORT]
    assert all(node.inputs[0].shape[node["axis"]] <= 4096 for node in sorts)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize(("channels", "taps", "stride"), [(3, 7, 2), (3, 4, 4), (1, 3, 1), (2, 7, 1), (21, 3, 1)])
def test_convolutions_get_whole_vectors_of_channels(dtype, channels, taps, stride):
    def build(m):
        image = m.draw(dtype, (2, channels, 9, 14))
        image[0, 0, 4, 7] = np.inf  # must reach only the outputs whose window holds it
        return [m.conv(m.given(image, (2, channels, 9, sym.symbol("width", 8, 99, 14))), 5, taps, stride)]

    (conv,) = (node for node in prepared(build).nodes if node.op is Op.CONV)
    assert conv.inputs[0].shape[1] * dtype.itemsize % 16 == 0


@pytest.mark.parametrize(("groups", "channels", "filters", "left"), [(16, 4, 4, 2), (6, 8, 4, 2), (4, 2, 16, 2)])
def test_narrow_groups_are_merged(groups, channels, filters, left):
    def build(m):
        image = m.draw(F32, (2, groups * channels, 5, 6))
        image[1, 5, 2, 3] = np.nan
        return [m.conv(m.given(image), groups * filters, 3, 2, groups)]

    graph = prepared(build)
    assert [node["groups"] for node in graph.nodes if node.op is Op.CONV] == [left]


@pytest.mark.parametrize(("rank", "taps", "dilation"), [(1, 7, 1), (2, 3, 1), (2, 5, 2)])
def test_a_few_filters_take_a_row_of_taps_as_more_filters(rank, taps, dilation, monkeypatch):
    def build(m):
        image = m.draw(F32, (2, 18, *[11] * rank))
        image[(0, 0, *[4] * rank)] = np.inf
        return [m.conv(m.given(image), 3, taps, dilation=dilation)]

    monkeypatch.setattr(convolution, "_MANY_READS", 0)
    (conv,) = (node for node in prepared(build).nodes if node.op is Op.CONV)
    assert conv.inputs[1].shape == (3 * taps, 32, *[taps] * (rank - 1), 1)


@pytest.mark.parametrize(("channels", "filters", "groups"), [(3, 5, 1), (18, 1, 1), (21, 9, 1), (16, 2, 4)])
def test_rewrites_keep_the_holes_of_a_transposed_convolution(channels, filters, groups, monkeypatch):
    def build(m):
        image = m.draw(F32, (2, channels, 11))
        image[0, 1, 4] = np.nan
        return [ops.conv_transpose(m.given(image), m.weight(F32, channels, filters, 5), None, 2, groups=groups)]

    monkeypatch.setattr(convolution, "_MANY_READS", 0)
    assert all("holes" in node.attrs for node in prepared(build).nodes if node.op is Op.CONV)


def test_a_reflected_image_is_stored_and_a_sliced_one_is_not(monkeypatch):
    def build(m):
        x = m.input(F32, 1, 16, 6, 6)
        return [
            m.conv(y, 16, 3) for y in (ops.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect"), ops.narrow(x, 2, 1, 4))
        ]

    monkeypatch.setattr(convolution, "_MANY_READS", 0)
    assert [node.inputs[0].node.op for node in prepared(build).nodes if node.op is Op.CONV] == [Op.ELEMENTWISE, Op.VIEW]


def test_a_norm_adds_up_the_partial_sums_of_a_long_one():
    (product,) = (node for node in prepared(normed_product).nodes if node.op is Op.MATMUL)
    count, depth, _ = product.inputs[1].shape
    assert count > 1 and count * depth == 3072


def test_a_mask_bounds_the_keys_and_a_learnt_bias_does_not():
    def build(m):
        q = m.input(F16, 4, 512, 8)
        return [*windowed(m), ops.attention(q, q, q, m.weight(F16, 512, 512))]

    assert [len(node.inputs) for node in prepared(build).nodes if node.op is Op.ATTENTION] == [6, 6, 4]


def test_large_float32_operands_are_stored_along_the_sum():
    def build(m):
        a, b = (m.given(m.draw(F32, (1024, 512), 0.1)) for _ in "ab")
        return [ops.matmul(ops.swapaxes(a, 0, 1), b), ops.matmul(a, ops.swapaxes(b, 0, 1))]

    tasks = [task for task in schedule(prepared(build), []) if task.kernel.flops]
    assert [[x.space.value for x in task.buffers[:2]] for task in tasks] == [["slot", "slot"], ["input", "input"]]
    assert all(typical_step(x.offset, task.kernel.k[0]) == 1 for task in tasks for x in (task.kernel.a, task.kernel.b))


def test_padding_joins_a_concatenation_behind_a_transpose():
    def build(m):
        joined = ops.concat([m.input(F32, 2, 5, 6, channels) for channels in (7, 10)], 3)
        return [m.conv(ops.transpose(joined, (0, 3, 1, 2)), 8, 1)]

    images = [node for node in prepared(build).nodes if node.op is Op.CONCAT and node.output.shape[0] == 2]
    assert [[x.shape[3] for x in node.inputs] for node in images] == [[7, 10, 15]]


def test_what_no_template_takes_is_composed():
    def build(m):
        q, at = m.input(DType.F64, 2, 5, 8), m.given(np.array([0, 0, 2], I32.numpy))
        summed = ops.scatter(m.input(F16, 3), [at], m.input(F16, 3), "add")
        return [ops.attention(q, q, q, m.input(DType.BOOL, 5, 5), causal=True), summed]

    nodes = prepared(build).nodes
    assert all(node.op is not Op.ATTENTION for node in nodes)
    assert [node.output.dtype for node in nodes if node.op is Op.SCATTER] == [F32]


@pytest.mark.parametrize("name", ["windowed", "normed_product", "odd_convolutions"])
def test_the_search_for_a_wrong_kernel_can_follow_rewritten_graphs(name):
    graph, maker = traced(name)
    rewritten = prepare(graph, Gpu.named("sm_90"))
    sizes = {x: x.hint for value in graph.inputs for x in sym.symbols(*value.shape)}
    found = Recomputer(maker.parameters, sizes, False)(rewritten.outputs, dict(zip(rewritten.inputs, maker.inputs)))
    for value, want in zip(rewritten.outputs, interpret(graph, maker.inputs, maker.parameters), strict=True):
        assert (abs(found[value].real - want) <= found[value].reach).all()
        assert np.median(found[value].reach) < 0.05


@pytest.mark.parametrize(("follows", "copied"), [(False, {"q", "k", "gate", "up", "turned"}), (True, set())])
def test_an_engine_that_follows_its_model_copies_no_large_matrix(follows, copied):
    def layer(x, name, *shape):
        weight = ops.parameter(name, DType.F16, shape)
        return ops.matmul(x, weight) if name == "turned" else ops.linear(x, weight)

    with Tracer() as tracer:
        x = tracer.input("x", DType.F16, (16, 2048))
        q, k = (ops.swapaxes(ops.reshape(layer(x, name, 2048, 2048), (16, 16, 128)), 0, 1) for name in "qk")
        hidden = ops.silu(layer(x, "gate", 3072, 2048)) * layer(x, "up", 3072, 2048)
        normed = ops.layer_norm(layer(hidden, "down", 2048, 3072), [-1], None, None)
        graph = tracer.finish([ops.attention(q, k, k), layer(normed, "turned", 2048, 512)])
    recipes, _ = recipes_of(lower(graph, InterpretedBackend(), Options(follows_weights=follows)).folding)
    plain = {recipe.key for recipe in recipes_of(Graph.of([n.output for n in graph.nodes if n.op is Op.PARAMETER]))[0]}
    assert {name for recipe in recipes if recipe.key not in plain for name in recipe.parameters} == copied


@pytest.mark.parametrize("is_turned", [False, True])
def test_a_split_sum_shares_its_weights_with_a_whole_one(is_turned):
    def lowered(rows):
        with Tracer() as tracer:
            x, weight = tracer.input("x", F16, (rows, 4096)), ops.parameter("w", F16, (4096, 4096))
            product = ops.matmul(x, weight) if is_turned else ops.linear(x, weight)
            graph = tracer.finish([ops.layer_norm(product, [-1])])
        return lower(graph, InterpretedBackend(), Options())

    split, whole = lowered(16), lowered(1024)
    assert [next(x for x in each.graph.nodes if x.op is Op.MATMUL).output.ndim for each in (split, whole)] == [3, 2]
    assert len({recipe.key for each in (split, whole) for recipe in recipes_of(each.folding)[0]}) == 1
