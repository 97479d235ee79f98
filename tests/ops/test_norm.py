import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import assert_matches_at_other_sizes, draw, together

aten = torch.ops.aten

CASES = {
    "layer": lambda x, w, b: (
        F.layer_norm(x, x.shape[2:], eps=0.1),
        aten.native_layer_norm(x.permute(0, 2, 3, 1), [6], w, b, 1e-3),
    ),
    "rms": lambda x, w, b: (F.rms_norm(x.movedim(1, -1), [6], w, 0.1), F.rms_norm(x * 1e-3, x.shape[2:])),
    "group": lambda x, w, b: (
        F.group_norm(x, 2, w, b, 0.1),
        aten.native_group_norm(x, w, None, x.shape[0], 6, x.shape[2] * x.shape[3], 3, 1e-3),
    ),
    "instance": lambda x, w, b: (F.instance_norm(x, None, None, w, b), F.instance_norm(x, b, w, w, b, False)),
    "batch": lambda x, w, b: (
        F.batch_norm(x, b, w, w + 1, b * 2, eps=0.1),
        F.batch_norm(x[:, :, 0, 0], b, w),
        aten._native_batch_norm_legit_no_training(x, None, b, b, w, 0.1, 1e-3)[0],
        aten._native_batch_norm_legit.no_stats(x, w, b, True, 0.1, 1e-3),
    ),
    "local_response": lambda x, w, b: (F.local_response_norm(x, 3, 0.5), F.local_response_norm(x, 2, 0.3, 0.6, 2)),
}


def inputs(batch=2, height=4, width=5):
    return draw(batch, 6, height, width, low=-2, high=5), draw(6, low=0.5, high=2), draw(6).flip(0)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    assert_matches_eager(CASES[name], inputs())


def test_symbolic_sizes():
    assert_matches_at_other_sizes(together(CASES), inputs(), inputs(3, 7, 2))


def test_half_statistics_do_not_overflow():
    x, w, b = inputs()

    def norms(x, w, b):
        return F.layer_norm(x, [5]), F.rms_norm(x, [5], eps=1e-6), F.group_norm(x, 3, w, b)

    assert_matches_eager(norms, ((x * 3000).half(), w.half(), b.half()))


@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_training_updates_the_running_statistics(norm):
    def step(x, variance, mean):
        mean, variance = mean.clone(), variance.clone()
        return norm(x, mean, variance, None, None, True, 0.3), mean, variance

    assert_matches_eager(step, inputs())


def test_an_empty_batch_leaves_the_running_statistics_alone():
    _, variance, mean = inputs()
    assert_matches_eager(lambda x, *running: F.batch_norm(x, *running, training=True), (draw(0, 6), mean, variance))


def test_weight_norm():
    assert_matches_eager(nn.utils.parametrizations.weight_norm(nn.Conv2d(6, 3, 2)), inputs()[:1])


def test_compiled(device):
    table = {name: lambda *inputs, name=name: CASES[name](*inputs)[0] for name in CASES}
    assert_matches_eager(together(table), inputs(), device)
