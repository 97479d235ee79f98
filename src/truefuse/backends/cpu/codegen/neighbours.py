"""Gathers of two neighbouring elements, as in linear interpolation, which one wide load for each lane can serve."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from truefuse.ir import DType, Size, sym
from truefuse.schedule import body
from truefuse.schedule.body import Apply, Arg, Indirect, Load, Rewriter, Scalar, apply, const
from truefuse.schedule.kernel import Loops


@dataclass(frozen=True)
class _Guarded:
    """`node` keeps the element `rest + column` only where `column` is `wanted`. Elsewhere `column` is zero."""

    node: Apply
    arg: Arg
    rest: Size
    column: Indirect
    wanted: Scalar


def paired(kernel: Loops) -> Loops:
    """The kernel with each guarded gather of `i` and `i + 1` choosing from two elements that are always adjacent."""
    found = {(x.arg, x.rest, x.wanted): x for node in kernel.nodes for x in _guarded(node)}
    replaced: dict[Scalar, Scalar] = {}
    for left in found.values():
        one = const(1, left.wanted.dtype)
        right = found.get((left.arg, left.rest, apply("add", left.wanted, one)))
        if not right or left.node in replaced or right.node in replaced:
            continue
        # The higher column is wanted, unless both are zero. So only the second element of a row may not exist.
        if not sym.in_range(left.rest + 1, left.arg.size) or (last := max(left.column.hi, right.column.hi)) < 1:
            continue
        first = apply("sub", apply("max", apply("max", left.column.position, right.column.position), one), one)
        low, high = (Load(left.arg, left.rest + body.indirect(first, last - 1) + i, body.TRUE) for i in (0, 1))
        for side in (left, right):
            condition, _, fill = side.node.args
            element = apply("where", apply("eq", side.column.position, first), low, high)
            replaced[side.node] = apply("where", condition, element, fill)
    return kernel.rewritten(Rewriter(visit=lambda x: replaced.get(x, x))) if replaced else kernel


def runs(kernel: Loops) -> dict[Load, tuple[int, int]]:
    """The gathers that make pairs and the other loads that make fours, in the form of `VectorWriter.runs`."""
    found: dict[Load, tuple[int, int]] = {}
    loads = dict.fromkeys(x for x in kernel.nodes if isinstance(x, Load) and x.arg.dtype is DType.F32)
    for low in sorted((x for x in loads if x.mask is body.TRUE), key=lambda x: sym.constant_term(x.offset)):
        count = 2 if body.is_indirect(low.offset) else 4
        run = [Load(low.arg, low.offset + i, body.TRUE) for i in range(count)]
        if all(x in loads and x not in found for x in run):
            found.update((x, (count, i)) for i, x in enumerate(run))
    return found


def _guarded(node: Scalar) -> Iterator[_Guarded]:
    if not isinstance(node, Apply) or node.fn != "where":
        return
    condition, load, _ = node.args
    if not isinstance(load, Load) or load.arg.dtype is not DType.F32 or load.mask is not body.TRUE:
        return
    for atoms, factor in sym.terms(load.offset):
        if factor == 1 and len(atoms) == 1 and isinstance(column := atoms[0], Indirect):
            choice = column.position
            if not isinstance(choice, Apply) or choice.fn != "where" or choice.args[2] is not const(0, choice.dtype):
                continue
            if set(body.conjuncts(choice.args[0])) <= set(body.conjuncts(condition)):
                yield _Guarded(node, load.arg, load.offset - column, column, choice.args[1])
