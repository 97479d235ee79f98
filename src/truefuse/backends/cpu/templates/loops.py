"""Elementwise work, gathers, scatters and reductions that no other template takes."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cpu.codegen import neighbours, restructure
from truefuse.backends.cpu.codegen.function import CFunction, work
from truefuse.backends.cpu.codegen.nest import Nest, cheapest_form, shared_loops, write_point
from truefuse.backends.cpu.codegen.vectors import VectorWriter, nodes_and_stores
from truefuse.backends.cpu.codegen.writer import Writer
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.template import Template
from truefuse.engine.cpu.runtime import CACHE_LINE
from truefuse.ir import Size, sym
from truefuse.schedule import body
from truefuse.schedule.body import Fold, Load
from truefuse.schedule.kernel import Loops, Store, extent

_ROWS_AHEAD, _MOST_PREFETCHED = 16, 256
"""The second is in bytes of one row."""


@dataclass(frozen=True)
class VectorLoops(Template[Loops, Cpu, CFunction]):
    """Vector code that the threads share. Each part of a concatenation may get loops of its own."""

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, cpu: Cpu, options: Options) -> list[Self]:
        return [] if kernel.collides else [cls()]

    def render(self, kernel: Loops, cpu: Cpu) -> CFunction:
        writer, regions = VectorWriter(kernel, cpu, streams=True), restructure.regions(kernel)
        total: Size = 0
        for region in regions:
            form, nest = cheapest_form(region, cpu)
            writer.expect(form)
            writer.runs = neighbours.runs(form)
            with shared_loops(writer, nest, len(regions) == 1, form.stores) as pieces:
                write_point(writer, form)
            total += pieces
        return CFunction.of("loops", kernel, writer, total)


@dataclass(frozen=True)
class CutRows(Template[Loops, Cpu, CFunction]):
    """Rows that are read in order but for their ends, which get loops of their own."""

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, cpu: Cpu, options: Options) -> list[Self]:
        if kernel.collides or kernel.inner or any(isinstance(node, Fold) for node in kernel.nodes):
            return []
        kernel = _with_pairs_written_out(kernel)
        if not kernel.outer or len(parts := restructure.stretches(kernel)) == 1:
            return []
        longest = max(parts, key=lambda part: sym.hint(extent(part.outer)))
        if len(longest.outer) < len(kernel.outer) or sym.hint((along := longest.outer[-1]).extent) < 2 * cpu.lanes:
            return []
        accesses: list[Load | Store] = [*(x for x in longest.nodes if isinstance(x, Load)), *longest.stores]
        is_in_order = all(sym.coefficient_of(x.offset, along) in (-1, 0, 1, 2) for x in accesses)
        return [cls()] if is_in_order and 4 * sym.hint(extent(kernel.outer[:-1])) >= cpu.threads else []

    def render(self, kernel: Loops, cpu: Cpu) -> CFunction:
        writer, form = VectorWriter(kernel, cpu, streams=True), _with_pairs_written_out(kernel)
        rows = Nest(form.outer[:-1], None, sym.hint(work(form)) / cpu.lanes)
        with shared_loops(writer, rows, alone=True) as pieces:
            for part in restructure.stretches(form):
                writer.stores(part.stores, part.outer[len(rows.order) :])
        return CFunction.of("rows", kernel, writer, pieces)


def _with_pairs_written_out(kernel: Loops) -> Loops:
    pairs = (x for x in kernel.outer if x.extent == 2 and sym.coefficient_of(kernel.stores[0].offset, x) == 1)
    return next((restructure.written_out(kernel, var) for var in pairs), kernel)


@dataclass(frozen=True)
class ScalarLoops(Template[Loops, Cpu, CFunction]):
    """Scalar code that one thread runs, in the kernel's own order."""

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, cpu: Cpu, options: Options) -> list[Self]:
        return [cls()]

    def render(self, kernel: Loops, cpu: Cpu) -> CFunction:
        writer = Writer(kernel)
        with writer.loops(kernel.outer):
            write_point(writer, kernel)
        return CFunction.of("loops", kernel, writer, 1)


@dataclass(frozen=True)
class SerialScatter(Template[Loops, Cpu, CFunction]):
    """One thread keeps the order of stores that may collide. Those of one vector cannot, if they are adjacent."""

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, cpu: Cpu, options: Options) -> list[Self]:
        return [cls()] if kernel.collides else []

    def render(self, kernel: Loops, cpu: Cpu) -> CFunction:
        is_simple = kernel.outer and not kernel.inner and len(kernel.stores) == 1
        if not is_simple or sym.coefficient_of(kernel.stores[0].offset, kernel.outer[-1]) != 1:
            return ScalarLoops().render(kernel, cpu)
        writer = VectorWriter(kernel, cpu)
        with writer.loops(kernel.outer[:-1]):
            # A store that combines hoists nothing by itself.
            for node in nodes_and_stores(kernel.stores):
                if not isinstance(node, Store) and node.vars <= {*kernel.outer[:-1], *kernel.symbols}:
                    writer.value(node)
            _prefetch_rows(writer, kernel)
            (store,), last = kernel.stores, kernel.outer[-1]
            shared = body.all_of(x for x in body.conjuncts(store.mask) if last not in x.vars)
            own = body.all_of(x for x in body.conjuncts(store.mask) if last in x.vars)
            with writer.block(f"if ({writer.value(shared)})"):
                writer.stores([dataclasses.replace(store, mask=own)], [last])
        return CFunction.of("loops", kernel, writer, 1)


def _prefetch_rows(writer: VectorWriter, kernel: Loops) -> None:
    """The rows of a large table that are looked up a few steps from now, which the hardware cannot foresee."""
    *leading, last = kernel.outer
    for load in (x for x in kernel.nodes if isinstance(x, Load) and leading and body.is_indirect(x.offset)):
        size, is_row = load.arg.dtype.itemsize, sym.coefficient_of(load.offset, last) == 1
        if (
            is_row
            and load.vars <= {*kernel.outer, *kernel.symbols}
            and sym.hint(load.arg.size) * size > writer.cpu.l2_bytes
        ):
            later = sym.minimum(leading[-1] + _ROWS_AHEAD, leading[-1].extent - 1)
            start = body.Rewriter({leading[-1]: later, last: 0}).size(load.offset)
            for line in range(0, min(sym.hint(last.extent) * size, _MOST_PREFETCHED), CACHE_LINE):
                writer.prefetch(load.arg, start + line // size)
