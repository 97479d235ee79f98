"""Stable sorts and top-k."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cpu.codegen.function import CFunction, with_result
from truefuse.backends.cpu.codegen.writer import Routine, Writer
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.template import Template
from truefuse.ir import DType, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load
from truefuse.schedule.kernel import Sort, extent


@dataclass(frozen=True)
class RowSort(Template[Sort, Cpu, CFunction]):
    """A row to a piece. The kernel makes the keys, and `c/sort.c` sorts them."""

    renders = Sort

    @classmethod
    def candidates(cls, kernel: Sort, cpu: Cpu, options: Options) -> list[Self]:
        return [cls()]

    def render(self, kernel: Sort, cpu: Cpu) -> CFunction:
        writer, count = Writer(kernel), kernel.along.extent
        is_narrow = kernel.value.dtype.itemsize <= 4 and sym.bounds(count)[1] <= DType.I32.highest
        dtype = DType.I32 if is_narrow else DType.I64
        # A vector may be read past the last key.
        keys, order = writer.reserve("keys", dtype, 4 * count + cpu.lanes), writer.reserve("order", dtype, 0)
        writer.links.add(Routine("sort.c", (f"-DKEY={dtype}", f"-DNAME=tf_sort_{dtype}")))
        with writer.pieces(kernel.outer):
            with writer.loop(kernel.along):
                writer.line(f"{writer.element(keys, kernel.along)} = {_key(writer.value(kernel.value), kernel)};")
            sizes = f"{writer.index(count)}, {writer.index(kernel.place.extent)}"
            writer.line(f"{writer.pointers[order]} = (void *)tf_sort_{dtype}({writer.pointers[keys]}, {sizes});")
            position = body.apply("cast", Load(order, kernel.place, body.TRUE), dtype=DType.I64)
            with writer.barrier(), writer.loop(kernel.place):
                for store in with_result(kernel.stores, position):
                    writer.store(store)
        return CFunction.of("sort", kernel, writer, extent(kernel.outer))


def _key(value: str, kernel: Sort) -> str:
    """A signed integer that grows in the order wanted."""
    dtype = kernel.value.dtype
    key = f"key_of_{dtype}({value})" if dtype.is_float else value
    if dtype.is_unsigned and dtype.itemsize >= 4:
        key = f"(i{8 * dtype.itemsize})({key} ^ 1ul << {8 * dtype.itemsize - 1})"
    return f"~{key}" if kernel.descending else key
