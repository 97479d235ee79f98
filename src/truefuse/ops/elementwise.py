"""The elementwise primitives under their NumPy names, and the simplest compositions of them."""

from __future__ import annotations

import math
from collections.abc import Callable

from truefuse.ir import Value
from truefuse.ir.primitives import Operand, cast, elementwise, full
from truefuse.ops.creation import widen

__all__ = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "ceil",
    "clip",
    "cos",
    "cosh",
    "equal",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "fmod",
    "isfinite",
    "isinf",
    "isnan",
    "lgamma",
    "log",
    "log1p",
    "log2",
    "maximum",
    "minimum",
    "not_equal",
    "round",
    "rsqrt",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "where",
]


def _primitive(name: str) -> Callable[..., Value]:
    return lambda *operands: elementwise(name, *operands)


exp, exp2, expm1, log, log2, log1p = map(_primitive, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sin, cos, tan, asin, acos, atan, atan2 = map(_primitive, ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_primitive, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
erf, erfc, lgamma, sqrt, abs, fmod = map(_primitive, ("erf", "erfc", "lgamma", "sqrt", "abs", "rem"))
floor, ceil, trunc, round = map(_primitive, ("floor", "ceil", "trunc", "round"))
maximum, minimum, equal, not_equal, where = map(_primitive, ("max", "min", "eq", "ne", "where"))


def rsqrt(x: Value) -> Value:
    return cast(1 / sqrt(widen(x)), x.dtype)


def clip(x: Value, lo: Operand | None = None, hi: Operand | None = None) -> Value:
    x = x if lo is None else maximum(x, lo)
    return x if hi is None else minimum(x, hi)


def isnan(x: Value) -> Value:
    return not_equal(x, x)


def isinf(x: Value) -> Value:
    return equal(abs(x), math.inf) if x.dtype.is_float else full(x.shape, False, isnan(x).dtype)


def isfinite(x: Value) -> Value:
    return abs(x) < math.inf if x.dtype.is_float else equal(x, x)
