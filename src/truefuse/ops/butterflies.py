"""Fourier transforms of a few points, written out. Each point is a whole tensor, so one kernel does many at once."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from truefuse.ir import Value


class Point(NamedTuple):
    real: Value
    imaginary: Value

    def plus(self, other: Point) -> Point:
        return Point(self.real + other.real, self.imaginary + other.imaginary)

    def minus(self, other: Point) -> Point:
        return Point(self.real - other.real, self.imaginary - other.imaginary)

    def times(self, c: Value | float, s: Value | float) -> Point:
        return Point(self.real * c - self.imaginary * s, self.real * s + self.imaginary * c)


def transform(points: Sequence[Point], sign: int) -> list[Point]:
    """`sign` is that of the exponent."""
    count = len(points)
    prime = next((factor for factor in range(2, count) if count % factor == 0), count)
    if prime == count:
        return _of_prime(points, sign)
    parts = [transform(points[j::prime], sign) for j in range(prime)]
    columns = [
        _of_prime([_turned(part[k], sign * j * k, count) for j, part in enumerate(parts)], sign)
        for k in range(count // prime)
    ]
    return [column[row] for row in range(prime) for column in columns]


def _turned(x: Point, steps: int, count: int) -> Point:
    if steps % count == 0:
        return x
    root = cmath.rect(1, math.tau * steps / count)
    if 4 * steps % count == 0 and 2 * steps % count:
        return Point(-x.imaginary, x.real) if root.imag > 0 else Point(x.imaginary, -x.real)
    return x.times(root.real, root.imag)


def _of_prime(points: Sequence[Point], sign: int) -> list[Point]:
    first, count = points[0], len(points)
    if count == 2:
        return [first.plus(points[1]), first.minus(points[1])]
    # Opposite points share their cosines and sines, and so do opposite bins.
    half = range(1, (count + 1) // 2)
    sums, differences = [points[j].plus(points[-j]) for j in half], [points[j].minus(points[-j]) for j in half]
    bins = [functools.reduce(Point.plus, sums, first)] * count
    for k in half:
        angles = [sign * math.tau * j * k / count for j in half]
        even = first.plus(_weighted(sums, [math.cos(angle) for angle in angles]))
        odd = _turned(_weighted(differences, [math.sin(angle) for angle in angles]), 1, 4)
        bins[k], bins[-k] = even.plus(odd), even.minus(odd)
    return bins


def _weighted(points: Sequence[Point], weights: Sequence[float]) -> Point:
    return Point(*(functools.reduce(operator.add, map(operator.mul, part, weights)) for part in zip(*points)))
