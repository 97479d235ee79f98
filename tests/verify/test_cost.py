"""What verification leaves out to save time, and that faults are still caught then."""

import pytest
import torch
from torch import nn

import truefuse
from tests.verify.faults import FAULTS, Lambda, catch, misplacement
from tests.verify.test_no_false_alarms import checked, outcomes, select_queries
from truefuse.build import cache
from truefuse.dynamo.reference import TorchReference
from truefuse.engine.cpu import BoundCpuSegment
from truefuse.verify import whole


@pytest.fixture
def costly(monkeypatch):
    """Treats every engine as one that takes seconds to run."""
    torch.manual_seed(0)
    monkeypatch.setitem(whole._COSTLY, "cpu", -1)
    monkeypatch.setitem(whole._WORTH_SHARING, "cpu", -1)


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))
    return calls


def test_a_costly_engine_and_its_source_each_run_once(costly, monkeypatch):
    runs = counted(monkeypatch, BoundCpuSegment, "_run"), counted(monkeypatch, TorchReference, "run")
    model = Lambda(lambda x, layer: ((y := layer(x))[:, 1:], y.sum(0)), layer=nn.Linear(16, 8))
    verification = checked(model, torch.randn(9, 16), verify={"conversions": False})
    assert list(map(len, runs)) == [1, 1]
    assert outcomes(verification) == {"example": "matches", "varied values": "skipped"}
    assert "GFLOP" in str(verification)


@pytest.mark.parametrize(
    "example",
    [torch.zeros(9, 16), torch.linspace(0.1, 1, 144).view(9, 16), torch.linspace(-1, 1, 64).repeat(9, 1)],
    ids=["zeros", "positive", "equal rows"],
)
def test_an_example_that_could_hide_a_fault_is_varied_at_any_cost(costly, example):
    assert outcomes(checked(nn.Tanh(), example, verify={"conversions": False}))["varied values"] == "matches"


@pytest.mark.parametrize(
    "name",
    [
        "max(x, 0) simplified to x",
        "buffer reused too early",
        "tail tile missed only at other sizes",
        "output strides lost",
        "output aliases an input",
        "mutation lost",
    ],
)
def test_faults_in_a_costly_engine_are_caught_and_placed(costly, name):
    assert not misplacement(FAULTS[name], catch(FAULTS[name], "cpu"))


def tied(folder):
    """The report of a model with new weights, whose topk has only ties."""
    model = Lambda(select_queries, score=nn.Linear(64, 8), head=nn.Linear(64, 16)).half().eval()
    model.layers.score.weight.data[:, 0] = 0
    x = torch.randn(1, 1000, 64).repeat(1, 2, 1)
    x[..., 0] = torch.randn(2000) * 10
    settings = {"cache_built_engines": True, "reuse_cached_engines": True, "engine_cache_dir": str(folder)}
    return truefuse.report(truefuse.compile(model, [x.half()], optimization_level=0, **settings))


def test_a_cached_engine_with_near_ties_is_served_unless_it_is_wrong(tmp_path, monkeypatch):
    torch.manual_seed(0)
    first, second = tied(tmp_path), tied(tmp_path)
    assert [report.engines[0].cached for report in (first, second)] == [False, True]
    assert second.verified and outcomes(second.verification)["example"] == "rounding"
    right = cache.pack_weights
    monkeypatch.setattr(cache, "pack_weights", lambda *args: [*(x := right(*args))[:-1], x[-1] * 2])
    third = tied(tmp_path)
    assert third.verified and not third.engines[0].cached


def test_the_report_counts_the_whole_build():
    report = truefuse.report(truefuse.compile(nn.Linear(4, 4).eval(), [torch.randn(2, 4)]))
    stages = report.engines[0].seconds
    assert {"import", "verify", "compile"} <= stages.keys()
    assert 0 < report.verification.seconds == stages["verify"] < report.seconds == sum(stages.values())
