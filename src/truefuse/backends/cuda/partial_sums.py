"""Splits the sum of a matmul that cannot fill the card, where the norm that follows can add up the parts.

A split inside the template makes its blocks wait for one another. This one costs only the traffic of the parts.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from truefuse import ops
from truefuse.backends.cuda import tiling
from truefuse.backends.cuda.estimate import estimate
from truefuse.backends.cuda.gpu import Gpu
from truefuse.ir import DType, Graph, Node, Op, Value, primitives, sym
from truefuse.passes.rewrite import Facts, Rule
from truefuse.schedule import body
from truefuse.schedule.body import Arg, Load, Result
from truefuse.schedule.kernel import Contraction, Store
from truefuse.schedule.lowering import loop_vars

_SPLITS = (2, 3, 4, 6, 8)
_ROW_BYTES = 128
_LONGEST_ROW = 4096
_FARTHEST_NORM = 12
_READ_BYTES = 90
"""What one multiprocessor of the norm reads in a nanosecond."""
_LEAST_GAIN = 200


def leave_sums_to_norms(graph: Graph, gpu: Gpu) -> Rule:
    users = graph.users()

    def split_sum(node: Node, facts: Facts) -> Value | None:
        (a, b), shape = node.inputs, node.output.shape
        if b.ndim != 2 or not facts.is_constant(b) or facts.is_constant(a) or a.dtype.wide is not DType.F32:
            return None
        (depth, columns), rows = map(sym.hint, b.shape), sym.product(shape[:-1])
        if columns > _LONGEST_ROW or not _meets_a_norm(facts.original.output, users):
            return None
        if (count := best_split(sym.hint(rows), columns, depth, a.dtype, gpu)) == 1:
            return None
        left = ops.swapaxes(primitives.reshape(a, (rows, count, depth // count)), 0, 1)
        parts = primitives.matmul(left, primitives.reshape(b, (count, depth // count, columns)))
        return primitives.reshape(primitives.reduce(parts, "add", [0]), shape)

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


@functools.lru_cache(256)
def best_split(rows: int, columns: int, depth: int, dtype: DType, gpu: Gpu) -> int:
    whole = _product(1, rows, columns, depth, dtype)
    if not tiling.suits_tensor_cores(whole) or rows * columns > 64 * 128 * gpu.processors:
        return 1
    times = {1: _time(whole, gpu) - _LEAST_GAIN}
    for count in (count for count in _SPLITS if depth * dtype.itemsize % (count * _ROW_BYTES) == 0):
        reading = 4 * count * columns * -(-rows // gpu.processors) / _READ_BYTES
        times[count] = _time(_product(count, rows, columns, depth // count, dtype), gpu) + reading
    return min(times, key=times.__getitem__)


def _time(kernel: Contraction, gpu: Gpu) -> float:
    return estimate(kernel, gpu, tiling.candidates(kernel, gpu, tf32=True)[0])


def _product(count: int, rows: int, columns: int, depth: int, dtype: DType) -> Contraction:
    """`count` plain matmuls, which stand for the real one in the estimate."""
    part, m, n, k = sym.indices("i", (count, rows, columns, depth))
    a, b = Arg(0, dtype, count * rows * depth), Arg(1, dtype, count * columns * depth, constant=True)
    out, at = Arg(2, DType.F32, count * rows * columns), loop_vars((part, m, n))
    return Contraction(
        args=(a, b, out),
        stores=(Store(out, (part * rows + m) * columns + n, Result(DType.F32, at)),),
        batch=loop_vars([part]),
        m=loop_vars([m]),
        n=loop_vars([n]),
        k=loop_vars([k]),
        a=Load(a, (m * count + part) * depth + k, body.TRUE),
        b=Load(b, (part * columns + n) * depth + k, body.TRUE),
        dtype=dtype,
    )
