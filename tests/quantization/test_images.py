"""Levels stay narrow through concatenations, and upsampling is folded before filters are rounded."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import truefuse
from tests.support import faults
from truefuse import Quantize
from truefuse.backends.cpu.rewrites import integer, pipeline
from truefuse.backends.cuda import CudaBackend
from truefuse.ir import DType, Op, interpret
from truefuse.passes.affine import fold_affine
from truefuse.passes.pipeline import optimize
from truefuse.passes.requantize import fold_scales
from truefuse.quantization.quantizer import Quantizer
from truefuse.schedule.kernel import Contraction
from truefuse.schedule.scheduler import schedule
from truefuse.weights import HOST


def conv(channels, filters=32, taps=3):
    return nn.Conv2d(channels, filters, taps, padding=taps // 2)


class Dense(nn.Module):
    def __init__(self, nested=False, gains=(1, 1, 1)):
        super().__init__()
        self.stem, self.nested, self.gains = conv(32), nested, gains
        self.layers = nn.ModuleList(conv(32 * count) for count in (1, 2, 3, 4))

    def forward(self, x):
        parts = [joined := self.stem(x)]
        for layer, gain in zip(self.layers, self.gains):
            parts.append(gain * functional.leaky_relu(layer(joined), 0.2))
            joined = torch.cat([joined, parts[-1]] if self.nested else parts, 1)
        return parts[0] + self.layers[-1](joined)


class Branches(nn.Module):
    """A skip, an enlarged part, a slice and a pooled part, and then an enlarged concatenation."""

    def __init__(self, returns_joined=False):
        super().__init__()
        self.skip, self.down, self.mix, self.up = conv(32, 64), conv(64), conv(128), conv(64)
        self.returns_joined = returns_joined

    def forward(self, x):
        skip = self.skip(x).relu()
        low = functional.interpolate(self.down(functional.max_pool2d(skip, 2)).relu(), scale_factor=2.0)
        joined = torch.cat([low, skip[:, 32:], functional.max_pool2d(skip, 3, 1, 1)], 1)
        y = self.up(functional.interpolate(torch.cat([self.mix(joined), x], 1), scale_factor=2.0))
        return torch.cat([y.flatten(1), joined.flatten(1)], 1) if self.returns_joined else y


def decoder():
    layers = (x for _ in range(2) for x in (nn.Upsample(scale_factor=2), conv(32), nn.LeakyReLU(0.2)))
    return nn.Sequential(conv(32), *layers, conv(32))


def built(model, device="cpu", dtype=torch.float32, side=16, how="int8", example=None, **settings):
    model = model.eval().to(device, dtype).requires_grad_(False)
    x, *batches = (torch.randn(2, 32, side, side, device=device, dtype=dtype) for _ in range(5))
    fast = truefuse.compile(
        model,
        [example or x],
        device=device,
        quantize=how,
        calibration=[[y] for y in batches],
        optimization_level=0,
        require_full_compilation=True,
        **settings,
    )
    report, convolutions = truefuse.report(fast), sum(isinstance(x, nn.Conv2d) for x in model.modules())
    assert report.verified and len(report.quantized) == convolutions
    return fast, float((fast(x) - model(x)).float().norm() / model(x).float().norm())


def graph_of(fast):
    (child,) = fast.engines.values()
    return child.engine.portable.graph


def gpu_tasks(fast):
    backend = CudaBackend("sm_90")
    return schedule(optimize(graph_of(fast), backend.prepare, backend.machine.splitting), [])


@pytest.mark.parametrize(("nested", "dtype"), [(False, torch.float16), (True, torch.float32)])
def test_each_part_of_a_dense_block_is_rounded_once_into_one_buffer(device, nested, dtype):
    fast, error = built(Dense(nested), device, dtype)
    _, *tasks = gpu_tasks(fast)
    assert error < 0.025 and [type(task.kernel) for task in tasks] == [Contraction] * 5
    (shared,) = {x for task in tasks for x in task.written if x.value.node.op is Op.CONCAT}
    assert shared.value.shape[1] == 128 and [len(task.written) for task in tasks[1:]] == [1] * 4
    assert {x.dtype for task in tasks[:-1] for x in task.written} == {DType.I8}


def test_a_residual_does_not_make_its_kernel_count_for_the_layer_that_rounded_it():
    class Residual(nn.Sequential):
        def forward(self, x):
            return (x + super().forward(x)).relu()

    inner = Residual(Residual(conv(32), conv(32)), conv(32))
    fast, _ = built(nn.Sequential(conv(32), inner, Dense(), conv(32)))
    layers = set(truefuse.report(fast).quantized)
    (child,) = fast.engines.values()
    for kernels in (gpu_tasks(fast), child.engine.plan.program.steps[0].launches):
        last = {x.name: i for i, kernel in enumerate(kernels) for x in kernel.sources if x.name in layers}
        assert len(set(last.values())) == len(layers)


def test_a_large_part_costs_the_others_no_levels():
    model = Dense(gains=(1, 100, 1))
    with torch.no_grad():
        for layer in model.layers[2:]:
            layer.weight[:, 64:96] /= 100
    assert built(model)[1] < 0.03


@pytest.mark.parametrize("returns_joined", [False, True])
def test_other_concatenations(device, returns_joined):
    fast, error = built(Branches(returns_joined), device)
    joined = [x.output.dtype for x in graph_of(fast).nodes if x.op is Op.CONCAT and x.output.ndim == 4]
    assert error < 0.03 and joined == [DType.F32 if returns_joined else DType.U8, DType.U8]


@pytest.mark.parametrize("model", [Dense, Branches, decoder])
def test_levels_are_found_and_verified_in_the_sign_and_the_epilogues_of_a_gpu(monkeypatch, model):
    monkeypatch.setattr(integer, "type_to_multiply", lambda *_: DType.I8)
    monkeypatch.setattr(pipeline, "fold_scales", lambda graph: fold_scales(fold_affine(graph)))
    fast, error = built(model(), dtype=torch.float16)
    assert error < 0.03 and truefuse.report(fast).verification.attempts[0].outcome != "rounding"


@pytest.mark.parametrize("model", [Dense, Branches, decoder])
def test_in_mixed_precision(device, model):
    fast, error = built(model(), device, enabled_precisions={torch.half})
    assert error < 0.03 and not any(x.op is Op.CONCAT and x.output.dtype.is_float for x in graph_of(fast).nodes)


@pytest.mark.parametrize("model", [Dense, Branches, decoder])
def test_in_fp8(model):
    model, x = model().eval().requires_grad_(False), torch.randn(2, 32, 16, 16)
    floats = graph_of(truefuse.compile(model, [x], optimization_level=0, verify=False))
    quantizer = Quantizer(floats, {name: y.numpy() for name, y in model.state_dict().items()}, Quantize("fp8"), HOST)
    summaries = interpret(quantizer.observing(keeps_outputs=False), [x.numpy()], quantizer.parameters)
    for observer, summary in zip(quantizer.observers.values(), summaries):
        observer.add(summary)
    quantizer.calibrate()
    quantizer.round_weights()
    (got,) = interpret(graph := quantizer.quantized(), [x.numpy()], quantizer.parameters)
    assert (torch.tensor(got) - model(x)).norm() < 0.08 * model(x).norm()
    assert not any(x.op is Op.CONCAT and x.output.dtype.itemsize > 1 for x in graph.nodes)


def test_a_fault_inside_a_dense_block_is_placed(monkeypatch):
    def plant(kernel):
        return faults.short_sum(kernel) if kernel.dtype.itemsize == 1 else kernel

    faults.scheduled("conv2d_3", plant, Contraction)(monkeypatch, "cpu")
    with pytest.raises(truefuse.VerificationError) as caught:
        built(Dense())
    assert {"conv2d_2", "conv2d_3"} & {caught.value.node, *caught.value.suspects}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_upsampling_is_folded_and_no_floats_are_stored(device, dtype):
    fast, error = built(decoder(), device, dtype)
    _, *tasks = gpu_tasks(fast)
    assert error < 0.03 and [type(task.kernel) for task in tasks] == [Contraction] * 4
    assert {x.dtype for task in tasks[:-1] for x in task.written} == {DType.I8}
    assert [x.inputs[1].shape[2] for x in graph_of(fast).nodes if x.op is Op.CONV] == [3, 2, 2, 3]


def test_saved_scales_serve_where_the_image_is_too_small_to_fold_and_at_any_size(tmp_path):
    model, how = Branches(), Quantize("int8", scales=tmp_path / "scales.json")
    sizes = truefuse.Input(min_shape=(1, 32, 16, 16), opt_shape=(2, 32, 16, 16), max_shape=(3, 32, 16, 16))
    first, _ = built(model, how=how, example=sizes)
    # One value past the calibrated range would saturate, and make most of so small an image's error.
    x, small = torch.randn(2, 32, 16, 16), torch.randn(1, 32, 6, 6).clamp(-3, 3)
    assert (truefuse.compile(model, [x], quantize=how)(x) - first(x)).norm() < 1e-3 * first(x).norm()
    assert (truefuse.compile(model, [small], quantize=how)(small) - model(small)).norm() < 0.03 * model(small).norm()
