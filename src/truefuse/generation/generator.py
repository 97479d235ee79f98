"""A compiled language model, with transformers' `generate`. It needs neither transformers nor PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from truefuse.engine import Bundle
from truefuse.errors import EngineFileError, InputError, UnsupportedError
from truefuse.generation import native, speech
from truefuse.generation.options import GenerationOptions
from truefuse.generation.session import Session
from truefuse.generation.state import FREE, Extents

if TYPE_CHECKING:
    from truefuse.pipeline.report import Report

METADATA_KEY = "generation"
_DEFAULT_NEW_TOKENS = 20
_QUEUED_STEPS = 8
"""On a GPU the host asks only this often whether all rows have ended, because asking empties the queue."""


@dataclass(frozen=True)
class GenerateOutput:
    """With `return_dict_in_generate`. `logits` has an array for each new token, if `output_logits` asked for them."""

    sequences: Any
    logits: tuple[Any, ...] | None = None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


class Generator:
    """Threads may share it. `generation_config` is a dict of the model's defaults, which may be changed."""

    def __init__(self, bundle: Bundle, report: Report | None = None) -> None:
        if (described := bundle.metadata.get(METADATA_KEY)) is None:
            raise EngineFileError("this engine does not generate; build one with truefuse.generation.compile")
        self.bundle, self.report = bundle, report
        self.extents, self.vocabulary = Extents(**described["extents"]), described["vocabulary"]
        self.generation_config: dict[str, Any] = described["config"]
        self.name_or_path: str = described["name_or_path"]
        self._positions, self._is_speech = described["positions"], described["is_speech"]
        self._encoder_inputs = {x.name: x for engine in bundle.entries.get("encode", ()) for x in engine.inputs}
        self._on_host = bundle.entries["start"][0].target.on_host
        self._idle: list[Any] = []

    @property
    def max_length(self) -> int:
        return self.extents.max_length

    @property
    def max_batch(self) -> int:
        return self.extents.max_batch

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self._encoder_inputs)

    @property
    def verified(self) -> bool:
        return bool(self.bundle.metadata.get("verified"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with the weights once and `generation_config` as it is now."""
        self.bundle.metadata.pop(native.KEY, None)
        config = {k: x for k, x in self.generation_config.items() if not (self._is_speech and k in speech.SETTINGS)}
        # Python's callers can still turn off a setting that is not supported. C's are told of it.
        with contextlib.suppress(UnsupportedError, InputError):
            self.bundle.metadata[native.KEY] = native.numbers_of(self.extents, GenerationOptions.of(config))
        self.bundle.save(path)

    def generate(
        self,
        inputs: Any = None,
        generation_config: Any = None,
        *,
        streamer: Any = None,
        seed: int | None = None,
        **settings: Any,
    ) -> Any:
        """As in transformers. The result is a tensor on the input's device if that is a tensor, and else NumPy's."""
        main = next(iter(self._encoder_inputs), "input_ids")
        names = (main, "attention_mask", *(["decoder_input_ids"] if self.is_encoder_decoder else []))
        given = {name: x for name in names if (x := settings.pop(name, None)) is not None}
        if inputs is not None and given.setdefault(main, inputs) is not inputs:
            raise InputError(f"{main} was given twice, by position and by name")
        asked = {**_set_in(generation_config), **settings}
        merged = self.generation_config | asked
        spoken = {name: merged.pop(name, None) for name in speech.SETTINGS} if self._is_speech else {}
        if self._is_speech and (temperature := asked.get("temperature")) is not None:
            merged["do_sample"] = temperature != 0
        options, like = GenerationOptions.of(merged), given.get(main)
        seed = _seed(like) if seed is None and options.do_sample else int(seed or 0)
        arrays = {name: self._repeated(name, x, options.num_return_sequences) for name, x in given.items()}
        with self.session() as session:
            prompt, mask = self._begin(session, arrays, options, spoken)
            length = mask.shape[1]
            wanted = self._wanted_length(length, options, is_asked="max_length" in asked)
            session.prefill(self._laid_out(prompt, wanted, options), mask, options, seed)
            if streamer is not None:
                streamer.put(_like(like, prompt, "cpu"))
            tokens, logits = self._decode(session, length, min(wanted, self.max_length), options, streamer, like)
        if tokens.shape[1] < wanted and not np.isin(tokens[:, length:], options.eos_token_id).any(1).all():
            raise self._too_long(f"no end token came in {tokens.shape[1]} tokens, and the model's limit is {wanted}")
        if options.return_dict_in_generate:
            kept = tuple(_like(like, x) for x in logits[: tokens.shape[1] - length])
            return GenerateOutput(_like(like, tokens), kept if options.output_logits else None)
        if self._is_speech:
            tokens = speech.transcripts(tokens[:, length:], options.eos_token_id, options.padding)
        return _like(like, tokens)

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        """Its context is used again by a later call, unless this one fails."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = self.bundle.context()
        yield Session(context, self.extents, self.vocabulary)
        self._idle.append(context)

    def __repr__(self) -> str:
        state = "verified" if self.verified else "not verified"
        return f"<Generator for up to {self.max_batch} x {self.max_length} tokens, {state}>"

    def _repeated(self, name: str, given: Any, count: int) -> Any:
        """An encoder's features are large, so a tensor that the engine can read as it is stays where it lies."""
        spec, engine = self._encoder_inputs.get(name), self.bundle.entries["start"][0]
        if spec and spec.dtype.is_float and count == 1 and _is_tensor(given) and given.ndim > 1:
            place = "cpu" if self._on_host else f"cuda:{engine.device_index}"
            if (str(given.device), str(given.dtype)) == (place, f"torch.{spec.dtype.numpy.name}"):
                return given.detach()
        return np.repeat(as_array(name, given), count, 0)

    def _begin(
        self, session: Session, arrays: dict[str, np.ndarray], options: GenerationOptions, spoken: Mapping[str, Any]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Runs the encoder, if there is one, and gives the decoder's prompts with their mask."""
        if not self.is_encoder_decoder:
            if "input_ids" not in arrays and options.bos_token_id is not None:
                arrays = {**arrays, "input_ids": np.full((options.num_return_sequences, 1), options.bos_token_id)}
            prompt = self._tokens("input_ids", arrays)
            return prompt, _mask(prompt, arrays.get("attention_mask"), options)
        rows = self._encode(session, arrays, options)
        start = options.bos_token_id if options.decoder_start_token_id is None else options.decoder_start_token_id
        if start is None:
            raise InputError("an encoder-decoder model needs decoder_start_token_id or bos_token_id")
        prompt = np.full((rows, 1), start, np.int64)
        if "decoder_input_ids" in arrays:
            own = self._tokens("decoder_input_ids", arrays)
            if len(own) != rows:
                raise InputError(f"decoder_input_ids has {len(own)} rows, and the encoder's input has {rows}")
            prompt = own if self._is_speech or (own[:, 0] == start).any() else np.hstack([prompt, own])
        elif self._is_speech:

            def first_logits() -> np.ndarray:
                longest = speech.longest_prompt(spoken) + (options.max_new_tokens or self.max_length)
                session.prefill(self._laid_out(prompt, longest, options), np.ones_like(prompt, bool), options)
                return session.read("logits")

            prompt = speech.prompt_of(spoken, start, rows, first_logits)
        return prompt, np.ones_like(prompt, bool)

    def _encode(self, session: Session, arrays: Mapping[str, np.ndarray], options: GenerationOptions) -> int:
        name, wanted = next(iter(self._encoder_inputs.items()))
        if name == "input_ids":
            source = self._tokens(name, arrays)
            mask = _mask(source, arrays.get("attention_mask"), options)
            session.encode({name: source, "attention_mask": mask.astype(np.int64)})
            return len(source)
        features = self._rows(name, arrays)
        if features.shape[1:] != wanted.shape[1:]:
            raise InputError(f"each row of {name} must be {list(wanted.shape[1:])}, and got {list(features.shape[1:])}")
        if not (self._is_speech or np.all(arrays.get("attention_mask", True))):
            raise UnsupportedError(f"generate does not support an attention_mask that hides part of {name}")
        session.encode({name: features if _is_tensor(features) else features.astype(wanted.dtype.numpy)})
        return len(features)

    def _rows(self, name: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        if name not in arrays:
            raise InputError(f"generate needs {name}")
        if not 1 <= len(arrays[name]) <= self.max_batch:
            raise InputError(f"{name} makes {len(arrays[name])} rows, and the engine has max_batch={self.max_batch}")
        return arrays[name]

    def _tokens(self, name: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        tokens = self._rows(name, arrays)
        if tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
            raise InputError(f"{name} must be rows of at least one token, and got {tokens.dtype}{list(tokens.shape)}")
        if tokens.shape[1] > self.max_length:
            raise self._too_long(f"{name} has {tokens.shape[1]} tokens")
        if tokens.min() < 0:
            raise InputError(f"{name} has the token {tokens.min()}, and tokens count from 0")
        return tokens.astype(np.int64)

    def _wanted_length(self, length: int, options: GenerationOptions, is_asked: bool) -> int:
        """A length that only the model's defaults name may exceed the engine's: an end token mostly comes first."""
        if options.max_new_tokens is not None:
            wanted = length + options.max_new_tokens
        elif options.max_length is None or self._is_speech:
            wanted = min(length + (options.max_length or _DEFAULT_NEW_TOKENS), self._positions or sys.maxsize)
        else:
            wanted = options.max_length
        if wanted <= length:
            raise InputError(f"the prompt has {length} tokens, and max_length is {wanted}; pass max_new_tokens")
        if (wanted if is_asked or options.max_new_tokens else length + 1) > self.max_length:
            raise self._too_long(f"a prompt of {length} tokens and {wanted - length} new ones make {wanted}")
        return wanted

    def _too_long(self, problem: str) -> InputError:
        return InputError(
            f"{problem}, but the engine has max_length={self.max_length}\n"
            "  fix: pass a shorter prompt or a smaller max_new_tokens, or compile with a larger max_length"
        )

    def _laid_out(self, prompt: np.ndarray, wanted: int, options: GenerationOptions) -> np.ndarray:
        tokens = np.full((len(prompt), min(wanted, self.max_length)), FREE, np.int64)
        if options.forced_bos_token_id is not None:
            tokens[:, 1] = options.forced_bos_token_id
        if options.forced_eos_token_id and wanted <= self.max_length:
            tokens[:, -1] = options.forced_eos_token_id[0]
        tokens[:, : prompt.shape[1]] = prompt
        return tokens

    def _decode(
        self, session: Session, length: int, limit: int, options: GenerationOptions, streamer: Any, like: Any
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The sequences, as far as the last row's end token, and the logits if they were asked for."""
        logits, every = [], 1 if self._on_host or streamer is not None else _QUEUED_STEPS
        quiet = 0 if every == 1 else options.least_length(length) - length
        for done in range(1, limit - length + 1):
            if done > 1:
                session.decode()
            if options.output_logits:
                logits.append(session.read("logits"))
            session.choose()
            if streamer is not None:
                streamer.put(_like(like, session.read("tokens")[:, length + done - 1].copy(), "cpu"))
            if options.eos_token_id and done > quiet and done % every == 0 and session.read("finished").all():
                break
        if streamer is not None:
            streamer.end()
        tokens = session.read("tokens")[:, : length + done]
        is_over = np.logical_or.accumulate(np.isin(tokens[:, length:], options.eos_token_id), 1).all(0)
        return tokens[:, : length + 1 + int((~is_over).sum())].copy(), logits


def describe(extents: Extents, vocabulary: int, **facts: Any) -> dict[str, Any]:
    """The metadata that makes a bundle a `Generator`."""
    return {METADATA_KEY: {"extents": dataclasses.asdict(extents), "vocabulary": vocabulary, **facts}}


def _set_in(config: Any) -> dict[str, Any]:
    settings = {} if config is None else config if isinstance(config, Mapping) else config.to_dict()
    return {name: value for name, value in settings.items() if value is not None}


def _mask(tokens: np.ndarray, given: np.ndarray | None, options: GenerationOptions) -> np.ndarray:
    """Without one, the padding token marks padding, unless it is also an end token."""
    if given is not None and given.shape != tokens.shape:
        raise InputError(f"attention_mask is {list(given.shape)}, and the tokens are {list(tokens.shape)}")
    if given is not None:
        return given != 0
    can_infer = options.pad_token_id is not None and options.pad_token_id not in options.eos_token_id
    return tokens != options.pad_token_id if can_infer else np.ones_like(tokens, bool)


def _is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def as_array(name: str, x: Any) -> np.ndarray:
    if _is_tensor(x):
        x = (x.float() if x.is_floating_point() and x.itemsize < 4 else x).numpy(force=True)
    try:
        array = np.asarray(x)
    except ValueError:
        raise InputError(f"the rows of {name} differ in length; pad them, and pass an attention_mask") from None
    if array.ndim < 2:
        raise InputError(f"{name} must be a batch of rows, and has the shape {list(array.shape)}")
    return array


def _like(example: Any, array: np.ndarray, device: str | None = None) -> Any:
    return sys.modules["torch"].from_numpy(array).to(device or example.device) if _is_tensor(example) else array


def _seed(example: Any) -> int:
    """From PyTorch's generator where the caller uses PyTorch, so that `torch.manual_seed` makes a call repeat."""
    return int(sys.modules["torch"].randint(2**62, (), device="cpu")) if _is_tensor(example) else secrets.randbits(62)
