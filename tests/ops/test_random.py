import pytest
import torch
import torch.nn.functional as F

from tests.aten.harness import convert

COUNT = 20_000

# Each program gets a tensor of ones. Its draws are compared with eager's by their distribution functions.
CASES = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn_like(x, dtype=torch.float64),
    "randint": lambda x: torch.randint(-3, 4, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 5),
    "random": lambda x: x.to(torch.uint8).random_(),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(3 * x, 0.5),
    "normal_in_place": lambda x: x.clone().normal_(-1, 2),
    "log_normal": lambda x: x.clone().log_normal_(0.5, 0.3),
    "exponential": lambda x: x.clone().exponential_(3),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(0.2 * x) + 2 * x.clone().bernoulli_(0.7),
    "dropout": lambda x: F.dropout(x, 0.25),
    "channel_dropout": lambda x: F.dropout1d(x[None, :, None].expand(1, -1, 2), 0.25).mean(-1),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.25, training=True),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "multinomial": lambda x: torch.multinomial(x[:4].cumsum(0) - 1, COUNT, replacement=True),
    "multinomial_distinct": lambda x: torch.multinomial(x[:, None] * torch.arange(4), 2) @ torch.tensor([4, 1]),
    "independent_draws": lambda x: torch.rand_like(x) + torch.rand_like(x),
    "independent_neighbours": lambda x: torch.rand_like(x).diff(),
}


def distribution_gap(a, b):
    """The Kolmogorov-Smirnov statistic. Rounding merges the atoms that differ only in their last bits."""
    a, b = (x.double().flatten().round(decimals=4).sort().values for x in (a, b))
    points = torch.cat([a, b])
    below = [torch.searchsorted(x, points, right=True) / len(x) for x in (a, b)]
    return (below[0] - below[1]).abs().max()


@pytest.mark.parametrize("name", CASES)
def test_distribution(name):
    torch.manual_seed(0)
    x = torch.ones(COUNT)
    actual, expected = convert(CASES[name], (x,))(x), CASES[name](x)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    # Two samples of one distribution differ by this much less than once in 100,000 tries.
    assert distribution_gap(actual, expected) < 0.025


def test_half_draws_never_reach_one():
    x = torch.ones(COUNT, dtype=torch.float16)
    assert convert(lambda x: torch.rand_like(x), (x,))(x).max() < 1


def test_compiled_draws_are_fresh_and_repeatable(device):
    def program(x):
        return torch.rand(COUNT, device=x.device), torch.randn_like(x), torch.randperm(500, device=x.device)

    x = torch.ones(COUNT, device=device)
    compiled = convert(program, (x,), device)
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    for a, b, again, eager in zip(first, second, compiled(x), program(x), strict=True):
        assert torch.equal(a, again)
        assert (a == b).float().mean() < 0.02
        assert distribution_gap(a, eager) < 0.025
    assert torch.equal(first[2].sort().values.cpu(), torch.arange(500))
