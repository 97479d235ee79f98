import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.aten.harness import assert_matches_eager
from tests.ops.tables import assert_matches_at_other_sizes, draw, together

aten = torch.ops.aten
attend = F.scaled_dot_product_attention

CASES = {
    "plain": lambda q, k, v, bias: (attend(q, k, v), attend(q[0, 0], k[0, 0], v[0, 0, :, :3], scale=0.7)),
    "causal": lambda q, k, v, bias: attend(q, k, v, is_causal=True),
    "masked": lambda q, k, v, bias: (attend(q, k, v, bias), attend(q, k, v, bias > 0)),
    "grouped": lambda q, k, v, bias: attend(q, k[:, :2], v[:, :2], enable_gqa=True),
}


def inputs(batch=2, queries=3, keys=7):
    bias = draw(queries, keys)
    bias[1] = -0.5  # as a bool mask, this hides every key from one query
    return draw(batch, 4, queries, 16), draw(batch, 4, keys, 16), draw(batch, 4, keys, 16).flip(2), bias


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    assert_matches_at_other_sizes(CASES[name], inputs(), inputs(3, 9, 5))


def test_cpu_kernel():
    def program(q, k, v, bias):
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=0.4)[0]

    assert_matches_eager(program, inputs())


@pytest.mark.gpu
def test_gpu_kernels():
    def program(q, k, v):
        return (
            aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0],
            aten._scaled_dot_product_efficient_attention(q, k, v, None, False, is_causal=True)[0],
            aten._scaled_dot_product_cudnn_attention(q, k, v, None, False, scale=0.4)[0],
        )

    assert_matches_eager(program, tuple(x.half() for x in inputs()[:3]), "cuda")


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_layers(norm_first):
    def program(x, padding, w, b):
        projections = (8, 2, w, b, w[8:16], b[:8])
        blocks = (b[:8], b[8:16], b[4:12], b[16:], w, b, w.T, b[:8])
        return (
            aten._native_multi_head_attention(x, x, x, *projections, padding, True, norm_first, 1),
            aten._transformer_encoder_layer_fwd(x, *projections, norm_first, norm_first, 1e-3, *blocks, padding, 1),
        )

    assert_matches_eager(program, (draw(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]]), draw(24, 8), draw(24)))


def test_transformer_module():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    assert_matches_eager(model, (draw(2, 5, 8), draw(2, 3, 8)))


def test_compiled(device):
    assert_matches_eager(together(CASES, "causal", "masked", "grouped"), inputs(), device)
