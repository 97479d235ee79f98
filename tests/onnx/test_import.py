"""Imported graphs, run in the interpreter against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import truefuse
import truefuse.onnx
from tests.support.onnx_models import assert_imports_right, interpreted, normal, parse
from truefuse.frontends.onnx import import_model
from truefuse.ir import Op
from truefuse.passes.pipeline import optimize
from truefuse.passes.reductions import Splitting


def primitives(model):
    return {node.op for node in import_model(truefuse.onnx.load(model)).graph.walk()}


def ints(**arrays):
    return {name: np.array(values, np.int64) for name, values in arrays.items()}


def test_shape_arithmetic_leaves_nothing_to_run():
    text = """g (float[N,T,8] x) => (float[A,B,C,D] y) <float half = {0.5}> {
        shape = Shape(x)
        n = Gather(shape, zero)
        t = Slice(shape, ones, twos)
        f = Cast <to = 1> (t)
        scaled = Mul(f, half)
        rounded = Ceil(scaled)
        count = Cast <to = 7> (rounded)
        kept = Slice(x, zeros, count, ones)
        batch = Unsqueeze(n, zeros)
        wanted = Concat <axis = 0> (batch, minus, twos, minus)
        unknown = Equal(wanted, minus)
        known = Where(unknown, fallback, wanted)
        y = Reshape(kept, known)
    }"""
    model = parse(text, **ints(zero=0, zeros=[0], ones=[1], twos=[2], minus=[-1], fallback=[9, -1, 9, 4]))
    assert primitives(model) <= {Op.VIEW, Op.RESHAPE, Op.ASSUME}
    assert_imports_right(model, *({"x": normal(n, t, 8)} for n, t in ((2, 5), (1, 1), (3, 8))))


@pytest.mark.parametrize("operator", ["Add", "MatMul"])
def test_differently_named_axes_broadcast_whichever_is_one(operator):
    model = parse(f"g (float[A,B,2,2] a, float[C,3,2,2] b) => (float[D,3,2,2] y) {{ y = {operator}(a, b) }}")
    sizes = [(4, 3, 4), (1, 3, 5), (5, 1, 1), (1, 1, 1)]
    assert_imports_right(model, *({"a": normal(a, b, 2, 2), "b": normal(c, 3, 2, 2, seed=1)} for a, b, c in sizes))
    for a, b, c in [(2, 3, 4), (4, 3, 2), (2, 2, 2), (2, 4, 2)]:
        with pytest.raises(truefuse.InputError, match="does not broadcast"):
            interpreted(model, {"a": normal(a, b, 2, 2), "b": normal(c, 3, 2, 2)})


def test_a_long_chain_of_broadcasts_stays_small():
    names = [f"x{i}" for i in range(14)]
    inputs = ", ".join(f"float[{name}_size] {name}" for name in names)
    model = parse(f"g ({inputs}) => (float[N] y) {{ y = Sum({', '.join(names)}) }}")
    assert_imports_right(
        model, *({x: normal(n if i % 3 else 1, seed=i) for i, x in enumerate(names)} for n in (4, 1, 0)[::-1])
    )


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_slices_of_a_dynamic_axis(step):
    bounds = list(itertools.product([0, 2, -3, 9, -9, 2**31 - 1, -(2**63)], [0, 4, -1, -9, 2**62, -(2**31) - 1]))
    nodes = " ".join(f"y{i} = Slice(x, s{i}, e{i}, axis, step)" for i in range(len(bounds)))
    outputs = ", ".join(f"float[] y{i}" for i in range(len(bounds)))
    stored = {f"{side}{i}": [bound] for i, pair in enumerate(bounds) for side, bound in zip("se", pair)}
    model = parse(f"g (float[N] x) => ({outputs}) {{ {nodes} }}", **ints(**stored, axis=[0], step=[step]))
    assert_imports_right(model, *({"x": normal(n)} for n in (6, 1, 2, 12)))


def test_sizes_that_depend_on_the_data():
    text = """g (float[N,4] x) => (float[] y, int64[] steps) <float nothing = {0}> {
        positive = Greater(x, nothing)
        at = NonZero(positive)
        rows = Transpose(at)
        chosen = GatherND(x, rows)
        flags = Cast <to = 7> (positive)
        count = ReduceSum <keepdims = 0> (flags)
        steps = Range(zero, count, one)
        weights = Cast <to = 1> (steps)
        y = Mul(chosen, weights)
    }"""
    feeds = [{"x": x} for x in (normal(5, 4), -np.abs(normal(2, 4)), np.eye(1, 4, dtype=np.float32))]
    assert_imports_right(parse(text, **ints(zero=0, one=1)), *feeds)


def test_a_loop_that_grows_its_state_and_stops_early():
    text = """g (float[N] x, int64 trips, float limit) => (float[] grown, float[] totals) <bool go = {1}> {
        grown, totals = Loop(trips, go, x) <body = b (int64 i, bool c, float[] state)
            => (bool again, float[] longer, float total) {
            size = Abs(x)
            longer = Concat <axis = 0> (state, size)
            total = ReduceSum <keepdims = 0> (longer)
            again = Less(total, limit)
        }>
    }"""
    cases = [(3, 4, 100), (2, 50, 9), (1, 1, 0)]
    feeds = [{"x": normal(n), "trips": np.array(t), "limit": np.array(limit, np.float32)} for n, t, limit in cases]
    assert_imports_right(parse(text), *feeds)


def test_a_scan_with_axes_and_directions():
    text = """g (float[2] start, float[2,T] x) => (float[2] last, float[2,T] all) {
        last, all = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], body = b (float[2] state, float[2] row) => (float[2] next, float[2] seen) {
            scaled = Mul(state, w)
            next = Add(scaled, row)
            seen = Tanh(next)
        }>
    }"""
    assert_imports_right(parse(text, w=normal(2)), *({"start": normal(2, seed=1), "x": normal(2, t)} for t in (5, 1)))


def test_a_weight_first_used_in_a_branch_is_there_afterwards():
    text = """g (float[40] x, bool c) => (float[40] y) {
        t = If(c) <then_branch = a () => (float[40] p) { p = Mul(x, w) },
                   else_branch = b () => (float[40] q) { q = Identity(w) }>
        y = Sub(t, w)
    }"""
    assert_imports_right(
        parse(text, w=normal(40, seed=1)), *({"x": normal(40), "c": np.array(c)} for c in (True, False))
    )


def test_a_loop_that_fills_a_sequence():
    text = """g (float[3,2] x) => (float[] y) <int64 three = {3}, bool go = {1}> {
        parts = SplitToSequence <keepdims = 0> (x)
        empty = SequenceEmpty()
        filled = Loop(three, go, empty) <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
            d = Identity(c)
            part = SequenceAt(parts, i)
            negated = Neg(part)
            t = SequenceInsert(s, negated)
        }>
        y = ConcatFromSequence <axis = 1, new_axis = 1> (filled)
    }"""
    assert_imports_right(parse(text), {"x": normal(3, 2)})


def test_local_functions_pass_attributes_on_and_have_defaults():
    text = """g (float[2,3] x) => (float[2,3] y) { t = local.Outer <slope = 0.5> (x) y = local.Inner(t) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Outer <slope> (a) => (b) { t = local.Inner <leak: float = @slope> (a) b = Neg(t) }
    <domain: "local", opset_import: ["" : 18]>
    Inner <leak: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @leak> (a) }"""
    x = normal(2, 3)
    np.testing.assert_allclose(interpreted(parse(text), {"x": x})[0], np.where(x > 0, -0.25 * x, -0.5 * x))


def test_nodes_may_be_out_of_order():
    assert_imports_right(parse("g (float[3] x) => (float[3] y) { y = Exp(t) t = Neg(x) }"), {"x": normal(3)})


def test_one_error_lists_every_unsupported_node():
    text = """g (float[1,1,4,4] x, float[1,2,2,2] grid, bool c) => (float[] y, float[] z) {
        [first] a = local.Mystery(x)
        [second] b = com.microsoft.Enigma(a)
        y = If(c) <then_branch = t () => (float[] p) { [third] p = local.Riddle(b) },
                   else_branch = e () => (float[] q) { q = Neg(x) }>
        [fourth] z = GridSample <mode = "quintic"> (x, grid)
        [unused] u = local.Mystery(x)
    }"""
    with pytest.raises(truefuse.UnsupportedError) as caught:
        truefuse.onnx.InferenceSession(parse(text))
    for part in ("first (local.Mystery)", "second (com.microsoft.Enigma)", "third (local.Riddle)", "fourth", "quintic"):
        assert part in str(caught.value)
    assert "unused" not in str(caught.value)


OLDER_FORMS = [
    (7, "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)"),
    (7, 'y = Upsample <mode = "linear", scales = [1.0, 1.0, 2.0, 3.0]> (x)'),
    (10, "s = Constant <value = float[4] {1, 1, 0.6, 1.7}> () y = Resize(x, s)"),
    (10, 's = Constant <value = float[4] {1, 1, 0.6, 1.7}> () y = Resize <mode = "linear"> (x, s)'),
    (9, "y = Slice <starts = [1, -3], ends = [1000, -1], axes = [1, 3]> (x)"),
    (7, "y = Clip <min = -0.5> (x)"),
    (10, "y = Pad <pads = [0, 0, 1, -1, 0, 0, 2, 3], value = 1.5> (x)"),
    (10, 'y = Pad <pads = [0, 0, 1, 2, 0, 0, 2, -1], mode = "edge"> (x)'),
    (9, "y, i = TopK <k = 2, axis = 1> (x)"),
    (11, "y, z = Split <split = [1, 2], axis = 1> (x)"),
    (11, "u = Unsqueeze <axes = [-1, 0]> (x) y = Squeeze <axes = [0]> (u)"),
    (11, "y = ReduceSum <axes = [0, -1], keepdims = 0> (x)"),
    (11, "y = Hardmax <axis = 2> (x)"),
    (7, "y = Dropout <ratio = 0.9> (x)"),
    (7, "y = AveragePool <kernel_shape = [3, 2], pads = [1, 0, 1, 1]> (x)"),
    (
        10,
        "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, "
        "count_include_pad = 1, pads = [1, 1, 1, 1]> (x)",
    ),
    (11, 'y = MaxPool <kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER"> (x)'),
    (12, "m, y = MaxPool <kernel_shape = [2, 2], storage_order = 1> (x)"),
    (
        7,
        "r = Constant <value = float[2,5] {0, 0, 1, 4, 3, 0, 2.5, 2, 9, 9}> () "
        "y = MaxRoiPool <pooled_shape = [2, 3]> (x, r)",
    ),
    (7, "y = GlobalLpPool <p = 3> (x)"),
]


@pytest.mark.parametrize(("opset", "nodes"), OLDER_FORMS)
def test_operators_keep_the_meaning_of_their_opset(opset, nodes):
    model = parse(f"g (float[N,3,H,W] x) => (float[] y) {{ {nodes} }}", opset)
    model.graph.output[0].ClearField("type")
    assert_imports_right(model, {"x": normal(2, 3, 6, 7)}, {"x": normal(1, 3, 5, 4)})


@pytest.mark.parametrize(
    "attributes",
    [
        "strides = [2, 3], pads = [0, 1, 2, 0], dilations = [2, 1]",
        'strides = [2, 2], auto_pad = "SAME_UPPER"',
        'strides = [2, 2], auto_pad = "SAME_LOWER"',
        "strides = [2, 2], output_shape = [8, 9]",
    ],
)
def test_transposed_convolution(attributes):
    text = f"g (float[N,4,4,5] x) => (float[] y) {{ y = ConvTranspose <group = 2, {attributes}> (x, w) }}"
    assert_imports_right(parse(text, w=normal(4, 3, 3, 3)), {"x": normal(2, 4, 4, 5)})


@pytest.mark.parametrize(
    ("operator", "gates", "attributes", "more"),
    [
        (
            "RNN",
            1,
            'activations = ["LeakyRelu", "HardSigmoid"], activation_alpha = [0.3, 0.4], activation_beta = [0.6]',
            "",
        ),
        ("GRU", 3, "linear_before_reset = 0", ""),
        ("GRU", 3, "linear_before_reset = 1, clip = 0.7", ""),
        ("LSTM", 4, "input_forget = 0", ", h, p"),
        ("LSTM", 4, "input_forget = 1", ""),
    ],
)
def test_recurrent_layers_with_lengths(operator, gates, attributes, more):
    text = f"""g (float[T,3,2] x, int32[3] lengths) => (float[] y, float[] last) {{
        y, last = {operator} <direction = "bidirectional", hidden_size = 4, {attributes}> (x, w, r, b, lengths, h{more})
    }}"""
    weights = {"w": (2, 4 * gates, 2), "r": (2, 4 * gates, 4), "b": (2, 8 * gates), "h": (2, 3, 4), "p": (2, 12)}
    model = parse(text, **{name: 0.5 * normal(*shape) for name, shape in weights.items()})
    assert_imports_right(model, {"x": normal(5, 3, 2), "lengths": np.array([5, 0, 3], np.int32)})


@pytest.mark.parametrize("length", [23, 50, 94])
def test_a_transform_cuts_or_pads_to_its_length(length):
    text = f"""g (float[2,52,3,1] x, float[2,30,3,2] z) => (float[] whole, float[] half, float[] back) {{
        n = Constant<value = int64 {{{length}}}>()
        whole = DFT<axis = 1>(x, n)
        half = DFT<axis = 1, onesided = 1>(x, n)
        back = DFT<axis = 1, onesided = 1, inverse = 1>(z, n)
    }}"""
    x, z = normal(2, 52, 3, 1), normal(2, 30, 3, 2)
    whole, half, back = interpreted(parse(text, 17), {"x": x, "z": z})
    np.testing.assert_allclose(whole @ [1, 1j], np.fft.fft(x[..., 0], length, 1), atol=1e-5)
    np.testing.assert_allclose(half @ [1, 1j], np.fft.rfft(x[..., 0], length, 1), atol=1e-5)
    np.testing.assert_allclose(back[..., 0], np.fft.irfft(z @ [1, 1j], length, 1), atol=1e-6)


def test_a_long_transform_is_split():
    x = normal(2, 1200, 2)
    (y,) = interpreted(parse("g (float[2,1200,2] x) => (float[] y) { y = DFT(x) }", 20), {"x": x})
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.fft(x[..., 0] + 1j * x[..., 1]), atol=1e-4)


def test_determinants_pivot():
    x = normal(3, 5, 5)
    x[0, 0, 0], x[1, 2] = 0, 0
    assert_imports_right(parse("g (float[3,5,5] x) => (float[] y) { y = Det(x) }"), {"x": x})


@pytest.mark.parametrize("to", [17, 18, 19, 20])
def test_float8_rounds_as_its_numpy_type_does(to):
    x = np.concatenate([np.arange(2**16, dtype=np.uint16).view(np.float16), [np.inf]], dtype=np.float16)
    (y,) = interpreted(
        parse(f"g (float16[N] x) => (float[] y) {{ y = Cast <to = {to}, saturate = 0> (x) }}", 21), {"x": x}
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y.astype(np.float32), x.astype(y.dtype).astype(np.float32))


@pytest.mark.parametrize(
    ("node", "values", "message"),
    [("Gather", [3], "out of range"), ("Gather", [-4], "out of range"), ("Div", [0], "divided by zero")],
)
def test_invalid_integers_fail_the_call(node, values, message):
    model = parse(f"g (int64[3] x, int64[1] i) => (int64[] y) {{ y = {node}(x, i) }}")
    with pytest.raises(truefuse.InputError, match=message):
        interpreted(model, ints(x=[1, 2, 3], i=values))


@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize("offset", [0, 1])
def test_a_stored_causal_mask_is_recognised(boolean, offset):
    seen = np.tri(24, k=offset, dtype=bool)
    text = f"""g (float[2,24,8] q, float[2,8,24] k, float[2,24,8] v) => (float[2,24,8] y) {{
        bias = {"Where(mask, zero, hidden)" if boolean else "Identity(mask)"}
        scores = MatMul(q, k)
        masked = Add(scores, bias)
        weights = Softmax(masked)
        y = MatMul(weights, v)
    }}"""
    zero, hidden = np.float32(0), np.float32(-np.inf)
    model = parse(text, mask=seen if boolean else np.where(seen, zero, hidden), zero=zero, hidden=hidden)
    graph = optimize(import_model(truefuse.onnx.load(model)).graph, lambda graph: graph, Splitting())
    assert [node["causal"] for node in graph.nodes if node.op is Op.ATTENTION] == [offset == 0]
    assert_imports_right(model, {"q": normal(2, 24, 8), "k": normal(2, 8, 24), "v": normal(2, 24, 8, seed=1)})
