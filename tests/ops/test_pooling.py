import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import assert_matches_at_other_sizes, draw


def unpool(x):
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(values, indices, 2, output_size=x.shape[2:])


def fractional(x):
    return (
        F.fractional_max_pool2d(x, (2, 3), (3, 4), return_indices=True, _random_samples=x[:, :, 0, :2].abs()),
        F.fractional_max_pool3d(x[None], 2, (1, 3, 4), return_indices=True, _random_samples=x[None, :, 0, 0, :3].abs()),
    )


CASES = {
    "max": lambda x: (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, (3, 2), (2, 1), (1, 0), (1, 2), ceil_mode=True, return_indices=True),
        F.max_pool3d(x, 2, 1, 1, return_indices=True),
    ),
    "average": lambda x: (
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, (2, 3), divisor_override=5),
        F.avg_pool1d(x[0], 3, 1, 1),
        F.avg_pool3d(x, 2),
    ),
    "adaptive_average": lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (4, 3), (11, 13), (None, 1))],
    "adaptive_max": lambda x: [F.adaptive_max_pool2d(x, size, True) for size in (1, (4, 3), (11, 5))],
    "adaptive_other_ranks": lambda x: (F.adaptive_avg_pool1d(x[0], 4), F.adaptive_max_pool3d(x, (2, 3, 2), True)),
    "lp": lambda x: F.lp_pool2d(x, 2, 3, 2),
    "unpool": unpool,
    "fractional": fractional,
}


def image(batch=2, height=8, width=9):
    # Mostly negative, so that a maximum which saw the padding as zero would show.
    return (draw(batch, 3, height, width, high=0.2),)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    assert_matches_eager(CASES[name], image())


@pytest.mark.parametrize("name", ["max", "average", "adaptive_average", "adaptive_max"])
def test_symbolic_sizes(name):
    assert_matches_at_other_sizes(CASES[name], image(2, 10, 14), image(3, 13, 10), image(4, 7, 17))


def test_every_small_ceil_mode_geometry():
    geometries = [(k, s, p) for k, s, p in itertools.product((1, 2, 3, 4), (1, 2, 3, 5), (0, 1, 2)) if 2 * p <= k]

    def pool(x):
        return [(F.max_pool1d(x, *g, 1, True), F.avg_pool1d(x, *g, True, g[0] % 2 == 0)) for g in geometries]

    assert_matches_eager(pool, (draw(1, 2, 9),))


def test_indices_take_the_first_tie_and_the_last_nan():
    x = torch.tensor([1, 1, 0, 2, math.nan, math.nan, -math.inf, -math.inf, -math.inf]).expand(1, 1, 2, 9)
    assert_matches_eager(lambda x: F.max_pool2d(x, (2, 3), (1, 2), 1, return_indices=True), (x.contiguous(),))


def test_compiled(device):
    def program(x):
        pooled = CASES["max"](x)[:2], CASES["average"](x)[1], unpool(x)
        return pooled, F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (3, 4))

    assert_matches_eager(program, image(), device)
