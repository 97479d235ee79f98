"""Each rewrite fires where it should, stays away where it would be wrong, and keeps the graph's values."""

import json
import math

import numpy as np
import pytest

from tests.cuda.programs import F16, F32, Maker
from truefuse import ops
from truefuse.errors import GraphError
from truefuse.ir import DType, Op, Tracer, interpret, primitives, sym
from truefuse.ir.serialize import decode_graph, encode_graph
from truefuse.passes.attention import expand_attention
from truefuse.passes.pipeline import optimize
from truefuse.passes.reductions import Splitting

LOWEST = float(np.finfo(np.float32).min)


def optimized(build, op, lanes=1):
    """The nodes of one kind that are left."""
    with Tracer() as tracer:
        outputs = build(maker := Maker(tracer))
    graph = tracer.finish(outputs)
    result = optimize(graph, lambda graph: graph, Splitting(lanes, lanes))
    for got, want in zip(*(interpret(each, maker.inputs, maker.parameters) for each in (result, graph)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
    return [node for node in result.nodes if node.op is op]


def spelled_out(adjust, axis=-1, guard=False):
    def build(m):
        q, k, v = (m.input(F32, 2, 3, 6, 8) for _ in range(3))
        mask = m.random.random((2, 1, 6, 6)) > 0.3
        mask[0, 0, 2] = False
        # A hidden key, and a query that spoils its row.
        mask[1, 0, :, 4], m.inputs[1][1, 0, 4], m.inputs[0][1, 1, 3] = False, np.nan, np.nan
        weights = ops.softmax(adjust(ops.matmul(q * 0.5, ops.swapaxes(k, -1, -2)), m.given(mask), m), axis)
        return [ops.matmul(ops.where(ops.isnan(weights), 0.0, weights) if guard else weights, v)]

    return build


@pytest.mark.parametrize(
    ("adjust", "guard"),
    [
        (lambda s, mask, m: s / 3.0, False),
        (lambda s, mask, m: (s + m.input(F32, 6, 6)) * 0.7, False),
        (lambda s, mask, m: ops.where(mask, s, LOWEST), False),
        (lambda s, mask, m: ops.where(~mask, -math.inf, s * 2.0), False),
        (lambda s, mask, m: ops.where(mask, s, -math.inf), True),
    ],
)
def test_attention_is_recognised_with_its_scale_and_mask(adjust, guard):
    assert len(optimized(spelled_out(adjust, guard=guard), Op.ATTENTION)) == 1


@pytest.mark.parametrize(
    "build",
    [
        spelled_out(lambda s, mask, m: s, axis=-2),
        spelled_out(lambda s, mask, m: ops.where(mask, s, -3.0)),
        spelled_out(lambda s, mask, m: ops.where(mask, s, -2e18) / 8.0),
        spelled_out(lambda s, mask, m: ops.tanh(s)),
    ],
)
def test_what_only_resembles_attention_is_left_alone(build):
    assert not optimized(build, Op.ATTENTION)


@pytest.mark.parametrize(("offset", "causal"), [(0, True), (1, False)])
def test_only_the_causal_mask_becomes_the_causal_flag(offset, causal):
    def build(m):
        q = m.input(F32, 2, 5, 4)
        return [ops.attention(q, q, q, ops.constant(np.tri(5, k=offset, dtype=bool)))]

    (node,) = optimized(build, Op.ATTENTION)
    assert (node["causal"], len(node.inputs)) == (causal, 3 if causal else 4)


@pytest.mark.parametrize("mode", [{}, {"causal": True}, {"masked_rows": "nan"}, {"zeroes_nans": True}], ids=str)
@pytest.mark.parametrize("queries", [4, 9])
def test_expanded_attention_means_the_same(mode, queries):
    with Tracer() as tracer:
        m = Maker(tracer)
        q, k, v, bias = (m.input(F32, 3, *shape) for shape in [(queries, 8), (6, 8), (6, 5), (queries, 6)])
        fused = primitives.attention(q, k, v, bias, 0.3, **mode)
        graph = tracer.finish([expand_attention(fused.node), fused])
    _, k, v, bias = m.inputs
    k[0, 2], v[1, 3, 1], v[1, 1, 0], bias[0, :2, 2], bias[2, 1] = np.nan, np.nan, np.inf, LOWEST, -np.inf
    np.testing.assert_allclose(*interpret(graph, m.inputs), rtol=1e-5, atol=1e-5)


def test_attention_over_no_keys_is_zero():
    def build(m):
        k = m.given(np.zeros((0, 8), np.float32), (sym.symbol("keys", 0, 9), 8))
        return [ops.matmul(ops.softmax(ops.matmul(m.input(F32, 3, 8), ops.transpose(k))), k)]

    assert len(optimized(build, Op.ATTENTION)) == 1


def test_a_mask_that_is_a_parameter_is_never_read():
    def build(m):
        q, m.parameters["mask"] = m.input(F32, 2, 5, 4), np.zeros((5, 5), np.float32)
        return [ops.attention(q, q, q, ops.parameter("mask", F32, (5, 5)))]

    assert len(optimized(build, Op.ATTENTION)[0].inputs) == 4


def test_sibling_layers_merge_even_if_one_has_no_bias():
    def build(m):
        x = m.input(F32, 5, 16)
        layers = [ops.linear(x, m.weight(F32, 8 * n, 16), m.weight(F32, 8 * n) if n > 1 else None) for n in (1, 2, 3)]
        return [*map(ops.transpose, layers), ops.tanh(ops.linear(x, m.weight(F32, 8, 16)))]

    assert sorted(node.output.shape[-1] for node in optimized(build, Op.MATMUL)) == [8, 48]


@pytest.mark.parametrize("length", [20480, 20483, sym.symbol("length", 1, hint=17003)], ids=str)
def test_long_reductions_are_split(length):
    def build(m):
        x = m.given(m.draw(F32, (2, length)) + 50, (2, length))
        return [ops.var(x, 1), ops.max(-x, 1), ops.mean(x, 1), ops.var(x)]

    reductions = optimized(build, Op.REDUCE, lanes=64)
    assert all(sym.hint(node.inputs[0].shape[axis]) < 2048 for node in reductions for axis in node["axes"])


@pytest.mark.parametrize(("least", "checked"), [(1, 1), (0, 7)])
def test_a_repeated_index_is_checked_once_unless_its_row_may_be_empty(least, checked):
    def build(m):
        x = m.input(F32, 5, sym.symbol("width", least, 9, 7))
        index = ops.broadcast_to(m.given(np.array([[4], [0], [2]])), (3, x.shape[1]))
        return [ops.gather(x, [ops.checked_index(index, 5), ops.positions(index.shape, 1)])]

    assert [sym.hint(node.inputs[0].size) for node in optimized(build, Op.CHECK)] == [3 * checked]


def test_a_round_trip_is_dropped_only_through_a_wider_type():
    assert not optimized(lambda m: [ops.cast(ops.cast(m.input(F32, 4), DType.F64), F32)], Op.ELEMENTWISE)
    assert len(optimized(lambda m: [ops.cast(ops.cast(m.input(F32, 4), F16), F32)], Op.ELEMENTWISE)) == 2


@pytest.mark.parametrize(("fill", "views"), [(0.0, 0), (1.0, 1)])
def test_only_zero_padding_moves_into_a_convolution(fill, views):
    widths = [(0, 0), (0, 0), (1, 2), (0, 1)]
    assert (
        len(optimized(lambda m: [m.conv(ops.pad(m.input(F32, 1, 2, 4, 4), widths, value=fill), 3, 3)], Op.VIEW))
        == views
    )


@pytest.mark.parametrize(("start", "concats"), [(3, 0), (2, 1)])
def test_a_slice_of_one_part_skips_the_concatenation(start, concats):
    def build(m):
        return [ops.narrow(ops.transpose(ops.concat([m.input(F32, 2, 3), m.input(F32, 2, 4)], 1)), 0, start, 3)]

    assert len(optimized(build, Op.CONCAT)) == concats


@pytest.mark.parametrize(
    ("dtypes", "widened", "found"),
    [((F16, F16), "qk", [F16]), ((F16, F16), "v", [F32]), ((F32, F16), "", [])],
    ids=["queries and keys widened", "values widened", "queries that would lose digits"],
)
def test_attention_in_two_dtypes_is_recognised_if_nothing_is_lost(dtypes, widened, found):
    with Tracer() as tracer:
        m = Maker(tracer)
        q, k, v = (m.input(dtype, 2, 6, 8) for dtype in (dtypes[0], *dtypes))
        q, k, v = (ops.cast(x, F32) if name in widened else x for name, x in zip("qkv", (q, k, v)))
        weights = ops.softmax(ops.cast(ops.matmul(q * 0.5, ops.swapaxes(k, -1, -2)), F32))
        graph = tracer.finish([ops.matmul(ops.cast(weights, v.dtype), v)])
    result = optimize(graph, lambda graph: graph, Splitting())
    assert [node.output.dtype for node in result.nodes if node.op is Op.ATTENTION] == found
    np.testing.assert_allclose(*(interpret(each, m.inputs)[0] for each in (result, graph)), atol=4e-3)


def test_holes_are_stored_with_the_graph_and_only_where_a_weight_has_some():
    with Tracer() as tracer:
        m = Maker(tracer)
        x = m.given(np.array([[[1, np.nan, 1]]], np.float32))
        graph = tracer.finish([ops.conv_transpose(x, m.weight(F32, 1, 1, taps), None, 2) for taps in (3, 4)])
    data = json.loads(json.dumps(encode_graph(graph, [])))
    stored = decode_graph(data, [])
    assert ["holes" in node.attrs for node in stored.nodes if node.op is Op.CONV] == [True, False]
    assert [np.isnan(y).sum() for y in interpret(stored, m.inputs, m.parameters)] == [3, 4]
    next(attrs for _, _, attrs, *_ in data["nodes"] if "holes" in attrs)["holes"] = "some"
    with pytest.raises(GraphError, match="holes"):
        decode_graph(data, [])


def test_a_view_of_a_number_is_a_number():
    def build(m):
        halves = primitives.reshape(ops.full((4, 6), 2.0, F32), (4, 2, 3))
        return [m.input(F32, 4, 3) * (ops.select(halves, 1, 0) + ops.select(halves, 1, 1))]

    assert len(optimized(build, Op.ELEMENTWISE)) == 1


@pytest.mark.parametrize(("rows", "stages"), [(3, 2), (4, 1)])
def test_long_contiguous_rows_are_split_only_if_too_few_for_the_threads(rows, stages):
    with Tracer() as tracer:
        graph = tracer.finish([ops.sum(tracer.input("x", F32, (rows, 20000)), 1)])
    result = optimize(graph, lambda graph: graph, Splitting(rows=128, contiguous_rows=4))
    assert sum(node.op is Op.REDUCE for node in result.nodes) == stages
