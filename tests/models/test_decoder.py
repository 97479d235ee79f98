"""A Llama-style decoder whose KV cache lives in buffers that each call updates in place."""

import copy

import pytest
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


class Cache(nn.Module):
    def __init__(self, reads_old):
        super().__init__()
        self.reads_old = reads_old

    def forward(self, cache, at, new):
        old = cache.flip(0) * 1 if self.reads_old else 0
        return cache.index_copy_(0, at, new) * 2 + old


@pytest.mark.parametrize("reads_old", [False, True])
def test_a_cache_is_updated_where_it_lies_unless_its_old_contents_are_read(device, reads_old):
    model, at, new = Cache(reads_old), torch.tensor([5, 2], device=device), torch.randn(2, 4, device=device)
    compiled = truefuse.compile(model, inputs=[torch.randn(8, 4, device=device), at, new])
    (segment,) = next(iter(compiled.engines.values())).engine.plan.program.segments()
    assert any(launch.only_copies for launch in segment.launches) != reads_old
    room = torch.randn(80, device=device)
    for cache in (room[:32].view(8, 4), room[1:33].view(8, 4), room[:32].view(4, 8).T, room[48:].view(8, 4)):
        expected, version = cache.clone(), cache._version
        torch.testing.assert_close(compiled(cache, at, new + version), model(expected, at, new + version))
        assert torch.equal(cache, expected) and cache._version > version


@torch.no_grad()
def test_a_cache_that_already_holds_the_example_is_no_false_alarm(device):
    torch.manual_seed(0)
    block, example = Block().eval().to(device), [torch.randn(1, 3, WIDTH).to(device), torch.arange(3).to(device)]
    block(*example)
    assert truefuse.report(truefuse.compile(block, inputs=example, require_full_compilation=True)).verified
