"""Running sums, products, maxima and minima. Floats are always added and multiplied in order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cpu.codegen import lanes, microkernel, vector_syntax
from truefuse.backends.cpu.codegen.function import CFunction, with_result
from truefuse.backends.cpu.codegen.syntax import ctype
from truefuse.backends.cpu.codegen.vectors import VectorWriter, nodes_and_stores
from truefuse.backends.cpu.codegen.writer import Writer, kept_as
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.template import Template
from truefuse.ir import DType, Var, scalar, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load, Result
from truefuse.schedule.kernel import Scan, Store, extent

_WIDEST_STRIP = 512


@dataclass(frozen=True)
class RowScan(Template[Scan, Cpu, CFunction]):
    """A row to a piece, in scalar code."""

    renders = Scan

    @classmethod
    def candidates(cls, kernel: Scan, cpu: Cpu, options: Options) -> list[Self]:
        return [cls()]

    def render(self, kernel: Scan, cpu: Cpu) -> CFunction:
        writer, dtype = Writer(kernel), kernel.value.dtype
        with writer.pieces(kernel.outer):
            total = writer.accumulator(kernel.combine, dtype, sym.bounds(kernel.along.extent)[1])
            with writer.loop(kernel.along):
                writer.accumulate(total, kernel.combine, kernel.value)
                writer.assume(running := Result(dtype, (kernel.along,)), writer.define(ctype(dtype), total))
                writer.store_all(with_result(kernel.stores, running))
        return CFunction.of("scan", kernel, writer, extent(kernel.outer))


@dataclass(frozen=True)
class VectorScan(Template[Scan, Cpu, CFunction]):
    """A row to a piece, and a vector of `dtype` at a time. That changes the order, so it takes only exact scans."""

    dtype: DType

    renders = Scan

    @classmethod
    def candidates(cls, kernel: Scan, cpu: Cpu, options: Options) -> list[Self]:
        value, is_extreme = kernel.value, kernel.combine in ("max", "min")
        if _best_variable(kernel, cpu) is not kernel.along or sym.hint(kernel.along.extent) < 2 * cpu.lanes:
            return []
        if value.dtype is DType.I32 or (value.dtype is DType.F32 and is_extreme):
            return [cls(value.dtype)]
        if value.dtype is not DType.I64 or kernel.combine == "mul":
            return []
        largest = lanes.magnitude(value) * (1 if is_extreme else sym.bounds(kernel.along.extent)[1])
        return [cls(DType.I32)] if largest < lanes.INT32_ROOM else []

    def render(self, kernel: Scan, cpu: Cpu) -> CFunction:
        writer, dtype, combine = VectorWriter(kernel, cpu, streams=True), self.dtype, kernel.combine
        function, identity = vector_syntax.combiner(combine, dtype), vector_syntax.identity(combine, dtype)
        running = Result(dtype, (kernel.along,))
        with writer.pieces(kernel.outer):
            before = writer.define(f"v{dtype}", identity, "before")
            with writer.vector_loop(kernel.along):
                terms = writer.define(f"v{dtype}", writer.vector(kernel.value, dtype))
                totals = writer.define(f"v{dtype}", f"RUNNING({function}, {before}, {terms}, {identity})")
                writer.line(f"{before} = LAST_LANE({totals});")
                writer.assume(running, totals)
                writer.store_all(with_result(kernel.stores, body.apply("cast", running, dtype=kernel.value.dtype)))
        return CFunction.of("scan", kernel, writer, extent(kernel.outer))


@dataclass(frozen=True)
class ColumnScan(Template[Scan, Cpu, CFunction]):
    """Neighbouring scans run along the lanes, `across` them. A piece keeps the totals of one strip of them."""

    across: Var

    renders = Scan

    @classmethod
    def candidates(cls, kernel: Scan, cpu: Cpu, options: Options) -> list[Self]:
        across = _best_variable(kernel, cpu)
        return [cls(across)] if across is not None and across is not kernel.along else []

    def render(self, kernel: Scan, cpu: Cpu) -> CFunction:
        writer, across, dtype = VectorWriter(kernel, cpu), self.across, kernel.value.dtype
        kept = kept_as(kernel.combine, dtype, sym.bounds(kernel.along.extent)[1])
        share = sym.hint(sym.ceildiv(extent(kernel.outer), cpu.threads * 64)) * 64
        length = min(max(share, 64), _WIDEST_STRIP)
        strip = sym.loop_var("strip", sym.ceildiv(across.extent, length))
        counters = [strip if var is across else var for var in kernel.outer]
        with writer.pieces(counters):
            left, width = microkernel.span(writer, "left", strip, length, across.extent)
            total = Load(writer.reserve("totals", kept, length), across - left, body.TRUE)
            with writer.vector_loop(across, left, left + width):
                writer.store(Store(total.arg, total.offset, body.const(scalar.identity(kernel.combine, dtype), kept)))
            with writer.loop(kernel.along), writer.vector_loop(across, left, left + width):
                updated = body.apply(kernel.combine, total, body.apply("cast", kernel.value, dtype=kept))
                stores = with_result(kernel.stores, body.apply("cast", updated, dtype=dtype))
                writer.store_all([Store(total.arg, total.offset, updated), *stores])
        return CFunction.of("scan", kernel, writer, extent(counters))


def _best_variable(kernel: Scan, cpu: Cpu) -> Var | None:
    items = nodes_and_stores(with_result(kernel.stores, kernel.value))
    return lanes.best_variable(items, (*kernel.outer, kernel.along), cpu.lanes)
