"""Block-scaled weights in vectors of 16 bytes, which is how a thread loads them. Each lies in one group."""

from __future__ import annotations

from typing import Self

import numpy as np

from truefuse.backends.cuda.codegen.emitter import Term, Tile, conjunction
from truefuse.backends.cuda.codegen.gluon import GluonEmitter
from truefuse.backends.cuda.target import VECTOR_BYTES
from truefuse.ir import Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.block_scaled import BlockScaled, block_scaled
from truefuse.schedule.body import Load, Rewriter, Scalar
from truefuse.schedule.kernel import Contraction, extent, merged

WORDS = VECTOR_BYTES // 4


class Vectors:
    """The sum in terms of the weights' vectors, words and bytes. `first` is the step of a byte's first level."""

    def __init__(self, kernel: Contraction, weights: BlockScaled) -> None:
        self.kernel, self.weights, each_byte = kernel, weights, 8 // weights.bits
        self.vector = sym.loop_var("vector", extent(kernel.k) // (each_byte * VECTOR_BYTES))
        self.word, self.byte = sym.loop_var("word", WORDS), sym.loop_var("byte", 4)
        count = weights.length // (each_byte * VECTOR_BYTES)
        group, within = self.vector // count, self.vector % count * VECTOR_BYTES + 4 * self.word + self.byte
        self.at: dict[Var, Size] = {weights.group: group} | merged(weights.bytes_along[1:], within)
        self.first = (
            group * weights.length + within // weights.apart * each_byte * weights.apart + within % weights.apart
        )
        self._offset = sym.recombine(sym.substitute(weights.byte.offset, self.at)) - self.byte

    @classmethod
    def of(cls, kernel: Contraction) -> Self | None:
        """If the kernel has such weights, and they can be loaded in words."""
        if kernel.batch or not sym.is_static(extent(kernel.n)) or not (weights := block_scaled(kernel)):
            return None
        if weights.length * weights.bits < 8 * VECTOR_BYTES:
            return None
        found = cls(kernel, weights)
        return found if sym.divisor(found._offset) % 4 == 0 and found.byte not in sym.variables(found._offset) else None

    @property
    def count(self) -> int:
        return sym.hint(self.vector.extent)

    @property
    def flips(self) -> int:
        """With these bits of a word flipped, each field counts up from the least level."""
        bits = self.weights.bits
        return int(np.int32(np.uint32((self.weights.flip ^ 1 << bits - 1) * (0x01010101 if bits == 8 else 0x11111111))))

    def words(self, place: Rewriter) -> Scalar:
        """A load whose offset counts words."""
        return place(self.weights.byte.rebuild([body.TRUE], [self._offset // 4]))

    def factors(self, place: Rewriter) -> list[Scalar]:
        """The scale and the offset."""
        return [place(body.substitute(x, self.at)) for x in (self.weights.scale, self.weights.offset)]

    def input(self, place: Rewriter, step: Size) -> Scalar:
        return place(body.substitute(self.kernel.a, {self.kernel.k[0]: sym.recombine(step)}))


class VectorEmitter(GluonEmitter):
    """Its tiles have four axes: the column, the vector, and two for the places in a vector."""

    def arange(self, count: int, axis: int) -> str:
        layout = self.layout
        for other in (other for other in (3, 2, 1, 0) if other != axis):
            layout = f"gl.SliceLayout({other}, {layout})"
        return f"gl.arange(0, {count}, {layout})"

    def words(self, load: Scalar) -> Term:
        """A load whose offset counts words. It takes whole vectors only in a layout in which those vary fastest."""
        assert isinstance(load, Load)
        pointer = self.size(load.offset)
        operands = [f"arg{load.arg.position}.to(tl.pointer_type(tl.int32)) + {pointer}"]
        if masks := self._masks(self._tile_vars(load.vars)):
            operands.append(self.spread(Term(conjunction(masks)), pointer.shape))
        loaded = f"tl.load({', '.join(f'gl.convert_layout({x}, words)' for x in operands)})"
        return self.let(f"gl.convert_layout({loaded}, {self.layout})", pointer.shape)

    def total(self, text: str, shape: Tile, *axes: int) -> Term:
        text = self.spread(Term(text), shape)
        for axis in axes:
            text = f"{self.reduction('sum', text, axis)}[{', '.join('None' if i == axis else ':' for i in range(4))}]"
        return self.let(text, tuple(1 if i in axes else side for i, side in enumerate(shape)))
