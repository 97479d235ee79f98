"""Shortens the rounding to 8-bit levels in a body, and the way back, with the same results.

It adds two operations. `at_least` is a maximum that turns a NaN into its second operand. `nearest` rounds a float32
that is known to be small to an int32, with ties to even.
"""

from __future__ import annotations

from typing import TypeVar

from truefuse.ir import DType
from truefuse.schedule.body import Apply, Const, Rewriter, Scalar, apply, const
from truefuse.schedule.kernel import Kernel
from truefuse.schedule.levels import clipped_levels

K = TypeVar("K", bound=Kernel)
F32, I32, _BYTES = DType.F32, DType.I32, (DType.I8, DType.U8)


def shortened(kernel: K) -> K:
    rounds = any(_operands(x, "cast") and x.dtype in _BYTES and x.children[0].dtype is F32 for x in kernel.nodes)
    return kernel.rewritten(Rewriter(visit=_shorter)) if rounds else kernel


def _shorter(x: Scalar) -> Scalar:
    match x:
        case Apply(fn="cast") if clipped := clipped_levels(x):
            return _rounded(*clipped, x.dtype)
        case Apply(fn="bitcast", args=(Apply(fn="xor", args=(levels, Const(value=128 | -128))),)) if x.dtype in _BYTES:
            if levels.dtype is not x.dtype and (found := _parts(levels)):
                return _as_levels(found[0], found[1] + int(x.dtype.lowest - levels.dtype.lowest), x.dtype)
        case Apply(fn="cast", args=(levels,)) if x.dtype is F32 and (found := _parts(levels)):
            # Adding even a zero turns minus zero into the zero that an integer gives.
            return apply("add", apply("round", found[0]), const(found[1], F32))
        case Apply(fn="sub", args=(Apply(fn="add", args=(Apply(fn="round") as whole, Const() as zero)), other)):
            if other is zero and _is_clamped(whole.args[0]):
                return apply("add", whole, const(0, F32))
    return x


def _rounded(whole: Scalar, lo: float, hi: float, dtype: DType) -> Scalar:
    match whole:
        case Apply(fn="add", args=(Apply(fn="round", args=(ratio,)), Const(value=zero))) if zero in range(-255, 256):
            pass
        case Apply(fn="round", args=(ratio,)):
            zero = 0
        case _:
            return apply("cast", apply("nearest", apply("trunc", _clamped(whole, lo, hi)), dtype=I32), dtype=dtype)
    return _as_levels(_clamped(ratio, lo - zero, hi - zero), int(zero), dtype)


def _clamped(x: Scalar, lo: float, hi: float) -> Scalar:
    return apply("min", apply("at_least", x, const(lo, F32)), const(hi, F32))


def _is_clamped(x: Scalar) -> bool:
    return bool((inner := _operands(x, "min")) and _operands(inner[0], "at_least"))


def _as_levels(clamped: Scalar, zero: int, dtype: DType) -> Scalar:
    whole = apply("nearest", clamped, dtype=I32)
    return apply("cast", apply("add", whole, const(zero, I32)) if zero else whole, dtype=dtype)


def _parts(levels: Scalar) -> tuple[Scalar, int] | None:
    """What `_as_levels` made them of."""
    match levels:
        case Apply(fn="cast", args=(Apply(fn="nearest", args=(clamped,)),)):
            return clamped, 0
        case Apply(fn="cast", args=(Apply(fn="add", args=(Apply(fn="nearest", args=(clamped,)), Const(value=zero))),)):
            return clamped, int(zero)
    return None


def _operands(x: Scalar, fn: str) -> tuple[Scalar, ...]:
    return x.args if isinstance(x, Apply) and x.fn == fn else ()
