"""Rewrites that suit a CPU."""

from __future__ import annotations

from truefuse import ops
from truefuse.ir import Node, Op, Value, primitives, sym
from truefuse.ir.graph import emit
from truefuse.passes.rewrite import Facts, rule

_THIN = 8
_LEAST_OUTPUTS = 1 << 14


@rule(Op.CONV)
def pad_thin_image(node: Node, facts: Facts) -> Value | None:
    """Stores an image of a few channels with its padding, so that a whole row of taps is one run of memory."""
    x, weight = node.inputs
    if sym.bounds(x.shape[1])[1] >= _THIN or node["groups"] > 1 or not x.dtype.is_float:
        return None
    if node["padding"][-1] == (0, 0) or node["dilation"][-1] > 1 or sym.hint(node.output.size) < _LEAST_OUTPUTS:
        return None
    padded = ops.pad(x, [(0, 0), (0, 0), *node["padding"]])
    # A cast to the same type is a copy, and a convolution finds its operands in memory.
    stored = emit(Op.ELEMENTWISE, [padded], [(x.dtype, padded.shape)], fn="cast").output
    return primitives.conv(stored, weight, node["stride"], [(0, 0)] * (x.ndim - 2), node["dilation"], 1)
