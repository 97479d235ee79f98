"""What a quantised build decides from data and from timings, and the file in which a later build finds it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from truefuse.cache.atomic import replacing
from truefuse.errors import InputError
from truefuse.quantization.settings import Quantize
from truefuse.weights import Parameters

_FORMAT = "truefuse scales 1"
_TYPES = {
    "scale": np.float32,
    "zero": np.uint8,
    "smoothing": np.float32,
    "mean": np.float32,
    "by_parts": np.bool_,
}


@dataclass
class Choices:
    """Layers go by their position. `left` says why one stays in floats.

    A layer's input may have a `scale`, a `zero`, a `smoothing` and a `mean`, and be rounded `by_parts`.
    """

    inputs: dict[int, dict[str, np.ndarray]] = field(default_factory=dict)
    input_errors: dict[int, float] = field(default_factory=dict)
    left: dict[int, str] = field(default_factory=dict)
    error: float = 0.0


def key_of(layers: Sequence[str], parameters: Parameters, how: Quantize) -> str:
    """Scales hold for one model's weights and one request, at any shapes and on any device."""
    digest = hashlib.sha256(json.dumps([layers, how.scheme, how.budget, sorted(how.patterns)]).encode())
    for name in sorted(parameters):
        digest.update(np.ascontiguousarray(parameters[name]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def load(path: Path, key: str) -> Choices | None:
    if (entry := _entries(path).get(key)) is None:
        return None
    try:
        inputs: dict[int, dict[str, np.ndarray]] = {
            int(position): {name: np.array(x, _TYPES[name]) for name, x in arrays.items()}
            for position, arrays in entry["inputs"].items()
        }
        errors = {int(position): float(x) for position, x in entry["input_errors"].items()}
        return Choices(inputs, errors, {int(k): str(x) for k, x in entry["left"].items()}, float(entry["error"]))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}); delete it and calibrate again") from None


def save(path: Path, key: str, choices: Choices) -> None:
    """Other engines' entries stay."""
    contents = {"format": _FORMAT, "engines": {**_entries(path), key: vars(choices)}}
    with replacing(path) as file:
        file.write(json.dumps(contents, default=np.ndarray.tolist).encode())


def _entries(path: Path) -> dict[str, Any]:
    if not path.exists():
        if not path.parent.is_dir():
            raise InputError(f"the scales cannot be kept in {path}: there is no folder {path.parent}")
        return {}
    try:
        contents = json.loads(path.read_bytes())
    except ValueError:
        contents = None
    if not (
        isinstance(contents, dict) and contents.get("format") == _FORMAT and isinstance(contents.get("engines"), dict)
    ):
        raise InputError(
            f"{path} is not a file of truefuse's scales, and TensorRT's caches name tensors that only it has; "
            "name a new file, and calibrate"
        )
    return dict(contents["engines"])
