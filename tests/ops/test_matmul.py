import math

import pytest
import torch
import torch.nn.functional as F

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import assert_matches_at_other_sizes, draw, together

CASES = {
    "matmul": lambda a, b: (a @ b, a @ b[0], a[0, 0] @ b, a @ b[0, :, 0], a[:, None] @ b, a[0, 0].dot(b[0, :, 0])),
    "linear": lambda a, b: (F.linear(a, b[0].T, b[1, 0]), F.linear(a[0, 0], b[0].T), F.linear(a, a[0, 0])),
    "accumulating": lambda a, b: (
        torch.addmm(b[0, 0], a[0], b[0], beta=0.5, alpha=-2),
        torch.baddbmm(b[0, 0] * math.nan, a, b, beta=0),
        torch.addbmm(b[0, :1], a, b, alpha=3),
        torch.addmv(a[1, :, 0], a[0], b[0, :, 0]),
    ),
    "einsum": lambda a, b: (
        torch.einsum("bij,bjk->kbi", a, b),
        torch.einsum("...j, ...jK", a[:, 0], b),
        torch.einsum("bij,cjk,bij->c", a, b, a),
        torch.einsum("bii,bji->ij", b[:, :, :4], a),
        torch.einsum("bii->ib", b[:, :, :4]),
        torch.einsum("bij,bjk->ik", a[:1], b),
        torch.einsum("i,j->ji", a[0, 0], b[0, 0]),
        torch.einsum("...i->", a),
    ),
    "contractions": lambda a, b: (
        torch.tensordot(a, b, ([0, 2], [0, 1])),
        F.bilinear(a, a.cos(), b.mT[:2, :4], b[0, 0, :2]),
        torch._trilinear(a[0], b.mT[:2, :4], a[1], [1, 3], [0], [1, 2], [2, 3]),
        torch.linalg.cross(a[:, 0, :3], b[:1, 0, :3]),
        torch.outer(a[0, 0], b[0, 0]),
    ),
    "distances": lambda a, b: [
        (torch.cdist(a, b.mT[:1], p), F.pdist(a[0], p)) for p in (0.0, 0.5, 1.0, 2.0, 3.0, math.inf)
    ],
}


def inputs(batch=2, rows=3):
    return draw(batch, rows, 4), draw(batch, 4, 5)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    assert_matches_eager(CASES[name], inputs())


def test_symbolic_sizes():
    assert_matches_at_other_sizes(together(CASES, "matmul", "linear", "einsum"), inputs(3, 6), inputs(5, 7))


def test_integers():
    a, b = ((x * 50).long() for x in inputs())
    assert_matches_eager(together(CASES, "matmul", "einsum"), (a, b))


def test_losses():
    def program(x, y, labels):
        return (
            F.cross_entropy(x, labels, y[0].abs(), ignore_index=1, label_smoothing=0.1),
            F.nll_loss(x[..., None], labels[:, None], reduction="none"),
            F.binary_cross_entropy_with_logits(x, y.abs()),
            [loss(x, y) for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss)],
            F.cosine_similarity(x, y),
            F.pairwise_distance(x, y),
        )

    assert_matches_eager(program, (draw(5, 3) * 3, draw(3, 5).T, torch.tensor([0, 2, 1, 1, 2])))


def test_compiled(device):
    def program(a, b):
        return CASES["einsum"](a, b)[2:4], CASES["accumulating"](a, b)[0], CASES["distances"](a, b)[3]

    assert_matches_eager(program, inputs(), device)
