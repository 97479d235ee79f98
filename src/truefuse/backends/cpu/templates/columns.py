"""Reductions down the columns of a large tensor.

Following one column at a time would touch a new page at every step. So a piece is a wide strip of columns, whose totals
stay in scratch memory while it passes over a few rows at a time.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cpu.codegen import microkernel, restructure
from truefuse.backends.cpu.codegen.function import CFunction
from truefuse.backends.cpu.codegen.nest import cheapest_form
from truefuse.backends.cpu.codegen.vectors import VectorWriter
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.template import Template
from truefuse.ir import DType, Size, Var, scalar, sym
from truefuse.schedule import body
from truefuse.schedule.body import Fold, Load, Rewriter, Scalar, apply
from truefuse.schedule.kernel import Loops, Store, Vars, extent, typical_step

_ROWS = 8
"""At a time. Each is a stream for the prefetcher, and they may all fall in one set of the cache."""

_STRETCH = 256
"""Rows between visits to the float64 totals."""

NARROWEST, _WIDEST = 256, 2048
_FEWEST_ROWS, _FEWEST_COLUMNS = 32, 64
MOST_SHARING = 8
"""So many reductions of the same tensor share one pass over it."""


@dataclass(frozen=True)
class ColumnReduction(Template[Loops, Cpu, CFunction]):
    """`form` is the kernel as plain loops would run it, with `along` on the lanes."""

    along: Var
    form: Loops = dataclasses.field(repr=False)

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, cpu: Cpu, options: Options) -> list[Self]:
        if kernel.collides or not any(_large_loads(kernel, cpu)) or len(restructure.regions(kernel)) > 1:
            return []
        read = sym.variables(*(load.offset for _, load in _large_loads(kernel, cpu)))
        if sharing := [
            x for x in kernel.outer if x not in read and isinstance(x.extent, int) and x.extent <= MOST_SHARING
        ]:
            kernel = restructure.written_out(kernel, sharing[0])
        form, nest = cheapest_form(kernel, cpu)
        return [cls(nest.along, form)] if nest.along is not None and _suits(form, cpu, nest.along) else []

    def render(self, kernel: Loops, cpu: Cpu) -> CFunction:
        return _write(self.form, cpu, self.along)


def _large_loads(kernel: Loops, cpu: Cpu) -> Iterator[tuple[Fold, Load]]:
    """Where a fold reads a tensor that overflows the cache."""
    for fold in (node for node in kernel.nodes if isinstance(node, Fold)):
        for load in (node for node in body.walk(fold.body) if isinstance(node, Load)):
            if sym.hint(load.arg.size) * load.arg.dtype.itemsize > cpu.l2_bytes:
                yield fold, load


def _suits(kernel: Loops, cpu: Cpu, along: Var) -> bool:
    """Whether the folds, with `along` on the lanes, all step through rows that lie far apart."""
    folds = [node for node in kernel.nodes if isinstance(node, Fold)]
    if (
        not folds
        or sym.hint(along.extent) < _FEWEST_COLUMNS
        or not all(_is_column(fold, kernel, along) for fold in folds)
    ):
        return False
    return any(
        typical_step(load.offset, along) == 1 and typical_step(load.offset, fold.over[-1]) >= _FEWEST_COLUMNS
        for fold, load in _large_loads(kernel, cpu)
    )


def _is_column(fold: Fold, kernel: Loops, along: Var) -> bool:
    at_each_point = along in fold.vars and all(var.is_symbol or var in kernel.outer for var in fold.vars)
    return at_each_point and sym.hint(fold.over[-1].extent) >= _FEWEST_ROWS


def _write(kernel: Loops, cpu: Cpu, along: Var) -> CFunction:
    writer, others = VectorWriter(kernel, cpu), [var for var in kernel.outer if var is not along]
    share = sym.hint(extent(kernel.outer)) // cpu.threads
    length = microkernel.even_length(sym.hint(along.extent), min(max(share, NARROWEST // 2), _WIDEST), cpu.lanes)
    strip = sym.loop_var("strip", sym.ceildiv(along.extent, length))
    totals: dict[Scalar, Scalar] = {}
    with writer.pieces((*others, strip)):
        left, width = microkernel.span(writer, "first_column", strip, length, along.extent)
        columns = (along, left, left + width)
        while ready := _ready(kernel, totals):
            sums = [Load(writer.reserve("totals", _kept_as(x), length + 16), along - left, body.TRUE) for x in ready]
            _accumulate(writer, kernel, [(x, _Replacing(totals)(x.body), y) for x, y in zip(ready, sums)], columns)
            totals.update((fold, apply("cast", total, dtype=fold.dtype)) for fold, total in zip(ready, sums))
        stores = [store.rewritten(_Replacing(totals)) for store in kernel.stores]
        for inner in dict.fromkeys(_inner_of(store, kernel) for store in stores):
            with writer.barrier(), writer.loops(inner), writer.vector_loop(*columns):
                for store in (store for store in stores if _inner_of(store, kernel) == inner):
                    writer.store(store)
    return CFunction.of("columns", kernel, writer, extent((*others, strip)))


def _ready(kernel: Loops, known: dict[Scalar, Scalar]) -> list[Fold]:
    """Folds over the same variables that wait for no other."""
    waiting = [node for node in kernel.nodes if isinstance(node, Fold) and node not in known]
    free = [fold for fold in waiting if not any(node in waiting for node in body.walk(fold.body))]
    return [fold for fold in free if fold.over == free[0].over]


def _accumulate(
    writer: VectorWriter, kernel: Loops, folds: Sequence[tuple[Fold, Scalar, Load]], columns: tuple[Var, Size, Size]
) -> None:
    """Combines the terms of each fold into its totals, by way of recent ones that are no wider than the terms."""
    *leading, last = folds[0][0].over
    totals = [(fold, total) for fold, _, total in folds]
    recents = [(x, Load(writer.reserve("recent", x.dtype, y.arg.size), y.offset, body.TRUE)) for x, y in totals]
    _clear(writer, totals, columns)
    stretch, block = (
        sym.loop_var("stretch", sym.ceildiv(last.extent, _STRETCH)),
        sym.loop_var("block", _STRETCH // _ROWS),
    )
    with writer.loops((*leading, stretch)), writer.barrier():
        _clear(writer, recents, columns)
        stop = sym.minimum(block.extent, sym.ceildiv(last.extent - stretch * _STRETCH, _ROWS))
        with writer.loop(block, 0, stop), writer.barrier():
            first, count = microkernel.span(writer, "first_row", stretch * block.extent + block, _ROWS, last.extent)
            if not isinstance(count, int):
                writer.bind(rows := sym.symbol("rows in block", 1, _ROWS, _ROWS), writer.named(count))
                count = rows
            row = sym.loop_var("row", count)
            parts = [Fold(fold.combine, (row,), body.substitute(term, {last: first + row})) for fold, term, _ in folds]
            _combine(writer, kernel, recents, parts, columns)
        _combine(writer, kernel, totals, [recent for _, recent in recents], columns)


def _clear(writer: VectorWriter, totals: Sequence[tuple[Fold, Load]], columns: tuple[Var, Size, Size]) -> None:
    with writer.barrier(), writer.vector_loop(*columns):
        for fold, total in totals:
            identity = body.const(scalar.identity(fold.combine, fold.dtype), total.dtype)
            writer.store(Store(total.arg, total.offset, identity))


def _combine(
    writer: VectorWriter,
    kernel: Loops,
    totals: Sequence[tuple[Fold, Load]],
    parts: Sequence[Scalar],
    columns: tuple[Var, Size, Size],
) -> None:
    stores = tuple(
        Store(total.arg, total.offset, apply("cast", part, dtype=total.dtype), combine=fold.combine)
        for part, (fold, total) in zip(parts, totals)
    )
    writer.expect(Loops(args=kernel.args, stores=stores, outer=()))
    with writer.barrier(), writer.vector_loop(*columns):
        for part in parts:
            writer.value(part)
        for store in stores:
            writer.store(store)


def _kept_as(fold: Fold) -> DType:
    return DType.F64 if fold.dtype is DType.F32 and fold.combine == "add" else fold.dtype


def _inner_of(store: Store, kernel: Loops) -> Vars:
    return () if store.vars.isdisjoint(kernel.inner) else kernel.inner


class _Replacing(Rewriter):
    def __init__(self, totals: dict[Scalar, Scalar]) -> None:
        super().__init__(visit=lambda x: x)
        self.totals = totals

    def __call__(self, x: Scalar) -> Scalar:
        return self.totals.get(x) or super().__call__(x)
