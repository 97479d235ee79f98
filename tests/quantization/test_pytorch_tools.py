"""Models as torchao, Model Optimizer, compressed-tensors and PyTorch's QAT write them."""

import pytest
import torch
from torch import nn

import truefuse
from tests.aten.harness import assert_matches_eager
from tests.cpu.harness import multiplies_bytes


def mlp():
    return nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 128)).eval(), torch.randn(32, 256)


def cnn():
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 128, 3)
    return nn.Sequential(*layers).eval(), torch.randn(2, 64, 9, 9)


def assert_stays_narrow(model, x, share, multiplies_integers):
    floats = 4 * sum(p.numel() for p in model.parameters())
    report = truefuse.report(fast := truefuse.compile(model, [x], require_full_compilation=True))
    assert report.verified and report.engines[0].weight_bytes < share * floats
    assert multiplies_bytes(report.source) == multiplies_integers
    with torch.no_grad():
        want = model(x)
    assert (fast(x) - want).norm() < 2e-3 * want.norm()


TORCHAO = {
    "int8 weights": (lambda ao: ao.Int8WeightOnlyConfig(), False),
    "int8 groups": (lambda ao: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), False),
    "int8": (lambda ao: ao.Int8DynamicActivationInt8WeightConfig(), True),
    "fp8 weights": (lambda ao: ao.Float8WeightOnlyConfig(), False),
    "fp8": (lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(), False),
    "int4 in bytes": (lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), False),
    "int8 by int4": (lambda ao: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), False),
}


@pytest.mark.parametrize("name", TORCHAO)
def test_torchao(name, monkeypatch):
    ao, (model, x), (config, multiplies_integers) = pytest.importorskip("torchao.quantization"), mlp(), TORCHAO[name]
    # Its fp8 asks for a card, though a CPU has the kernels too.
    monkeypatch.setattr("torchao.float8.inference.is_MI300", lambda: True)
    ao.quantize_(model, config(ao))
    assert_stays_narrow(model, x, 0.32, multiplies_integers)


@pytest.mark.parametrize(
    ("make", "config", "share", "multiplies_integers"),
    [
        (mlp, "INT8_SMOOTHQUANT_CFG", 0.3, True),
        (cnn, "INT8_DEFAULT_CFG", 0.3, True),
        (mlp, "FP8_DEFAULT_CFG", 0.3, False),
        (mlp, "INT4_AWQ_CFG", 0.17, False),
    ],
)
def test_model_optimizer(make, config, share, multiplies_integers):
    tool, (model, x) = pytest.importorskip("modelopt.torch.quantization"), make()
    tool.quantize(model, getattr(tool, config), lambda each: each(x))
    assert_stays_narrow(model, x, share, multiplies_integers)


def assert_stays_narrow_on_a_gpu(model, x, share):
    report = truefuse.report(fast := truefuse.compile(model, [x], require_full_compilation=True))
    assert report.verified and report.engines[0].weight_bytes < share * 4 * sum(p.numel() for p in model.parameters())
    with torch.no_grad():
        want = model(x).float()
    assert (fast(x) - want).norm() < 0.01 * want.norm()


def wide_layer():
    """In a second layer, the last bit of a hidden value would decide between levels that lie far apart."""
    model = nn.Sequential(nn.Linear(1024, 1024)).eval()
    return model.to("cuda", torch.bfloat16), torch.randn(32, 1024).to("cuda", torch.bfloat16)


TORCHAO_ON_A_GPU = {
    "fp8": (lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(), 0.27),
    "fp8 by row": (lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()), 0.27),
    "packed int4": (lambda ao: ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"), 0.17),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", TORCHAO_ON_A_GPU)
def test_torchao_on_a_gpu(name):
    ao, (model, x), (config, share) = pytest.importorskip("torchao.quantization"), wide_layer(), TORCHAO_ON_A_GPU[name]
    ao.quantize_(model, config(ao))
    assert_stays_narrow_on_a_gpu(model, x, share)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config", ["NVFP4_DEFAULT_CFG", "MXFP4_DEFAULT_CFG", "MXFP8_DEFAULT_CFG", "MXINT8_DEFAULT_CFG"]
)
def test_model_optimizer_in_blocks(config):
    tool, (model, x) = pytest.importorskip("modelopt.torch.quantization"), wide_layer()
    tool.quantize(model, getattr(tool, config), lambda each: each(x))
    assert_stays_narrow_on_a_gpu(model, x, 0.33)


def trained_aware(version):
    ao, (model, x) = torch.ao.quantization, cnn()
    model = nn.Sequential(ao.QuantStub(), *model, ao.DeQuantStub()).train()
    model.qconfig = ao.get_default_qat_qconfig("x86", version)
    ao.fuse_modules_qat(model, ["1", "2", "3"], inplace=True)
    ao.prepare_qat(model, inplace=True)(x)
    return model.eval(), x


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_a_frozen_qat_model(version):
    model, x = trained_aware(version)
    model.apply(torch.ao.quantization.disable_observer)
    assert_stays_narrow(model, x, 0.32, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_qat_model_that_still_observes_is_refused():
    model, x = trained_aware(1)
    with pytest.raises(truefuse.UnsupportedError, match="disable_observer"):
        truefuse.compile(model, [x], require_full_compilation=True)


@pytest.mark.parametrize(("scheme", "share"), [("W4A16", 0.19), ("W8A8", 0.31), ("FP8_DYNAMIC", 0.31)])
def test_a_compressed_tensors_checkpoint(scheme, share, tmp_path):
    transformers, tools = pytest.importorskip("transformers"), pytest.importorskip("compressed_tensors")
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes))
    recipe = tools.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    tools.quantization.apply_quantization_config(model, recipe)
    for layer in (x for x in model.modules() if hasattr(x, "weight_scale")):
        groups = layer.weight.detach().reshape(*layer.weight_scale.shape, -1)
        how = layer.quantization_scheme.weights
        layer.weight_scale.data, _ = tools.quantization.utils.calculate_qparams(groups.amin(2), groups.amax(2), how)
    compressor = tools.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    loaded, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).eval(), torch.randint(32, (2, 9))
    report = truefuse.report(fast := truefuse.compile(loaded, [ids], require_full_compilation=True))
    assert report.verified and report.engines[0].weight_bytes < share * 4 * 16 * 128 * 128
    with torch.no_grad():
        want = loaded(ids).logits
    assert (fast(ids).logits - want).norm() < 0.01 * want.norm()


def fp8(*shape):
    return (torch.randn(shape) * 50).to(torch.float8_e4m3fn)


def packed_int4(outputs, group):
    words = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (outputs, 128), dtype=torch.int32), 1)
    factors = torch.rand(128 // group, outputs, 2) / 9
    return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, words, group, factors), [torch.randn(3, 128)]


PRODUCTS = {
    "_int_mm": lambda: (torch._int_mm, [torch.randint(-128, 128, x, dtype=torch.int8) for x in [(20, 32), (32, 8)]]),
    "_weight_int8pack_mm": lambda: (
        torch._weight_int8pack_mm,
        [torch.randn(3, 32), torch.randint(-128, 128, (8, 32), dtype=torch.int8), torch.rand(8) / 99],
    ),
    "_scaled_mm": lambda: (
        lambda a, b, s, t: torch._scaled_mm(a, b.T, s, t, out_dtype=torch.float32),
        [fp8(16, 32), fp8(48, 32), torch.tensor(0.01), torch.tensor(0.03)],
    ),
    "int4 in whole blocks": lambda: packed_int4(128, 32),
    "int4 with a rest": lambda: packed_int4(80, 64),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_narrow_products(name):
    assert_matches_eager(*PRODUCTS[name](), rtol=1e-4, atol=1e-4)
