"""Joins the weights of sibling layers. Quantised ones stay so: their levels are joined, and their scales."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from truefuse import ops
from truefuse.ir import Op, Shape, Size, Value, primitives, sym
from truefuse.ir.graph import emit
from truefuse.ir.quantized import is_widening, unpacking
from truefuse.ops.shape import replaced

Recipe = Callable[[Callable[[Value], Value]], Value]
"""Makes the joined tensor, given what each old value has become."""


def joining(weights: Sequence[Value], axis: int) -> Recipe | None:
    """None if they are unpacked in different ways. It makes no nodes."""
    steps = [frozenset(unpacking(x)) for x in weights]
    if not any(steps):
        return functools.partial(_concatenated, weights, axis)
    return _recipe(weights, axis % weights[0].ndim, frozenset().union(*steps)) if all(steps) else None


def _concatenated(parts: Sequence[Value], axis: int, new: Callable[[Value], Value]) -> Value:
    return ops.concat(list(map(new, parts)), axis)


def _recipe(parts: Sequence[Value], axis: int, steps: frozenset[Value]) -> Recipe | None:
    first, shape = parts[0].node, replaced(parts[0].shape, axis, sym.total(x.shape[axis] for x in parts))
    if any((x.dtype, replaced(x.shape, axis, shape[axis])) != (parts[0].dtype, shape) for x in parts):
        return None
    is_formula = first.op in (Op.FULL, Op.IOTA) or (first.op is Op.VIEW and first["fill"] is None)
    # Scales of 16 bits stay so.
    is_widened = all(is_widening(x.node) for x in parts) and len({x.node.inputs[0].dtype for x in parts}) == 1
    if not (is_formula or is_widened or parts[0] in steps):
        return functools.partial(_concatenated, parts, axis)
    if any(x.node.op is not first.op for x in parts):
        return None
    if first.op in (Op.VIEW, Op.IOTA):
        return _indexed(parts, axis, shape, steps)
    if any(x.node.attrs != first.attrs for x in parts):
        return None
    if (inner := _operand_axis(parts, axis)) is None:
        return None
    operands = [_recipe(each, inner, steps) for each in zip(*(x.node.inputs for x in parts))]
    if None in operands:
        return None
    return lambda new: emit(first.op, [x(new) for x in operands if x], [(parts[0].dtype, shape)], **first.attrs).output


def _operand_axis(parts: Sequence[Value], axis: int) -> int | None:
    node = parts[0].node
    if node.op is Op.TRANSPOSE:
        return int(node["perm"][axis])
    if node.op is Op.RESHAPE:
        return 0 if axis == 0 and all(x.shape[:1] == x.node.inputs[0].shape[:1] for x in parts) else None
    return axis if node.op in (Op.ELEMENTWISE, Op.FULL) else None


def _indexed(parts: Sequence[Value], axis: int, shape: Shape, steps: frozenset[Value]) -> Recipe | None:
    """For views and iotas whose formulas are the same but for the length of `axis`."""
    index, is_iota = primitives.axis_indices(shape), parts[0].node.op is Op.IOTA
    formulas = {primitives.index_at((x.node["at"],) if is_iota else x.node["at"], x.shape, index) for x in parts}
    if len(formulas) > 1 or any(x.node.attrs.get("fill") is not None for x in parts):
        return None
    (at,) = formulas
    moving = [i for i, x in enumerate(at) if index[axis] in sym.variables(x)]
    if is_iota:
        return None if moving else lambda _: primitives.iota(shape, lambda *_: at[0])
    operands = [x.node.inputs[0] for x in parts]
    if not moving and len(set(operands)) == 1:
        return lambda new: primitives.view(new(operands[0]), shape, lambda *_: at)
    if not moving:

        def repeated(new: Callable[[Value], Value]) -> Value:
            rows = [ops.broadcast_to(new(y), (x.shape[axis], *y.shape)) for x, y in zip(parts, operands)]
            return primitives.view(ops.concat(rows, 0), shape, lambda *_: (index[axis], *at))

        return repeated if len({x.shape for x in operands}) == 1 else None
    lengths: list[Size] = [x.shape[moving[0]] for x in operands]
    if len(moving) > 1 or at[moving[0]] != index[axis] or lengths != [x.shape[axis] for x in parts]:
        return None
    inner = _recipe(operands, moving[0], steps)
    return inner and (lambda new: primitives.view(inner(new), shape, lambda *_: at))
