"""What gets fused, and how buffers lie. The values that fused kernels compute are checked by every back end's tests."""

import pytest

from tests.cuda.programs import F16, F32, Maker
from truefuse import ops
from truefuse.engine.format.plan import Space
from truefuse.ir import Tracer, sym
from truefuse.passes.pipeline import optimize
from truefuse.passes.reductions import Splitting
from truefuse.schedule.kernel import Attention, Contraction, Loops
from truefuse.schedule.scheduler import schedule


def tasks(build):
    with Tracer() as tracer:
        outputs = build(Maker(tracer))
    return schedule(optimize(tracer.finish(outputs), lambda graph: graph, Splitting()), [])


def kinds(build):
    return [type(task.kernel) for task in tasks(build)]


def layer_norm(x):
    wide = ops.widen(x)
    return ops.cast((wide - ops.mean(wide, -1, True)) * ops.rsqrt(ops.var(wide, -1, True) + 1e-5), x.dtype)


@pytest.mark.parametrize("batch", [2, sym.symbol("batch", 1, 64)], ids=str)
def test_a_transformer_layer_is_seven_kernels_that_store_only_half_floats(batch):
    def build(m):
        def linear(x, width):
            return ops.linear(x, m.weight(F16, width, x.shape[-1]), m.weight(F16, width))

        x = m.input(F16, batch, 10, 32)
        q, k, v = (ops.swapaxes(ops.reshape(linear(x, 32), (batch, 10, 2, 16)), 1, 2) for _ in range(3))
        mixed = ops.matmul(ops.softmax(ops.matmul(q, ops.swapaxes(k, -1, -2)) * 0.25), v)
        x = layer_norm(x + linear(ops.reshape(ops.swapaxes(mixed, 1, 2), x.shape), 32))
        return [layer_norm(x + linear(ops.tanh(linear(x, 64)), 32))]

    found = tasks(build)
    expected = [Contraction, Attention, Contraction, Loops, Contraction, Contraction, Loops]
    assert [type(task.kernel) for task in found] == expected
    assert {buffer.dtype for task in found for buffer in task.buffers if buffer.space is Space.SLOT} == {F16}
    assert found[3].kernel == found[6].kernel


def test_convolutions_run_channels_last_and_write_their_concatenation_in_place():
    def build(m):
        x = m.conv(m.input(F32, 2, 8, 6, 6), 8, 3)
        return [m.conv(ops.concat([m.conv(x, 8, 1), m.conv(x, 16, 3)], 1), 8, 1) + x]

    copy, *convolutions = tasks(build)
    assert [type(task.kernel) for task in convolutions] == [Contraction] * 4
    slots = {buffer for task in convolutions for buffer in task.buffers if buffer.space is Space.SLOT}
    assert len(slots) == 3 and {buffer.order for buffer in slots} == {(0, 2, 3, 1)}
    assert copy.buffers[-1] in slots


def test_sampling_fuses_with_its_coordinates_and_the_sum_after_it():
    def build(m):
        grid = ops.stack([m.input(F32, 2, 9, 4) / 3 - 1, m.input(F32, 2, 9, 4) / 5 + 0.5], -1)
        return [ops.sum(ops.grid_sample(m.input(F32, 2, 8, 6, 6), grid) * m.input(F32, 2, 1, 9, 4), -1)]

    assert kinds(build) == [Loops]


def test_a_norm_of_gathered_or_joined_rows_is_one_kernel():
    def build(m):
        x = m.input(F16, 6, 100)
        return [layer_norm(ops.concat([ops.flip(x, 0), x], 1))]

    assert kinds(build) == [Loops]


def test_a_consumer_of_other_positions_gets_its_own_kernel():
    def build(m):
        y = ops.linear(m.input(F32, 8, 8), m.weight(F32, 8, 8))
        return [y + ops.transpose(y)]

    assert kinds(build) == [Contraction, Loops]


def test_expensive_work_is_not_repeated_under_a_broadcast():
    assert len(tasks(lambda m: [m.input(F32, 50, 8) * ops.sin(m.input(F32, 8))])) == 2
    assert len(tasks(lambda m: [m.input(F32, 50, 8) * (m.input(F32, 8) + 1)])) == 1


def test_a_very_long_chain_is_cut_into_kernels_of_bounded_size():
    def build(m):
        x = m.input(F32, 8)
        for step in range(1500):
            x = x * x + step
        return [x]

    assert max(len(task.kernel.nodes) for task in tasks(build)) < 1000


def test_a_table_that_is_cheap_to_spread_is_stored_small_unless_a_matmul_reads_it():
    def weight_sizes(use):
        def build(m):
            table = ops.widen(m.weight(F16, 256, 1) * m.weight(F16, 1, 256))
            return [use(m.input(F32, 256, 256), table)]

        (task,) = tasks(build)
        return [buffer.size for buffer in task.buffers if buffer.space is Space.WEIGHT]

    assert weight_sizes(lambda x, table: x + table) == [256, 256]
    assert weight_sizes(lambda x, table: x + ops.sin(table)) == weight_sizes(ops.matmul) == [256 * 256]


def test_many_branches_of_one_input_are_each_joined_in_place():
    def build(m):
        x = m.input(F32, 4, 100)
        return [ops.concat([ops.softmax(x + m.weight(F32, 100)) for _ in range(150)])]

    assert all(buffer.space is not Space.SLOT for task in tasks(build) for buffer in task.buffers)


def test_a_window_over_a_pooled_image_is_not_taken_for_a_softmax():
    def pooled(x):
        return ops.max(ops.view(x, (4, 9, 5), lambda c, i, tap: (c, i + tap - 2), -1e9), 2)

    assert all(not task.kernel.inner for task in tasks(lambda m: [pooled(pooled(m.input(F32, 4, 9)))]))
