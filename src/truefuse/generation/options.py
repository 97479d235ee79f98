"""The settings of one call of `generate`, under transformers' names and with its defaults."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from truefuse.errors import InputError, UnsupportedError

_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("diversity_penalty", "penalty_alpha"), 0),
}
"""Settings that are not supported, each with the value that turns it off. False and an empty list turn off any."""

_HARMLESS = frozenset(
    [
        "use_cache",
        "cache_implementation",
        "cache_config",
        "max_cache_len",
        "prefill_chunk_size",
        "compile_config",
        "disable_compile",
        "length_penalty",
        "early_stopping",
        "renormalize_logits",
        "low_memory",
        "transformers_version",
        "_from_model_config",
    ]
)
"""They say how transformers computes, or concern beam search alone."""


@dataclass(frozen=True)
class GenerationOptions:
    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    num_return_sequences: int = 1
    bos_token_id: int | None = None
    eos_token_id: Sequence[int] = ()
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Sequence[int] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    return_dict_in_generate: bool = False
    output_logits: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> GenerationOptions:
        """A setting of None is one that is off. Any that would change the result and is not supported raises."""
        kinds = {field.name: field.default for field in dataclasses.fields(cls)}
        found: dict[str, Any] = {"top_k": 0} if settings.get("top_k", 0) is None else {}
        for name, value in settings.items():
            if name in kinds and value is not None:
                value = value.tolist() if hasattr(value, "tolist") else value
                found[name] = [value] if kinds[name] == () and not isinstance(value, list | tuple) else value
            elif not _is_off(name, value):
                off = _NEUTRAL.get(name)
                raise UnsupportedError(f"generate does not support {name}={_shown(value)}; pass {name}={off}")
        return cls(**found)

    def __post_init__(self) -> None:
        for name in ("max_length", "max_new_tokens", "num_return_sequences"):
            self._require(name, numbers.Integral, 1, math.inf)
        for name in ("min_length", "min_new_tokens"):
            self._require(name, numbers.Integral, 0, math.inf)
        self._require("repetition_penalty", numbers.Real, 1e-30, 1e30)
        if self.do_sample:
            self._require("temperature", numbers.Real, 1e-30, 1e30, "; for greedy search pass do_sample=False")
            self._require("top_k", numbers.Integral, 0, math.inf)
            self._require("top_p", numbers.Real, 0, 1)
            self._require("min_p", numbers.Real, 0, 1)
        elif self.num_return_sequences > 1:
            raise InputError("num_return_sequences above 1 needs do_sample=True: greedy search has one result")
        if len(self.forced_eos_token_id) > 1:
            raise UnsupportedError(f"generate supports one forced_eos_token_id, not {self.forced_eos_token_id}")

    @property
    def padding(self) -> int:
        """What follows the end of a row."""
        return next(iter(self.eos_token_id), 0) if self.pad_token_id is None else self.pad_token_id

    def least_length(self, prompt_length: int) -> int:
        """A row has this many tokens before an end token can be chosen."""
        return self.min_length if self.min_new_tokens is None else prompt_length + self.min_new_tokens

    def _require(self, name: str, kind: type, least: float, most: float, hint: str = "") -> None:
        value: Any = getattr(self, name)
        if value is not None and not (isinstance(value, kind) and least <= value <= most):  # type: ignore[operator]
            what = "a whole number" if kind is numbers.Integral else "a number"
            span = "above 0" if 0 < least < 1 else f"from {least} up" if most > 1 else f"from {least} to {most}"
            raise InputError(f"{name} must be {what} {span}, and got {value!r}{hint}")


def _is_off(name: str, value: Any) -> bool:
    if name in _HARMLESS:
        return (name, value) != ("cache_implementation", "quantized")
    if isinstance(value, list | tuple):
        return not value
    return value is None or value is False or (isinstance(value, numbers.Real) and value == _NEUTRAL.get(name))


def _shown(value: Any) -> str:
    return repr(value) if isinstance(value, numbers.Real | str) else "..."
