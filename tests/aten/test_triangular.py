"""Triangular systems, which gated delta networks solve for each chunk of a sequence."""

import pytest
import torch

from tests.aten.harness import Fn
from truefuse.testing import assert_matches_eager


@pytest.mark.parametrize(
    ("size", "options"),
    [(16, {"upper": False, "unitriangular": True}), (5, {"upper": True, "left": False})],
)
def test_only_the_named_triangle_is_read(size, options, device):
    torch.manual_seed(0)
    matrix = (torch.randn(2, 1, size, size) / size + 2 * torch.eye(size)).to(device)
    sides = torch.randn((3, size, 4) if options.get("left", True) else (3, 4, size), device=device)
    assert_matches_eager(Fn(lambda a, b: torch.linalg.solve_triangular(a, b, **options)), [matrix, sides])
