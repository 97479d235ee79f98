"""Each case in onnx_cases.py, through a verified engine, against ONNX Runtime."""

import inspect

import pytest

import truefuse.onnx
from tests.cases import onnx_cases
from tests.onnx.helpers import assert_same, runtime_outputs

CASES = [name for name, _ in inspect.getmembers(onnx_cases, inspect.isfunction) if not name.startswith("_")]


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    model, feeds = getattr(onnx_cases, name)()
    session = truefuse.onnx.InferenceSession(model.SerializeToString(), device=device)
    assert session.report.verified
    for feed in feeds:
        assert_same(session.run(None, feed), runtime_outputs(model, feed), 1e-4)
