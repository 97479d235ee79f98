import math

import numpy as np
import pytest
import torch

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import assert_matches_at_other_sizes, draw, together
from truefuse import ops
from truefuse.ir import DType, Tracer, interpret

CASES = {
    "sort": lambda x: (*x.sort(), *x.sort(0, descending=True), x.argsort(1), *x[0, 0, 0].sort()),
    "stable": lambda x: (*x.round().sort(stable=True, descending=True), x.round().argsort(dim=1, stable=True)),
    "topk": lambda x: (*x.topk(3), *x.topk(2, 1, largest=False), *x.topk(0)),
    "kthvalue": lambda x: (*x.kthvalue(2), *x.kthvalue(3, 1, keepdim=True)),
    "median": lambda x: (*x.median(1), *x.median(2, keepdim=True), x.median()),
    "nanmedian": lambda x: (*x.nanmedian(1), x.nanmedian()),
    "mode": lambda x: x.nan_to_num().round().mode(1).values,
    "search_out_of_order": lambda x: (torch.searchsorted(x, x.flip(1)), torch.bucketize(x, x[0, 0], right=True)),
    "search": lambda x: [torch.searchsorted(x.round().sort()[0], x.round(), right=right) for right in (False, True)],
}


def inputs(*shape):
    x = draw(*shape or (2, 5, 6), low=-2, high=2)
    x[1, 2, 3] = math.nan
    return (x,)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    assert_matches_eager(CASES[name], inputs())


def test_symbolic_sizes():
    assert_matches_at_other_sizes(together(CASES), inputs(), inputs(3, 8, 5))


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize("shape", [(9,), (9, 2), (0,)])
def test_unique_matches_numpy(shape, ascending):
    data = np.random.default_rng(0).integers(0, 3, shape)
    with Tracer() as tracer:
        graph = tracer.finish(ops.unique(tracer.input("x", DType.I64, shape), 0, ascending))
    values, first, inverse, counts = np.unique(data, True, True, True, axis=0)
    order = np.arange(len(first)) if ascending else np.argsort(first)
    expected = values[order], first[order], np.argsort(order)[inverse.ravel()], counts[order]
    for actual, wanted in zip(interpret(graph, [data]), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_compiled(device):
    def program(x):
        return *x.round().sort(stable=True, descending=True), *x.topk(2, 1), *torch.nanmedian(x, 2)

    assert_matches_eager(program, inputs(), device)
