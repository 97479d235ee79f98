"""A few rows times block-scaled weights, at the speed of memory. It is written in Gluon, to keep every tile in place.

A thread loads 16 bytes of each of a few columns. Those lie in one group, so their levels are summed before they are
scaled. A level becomes a float by being put into the fraction of one: conversions run at an eighth of that rate.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen.dependent_launch import wait_for_inputs
from truefuse.backends.cuda.codegen.emitter import Term, Tile, conjunction
from truefuse.backends.cuda.codegen.gluon import GluonEmitter
from truefuse.backends.cuda.codegen.source import Rendered, finish
from truefuse.backends.cuda.target import VECTOR_BYTES, Gpu
from truefuse.backends.template import Template
from truefuse.ir import DType, Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.block_scaled import BlockScaled, block_scaled
from truefuse.schedule.body import Load, Result, Rewriter, Scalar, const
from truefuse.schedule.kernel import Contraction, extent, flattened, merged

F32 = DType.F32
_MOST_ROWS = 4
"""Each row unpacks the weights again. For more, the tensor cores win."""
_WARPS, _WORDS = 4, VECTOR_BYTES // 4
_FRACTION_BITS, _BIAS = 23, 127


class _Emitter(GluonEmitter):
    """Its tiles have four axes: the column, the vector of words, the word, and the byte."""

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


@dataclass(frozen=True)
class FewRows(Template[Contraction, Gpu, Rendered]):
    """Each thread has `columns`. A block's warps lie `along` the sum so many deep, and the rest beside each other."""

    columns: int
    along: int

    renders = Contraction

    @classmethod
    def candidates(cls, kernel: Contraction, gpu: Gpu, options: Options) -> Iterator[Self]:
        if kernel.batch or not sym.always_le(extent(kernel.m), _MOST_ROWS) or not (weights := block_scaled(kernel)):
            return
        if weights.length * weights.bits < 8 * VECTOR_BYTES or not sym.is_static(extent(kernel.n)):
            return
        if _Vectors(kernel, weights).word_offset is None:
            return
        vectors, gates = sym.hint(extent(kernel.k)) * weights.bits // (8 * VECTOR_BYTES), sym.hint(extent(kernel.gates))
        depths = [along for along in (2, 4) if vectors % (32 * along) == 0]
        for along, columns in itertools.product([1, *depths], (8, 4, 2)):
            blocks = sym.hint(extent(kernel.n)) * along // (columns * _WARPS)
            if columns == 2 or (columns * gates <= 8 and blocks >= 2 * gpu.processors):
                yield cls(columns, along)

    @classmethod
    def rank(cls, kernel: Contraction, position: int) -> float:
        return position - 2.5

    def render(self, kernel: Contraction, gpu: Gpu) -> Rendered:
        weights, e = block_scaled(kernel), _Emitter(kernel)
        assert weights is not None
        side, depth, v = self.columns * _WARPS // self.along, 32 * self.along, _Vectors(kernel, weights)
        mapping, (m, n) = flattened(m=kernel.m, n=kernel.n)
        blocks, warps = m.extent * sym.ceildiv(n.extent, side), [_WARPS // self.along, self.along, 1, 1]
        for name, last, order in ((e.layout, 4, [3, 2, 1, 0]), ("words", 1, [2, 3, 1, 0])):
            each = [self.columns, 1, _WORDS, last]
            e.blocked_layout(name, per_thread=each, threads=[1, 32, 1, 1], warps=warps, order=order)
        e.blocked_layout(
            "results", per_thread=[1] * 4, threads=[32, 1, 1, 1], warps=[_WARPS, 1, 1, 1], order=[3, 2, 1, 0]
        )
        e.bind(block := sym.loop_var("block", blocks), e.let(e.as_index("tl.program_id(0)"), name="block"))
        e.bind(m, e.let(e.as_index(e.size(block % m.extent).text), name="row"))
        first = e.size(block // m.extent * side).text
        shape, gates = (side, depth, 1, 1), range(sym.hint(extent(kernel.gates)))
        sums = [e.let(e.spread(e.value(const(0, F32)), shape), shape, "acc") for _ in gates]

        def step(start: str) -> None:
            """The first fetches its weights while the kernel before this one still runs."""
            for axis, (var, count, at) in enumerate(
                [(n, side, first), (v.vector, depth, start), (v.word, _WORDS, "0"), (v.byte, 4, "0")]
            ):
                e.bind_tile(var, at, count, axis, 4)
            places = [Rewriter(mapping | dict.fromkeys(kernel.gates, gate)) for gate in gates]
            words = [v.words(e, place) for place in places]
            factors = [v.factors(place) for place in places]
            if start == "0":
                wait_for_inputs(e, kernel, gpu, blocks, [x for pair in factors for x in pair])
            for total, place, loaded, pair in zip(sums, places, words, factors):
                term = v.step(e, place, loaded, pair, (side, depth, _WORDS, 4))
                if sym.hint(v.vector.extent) % depth:
                    term = f"tl.where({e.size(v.vector)} < {v.vector.extent}, {term}, 0.0)"
                e.line(f"{total} += {term}")

        with e.block(sealed=True):
            step("0")
        if sym.hint(v.vector.extent) > depth:
            with e.loop(depth, e.size(v.vector.extent), depth) as start:
                step(start.text)
        totals = [e.let(f"gl.convert_layout({e.total(x.text, shape, 1)}, results)", (side, 1, 1, 1)) for x in sums]
        own = kernel.rewritten(Rewriter(mapping))
        with e.in_layout("results"):
            e.bind_tile(n, first, side, 0, 4)
            e.store_knowing(own, {x: totals[kernel.gate_of(x)] for x in own.nodes if isinstance(x, Result)})
        return finish("matvec", e, kernel, blocks, _WARPS)


class _Vectors:
    """The sum in terms of the weights' vectors, words and bytes. `word_offset` is None unless words can be loaded."""

    def __init__(self, kernel: Contraction, weights: BlockScaled) -> None:
        self.kernel, self.weights, each_byte = kernel, weights, 8 // weights.bits
        self.vector = sym.loop_var("vector", extent(kernel.k) // (each_byte * VECTOR_BYTES))
        self.word, self.byte = sym.loop_var("word", _WORDS), sym.loop_var("byte", 4)
        count = weights.length // (each_byte * VECTOR_BYTES)
        group, within = self.vector // count, self.vector % count * VECTOR_BYTES + 4 * self.word + self.byte
        self.at: dict[Var, Size] = {weights.group: group} | merged(weights.bytes_along[1:], within)
        self.first = (
            group * weights.length + within // weights.apart * each_byte * weights.apart + within % weights.apart
        )
        offset = sym.recombine(sym.substitute(weights.byte.offset, self.at)) - self.byte
        self.word_offset = (
            offset // 4 if sym.divisor(offset) % 4 == 0 and self.byte not in sym.variables(offset) else None
        )

    def words(self, e: _Emitter, place: Rewriter) -> Term:
        assert self.word_offset is not None
        return e.words(place(self.weights.byte.rebuild([body.TRUE], [self.word_offset])))

    def factors(self, place: Rewriter) -> list[Scalar]:
        """The scale and the offset."""
        return [place(body.substitute(x, self.at)) for x in (self.weights.scale, self.weights.offset)]

    def step(self, e: _Emitter, place: Rewriter, loaded: Term, factors: Sequence[Scalar], shape: Tile) -> str:
        """What each thread's vector adds to its columns' sums."""
        weights, bits = self.weights, self.weights.bits
        # With its top bit flipped, a field counts up from the least level.
        flips = np.int32(np.uint32((weights.flip ^ 1 << bits - 1) * (0x01010101 if bits == 8 else 0x11111111)))
        word = e.let(f"{loaded} ^ {flips}", loaded.shape)
        half = e.let(f"{word} >> {e.size(self.byte // 2 * 16)}", shape)
        products, inputs = [], []
        for field in range(8 // bits):
            # With this exponent, the field's lowest bit counts 1.
            at = e.let(f"tl.cast({e.size(self.byte % 2 * 8 + field * bits)}, tl.int32)")
            power = e.let(f"{_BIAS + _FRACTION_BITS} - {at} << {_FRACTION_BITS}")
            level = f"and_or({half}, {(1 << bits) - 1} << {at}, {power}).to(tl.float32, bitcast=True)"
            middle = f"({power} | {1 << bits - 1} << {at}).to(tl.float32, bitcast=True)"
            k = sym.recombine(self.first + field * weights.apart)
            x = e.value(place(body.substitute(self.kernel.a, {self.kernel.k[0]: k})))
            products.append(e.total(f"({level} - {middle}) * {x}", shape, 3, 2))
            inputs.append(e.total(x.text, (1, *shape[1:]), 3, 2))
        scale, offset = map(e.value, factors)
        return " + ".join(f"({' + '.join(map(str, x))}) * {y}" for x, y in ((products, scale), (inputs, offset)))
