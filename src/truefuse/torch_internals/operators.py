"""Operators, their schemas and their kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "OperatorBase"]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def short_name(target: Any) -> str:
    """An operator's name without its namespace and overload, such as "add_". Any other target has an empty one."""
    return getattr(target, "_opname", "")


def dtype_code(dtype: torch.dtype) -> int:
    """The integer that stands for it in schemas and in TorchScript. An operator gives a dtype back in that form."""
    return int(torch.ops.aten.promote_types.default(dtype, dtype))


_DTYPES = {dtype_code(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


def dtype_of_code(code: int) -> torch.dtype:
    return _DTYPES[code]


def has_kernel(op: OpOverload, dispatch_key: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, dispatch_key)


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch runs `op` by calling other operators."""
    return has_kernel(op, _COMPOSITE.name)


def composite_kernel(op: OpOverload) -> Callable[..., Any]:
    """The function that calls those operators now. A tracer replaces it while it runs."""
    return op.py_kernels.get(_COMPOSITE) or functools.partial(op._op_dk, _COMPOSITE)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """`op` in terms of other operators."""
    return op.decompose if is_composite(op) else decomposition_table.get(op)
