"""Rules that make a graph smaller and leave every bit of its results as it was."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from truefuse.ir import DType, Node, Op, Size, Value, primitives, scalar, sym
from truefuse.passes.rewrite import Facts, is_fn, number, rule


@rule(Op.RESHAPE)
def merge_reshapes(node: Node, facts: Facts) -> Value | None:
    (x,) = node.inputs
    if (fill := number(x)) is not None:
        return primitives.full(node.output.shape, fill, x.dtype)
    return primitives.reshape(x.node.inputs[0], node.output.shape) if x.node.op is Op.RESHAPE else None


@rule(Op.TRANSPOSE)
def merge_transposes(node: Node, facts: Facts) -> Value | None:
    (x,) = node.inputs
    moved = [axis for axis in node["perm"] if x.shape[axis] != 1]
    if moved == sorted(moved) or number(x) is not None:
        return primitives.reshape(x, node.output.shape)
    if x.node.op is Op.TRANSPOSE:
        return primitives.transpose(x.node.inputs[0], [x.node["perm"][axis] for axis in node["perm"]])
    return None


@rule(Op.VIEW)
def merge_views(node: Node, facts: Facts) -> Value | None:
    (x,), shape = node.inputs, node.output.shape
    if node["fill"] is not None:
        return None
    if (fill := number(x)) is not None:
        return primitives.full(shape, fill, x.dtype)
    if x.node.op is Op.VIEW:
        at = primitives.index_at(x.node["at"], x.shape, node["at"])
        return primitives.view(x.node.inputs[0], shape, lambda *_: at, x.node["fill"])
    # Fusion can see through a reshape in both directions, and through a view in one.
    same = x.size == node.output.size and sym.flatten(node["at"], x.shape) == sym.flatten(
        primitives.axis_indices(shape), shape
    )
    return primitives.reshape(x, shape) if same else None


@rule(Op.VIEW)
def read_one_part(node: Node, facts: Facts) -> Value | None:
    """A view that stays inside one part of a concatenation reads that part."""
    between = [node.inputs[0].node]
    while between[-1].op in (Op.RESHAPE, Op.TRANSPOSE):
        between.append(between[-1].inputs[0].node)
    if (joined := between.pop()).op is not Op.CONCAT or node["fill"] is not None:
        return None
    at = list(functools.reduce(lambda at, step: primitives.operand_index(step, at), between, node["at"]))
    for part in joined.inputs:
        if sym.in_range(at[joined["axis"]], part.shape[joined["axis"]]):
            return primitives.view(part, node.output.shape, lambda *_: at)
        at[joined["axis"]] -= part.shape[joined["axis"]]
    return None


@rule(Op.ELEMENTWISE)
def fold_numbers(node: Node, facts: Facts) -> Value | None:
    numbers, result = [number(x) for x in node.inputs], node.output
    if None not in numbers and node["fn"] != "bitcast":
        operands = (np.array(n, x.dtype.numpy) for n, x in zip(numbers, node.inputs))
        return primitives.full(result.shape, scalar.apply(node["fn"], result.dtype, *operands).item(), result.dtype)
    if node["fn"] == "where" and numbers[0] is not None:
        return node.inputs[1 if numbers[0] else 2]
    # Adding a float zero is not here: it turns -0.0 into 0.0.
    neutral = {"mul": 1, "div": 1, "add": None if result.dtype.is_float else 0}.get(node["fn"])
    if result.dtype is DType.BOOL and node["fn"] in ("and", "or"):
        neutral = node["fn"] == "and"
    if neutral is not None and numbers[1] == neutral:
        return node.inputs[0]
    return node.inputs[1] if neutral is not None and numbers[0] == neutral and node["fn"] != "div" else None


@rule(Op.ELEMENTWISE)
def skip_exact_casts(node: Node, facts: Facts) -> Value | None:
    if not (node["fn"] == "cast" and is_fn(middle := node.inputs[0], "cast")):
        return None
    first = middle.node.inputs[0]
    widened = first.dtype.is_float and middle.dtype.is_float and middle.dtype.itemsize > first.dtype.itemsize
    return primitives.cast(first, node.output.dtype) if widened or first.dtype is DType.BOOL else None


@rule(Op.ELEMENTWISE)
def undo_bitcasts(node: Node, facts: Facts) -> Value | None:
    if node["fn"] == "bitcast" and is_fn(bits := node.inputs[0], "bitcast"):
        return primitives.bitcast(bits.node.inputs[0], node.output.dtype)
    return None


@rule(Op.ELEMENTWISE)
def compute_before_broadcast(node: Node, facts: Facts) -> Value | None:
    """Along an axis on which no operand varies, the work is done once."""
    shape = node.output.shape
    if not all(x.node.op in (Op.VIEW, Op.FULL, Op.IOTA) for x in node.inputs):
        return None
    formulas = (x.node.attrs.get("at", ()) for x in node.inputs)
    moving = sym.variables(*(part for at in formulas for part in (at if isinstance(at, tuple) else [at])))
    small = tuple(size if i in moving else 1 for i, size in zip(primitives.axis_indices(shape), shape))
    if small == shape:
        return None

    def shrunk(x: Value) -> Value:
        if x.node.op is Op.VIEW:
            return _with_shape(x, small)
        if x.node.op is Op.IOTA:
            return primitives.iota(small, lambda *_: x.node["at"])
        return primitives.full(small, x.node["value"], x.dtype)

    operands = [shrunk(x) for x in node.inputs]
    if node["fn"] in ("cast", "bitcast"):
        result = getattr(primitives, node["fn"])(operands[0], node.output.dtype)
    else:
        result = primitives.elementwise(node["fn"], *operands)
    return primitives.broadcast_to(result, shape)


@rule(Op.CONCAT)
def flatten_concats(node: Node, facts: Facts) -> Value | None:
    axis = node["axis"]
    nested = [x.node.inputs if x.node.op is Op.CONCAT and x.node["axis"] == axis else (x,) for x in node.inputs]
    parts = [part for group in nested for part in group]
    # A tensor that grows by one part at a time would otherwise be copied in ever more pieces.
    return primitives.concat(parts, axis) if len(node.inputs) < len(parts) <= 8 else None


@rule(Op.CONV)
def pad_inside_conv(node: Node, facts: Facts) -> Value | None:
    x, weight = node.inputs
    if x.node.op is not Op.VIEW or repr(x.node["fill"]) != "0.0" or x.node.inputs[0].ndim != x.ndim:
        return None
    source = x.node.inputs[0]
    before = [i - at for i, at in zip(primitives.axis_indices(x.shape), x.node["at"])]
    after = [size - inner - low for size, inner, low in zip(x.shape, source.shape, before)]
    widths = list(zip(before, after))
    if widths[:2] != [(0, 0)] * 2 or not all(isinstance(n, int) and n >= 0 for n in before + after):
        return None
    padding = [(a + c, b + d) for (a, b), (c, d) in zip(node["padding"], widths[2:])]
    return primitives.reconvolve(node, source, weight, padding=padding)


@rule(Op.CHECK)
def drop_passing_checks(node: Node, facts: Facts) -> bool | None:
    holds = facts.literal(node.inputs[0])
    return True if holds is not None and holds.all() else None


@rule(Op.CHECK)
def check_before_broadcast(node: Node, facts: Facts) -> bool | None:
    """An index that is repeated along a row is checked once. A row that may be empty would leave it unchecked."""
    (condition,) = node.inputs
    once = unrepeated(condition)
    if once.shape == condition.shape or not all(
        a == b or sym.always_le(1, b) for a, b in zip(once.shape, condition.shape)
    ):
        return None
    primitives.check(once, node["message"])
    return True


def unrepeated(x: Value) -> Value:
    """`x` with size 1 along the axes on which it only repeats itself."""
    if x.node.op is not Op.VIEW:
        return x
    moving = sym.variables(*x.node["at"])
    shape = [size if i in moving else 1 for i, size in zip(primitives.axis_indices(x.shape), x.shape)]
    return _with_shape(x, shape)


def _with_shape(view: Value, shape: Sequence[Size]) -> Value:
    """The view over a shape that differs only in axes that its formula ignores."""
    return primitives.view(view.node.inputs[0], shape, lambda *_: view.node["at"], view.node["fill"])


RULES = (
    merge_reshapes,
    merge_transposes,
    merge_views,
    read_one_part,
    fold_numbers,
    skip_exact_casts,
    compute_before_broadcast,
    flatten_concats,
    pad_inside_conv,
    drop_passing_checks,
    check_before_broadcast,
)
