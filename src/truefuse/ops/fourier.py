"""The discrete Fourier transform. A complex tensor is a pair of real ones, and nothing is scaled.

Real signals have symmetries that halve the work. What is left is a complex transform, from `complex_fourier`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

from truefuse.ir import Op, Size, Value, sym
from truefuse.ops.butterflies import Point
from truefuse.ops.complex_fourier import LARGEST_RADIX, cost, fitted, transform, turns
from truefuse.ops.creation import arange, cast, iota, positions, zeros
from truefuse.ops.elementwise import where
from truefuse.ops.shape import flip, moveaxis, narrow, normalize_axes, replaced, reshape, stack, view

__all__ = ["dft", "inverse_real_dft"]

_SHORTEST_MIRRORED = 48
"""In a shorter row, copying half of the bins takes longer than computing them."""


def dft(
    real: Value,
    imaginary: Value | None,
    axes: Sequence[int],
    inverse: bool = False,
    onesided: bool = False,
    exact: bool = False,
) -> tuple[Value, Value]:
    """If `onesided`, the last of `axes` stops at the middle bin.

    If `exact`, matrix products are in float64, which a GPU never rounds to TF32.
    """
    *others, last = normalize_axes(axes, real.ndim)
    length = real.shape[last]
    count = length // 2 + 1 if onesided else length
    if (imaginary is None or _is_zero(imaginary)) and (onesided or sym.hint(length) >= _SHORTEST_MIRRORED):
        half = _moved(_of_real(moveaxis(real, last, -1), inverse, exact), -1, last)
        half = _along(half, others, inverse, exact)
        return half if onesided else _mirrored(half, others, last, length)
    x = Point(real, zeros(real.shape, real.dtype) if imaginary is None else imaginary)
    a, b = _along(x, [*others, last], inverse, exact)
    return narrow(a, last, 0, count), narrow(b, last, 0, count)


def inverse_real_dft(real: Value, imaginary: Value, axes: Sequence[int], length: Size, exact: bool = False) -> Value:
    """The real signal that has `length` along the last of `axes`, where its spectrum starts with these bins."""
    *others, last = axes
    x = _moved(_along(Point(real, imaginary), others, True, exact), last, -1)
    return moveaxis(_to_real(x, length, exact), -1, last)


def _along(x: Point, axes: Sequence[int], inverse: bool, exact: bool) -> Point:
    for axis in reversed(axes):
        x = _moved(transform(*_moved(x, axis, -1), x.real.shape[axis], inverse, exact), -1, axis)
    return x


def _moved(x: Point, source: int, destination: int) -> Point:
    return Point(*(moveaxis(part, source, destination) for part in x))


def _is_zero(x: Value) -> bool:
    """As the imaginary part is of a real tensor that was made complex."""
    while x.node.op in (Op.RESHAPE, Op.TRANSPOSE) or (x.node.op is Op.VIEW and not x.node["fill"]):
        x = x.node.inputs[0]
    return x.node.op is Op.FULL and x.node["value"] == 0


def _of_real(x: Value, inverse: bool, exact: bool) -> Point:
    """The bins up to the middle one."""
    length, half = x.shape[-1], x.shape[-1] // 2
    if not _can_be_halved(length):
        a, b = transform(x, None, half + 1, inverse, exact)
        # The two ends are real, which rounding may hide.
        return Point(a, where(iota((half + 1,), lambda k: sym.mod(2 * k, length)) > 0, b, 0))
    # The even elements serve as real parts, and the odd ones as imaginary.
    z = transform(narrow(x, -1, 0, half, 2), narrow(x, -1, 1, half, 2), half, inverse, exact)
    wrapped = (view(part, (*x.shape[:-1], half + 1), lambda *i: (*i[:-1], sym.mod(i[-1], half))) for part in z)
    bins = arange(half + 1)
    c, s = turns(bins, length, inverse, x.dtype)
    # The last bin is real, but the sine of a rounded π is not zero.
    a, b = _mixed_with_mirror(Point(*wrapped), c, where(bins < half, s, 0))
    return Point(a * 0.5, b * 0.5)


def _to_real(x: Point, length: Size, exact: bool) -> Value:
    half, inner = length // 2, (length - 1) // 2
    a, bins = fitted(x.real, half + 1), arange(half + 1)
    # The two ends are real, whatever their imaginary parts hold.
    b = view(narrow(fitted(x.imaginary, inner + 1), -1, 1, inner), a.shape, lambda *i: (*i[:-1], i[-1] - 1), 0)
    if not _can_be_halved(length) or cost(length // 2) > 2 * cost(length):
        # Each bin between the ends stands for its mirror image too.
        weight = cast((bins > 0) & (bins <= inner), a.dtype) + 1
        return transform(a * weight, b * weight, length, True, exact, length).real
    c, s = turns(bins, length, True, a.dtype)
    pairs = transform(*_mixed_with_mirror(Point(a, b), -c, -s), half, True, exact, half)
    return reshape(stack(pairs, -1), (*a.shape[:-1], length))


def _can_be_halved(length: Size) -> TypeGuard[int]:
    """A length that one stage takes is left whole."""
    return isinstance(length, int) and length % 2 == 0 and length > LARGEST_RADIX


def _mixed_with_mirror(z: Point, c: Value, s: Value) -> Point:
    """Leads from the spectrum of a signal's pairs to twice that of the signal, and with other turns back again."""
    a, b = (flip(part, -1) for part in z)
    return Point(z.real + a, z.imaginary - b).plus(Point(z.imaginary + b, a - z.real).times(c, s))


def _mirrored(half: Point, others: Sequence[int], last: int, length: Size) -> Point:
    """The whole spectrum of a real signal, in which bins that are opposite along every axis are conjugates."""
    shape = replaced(half.real.shape, last, length)

    def source(*index: Size) -> Sequence[Size]:
        sign = 1 - 2 * sym.clamp(index[last] - length // 2, 0, 1)
        at = [sym.mod(sign * i, shape[axis]) if axis in others else i for axis, i in enumerate(index)]
        return replaced(at, last, sym.minimum(index[last], length - index[last]))

    a, b = (view(part, shape, source) for part in half)
    return Point(a, where(positions(shape, last) > length // 2, -b, b))
