"""Elementwise kernels that read along one axis and write along another, a square of vectors at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cpu.codegen import lanes, microkernel
from truefuse.backends.cpu.codegen.function import CFunction
from truefuse.backends.cpu.codegen.vectors import VectorWriter
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.template import Template
from truefuse.ir import DType, Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Fold, Load, Rewriter, Scalar, apply, const
from truefuse.schedule.kernel import Loops, extent

F32, I32, U32, U64 = DType.F32, DType.I32, DType.U32, DType.U64

_SIDE = 64
"""Of a piece, whose lines then stay in the cache until all of each has been used."""


@dataclass(frozen=True)
class Transposing(Template[Loops, Cpu, CFunction]):
    """The stores are adjacent along `written`, and the `loads` along `read`."""

    written: Var
    read: Var
    loads: tuple[Load, ...]

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, cpu: Cpu, options: Options) -> list[Self]:
        if kernel.collides or kernel.inner or any(isinstance(node, Fold) for node in kernel.nodes):
            return []
        width = cpu.lanes
        long = [var for var in kernel.outer if sym.hint(var.extent) >= 0.75 * width]
        loads = [x for x in kernel.nodes if isinstance(x, Load)]
        direct = [x for x in loads if not body.is_indirect(x.offset)]
        for written in (var for var in long if all(lanes.stride(x.offset, var, width) == 1 for x in kernel.stores)):
            strided = [x for x in direct if lanes.stride(x.offset, written, width) not in (0, 1, 2)]
            for read in long:
                if found := tuple(x for x in strided if lanes.stride(x.offset, read, width) == 1):
                    return [cls(written, read, found)]
        return []

    def render(self, kernel: Loops, cpu: Cpu) -> CFunction:
        writer, width, written, read = VectorWriter(kernel, cpu), cpu.lanes, self.written, self.read
        squares = {word: writer.reserve("transposed", F32, width**2) for load in self.loads for word in _words(load)}
        blocks = {
            var: sym.loop_var(f"block{i}", sym.ceildiv(var.extent, _SIDE)) for i, var in enumerate((written, read))
        }
        left, top = sym.loop_var("left", written.extent), sym.loop_var("top", read.extent)
        place = (read - top) * width + written - left
        moved: dict[Scalar, Scalar] = {
            load: _from_words([Load(squares[word], place, body.TRUE) for word in _words(load)], load.dtype)
            for load in self.loads
        }
        redirect = Rewriter(visit=lambda x: moved.get(x, x))
        counters = [blocks.get(var, var) for var in kernel.outer]

        def limits(var: Var) -> tuple[Size, Size]:
            return blocks[var] * _SIDE, sym.minimum((blocks[var] + 1) * _SIDE, var.extent)

        with (
            writer.pieces(counters),
            writer.loop(top, *limits(read), step=width),
            writer.loop(left, *limits(written), step=width),
        ):
            for word, square in squares.items():
                microkernel.transpose(writer, word, (written, left), (read, top), writer.pointers[square], width)
            with writer.one_vector(written, left), writer.loop(read, top, sym.minimum(top + width, read.extent)):
                for store in kernel.stores:
                    writer.store(store.rewritten(redirect))
        return CFunction.of("transposing", kernel, writer, extent(counters))


def _words(x: Scalar) -> list[Scalar]:
    """Its bits as one float32 or two, since those are what a square holds."""
    if x.dtype.itemsize < 8:
        return [x if x.dtype is F32 else apply("bitcast", apply("cast", x, dtype=I32), dtype=F32)]
    bits = apply("bitcast", x, dtype=U64)
    halves = bits, apply("shr", bits, const(32, U64))
    return [apply("bitcast", apply("cast", half, dtype=U32), dtype=F32) for half in halves]


def _from_words(words: list[Scalar], dtype: DType) -> Scalar:
    if dtype.itemsize < 8:
        return words[0] if dtype is F32 else apply("cast", apply("bitcast", words[0], dtype=I32), dtype=dtype)
    low, high = (apply("cast", apply("bitcast", word, dtype=U32), dtype=U64) for word in words)
    return apply("bitcast", apply("or", low, apply("shl", high, const(32, U64))), dtype=dtype)
