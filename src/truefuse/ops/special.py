"""Special functions that no back end has built in. Most are worked out in float64, and rounded once."""

from __future__ import annotations

import math
from collections.abc import Sequence

from truefuse.ir import DType, Value
from truefuse.ir.primitives import cast, full
from truefuse.ops.arithmetic import copysign, power
from truefuse.ops.elementwise import abs, equal, erf, erfc, exp, floor, log, log1p, round, sqrt, tan, where

__all__ = ["bessel_i", "digamma", "erfcx", "erfinv", "ndtri", "polygamma", "zeta"]

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B₂, B₄, ..., which the asymptotic series use."""
_SHIFT = 10
"""From here on, those series are exact to float64."""
_ERFINV_NEAR = (
    *(1.3772153, 0.24976817, -0.0019681398, -0.001692465, 0.00021592571, 7.872193e-06, -4.8639317e-06),
    *(2.1559556e-07, 6.581609e-08),
)
_ERFINV_FAR = (
    *(2.8329768, 1.0016752, 0.009445723, -0.007640749, 0.0056824577, -0.0035828757, 0.0014992323, -8.290987e-05),
    *(-0.00032279288, 0.00013370864),
)
"""Chebyshev fits of erfinv(x) / x for float32, in w = -ln(1 - x²) up to 4, and past that in √w."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = full(x.shape, coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _inverse_erf(size: Value, gap: Value) -> Value:
    """The z ≥ 0 with erf(z) = size. `gap` is 1 - size, given apart because only one of the two is exact."""
    shape = 0.147  # Winitzki's approximation, right to three digits
    logarithm = where(size < 0.5, log1p(-size * size), log(gap * (2 - gap)))
    middle = 2 / (math.pi * shape) + logarithm / 2
    z = sqrt(sqrt(middle * middle - logarithm / shape) - middle)
    z = where(size < 1e-4, size * (math.sqrt(math.pi) / 2), z)
    for _ in range(4):  # Halley's method
        step = where(size < 0.5, erf(z) - size, gap - erfc(z)) * (math.sqrt(math.pi) / 2) * exp(z * z)
        z = z - step / (1 + z * step)
    return where(equal(gap, 0), math.inf, z)


def erfinv(x: Value) -> Value:
    if x.dtype is DType.F64:
        return copysign(_inverse_erf(abs(x), 1 - abs(x)), x)
    wide = cast(x, DType.F32)
    depth = -log((1 - wide) * (1 + wide))
    ratio = where(depth < 4, _polynomial(depth - 2, _ERFINV_NEAR), _polynomial(sqrt(depth) - 3, _ERFINV_FAR))
    return cast(where(equal(abs(wide), 1), math.inf, ratio) * wide, x.dtype)


def ndtri(p: Value) -> Value:
    """The quantile of the standard normal distribution."""
    wide = cast(p, DType.F64)
    z = _inverse_erf(abs(2 * wide - 1), 2 * where(wide < 0.5, wide, 1 - wide)) * math.sqrt(2)
    return cast(where(wide < 0.5, -z, z), p.dtype)


def erfcx(x: Value) -> Value:
    """exp(x²) erfc(x), also where the factors leave the range of floats."""
    wide = cast(x, DType.F64)
    series = [math.prod(range(1, 2 * k, 2)) * (-0.5) ** k for k in range(8)]
    far = _polynomial(1 / (wide * wide), series) / (wide * math.sqrt(math.pi))
    return cast(where(wide < 25, exp(wide * wide) * erfc(wide), far), x.dtype)


def bessel_i(x: Value, order: int, scaled: bool = False) -> Value:
    """The modified Bessel function of the first kind and of a small whole order, times exp(-|x|) if `scaled`."""
    wide = cast(x, DType.F64)
    size = abs(wide)
    ascending = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(40)]
    near = _polynomial(size * size / 4, ascending) * power(size / 2, order)
    terms = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 20)]
    far = _polynomial(1 / size, [math.prod(terms[:k]) for k in range(20)]) / sqrt(2 * math.pi * size)
    result = where(size < 20, near * exp(-size), far) if scaled else where(size < 20, near, far * exp(size))
    return cast(copysign(result, wide) if order % 2 else result, x.dtype)


def digamma(x: Value) -> Value:
    wide = cast(x, DType.F64)
    z = where(wide < 0, 1 - wide, wide)
    far = z + _SHIFT
    series = _polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    result = log(far) - 0.5 / far - series
    for step in range(_SHIFT):
        result = result - 1 / (z + step if step else z)
    fraction = wide - round(wide)
    reflected = where(equal(fraction, 0), math.nan, result - math.pi / tan(math.pi * fraction))
    return cast(where(wide < 0, reflected, result), x.dtype)


def _hurwitz(s: Value, q: Value) -> Value:
    """The sum of (q + k)⁻ˢ over k ≥ 0, for positive q, by the Euler-Maclaurin formula."""
    far = q + _SHIFT
    term = power(far, -s)
    result = term * far / (s - 1) + term / 2
    term = term * s / far
    for k, number in enumerate(_BERNOULLI, 1):
        result = result + term * (number / math.factorial(2 * k))
        term = term * (s + (2 * k - 1)) * (s + 2 * k) / (far * far)
    for step in range(_SHIFT):
        result = result + power(q + step, -s)
    return result


def zeta(s: Value, q: Value) -> Value:
    """Hurwitz's zeta function."""
    dtype, s, q = s.dtype, cast(s, DType.F64), cast(q, DType.F64)
    # The terms below zero, of which there may be any number, mirror the difference of two whole sums.
    above = q - floor(q)
    below = power(full((), -1, DType.F64), s) * (_hurwitz(s, 1 - above) - _hurwitz(s, 1 - q))
    result = _hurwitz(s, where(q < 0, above, q))
    result = where(q <= 0, where(equal(above, 0), math.inf, result + below), result)
    return cast(where(equal(s, 1), math.inf, where(s < 1, math.nan, result)), dtype)


def polygamma(order: int, x: Value) -> Value:
    """The derivative of `digamma` of this order."""
    if order == 0:
        return digamma(x)
    total = zeta(full((), order + 1, DType.F64), cast(x, DType.F64))
    return cast(total * float((-1) ** (order + 1) * math.factorial(order)), x.dtype)
