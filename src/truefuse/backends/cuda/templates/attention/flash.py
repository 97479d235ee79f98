"""FlashAttention in plain Triton, which runs on every card."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen import split_k
from truefuse.backends.cuda.codegen.dependent_launch import wait_for_inputs
from truefuse.backends.cuda.codegen.emitter import Emitter, Term, power_of_two
from truefuse.backends.cuda.codegen.scalars import dot_precision, type_name
from truefuse.backends.cuda.codegen.source import Rendered, finish
from truefuse.backends.cuda.target import Gpu
from truefuse.backends.cuda.templates.attention.softmax import OnlineSoftmax, padded, with_one_batch_loop
from truefuse.backends.template import Template
from truefuse.ir import DType, sym
from truefuse.schedule.body import Rewriter
from truefuse.schedule.kernel import Attention, extent


class _BlockShape(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


_FOR_EXACT_FLOAT32 = [
    _BlockShape(queries=32, keys=32, warps=4, stages=1),
    _BlockShape(queries=16, keys=32, warps=4, stages=1),
]
_FOR_FEW_TILES = [
    _BlockShape(queries=64, keys=128, warps=4, stages=2),
    _BlockShape(queries=16, keys=128, warps=4, stages=2),
    _BlockShape(queries=32, keys=128, warps=4, stages=2),
    _BlockShape(queries=64, keys=64, warps=4, stages=3),
    _BlockShape(queries=64, keys=256, warps=4, stages=1),
    _BlockShape(queries=16, keys=64, warps=1, stages=3),
    _BlockShape(queries=32, keys=64, warps=2, stages=3),
]
_FOR_MANY_TILES = [
    _BlockShape(queries=64, keys=128, warps=4, stages=2),
    _BlockShape(queries=128, keys=64, warps=8, stages=3),
    _BlockShape(queries=64, keys=64, warps=4, stages=3),
    _BlockShape(queries=128, keys=128, warps=8, stages=2),
    _BlockShape(queries=128, keys=64, warps=4, stages=3),
    _BlockShape(queries=64, keys=32, warps=4, stages=3),
]


@dataclass(frozen=True)
class FlashAttention(Template[Attention, Gpu, Rendered]):
    """A block takes `queries` rows, and goes through the keys `keys` at a time. `split_kv` blocks share those."""

    queries: int
    keys: int
    warps: int
    stages: int
    tf32: bool
    split_kv: int = 1

    renders = Attention

    @classmethod
    def candidates(cls, kernel: Attention, gpu: Gpu, options: Options) -> list[Self]:
        kernel = _heads_as_queries(kernel)
        most_queries, most_keys = (max(power_of_two(sym.hint(var.extent)), 16) for var in (kernel.query, kernel.key))
        found = (
            cls(min(x.queries, most_queries), min(x.keys, most_keys), x.warps, x.stages, options.tf32)
            for x in _shapes(kernel, gpu, options.tf32)
        )
        fitting = list(dict.fromkeys(filter(None, (x._fitted(kernel, gpu) for x in found))))
        split = [replace(x, split_kv=count) for x in fitting[:4] if (count := x._best_split(kernel, gpu)) > 1]
        is_starved = _tile_count(kernel, 64) < gpu.processors / 2
        first = [*split[:3], *fitting[:2]] if is_starved else [*fitting[:3], *split[:2]]
        return [*first, *fitting, *split, cls(16, 16, warps=4, stages=1, tf32=options.tf32)]

    def _fitted(self, kernel: Attention, gpu: Gpu) -> Self | None:
        """With as many of its keys as shared memory has room for, which with wide heads is not all."""
        depth, width = (padded(var) * kernel.dtype.itemsize for var in (kernel.depth, kernel.width))
        room = (gpu.shared_bytes - self.queries * depth) // (self.stages * (depth + width))
        return replace(self, keys=min(self.keys, power_of_two(room + 1) // 2)) if room >= 16 else None

    def _best_split(self, kernel: Attention, gpu: Gpu) -> int:
        """The `split_kv` that spreads the keys most evenly over the card."""
        if kernel.causal:
            return 1
        tiles, steps = _tile_count(kernel, self.queries), sym.hint(kernel.key.extent) / self.keys

        def cost(split: int) -> float:
            merging = 1 + split / 16 if split > 1 else 0
            return math.ceil(tiles * split / gpu.processors) * (math.ceil(steps / split) + 1) + merging

        return min([1, *(n for n in (2, 3, 4, 8, 16) if n * self.queries * padded(kernel.width) <= 32768)], key=cost)

    def render(self, kernel: Attention, gpu: Gpu) -> Rendered:
        kernel, _ = with_one_batch_loop(_heads_as_queries(kernel))
        return _FlashWriter(self, kernel).render(gpu)


class _FlashWriter(OnlineSoftmax):
    def __init__(self, flash: FlashAttention, kernel: Attention) -> None:
        super().__init__(kernel, Emitter(kernel), flash.queries, flash.keys, flash.split_kv)
        self.f = flash

    def render(self, gpu: Gpu) -> Rendered:
        f, kernel, e, rows = self.f, self.kernel, self.e, self.queries
        tile, _, start = self.locate()
        query = e.bind_tile(kernel.query, start.text, rows, 0, 2)
        e.bind_tile(kernel.width, "0", self.width, 1, 2)
        wait_for_inputs(e, kernel, gpu, self.blocks)
        with e.block():
            e.bind_tile(kernel.depth, "0", self.depth, 1, 2)
            q = e.operand(kernel.q, kernel.dtype, (rows, self.depth))
        e.line(
            f"top = tl.full(({rows},), {self.first_top}, tl.float32)",
            f"total = tl.zeros(({rows},), tl.float32)",
            f"acc = tl.zeros(({rows}, {self.width}), tl.float32)",
        )
        for begin, stop, masked in self._spans(start):
            with e.loop(begin, stop, f.keys) as at:
                self._step(q, query, e.let(f"tl.multiple_of({at}, {f.keys})"), masked)
        with self._after_split_kv(tile):
            e.store_results(kernel, e.let(self.normalised(), (rows, self.width)))
        scratch = split_k.scratch(self.blocks // f.split_kv, f.split_kv, rows * (self.width + 2))
        return finish("attention", e, kernel, self.blocks, f.warps, scratch, num_stages=f.stages)

    def _spans(self, start: Term) -> list[tuple[str, str, bool]]:
        """The ranges of keys to go through, and whether a block in each can hold keys that its rows must not see."""
        f, kernel, e = self.f, self.kernel, self.e
        count = e.size(kernel.key.extent)
        begin, end = self.visible(start)
        plain = f"{count} // {f.keys} * {f.keys}"
        if kernel.causal:
            plain = f"tl.minimum({start}, {count}) // {f.keys} * {f.keys}"
        if f.split_kv > 1:
            stride = f.split_kv * f.keys
            share = e.let(f"({end} - {begin} + {stride - 1}) // {stride} * {f.keys}", name="share")
            begin = e.let(f"{begin} + tl.program_id(0) % {f.split_kv} * {share}", name="begin").text
            end = f"tl.minimum({begin} + {share}, {end})"
        is_ragged = kernel.causal or sym.mod(kernel.key.extent, f.keys) != 0
        if not is_ragged or sym.hint(kernel.key.extent) <= 4 * f.keys * f.split_kv:
            return [(begin, end, is_ragged)]
        # In a long row, the blocks that need no mask get a loop of their own.
        return [(begin, f"tl.minimum({plain}, {end})", False), (f"tl.maximum({plain}, {begin})", end, True)]

    def _step(self, q: Term, query: Term, at: Term, masked: bool) -> None:
        kernel, e, keys, options = self.kernel, self.e, self.f.keys, dot_precision(self.kernel.dtype, self.f.tf32)
        with e.block():
            e.bind_tile(kernel.depth, "0", self.depth, 0, 2)
            key = e.bind_tile(kernel.key, at.text, keys, 1, 2, whole=not masked)
            k = e.operand(kernel.k, kernel.dtype, (self.depth, keys))
            weights, fade = self.weigh(f"tl.dot({q}, {k}{options})", query, key, masked)
        with e.block():
            e.bind_tile(kernel.key, at.text, keys, 0, 2, whole=not masked)
            v = e.operand(kernel.v, kernel.dtype, (keys, self.width))
            e.line(f"acc = tl.dot({weights}.to({type_name(kernel.dtype)}), {v}, acc * {fade}[:, None]{options})")

    @contextlib.contextmanager
    def _after_split_kv(self, tile: Term) -> Iterator[None]:
        """Runs the block in whichever of a tile's blocks finishes last, with `acc` and `total` over all keys."""
        e, rows = self.e, self.f.queries
        if self.f.split_kv == 1:
            yield
            return
        cells = f"{e.lanes(rows, 0, 2)} * {self.width} + {e.lanes(self.width, 1, 2)}"
        held = [(Term("acc", (rows, self.width)), cells)]
        held += [(Term(name, (rows,)), e.lanes(rows, 0, 1).text) for name in ("top", "total")]
        with split_k.in_last_block(e, self.kernel, tile, self.f.split_kv, held) as (accs, loads, totals):
            tops = [e.let(load, name="top").text for load in loads]
            shift = self.shift(e.let(functools.reduce("tl.maximum({}, {})".format, tops), name="peak"))
            fades = [e.let(f"quick_exp2(({top} - {shift}) * {self.base!r})", name="fade") for top in tops]
            e.line("total = " + " + ".join(f"{total} * {fade}" for total, fade in zip(totals, fades)))
            e.line("acc = " + " + ".join(f"{acc} * {fade}[:, None]" for acc, fade in zip(accs, fades)))
            yield


def _heads_as_queries(kernel: Attention) -> Attention:
    """With one query, the heads that share their keys and values become the rows of one tile."""
    if kernel.query.extent != 1 or kernel.causal or not kernel.batch:
        return kernel
    *batch, head = kernel.batch
    for group in (n for n in range(min(sym.divisor(head.extent), 64), 1, -1) if sym.mod(head.extent, n) == 0):
        (shared,), query = sym.indices("shared", [head.extent // group]), sym.loop_var("query", group)
        rewrite = Rewriter({head: shared * group + query, kernel.query: 0})
        if query not in rewrite(kernel.k).vars | rewrite(kernel.v).vars:
            return kernel.rewritten(rewrite, batch=(*batch, *sym.variables(shared) - sym.symbols(shared)), query=query)
    return kernel


def _tile_count(kernel: Attention, queries: int) -> int:
    return sym.hint(extent(kernel.batch)) * math.ceil(sym.hint(kernel.query.extent) / queries)


def _shapes(kernel: Attention, gpu: Gpu, tf32: bool) -> list[_BlockShape]:
    if kernel.dtype is DType.F32 and not tf32:
        return _FOR_EXACT_FLOAT32
    shapes = _FOR_FEW_TILES if _tile_count(kernel, 64) < gpu.processors else _FOR_MANY_TILES
    if kernel.dtype.is_half and padded(kernel.depth) != padded(kernel.width):
        # With one stage, keys and values share an address. Where their layouts differ, the ptxas of Triton 3.6 then
        # makes the values' descriptors from a register that it never set.
        return [shape for shape in shapes if shape.stages > 1]
    return shapes
