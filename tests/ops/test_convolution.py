import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import assert_matches_at_other_sizes, draw, together

CASES = {
    "plain": lambda x, w, b: (F.conv2d(x, w, b), F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2)), F.conv2d(x[0], w, b)),
    "grouped": lambda x, w, b: (F.conv2d(x, w[:, :2], b, groups=2), F.conv2d(x, w[:, :1], b, 2, 1, groups=4)),
    "named_padding": lambda x, w, b: (F.conv2d(x, w, b, padding="same"), F.conv2d(x, w, padding="valid", dilation=2)),
    "other_ranks": lambda x, w, b: (
        F.conv1d(x[:, :, 0], w[..., 0], b, 2, 1),
        F.conv3d(x[:, None], w[:, None], b, (1, 2, 1), (1, 0, 1)),
    ),
    "transposed": lambda x, w, b: (
        F.conv_transpose2d(x, w, b, 2, 1, 1),
        F.conv_transpose2d(x, w[:, :2], b, (2, 3), (1, 0), (1, 2), 2, (2, 1)),
        F.conv_transpose3d(x[:, :, None], w[:, :, None], None, (2, 1, 2)),
        torch.convolution(x, w, b, [1], [1], [2], True, [1], 1),
    ),
    "unfold": lambda x, w, b: (F.unfold(x, (2, 3), (2, 1), (1, 0), (1, 2)), F.unfold(x[0], 2)),
    "fold": lambda x, w, b: [
        F.fold(F.unfold(x, *geometry).cos(), x.shape[2:], *geometry)
        for geometry in [((2, 3), (2, 1), (1, 0), (1, 2)), (3, 2, 2, (2, 3)), (2, 1, 0, 3)]
    ],
    "shuffle": lambda x, w, b: (
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(F.pixel_shuffle(x, 2).transpose(2, 3), 2),
        F.channel_shuffle(torch.cat([x, -x[:, :2]], 1), 3),
    ),
    "pad": lambda x, w, b: [
        F.pad(x, (1, -2, 0, 3, 1, 0), value=2.5),
        *(F.pad(x, pads, mode) for pads in [(3, 1, 0, 2), (2, -1, -1, 1)] for mode in ("reflect", "replicate")),
        F.pad(x, (3, 1, 0, 2), "circular"),
    ],
}


def inputs(batch=2, height=7, width=9):
    return draw(batch, 4, height, width), draw(4, 4, 3, 2), draw(4)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    assert_matches_eager(CASES[name], inputs())
    assert_matches_at_other_sizes(CASES[name], inputs(), inputs(3, 10, 12))


def test_every_small_transposed_geometry():
    geometries = [
        (taps, stride, padding, extra, dilation)
        for taps, stride, padding, dilation in itertools.product((1, 2, 5), (1, 2, 3), (0, 3), (1, 2, 3))
        for extra in {0, max(stride, dilation) - 1}
    ]

    def convolve(x, w):
        return [F.conv_transpose1d(x, w[..., :k], None, s, p, extra, 2, d) for k, s, p, extra, d in geometries]

    assert_matches_eager(convolve, (draw(2, 4, 8), draw(4, 3, 5)))


def test_compiled(device):
    def program(x, w, b):
        return CASES["transposed"](x, w, b)[1], CASES["fold"](x, w, b)[1], together(CASES, "shuffle", "pad")(x, w, b)

    assert_matches_eager(program, inputs(), device)
