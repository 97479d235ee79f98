"""Each of the hard cases compiles whole through the public API, and behaves as in eager over a series of calls."""

import inspect

import pytest
import torch

import truefuse
from tests.aten.harness import assert_same, duplicate
from tests.cases import torch_cases

CASES = [f for name, f in inspect.getmembers(torch_cases, inspect.isfunction) if not name.startswith("_")]


def compile_whole(module, example, dynamic_shapes=None):
    settings = {"require_full_compilation": True, "disable_tf32": True}
    if dynamic_shapes:
        program = torch.export.export(module, example, dynamic_shapes=dynamic_shapes)
        compiled = truefuse.dynamo.compile(program, list(example), **settings)
    else:
        compiled = truefuse.compile(module, inputs=list(example), **settings)
    report = truefuse.report(compiled)
    assert report.verified and not report.fallback_ops
    return compiled


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case(case, device):
    def observe(prepare):
        torch.manual_seed(0)
        module, calls, *dynamic_shapes = case()
        calls = duplicate(calls, device)
        run = prepare(module.to(device), calls[0], *dynamic_shapes)
        return {"outputs": [run(*args) for args in calls], "inputs": calls}

    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same(observe(compile_whole), observe(lambda module, *_: module))
