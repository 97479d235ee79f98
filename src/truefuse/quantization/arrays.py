"""Lets arithmetic be written once, for NumPy's arrays and for a framework's tensors on any device."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from truefuse.ir import DType
from truefuse.verify.reference import Tensor


def library(x: Tensor) -> Any:
    """The module whose functions take `x`."""
    return sys.modules[type(x).__module__.partition(".")[0]]


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x.astype(dtype.numpy, copy=False) if library(x) is np else x.to(getattr(library(x), dtype.value))


def beside(x: Tensor, array: np.ndarray) -> Tensor:
    """The array in the library of `x`, and on its device."""
    return library(x).asarray(array, device=x.device, copy=True)


def on_host(x: Tensor) -> np.ndarray:
    return np.asarray(library(x).asarray(x, device="cpu"))


def is_finite(x: Tensor) -> bool:
    return bool(library(x).isfinite(x).all())


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Along the first axis. Not every device can concatenate 8-bit floats."""
    first, xp = parts[0], library(parts[0])
    return xp.concatenate([x.view(xp.uint8) if x.itemsize == 1 else x for x in parts]).view(first.dtype)


def squares(x: Tensor) -> Tensor:
    return library(x).square(cast(x, DType.F64))
