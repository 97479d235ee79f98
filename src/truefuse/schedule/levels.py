"""Recognises the rounding to 8-bit levels in a body, for which each back end has shorter code."""

from __future__ import annotations

from truefuse.ir import DType
from truefuse.schedule.body import Apply, Const, Scalar


def clipped_levels(x: Scalar) -> tuple[Scalar, float, float] | None:
    """If `x` is a float32 that is clipped and cast to a byte, with the lower end for a NaN: that, and the two ends."""
    match x:
        case Apply(
            fn="cast",
            dtype=DType.I8 | DType.U8,
            args=(Apply(fn="min", args=(Apply(fn="max", args=(known, Const() as lo)), Const() as hi)),),
        ) if known.dtype is DType.F32:
            pass
        case _:
            return None
    match known:
        case Apply(fn="where", args=(Apply(fn="ne", args=tested), instead, real)) if instead is lo:
            fits = x.dtype.lowest <= lo.value <= hi.value <= x.dtype.highest and not (lo.value % 1 or hi.value % 1)
            return (real, lo.value, hi.value) if fits and tested == (real, real) else None
    return None
