"""Symbolic sizes, numbers read from tensors, run-time assertions and control flow."""

import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.aten.harness import assert_matches_eager, assert_same, convert, export, load
from truefuse.errors import InputError
from truefuse.ir import Op

AUTO = ({0: Dim.AUTO, 1: Dim.AUTO},)
SIZED = {
    "reshape": lambda x: x.reshape(-1)[:, None].expand(-1, 2).flatten() + 1,
    "slices": lambda x: (x[-1] + 1, x[:, -1:] + 1, x[::2, : x.shape[0]] + 1),
    "arange": lambda x: torch.arange(1, 2 * x.shape[1], 2) + x * x.shape[0],
    "floats": lambda x: x / torch.sym_float(x.shape[1]) ** 0.5 + x.shape[0] / 3,
    "cat": lambda x: torch.cat([x, x.flip(0), x[:1]]).roll(2, 0).tril(1),
    "moments": lambda x: (x.mean(0), x.var(correction=0), x.argmax(1), x.logsumexp(1)),
    "write": lambda x: torch.ones(x.shape[0] + 2, x.shape[1]).index_add(0, torch.arange(x.shape[0]) + 1, x),
    "decomposed": lambda x: (torch.meshgrid(x[0], x[:, 0], indexing="ij")[1] + 1, F.normalize(x), x.nanmean(1)),
    "resize": lambda x: F.interpolate(x[None, None], scale_factor=(1.5, 2.3), mode="nearest"),
    "rounded": lambda x: x.new_ones(math.ceil(x.shape[0] / 3), math.floor(x.shape[1] * 1.7)),
    "in_place": lambda x: x[:, :1].mul_(2) + x,
}


def host_reads(compiled):
    return sum(node.op is Op.READ_SIZE for node in compiled.imported.graph.walk())


@pytest.mark.parametrize("f", SIZED.values(), ids=SIZED)
def test_one_graph_serves_other_sizes(f):
    others = [(torch.randn(shape),) for shape in ((7, 10), (3, 20), (1, 4))]
    assert_matches_eager(f, (torch.randn(5, 6),), None, AUTO, others)


def test_derived_sizes_and_integer_inputs():
    half = Dim("half", min=1, max=20)
    calls = [(torch.randn(2 * n), torch.randn(n + 1), k) for n, k in ((4, 3), (1, 5), (9, 2))]
    assert_matches_eager(
        lambda a, b, k: (a.view(-1, 2).sum(1) + b[1:]).repeat(k) * k,
        calls[0],
        None,
        ({0: 2 * half}, {0: half + 1}, Dim.DYNAMIC),
        calls[1:],
    )


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1,
        lambda x: x + x.new_tensor([x.shape[0] // 3 / 2]),
        lambda x: x + torch.linspace(1, 2, x.shape[0] // 3).sum(),
    ],
    ids=["branch", "frozen float", "frozen int"],
)
def test_what_tracing_took_for_granted_is_checked_at_each_call(f):
    compiled = convert(f, (torch.zeros(6),), None, ({0: Dim.AUTO},))
    assert_same(compiled(torch.zeros(8)), f(torch.zeros(8)))
    with pytest.raises(InputError):
        compiled(torch.zeros(9))


def test_a_decomposition_takes_a_dynamic_input_with_gaps_and_an_offset():
    calls = [(torch.randn(n, 9)[1:, 2:6],) for n in (5, 8)]
    assert_matches_eager(lambda x: x.nanmean(0), calls[0], None, AUTO, calls[1:])


def test_a_number_stays_on_the_device_until_it_is_a_size():
    calls = [(torch.randn(6), torch.tensor(n)) for n in (2, 5, 0)]
    as_number = assert_matches_eager(lambda x, n: x * (n.item() + 1) + x.max().item(), calls[0], more_inputs=calls[1:])
    as_size = assert_matches_eager(lambda x, n: x.new_ones(n.item()) + x[0], calls[0], more_inputs=calls[1:])
    assert (host_reads(as_number), host_reads(as_size)) == (0, 1)


def test_slices_whose_bounds_come_from_data():
    def f(x, n):
        k = n.item()
        return x[k:] + 1, x.select(0, k) * 2, x[k:].nanmean(0), x[k:]

    calls = [(torch.randn(5, 3), torch.tensor(n)) for n in (2, -1, 0)]
    assert_matches_eager(f, calls[0], more_inputs=calls[1:])


def test_run_time_assertions_are_kept():
    def f(x, n):
        count = n.item()
        torch._check(count >= 1)
        torch._check(count <= 4)
        torch._assert_async((x > -9).all(), "x is too small")
        return x[:count]

    x = torch.ones(6)
    compiled = assert_matches_eager(f, (x, torch.tensor(3)), more_inputs=[(x, torch.tensor(1))])
    for arguments in ((x, torch.tensor(5)), (x, torch.tensor(0)), (x - 20, torch.tensor(2))):
        with pytest.raises(InputError):
            compiled(*arguments)


def test_sizes_from_data():
    def f(x, counts):
        keep = x[:, 0] > 0
        y = x.clone()
        y[keep] = x[keep] * x[:, 1:2][x[:, 0] > 0]
        return y, x.nonzero(), counts.unique(return_counts=True), x.repeat_interleave(counts, 0), counts.bincount()

    calls = [(torch.randn(5, 3).relu() - shift, torch.randint(0, 4, (5,))) for shift in (0, 9, -9)]
    assert_matches_eager(f, calls[0], more_inputs=calls[1:])


def test_filling_through_a_mask_needs_no_count():
    def f(x):
        y = x.clone()
        y[y > 1] = 7
        y[:, x[0] < 0] = x[:, :1]
        y[x[:, 0] < 0] = x[0]
        return y

    assert host_reads(assert_matches_eager(f, (torch.randn(5, 4),))) == 1


def test_cond_and_while_loop(device):
    def f(x, limit):
        y = torch.cond(x.sum() > 0, lambda a: a.sin()[1:] + x[0], lambda a: a.cos() * 2, (x,))
        _, z = torch.while_loop(lambda i, a: i < limit, lambda i, a: (i + 1, a * 1.5 + x), (limit * 0, x.clone()))
        return y, z, torch.cond(x.shape[0] > 4, lambda: x + 1, lambda: x - 1)

    calls = [(torch.rand(n) * sign, torch.tensor(trips)) for n, sign, trips in ((4, 1, 3), (6, -1, 0))]
    assert_matches_eager(f, calls[0], device, ({0: Dim("n", min=3, max=9)}, None), calls[1:])


def test_loops_over_rows_and_integers():
    from torch._higher_order_ops.map import map as map_rows
    from torch._higher_order_ops.scan import scan

    def f(x):
        last, rows = scan(lambda total, row: (total + row, total * row), x[0].clone(), x)
        count, grown = torch.while_loop(lambda i, a: a.sum() < 50, lambda i, a: (i + 2, a * 2 + i), (0, x.abs()))
        return last, rows, map_rows(lambda row, k: row.sin() + k, x, x[0] * 1), grown + count

    assert_matches_eager(f, (torch.randn(4, 3),))


def test_autocast_and_grad_mode_inside_forward():
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 8)

        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                low = torch.einsum("ij,kj->ik", self.linear(x).relu(), x)
                with torch.autocast("cpu", enabled=False), torch.enable_grad():
                    full = x @ x.t()
            return low, full

    assert_matches_eager(Mixed(), (torch.randn(3, 8),))


def test_a_program_read_back_from_a_file():
    def f(x):
        y = x + 1
        y.reshape(-1)[::2] = 0
        return y, y.t().reshape(-1), x[x > 0]

    file = io.BytesIO()
    torch.export.save(export(f, (torch.randn(5, 6),), ({0: Dim("rows", max=50)},)), file)
    x = torch.randn(3, 6)
    assert_same(load(torch.export.load(file))(x), f(x))
