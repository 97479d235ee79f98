"""Writes a tiled matmul or convolution: the loop over the tiles, the sum, and the epilogue."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truefuse.backends.cuda.codegen import scalars, split_k, tma
from truefuse.backends.cuda.codegen.dependent_launch import preload, wait_for_inputs
from truefuse.backends.cuda.codegen.emitter import Emitter, Term
from truefuse.backends.cuda.codegen.serpentine import in_either_order
from truefuse.backends.cuda.codegen.source import Rendered, finish
from truefuse.backends.cuda.codegen.tma import TmaAccess
from truefuse.backends.cuda.target import Gpu
from truefuse.backends.cuda.templates.matmul.tiles import Tiles, gates_held, promotes
from truefuse.engine.format.plan import TensorMap
from truefuse.ir import DType, Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load, Result, Rewriter, Scalar
from truefuse.schedule.kernel import Contraction, extent, flattened, merged

_BAND_EACH_WARP = 512
_LONGEST_IMPRECISE_SUM = 128


@dataclass
class Strip:
    """The columns of a tile that one accumulator holds, and the kernel in terms of their variable."""

    var: Var
    start: int
    width: int
    mapping: dict[Var, Size]
    kernel: Contraction
    acc: Term


class MatmulWriter:
    def __init__(self, tiles: Tiles, kernel: Contraction, gpu: Gpu, e: Emitter) -> None:
        self.t, self.kernel, self.gpu, self.e = tiles, kernel, gpu, e
        self.count, self.gates = tiles.tile_count(kernel), gates_held(kernel)
        self.columns = tiles.n // self.gates
        if tiles.persistent:
            self.blocks = sym.minimum(self.count, tiles.persistent * gpu.processors)
        else:
            self.blocks = self.count * tiles.split_k
        self.scratch = split_k.scratch(self.count, tiles.split_k, tiles.m * tiles.n, kernel.sum_dtype)
        self.sum_type = scalars.type_name(kernel.sum_dtype)
        self.maps: list[TensorMap] = []
        self.corner: dict[Var, Size] = {}
        self.tap = halo[0] if tiles.taps > 1 and (halo := tma.halo(kernel)) else None
        stepped = tuple(var for var in kernel.k if var is not self.tap)
        self.depth = extent(stepped)
        self.step, self.lane = sym.loop_var("step", sym.ceildiv(self.depth, tiles.k)), sym.loop_var("k", tiles.k)
        shared, (self.batch, self.m) = flattened(batch=kernel.batch, m=() if tiles.box else kernel.m)
        shared |= merged(stepped, self.step * tiles.k + self.lane)
        self._shared = shared
        self.strips = self._strips(tiles.widths)
        self.pieces = self.strips
        """The columns that the epilogue takes at a time."""

    def _strips(self, widths: Sequence[int], name: str = "n") -> list[Strip]:
        found, kernel = [], self.kernel
        for i, width in enumerate(widths):
            var = sym.loop_var(f"{name}{i}", extent(kernel.n))
            mapping, acc = self._shared | merged(kernel.n, var), Term(f"acc{'abcd'[i]}", (self.t.m, width))
            found.append(Strip(var, sum(widths[:i]), width, mapping, kernel.rewritten(Rewriter(mapping)), acc))
        return found

    def render(self) -> Rendered:
        t, e = self.t, self.e
        if t.persistent:
            wait_for_inputs(e, self.kernel, self.gpu, self.blocks)
        with self._each_tile(options="flatten=True") as tile:
            self._bind_lanes()
            if not t.persistent:
                wait_for_inputs(e, self.kernel, self.gpu, self.blocks, self._early())
                if t.split_k == 1:
                    preload(e, self._early())
            self._sum()
            with self._after_split_k(tile), self._guarding_holes():
                for strip in self.strips:
                    self._store(strip)
        return self.finish(self.maps, num_stages=t.stages)

    def finish(self, maps: Sequence[TensorMap], **options: int) -> Rendered:
        kind = "conv" if self.kernel.is_convolution else "matmul"
        rendered = finish(kind, self.e, self.kernel, self.blocks, self.t.warps, self.scratch, maps, **options)
        return dataclasses.replace(rendered, donatable=_residuals(self.kernel))

    def _early(self) -> list[Scalar]:
        """The results whose loads go ahead of the sum."""
        found = self.t.preloaded(self.kernel, self.gpu)
        return [body.substitute(x, strip.mapping) for strip in self.pieces for x in found]

    @contextlib.contextmanager
    def _each_tile(self, first: str = "tl.program_id(0)", pace: int = 1, options: str = "") -> Iterator[Term]:
        """Runs over every `pace`-th of this block's tiles."""
        t, e = self.t, self.e
        if not t.persistent:
            yield self._locate(split_k.tile_of_block(e, t.split_k))
            return
        with e.loop(first, e.size(self.count), pace * t.persistent * self.gpu.processors, options=options) as tile:
            yield self._locate(tile)

    def _rows(self) -> list[tuple[Var, int]]:
        return [*zip(self.kernel.m, self.t.box)] or [(self.m, self.t.m)]

    def _locate(self, tile: Term) -> Term:
        """Finds the tile's corner. Neighbouring blocks share the larger operand."""
        e, kernel, n, rows = self.e, self.kernel, self.strips[0].var, self._rows()
        a, b = (sym.hint(x.arg.size) if isinstance(x, Load) else 0 for x in (kernel.a, kernel.b))
        order = [(self.batch, 1), *([*rows, (n, self.columns)] if a >= b else [(n, self.columns), *rows])]
        e.bind(number := sym.loop_var("tile", self.count), in_either_order(e, kernel, self.gpu, tile, self.count))
        places = sym.unflatten(number, [sym.ceildiv(var.extent, side) for var, side in order])
        corner = {var: place * side for (var, side), place in zip(order, places)}
        self.corner = corner | {x.var: corner[n] + x.start // self.gates for x in (*self.strips, *self.pieces)}
        self.corner |= dict.fromkeys((self.lane, *kernel.gates), 0)
        return tile

    def _bind_lanes(self, band: Term | None = None) -> None:
        """Binds the variables of the result, for the whole tile or for a `band` of its rows."""
        t, e, rows, strips = self.t, self.e, self._rows(), self.strips if band else self.pieces
        e.bind(self.batch, e.let(e.as_index(e.size(self.corner[self.batch]).text), name="batch"))
        lanes = [(strip.var, self.columns, e.lanes(strip.width // self.gates, 1, 2)) for strip in strips]
        for position, (var, side) in enumerate(rows):
            row, inner = band or e.lanes(t.m, 0, 2), math.prod(t.box[position + 1 :])
            lanes.append((var, side, Term(f"{row} // {inner} % {side}", row.shape) if t.box else row))
        for var, side, offsets in lanes:
            self._bind_side(var, self.corner[var], side, offsets)

    def _bind_side(self, var: Var, corner: Size, side: int, offsets: Term) -> None:
        e, fits = self.e, sym.mod(var.extent, side) == 0
        value = e.let(f"{e.size(corner)} + {offsets}", offsets.shape, var.name[0])
        e.bind(var, value, None if fits else e.let(f"{value} < {e.size(var.extent)}", value.shape, "live"))

    def _sum(self) -> None:
        t, e, first = self.t, self.e, self.strips[0]
        e.line(*(f"{strip.acc} = tl.zeros({strip.acc.shape}, {self.sum_type})" for strip in self.strips))
        with self._each_step():
            a = self._operand(first, first.kernel.a, t.left(self.kernel) if t.tma else None, (t.m, t.k), 1)
            rights = [
                self._operand(x, x.kernel.b, t.right(self.kernel, x.width) if t.tma else None, (t.k, x.width), 0)
                for x in self.strips
            ]
            how = (
                ", out_dtype=tl.int32" if self.kernel.sums_levels else scalars.dot_precision(self.kernel.dtype, t.tf32)
            )
            if promotes(self.kernel, self.gpu):
                how = f", max_num_imprecise_acc={min(t.k, _LONGEST_IMPRECISE_SUM)}"
            for strip, b in zip(self.strips, rights):
                e.line(f"{strip.acc} = tl.dot({a}, {b}, {strip.acc}{how})")

    @contextlib.contextmanager
    def _each_step(self, count: Size | None = None) -> Iterator[Term]:
        """Runs over this block's share of the sum, or the first `count` steps of that."""
        t, e, share = self.t, self.e, self.step.extent // self.t.split_k
        with e.loop(e.size(share if count is None else count)) as at:
            e.bind(self.step, at if t.split_k == 1 else e.let(f"tl.program_id(0) % {t.split_k} * {share} + {at}"))
            yield at

    def _operand(self, strip: Strip, hook: Scalar, found: TmaAccess | None, shape: tuple[int, int], axis: int) -> Term:
        """A tile whose `axis` is summed over."""
        e = self.e
        if found is not None:
            descriptor, at = self._through_map(strip, found)
            text = f"{descriptor}.load({at})"
            is_transposed = (axis == 1) == found.is_transposed
            if len(found.at) > 2:
                text += f".reshape{shape[::-1] if is_transposed else shape}"
            return e.let(f"{text}.T" if is_transposed else text, shape)
        with e.block():
            if axis == 0 and self.kernel.gates:
                self._bind_gates(strip)
            k, live = e.lanes(self.t.k, axis, 2), None
            if sym.mod(self.depth, self.t.k) != 0:
                live = Term(f"({k} < {e.size(self.depth - self.step * self.t.k)})", k.shape)
            e.bind(self.lane, k, live)
            return e.operand(hook, self.kernel.dtype, shape)

    def _bind_gates(self, strip: Strip) -> None:
        """Binds the columns as the accumulator has them: one gate after another."""
        lanes, each = self.e.lanes(strip.width, 1, 2), strip.width // self.gates
        self._bind_side(strip.var, self.corner[strip.var], self.columns, Term(f"{lanes} % {each}", lanes.shape))
        self._bind_side(self.kernel.gates[0], 0, self.gates, Term(f"{lanes} // {each}", lanes.shape))

    def _through_map(self, strip: Strip, found: TmaAccess, tap: int = 0) -> tuple[str, str]:
        """The name of the descriptor, and the position of this tile in it."""
        if found.tensor_map not in self.maps:
            self.maps.append(found.tensor_map)
        corner = self.corner if self.tap is None else self.corner | {self.tap: tap}
        at = (sym.recombine(sym.substitute(sym.substitute(x, strip.mapping), corner)) for x in found.at)
        coordinates = ", ".join(f"tl.cast({self.e.size(x)}, tl.int32)" for x in at)
        return f"map{self.maps.index(found.tensor_map)}", f"[{coordinates}]"

    @contextlib.contextmanager
    def _after_split_k(self, tile: Term) -> Iterator[None]:
        """Runs the block in whichever of a tile's blocks finishes last, with the whole sum in the accumulators."""
        t, e = self.t, self.e
        if t.split_k == 1:
            yield
            return
        held = [(x.acc, f"{self._held(x, 0)} * {x.width} + {self._held(x, 1)}") for x in self.strips]
        with split_k.in_last_block(e, self.kernel, tile, t.split_k, held) as partials:
            for strip, loads in zip(self.strips, partials):
                strip.acc = e.let(" + ".join(loads), strip.acc.shape, "total")
            yield

    @contextlib.contextmanager
    def _guarding_holes(self) -> Iterator[None]:
        """Runs the block, unless a NaN or an infinity may have got through the weights' holes.

        Such a tile is summed again without them, in bands so low that this takes fewer registers than the usual way.
        """
        t, e = self.t, self.e
        if self.kernel.holes is None:
            yield
            return
        total = " + ".join(e.reduction("sum", strip.acc) for strip in self.strips)
        with e.block(f"if ({total}) * 0.0 == 0.0", sealed=True):
            yield
        height = min(t.m, _BAND_EACH_WARP * t.warps // t.widths[0])
        with e.block("else", sealed=True), e.loop(0, t.m, height) as first:
            lanes = e.lanes(height, 0, 2)
            self._bind_lanes(e.let(f"{first} + {lanes}", lanes.shape, "band"))
            for strip in self.strips:
                self._sum_without_holes(strip, (height, strip.width))

    def _sum_without_holes(self, strip: Strip, shape: tuple[int, int]) -> None:
        e, k = self.e, sym.loop_var("again", extent(self.kernel.k))
        total = e.let(e.spread(e.value(body.const(0, DType.F32)), shape), shape, "total")
        with e.loop(e.size(k.extent)) as at:
            e.bind(k, at)
            e.line(f"{total} += {e.value(body.substitute(self.kernel.term, strip.mapping | merged(self.kernel.k, k)))}")
        e.store_results(strip.kernel, total)

    def _held(self, strip: Strip, axis: int) -> Term:
        """The positions along one axis of an accumulator."""
        return self.e.lanes(strip.acc.shape[axis], axis, 2)

    def _halved(self, sums: Term, count: int) -> list[Term]:
        """Cuts the columns into `count` parts, which moves nothing between threads."""
        parts = [sums]
        while len(parts) < count:
            shape = rows, half = self.t.m, parts[0].shape[1] // 2
            pairs = [self.e.let(f"tl.split({x}.reshape({rows}, 2, {half}).permute(0, 2, 1))") for x in parts]
            parts = [Term(f"{pair}[{i}]", shape) for pair in pairs for i in range(2)]
        return parts

    def _results(self, strip: Strip) -> dict[Scalar, Term]:
        """Each gate's share of the accumulator."""
        gates = self._halved(strip.acc, self.gates)
        return {x: gates[self.kernel.gate_of(x)] for x in strip.kernel.nodes if isinstance(x, Result)}

    def _store(self, strip: Strip) -> None:
        e, found = self.e, self.t.result(self.kernel, strip.width) if self.t.tma_store else None
        results, shape = self._results(strip), (self.t.m, strip.width // self.gates)
        if found is None:
            e.store_knowing(strip.kernel, results)
            return
        (store,) = strip.kernel.stores
        with e.knowing(results):
            value = f"{e.spread(e.value(store.value), shape)}.to({scalars.type_name(store.arg.dtype)})"
            if len(found.at) > 2:
                value += f".reshape{found.tensor_map.block}"
            descriptor, at = self._through_map(strip, found)
            e.line(f"{descriptor}.store({at}, {value})")


def _residuals(kernel: Contraction) -> tuple[int, ...]:
    """The positions of the arguments that only the epilogue reads, and only where it stores.

    With a second store, Triton could load such an element again in another thread, after the first had written it.
    """
    if len(kernel.stores) != 1:
        return ()
    store, streamed = kernel.stores[0], set(body.walk(kernel.a, kernel.b))
    elsewhere = {x.arg for x in kernel.nodes if isinstance(x, Load) and (x.offset != store.offset or x in streamed)}
    return tuple(x.position for x in kernel.args if x.dtype is store.arg.dtype and x not in (store.arg, *elsewhere))
