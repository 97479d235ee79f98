"""Weights are rounded where they lie, by the same arithmetic in NumPy and in PyTorch."""

import numpy as np
import pytest
import torch

from truefuse.frontends.aten.meta import to_numpy
from truefuse.frontends.aten.tensor_source import TensorSource
from truefuse.ir import Graph, interpret
from truefuse.quantization import weights
from truefuse.quantization.weights import QuantizedMatrix


@pytest.mark.parametrize(("kind", "step"), [("int8", 1 / 254), ("fp8", 1 / 28), ("int4", 1 / 10)])
def test_a_tensor_gets_the_levels_that_an_array_does(kind, step, device, monkeypatch):
    monkeypatch.setattr(weights, "_HOST_CHUNK", 1000)
    monkeypatch.setattr(weights, "_DEVICE_CHUNK", 1000)
    torch.manual_seed(0)
    tensor, factors = torch.randn(128, 50).bfloat16().to(device).T, np.linspace(1, 2, 128, dtype=np.float32)
    tensor[7] = 0
    ours = QuantizedMatrix.of("w", tensor, kind, factors, TensorSource)
    theirs = QuantizedMatrix.of("w", to_numpy(tensor), kind, factors)
    assert {x.tensor.device for x in ours.arrays.values()} == {tensor.device}
    assert np.asarray(ours.arrays["w.levels"]).tobytes() == theirs.arrays["w.levels"].tobytes()
    assert ours.error == pytest.approx(theirs.error, rel=1e-3)
    (got,), want = interpret(Graph.of([ours.dequantized()]), (), ours.arrays), to_numpy(tensor.float()) * factors
    assert (abs(got - want) <= 1.001 * step * abs(want).max(1, keepdims=True)).all()
