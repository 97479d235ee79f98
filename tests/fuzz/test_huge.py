"""Tensors of more than 2^31 elements, whose offsets do not fit in 32 bits."""

import pytest
import torch

from tests.aten.harness import convert

pytestmark = pytest.mark.gpu

ROWS, WIDTH = 2**21 + 77, 1024


@pytest.fixture
def huge():
    """Makes ROWS × WIDTH small integers. They are random, so a wrapped offset reads other values."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    generator = torch.Generator("cuda").manual_seed(0)
    yield lambda dtype: torch.randint(-3, 4, (ROWS, WIDTH), generator=generator, dtype=dtype, device="cuda")
    torch.cuda.empty_cache()


def in_pieces(function, x):
    return [function(piece) for piece in x.split(2**17)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_elementwise_reductions_and_gathers(huge, dynamic):
    def function(x, rows, flat):
        sums = (x.sum(1, dtype=torch.int32), x.sum(0, dtype=torch.int32), x.sum(dtype=torch.int32))
        return x.flip(0) * 2 + 1, *sums, x.flatten().argmax(), x[rows], x.flatten()[flat]

    x = huge(torch.int8)
    x[-2, 5] = 9
    rows = torch.tensor([0, 2**21 - 1, 2**21, ROWS - 1], device="cuda")
    flat = torch.tensor([3, 2**31 - 1, 2**31, (ROWS - 2) * WIDTH + 5], device="cuda")
    # Traced small, the dynamic engine has only its bounds to tell it that offsets may be large.
    example, shapes = (x[:8], [{0: torch.export.Dim("rows", max=2**22)}, None, None]) if dynamic else (x, None)
    flipped, by_row, by_column, total, top, picked, single = convert(function, [example, rows, flat], "cuda", shapes)(
        x, rows, flat
    )
    assert torch.equal(flipped, x.flip(0).mul_(2).add_(1))
    assert torch.equal(by_row, torch.cat(in_pieces(lambda piece: piece.sum(1, dtype=torch.int32), x)))
    assert torch.equal(by_column, sum(in_pieces(lambda piece: piece.sum(0, dtype=torch.int32), x)))
    assert total == by_column.sum() and top == flat[-1]
    assert torch.equal(picked, x[rows]) and torch.equal(single, x.flatten()[flat])


def test_matmul_that_reads_and_writes_that_many(huge):
    x = huge(torch.float16)
    # Sums of small integers are exact, so any difference is a fault.
    w = (x[:WIDTH] == 3).half()
    y = convert(lambda x, w: (x @ w).relu(), [x, w], "cuda")(x, w)
    for got, piece in zip(y.split(2**17), x.split(2**17), strict=True):
        assert torch.equal(got, (piece @ w).relu())
