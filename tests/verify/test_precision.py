"""Mixed precision keeps in float32 what must stay there, and nothing else."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truefuse
from tests.support.modules import Lambda, select_queries
from truefuse.errors import InputError
from truefuse.ir import DType, Op
from truefuse.pipeline.build import refit
from truefuse.pipeline.precision import PrecisionChoice
from truefuse.pipeline.retarget import retarget
from truefuse.pipeline.settings import Settings

HALF = {"enabled_precisions": {torch.half}}


def mixed(model, *inputs, device="cpu", within=0.01, gives=torch.float32, **settings):
    """The reason for each node that was kept, and the compiled model."""
    model, inputs = model.eval().to(device), [x.to(device) for x in inputs]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*errs by")
        compiled = truefuse.compile(model, inputs, require_full_compilation=True, optimization_level=0, **settings)
    got, want = compiled(*inputs), model(*inputs)
    assert got.dtype is gives
    assert (got - want).norm() <= within * want.norm()
    report = truefuse.report(compiled)
    assert report.verified
    return {note.name: note.reason for note in report.kept_in_float32}, compiled


def operand_types(compiled):
    graph = compiled._run_on_acc_0.engine.portable.graph
    return [node.inputs[0].dtype for node in graph.nodes if node.op in (Op.MATMUL, Op.CONV, Op.ATTENTION)]


def layers(function, count=3, width=32):
    return Lambda(function, **{name: nn.Linear(width, width) for name in "abcd"[:count]})


def plain():
    return layers(lambda x, a, b, c: c(b(a(x).relu()).tanh()))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1))

    def forward(self, x):
        return (x + self.body(x)).relu()


def convolutional():
    stem = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 8)
    return nn.Sequential(*stem, Residual(), Residual(), *head), torch.randn(2, 3, 26, 26)


def transformer():
    blocks = (nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True) for _ in range(2))
    return nn.Sequential(nn.Linear(32, 32), *blocks, nn.Linear(32, 8)), torch.randn(2, 12, 32)


def scaled_query():
    def attend(x, a, b, c, d):
        q, k, v = (y.unflatten(-1, (2, 16)).transpose(1, 2) for y in (a(x) * 0.25, b(x), c(x)))
        return d(F.scaled_dot_product_attention(q, k, v, scale=1).transpose(1, 2).flatten(2))

    return layers(attend, count=4), torch.randn(2, 12, 32)


def test_a_scaled_query_is_merged_with_its_keys_and_values(device):
    model, x = scaled_query()
    (engine,) = truefuse.report(mixed(model, x, device=device, **HALF)[1]).engines
    assert max(launch.flops for launch in engine.launches) >= 2 * x.numel() * 3 * 32


@pytest.mark.parametrize("make", [convolutional, transformer])
def test_structure_is_that_of_a_model_cast_to_half(make, device):
    model, x = make()
    kept, compiled = mixed(model, x, device=device, **HALF)
    cast = truefuse.compile(copy.deepcopy(model).half(), [x.to(device).half()], verify=False, optimization_level=0)
    ours, theirs = (truefuse.report(module).engines[0] for module in (compiled, cast))
    assert not kept
    assert set(operand_types(compiled)) == {DType.F16}
    assert len(ours.launches) <= len(theirs.launches) + 1
    assert sum(x.traffic for x in ours.launches) <= 1.2 * sum(x.traffic for x in theirs.launches)


def test_activations_past_the_range_of_float16(device):
    model = layers(lambda x, a, b, c, d: d(F.layer_norm(c(b(a(x).relu()) * 1e6), [32])), count=4)
    x = torch.randn(8, 32)
    assert not copy.deepcopy(model).half()(x.half()).isfinite().all()
    kept, compiled = mixed(model, x, device=device, **HALF)
    assert set(kept) == {"mul", "linear_2"}
    assert "float16 would risk overflow" in kept["mul"]
    assert operand_types(compiled) == [DType.F16, DType.F16, DType.F32, DType.F16]


def test_bfloat16_has_the_range():
    model = layers(lambda x, a, b, c: c(b(a(x) * 1e6)))
    kept, compiled = mixed(model, torch.randn(8, 32), within=0.03, enabled_precisions={torch.bfloat16})
    assert not kept
    assert set(operand_types(compiled)) == {DType.BF16}


def test_tiny_activations():
    kept, _ = mixed(layers(lambda x, a, b: F.linear(a(x) * 1e-8, b.weight), count=2), torch.randn(8, 32), **HALF)
    assert "lost digits" in kept["linear_1"]


def test_calibration_data_counts():
    x = torch.randn(8, 32)
    kept, compiled = mixed(plain(), x, **HALF, autocast_calibration_dataloader=[(x,), (x * 1e6,)])
    assert "linear" in kept
    assert compiled(x * 1e6).isfinite().all()


def test_sampling_coordinates_keep_their_digits():
    def warp(image, grid, flow, after):
        return after(F.grid_sample(image, grid + 1e-3 * flow(image).permute(0, 2, 3, 1), align_corners=False))

    model = Lambda(warp, flow=nn.Conv2d(4, 2, 1), after=nn.Conv2d(4, 4, 1))
    kept, compiled = mixed(model, torch.randn(1, 4, 3, 2000), torch.rand(1, 3, 2000, 2) * 2 - 1, **HALF)
    assert "sampling coordinates" in kept["add"]
    assert operand_types(compiled) == [DType.F16] * 2


def test_cancellation_breaks_the_budget():
    model = layers(lambda x, a, b, c, d: d(c(F.layer_norm(b(a(x)) + 2000, [32]))), count=4)
    kept, compiled = mixed(model, torch.randn(8, 32), **HALF)
    assert "over the budget" in kept["add"]
    assert operand_types(compiled)[0] is operand_types(compiled)[-1] is DType.F16


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"autocast_excluded_nodes": {"^linear_1$"}}, {"linear_1"}),
        ({"autocast_excluded_ops": {torch.ops.aten.relu.default}}, {"relu"}),
        ({"autocast_max_depth_of_reduction": 31}, {"linear", "linear_1", "linear_2"}),
        ({"autocast_max_output_threshold": 50}, {"linear", "relu", "linear_1"}),
    ],
)
def test_autocast_settings(setting, expected):
    settings = {"enable_autocast": True, "autocast_low_precision_type": torch.float16, **setting}
    x = torch.randn(8, 32) * (100 if "autocast_max_output_threshold" in setting else 1)
    kept, compiled = mixed(plain(), x, gives=torch.float32 if "linear_2" in expected else torch.float16, **settings)
    assert set(kept) == expected
    assert operand_types(compiled).count(DType.F32) == sum(name.startswith("linear") for name in expected)


def test_a_budget_that_is_asked_for_is_kept():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(8)))
    kept, compiled = mixed(model, torch.randn(64, 32), within=7e-4, **HALF, autocast_error_budget=7e-4)
    assert "over the budget" in kept["linear"]
    assert operand_types(compiled)[-1] is DType.F16


def test_truncate_double():
    model = layers(lambda x, a: torch.where(x > 0, a(x).softmax(-1), 1e-3) + torch.arange(32), count=1).double()
    x = torch.randn(8, 32, dtype=torch.float64)
    compiled = truefuse.compile(model, [x], truncate_double=True, require_full_compilation=True)
    assert operand_types(compiled) == [DType.F32]
    assert torch.equal(compiled(x), compiled(x).float().double())
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-6, atol=1e-6)


def test_the_report_tells_reordering_from_lost_precision(device):
    model = Lambda(select_queries, score=nn.Linear(64, 8), head=nn.Linear(64, 16)).eval().to(device)
    x = torch.randn(1, 4000, 64, device=device)
    model.layers.score.bias.data += 20
    with pytest.warns(UserWarning, match="close scores at topk"):
        report = truefuse.report(
            truefuse.compile(model, [x], optimization_level=0, enabled_precisions={torch.bfloat16})
        )
    (engine,) = report.engines
    assert engine.precision_error > 0.1
    assert float(engine.precision_note.split()[-1].rstrip("%")) < 1
    assert engine.precision_note in str(report)


@pytest.mark.parametrize("swallow", [torch.sigmoid, lambda x: x.clamp(-1, 1), lambda x: (-x.abs()).softmax(-1)])
def test_an_overflow_raises_even_if_it_is_swallowed(swallow, device):
    model = layers(lambda x, a, b, c: c(swallow(y := a(x) * 100) + b(y)), count=3)
    x = torch.randn(8, 32, device=device)
    _, compiled = mixed(model, x, device=device, **HALF)
    with pytest.raises(InputError, match=r"(?s)float16 overflows in (mul|linear_1) .*fix: .*calibration.*linear"):
        compiled(x * 1e4)
    torch.testing.assert_close(compiled(x), model(x), rtol=0.02, atol=0.2)


def test_following_the_advice_ends_the_overflow():
    model, x = plain(), torch.randn(8, 32)
    with pytest.raises(InputError, match=r"in float32: linear \(aten.linear.default\)$"):
        mixed(model, x, **HALF)[1](x.index_fill(1, torch.tensor(0), 85_000))
    large = x.index_fill(1, torch.tensor(0), 85_000)
    assert mixed(model, x, **HALF, autocast_excluded_nodes={"^linear$"})[1](large).isfinite().all()


def test_what_float32_gives_too_is_no_overflow(device):
    def program(x, a, b):
        return b(a(x).relu()) + (x * 1e3).half().float().clamp(-1, 1)

    model, x = layers(program, count=2), torch.randn(8, 32, device=device)
    _, compiled = mixed(model, x, device=device, **HALF)
    x[0, 0], x[1, 1], x[2, 2] = torch.nan, -torch.inf, 200
    torch.testing.assert_close(compiled(x), model(x), rtol=0.02, atol=0.05, equal_nan=True)


@pytest.mark.parametrize("hiding", [-torch.inf, torch.finfo().min, -1e9])
def test_a_mask_that_the_example_did_not_have_is_no_overflow(hiding):
    def program(x, mask, a, b):
        weights = (a(x) @ x.mT / 4 + mask).masked_fill(mask < 0, hiding).softmax(-1)
        return b(weights @ x + weights.square() @ x)

    model, x, mask = layers(program, count=2), torch.randn(2, 8, 32), torch.zeros(2, 1, 8)
    _, compiled = mixed(model, x, mask, **HALF)
    mask[:, :, 5:] = hiding
    torch.testing.assert_close(compiled(x, mask), model(x, mask), rtol=0.02, atol=0.02)


def test_a_refit_with_weights_past_the_range_is_refused():
    engine = mixed(plain(), torch.randn(8, 32), **HALF)[1]._run_on_acc_0.engine
    parameters = {name: np.array(x) for name, x in engine.portable.parameters(engine.weights).items()}
    next(x for x in parameters.values() if x.ndim == 2)[0, 0] = 1e5
    with pytest.raises(InputError, match="float16 overflows"):
        refit(engine, engine.portable.folding, parameters)


def test_a_rebuilt_file_keeps_its_checks():
    engine = mixed(plain(), torch.randn(8, 32), **HALF)[1]._run_on_acc_0.engine
    rebuilt = retarget(truefuse.Engine.read(engine.serialize()), Settings(effort=0))
    with pytest.raises(InputError, match="float16 overflows in linear "):
        rebuilt.run([np.full((8, 32), 1e5, np.float32)])


def test_a_range_that_was_missed_is_found_by_the_engine(monkeypatch):
    monkeypatch.setattr(PrecisionChoice, "_keep_out_of_range", lambda self: None)
    model = layers(lambda x, a, b, c, d: d(F.layer_norm(c(b(a(x).relu()) * 1e6), [32])), count=4)
    kept, compiled = mixed(model, torch.randn(8, 32), **HALF)
    assert "float16 overflows" in kept["mul"]
    assert operand_types(compiled) == [DType.F16, DType.F16, DType.F32, DType.F16]
