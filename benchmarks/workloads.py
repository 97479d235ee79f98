"""Models and inputs by name, placed on a device."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.names import OPERATORS, GridSampleRow


@dataclass
class Workload:
    """`model` and `inputs` start in float32, and are run in `dtype`."""

    model: nn.Module
    inputs: tuple
    dtype: torch.dtype = torch.float32
    channels_last: bool = True
    """Whether Inductor gets its images in channels-last order."""
    ranked: bool = False
    """Whether axis 1 of the outputs is ordered by a top-k, so that rounding may swap its entries."""
    host_constants: bool = False
    """Whether Inductor's code copies from the host, and can be captured only by its own reduce-overhead mode."""
    input_bytes: int | None = None
    """How much of the inputs must be read, if not all."""

    def to(self, device=None, dtype=None):
        self.model = self.model.to(device, dtype)
        self.inputs = tuple(x.to(device, dtype if x.is_floating_point() else None) for x in self.inputs)
        return self


class GridSample(nn.Module):
    def __init__(self, row):
        super().__init__()
        self.padding, self.aligned = row.padding, row.aligned

    def forward(self, image, grid):
        return F.grid_sample(image, grid, "bilinear", self.padding, self.aligned)


def load(name, device):
    torch.manual_seed(0)
    if row := GridSampleRow.parse(name):
        workload = _grid_sample(row)
    elif name in OPERATORS:
        from benchmarks import gpu_operators

        workload = Workload(*gpu_operators.WORKLOADS[name](), channels_last=False)
    elif name == "tiny":
        workload = _tiny(device)
    elif name == "matmul":
        workload = _matmul(device)
    else:
        workload = _from_zoo(name, device)
    workload.model.eval().requires_grad_(False)
    return workload.to(device)


def _from_zoo(name, device):
    # Importing transformers takes seconds, which the other workloads need not pay.
    from benchmarks import others, production, zoo

    dtype = zoo.gpu_dtype(name) if device == "cuda" else torch.float32
    if name in production.WORKLOADS:
        model, inputs = production.load(name, device)
    else:
        model, inputs = (others if name in others.WORKLOADS else zoo).load(name)
    return Workload(model, inputs, dtype, ranked=name.startswith("rtdetr"), host_constants=name.startswith("raft"))


def _tiny(device):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 10))
    return Workload(model, (torch.randn(2, 3, 16, 16),), torch.float16 if device == "cuda" else torch.float32)


def _matmul(device):
    side, dtype = (8192, torch.float16) if device == "cuda" else (2048, torch.float32)
    return Workload(nn.Linear(side, side, bias=False), (torch.randn(side, side),), dtype)


def _grid_sample(row):
    image, shape = torch.randn(16, 3, row.input_side, row.input_side), (16, row.output_side, row.output_side, 2)
    if row.smooth:
        # A small rotation and zoom of each image, with a slow ripple.
        theta = torch.eye(2, 3) + 0.1 * torch.randn(16, 2, 3)
        grid = F.affine_grid(theta, [16, 3, *shape[1:3]], row.aligned)
        grid = (grid + 0.03 * torch.sin(6 * grid.flip(-1))).contiguous()
    else:
        grid = torch.rand(shape) * 2.4 - 1.2
    touched = min(image.nbytes, 4 * 16 * 3 * row.output_side**2 * image.itemsize)
    return Workload(GridSample(row), (image, grid), channels_last=False, input_bytes=touched + grid.nbytes)
