"""Slices with Python's bounds, writes into slices, diagonals, triangles and rotations."""

from __future__ import annotations

from collections.abc import Sequence

from truefuse.ir import Size, Value, control, sym
from truefuse.ir.dtype import DType
from truefuse.ir.primitives import broadcast_to, full, iota, view
from truefuse.ops.elementwise import equal, where
from truefuse.ops.shape import concat, narrow, normalize_axes, normalize_axis, replaced

__all__ = ["diagonal", "from_end", "replace_slice", "roll", "slice_bounds", "triangle"]


def from_end(position: Size, size: Size) -> Size:
    """`position`, with `size` added if it is negative."""
    if sym.always_le(0, position):
        return position
    if sym.always_le(position, -1):
        return position + size
    return position - size * sym.clamp(position, -1, 0)


def slice_bounds(size: Size, start: Size | None, stop: Size | None, step: Size = 1) -> tuple[Size, Size]:
    """The first position and the length of `[start:stop:step]` on an axis of `size`, for a positive step."""
    control.assume_le(1, step, "the step of a slice must be positive")

    def bound(position: Size | None, default: Size) -> Size:
        if position is None:
            return default
        # Exporters write "to the end" as a huge number.
        if isinstance(position, int) and abs(position) >= 2**62:
            return size if position > 0 else 0
        return sym.clamp(from_end(position, size), 0, size)

    first = bound(start, 0)
    return first, sym.ceildiv(sym.maximum(bound(stop, size) - first, 0), step)


def replace_slice(x: Value, part: Value, starts: Sequence[Size], steps: Sequence[Size]) -> Value:
    """`x` with `part` in the place of the slice that has these starts and steps on each axis."""
    cut = [axis for axis in range(x.ndim) if part.shape[axis] != x.shape[axis]]
    if 0 in part.shape or not cut:
        return x if cut else part
    if len(cut) == 1 and steps[axis := cut[0]] == 1:
        stop = starts[axis] + part.shape[axis]
        return concat([narrow(x, axis, 0, starts[axis]), part, narrow(x, axis, stop, x.shape[axis] - stop)], axis)

    def source(*index: Size) -> list[Size]:
        return [sym.floordiv(i - starts[a], steps[a]) if a in cut else i for a, i in enumerate(index)]

    inside = view(full(part.shape, True, DType.BOOL), x.shape, source, fill=False)
    for axis in (axis for axis in cut if steps[axis] != 1):
        inside &= equal(iota(x.shape, lambda *i, a=axis: sym.mod(i[a] - starts[a], steps[a])), 0)
    return where(inside, view(part, x.shape, source, fill=0), x)


def diagonal(x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    """As `numpy.diagonal`: the two axes go, and the diagonal becomes the last one."""
    first, second = normalize_axes((first, second), x.ndim)
    row, column = max(-offset, 0), max(offset, 0)
    length = sym.maximum(sym.minimum(x.shape[first] - row, x.shape[second] - column), 0)
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]

    def formula(*index: Size) -> list[Size]:
        at = {**dict(zip(others, index)), first: index[-1] + row, second: index[-1] + column}
        return [at[axis] for axis in range(x.ndim)]

    return view(x, (*(x.shape[axis] for axis in others), length), formula)


def triangle(x: Value, offset: Size | Value = 0, upper: bool = False) -> Value:
    """Zeroes what lies above the diagonal `offset` of the last two axes or, if `upper`, what lies below it."""
    distance = iota(x.shape[-2:], lambda row, column: column - row)
    return where(broadcast_to(distance >= offset if upper else distance <= offset, x.shape), x, full((), 0, x.dtype))


def roll(x: Value, shift: Size, axis: int) -> Value:
    axis = normalize_axis(axis, x.ndim)
    return view(x, x.shape, lambda *i: replaced(i, axis, sym.mod(i[axis] - shift, x.shape[axis])))
