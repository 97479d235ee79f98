"""TorchScript's operations on numbers and containers, and its questions about tensors, in Python.

PyTorch has kernels for these too, but they would fix a symbolic size, and they change a copy of a list.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from truefuse.torch_internals.operators import dtype_code, dtype_of_code
from truefuse.torch_internals.symbolic import is_surely

Function = Callable[..., Any]


def negated(condition: Any) -> Any:
    """A condition on data is a tensor with no axes, and one on sizes is symbolic."""
    return ~condition if isinstance(condition, torch.Tensor) else torch.sym_not(condition)


def _extreme(pick: Function) -> Function:
    def extreme(*numbers: Any) -> Any:
        first, *rest = numbers[0] if len(numbers) == 1 else numbers
        for number in rest:
            first = pick(first, number)
        return first

    return extreme


def _equal(a: Any, b: Any) -> Any:
    """Python's comparison of two lists would ask for the truth of each pair."""
    if not isinstance(a, list):
        return a == b
    same: Any = len(a) == len(b)
    for x, y in zip(a, b) if same else ():
        same = same & (x == y)
    return same


def _changing(method: str) -> Function:
    def change(container: Any, *arguments: Any) -> Any:
        result = getattr(container, method)(*arguments)
        return container if result is None and method != "pop" else result

    return change


def _range_length(start: Any, stop: Any, step: int) -> Any:
    return torch.sym_max((stop - start + step - (1 if step > 0 else -1)) // step, 0)


def _tensor(data: Any, dtype: int | None, device: Any, _requires_grad: bool = False) -> torch.Tensor:
    def is_symbolic(x: Any) -> bool:
        return any(map(is_symbolic, x)) if isinstance(x, list) else isinstance(x, torch.SymInt | torch.SymFloat)

    kind = None if dtype is None else dtype_of_code(dtype)
    if not is_symbolic(data):
        return torch.tensor(data, dtype=kind, device=device)
    if isinstance(data, list):
        return torch.stack([_tensor(part, dtype, device) for part in data])
    return torch.full((), data, dtype=kind, device=device)


def _power(base: Any, exponent: Any) -> Any:
    return torch.sym_float(base) ** exponent


def _slice(items: Any, start: int | None, stop: int | None, step: int = 1) -> Any:
    return items[start:stop:step]


ON_NUMBERS: dict[str, Function] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge", "floordiv"]
    },
    **{name: getattr(operator, name) for name in ("__and__", "__or__", "__xor__", "__contains__")},
    **dict.fromkeys(("Int", "IntImplicit"), torch.sym_int),
    **dict.fromkeys(("Float", "FloatImplicit"), torch.sym_float),
    **{name: _changing(name) for name in ("append", "extend", "insert", "pop", "clear", "reverse", "update")},
    "Bool": lambda number: number != 0,
    "__not__": negated,
    "__getitem__": operator.getitem,
    "__range_length": _range_length,
    "__derive_index": lambda index, start, step: start + index * step,
    "_set_item": _changing("__setitem__"),
    "Delete": operator.delitem,
    "add_": operator.iadd,
    "eq": _equal,
    "ne": lambda a, b: negated(_equal(a, b)),
    "div": operator.truediv,
    "remainder": operator.mod,
    "pow": _power,
    "sqrt": lambda number: torch.sym_sqrt(torch.sym_float(number)),
    "floor": math.floor,
    "ceil": math.ceil,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "sum": sum,
    "len": len,
    "list": list,
    "copy": lambda container: container.copy(),
    "slice": _slice,
    "dict": dict,
    "keys": lambda mapping: list(mapping),
    "values": lambda mapping: list(mapping.values()),
    "items": lambda mapping: list(mapping.items()),
    "get": lambda mapping, key, default=None: mapping.get(key, default),
    "tensor": _tensor,
    "as_tensor": _tensor,
    "warn": lambda *_: None,
}
"""By an operator's name, for calls whose first argument is not a tensor."""


def _interpolate(x: torch.Tensor, size: Any, scale: Any, *options: Any) -> torch.Tensor:
    return torch.nn.functional.interpolate(x, size, scale, *options)


def _size(x: torch.Tensor, axis: int | None = None) -> Any:
    return list(x.shape) if axis is None else x.shape[axis]


ON_TENSORS: dict[str, Function] = {
    **dict.fromkeys(("size", "sym_size", "shape"), _size),
    **dict.fromkeys(("item", "ScalarImplicit"), lambda x: x.item()),
    **dict.fromkeys(("Int", "IntImplicit"), lambda x: torch.sym_int(x.item())),
    **dict.fromkeys(("Float", "FloatImplicit"), lambda x: torch.sym_float(x.item())),
    **dict.fromkeys(("Bool", "is_nonzero"), lambda x: x.reshape(()).bool()),
    **{name: operator.attrgetter(name) for name in ["device", "is_cuda", "is_cpu", "is_nested", "requires_grad"]},
    **{name: operator.methodcaller(name) for name in ["dim", "numel", "is_floating_point", "is_complex"]},
    "len": lambda x: x.shape[0],
    "dtype": lambda x: dtype_code(x.dtype),
    "data": lambda x: x.detach(),
    "__interpolate": _interpolate,
    # Its last four arguments only choose a kernel.
    "_convolution": lambda *arguments: torch.convolution(*arguments[:9]),
}
"""By an operator's name, for calls whose first argument is a tensor."""

_ON_TRACED_SIZES: dict[str, Function] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
}


def traced_size(name: str, arguments: list[Any]) -> Any:
    """`torch.jit.trace` keeps sizes in tensors. This is the integer that such an operator gives, or None."""
    if name == "div" and arguments[2:] == ["floor"]:
        name, arguments = "floor_divide", arguments[:2]
    if name == "div" and arguments[2:] == ["trunc"] and all(type(x) in (int, torch.SymInt) for x in arguments[:2]):
        is_natural = is_surely(arguments[0] >= 0) and is_surely(arguments[1] > 0)
        return arguments[0] // arguments[1] if is_natural else None
    if name in _ON_TRACED_SIZES and all(type(x) in (int, torch.SymInt) for x in arguments):
        return _ON_TRACED_SIZES[name](*arguments)
    return None
