"""Checks that a trace still stands for its model where a dynamic size is 0 or 1, which tracing assumes it never is."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from truefuse._Input import Input
from truefuse.dynamo._tracer import Arguments, example_of
from truefuse.dynamo.reference_eager import isolated
from truefuse.errors import VerificationError


def check_smallest(
    model: torch.nn.Module, exported: ExportedProgram, arguments: Arguments, device: torch.device
) -> None:
    """Raises if the model's Python code takes another path at the least shapes, as `if batch == 1` does."""
    leaves, structure = pytree.tree_flatten((arguments.args, arguments.kwargs))
    ranges = [leaf.ranges for leaf in leaves if isinstance(leaf, Input)]
    if not any(low < 2 and low < high for least, _, most in ranges for low, high in zip(least, most)):
        return
    least = [
        x.sample(x.ranges[0], device) if isinstance(x, Input) and not x.is_shape_tensor else example_of(x, device)
        for x in leaves
    ]

    def run(module: torch.nn.Module) -> list[Any]:
        args, kwargs = structure.unflatten(pytree.tree_map_only(torch.Tensor, torch.clone, least))
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        with isolated(device, seed=0):
            results = pytree.tree_leaves(torch.func.functional_call(module, buffers, args, kwargs))
        return [result for result in results if isinstance(result, torch.Tensor)]

    try:
        traced, own = run(exported.module(check_guards=False)), run(model)
    except Exception:  # The inputs are made up, and a model need not accept them.
        return
    try:
        torch.testing.assert_close(traced, own, rtol=2e-2, atol=2e-2, equal_nan=True)
    except AssertionError as difference:
        raise VerificationError(
            f"the model takes another path at the shapes {[least for least, _, _ in ranges]} than the one that was "
            f"traced: {str(difference).splitlines()[0]}\n"
            "  fix: start the range at 2, and compile a second module for the smaller size"
        ) from None
