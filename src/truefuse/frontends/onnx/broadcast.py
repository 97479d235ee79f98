"""Broadcasting between sizes that are not known until the engine runs.

ONNX gives no promise that a dynamic axis is not 1, nor that two differently named axes differ. So where the sizes do
not match by name, each operand gets a stride that is zero when its size is 1, and each call checks that they fit.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from truefuse import ops
from truefuse.errors import GraphError
from truefuse.ir import DType, Shape, Size, Value, sym

_LONGEST_FORMULA = 240


def common_shape(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((*[1] * (rank - len(shape)), *shape) for shape in shapes))
    return tuple(functools.reduce(_common_size, column) for column in columns)


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """`x` in `shape`. Each of its sizes must be the same or 1."""
    skip, message = len(shape) - x.ndim, f"{x} does not broadcast to {list(shape)}"
    if skip < 0:
        raise GraphError(message)
    steps = [_step(size, full, message) for size, full in zip(x.shape, shape[skip:])]
    return ops.view(x, shape, lambda *index: [i * step for i, step in zip(index[skip:], steps)])


def together(*values: Value) -> list[Value]:
    shape = common_shape(*(x.shape for x in values))
    return [expand(x, shape) for x in values]


def batches(*values: Value, keep: int) -> list[Value]:
    """Broadcasts all but the last `keep` axes."""
    batch = common_shape(*(x.shape[:-keep] for x in values))
    return [expand(x, (*batch, *x.shape[-keep:])) for x in values]


def _can_be_one(size: Size) -> bool:
    return not (sym.always_le(2, size) or sym.always_le(size, 0))


def _common_size(a: Size, b: Size) -> Size:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for size in sorted((a, b), key=lambda size: not isinstance(size, int)):
        if not _can_be_one(size):
            return size
    if _is_capped(a, b) or _is_capped(b, a):
        return b if _is_capped(a, b) else a
    size = sym.maximum(a, b) * sym.minimum(sym.minimum(a, b), 1)
    if len(repr(size)) <= _LONGEST_FORMULA:
        return size
    # A chain of such formulas would double in length at each link, so this one gets a symbol.
    lo, hi = (max(bound, 0) for bound in sym.bounds(size))
    return ops.read_size(ops.full((), size, DType.I64), int(lo), hi, sym.hint(size))


def _is_capped(size: Size, full: Size) -> bool:
    """Whether `size` is min(full, n) for an n above 1, as a slice of a table of positions is: 1 only if `full` is."""
    if not isinstance(size, sym.Min) or full not in size.operands:
        return False
    return sym.always_le(2, size.b if size.a == full else size.a)


def _step(size: Size, full: Size, message: str) -> Size:
    if size == full or size == 1:
        return int(size == full)
    if not _can_be_one(size) or _is_capped(size, full) or full == 1:
        ops.assume_equal(size, full, message)
        return 1
    step = sym.clamp(size - 1, 0, 1)
    ops.assume_equal((size - 1) * (full - size), 0, message)
    return step
