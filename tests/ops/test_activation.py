import math

import pytest
import torch
import torch.nn.functional as F

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import draw, together

CASES = {
    "rectifiers": lambda x: (F.relu(x), F.relu6(x), F.leaky_relu(x, 0.2), F.hardtanh(x, -2, 3), F.rrelu(x)),
    "prelu": lambda x: (F.prelu(x, x[0, :, 0]), F.prelu(x, x[0, :1, 1])),
    "threshold": lambda x: (F.threshold(x, 0.5, -7), F.hardshrink(x), F.softshrink(x, 1.5)),
    "exponential": lambda x: (F.elu(x, 0.7), F.celu(x, 0.4), F.selu(x), torch.ops.aten.elu(x, 0.5, 2, 3)),
    "sigmoid": lambda x: (x.sigmoid(), F.logsigmoid(x), F.hardsigmoid(x), F.glu(x, 1), F.glu(x)),
    "gated": lambda x: (F.silu(x), F.mish(x), F.hardswish(x), F.gelu(x), F.gelu(x, approximate="tanh")),
    "softplus": lambda x: (F.softplus(x), F.softplus(x, 2, 3), F.softplus(x, -1), F.softsign(x)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), x.softmax(0, torch.float64), x[0, 0, 0].softmax(0)),
}


def spread(dtype=torch.float32):
    """Both sides of every kink, the kinks themselves, and values whose exponential overflows."""
    x = draw(2, 4, 10, low=-7, high=7)
    x[1, 0] = torch.tensor([0, 0.5, -0.5, 3, -3, 6, 25, -25, 200, -200])
    return x.to(dtype)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    assert_matches_eager(CASES[name], (spread(),))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_types(dtype):
    assert_matches_eager(together(CASES), (spread(dtype),))


def test_nan_passes_through():
    x = spread()
    x[1, 2, 3] = math.nan
    assert_matches_eager(together(CASES), (x,))


def test_integers():
    x = torch.arange(-8, 9)
    assert_matches_eager(
        lambda x: (x.relu(), F.relu6(x), F.hardtanh(x, -2, 3), F.threshold(x, 1, 9), x.sigmoid()), (x,)
    )


def test_safe_softmax_gives_zero_for_hidden_rows():
    x = torch.tensor([[-math.inf, -math.inf], [0, -math.inf], [1, 2]])
    assert_matches_eager(lambda x: (torch.ops.aten._safe_softmax(x, 1), x.softmax(1)), (x,))


def test_compiled(device):
    assert_matches_eager(together(CASES), (spread(),), device)
