import pytest
import torch

from truefuse.dynamo.lowering import TORCH_TRT_DECOMPOSITIONS
from truefuse.pytorch.extensions.converters import DYNAMO_ATEN_CONVERTERS
from truefuse.pytorch.extensions.passes import PASSES


@pytest.fixture(autouse=True)
def clean_slate():
    """Withdraws whatever the test registered."""
    with torch.no_grad():
        yield
    for registry in (DYNAMO_ATEN_CONVERTERS, TORCH_TRT_DECOMPOSITIONS, PASSES):
        registry.clear()


@pytest.fixture
def no_compiling(monkeypatch):
    """Calling this makes any later lowering of a graph fail the test."""

    def forbid():
        monkeypatch.setattr("truefuse.pipeline.build.lower", lambda *_, **__: pytest.fail("a graph was compiled"))

    return forbid
