"""One batch of sequences on its way through an engine's entry points."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from truefuse.generation.options import GenerationOptions
from truefuse.generation.state import FEW_CANDIDATES, FREE, Count, Extents, Rate, Role


class Session:
    """`prefill`, and then `choose` and `decode` in turn. On a GPU those only queue work, and `read` waits for it."""

    def __init__(self, context: Any, extents: Extents, vocabulary: int) -> None:
        self.context, self.extents, self.vocabulary = context, extents, vocabulary
        self._choosers, self._room = ["greedy"], 0
        context.reset()

    def encode(self, inputs: Mapping[str, np.ndarray]) -> None:
        self.context.run("encode", inputs)

    def prefill(self, tokens: np.ndarray, mask: np.ndarray, options: GenerationOptions, seed: int = 0) -> None:
        """`mask` covers the prompts. `tokens` goes on to the longest result, with `FREE` wherever none is forced."""
        # The first prefill settles the size of the cache.
        length, room = mask.shape[1], self._room or self.extents.room_for(tokens.shape[1])
        self._room = room
        inputs = {
            "prompt": _widened(tokens, room, FREE),
            "prompt_mask": _widened(mask, room, True),
            "token_roles": roles_of(options, self.vocabulary),
            "given_counts": counts_of(options, length, seed),
            "given_rates": rates_of(options),
        }
        self.context.queue("start", inputs)
        for first in range(0, length, self.extents.chunk):
            self.context.queue("prefill", {"columns": np.arange(first, min(first + self.extents.chunk, length))})
            self.context.synchronize()
        penalty = [] if options.repetition_penalty == 1 else ["penalize"]
        self._choosers = [*penalty, _sampler_for(options, self.vocabulary)]

    def choose(self) -> None:
        for entry in self._choosers:
            self.context.queue(entry, {})

    def decode(self) -> None:
        self.context.queue("decode", {})

    def read(self, state: str) -> np.ndarray:
        return self.context.state(state)


def _widened(rows: np.ndarray, width: int, filler: int) -> np.ndarray:
    wide = np.full((len(rows), width), filler, rows.dtype)
    wide[:, : rows.shape[1]] = rows
    return wide


def roles_of(options: GenerationOptions, vocabulary: int) -> np.ndarray:
    """A token past the vocabulary is never chosen, so it needs no role."""
    roles = np.zeros(vocabulary, np.uint8)
    for role, tokens in (
        (Role.END, options.eos_token_id),
        (Role.SUPPRESSED, options.suppress_tokens),
        (Role.SUPPRESSED_FIRST, options.begin_suppress_tokens),
    ):
        roles[[token for token in tokens if 0 <= token < vocabulary]] |= int(role)
    return roles


def counts_of(options: GenerationOptions, length: int, seed: int) -> np.ndarray:
    counts = {
        Count.PROMPT_LENGTH: length,
        Count.MIN_LENGTH: options.least_length(length),
        Count.PAD_TOKEN: options.padding,
        Count.TOP_K: options.top_k,
        Count.SEED: seed % 2**63,
    }
    return np.array([counts[place] for place in Count], np.int64)


def rates_of(options: GenerationOptions) -> np.ndarray:
    return np.array([getattr(options, place.name.lower()) for place in Rate], np.float32)


def _sampler_for(options: GenerationOptions, vocabulary: int) -> str:
    if not options.do_sample:
        return "greedy"
    # The other half is for tokens that tie with the last of the top k, which 16-bit logits often do.
    return "sample_few" if 0 < 2 * options.top_k <= FEW_CANDIDATES < vocabulary else "sample"
