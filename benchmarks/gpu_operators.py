"""Single operators for which PyTorch has a strong hand-written GPU kernel. Each gives a model, inputs and a dtype."""

import torch
from torch import nn, randn

from benchmarks.cpu_operators import Function


def roi_align():
    """A detector's head: 1,000 boxes of 32 to 400 pixels, on a map of a quarter of the image's size."""
    from torchvision import ops

    corners, sides = torch.rand(1000, 2) * 400, 32 + torch.rand(1000, 2) * 368
    boxes = torch.cat([torch.zeros(1000, 1), corners, corners + sides], 1)
    return ops.RoIAlign(7, 0.25, sampling_ratio=2), (randn(1, 256, 200, 200), boxes), torch.float32


WORKLOADS = {
    "sort": lambda: (Function(lambda x: tuple(x.sort(stable=True))), (randn(256, 4096),), torch.float32),
    "top_50": lambda: (Function(lambda x: tuple(x.topk(50))), (randn(64, 50000),), torch.float32),
    "softmax": lambda: (nn.Softmax(-1), (randn(512, 50257),), torch.float16),
    "lstm": lambda: (nn.LSTM(512, 512, 2), (randn(128, 16, 512),), torch.float16),
    "matmul_of_inputs": lambda: (Function(torch.matmul), (randn(4096, 4096), randn(4096, 4096)), torch.float32),
    "max_pool": lambda: (nn.MaxPool2d(3, 2, 1), (randn(32, 64, 112, 112),), torch.float16),
    "roi_align": roi_align,
}
