"""Small ONNX files, written to the current folder."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def save(name, text, opset=18, weights=None, **options):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in (weights or {}).items())
    for node in model.graph.node:
        node.name = f"node_{node.output[0]}"
    onnx.save(model, name, **options)
    return name


def relu():
    return save("relu.onnx", "g (float[N, 3] x) => (float[N, 3] y) { r = Relu(x) y = Neg(r) }")


def weights():
    return {"w": np.random.default_rng(0).normal(size=(16, 20)).astype(np.float32)}


def dense(name="dense.onnx", scale=2.0, **options):
    text = f"""g (float[N, 16] x) => (float[N, 20] y) <float c = {{{scale}}}> {{
        product = MatMul(x, w)  active = Tanh(product)  scaled = Mul(active, c)  y = Softmax(scaled) }}"""
    return save(name, text, weights=weights(), **options)


def mixed_inputs():
    text = """g (float[N, 2] f, bool[4] b, int64[N] i, float s, float16[2] h, uint8[5] u) => (float[N, 2] y) {
        y = Mul(f, s) }"""
    return save("mixed.onnx", text)


def grid_sample(opset):
    text = f"""g (float[N, 1, 1, 256] x, float[N, 1, 9, 2] grid) => (float[N, 1, 1, 9] y) {{
        y = GridSample<mode = "{"linear" if opset >= 20 else "bilinear"}", align_corners = 1>(x, grid) }}"""
    return save("sample.onnx", text, opset)


def embedding():
    text = (
        "g (int64[1, S] ids, float[1, S, 1] mask) => (float[1, S, 20] y) { rows = Gather(w, ids) y = Mul(rows, mask) }"
    )
    return save("embedding.onnx", text, weights=weights())


def branchy():
    """Two branches, shape arithmetic and a captured tensor around the one `Erf`."""
    text = """g (float[N, 16] x, float[N, 20] z, bool flag) => (float[N, 20] y, float[N, 20] other) {
        a = MatMul(x, w)  side = Abs(z)  shape = Shape(a)  b = Relu(a)  other = Neg(side)
        flat = Flatten<axis = 0>(b)  bad = Erf(flat)  c = Reshape(bad, shape)
        d = If(flag) <then_branch = t () => (float[N, 20] p) { p = Add(c, side) },
                      else_branch = e () => (float[N, 20] q) { q = Sub(c, side) }>
        y = Sigmoid(d) }"""
    return save("branchy.onnx", text, weights=weights())
