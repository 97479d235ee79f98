"""Right engines pass, however their models amplify rounding, and verification leaves no trace."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truefuse
from tests.support.modules import Lambda, Stateful, checked, outcomes, select_queries


def test_near_ties_in_topk_are_reported_and_pass(device):
    model = Lambda(select_queries, score=nn.Linear(64, 8), head=nn.Linear(64, 16))
    # Each row comes twice but for a channel that the scores ignore, so every score is tied.
    model.layers.score.weight.data[:, 0] = 0
    x = torch.randn(1, 1000, 64).repeat(1, 2, 1)
    x[..., 0] = torch.randn(2000) * 10
    verification = checked(model, x, device=device, dtype=torch.float16)
    assert all(attempt.outcome == "matches" or "topk" in attempt.note for attempt in verification.attempts)
    assert device == "cuda" or outcomes(verification)["example"] == "rounding"


@pytest.mark.parametrize(
    "decide",
    [
        lambda y: y.argmax(-1),
        lambda y: y.softmax(-1).argmax(-1),
        lambda y: torch.where(y > 1, 100.0, y),
        lambda y: (y * 1e5).floor() % 2,
        lambda y: y.sort(-1).indices,
        lambda y: (y > 1).nonzero(),
    ],
)
def test_decisions_that_rounding_alone_settles(decide):
    """The layer's results are all 1 but for rounding, so the engine and eager decide differently nearly everywhere."""
    layer = nn.Linear(512, 16)
    x = torch.randn(1, 512)
    layer.bias.data += 1 - layer(x)[0].detach()
    verification = checked(Lambda(lambda x, layer: decide(layer(x)), layer=layer), x.repeat(8, 1))
    assert outcomes(verification)["example"] == "rounding"


def test_chaotic_iteration_passes_kernel_by_kernel(device):
    def iterate(x, layer):
        for _ in range(24):
            x = torch.sin(layer(x) * 8)
        return x

    verification = checked(
        Lambda(iterate, layer=nn.Linear(32, 32)), torch.randn(16, 32), device=device, disable_tf32=True
    )
    assert set(outcomes(verification).values()) == {"rounding"}
    assert verification.trace[0].error < verification.trace[-1].error / 100


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.log() + x.sqrt(),
        lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min).tril(),
        lambda x: (x - x.mean()).sum(),
        lambda x: (x * 30).exp(),
        lambda x: F.dropout(x, 0.3, training=True) @ x + torch.rand(40).cumsum(0),
        lambda x: x[torch.randperm(40)],
        lambda x: torch.empty_like(x).t(),
    ],
)
def test_special_values_and_random_draws(function):
    assert "skipped" not in outcomes(checked(Lambda(function), torch.randn(40, 40))).values()


def test_the_ends_and_the_inside_of_a_dynamic_range_are_tried():
    sizes = truefuse.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(33, 8))
    verification = checked(nn.Sequential(nn.Linear(8, 8), nn.Softmax(0)), sizes)
    rows = [next(iter(x.shapes.values()))[0] for x in verification.attempts]
    assert rows[:4] == [4, 4, 1, 33] and set(range(1, 12)) < set(rows) and len(set(rows)) > 24
    assert verification.verdict == "verified"
    assert set(outcomes(verification).values()) == {"matches"}


def test_varied_indices_stay_valid(device):
    def look_up(ids, table):
        return table(ids[:, 0]) * table.weight[:2][ids[:, 1]]

    ids = torch.stack([torch.randperm(50), torch.arange(50) % 2], 1)
    verification = checked(Lambda(look_up, table=nn.Embedding(50, 8)), ids, device=device)
    assert set(outcomes(verification).values()) == {"matches"}


def test_model_inputs_and_random_state_are_untouched(device):
    model, x = Stateful().to(device), torch.randn(3, 6, device=device)
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before = copy.deepcopy([model.state_dict(), x, state(), torch.get_rng_state()])
    checked(model, x, device=device)
    torch.testing.assert_close([model.state_dict(), x, state(), torch.get_rng_state()], before, rtol=0, atol=0)


def test_turning_it_off_is_reported():
    report = truefuse.report(truefuse.compile(nn.ReLU(), [torch.randn(4)], verify=False))
    assert not report.verified
    assert "verification was turned off" in str(report)


def test_own_inputs_and_tolerances():
    model, x = nn.Sequential(nn.Linear(300, 40), nn.Tanh()), torch.randn(9, 300)
    verification = checked(model, x, verify={"inputs": [[x * 2]], "atol": 1e-3, "generated": False})
    assert list(outcomes(verification)) == ["example", "given inputs 1"]
    assert verification.attempts[0].outputs[0].allowed == pytest.approx(1e-3)
    with pytest.raises(truefuse.VerificationError, match="too tight"):
        checked(model, x, verify={"atol": 1e-12})


@pytest.mark.parametrize("setting", ["yes", {"tolerance": 1}, {"atol": -1}, {"rtol": float("nan")}])
def test_bad_setting_is_refused(setting):
    with pytest.raises(ValueError, match="verify"):
        truefuse.compile(nn.ReLU(), [torch.randn(4)], verify=setting)
