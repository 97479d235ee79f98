"""Scatters whose stores may collide. They keep their order, and the threads share the loops that keep them apart."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cpu.codegen.function import CFunction, work
from truefuse.backends.cpu.codegen.nest import Nest, shared_loops
from truefuse.backends.cpu.codegen.vector_syntax import operation
from truefuse.backends.cpu.codegen.vectors import VectorWriter, nodes_and_stores
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.template import Template
from truefuse.engine.cpu.runtime import CACHE_LINE
from truefuse.ir import DType, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load
from truefuse.schedule.kernel import Loops, Store, Vars

_ROWS_AHEAD, _MOST_PREFETCHED = 16, 256
"""The second is in bytes of one row."""
_MOST_UNROLLED_NODES = 8


@dataclass(frozen=True)
class OrderedScatter(Template[Loops, Cpu, CFunction]):
    """The last loop runs along the lanes if it stores adjacent elements, which cannot collide."""

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, cpu: Cpu, options: Options) -> list[Self]:
        return [cls()] if kernel.collides and kernel.outer and not kernel.inner and len(kernel.stores) == 1 else []

    def render(self, kernel: Loops, cpu: Cpu) -> CFunction:
        (store,), (*leading, last) = kernel.stores, kernel.outer
        is_row = sym.coefficient_of(store.offset, last) == 1
        writer, apart = VectorWriter(kernel, cpu), _apart(store, tuple(leading))
        with shared_loops(writer, Nest(apart, None, sym.hint(work(kernel)) / 4), alone=True) as pieces:
            held = _HeldRow(writer, store, last) if is_row and _HeldRow.suits(store, last, cpu) else None
            with writer.loops(leading[len(apart) :]):
                if is_row:
                    _write_row(writer, kernel, held)
                else:
                    _write_elements(writer, kernel)
            if held:
                held.put_back()
        return CFunction.of("scatter", kernel, writer, pieces)


def _apart(store: Store, variables: Vars) -> Vars:
    """The first of `variables`, as far as each of their points stores to a stretch of its own."""
    rest = store.offset
    for count, var in enumerate(variables):
        step = sym.total(
            sym.product(x for x in atoms if x is not var) * factor for atoms, factor in sym.terms(rest) if var in atoms
        )
        if sym.symbols(step) != sym.variables(step) or not sym.in_range(rest - step * var, step):
            return variables[:count]
        rest -= step * var
    return variables


def _write_elements(writer: VectorWriter, kernel: Loops) -> None:
    """Setting more elements than there are places is a filter, and a branch for each would be mispredicted.

    A vector's lanes are stored in order. Vectors gain nothing for other scatters.
    """
    (store,), last = kernel.stores, kernel.outer[-1]
    is_filter = store.combine == "set" and sym.hint(store.arg.size) < sym.hint(kernel.points)
    with writer.vector_loop(last) if is_filter and sym.hint(last.extent) >= writer.width else writer.loop(last):
        writer.store(store)


class _HeldRow:
    """A row of the target that stays in registers while updates keep naming it, as those of an embedding bag do."""

    def __init__(self, writer: VectorWriter, store: Store, last: Var) -> None:
        self.writer, self.store, self.last = writer, store, last
        self.row = writer.define("f32 *", writer.address(writer.reserve("spare", DType.F32, last.extent), 0), "row")
        self.vectors = {
            at: writer.define("vf32", "{0}", "kept") for at in range(0, sym.hint(last.extent), writer.width)
        }

    @staticmethod
    def suits(store: Store, last: Var, cpu: Cpu) -> bool:
        if store.arg.dtype is not DType.F32 or store.combine == "set" or last in store.mask.vars:
            return False
        fits = last.extent in range(cpu.lanes, cpu.lanes * cpu.registers // 2 + 1, cpu.lanes)
        return fits and sum(last in x.vars for x in body.walk(store.value)) <= _MOST_UNROLLED_NODES

    def put_back(self) -> None:
        for at, vector in self.vectors.items():
            self.writer.line(f"vstore_f32({self.row} + {at}, {vector});")

    def update(self) -> None:
        writer, store = self.writer, self.store
        wanted = writer.address(store.arg, store.offset - self.last)
        with writer.block(f"if ({self.row} != {wanted})"):
            self.put_back()
            writer.line(f"{self.row} = {wanted};")
            for at, vector in self.vectors.items():
                writer.line(f"{vector} = vload_f32({self.row} + {at});")
        for at, vector in self.vectors.items():
            with writer.one_vector(self.last, at):
                writer.line(f"{vector} = {operation(store.combine, DType.F32, [vector, writer.vector(store.value)])};")


def _write_row(writer: VectorWriter, kernel: Loops, held: _HeldRow | None) -> None:
    (store,), last = kernel.stores, kernel.outer[-1]
    # A store that combines hoists nothing by itself.
    for node in nodes_and_stores([store]):
        if not isinstance(node, Store) and node.vars <= {*kernel.outer[:-1], *kernel.symbols}:
            writer.value(node)
    _prefetch_rows(writer, kernel)
    shared = body.all_of(x for x in body.conjuncts(store.mask) if last not in x.vars)
    own = body.all_of(x for x in body.conjuncts(store.mask) if last in x.vars)
    with writer.block(f"if ({writer.value(shared)})"):
        if held:
            held.update()
        else:
            writer.stores([dataclasses.replace(store, mask=own)], [last])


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
