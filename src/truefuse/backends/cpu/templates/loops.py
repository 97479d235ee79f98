"""Elementwise work, gathers and reductions that no other template takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cpu.codegen import lanes, neighbours, restructure
from truefuse.backends.cpu.codegen.function import CFunction, work
from truefuse.backends.cpu.codegen.nest import Nest, cheapest_form, shared_loops, write_point
from truefuse.backends.cpu.codegen.vectors import VectorWriter, nodes_and_stores
from truefuse.backends.cpu.codegen.writer import Writer
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.template import Template
from truefuse.ir import Size, sym
from truefuse.schedule import body
from truefuse.schedule.body import Apply, Fold, Load, Scalar
from truefuse.schedule.kernel import Loops, Store, extent

_LONG_ROW = 64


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
class NarrowLoops(Template[Loops, Cpu, CFunction]):
    """Scalar code on masks and narrow integers. The C compiler fits more in a register than there are lanes."""

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, cpu: Cpu, options: Options) -> list[Self]:
        if kernel.collides or any(arg.dtype.itemsize > 2 or arg.dtype.is_float for arg in kernel.args):
            return []
        return [cls()] if all(map(_is_narrow, restructure.regions(kernel))) else []

    def render(self, kernel: Loops, cpu: Cpu) -> CFunction:
        writer, regions = Writer(kernel), restructure.regions(kernel)
        total: Size = 0
        for region in regions:
            writer.expect(region)
            nest = Nest(region.outer, None, sym.hint(work(region)) / _LONG_ROW)
            with shared_loops(writer, nest, len(regions) == 1) as pieces:
                write_point(writer, region)
            total += pieces
        return CFunction.of("narrow", kernel, writer, total)


def _is_narrow(kernel: Loops) -> bool:
    """Whether the last loop is long, and does simple work on adjacent elements of at most 16 bits."""
    if not (loops := kernel.outer + kernel.inner) or sym.hint((last := loops[-1]).extent) < _LONG_ROW:
        return False

    def suits(x: Scalar | Store) -> bool:
        if isinstance(x, Load | Store):
            return x.mask is body.TRUE and sym.coefficient_of(x.offset, last) in (-1, 1)
        return isinstance(x, Apply) and x.dtype.itemsize <= 2 and lanes.operations(x) == 1

    return all(suits(x) for x in nodes_and_stores(kernel.stores) if last in x.vars)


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
