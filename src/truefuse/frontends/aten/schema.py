"""Reading operator schemas: arguments by name, and the plain operator behind an in-place, `out=` or `_copy` one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truefuse.torch_internals.operators import OpOverload, dtype_of_code, schema_of, short_name

PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking", "requires_grad"})


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    default: Any
    keyword: bool
    length: int | None
    is_out: bool
    written: bool

    @property
    def takes_sizes(self) -> bool:
        return self.type.replace("Optional[", "").replace("List[", "").startswith(("int", "SymInt"))


@functools.cache
def parameters(op: OpOverload) -> tuple[Parameter, ...]:
    found = []
    argument: Any
    for argument in schema_of(op).arguments:
        kind, default = str(argument.real_type), argument.default_value
        if "ScalarType" in kind and isinstance(default, int):
            default = dtype_of_code(default)
        written = argument.alias_info is not None and argument.alias_info.is_write
        found.append(Parameter(argument.name, kind, default, argument.kwarg_only, argument.N, argument.is_out, written))
    return tuple(found)


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the schema's order."""
    bound = {}
    for position, parameter in enumerate(parameters(op)):
        given = args[position] if position < len(args) else kwargs.get(parameter.name, parameter.default)
        if "List[" in parameter.type and parameter.length and isinstance(given, int | torch.SymInt):
            given = [given] * parameter.length
        bound[parameter.name] = given
    return bound


def unbind(op: OpOverload, bound: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Arguments by name as a call takes them."""
    args = [bound[p.name] for p in parameters(op) if not p.keyword]
    return args, {p.name: bound[p.name] for p in parameters(op) if p.keyword}


def rebind(op: OpOverload, bound: Mapping[str, Any], variant: OpOverload) -> dict[str, Any]:
    """The same arguments for `op`'s functional variant, which may give other names to the positional ones."""
    return bind(variant, [bound[p.name] for p in parameters(op) if not p.keyword], bound)


def each(function: Callable[[Any], Any], tree: Any) -> Any:
    """Maps the leaves of nested lists, tuples and dicts. Tuples become lists."""
    if isinstance(tree, list | tuple):
        return [each(function, part) for part in tree]
    if isinstance(tree, dict):
        return {name: each(function, part) for name, part in tree.items()}
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    each(found.append, tree)
    return found


@functools.cache
def returns_view(op: OpOverload) -> bool:
    """Whether the schema lets a result share memory with the first argument."""
    first = schema_of(op).arguments[0].alias_info if schema_of(op).arguments else None
    return first is not None and not first.is_write and bool(schema_of(op).returns)


@functools.cache
def destinations(op: OpOverload) -> tuple[str, ...]:
    """The arguments that an in-place or `out=` operator puts its results in."""
    if outs := tuple(p.name for p in parameters(op) if p.is_out):
        return outs
    in_place = short_name(op).endswith("_") and any(p.written for p in parameters(op)[:1])
    return (parameters(op)[0].name,) if in_place else ()


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """The operator that computes the same results, and returns them in the usual way."""
    name = short_name(op)
    if torch.Tag.view_copy in op.tags:
        name = name.removesuffix("_copy")
    elif not destinations(op):
        return None
    elif not any(p.is_out for p in parameters(op)):
        name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    wanted = [p for p in parameters(op) if not p.is_out]
    optional = {*PLACEMENT, "dtype"} - {p.name for p in wanted}
    for packet in (getattr(getattr(torch.ops, op.namespace), name + end, None) for end in ("_functional", "")):
        for variant in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
            kept = [p.type for p in parameters(variant) if not (p.keyword and p.name in optional)]
            if kept == [p.type for p in wanted] and not destinations(variant):
                return variant
    return None
