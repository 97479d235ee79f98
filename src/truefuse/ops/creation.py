"""Operators that make tensors from nothing, and casts."""

from __future__ import annotations

from collections.abc import Sequence

from truefuse.ir import DType, Size, Value
from truefuse.ir.primitives import bitcast, cast, constant, full, iota, parameter

__all__ = ["arange", "bitcast", "cast", "constant", "full", "iota", "parameter", "positions", "widen", "zeros"]


def zeros(shape: Sequence[Size], dtype: DType) -> Value:
    return full(shape, 0, dtype)


def arange(count: Size, dtype: DType = DType.I64) -> Value:
    return cast(iota((count,), lambda i: i), dtype)


def positions(shape: Sequence[Size], axis: int) -> Value:
    """The int64 tensor of `shape` in which each element is its own position along `axis`."""
    return iota(shape, lambda *index: index[axis])


def widen(x: Value) -> Value:
    """16-bit floats as float32. Every node rounds to its dtype, so compositions widen first and cast back last."""
    return cast(x, x.dtype.wide)
