"""Remembers the arithmetic on sizes that PyTorch's own code does for each tensor, which is the same in every layer."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

from truefuse.torch_internals.patches.scoped import patched

_OPERATIONS = ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge", "sym_max", "sym_and", "sym_or")
"""Their results depend on their operands alone, and they make no guard."""


@contextlib.contextmanager
def remembered_sizes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _OPERATIONS:
            stack.enter_context(patched(SymNode, name, _remembering(getattr(SymNode, name))))
        yield


def _remembering(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    known: dict[tuple[Any, ...], dict[str, Any]] = {}

    def remembered(a: Any, b: Any) -> Any:
        if not (_is_plain(a) and _is_plain(b)) or get_proxy_mode():
            return operation(a, b)
        key = (a.shape_env, a._expr, b._expr)
        if (fields := known.get(key)) is None:
            fields = known[key] = vars(operation(a, b))
        # A tracer tells nodes apart by their identity.
        vars(result := SymNode.__new__(SymNode)).update(fields)
        return result

    return remembered


def _is_plain(node: Any) -> bool:
    """A whole number or a truth that follows from the inputs' sizes."""
    return type(node) is SymNode and node.pytype is not float and node._hint is not None and not node.fx_node
