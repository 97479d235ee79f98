"""Workloads at the sizes that people deploy: third-party models, seeded random weights, fixed shapes.

`load(name, device)` gives a float32 module and its inputs. Nothing is downloaded.
"""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from benchmarks.zoo import Pick, images

# The published shapes of Llama 3.2 1B and Llama 3.1 8B.
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}


class Call(nn.Module):
    """Gives `call(model, *inputs)`."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


class DenseBlock(nn.Module):
    def __init__(self, width=64, growth=32):
        super().__init__()
        outputs = [growth] * 4 + [width]
        self.layers = nn.ModuleList(nn.Conv2d(width + i * growth, n, 3, padding=1) for i, n in enumerate(outputs))

    def forward(self, x):
        seen = [x]
        for layer in self.layers[:-1]:
            seen.append(F.leaky_relu(layer(torch.cat(seen, 1)), 0.2))
        return x + 0.2 * self.layers[-1](torch.cat(seen, 1))


class Upscaler(nn.Module):
    """The shape of the six-block Real-ESRGAN: densely connected 3×3 layers, then two doublings."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 3, 3, padding=1)
        self.groups = nn.ModuleList(nn.Sequential(*(DenseBlock() for _ in range(3))) for _ in range(6))
        self.ups = nn.ModuleList(nn.Conv2d(64, 64, 3, padding=1) for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        for group in self.groups:
            x = x + 0.2 * group(x)
        for up in self.ups:
            x = F.leaky_relu(up(F.interpolate(x, scale_factor=2.0)), 0.2)
        return self.last(x)


class LinearLayers(nn.Module):
    """A Llama's linear layers and norms, with no attention: what a token costs in reading the weights."""

    def __init__(self, config):
        super().__init__()
        self.llama = hf.LlamaForCausalLM(hf.LlamaConfig(**config))
        del self.llama.model.embed_tokens

    def forward(self, x):
        for layer in self.llama.model.layers:
            attention, normed = layer.self_attn, layer.input_layernorm(x)
            shared = attention.k_proj(normed) + attention.v_proj(normed)
            x = x + attention.o_proj(attention.q_proj(normed) + shared.repeat(1, attention.num_key_value_groups))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.llama.lm_head(self.llama.model.norm(x))


def unet():
    from diffusers import UNet2DConditionModel

    model = Call(UNet2DConditionModel(sample_size=64, cross_attention_dim=768), lambda m, *xs: m(*xs).sample)
    return model, (torch.randn(2, 4, 64, 64), torch.tensor([500]), torch.randn(2, 77, 768))


def vae_decoder():
    from diffusers.models.autoencoders.vae import Decoder

    model = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512))
    return model, (torch.randn(1, 4, 64, 64),)


def vit_large():
    import timm

    return timm.create_model("vit_large_patch16_224"), images(64)


def llama_prefill():
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA_1B, use_cache=False))
    return Call(model, lambda m, ids: m(ids, logits_to_keep=1).logits), (torch.randint(0, 100000, (1, 2048)),)


def whisper_large_encoder():
    config = hf.WhisperConfig(
        d_model=1280,
        encoder_layers=32,
        encoder_attention_heads=20,
        encoder_ffn_dim=5120,
        num_mel_bins=128,
        decoder_layers=1,
        decoder_attention_heads=20,
    )
    return Pick(hf.WhisperModel(config).encoder, "last_hidden_state"), (torch.randn(1, 128, 3000),)


def diffusion_transformer():
    """DiT-XL/2 at 512 pixels: heads of 72, and norms whose gains are computed."""
    from diffusers import DiTTransformer2DModel

    model = Call(DiTTransformer2DModel(sample_size=64, out_channels=8), lambda m, *xs: m(*xs).sample)
    return model, (torch.randn(4, 4, 64, 64), torch.full((4,), 500), torch.randint(0, 1000, (4,)))


def convnext_large():
    import timm

    return timm.create_model("convnext_large", ls_init_value=0.1), images(64)


def t5_xl_encoder():
    """Flan-T5-XL's: attention with a bias for each pair of positions, and gated feed-forwards."""
    sizes = {"d_model": 2048, "d_ff": 5120, "num_heads": 32, "num_layers": 24}
    model = hf.T5EncoderModel(hf.T5Config(**sizes, feed_forward_proj="gated-gelu"))
    return Pick(model, "last_hidden_state"), (torch.randint(0, 32000, (8, 512)),)


WORKLOADS = {
    "sd15_unet_b2": unet,
    "vae_decoder_512": vae_decoder,
    "esrgan_360p": lambda: (Upscaler(), (torch.rand(1, 3, 360, 640),)),
    "vit_l16_b64": vit_large,
    "llama1b_prefill_2048": llama_prefill,
    "whisper_large_enc": whisper_large_encoder,
    "dit_xl_512_b4": diffusion_transformer,
    "convnext_large_b64": convnext_large,
    "t5_xl_enc_b8_s512": t5_xl_encoder,
    "llama8b_linears": lambda: (LinearLayers(LLAMA_8B), (torch.randn(1, LLAMA_8B["hidden_size"]),)),
}


def load(name, device="cpu"):
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = WORKLOADS[name]()
    return model.eval(), inputs
