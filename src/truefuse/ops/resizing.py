"""Resizing, one axis at a time. Indices and weights are vectors along that axis, which fold when sizes are static."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from truefuse.errors import GraphError
from truefuse.ir import DType, Number, Size, Value, sym
from truefuse.ops import reduction
from truefuse.ops.creation import arange, cast, full, positions
from truefuse.ops.elementwise import abs, ceil, clip, floor, maximum, round, sin, where
from truefuse.ops.indexing import gather
from truefuse.ops.sampling import Tap, as_index, cubic_kernel, cubic_weights, linear_taps
from truefuse.ops.shape import expand_dims, replaced, reshape, view

__all__ = ["resize"]

_RADII = {"nearest": 0, "linear": 1, "cubic": 2, "lanczos": 3}
_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
)
_ROUNDINGS = {
    "floor": floor,
    "ceil": ceil,
    "round_prefer_floor": lambda at: ceil(at - 0.5),
    "round_prefer_ceil": lambda at: floor(at + 0.5),
}

Real = float | Value


def resize(
    x: Value,
    sizes: Sequence[Size],
    mode: str,
    coordinates: str = "half_pixel",
    *,
    scales: Sequence[Real | None] | None = None,
    divide: bool = False,
    rounding: str = "round_prefer_floor",
    antialias: bool = False,
    cubic_coefficient: float = -0.75,
    exclude_outside: bool = False,
    regions: Sequence[tuple[Real, Real]] | None = None,
    extrapolation: Number = 0,
) -> Value:
    """Resizes the last axes of `x` to `sizes`. The modes are nearest, linear, cubic and lanczos; options are ONNX's.

    `scales` are the factors that coordinates are mapped by, where those are not the ratios of the sizes. Positions are
    multiplied by the rounded inverse, as in PyTorch, or with `divide` divided by the factor, as in ONNX Runtime:
    `nearest` can tell the two apart. `regions` are the (start, end) fractions that tf_crop_and_resize reads.
    """
    for what, choice, known in (
        ("mode", mode, _RADII),
        ("coordinate convention", coordinates, _COORDINATES),
        ("rounding", rounding, _ROUNDINGS),
    ):
        if choice not in known:
            raise GraphError(f"unknown resize {what} {choice!r}; the choices are {', '.join(known)}")
    real = DType.F64 if x.dtype is DType.F64 else DType.F32
    y = x if mode == "nearest" else cast(x, real)
    outside = []
    for i in reversed(range(len(sizes))):
        index = x.ndim - len(sizes) + i
        scale, region = scales[i] if scales else None, regions[i] if regions else (0.0, 1.0)
        axis = _Axis(index, x.shape[index], sizes[i], scale, region, real)
        if axis.factor == 1 and region == (0, 1) and coordinates != "tf_half_pixel_for_nn":
            continue
        if mode == "nearest" and axis.repeats(coordinates, rounding, divide):
            y = axis.repeat(y)
            continue
        at = axis.source(coordinates, divide)
        if coordinates == "tf_crop_and_resize":
            outside.append(axis.along((at < 0) | (at > axis.old - 1), x.ndim))
        if mode == "nearest":
            y = axis.read(y, as_index(_ROUNDINGS[rounding](at), axis.old))
        elif antialias or mode == "lanczos":
            y = axis.filter(y, at, mode, cubic_coefficient, exclude_outside)
        else:
            taps = axis.taps(at, mode, cubic_coefficient, exclude_outside)
            y = functools.reduce(operator.add, (axis.read(y, j) * axis.along(w, x.ndim) for j, w in taps))
    if y.dtype is not x.dtype and x.dtype.is_integer:
        y = clip(round(y), x.dtype.lowest, x.dtype.highest)
    y = cast(y, x.dtype)
    return where(functools.reduce(operator.or_, outside), x.dtype.convert(extrapolation), y) if outside else y


def _kernel(mode: str, distance: Value, coefficient: float) -> Value:
    if mode == "linear":
        return 1 - distance
    if mode == "cubic":
        return where(distance < 1, *(cubic_kernel(distance, coefficient, outer) for outer in (False, True)))
    angle, lobes = distance * math.pi, _RADII[mode]
    return where(distance > 0, sin(angle) * sin(angle / lobes) * lobes / (angle * angle), 1)


@dataclass(frozen=True)
class _Axis:
    index: int
    old: Size
    new: Size
    scale: Real | None
    region: tuple[Real, Real]
    real: DType

    @property
    def factor(self) -> int | None:
        """The whole number that the axis grows by, if there is one."""
        ratio = sym.floordiv(self.new, self.old)
        exact = isinstance(ratio, int) and ratio > 0 and ratio * self.old == self.new and self.scale in (None, ratio)
        return sym.hint(ratio) if exact else None

    def repeats(self, coordinates: str, rounding: str, divide: bool) -> bool:
        """Whether nearest-neighbour resizing just repeats each element."""
        if self.factor is None:
            return False
        if coordinates == "asymmetric":
            # Where the inverse rounds down, a position on a boundary can fall to the pixel before.
            return rounding == "floor" and (divide or float(np.float32(1 / self.factor)) >= 1 / self.factor)
        return coordinates in _COORDINATES[:3] and rounding.startswith("round")

    def repeat(self, x: Value) -> Value:
        axis, factor = self.index, self.factor or 1
        return view(x, replaced(x.shape, axis, self.new), lambda *i: replaced(i, axis, i[axis] // factor))

    def number(self, x: Real | Size) -> Value:
        return reshape(cast(x, self.real), ()) if isinstance(x, Value) else full((), x, self.real)

    @property
    def growth(self) -> Value:
        return self.number(self.new) / self.old if self.scale is None else self.number(self.scale)

    @property
    def step(self) -> Value:
        """How far one output pixel moves along the input."""
        if self.scale is None:
            return self.number(self.old) / self.new
        return self.number(1 / self.scale)

    def source(self, coordinates: str, divide: bool) -> Value:
        """Where each output pixel lies in the input."""
        i, last = arange(self.new, self.real), self.number(self.old - 1)
        several, gaps = self.number(self.new) > 1, sym.maximum(self.new - 1, 1)
        if coordinates == "align_corners":
            return i * last / gaps if divide else i * (last / gaps)
        if coordinates == "tf_crop_and_resize":
            start, end = map(self.number, self.region)
            return where(several, start * last + i * (end - start) * last / gaps, 0.5 * (start + end) * last)
        i = i if coordinates == "asymmetric" else i + 0.5
        at = i / self.growth if divide else i * self.step
        if coordinates in ("asymmetric", "tf_half_pixel_for_nn"):
            return at
        if coordinates == "half_pixel_symmetric":
            at = at + 0.5 * (self.old - self.new / self.growth)
        return where(several, at - 0.5, 0) if coordinates == "pytorch_half_pixel" else at - 0.5

    def along(self, vector: Value, ndim: int) -> Value:
        """`vector`, shaped so that its first axis lines up with this one in a tensor that has `ndim` axes."""
        return reshape(vector, (*vector.shape, *[1] * (ndim - 1 - self.index)))

    def read(self, x: Value, at: Value) -> Value:
        """`x` with this axis replaced by the axes of `at`. Positions past an edge read that edge."""
        shape = replaced(x.shape, self.index, *at.shape)
        others = [positions(shape, a if a < self.index else a + at.ndim - 1) for a in range(x.ndim)]
        others[self.index] = self.along(clip(at, 0, self.old - 1), x.ndim)
        return gather(x, others)

    def inside(self, at: Value, weight: Value) -> Value:
        return where((at >= 0) & (at < self.old), weight, 0)

    def taps(self, at: Value, mode: str, coefficient: float, exclude_outside: bool) -> list[Tap]:
        if mode == "linear":
            return linear_taps(clip(at, 0, self.old - 1), self.old)
        low = floor(at)
        indices = [as_index(low, self.old) + step for step in (-1, 0, 1, 2)]
        weights = cubic_weights(at - low, coefficient)
        if exclude_outside:
            weights = list(map(self.inside, indices, weights))
            weights = [weight / functools.reduce(operator.add, weights) for weight in weights]
        return list(zip(indices, weights))

    def filter(self, x: Value, at: Value, mode: str, coefficient: float, exclude_outside: bool) -> Value:
        """Interpolates with the kernel stretched by as much as the axis shrinks."""
        radius = _RADII[mode]
        if self.scale is None or isinstance(self.scale, Value):
            reach = sym.ceildiv(radius * self.old, self.new if self.scale is None else sym.maximum(self.new - 1, 1))
        else:
            reach = math.ceil(radius / self.scale)
        reach, at = sym.maximum(reach, radius), expand_dims(at, 1)
        pixels = floor(at) + (arange(2 * reach, self.real) - (reach - 1))
        distance = abs(pixels - at) / maximum(self.step, 1)
        weights = where(distance < radius, _kernel(mode, distance, coefficient), 0)
        weights = self.inside(pixels, weights) if exclude_outside else weights
        total = reduction.sum(weights, 1, keepdims=True)
        weights = weights / where(abs(total) > 0, total, 1)
        terms = self.read(x, as_index(pixels, self.old)) * self.along(weights, x.ndim)
        return reduction.sum(terms, self.index + 1)
