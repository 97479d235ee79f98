"""The operator that NVIDIA Model Optimizer leaves in a quantised model, against PyTorch's own rounding."""

import pytest
import torch

from tests.aten.harness import Fn
from truefuse.testing import assert_matches_eager


@torch.library.custom_op("tensorrt::quantize_op", mutates_args=())
def quantize(
    input: torch.Tensor, amax: torch.Tensor, num_bits: int, exponent_bits: int, unsigned: bool, narrow_range: bool
) -> torch.Tensor:
    if (amax <= 0).any():
        raise ValueError("amax must be positive")
    if exponent_bits:
        step = amax / 448
        return (input / step).clamp(-448, 448).to(torch.float8_e4m3fn).float() * step
    lo, hi = {(8, False, True): (-127, 127), (4, False, False): (-8, 7), (8, True, True): (0, 255)}[
        num_bits, unsigned, narrow_range
    ]
    zero = torch.zeros(len(amax), dtype=torch.int32, device=amax.device)
    return torch.fake_quantize_per_channel_affine(input, amax.flatten() / hi, zero, 0, lo, hi)


quantize.register_fake(lambda input, *_: torch.empty_like(input))


@pytest.mark.parametrize(
    ("form", "top"),
    [((8, 0, False, True), 127), ((4, 0, False, False), 7), ((8, 0, True, True), 255), ((8, 4, False, False), 448)],
)
def test_values_are_rounded_and_saturate(form, top, device):
    # Steps that are powers of two make the two ways to scale agree on ties.
    amax = top * torch.tensor([[2.0**-8], [2.0**-5], [2.0**-2]], device=device)
    x = amax * torch.linspace(-1.3, 1.3, 101, device=device)
    assert_matches_eager(Fn(lambda x: quantize(x, amax, *form)), [x])
