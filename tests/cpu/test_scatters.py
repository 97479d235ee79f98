"""Scatters whose stores collide."""

import numpy as np
import pytest

from tests.cpu.harness import assert_agrees, build, check, each_isa, normal, trace
from truefuse import ops
from truefuse.ir import primitives, sym

pytestmark = pytest.mark.usefixtures("fast_paths")

INDEX = np.random.default_rng(0).integers(-3, 40, 5000)
"""Some of these lie outside a target of 37, and are dropped."""


def rows(x, index, updates):
    at = [ops.reshape(index, (-1, 1)), ops.positions(updates.shape, 1)]
    return [primitives.scatter(x, at, updates, combine) for combine in ("set", "add", "max")]


@each_isa
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_elements_keep_their_order(arch, dtype):
    def scatters(x, index, updates):
        return [primitives.scatter(x, [index], updates, combine) for combine in ("set", "add", "max")]

    # Only the last few updates show, so collisions within one vector must be among them.
    index = np.concatenate([INDEX, [5, 9, 5, 5, 9, 39, 9]])
    x, updates = (np.abs(normal(count) * 50).astype(dtype) for count in (37, index.size))
    check(scatters, [x, index, updates], arch=arch, tolerance=0)


@each_isa
@pytest.mark.parametrize("width", [21, 32])
def test_rows_keep_their_order_in_runs_and_apart(arch, width):
    index, updates = np.concatenate([np.sort(INDEX[:2500]), INDEX[2500:]]), normal(5000, width)
    updates[100, 3] = updates[4999, 4] = np.nan
    engine = check(rows, [normal(37, width), index, updates], arch=arch, tolerance=0)
    assert ("kept" in engine.source) == (width == 32)


def test_rows_that_are_all_dropped_change_nothing():
    shapes = [(37, 32), (count := sym.symbol("count", 0, 999),), (count, 32)]
    graph, _ = trace(rows, [normal(1), INDEX, normal(1)], shapes=shapes)
    engine = build(graph)
    for index in (np.array([-1, 37]), np.zeros(0, np.int64)):
        assert_agrees(engine, graph, {}, [normal(37, 32), index, normal(index.size, 32)], tolerance=0)


@pytest.mark.parametrize(("axis", "is_shared"), [(0, False), (1, True), (2, True)])
def test_threads_share_only_the_loops_that_cannot_collide(axis, is_shared):
    def scatter(x, index, updates):
        at = [index if i == axis else ops.positions(index.shape, i) for i in range(3)]
        return primitives.scatter(x, at, updates, "add")

    index = np.random.default_rng(0).integers(0, 3, (60, 50, 40))
    engine = check(scatter, [normal(60, 50, 40), index, normal(60, 50, 40, seed=1)], tolerance=0)
    (kernel,) = (x for x in engine.plan.kernels if x.entry.startswith("scatter"))
    assert (kernel.grid != (1,)) == is_shared
