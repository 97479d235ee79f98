"""The attention template: one pass over the keys, with a running softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass

from truefuse.backends.cuda.emitter import Emitter, Term, flattened
from truefuse.backends.cuda.gpu import Gpu
from truefuse.backends.cuda.matmul import precision
from truefuse.backends.cuda.scalars import type_name
from truefuse.backends.cuda.source import Rendered, finish, power_of_two, wait_for_inputs
from truefuse.ir import DType, sym
from truefuse.schedule.body import Rewriter
from truefuse.schedule.kernel import Attention, extent

_LOG2_E = math.log2(math.e)
_NO_SCORE = 'float("-inf")'


@dataclass(frozen=True)
class Flash:
    """A block takes `queries` rows, and goes through the keys `keys` at a time."""

    queries: int
    keys: int
    warps: int
    stages: int
    tf32: bool

    def render(self, kernel: Attention, gpu: Gpu) -> Rendered:
        mapping, (head,) = flattened(head=kernel.batch)
        kernel = kernel.rewritten(Rewriter(mapping), batch=(head,))
        e, rows = Emitter(kernel), self.queries
        depth, width = _padded(kernel.depth), _padded(kernel.width)
        tiles = sym.ceildiv(kernel.query.extent, rows)
        block = e.let(e.as_index("tl.program_id(0)"), name="block")
        # Under a causal mask the last rows have the most keys, so they start first.
        first = (
            f"({e.size(tiles - 1)} - {block} // {e.size(head.extent)})"
            if kernel.causal
            else f"{block} % {e.size(tiles)}"
        )
        e.bind(
            head,
            e.let(f"{block} % {e.size(head.extent)}" if kernel.causal else f"{block} // {e.size(tiles)}", name="head"),
        )
        start = e.let(f"{first} * {rows}", name="first")
        query = e.bind_tile(kernel.query, start.text, rows, 0, 2)
        e.bind_tile(kernel.width, "0", width, 1, 2)
        wait_for_inputs(e, kernel, gpu, tiles * head.extent)
        with e.block():
            e.bind_tile(kernel.depth, "0", depth, 1, 2)
            q = e.operand(kernel.q, kernel.dtype, (rows, depth))
        e.line(
            f"top = tl.full(({rows},), {_NO_SCORE}, tl.float32)",
            f"total = tl.zeros(({rows},), tl.float32)",
            f"acc = tl.zeros(({rows}, {width}), tl.float32)",
        )
        count = e.size(kernel.key.extent)
        plain, end = f"{count} // {self.keys} * {self.keys}", count.text
        if kernel.causal:
            plain, end = (
                f"tl.minimum({start}, {count}) // {self.keys} * {self.keys}",
                f"tl.minimum({start} + {rows}, {count})",
            )
        is_ragged = kernel.causal or sym.mod(kernel.key.extent, self.keys) != 0
        # In a long row, the blocks that need no mask get a loop of their own.
        is_split = is_ragged and sym.hint(kernel.key.extent) > 4 * self.keys
        spans = [("0", plain, False), (plain, end, True)] if is_split else [("0", end, is_ragged)]
        for begin, stop, masked in spans:
            with e.loop(begin, stop, self.keys) as at:
                self._step(e, kernel, q, query, e.let(f"tl.multiple_of({at}, {self.keys})"), masked)
        may_be_empty = kernel.bias is not None or sym.bounds(kernel.key.extent)[0] == 0
        if may_be_empty and kernel.masked_rows == "zero":
            e.line("total = tl.where(total == 0, 1.0, total)")
        e.store_results(kernel, e.let("acc * (1.0 / total)[:, None]", (rows, width)))
        return finish("attention", e, kernel, tiles * head.extent, self.warps, self.stages)

    def _step(self, e: Emitter, kernel: Attention, q: Term, query: Term, at: Term, masked: bool) -> None:
        depth, width, options = _padded(kernel.depth), _padded(kernel.width), precision(kernel.dtype, self.tf32)
        with e.block():
            e.bind_tile(kernel.depth, "0", depth, 0, 2)
            key = e.bind_tile(kernel.key, at.text, self.keys, 1, 2, whole=not masked)
            scores = e.let(
                f"tl.dot({q}, {e.operand(kernel.k, kernel.dtype, (depth, self.keys))}{options})", name="scores"
            )
            # A mask of the most negative float would overflow if it were scaled to base 2 before the subtraction.
            if kernel.bias is None:
                e.line(f"{scores} = {scores} * {kernel.scale * _LOG2_E!r}")
            else:
                e.line(f"{scores} = {scores} * {kernel.scale!r} + {e.value(kernel.bias)}")
            if masked:
                seen = f"({key} < {e.size(kernel.key.extent)})" + f" & ({key} <= {query})" * kernel.causal
                e.line(f"{scores} = tl.where({seen}, {scores}, {_NO_SCORE})")
        peak = shift = e.let(f"tl.maximum(top, tl.max({scores}, 1))", name="peak")
        base = ""
        if kernel.bias is not None:
            shift, base = e.let(f"tl.where({peak} == {_NO_SCORE}, 0.0, {peak})", name="shift"), f" * {_LOG2_E!r}"
        weights = e.let(f"tl.exp2(({scores} - {shift}[:, None]){base})", name="weights")
        fade = e.let(f"tl.exp2((top - {shift}){base})", name="fade")
        e.line(f"total = total * {fade} + tl.sum({weights}, 1)", f"top = {peak}")
        with e.block():
            e.bind_tile(kernel.key, at.text, self.keys, 0, 2, whole=not masked)
            v = e.operand(kernel.v, kernel.dtype, (self.keys, width))
            e.line(f"acc = tl.dot({weights}.to({type_name(kernel.dtype)}), {v}, acc * {fade}[:, None]{options})")


def candidates(kernel: Attention, gpu: Gpu, tf32: bool) -> list[Flash]:
    queries, keys = (max(power_of_two(sym.hint(var.extent)), 16) for var in (kernel.query, kernel.key))
    heads, row_bytes = (
        sym.hint(extent(kernel.batch)),
        (_padded(kernel.depth) + _padded(kernel.width)) * kernel.dtype.itemsize,
    )
    if kernel.dtype is DType.F32 and not tf32:
        shapes = [(32, 32, 4, 1), (16, 32, 4, 1)]
    elif heads * math.ceil(sym.hint(kernel.query.extent) / 64) < gpu.processors:
        shapes = [
            (64, 128, 4, 2),
            (16, 128, 4, 2),
            (32, 128, 4, 2),
            (64, 64, 4, 3),
            (64, 256, 4, 1),
            (16, 64, 1, 3),
            (32, 64, 2, 3),
        ]
    else:
        shapes = [(64, 64, 4, 3), (128, 64, 8, 3), (64, 128, 4, 2), (128, 128, 8, 2), (128, 64, 4, 3), (64, 32, 4, 3)]
    found = [
        Flash(min(rows, queries), min(columns, keys), warps, stages, tf32) for rows, columns, warps, stages in shapes
    ]
    fitting = [x for x in found if (x.keys * x.stages + x.queries) * row_bytes <= gpu.shared_bytes]
    return list(dict.fromkeys([*fitting, Flash(16, 16, 4, 1, tf32)]))


def _padded(var: sym.Var) -> int:
    return max(power_of_two(var.hi + 1), 16)
