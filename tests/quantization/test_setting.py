"""The `quantize` setting: sizes, errors against the float model, the budget, and what is refused."""

import re
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import truefuse
from tests.support.onnx_models import normal, parse
from truefuse import Quantize
from truefuse.engine.execution.profile import KernelTime
from truefuse.quantization import calls as streaming
from truefuse.quantization import timing
from truefuse.quantization.activations import Observer
from truefuse.quantization.errors import error_of
from truefuse.quantization.timing import is_slower
from truefuse.verify.stepwise import QuantizedGraph

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def mlp(width=256):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)).eval()


def cnn():
    last = nn.Conv2d(72, 56, 3, stride=2, padding=1, groups=2)
    return nn.Sequential(nn.Conv2d(3, 32, 3), nn.SiLU(), nn.Conv2d(32, 72, 3, padding=1), nn.ReLU(), last).eval()


def calls(*shape, count=4, **placing):
    return [[torch.randn(shape, **placing)] for _ in range(count)]


def error(fast, model, x):
    return float((fast(x) - model(x)).float().norm() / model(x).float().norm())


def engine_of(fast):
    (child,) = fast.engines.values()
    return child.engine


@pytest.mark.parametrize(("scheme", "most", "share"), [("int8_weights", 0.01, 0.27), ("int4_weights", 0.11, 0.17)])
@pytest.mark.parametrize("rows", [1, 40])
def test_weights_stay_narrow_and_the_error_is_the_one_reported(device, scheme, most, share, rows):
    dtype = torch.float16 if device == "cuda" else torch.float32
    model, x = mlp().to(device, dtype), torch.randn(rows, 256, device=device, dtype=dtype)
    report = truefuse.report(fast := truefuse.compile(model, [x], quantize=scheme, optimization_level=1))
    assert report.verified and report.quantized == {"linear": scheme, "linear_1": scheme}
    assert most / 3 < error(fast, model, x) < most
    assert report.quantization_error == pytest.approx(error(fast, model, x), rel=0.05)
    assert report.engines[0].weight_bytes < share * 2 * 256 * 256 * 4
    assert sum(x.nbytes for x in engine_of(fast).portable.stored.values()) < 8192


@pytest.mark.parametrize(("model", "shape"), [(mlp, (20, 256)), (cnn, (2, 3, 15, 13))])
def test_int8_multiplies_integers_and_survives_a_file(model, shape, tmp_path):
    model, x = model(), torch.randn(shape)
    report = truefuse.report(fast := truefuse.compile(model, [x], quantize="int8", calibration=iter(calls(*shape))))
    assert report.verified and list(report.quantized.values()) == ["int8"] * 2
    assert re.search(r"tf_multiply_i8_\d_", report.source) and 0.003 < error(fast, model, x) < 0.03
    assert report.engines[0].weight_bytes < 0.4 * 4 * sum(p.numel() for p in model.parameters())
    truefuse.save(fast, tmp_path / "m.pt2")
    loaded = truefuse.load(tmp_path / "m.pt2").module()
    assert torch.equal(loaded(x), fast(x)) and truefuse.report(loaded).quantized == report.quantized


def test_an_embedding_and_its_tied_output_layer_share_their_levels(device):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(500, 128)

        def forward(self, tokens):
            return nn.functional.linear(self.table(tokens).tanh(), self.table.weight)

    model, tokens = Tied().eval().to(device), torch.randint(500, (2,), device=device)
    fast = truefuse.compile(model, [tokens], quantize="int4_weights", optimization_level=0)
    assert len(truefuse.report(fast).quantized) == 2 and error(fast, model, tokens) < 0.15
    assert truefuse.report(fast).engines[0].weight_bytes < 0.17 * 500 * 128 * 4


def test_dynamic_sizes_and_mixed_precision(monkeypatch):
    monkeypatch.setattr(QuantizedGraph, "run", lambda *_, **__: pytest.fail("the whole graph ran in NumPy"))
    model, rows = mlp(128), truefuse.Input(min_shape=(1, 128), opt_shape=(8, 128), max_shape=(70, 128))
    batches = [[torch.randn(n, 128)] for n in (3, 70)]
    fast = truefuse.compile(
        model, [rows], device="cpu", quantize="int8", calibration=batches, enabled_precisions={torch.half}
    )
    assert truefuse.report(fast).verified and all(error(fast, model, torch.randn(n, 128)) < 0.03 for n in (1, 33, 70))
    assert truefuse.report(fast).engines[0].precision == "float16" and len(truefuse.report(fast).quantized) == 2


def sensitive():
    """One huge weight in each row of the second layer leaves the others no levels, and it meets only zeros."""
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).eval()
    model[0].bias[5], model[2].weight[:, 5] = -100, 100
    return model


def test_the_budget_puts_the_sensitive_layer_back_in_floats():
    model, x = sensitive(), torch.randn(30, 64)
    unlimited = truefuse.compile(model, [x], quantize=Quantize("int8_weights", error_budget=None))
    kept = truefuse.compile(model, [x], quantize=Quantize("int8_weights", error_budget=0.02))
    assert error(unlimited, model, x) > 0.3 and error(kept, model, x) < 0.02
    assert list(truefuse.report(kept).quantized) == ["linear", "linear_2"]
    assert "linear_1 in 2: alone it errs by" in repr(truefuse.report(kept))


def test_a_metric_an_exclusion_and_a_budget_that_nothing_meets():
    model, x = sensitive(), torch.randn(30, 64)
    largest = Quantize("int8_weights", 0.01, lambda got, want: np.abs(got[0] - want[0]).max(), exclude=["4"])
    report = truefuse.report(fast := truefuse.compile(model, [x], quantize=largest))
    assert list(report.quantized) == ["linear"]
    assert report.quantization_error == pytest.approx(float((fast(x) - model(x)).abs().max()), rel=0.01)
    report = truefuse.report(fast := truefuse.compile(model, [x], quantize=Quantize("int4_weights", 1e-5)))
    assert report.verified and not report.quantized and error(fast, model, x) < 1e-5


def test_errors_are_measured_on_calls_that_set_no_scale():
    model, batches = cnn(), calls(1, 3, 9, 9)
    batches[3][0] *= 50
    fast = truefuse.compile(model, batches[0], quantize=Quantize("int8", None), calibration=batches)
    assert truefuse.report(fast).quantization_error > 0.5 and error(fast, model, batches[0][0]) < 0.03


def test_from_onnx():
    weight, x = normal(128, 96), normal(7, 128)
    model = parse("g (float[n, 128] x) => (float[] y) { y = MatMul(x, w) }", w=weight)
    built = truefuse.onnx.build(model, quantize="int8", calibration=[{"x": x}])
    difference = built.engine.run({"x": x})["y"] - x @ weight
    assert built.report.verified and 0.002 < np.linalg.norm(difference) / np.linalg.norm(x @ weight) < 0.02
    session = truefuse.onnx.InferenceSession(model, device="cpu", quantize="int8", calibration=[{"x": x}])
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], built.engine.run({"x": x})["y"])


@pytest.mark.parametrize(
    ("settings", "match"),
    [
        ({"quantize": "int8"}, "needs real data"),
        ({"quantize": "int8", "calibration": calls(1, 3, 9, 9, count=1)}, "at least two"),
        ({"quantize": "int3"}, "the schemes are"),
        ({"quantize": "int8_weights", "immutable_weights": False}, "cannot take other weights"),
    ],
)
def test_refusals(settings, match):
    with pytest.raises(truefuse.Error, match=match):
        truefuse.compile(cnn(), [torch.randn(1, 3, 9, 9)], **settings)


def test_fp8_is_refused_where_it_cannot_be_multiplied():
    model = parse("g (float[n, 128] x) => (float[] y) { y = MatMul(x, w) }", w=normal(128, 96))
    for place in ({}, {"arch": "sm_80"}):
        with pytest.raises(truefuse.UnsupportedError, match="cannot multiply fp8"):
            truefuse.onnx.build(model, quantize="fp8", calibration=[{"x": normal(2, 128)}] * 2, **place)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 67, 1000])
def test_each_call_either_sets_scales_or_is_held_out(count):
    setting = list(streaming.setting_scales(range(count), held_out := []))
    assert sorted(setting + held_out) == list(range(count))
    assert 1 <= len(held_out) <= min(16, count // 4 + 1) and held_out[-1] >= count // 2 - 1


@pytest.mark.parametrize("once", [False, True])
def test_calibration_holds_few_batches_at_a_time(once):
    alive, most = weakref.WeakSet(), []

    class Loader:
        def __iter__(self):
            for _ in range(100):
                alive.add(batch := torch.randn(3, 3, 9, 9))
                most.append(len(alive))
                yield batch, "labels"

    fast = truefuse.compile(
        cnn(), [torch.randn(2, 3, 9, 9)], quantize="int8", calibration=iter(Loader()) if once else Loader()
    )
    assert len(most) == 100 and max(most) < 20 and truefuse.report(fast).quantized


@pytest.mark.parametrize("scheme", ["int8", "int4_weights"])
def test_smoothing_lowers_the_error_where_a_few_channels_are_large(scheme):
    model, sizes = nn.Linear(256, 256).eval(), torch.ones(256).index_fill(0, torch.tensor([3, 77, 200]), 40)
    batches, how = [[torch.randn(40, 256) * sizes] for _ in range(5)], Quantize(scheme, None)
    plain, smooth = (
        truefuse.compile(model, batches[0], quantize=how, calibration=x) for x in (batches[:1], batches[1:])
    )
    assert error(smooth, model, batches[0][0]) < 0.7 * error(plain, model, batches[0][0])


def test_smoothing_also_serves_a_convolution_and_the_residual_beside_it():
    class Block(nn.Conv2d):
        def forward(self, x):
            x = x.relu()
            return super().forward(x) + x / 9, x + 1

    model, sizes = Block(32, 32, 3, padding=1).eval(), torch.ones(32).index_fill(0, torch.tensor([3, 20]), 60)
    model.weight /= sizes[:, None, None]
    batches = [[torch.randn(2, 32, 9, 9) * sizes[:, None, None]] for _ in range(8)]
    fast = truefuse.compile(model, batches[0], quantize=Quantize("int8", None), calibration=batches)
    (got, beside), (want, exact) = fast(*batches[0]), model(*batches[0])
    # With one scale for all channels, the small ones would err by a quarter.
    assert (got - want)[:, 4:20].norm() < 0.06 * want[:, 4:20].norm() and (beside - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_keeps_the_mean_of_its_results(groups):
    model, means = nn.Conv2d(64, 64, 3, groups=groups).eval(), 9 * torch.rand(64, 1, 1)
    batches = [[means + torch.randn(2, 64, 20, 20) / 4] for _ in range(4)]
    fast = truefuse.compile(model, batches[0], quantize="int8", calibration=batches)
    plain = truefuse.compile(model, batches[0], quantize="int8_weights")
    ours, uncorrected = ((each(*batches[3]) - model(*batches[3])).mean((0, 2, 3)).norm() for each in (fast, plain))
    assert ours < 0.1 * uncorrected


def test_saved_scales_give_the_same_engine_and_only_to_the_same_weights(tmp_path):
    model, x = nn.Sequential(*cnn(), nn.Flatten(), nn.Linear(56 * 16, 64)).eval(), torch.randn(2, 3, 9, 9)
    batches = calls(2, 3, 9, 9)
    whole = truefuse.report(truefuse.compile(model, [x], quantize="int8", calibration=batches)).quantization_error
    how = Quantize("int8", 0.95 * whole, scales=tmp_path / "scales.json")
    first = truefuse.compile(model, [x], quantize=how, calibration=batches)
    second = truefuse.compile(model, [x], quantize=how)
    assert torch.equal(first(x), second(x)) and truefuse.report(second).verified
    assert 0 < len(truefuse.report(second).quantized) < 3
    assert truefuse.report(second).quantization_error == truefuse.report(first).quantization_error
    model[0].bias[0] += 1
    with pytest.raises(truefuse.InputError, match="has none for these weights"):
        truefuse.compile(model, [x], quantize=how)
    how.scales.write_text("TRT-8601-EntropyCalibration2\ninput: 3c010a14\n")
    with pytest.raises(truefuse.InputError, match="not a file of truefuse's scales"):
        truefuse.compile(model, [x], quantize=how, calibration=calls(2, 3, 9, 9))
    assert how.scales.read_text().startswith("TRT")


def with_times(monkeypatch, whole, is_faster):
    times = timing.Times({"linear": 1e-3, "linear_1": 3e-3}, {"linear": 2e-3, "linear_1": 2e-3}, whole)
    monkeypatch.setattr(timing, "is_slower", is_slower)
    monkeypatch.setattr(timing, "layer_times", lambda *_: times)
    measure = timing.is_faster
    monkeypatch.setattr(timing, "is_faster", lambda *args: (measure(*args), is_faster())[1])
    return truefuse.report(truefuse.compile(mlp(), [torch.randn(8, 256)], quantize="int8", calibration=calls(8, 256)))


def test_a_loss_that_is_small_for_the_whole_model_costs_no_second_build(monkeypatch):
    assert len(with_times(monkeypatch, 0.1, pytest.fail).quantized) == 2


def test_the_first_engine_stays_if_the_second_is_no_faster(monkeypatch):
    report = with_times(monkeypatch, 4e-3, lambda: False)
    assert len(report.quantized) == 2 and report.engines[0].weight_bytes < 0.3 * 2 * 256 * 256 * 4


def test_a_layer_that_is_slower_stays_in_floats_and_the_page_shows_each(monkeypatch, tmp_path):
    report = with_times(monkeypatch, 4e-3, lambda: True)
    first, second = report.engines[0].layers
    assert (first.scheme, first.saved, second.scheme, second.reason) == ("int8", 1e-3, "", "it is faster in floats")
    assert 0.005 < first.error < 0.012
    report.save_html(tmp_path / "page.html")
    assert "1,000.0" in (tmp_path / "page.html").read_text()


def test_a_layer_has_the_time_since_the_one_before():
    sources = [("norm", "q", "k"), ("q", "k"), ("softmax",), ("out",), ("tanh",)]
    kernels = [KernelTime("", names, 1, 0, 0, 0) for names in sources]
    assert timing.by_layer(kernels, [1, 5, 10, 20, 40], {"q", "k", "out"}) == {"q": 3, "k": 3, "out": 30}


def test_torch_tensorrts_names(tmp_path):
    model, x = mlp(), torch.randn(8, 256)
    with pytest.raises(truefuse.InputError, match="needs real data"):
        truefuse.compile(model, [x], enabled_precisions={torch.int8})
    calibrator = truefuse.ptq.DataLoaderCalibrator(calls(8, 256), cache_file=tmp_path / "cache")
    first = truefuse.compile(model, [x], enabled_precisions={torch.int8}, calibrator=calibrator)
    second = truefuse.compile(model, [x], calibrator=truefuse.ptq.CacheCalibrator(tmp_path / "cache"))
    assert len(truefuse.report(first).quantized) == 2 and torch.equal(first(x), second(x))


def test_a_rare_outlier_is_clipped_and_zero_stays_a_level():
    observer, bulk = Observer(), np.random.default_rng(0).uniform(-1, 3, 100_000).astype(np.float32)
    observer.add(np.concatenate([np.float32([-2, 6]), bulk])[:, None])
    scale, zero = observer.scale_and_zero()
    # The least of 100,000 s² / 12 + (6 - 191 s)² + (2 - 64 s)², where the whole range would take 0.031.
    assert zero == 64 and scale == pytest.approx(0.026, rel=0.03)


def test_an_offset_in_the_output_hides_no_error():
    model, batches = mlp(), calls(32, 256)
    how = {"quantize": truefuse.Quantize("int4_weights", error_budget=0.02), "calibration": batches}
    model[2].bias += 100
    fast, (x,) = truefuse.compile(model, batches[0], **how), calls(32, 256)[0]
    assert (fast(x) - model(x)).square().mean().sqrt() < 0.02 * model(x).std()


@pytest.mark.parametrize(("want", "error"), [([9, 11] * 8, 0.5), ([10] * 16, 0.05), ([1, 7], 0.1)])
def test_the_error_is_over_the_spread_where_there_is_one(want, error):
    halves = np.float32(want).reshape(2, -1)
    assert error_of([([x + 0.5], [x]) for x in halves], None) == pytest.approx(error)


def test_the_error_is_that_of_the_worst_output():
    want = [np.float32([3, 4, -np.inf]), np.array([1, 2, 3, 4])]
    assert error_of([([np.float32([3, 5, -np.inf]), want[1]], want)], None) == pytest.approx(0.2)
    assert error_of([([want[0], np.array([1, 2, 3, 0])], want)], None) == pytest.approx(0.5)
    assert error_of([([np.float32([3, np.nan, 0]), want[1]], want)], None) == np.inf
