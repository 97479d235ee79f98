"""Writes reductions as vector code."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from truefuse.backends.cpu.codegen import lanes, syntax
from truefuse.backends.cpu.codegen.lanes import NATIVE
from truefuse.backends.cpu.codegen.syntax import ctype
from truefuse.backends.cpu.codegen.vector_syntax import combiner, identity, operation
from truefuse.backends.cpu.codegen.writer import SHORT_SUM, Writer
from truefuse.ir import DType, Var, scalar, sym
from truefuse.schedule import body
from truefuse.schedule.body import Apply, Fold, Scalar
from truefuse.schedule.kernel import Store

InLanes = Callable[[Scalar, DType], str]
"""Gives a node as a vector of that type."""

F32, BOOL = DType.F32, DType.BOOL
_ADDITION_LATENCY, _MANY_TERMS = 6, 16
"""The first is in operations that a core can do meanwhile."""


def write_folds(
    writer: Writer,
    vector: InLanes,
    folds: Sequence[Fold],
    beside: Sequence[Store],
    outer: Var | None,
    along: Var | None,
) -> list[str]:
    """Either an `outer` loop runs along the lanes, and each has its own totals, or the folds' loop `along` does."""
    over = folds[0].over
    terms = math.prod(sym.bounds(var.extent)[1] / (writer.width if var is along else 1) for var in over)
    long = [fold.dtype is F32 and fold.combine == "add" and terms > SHORT_SUM for fold in folds]
    totals = [_start(writer, fold, is_long) for fold, is_long in zip(folds, long)]
    has_turns = _waits_for_additions(folds, beside, along if outer is None else outer, writer.width)
    turns = writer.define("vturns", "{0}", "others") if has_turns and not long[0] else ""
    with writer.nest(over, along):
        live = "" if along is None else next(x.live for x in reversed(writer.blocks) if x.along is along)
        for fold, total, is_long in zip(folds, totals, long):
            _add_term(writer, vector, fold, f"{total}.recent" if is_long else total, live)
            if is_long:
                writer.line(f"vsum_step(&{total}, {has_turns:d});")
            elif turns:
                writer.line(f"vtake_turns(&{total}, &{turns});")
        for store in beside:
            writer.store(store)
    if turns:
        writer.line(f"{totals[0]} = vturns_sum({totals[0]}, {turns});")
    totals = [
        writer.define("vf32", f"vsum_result({x}, {has_turns:d})") if is_long else _whole(writer, x, fold.dtype)
        for fold, x, is_long in zip(folds, totals, long)
    ]
    if outer is None and [(fold.combine, fold.dtype) for fold in folds] == [("add", F32)] * 4:
        sums = writer.define("vf32", f"vsum_fours((vfour){{{{{', '.join(totals)}}}}})")
        return [writer.define("f32", f"{sums}[{i}]") for i in range(4)]
    return totals if outer is not None else [_across(writer, fold, total) for fold, total in zip(folds, totals)]


def _start(writer: Writer, fold: Fold, is_long: bool) -> str:
    if is_long:
        return writer.define("vsum", "{0}", fold.combine)
    start = identity(fold.combine, dtype := fold.dtype)
    if dtype.itemsize == 8:
        return writer.define(f"halves_{dtype}", f"vsplit_{dtype}({start})", fold.combine)
    return writer.define(f"v{ctype(dtype)}", start, fold.combine)


def _whole(writer: Writer, total: str, dtype: DType) -> str:
    return writer.define(f"v{dtype}", f"vjoin_{dtype}({total})") if dtype.itemsize == 8 else total


def _add_term(writer: Writer, vector: InLanes, fold: Fold, kept: str, live: str) -> None:
    dtype, term, total = fold.dtype, fold.body, _whole(writer, kept, fold.dtype)
    if fold.combine == "add" and dtype is F32 and isinstance(term, Apply) and term.fn == "mul":
        updated = f"vfma({vector(term.args[0], F32)}, {vector(term.args[1], F32)}, {total})"
    else:
        updated = operation(fold.combine, dtype, [vector(term, dtype), total])
    if live:
        updated = operation("where", dtype, [live, f"({updated})", total])
    writer.line(f"{kept} = vsplit_{dtype}({updated});" if dtype.itemsize == 8 else f"{kept} = {updated};")


def _across(writer: Writer, fold: Fold, total: str) -> str:
    if fold.dtype is BOOL:
        return writer.define("boolean", f"vall({total})" if fold.combine == "min" else f"vlanes_on({total}) != 0")
    if fold.dtype in NATIVE:
        return writer.define(ctype(fold.dtype), f"ACROSS({combiner(fold.combine, fold.dtype)}, {total})[0]")
    result = writer.define(ctype(fold.dtype), syntax.literal(scalar.identity(fold.combine, fold.dtype), fold.dtype))
    combined = syntax.operation(fold.combine, fold.dtype, [result, f"{total}[lane]"], fold.dtype)
    writer.line(f"EACH_LANE {result} = {combined};")
    return result


def _waits_for_additions(folds: Sequence[Fold], beside: Sequence[Store], along: Var | None, width: int) -> bool:
    """Whether a loop is one sum of many terms, each of which takes less time to make than an addition's latency."""
    fold = folds[0]
    if len(folds) > 1 or beside or along is None or (fold.dtype, fold.combine) != (F32, "add"):
        return False
    work = sum(lanes.cost(node, along, width) for node in body.walk(fold.body) if along in node.vars)
    return work <= _ADDITION_LATENCY and math.prod(lanes.trips(var, along, width) for var in fold.over) >= _MANY_TERMS
