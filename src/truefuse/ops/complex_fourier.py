"""Three ways to a complex Fourier transform of the last axis, and the choice between them.

A fixed length with small factors takes a few elementwise stages of butterflies. Any other is a convolution, which two
such transforms make. Only a dynamic length with no near bound takes matrix products.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from truefuse.ir import DType, Size, Value, sym
from truefuse.ops import butterflies
from truefuse.ops.butterflies import Point
from truefuse.ops.creation import cast, iota, zeros
from truefuse.ops.elementwise import cos, sin
from truefuse.ops.linalg import matmul
from truefuse.ops.shape import concat, narrow, reshape, select, view

LARGEST_RADIX = 20
"""The butterflies of one stage must fit in one kernel."""

_LANES = 8
_LONGEST_SPAN = 16
"""Of a convolution, in typical lengths. It takes the time and memory of the bound, whatever a call's length is."""


def transform(
    real: Value, imaginary: Value | None, count: Size, inverse: bool, exact: bool, length: Size | None = None
) -> Point:
    """The first `count` bins. With a `length`, the input is cut or padded with zeros to that."""
    length = real.shape[-1] if length is None else length
    x = Point(fitted(real, length), fitted(zeros(real.shape, real.dtype) if imaginary is None else imaginary, length))
    if isinstance(length, int) and cost(length) < math.inf:
        return Point(*(narrow(part, -1, 0, count) for part in _in_stages(x, length, inverse)))
    if (span := sym.bounds(length + count - 1)[1]) <= _LONGEST_SPAN * sym.hint(length):
        return _by_convolution(x, count, int(span), inverse)
    return _by_products(real, imaginary, length, count, inverse, DType.F64 if exact else real.dtype)


def cost(length: int) -> float:
    """Of one point in stages. It is infinite if a prime factor is too large for them."""
    return _plan(length)[0]


def fitted(x: Value, length: Size) -> Value:
    """`x` with its last axis cut or padded with zeros."""
    return view(x, (*x.shape[:-1], length), lambda *i: i, 0)


def turns(steps: Value, length: Size, inverse: bool, dtype: DType) -> Point:
    angle = cast(steps, DType.F64) * (math.tau if inverse else -math.tau) / length
    return Point(cast(cos(angle), dtype), cast(sin(angle), dtype))


@functools.cache
def _plan(length: int, done: int = 1) -> tuple[float, tuple[int, ...]]:
    """The least cost of the stages that are left after `done` points, and their radices."""
    if length == 1:
        return 0, ()
    if done == 1 and length <= LARGEST_RADIX:
        return _stage_cost(length, 1, 1), (length,)
    radices = (radix for radix in range(2, LARGEST_RADIX + 1) if length % radix == 0)
    plans = ((radix, *_plan(length // radix, done * radix)) for radix in radices)
    found = ((_stage_cost(radix, done, length // radix) + rest, (radix, *later)) for radix, rest, later in plans)
    return min(found, default=(math.inf, ()))


def _stage_cost(radix: int, done: int, rest: int) -> int:
    """A pass over memory and its arithmetic, with the lanes of vectors that it wastes."""
    run = rest if rest > 1 else done
    # The last stage reads records of `radix` elements, which a CPU loads four at a time.
    waste = 3 if run < _LANES else math.ceil(run / _LANES) * _LANES / run * (2 if rest == 1 and radix % 4 else 1)
    # A concatenation of few parts is inlined, and then its stage is not one kernel.
    return round((16 + radix) * waste) + (100 if radix <= 4 else 0)


def _in_stages(x: Point, length: int, inverse: bool) -> Point:
    """Stockham's order. After a stage, `x` is [done, rest]: transforms of `done` points that lie `rest` apart."""
    lead, done = x.real.shape[:-1], 1
    for radix in _plan(length)[1]:
        rest = length // done // radix
        parts = [reshape(part, (*lead, done, radix, rest)) for part in x]
        points = [Point(*(select(part, -2, j) for part in parts)) for j in range(radix)]
        for j in range(1, radix if done > 1 else 0):
            points[j] = points[j].times(
                *turns(iota((done, 1), lambda k, _: k) * j, done * radix, inverse, x.real.dtype)
            )
        bins = butterflies.transform(points, 1 if inverse else -1)
        both = concat([reshape(part, (*lead, done * rest)) for parts in zip(*bins) for part in parts], -1)
        x, done = Point(narrow(both, -1, 0, length), narrow(both, -1, length, length)), done * radix
    return x


def _by_convolution(x: Point, count: Size, span: int, inverse: bool) -> Point:
    """Bluestein's way, from 2jk = j² + k² - (k - j)². The differences k - j take at most `span` values."""
    length, dtype, padded = x.real.shape[-1], x.real.dtype, _quick_length(span)

    def chirp(size: Size, inverse: bool, dtype: DType, at: Callable[[Size], Size] = lambda k: k) -> Point:
        return turns(iota((size,), lambda k: sym.mod(at(k) * at(k), 2 * length)), 2 * length, inverse, dtype)

    taps = chirp(padded, not inverse, DType.F64, lambda k: k - padded * sym.clamp(k + 1 - count, 0, 1))
    response = (cast(part / padded, dtype) for part in _in_stages(taps, padded, False))
    x = Point(*(fitted(part, padded) for part in x)).times(*chirp(padded, inverse, dtype))
    y = _in_stages(_in_stages(x, padded, False).times(*response), padded, True)
    return Point(*(narrow(part, -1, 0, count) for part in y)).times(*chirp(count, inverse, dtype))


def _quick_length(least: int) -> int:
    lengths = (odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 7, 9))
    return min(lengths, key=lambda length: length * cost(length))


def _by_products(real: Value, imaginary: Value | None, length: Size, count: Size, inverse: bool, wide: DType) -> Point:
    used = sym.minimum(real.shape[-1], length)
    # The product is reduced as an integer, so that the angle keeps all its digits.
    c, s = turns(iota((used, count), lambda j, k: sym.mod(j * k, length)), length, inverse, wide)
    a = cast(narrow(real, -1, 0, used), wide)
    y = Point(matmul(a, c), matmul(a, s))
    if imaginary is not None:
        b = cast(narrow(imaginary, -1, 0, used), wide)
        y = Point(y.real - matmul(b, s), y.imaginary + matmul(b, c))
    return Point(*(cast(part, real.dtype) for part in y))
