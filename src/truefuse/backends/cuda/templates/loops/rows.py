"""Row reductions, with the work before and after them: softmaxes, norms and sums."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen.dependent_launch import wait_for_inputs
from truefuse.backends.cuda.codegen.emitter import Emitter, Term, broadcast, power_of_two
from truefuse.backends.cuda.codegen.serpentine import overflows_cache, own_tile
from truefuse.backends.cuda.codegen.source import Rendered, finish
from truefuse.backends.cuda.target import VECTOR_BYTES, Gpu
from truefuse.backends.template import Template
from truefuse.ir import Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Fold, Load, Rewriter, is_indirect
from truefuse.schedule.kernel import Loops, extent, flattened, typical_step
from truefuse.schedule.loops import with_loops

_LONGEST_HELD_ROW, _MOST_PIECES = 8192, 8
_FEW_WARPS_EACH = 16


@dataclass(frozen=True)
class RowReduction(Template[Loops, Gpu, Rendered]):
    """A tile of `rows` by `columns`. A row that fits stays in registers; a longer one is read once for each pass.

    A row may be cut into `pieces`, each a tile of its own. A warp then holds a whole row and reduces it by itself.
    With `peeled`, the ends of a long row are taken apart from the rest, which is then read in aligned vectors.
    """

    rows: int
    columns: int
    warps: int
    pieces: int = 1
    peeled: bool = False

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, gpu: Gpu, options: Options) -> Iterator[RowReduction]:
        if not kernel.inner:
            return
        rows, length = max(sym.hint(extent(kernel.outer)), 1), extent(kernel.inner)
        longest = sym.bounds(length)[1]
        is_held = longest <= min(_LONGEST_HELD_ROW, 4 * sym.hint(length))
        columns = power_of_two(longest if is_held else min(max(sym.hint(length), 32), 2048))
        if _runs_down_columns(kernel):
            if is_held and 256 < columns <= 1024 and rows >= 16 * gpu.processors:
                # So many blocks run at once that a second pass would not find their rows in the cache.
                yield from (cls._tiled(height, columns, per_thread=64) for height in (16, 32))
            for height, tile in ((16, 4096), (32, 4096), (64, 8192), (8, 4096), (64, 2048), (16, 8192)):
                height = min(height, power_of_two(rows))
                yield cls._tiled(height, min(columns, tile // height), per_thread=16)
            return
        if not is_held and sym.hint(length) > _LONGEST_HELD_ROW and _ragged_row(kernel):
            yield from (cls(1, warps * columns // 4, warps, peeled=True) for warps in (16, 32, 8))
        if not is_held and sym.hint(length) >= 8 * columns and rows <= 8 * gpu.processors:
            yield from (cls(1, 4 * columns, warps=16), cls(1, 2 * columns, warps=16))

        def whole(tile: int, per_thread: int) -> RowReduction:
            return cls._tiled(min(max(tile // columns, 1), power_of_two(rows)), columns, per_thread)

        def warp_per_row(warps: int, vectors: int) -> list[RowReduction]:
            if not isinstance(length, int) or (piece := math.gcd(length, 256)) < 32:
                return []
            pieces = length // piece
            return [cls(warps * vectors * 256 // piece, piece, warps, pieces)] if 1 < pieces <= _MOST_PIECES else []

        if rows * columns <= 1024 * 2 * gpu.processors:
            yield from (whole(256, 8), whole(256, 4), *warp_per_row(1, 1), whole(1024, 16))
        else:
            yield from (*warp_per_row(4, 1), whole(2048, 16), whole(1024, 32))
            yield from (*warp_per_row(4, 2), whole(1024, 8), whole(4096, 32))

    @classmethod
    def _tiled(cls, rows: int, columns: int, per_thread: int) -> RowReduction:
        return cls(rows, columns, warps=min(max(rows * columns // (32 * per_thread), 1), 16))

    def render(self, kernel: Loops, gpu: Gpu) -> Rendered:
        mapping, (x, r) = flattened(x=kernel.outer, r=kernel.inner)
        kernel = _in_pieces(with_loops(kernel, (x,), (r,), mapping), self.pieces)
        kernel = _in_vectors(kernel) if self.peeled else kernel
        (r,) = kernel.inner
        e = _RowEmitter(kernel, r, self.rows, self.columns, self.warps)
        blocks = sym.ceildiv(x.extent, self.rows)
        e.bind_tile(x, f"{own_tile(e, kernel, gpu, blocks)} * {self.rows}", self.rows, 0, 2)
        if e.is_held:
            e.bind_tile(r, "0", self.columns, 1, 2, whole=r.extent == self.columns)
        # Weights that are loaded early take registers, and with many rows those decide how many run at once.
        # A matrix takes them in any case.
        is_brief = sym.hint(blocks) * self.warps <= _FEW_WARPS_EACH * gpu.processors
        matrices = [y for y in kernel.nodes if isinstance(y, Load) and x in y.vars]
        wait_for_inputs(e, kernel, gpu, blocks, [store.value for store in kernel.stores] if is_brief else matrices)
        along = [store for store in kernel.stores if r in store.vars and not e.is_held]
        once = [store for store in kernel.stores if store not in along]
        e.store_all(once)
        if along:
            # The results must not push out the rows that other blocks are about to read again.
            e.streams = overflows_cache(kernel, gpu)
            with e.loop(0, e.size(r.extent), self.columns) as start:
                e.bind_tile(r, start.text, self.columns, 1, 2)
                e.store_all(along)
        return finish("rows", e, kernel, blocks, self.warps)


class _RowEmitter(Emitter):
    def __init__(self, kernel: Loops, row: Var, rows: int, columns: int, warps: int) -> None:
        super().__init__(kernel, warps)
        self.row, self.columns = row, columns
        # Whatever is the same for all rows must keep its narrow shape if it is summed or stored.
        ends = (*(x.vars for x in kernel.nodes if isinstance(x, Fold)), *(store.vars for store in kernel.stores))
        self.tile = (rows if all(kernel.outer[0] in variables for variables in ends) else 1, columns)
        self.is_held = sym.always_le(row.extent, columns)

    def bind_tile(self, var: Var, start: str, count: int, axis: int, rank: int, whole: bool = False) -> Term:
        value = super().bind_tile(var, start, count, axis, rank, whole)
        if var is self.row and self.is_held and not whole:
            # An empty row is a multiple of the tile too.
            self.bind(var, value, self.let(f"{value} < {self.size(var.extent)}", value.shape, "live"))
        return value

    def pointer(self, position: int, offset: Size) -> Term:
        """A row of weights is loaded as a whole tile, or Triton would pass it between threads to match the others."""
        found = super().pointer(position, offset)
        return Term(self.spread(found, self.tile), self.tile) if found.shape == (1, self.columns) else found

    def fold(self, fold: Fold) -> Term:
        if fold.over != (self.row,):
            return super().fold(fold)
        if self.is_held:
            return self.reduced(fold.combine, fold.dtype, self.along(self.row, fold), 1)
        shape = broadcast(Term("", self.shape_of(fold.vars)), Term("", (1, self.columns)))
        total = self.let(self.identity(fold, shape), shape, "acc")
        with self.loop(0, self.size(self.row.extent), self.columns) as start:
            self.bind_tile(self.row, start.text, self.columns, 1, 2)
            self.accumulate(total, fold, self.along(self.row, fold))
        return self.reduced(fold.combine, fold.dtype, total, 1)


def _runs_down_columns(kernel: Loops) -> bool:
    """Whether it is neighbouring rows that lie side by side in memory, rather than a row's elements."""
    loads = [x for x in kernel.nodes if isinstance(x, Load) and not x.vars.isdisjoint(kernel.inner)]
    is_strided = bool(kernel.outer) and any(typical_step(x.offset, kernel.outer[-1]) == 1 for x in loads)
    return is_strided and not any(typical_step(x.offset, kernel.inner[-1]) == 1 and not x.arg.constant for x in loads)


def _in_pieces(kernel: Loops, count: int) -> Loops:
    """The kernel with its one inner loop `count` times shorter, and each trip doing its place in every piece."""
    if count == 1:
        return kernel
    (row,) = kernel.inner
    place = sym.loop_var("place", row.extent // count)
    return _cut(kernel, place, [piece * place.extent + place for piece in range(count)], [])


def _ragged_row(kernel: Loops) -> Load | None:
    """The first load that runs along a row which is not a whole number of vectors."""
    row, *others = kernel.inner
    if others or not isinstance(row.extent, int):
        return None
    loads = (x for x in kernel.nodes if isinstance(x, Load) and not x.arg.constant and not is_indirect(x.offset))
    along = (x for x in loads if sym.coefficient_of(x.offset, row) == 1)
    return next((x for x in along if row.extent * x.arg.dtype.itemsize % VECTOR_BYTES), None)


def _in_vectors(kernel: Loops) -> Loops:
    """The kernel with its inner loop kept to the aligned vectors of a ragged row, and the ends done one by one."""
    if (load := _ragged_row(kernel)) is None:
        return kernel
    (row,), vector = kernel.inner, VECTOR_BYTES // load.arg.dtype.itemsize
    start, length = load.offset - row, sym.hint(row.extent)
    place = sym.loop_var("place", middle := (length - vector + 1) // vector * vector)
    aligned = sym.ceildiv(start, vector) * vector - start
    ends = [i + middle * ((i + 2 * vector - -start % vector) // (2 * vector)) for i in range(length - middle)]
    return _cut(kernel, place, [aligned + place], ends)


def _cut(kernel: Loops, place: Var, runs: Sequence[Size], points: Sequence[Size]) -> Loops:
    """Between them, `runs` over `place` and single `points` take each position of the row once."""
    (row,) = kernel.inner
    pieces = [Rewriter({row: at}) for at in (*runs, *points)]

    def cut(x: body.Scalar) -> body.Scalar:
        if not isinstance(x, Fold) or x.over != (row,):
            return x
        parts, combine = [piece(x.body) for piece in pieces], functools.partial(body.apply, x.combine)
        folded: body.Scalar = Fold(x.combine, (place,), functools.reduce(combine, parts[: len(runs)]))
        return functools.reduce(combine, parts[len(runs) :], folded)

    kernel = kernel.rewritten(Rewriter(visit=cut))
    stores = dict.fromkeys(store.rewritten(piece) for piece in pieces for store in kernel.stores)
    return dataclasses.replace(kernel, stores=tuple(stores), inner=(place,))
