"""The discrete Fourier transform. A complex tensor is a pair of real ones.

A fixed length with small factors takes a few elementwise stages of butterflies. Any other takes matrix products.
"""

from __future__ import annotations

import functools
import math

from truefuse.ir import DType, Size, Value, sym
from truefuse.ops import butterflies
from truefuse.ops.butterflies import Point
from truefuse.ops.creation import cast, full, iota
from truefuse.ops.elementwise import cos, sin, where
from truefuse.ops.linalg import matmul
from truefuse.ops.shape import concat, flip, narrow, reshape, select, swapaxes, view

__all__ = ["dft"]

_LONGEST_DIRECT = 512
_LARGEST_RADIX = 20
"""The butterflies of one stage must fit in one kernel."""


def dft(
    real: Value, imaginary: Value | None, length: Size, count: Size, inverse: bool = False, exact: bool = False
) -> tuple[Value, Value]:
    """The first `count` bins along the last axis, which is cut or padded with zeros to `length`. Nothing is scaled.

    If `exact`, matrix products are in float64, which a GPU never rounds to TF32.
    """
    if not isinstance(length, int) or not _radices(length):
        wide = DType.F64 if exact else real.dtype
        a, b = _by_products(
            cast(real, wide), None if imaginary is None else cast(imaginary, wide), length, count, inverse
        )
        return cast(a, real.dtype), cast(b, real.dtype)
    shape = (*real.shape[:-1], length)
    a, b = (full(shape, 0, real.dtype) if x is None else view(x, shape, lambda *i: i, 0) for x in (real, imaginary))
    if imaginary is None and length % 2 == 0 and length > _LARGEST_RADIX and sym.always_le(count, length // 2 + 1):
        a, b = _of_real(a, length // 2, inverse)
    else:
        a, b = _in_stages(Point(a, b), length, inverse)
    return narrow(a, -1, 0, count), narrow(b, -1, 0, count)


@functools.cache
def _radices(length: int) -> tuple[int, ...]:
    """The fewest factors, and of those the most even, in rising order. There are none if a prime is too large."""
    if length <= _LARGEST_RADIX:
        return (length,) if length > 1 else ()
    rests = ((radix, _radices(length // radix)) for radix in range(2, _LARGEST_RADIX + 1) if length % radix == 0)
    found = (tuple(sorted((radix, *rest))) for radix, rest in rests if rest)
    return min(found, key=lambda radices: (len(radices), sum(radices)), default=())


def _in_stages(x: Point, length: int, inverse: bool) -> Point:
    """Stockham's order. After a stage, `x` is [done, rest]: transforms of `done` points that lie `rest` apart."""
    lead, done = x.real.shape[:-1], 1
    for radix in _radices(length):
        rest = length // done // radix
        parts = [reshape(part, (*lead, done, radix, rest)) for part in x]
        points = [Point(*(select(part, -2, j) for part in parts)) for j in range(radix)]
        for j in range(1, radix if done > 1 else 0):
            points[j] = points[j].times(
                *_turns(iota((done, 1), lambda k, _: k) * j, done * radix, inverse, x.real.dtype)
            )
        bins = butterflies.transform(points, 1 if inverse else -1)
        both = concat([reshape(part, (*lead, done * rest)) for parts in zip(*bins) for part in parts], -1)
        x, done = Point(narrow(both, -1, 0, length), narrow(both, -1, length, length)), done * radix
    return x


def _of_real(x: Value, half: int, inverse: bool) -> Point:
    """Bins 0 to `half`, from one transform that has the even elements as real parts and the odd ones as imaginary."""
    z = _in_stages(Point(narrow(x, -1, 0, half, 2), narrow(x, -1, 1, half, 2)), half, inverse)
    shape = (*x.shape[:-1], half + 1)
    a, b = (view(part, shape, lambda *i: (*i[:-1], sym.mod(i[-1], half))) for part in z)
    mirrored_a, mirrored_b = (flip(part, -1) for part in (a, b))
    bins = iota((half + 1,), lambda k: k)
    c, s = _turns(bins, 2 * half, inverse, x.dtype)
    # The last bin is real, but the sine of a rounded π is not zero.
    s = where(bins < half, s, 0)
    both = Point(a + mirrored_a, b - mirrored_b).plus(Point(b + mirrored_b, mirrored_a - a).times(c, s))
    return Point(both.real * 0.5, both.imaginary * 0.5)


def _by_products(real: Value, imaginary: Value | None, length: Size, count: Size, inverse: bool) -> tuple[Value, Value]:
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
    return _turns(iota((rows, columns), lambda j, k: sym.mod(j * k, length)), length, inverse, dtype)


def _turns(steps: Value, length: Size, inverse: bool, dtype: DType) -> tuple[Value, Value]:
    angle = cast(steps, DType.F64) * (math.tau if inverse else -math.tau) / length
    return cast(cos(angle), dtype), cast(sin(angle), dtype)
