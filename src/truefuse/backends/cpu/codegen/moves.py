"""A kernel that only moves 16-bit floats need not widen them and round them again."""

from __future__ import annotations

import dataclasses

import numpy as np

from truefuse.ir import DType
from truefuse.schedule.body import Apply, Arg, Const, Load, Rewriter, Scalar, apply, const
from truefuse.schedule.kernel import Kernel, Loops


def as_bits(kernel: Kernel) -> Kernel:
    """The kernel on uint16, if its floats are all of one such type and are only loaded, chosen and stored."""
    floats = {arg.dtype for arg in kernel.args if arg.dtype.is_float}
    if not isinstance(kernel, Loops) or len(floats) != 1 or not (half := floats.pop()).is_half:
        return kernel
    if not all(map(_only_moves, kernel.nodes)) or any(store.combine != "set" for store in kernel.stores):
        return kernel

    def retyped(arg: Arg) -> Arg:
        return dataclasses.replace(arg, dtype=DType.U16) if arg.dtype is half else arg

    def bits(x: Scalar) -> Scalar:
        if isinstance(x, Const) and x.dtype.is_float:
            return const(int(np.array(half.convert(x.value), half.numpy).view(np.uint16)), DType.U16)
        if isinstance(x, Apply) and x.fn == "where":
            return apply("where", *x.args)
        return Load(retyped(x.arg), x.offset, x.mask) if isinstance(x, Load) else x

    moved = kernel.rewritten(Rewriter(visit=bits))
    stores = tuple(dataclasses.replace(store, arg=retyped(store.arg)) for store in moved.stores)
    return dataclasses.replace(moved, args=tuple(map(retyped, kernel.args)), stores=stores)


def _only_moves(x: Scalar) -> bool:
    if isinstance(x, Const | Load) or (isinstance(x, Apply) and x.fn == "where"):
        return True
    return not any(y.dtype.is_float for y in (x, *x.args))
