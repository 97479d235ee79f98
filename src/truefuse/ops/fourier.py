"""The discrete Fourier transform, as matrix products. A complex tensor is a pair of real ones."""

from __future__ import annotations

import math

from truefuse.ir import DType, Size, Value, sym
from truefuse.ops.creation import cast, iota
from truefuse.ops.elementwise import cos, sin
from truefuse.ops.linalg import matmul
from truefuse.ops.shape import narrow, reshape, swapaxes, view

__all__ = ["dft"]

_LONGEST_DIRECT = 512


def dft(real: Value, imaginary: Value | None, length: Size, count: Size, inverse: bool = False) -> tuple[Value, Value]:
    """The first `count` bins along the last axis, which is cut or padded with zeros to `length`. Nothing is scaled."""
    lead = real.shape[:-1]
    rows = _factor(length) if isinstance(length, int) and length > _LONGEST_DIRECT else 1
    if rows == 1:
        used = sym.minimum(real.shape[-1], length)
        c, s = _roots(used, count, length, inverse, real.dtype)
        a = narrow(real, -1, 0, used)
        if imaginary is None:
            return matmul(a, c), matmul(a, s)
        b = narrow(imaginary, -1, 0, used)
        return matmul(a, c) - matmul(b, s), matmul(a, s) + matmul(b, c)

    # Cooley and Tukey: transform the interleaved subsequences, twist, and transform across them.
    def interleaved(x: Value) -> Value:
        return view(x, (*lead, rows, columns), lambda *i: (*i[:-2], i[-1] * rows + i[-2]), 0)

    columns = length // rows
    a, b = dft(interleaved(real), None if imaginary is None else interleaved(imaginary), columns, columns, inverse)
    c, s = _roots(rows, columns, length, inverse, real.dtype)
    across = dft(swapaxes(a * c - b * s, -1, -2), swapaxes(a * s + b * c, -1, -2), rows, rows, inverse)
    a, b = (narrow(reshape(swapaxes(part, -1, -2), (*lead, length)), -1, 0, count) for part in across)
    return a, b


def _factor(length: int) -> int:
    return next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)


def _roots(rows: Size, columns: Size, length: Size, inverse: bool, dtype: DType) -> tuple[Value, Value]:
    # The product is reduced as an integer, so that the angle keeps all its digits.
    steps = cast(iota((rows, columns), lambda j, k: sym.mod(j * k, length)), DType.F64)
    angle = steps * (math.tau if inverse else -math.tau) / length
    return cast(cos(angle), dtype), cast(sin(angle), dtype)
