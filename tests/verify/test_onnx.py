"""The same promise for ONNX models, where there is nothing to fall back to."""

import numpy as np
import onnx
import onnxruntime
import pytest

import truefuse
import truefuse.onnx
from tests.verify import faults
from truefuse import ops
from truefuse.ir import Op


def parse(text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = rng.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    for node in model.graph.node:
        node.name = f"make_{node.output[-1]}"
    return model.SerializeToString()


LAYERS = parse(
    """g (float[37, 24] x) => (float[37, 24] y) {
        a = MatMul(x, u)  b = Sin(a)  c = Sub(b, x)  d = Softmax<axis = 0>(c)  y = MatMul(d, v)
    }""",
    u=(24, 24),
    v=(24, 24),
)
SAMPLING = parse(
    """g (float[1, 2, 5, 5] x, float[1, 3, 3, 2] grid) => (float[1, 2, 3, 3] y) {
        a = GridSample<mode = "linear">(x, grid)  y = Exp(a)
    }"""
)
RECURRENT = parse(
    """g (float[300, 2, 16] x) => (float[1, 2, 16] y) {
        gain = Constant<value_float = 6.0>()  strong = Mul(r, gain)  steps, y = RNN<hidden_size = 16>(x, w, strong)
    }""",
    w=(1, 16, 16),
    r=(1, 16, 16),
)


def sampling_nearest(patch, device):
    right = ops.grid_sample
    patch.setattr(ops, "grid_sample", lambda x, grid, mode, *rest, **named: right(x, grid, "nearest", *rest, **named))


PLANTED = {
    "converter": (SAMPLING, sampling_nearest, "make_a"),
    "pass simplify": (
        LAYERS,
        faults.rule(Op.ELEMENTWISE, lambda node: ops.cos(*node.inputs) if node["fn"] == "sin" else None),
        "make_b",
    ),
    "kernel": (LAYERS, faults.scheduled("make_a", faults.storing(faults.without_tail), faults.Contraction), "make_a"),
}


@pytest.mark.parametrize("stage", PLANTED)
def test_fault_raises_with_a_case_that_runs(stage, device, monkeypatch):
    model, plant, node = PLANTED[stage]
    plant(monkeypatch, device)
    with pytest.raises(truefuse.VerificationError) as caught:
        truefuse.onnx.InferenceSession(model, device=device)
    assert (caught.value.stage, caught.value.node) == (stage, node)
    assert onnxruntime.InferenceSession(caught.value.case).get_outputs()
    with pytest.raises(truefuse.VerificationError):
        truefuse.onnx.InferenceSession(caught.value.case, device=device)


def test_chaotic_recurrence_is_no_false_alarm():
    verification = truefuse.report(truefuse.onnx.InferenceSession(RECURRENT, device="cpu")).verification
    assert verification.passed
    assert "rounding" in {attempt.outcome for attempt in verification.attempts}
