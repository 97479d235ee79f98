import math

import pytest
import torch

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import assert_matches_at_other_sizes, draw
from truefuse import ops
from truefuse.ir import DType, Tracer, sym


def rows(length):
    """One rises so steeply that a single shift would lose its early terms. Others are not finite."""
    x = draw(6, length, low=-3, high=3)
    x[1] += torch.linspace(-900, 900, length)
    x[2, : length // 2], x[3, length // 2], x[4, length // 3], x[5] = -math.inf, math.inf, math.nan, -math.inf
    return x


@pytest.mark.parametrize("length", [1, 16, 17, 257, 4100])
def test_logcumsumexp_matches_eager(length, device):
    assert_matches_eager(lambda x: (x.logcumsumexp(1), x.T.logcumsumexp(0)), (rows(length),), device)


def test_logcumsumexp_of_a_symbolic_length():
    others = [(rows(length),) for length in (2, 16, 33, 300)]
    assert_matches_at_other_sizes(lambda x: x.logcumsumexp(1), (rows(40),), *others)


def test_the_work_of_logcumsumexp_grows_as_the_length_does():
    with Tracer() as tracer:
        graph = tracer.finish([ops.logcumsumexp(tracer.input("x", DType.F32, (1_000_000,)), 0)])
    assert max(sym.hint(node.output.size) for node in graph.nodes) <= 16_000_000
