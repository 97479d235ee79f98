"""A Llama-style decoder whose KV cache lives in buffers that each call updates in place."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import truefuse

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD, CAPACITY = 97, 64, 4, 2, 16, 32


def rotate(x, positions):
    angles = positions[:, None] * 10000 ** -(torch.arange(0, HEAD, 2, device=x.device) / HEAD)
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v = (nn.Linear(WIDTH, heads * HEAD, bias=False) for heads in (HEADS, KV_HEADS, KV_HEADS))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_and_up, self.down = nn.Linear(WIDTH, 192, bias=False), nn.Linear(96, WIDTH, bias=False)
        self.register_buffer("keys", torch.zeros(1, KV_HEADS, CAPACITY, HEAD))
        self.register_buffer("values", torch.zeros(1, KV_HEADS, CAPACITY, HEAD))

    def forward(self, x, positions):
        normal = self.attention_norm(x)
        q, k, v = (layer(normal).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        self.keys.index_copy_(2, positions, rotate(k, positions))
        self.values[:, :, positions] = v
        seen = torch.arange(CAPACITY, device=x.device) <= positions[:, None]
        mixed = F.scaled_dot_product_attention(rotate(q, positions), self.keys, self.values, seen, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList([Block(), Block()])
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        # Large enough that what is in the cache, and not just the last token, decides the next one.
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.2)

    def forward(self, tokens, positions):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, positions)
        return self.head(self.norm(x[:, -1]))


def generate(model, prompt, count):
    tokens, fed, logits = prompt, 0, []
    for _ in range(count):
        logits.append(model(tokens[:, fed:], torch.arange(fed, tokens.shape[1], device=prompt.device)))
        tokens, fed = torch.cat([tokens, logits[-1].argmax(-1, keepdim=True)], 1), tokens.shape[1]
    return tokens, torch.cat(logits)


@torch.no_grad()
def test_one_engine_prefills_and_decodes_as_eager_does(device):
    torch.manual_seed(0)
    model = Decoder().eval().to(device)
    reference = copy.deepcopy(model)
    prompts = [torch.randint(VOCABULARY, (1, length)).to(device) for length in (5, 9)]
    example = prompts[0], torch.arange(5, device=device)
    length = torch.export.Dim("length", min=1, max=CAPACITY)
    program = torch.export.export(model, example, dynamic_shapes=({1: length}, {0: length}))
    compiled = truefuse.dynamo.compile(program, list(example), require_full_compilation=True, disable_tf32=True)
    assert truefuse.report(compiled).verified

    for prompt in prompts:
        (tokens, logits), (expected_tokens, expected_logits) = (generate(m, prompt, 20) for m in (compiled, reference))
        assert tokens.tolist() == expected_tokens.tolist()
        assert len(set(tokens[0, -20:].tolist())) > 10
        torch.testing.assert_close(logits, expected_logits, rtol=1e-3, atol=1e-3)
