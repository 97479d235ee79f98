"""Some rows of 16-bit floats times 4-bit weights, on the tensor cores, with each vector's sum scaled by itself.

Two levels become two floats in one instruction, by being put into their fractions. A product would add up the vectors
of four threads, whose scales differ. So its other operand has two columns for each of the four, one for each of two
rows, which are zero where the other threads' levels lie. Each thread then gets back the sums of its own vectors.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen.dependent_launch import preload, wait_for_inputs
from truefuse.backends.cuda.codegen.emitter import Term, power_of_two
from truefuse.backends.cuda.codegen.scalars import type_name
from truefuse.backends.cuda.codegen.source import Rendered, finish
from truefuse.backends.cuda.target import VECTOR_BYTES, Gpu
from truefuse.backends.cuda.templates.matmul.vectors import WORDS, VectorEmitter, Vectors
from truefuse.backends.template import Template
from truefuse.ir import DType, sym
from truefuse.schedule.body import Result, Rewriter
from truefuse.schedule.kernel import Contraction, extent, flattened

_MOST_ROWS = 8
"""Each further eight would unpack the weights again, and the tiled matmuls win."""
_LONGEST_UNROLLED = 32
_PLACES = {DType.F16: (6, 16), DType.BF16: (0, 128)}
"""The bit of a float at which a level is put, and the number that this adds it to. Sums keep 24 bits of products."""


@dataclass(frozen=True)
class NibbleMatmul(Template[Contraction, Gpu, Rendered]):
    """A block has `columns`, and its `warps` lie along the sum. In a step, each thread takes `vectors` of a column."""

    columns: int
    warps: int
    vectors: int

    renders = Contraction

    @classmethod
    def candidates(cls, kernel: Contraction, gpu: Gpu, options: Options) -> Iterator[Self]:
        if not kernel.dtype.is_half or sym.hint(extent(kernel.m)) > _MOST_ROWS:
            return
        if not (v := Vectors.of(kernel)) or v.weights.bits != 4:
            return
        held, found = sym.hint(extent(kernel.gates)) * _pairs(kernel), []
        for columns, warps, vectors in itertools.product((32, 16), (4, 8, 2), (2, 1)):
            steps, blocks = math.ceil(v.count / (4 * warps * vectors)), sym.hint(extent(kernel.n)) / columns
            if steps <= _LONGEST_UNROLLED and held * columns * vectors <= 128:
                waste = steps * 4 * warps * vectors / v.count
                found.append((waste * max(16 * gpu.processors / (blocks * warps), 1), cls(columns, warps, vectors)))
        yield from (each for _, each in sorted(found, key=lambda x: x[0])[:6])

    @classmethod
    def rank(cls, kernel: Contraction, position: int) -> float:
        """In turn with `FewRows`, which is the faster for one row unless the sum is long."""
        return position - 2

    def render(self, kernel: Contraction, gpu: Gpu) -> Rendered:
        return _NibbleWriter(self, kernel).render(gpu)


def _pairs(kernel: Contraction) -> int:
    return power_of_two(sym.hint(extent(kernel.m)) / 2)


class _NibbleWriter:
    """Weights are tiles of [column, vector, 1, word], and inputs of [column of the product, vector, half, level]."""

    def __init__(self, template: NibbleMatmul, kernel: Contraction) -> None:
        vectors = Vectors.of(kernel)
        assert vectors is not None
        self.t, self.kernel, self.v, self.e = template, kernel, vectors, VectorEmitter(kernel)
        self.quads, self.pairs = template.warps * template.vectors, _pairs(kernel)
        self.mapping, (self.m, self.n) = flattened(m=kernel.m, n=kernel.n)
        self.own, self.gates = sym.loop_var("own", 4 * self.quads), range(sym.hint(extent(kernel.gates)))
        self.half, self.level = sym.loop_var("half", 2), sym.loop_var("level", VECTOR_BYTES)

    def render(self, gpu: Gpu) -> Rendered:
        t, e, v, side = self.t, self.e, self.v, 4 * self.quads
        groups = sym.ceildiv(self.m.extent, 2 * self.pairs)
        blocks = groups * sym.ceildiv(self.n.extent, t.columns)
        self._define_layouts()
        e.bind(block := sym.loop_var("block", blocks), e.let(e.as_index("tl.program_id(0)"), name="block"))
        first_row, first = e.size(block % groups * 2 * self.pairs), e.size(block // groups * t.columns).text
        tiles = [(self.n, first, t.columns, 0), (self.own, "0", side, 1), (v.word, "0", WORDS, 3)]
        for var, corner, count, axis in (*tiles, (self.half, "0", 2, 2), (self.level, "0", VECTOR_BYTES, 3)):
            e.bind_tile(var, corner, count, axis, 4)
        starts, ahead = range(0, v.count, side), 3 if self.pairs == 1 else 2
        fetched = [self._fetch(start) for start in starts[:ahead]]
        wait_for_inputs(e, self.kernel, gpu, blocks)
        sums, rows = [["0.0"] * self.pairs for _ in self.gates], [self._rows(0, first_row)]
        for i, start in enumerate(starts):
            rows += (self._rows(later, first_row) for later in starts[i + 1 : i + 2])
            e.line("keep_order()")
            inputs = list(map(self._as_operand, rows[i]))
            for gate, words in zip(self.gates, fetched[i]):
                levels, (scale, offset) = self._levels(words), map(e.value, v.factors(self._place(start, gate)))
                for pair, (x, total) in enumerate(inputs):
                    centred = f"{self._product(levels, x)} - {_PLACES[self.kernel.dtype][1] + 8} * {total}"
                    sums[gate][pair] = e.let(f"{sums[gate][pair]} + ({centred}) * {scale} + {total} * {offset}").text
            fetched += map(self._fetch, starts[i + ahead : i + ahead + 1])
        self._store(sums, first_row, first)
        return finish("matvec", e, self.kernel, blocks, t.warps)

    def _define_layouts(self) -> None:
        e, warps, order = self.e, self.t.warps, [3, 2, 1, 0]
        for name in (e.layout, "words"):
            e.blocked_layout(name, per_thread=[1] * 4, threads=[8, 4, 1, 1], warps=[1, warps, 1, 1], order=order)
        e.blocked_layout("results", per_thread=[1] * 4, threads=[32, 1, 1, 1], warps=[1, 1, 1, warps], order=order)
        e.line(f"held: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [{warps}, 1, 1], [1, 16, 8])")
        ones = e.literal(1.0, self.kernel.dtype, (self.quads, 16, 128))
        e.line(f"ones = {ones.removesuffix(')')}, gl.DotOperandLayout(0, held, 2))")

    def _place(self, start: int, gate: int = 0) -> Rewriter:
        """Past the end of the sum, a thread takes the last vector again."""
        vector = sym.minimum(start + self.own, self.v.count - 1)
        return Rewriter(self.mapping | {self.v.vector: vector} | dict.fromkeys(self.kernel.gates, gate))

    def _fetch(self, start: int) -> list[Term]:
        """A step's words. The first are fetched while the kernel before this one still runs."""
        places = [self._place(start, gate) for gate in self.gates]
        words = [self.e.words(self.v.words(place)) for place in places]
        preload(self.e, [x for place in places for x in self.v.factors(place)])
        return words

    def _rows(self, start: int, first_row: Term) -> list[Term]:
        """A step's inputs, two rows at a time."""
        e, v, side, found = self.e, self.v, 4 * self.quads, []
        step = sym.substitute(v.first, {v.word: 0, v.byte: 0}) + self.half * max(v.weights.apart, VECTOR_BYTES)
        for pair in range(self.pairs):
            with e.block():
                column, own = e.lanes(8, 0, 4), e.size(self.own)
                row = e.let(f"{first_row} + {2 * pair} + {column} % 2", column.shape, "row")
                tests = f"{own} % 4 == {column} // 2", f"{row} < {e.size(self.m.extent)}", f"{own} < {v.count - start}"
                e.bind(self.m, row, e.let(" & ".join(f"({x})" for x in tests), (8, side, 1, 1), "live"))
                x = v.input(self._place(start), step + self.level)
                found.append(e.operand(x, self.kernel.dtype, (8, side, 2, VECTOR_BYTES)))
        return found

    def _as_operand(self, x: Term) -> tuple[Term, Term]:
        """Two rows as the product's operand, and the sums of their vectors."""
        e, quads, apart = self.e, self.quads, min(self.v.weights.apart, VECTOR_BYTES)
        by_field = f"{x}.reshape(8, {quads}, 4, {VECTOR_BYTES // apart}, 2, {apart}).permute(0, 1, 2, 4, 3, 5)"
        # The axes are: column, quad, thread, field, word, half of the word, and byte of that half.
        ordered = f"{by_field}.reshape(8, {quads}, 4, 2, {WORDS}, 2, 2).permute(1, 3, 4, 6, 2, 5, 0)"
        x = e.let(f"gl.convert_layout({ordered}.reshape({quads}, 128, 8), gl.DotOperandLayout(1, held, 2))")
        return x, self._product(Term("ones", (quads, 16, 128)), x)

    def _levels(self, words: Term) -> Term:
        e, dtype, shape = self.e, self.kernel.dtype, (self.quads, self.t.columns, 128)
        (low, base), word = _PLACES[dtype], e.let(f"{words} ^ {self.v.flips}")
        shifted = [f"{word} >> {at - low}" if at >= low else f"{word} << {low - at}" for at in (0, 8, 4, 12)]
        each = e.let("tl.join(tl.join({}, {}), tl.join({}, {}))".format(*shifted))
        # The axes are: column, quad, thread, word, byte of a half, field, and half of the word.
        both = f"tl.join({each}, {each}).reshape({shape[1]}, {self.quads}, 4, {WORDS}, 2, 2, 2)"
        ordered = f"{both}.permute(1, 0, 5, 3, 4, 2, 6).reshape{shape}"
        bits = int(np.array(base, dtype.numpy).view(np.uint16))
        operands = f"gl.convert_layout({ordered}, gl.DotOperandLayout(0, held, 2)), {15 << low}, {bits}"
        return e.let(f"and_or_halves({operands}).to({type_name(dtype)}, bitcast=True)", shape)

    def _product(self, levels: Term, x: Term) -> Term:
        """As [column, vector, row, 1]."""
        e, (quads, columns, _) = self.e, levels.shape
        sums = e.let(f"mma_v2({levels}, {x}, gl.zeros(({quads}, {columns}, 8), tl.float32, held))")
        if columns < self.t.columns:
            sums = e.let(f"tl.join({sums}, {sums}).permute(0, 3, 1, 2)")
        shape = self.t.columns, 4 * quads, 2, 1
        ordered = f"{sums}.reshape({quads}, {shape[0]}, 8).permute(1, 0, 2).reshape{shape}"
        return e.let(f"gl.convert_layout({ordered}, {e.layout})", shape)

    def _store(self, sums: Sequence[Sequence[str]], first_row: Term, first: str) -> None:
        e, columns, rows, totals = self.e, self.t.columns, 2 * self.pairs, []
        for parts in sums:
            while len(parts) > 1:
                parts = [f"tl.join({x}, {y})" for x, y in zip(parts[: len(parts) // 2], parts[len(parts) // 2 :])]
            total = e.reduction("sum", f"{parts[0]}.reshape({columns}, {4 * self.quads}, 2, {self.pairs})", 1)
            by_row = f"{total}.permute(0, 2, 1).reshape({columns}, 1, 1, {rows})"
            totals.append(e.let(f"gl.convert_layout({by_row}, results)", (columns, 1, 1, rows)))
        own = self.kernel.rewritten(Rewriter(self.mapping))
        with e.in_layout("results"), e.block():
            e.bind_tile(self.n, first, columns, 0, 4)
            e.bind_tile(self.m, first_row.text, rows, 3, 4)
            with e.knowing({x: totals[self.kernel.gate_of(x)] for x in own.nodes if isinstance(x, Result)}):
                e.store_all(own.stores, [self.m, self.n])
