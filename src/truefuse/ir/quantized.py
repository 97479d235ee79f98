"""Recognises quantised tensors by how they are computed, whichever tool wrote the arithmetic."""

from __future__ import annotations

from truefuse.ir import DType, sym
from truefuse.ir.graph import VIEW_OPS, Node, Op, Value

LAYER_OPS = (Op.MATMUL, Op.CONV, Op.GATHER)
"""Those whose weight may be quantised."""
_SMALLEST_PACKED = 1 << 12
"""A weight of fewer elements is unpacked once, at build time."""
_MOST_STEPS = 48
_SHARE = 8
"""What has under one element for this many of a weight's, as its scales do, is no part of the unpacking."""


def weight_position(layer: Node) -> int:
    return 0 if layer.op is Op.GATHER else 1


def unpacking(weight: Value) -> list[Value]:
    """If `weight` is made, element by element, from stored levels that take less room: the values on the way."""
    size, steps, leaves = sym.hint(weight.size), dict[Value, None](), set[Value]()
    if size < _SMALLEST_PACKED or not sym.is_static(weight.size):
        return []
    pending = [weight]
    while pending and len(steps) <= _MOST_STEPS:
        value = pending.pop()
        is_step = value.node.op in (Op.ELEMENTWISE, Op.GATHER, *VIEW_OPS) and not is_rounded(value)
        if is_step and sym.hint(value.size) * _SHARE >= size:
            pending += () if value in steps else value.node.inputs
            steps[value] = None
        elif value.node.op not in (Op.FULL, Op.IOTA):
            leaves.add(value)
    if pending or not leaves or 4 * sum(map(_bytes, leaves)) > 3 * _bytes(weight):
        return []
    levels = max(leaves, key=_bytes)
    return list(steps) if _is_stored(levels) and sym.hint(levels.size) * 2 * _SHARE >= size else []


def _is_stored(levels: Value) -> bool:
    if levels.node.op is Op.CONCAT:
        return all(map(_is_stored, levels.node.inputs))
    is_narrow = levels.dtype.is_integer or levels.dtype.is_float8
    return (is_narrow and levels.node.op in (Op.PARAMETER, Op.CONSTANT)) or is_rounded(levels)


def is_rounded(value: Value) -> bool:
    """Whether `value` is 8-bit levels that are made from floats. A weight's are made once, at build time."""
    is_level = value.dtype in (DType.I8, DType.U8) or value.dtype.is_float8
    source = value.node.inputs[0].dtype if value.node.attrs.get("fn") == "cast" else DType.BOOL
    return is_level and source.is_float and not source.is_float8


def is_widening(node: Node) -> bool:
    return node.attrs.get("fn") == "cast" and node.output.dtype.itemsize > node.inputs[0].dtype.itemsize


def is_dequantized(value: Value) -> bool:
    return level_type(value) is not None


def level_type(value: Value) -> DType | None:
    """If `value` is 8-bit levels, perhaps less a zero point and times a scale: their type."""
    for _ in range(_MOST_STEPS):
        if value.dtype.itemsize == 1:
            return None if value.dtype is DType.BOOL else value.dtype
        if value.node.op not in VIEW_OPS and value.node.attrs.get("fn") not in ("cast", "sub", "mul"):
            break
        value = value.node.inputs[0]
    return None


def _bytes(value: Value) -> int:
    return sym.hint(value.size) * value.dtype.itemsize
