import pytest
import torch
from torchvision import ops as vision

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import assert_matches_at_other_sizes, draw


def boxes(count, side=10):
    """Boxes that overlap one another, some of them partly outside the image."""
    corners = draw(count, 2, low=-3, high=side)
    return torch.cat([corners, corners + draw(2, count, low=0.2, high=8).T], 1)


def regions(count=5, side=9):
    return draw(2, 3, side, 11), torch.cat([torch.arange(count)[:, None] % 2, boxes(count)], 1)


def deformed(x, offset, mask, w):
    return (
        vision.deform_conv2d(x, offset, w, w[:, 0, 0, 0], (2, 1), (1, 0), (1, 2), mask),
        vision.deform_conv2d(x[:, :2], offset[:, :12], w, None, (2, 1), (1, 0), (1, 2)),
    )


DEFORMED = draw(2, 4, 5, 6), draw(2, 24, 3, 4) * 3, draw(2, 12, 3, 4), draw(6, 2, 3, 2)


@pytest.mark.parametrize("samples", [-1, 2])
def test_roi_align(samples):
    def program(x, rois):
        return vision.roi_align(x, rois, (2, 3), 1.0, samples), vision.roi_align(x, rois, 2, 0.7, samples, True)

    assert_matches_at_other_sizes(program, regions(), regions(8, 6))


def test_roi_pool():
    assert_matches_eager(
        lambda x, rois: (vision.roi_pool(x, rois, (2, 3)), vision.roi_pool(x, rois, 3, 1.5)), regions(9)
    )


def test_nms():
    def program(boxes, scores):
        return vision.nms(boxes, scores, 0.1), vision.nms(boxes, scores, 0.5)

    assert_matches_at_other_sizes(program, (boxes(60), draw(60)), (boxes(7), draw(7)))


def test_nms_lets_a_suppressed_box_suppress_nothing():
    # Each box overlaps only its neighbours, so every second one stays: the longest chain of dependence there can be.
    chain = torch.arange(9.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 2, 1])
    assert_matches_eager(lambda boxes, scores: vision.nms(boxes, scores, 0.3), (chain, -torch.arange(9.0)))


def test_deform_conv():
    assert_matches_eager(deformed, DEFORMED)


def test_compiled(device):
    def program(x, rois, *deforming):
        return vision.roi_align(x, rois, 2), vision.nms(rois[:, 1:], rois[:, 1].sin(), 0.1), deformed(*deforming)[0]

    assert_matches_eager(program, (*regions(20), *DEFORMED), device)
