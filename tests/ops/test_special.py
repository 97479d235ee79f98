import math

import numpy as np
import torch

from tests.aten.harness import assert_matches_eager


def test_the_inverse_error_function_from_end_to_end(device):
    near_one = 1 - torch.arange(3000) * 2.0**-24 * torch.logspace(0, 3, 3000).round()
    x = torch.cat([torch.linspace(-1, 1, 4001), near_one, torch.tensor([1e-30, 1.0000001, math.inf, math.nan])])
    compiled = assert_matches_eager(torch.erfinv, (x,), device, rtol=1e-3, atol=0)
    got = compiled(x.to(device)).cpu()
    np.testing.assert_allclose(got, torch.erfinv(x.double()), rtol=4e-7)
