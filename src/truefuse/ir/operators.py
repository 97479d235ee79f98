"""Python's operators on values. `==` stays identity, so that values can be dictionary keys: use `ops.equal`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truefuse.ir.graph import Value


def _apply(name: str, *operands: Any) -> Value:
    from truefuse.ir.primitives import elementwise

    return elementwise(name, *operands)


def _both_ways(name: str) -> tuple[Callable[[Any, Any], Value], Callable[[Any, Any], Value]]:
    return lambda self, other: _apply(name, self, other), lambda self, other: _apply(name, other, self)


class Operators:
    """Operands broadcast as in NumPy. Values must share a dtype, which numbers and sizes then take."""

    __slots__ = ()
    __array_ufunc__ = None

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("div")
    __and__, __rand__ = _both_ways("and")
    __or__, __ror__ = _both_ways("or")
    __xor__, __rxor__ = _both_ways("xor")
    __lshift__, __rlshift__ = _both_ways("shl")
    __rshift__, __rrshift__ = _both_ways("shr")
    __lt__, __gt__ = _both_ways("lt")
    __le__, __ge__ = _both_ways("le")

    def __neg__(self) -> Value:
        return _apply("neg", self)

    def __invert__(self) -> Value:
        return _apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a value's contents are unknown until the engine runs; use ops.where or ops.cond")
