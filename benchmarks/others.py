"""Workloads of kinds that the zoo lacks, to see whether its gains carry over. They are loaded as the zoo's are."""

import torch
import torch.nn.functional as F
import torchvision.models as tv
import transformers as hf
from torch import nn

from benchmarks.zoo import Pick, calibrate, images


def llama(**settings):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=8192, **settings))


class DecodeStep(nn.Module):
    """One token through Llama's layers, with keys and values kept in buffers of `length` positions."""

    def __init__(self, length=2048):
        super().__init__()
        self.llama = llama()
        for layer in self.llama.model.layers:
            layer.register_buffer("cached_keys", torch.randn(1, 4, length, 64))
            layer.register_buffer("cached_values", torch.randn(1, 4, length, 64))

    def forward(self, token, position):
        model = self.llama.model
        x = model.embed_tokens(token)
        cos, sin = model.rotary_emb(x, position[None])
        for layer in model.layers:
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            q, k, v = (project(normed).view(1, 1, -1, 64).transpose(1, 2) for project in projections)
            q, k = (y * cos + torch.cat([-y[..., 32:], y[..., :32]], -1) * sin for y in (q, k))
            keys, values = (
                layer.cached_keys.index_copy_(2, position, k),
                layer.cached_values.index_copy_(2, position, v),
            )
            seen = torch.arange(keys.shape[2], device=x.device) <= position[:, None]
            mixed = F.scaled_dot_product_attention(q, keys, values, seen, enable_gqa=True)
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.llama.lm_head(model.norm(x))


class UNetStage(nn.Module):
    """One level of a diffusion model: group norms, 3×3 convolutions, attention over all pixels, and a skip."""

    def __init__(self, width=320):
        super().__init__()

        def block(inputs, outputs, stride=1):
            return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, stride, 1))

        self.first, self.second = nn.Conv2d(4, width, 3, padding=1), block(width, width)
        self.norm, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.down, self.up, self.last = block(width, 2 * width, 2), block(3 * width, width), block(width, 4)

    def forward(self, x):
        x = self.first(x)
        x = x + self.second(x)
        q, k, v = self.qkv(self.norm(x.flatten(2).mT)).unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)).mT.view_as(x)
        return self.last(self.up(torch.cat([x, F.interpolate(self.down(x), scale_factor=2.0)], 1)))


def tokens(batch, length):
    return (torch.randint(0, 8000, (batch, length)),)


def encoder(model):
    return Pick(model, "last_hidden_state")


WORKLOADS = {
    "llama_b1_s1024": lambda: (Pick(llama(use_cache=False), "logits"), tokens(1, 1024)),
    "llama_decode": lambda: (DecodeStep(), (*tokens(1, 1), torch.tensor([1500]))),
    "t5_enc_b8_s512": lambda: (encoder(hf.T5EncoderModel(hf.T5Config())), tokens(8, 512)),
    "wav2vec2_b1": lambda: (encoder(hf.Wav2Vec2Model(hf.Wav2Vec2Config())), (torch.randn(1, 80000),)),
    "swin_t_b8": lambda: (tv.swin_t(), images(8)),
    "resnext50_b8": lambda: (tv.resnext50_32x4d(), images(8)),
    "unet_b2": lambda: (UNetStage(), (torch.randn(2, 4, 64, 64),)),
}


def load(name):
    torch.manual_seed(0)
    model, inputs = WORKLOADS[name]()
    return calibrate(model.eval(), inputs), inputs
