"""Runs tables of small programs against eager PyTorch.

A table maps a name to a function of the family's inputs. The interpreter runs each with static and with symbolic
sizes; one compiled engine runs them all together.
"""

import torch

from tests.aten.harness import assert_matches_eager


def draw(*shape, low=-1.0, high=1.0):
    """Uniform values that depend only on the arguments."""
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    return torch.rand(shape, generator=generator) * (high - low) + low


def assert_matches_at_other_sizes(function, inputs, *others, **options):
    """Converts once, with a symbol for each size in which the sets of inputs differ."""
    dynamic = tuple(
        {axis: torch.export.Dim.AUTO for axis in range(x.ndim) if any(y.shape[axis] != x.shape[axis] for y in rest)}
        for x, *rest in zip(inputs, *others)
    )
    assert_matches_eager(function, inputs, dynamic_shapes=dynamic, more_inputs=list(others), **options)


def together(table, *names):
    return lambda *inputs: [table[name](*inputs) for name in names or table]
