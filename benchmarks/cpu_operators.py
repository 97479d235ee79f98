"""Times single operators on one CPU thread beside eager, and lists first those where eager does best."""

import argparse
import sys
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn, rand, randint, randn
from torch.utils._pytree import tree_leaves

import truefuse
from benchmarks import render

_ROUNDS, _SECONDS = 5, 0.03


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def bags(mode, width):
    return nn.EmbeddingBag(20000, width, mode=mode), randint(20000, (8192,)), torch.arange(256) * 32


def doubles(*shape):
    return randn(shape, dtype=torch.float64)


def image(channels=64, side=112):
    return randn(1, channels, side, side)


OPERATORS = {
    "lstm_b1": lambda: (nn.LSTM(256, 256), randn(100, 1, 256)),
    "lstm_b16": lambda: (nn.LSTM(256, 256), randn(50, 16, 256)),
    "gru_b1": lambda: (nn.GRU(256, 256), randn(100, 1, 256)),
    "rfft_512": lambda: (lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(512, 512)),
    "rfft_400": lambda: (lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(512, 400)),
    "rfft_4096": lambda: (lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(64, 4096)),
    "irfft_512": lambda: (lambda x: torch.fft.irfft(torch.view_as_complex(x)), randn(512, 257, 2)),
    "fft_512_by_768": lambda: (lambda x: torch.fft.fft2(x).real, randn(2, 512, 768)),
    "attention_float64": lambda: (F.scaled_dot_product_attention, *(doubles(1, 4, 256, 64) for _ in "qkv")),
    "exp_float64": lambda: (torch.exp, doubles(512, 512)),
    "log_float64": lambda: (torch.log, doubles(512, 512).abs()),
    "tanh_float64": lambda: (torch.tanh, doubles(512, 512)),
    "softmax_float64": lambda: (nn.Softmax(-1), doubles(512, 512)),
    "embedding_bag_sum": lambda: bags("sum", 64),
    "embedding_bag_mean": lambda: bags("mean", 256),
    "embedding_bag_max": lambda: bags("max", 64),
    "rows_1_times_input": lambda: (torch.matmul, randn(1, 2048), randn(2048, 2048)),
    "rows_4_times_input": lambda: (torch.matmul, randn(4, 2048), randn(2048, 2048)),
    "rows_8_times_input": lambda: (torch.matmul, randn(8, 2048), randn(2048, 2048)),
    "rows_8_times_transposed": lambda: (F.linear, randn(8, 2048), randn(2048, 2048)),
    "batched_matmul": lambda: (torch.matmul, randn(64, 64, 64), randn(64, 64, 64)),
    "attention": lambda: (F.scaled_dot_product_attention, *(randn(1, 8, 512, 64) for _ in "qkv")),
    "softmax": lambda: (nn.Softmax(-1), randn(64, 32000)),
    "layer_norm": lambda: (nn.LayerNorm(768), randn(1024, 768)),
    "group_norm": lambda: (nn.GroupNorm(32, 64), image()),
    "group_norm_after_conv": lambda: (
        nn.Sequential(nn.Conv2d(4, 128, 1), nn.GroupNorm(32, 128), nn.Conv2d(128, 4, 1)),
        image(4),
    ),
    "gelu": lambda: (nn.GELU(), randn(512, 2048)),
    "max_pool": lambda: (nn.MaxPool2d(3, 2, 1), image()),
    "average_pool": lambda: (nn.AvgPool2d(2), image()),
    "bilinear": lambda: (nn.Upsample(scale_factor=2, mode="bilinear"), image(32, 64)),
    "bicubic": lambda: (nn.Upsample(scale_factor=2, mode="bicubic"), image(3, 256)),
    "pixel_shuffle": lambda: (nn.PixelShuffle(2), image()),
    "reflection_pad": lambda: (nn.ReflectionPad2d(3), image()),
    "depthwise": lambda: (nn.Conv2d(64, 64, 3, padding=1, groups=64), image()),
    "transposed_conv": lambda: (nn.ConvTranspose2d(64, 32, 4, 2, 1), image(64, 56)),
    "conv1d": lambda: (nn.Conv1d(128, 128, 7, dilation=3), randn(1, 128, 2000)),
    "conv3d": lambda: (nn.Conv3d(16, 32, 3), randn(1, 16, 16, 32, 32)),
    "transpose": lambda: (lambda x: x.T.contiguous(), randn(1024, 1024)),
    "concatenate": lambda: (lambda x, y: torch.cat([x, y], 1), image(), image()),
    "embedding": lambda: (nn.Embedding(30000, 768), randint(30000, (1024,))),
    "gather": lambda: (lambda x, i: x.gather(1, i), randn(512, 1024), randint(1024, (512, 1024))),
    "index_add": lambda: (
        lambda x, i, y: x.index_add(0, i, y),
        randn(2000, 128),
        randint(2000, (8000,)),
        randn(8000, 128),
    ),
    "sum_of_columns": lambda: (lambda x: x.sum(0), randn(2048, 1024)),
    "argmax": lambda: (lambda x: x.argmax(1), randn(64, 32000)),
    "cumsum": lambda: (lambda x: x.cumsum(1), randn(256, 4096)),
    "sort": lambda: (lambda x: x.sort(1)[0], randn(64, 4096)),
    "top_50": lambda: (lambda x: x.topk(50)[0], randn(32, 32000)),
    "top_8_of_64": lambda: (lambda x: x.topk(8), randn(2048, 64)),
    "median": lambda: (lambda x: x.median(1)[0], randn(256, 1001)),
    "cummax": lambda: (lambda x: x.cummax(1), randn(256, 1024)),
    "nonzero": lambda: (torch.nonzero, rand(512, 512) > 0.9),
    "one_hot": lambda: (lambda i: F.one_hot(i, 100), randint(100, (4096,))),
    "scatter_add": lambda: (
        lambda x, i, y: x.scatter_add(1, i, y),
        randn(512, 256),
        randint(256, (512, 1024)),
        randn(512, 1024),
    ),
    "select_columns": lambda: (lambda x, i: x.index_select(1, i), randn(512, 1024), randint(1024, (512,))),
    "cdist": lambda: (torch.cdist, randn(512, 64), randn(512, 64)),
    "softmax_of_10": lambda: (nn.Softmax(-1), randn(30000, 10)),
    "max_pool_1d": lambda: (nn.MaxPool1d(3), randn(1, 128, 6000)),
    "adaptive_pool": lambda: (nn.AdaptiveAvgPool2d(6), image(256, 32)),
    "antialiased": lambda: (lambda x: F.interpolate(x, (224, 224), mode="bilinear", antialias=True), image(3, 640)),
    "zero_pad": lambda: (nn.ZeroPad2d(1), image()),
    "stem_conv": lambda: (nn.Conv2d(3, 64, 7, 2, 3), image(3, 224)),
    "depthwise_7": lambda: (nn.Conv2d(96, 96, 7, padding=3, groups=96), image(96, 56)),
    "atan2": lambda: (torch.atan2, randn(512, 512), randn(512, 512)),
    "remainder": lambda: (lambda x: x % 1.5, randn(512, 512)),
    "sin_float64": lambda: (torch.sin, doubles(512, 512)),
    "to_int64": lambda: (torch.Tensor.long, randn(1024, 512) * 99),
    "to_bfloat16": lambda: (torch.Tensor.bfloat16, randn(1024, 512)),
    "and_of_masks": lambda: (torch.logical_and, randn(1024, 1024) > 0, randn(1024, 1024) > 0),
    "pixels_to_planes": lambda: (lambda x: x.permute(2, 0, 1).contiguous() / 255, randint(256, (480, 640, 3)).byte()),
    "rfft_16": lambda: (lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(8192, 16)),
    "fft_32": lambda: (lambda x: torch.view_as_real(torch.fft.fft(torch.view_as_complex(x))), randn(4096, 32, 2)),
    "scatter": lambda: (lambda x, i, y: x.scatter(1, i, y), randn(512, 1024), *reversed(randn(512, 1024).sort(1))),
    "scatter_max": lambda: (
        lambda x, i, y: x.scatter_reduce(0, i, y, "amax"),
        randn(2000),
        randint(2000, (200000,)),
        randn(200000),
    ),
    "masked_select": lambda: (lambda x: x[x > 0], randn(512, 512)),
    "cumsum_of_columns": lambda: (lambda x: x.cumsum(0), randn(1024, 512)),
    "logcumsumexp": lambda: (lambda x: x.logcumsumexp(1), randn(256, 512)),
    "erfc": lambda: (torch.erfc, randn(512, 512)),
    "erfinv": lambda: (torch.erfinv, rand(512, 512)),
    "lgamma": lambda: (torch.lgamma, rand(512, 512) * 9),
    "power": lambda: (torch.pow, rand(512, 512), randn(512, 512) * 4),
    "erf_float64": lambda: (torch.erf, doubles(512, 512)),
    "atan2_float64": lambda: (torch.atan2, doubles(512, 512), doubles(512, 512)),
    "clamp_int64": lambda: (lambda x: x.clamp(10, 500), randint(1000, (512, 512))),
    "max_int64": lambda: (lambda x: x.amax(1), randint(1000, (512, 1024))),
    "flip_uint8": lambda: (lambda x: x.flip(-1), randint(256, (1024, 1024)).byte()),
    "transpose_float64": lambda: (lambda x: x.T.contiguous(), doubles(512, 512)),
    "planes_to_pixels": lambda: (lambda x: x.permute(0, 2, 3, 1).contiguous(), image(3, 400)),
    "every_third": lambda: (lambda x: x[:, ::3].contiguous(), randn(512, 1536)),
    "concatenate_bfloat16": lambda: (lambda x, y: torch.cat([x, y], 1), *randn(2, 1024, 512).bfloat16()),
    "matmul_bfloat16": lambda: (torch.matmul, *randint(-2, 3, (2, 512, 512)).bfloat16()),
}


def measure(name):
    """The least processor time of a call of each. That leaves out the time in which other programs have the core."""
    torch.manual_seed(0)
    function, *inputs = OPERATORS[name]()
    eager = function.eval() if isinstance(function, nn.Module) else Function(function)
    compiled = truefuse.compile(eager, inputs, require_full_compilation=True)
    for got, wanted in zip(tree_leaves(compiled(*inputs)), tree_leaves(eager(*inputs)), strict=True):
        torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)
    least = {compiled: float("inf"), eager: float("inf")}
    for module in [compiled, eager] * _ROUNDS:
        deadline = time.process_time() + _SECONDS
        while (start := time.process_time()) < deadline:
            module(*inputs)
            least[module] = min(least[module], time.process_time() - start)
    return least[compiled], least[eager]


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(OPERATORS)}; all by default")
    names = flags.parse_args().names or list(OPERATORS)
    if unknown := set(names) - OPERATORS.keys():
        flags.error(f"there is no operator {min(unknown)!r}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with torch.no_grad():
        times = {name: measure(name) for name in names}
    rows = [
        [f"`{name}`", render.number(ours * 1e6), render.number(eager * 1e6), f"{eager / ours:.2f}×"]
        for name, (ours, eager) in sorted(times.items(), key=lambda item: item[1][1] / item[1][0])
    ]
    print(render.table(["Time, µs", "truefuse", "Eager", "Speed-up"], rows))


if __name__ == "__main__":
    sys.exit(main())
