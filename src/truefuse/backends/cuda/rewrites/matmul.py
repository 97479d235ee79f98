"""Rewrites for matmuls: split-K that a norm finishes, and operands that lie as the tensor cores want them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from truefuse import ops
from truefuse.backends.cuda.rewrites.alignment import is_dense_float, missing_zeros, with_zeros
from truefuse.backends.cuda.target import Gpu
from truefuse.ir import DType, Graph, Node, Op, Value, primitives, sym
from truefuse.ir.quantized import unpacking
from truefuse.passes.rewrite import Facts, Rule, rule
from truefuse.schedule.roots import base_of
from truefuse.schedule.scheduler import lies_apart

_SHORTEST_SUM_BYTES, _STEP_BYTES = 4096, 128
_MOST_RESULTS_EACH = 1600
_LONGEST_ROW = 4096
_FARTHEST_NORM = 12


def split_k_into_norms(graph: Graph, gpu: Gpu) -> Rule:
    """Splits the sum of a matmul that cannot fill the card, where the norm that follows can add up the partial sums.

    Split-K inside the template makes its blocks wait for one another. This costs only the partial sums' traffic.
    """
    users = graph.users()

    def split_sum(node: Node, facts: Facts) -> Value | None:
        (a, b), shape = node.inputs, node.output.shape
        if b.ndim != 2 or not facts.is_constant(b) or facts.is_constant(a) or not is_dense_float(node):
            return None
        (depth, columns), rows = map(sym.hint, b.shape), sym.product(shape[:-1])
        if sym.hint(rows) < 2 or columns > _LONGEST_ROW or unpacking(b):
            return None
        count = _best_split(sym.hint(node.output.size), depth * a.dtype.itemsize, gpu)
        if count == 1 or not _meets_a_norm(facts.original.output, users):
            return None
        step = depth // count
        left = ops.swapaxes(primitives.reshape(a, (rows, count, step)), 0, 1)
        partial = primitives.matmul(left, primitives.view(b, (count, step, columns), lambda i, k, n: (i * step + k, n)))
        return primitives.reshape(primitives.reduce(partial, "add", [0]), shape)

    return Rule(Op.MATMUL, split_sum)


def _meets_a_norm(product: Value, users: Mapping[Value, Sequence[Node]]) -> bool:
    """Whether elementwise work leads from `product` to a reduction along its rows."""
    frontier = {product}
    for _ in range(_FARTHEST_NORM):
        nodes = [node for value in frontier for node in users[value] if node.outputs]
        if any(node.op is Op.REDUCE and node["axes"] == (node.inputs[0].ndim - 1,) for node in nodes):
            return True
        steps = (node.output for node in nodes if node.op in (Op.ELEMENTWISE, Op.RESHAPE))
        frontier = {value for value in steps if value.shape[-1:] == product.shape[-1:]}
    return False


def _best_split(results: int, depth_bytes: int, gpu: Gpu) -> int:
    """On an H200 only long sums with few results gained, and more than four splits cost the norm what they saved."""
    if depth_bytes < _SHORTEST_SUM_BYTES or results > _MOST_RESULTS_EACH * gpu.processors:
        return 1
    return next(count for count in (4, 3, 2, 1) if depth_bytes % (count * _STEP_BYTES) == 0 or count == 1)


@rule(Op.MATMUL)
def pad_depth(node: Node, facts: Facts) -> Value | None:
    a, b = node.inputs
    if not is_dense_float(node) or not facts.is_constant(b) or sym.hint(a.shape[-1] * b.shape[-1]) < 1 << 14:
        return None
    extra = missing_zeros(a.shape[-1], a)
    return node.clone([with_zeros(a, a.ndim - 1, extra), with_zeros(b, b.ndim - 2, extra)]).output if extra else None


def store_depth_last(graph: Graph, node: Node, facts: Facts) -> Value | None:
    """The tensor cores take float32 only along the summed axis, and turning each tile costs far more than one copy."""
    a, b = node.inputs
    rows, columns, depth = (sym.hint(size) for size in (a.shape[-2], b.shape[-1], a.shape[-1]))
    if a.dtype is not DType.F32 or min(rows, columns) < 256 or sym.hint(node.output.size) * depth < 1 << 28:
        return None
    if base_of(a).node.op is Op.INPUT and lies_apart(graph, a, -1):
        a = primitives.copy(a)
    if not facts.is_constant(b) and lies_apart(graph, b, -2):
        b = ops.swapaxes(primitives.copy(ops.swapaxes(b, -1, -2)), -1, -2)
    return None if (a, b) == node.inputs else node.clone([a, b]).output
