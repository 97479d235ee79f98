"""A few rows times block-scaled weights, at the speed of memory. It is written in Gluon, to keep every tile in place.

A thread loads 16 bytes of each of a few columns. Those lie in one group, so their levels are summed before they are
scaled. A level becomes a float by being put into the fraction of one: conversions run at an eighth of that rate.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen.dependent_launch import wait_for_inputs
from truefuse.backends.cuda.codegen.emitter import Term, Tile
from truefuse.backends.cuda.codegen.source import Rendered, finish
from truefuse.backends.cuda.target import Gpu
from truefuse.backends.cuda.templates.matmul.vectors import WORDS, VectorEmitter, Vectors
from truefuse.backends.template import Template
from truefuse.ir import DType, sym
from truefuse.schedule.body import Result, Rewriter, const
from truefuse.schedule.kernel import Contraction, extent, flattened

F32 = DType.F32
_MOST_ROWS = 4
"""Each row unpacks the weights again. For more, the tensor cores win."""
_WARPS = 4
_FRACTION_BITS, _BIAS = 23, 127


@dataclass(frozen=True)
class FewRows(Template[Contraction, Gpu, Rendered]):
    """Each thread has `columns`. A block's warps lie `along` the sum so many deep, and the rest beside each other."""

    columns: int
    along: int

    renders = Contraction

    @classmethod
    def candidates(cls, kernel: Contraction, gpu: Gpu, options: Options) -> Iterator[Self]:
        if not sym.always_le(extent(kernel.m), _MOST_ROWS) or not (v := Vectors.of(kernel)):
            return
        vectors, gates = v.count, sym.hint(extent(kernel.gates))
        depths = [along for along in (4, 2) if vectors % (32 * along) == 0]
        for along, columns in itertools.product([*depths, 1][:2], (8, 4, 2)):
            blocks = sym.hint(extent(kernel.n)) * along // (columns * _WARPS)
            if columns == 2 or (columns * gates <= 8 and blocks >= 2 * gpu.processors):
                yield cls(columns, along)

    @classmethod
    def rank(cls, kernel: Contraction, position: int) -> float:
        return position - 2.5

    def render(self, kernel: Contraction, gpu: Gpu) -> Rendered:
        v, e = Vectors.of(kernel), VectorEmitter(kernel)
        assert v is not None
        side, depth = self.columns * _WARPS // self.along, 32 * self.along
        mapping, (m, n) = flattened(m=kernel.m, n=kernel.n)
        blocks, warps = m.extent * sym.ceildiv(n.extent, side), [_WARPS // self.along, self.along, 1, 1]
        for name, last, order in ((e.layout, 4, [3, 2, 1, 0]), ("words", 1, [2, 3, 1, 0])):
            each = [self.columns, 1, WORDS, last]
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
                [(n, side, first), (v.vector, depth, start), (v.word, WORDS, "0"), (v.byte, 4, "0")]
            ):
                e.bind_tile(var, at, count, axis, 4)
            places = [Rewriter(mapping | dict.fromkeys(kernel.gates, gate)) for gate in gates]
            words = [e.words(v.words(place)) for place in places]
            if start == "0":
                wait_for_inputs(e, kernel, gpu, blocks, [x for place in places for x in v.factors(place)])
            for total, place, loaded in zip(sums, places, words):
                term = _step(e, v, place, loaded, (side, depth, WORDS, 4))
                if v.count % depth:
                    term = f"tl.where({e.size(v.vector)} < {v.vector.extent}, {term}, 0.0)"
                e.line(f"{total} += {term}")

        with e.block(sealed=True):
            step("0")
        if v.count > depth:
            with e.loop(depth, e.size(v.vector.extent), depth) as start:
                step(start.text)
        totals = [e.let(f"gl.convert_layout({e.total(x.text, shape, 1)}, results)", (side, 1, 1, 1)) for x in sums]
        own = kernel.rewritten(Rewriter(mapping))
        with e.in_layout("results"):
            e.bind_tile(n, first, side, 0, 4)
            e.store_knowing(own, {x: totals[kernel.gate_of(x)] for x in own.nodes if isinstance(x, Result)})
        return finish("matvec", e, kernel, blocks, _WARPS)


def _step(e: VectorEmitter, v: Vectors, place: Rewriter, loaded: Term, shape: Tile) -> str:
    """What each thread's vector adds to its columns' sums."""
    bits, word = v.weights.bits, e.let(f"{loaded} ^ {v.flips}", loaded.shape)
    half = e.let(f"{word} >> {e.size(v.byte // 2 * 16)}", shape)
    products, inputs = [], []
    for field in range(8 // bits):
        # With this exponent, the field's lowest bit counts 1.
        at = e.let(f"tl.cast({e.size(v.byte % 2 * 8 + field * bits)}, tl.int32)")
        power = e.let(f"{_BIAS + _FRACTION_BITS} - {at} << {_FRACTION_BITS}")
        level = f"and_or({half}, {(1 << bits) - 1} << {at}, {power}).to(tl.float32, bitcast=True)"
        middle = f"({power} | {1 << bits - 1} << {at}).to(tl.float32, bitcast=True)"
        x = e.value(v.input(place, v.first + field * v.weights.apart))
        products.append(e.total(f"({level} - {middle}) * {x}", shape, 3, 2))
        inputs.append(e.total(x.text, (1, *shape[1:]), 3, 2))
    scale, offset = map(e.value, v.factors(place))
    return " + ".join(f"({' + '.join(map(str, x))}) * {y}" for x, y in ((products, scale), (inputs, offset)))
