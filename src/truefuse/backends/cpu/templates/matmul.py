"""Matmuls and convolutions on register tiles.

A piece is a block of rows times one panel of columns. Rows are read in place through a table of pointers, one for each
row and tap, and are copied only if their elements are not adjacent values of the type that is summed. The store hooks
run on a few tiles at a time, while the sums are in the first-level cache.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cpu.codegen import microkernel, packing, panels
from truefuse.backends.cpu.codegen.function import CFunction, with_result
from truefuse.backends.cpu.codegen.microkernel import RowTable, span
from truefuse.backends.cpu.codegen.tiles import Tile, dots, dots_for_levels, tiles
from truefuse.backends.cpu.codegen.vectors import VectorWriter
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.cpu.templates import columns
from truefuse.backends.template import Template
from truefuse.ir import DType, Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load
from truefuse.schedule.kernel import Contraction, Store, Vars, extent, merged, position, typical_step

_LONGEST_CHUNK = 768
"""Instructions along k between visits to the sums. It keeps a panel cached, and bounds the rounding error."""

_SHORTEST_RUN = 8
"""A row's taps are copied side by side if each is shorter than this."""

_WIDENING_CYCLES = 2
"""For one vector of narrow weights, from memory to scratch memory."""
_COPY_RATE = 32
"""Bytes a cycle, for rows that are copied."""
_HEIGHTS, _TALL, _AMX_HEIGHTS = (4, 8, 12, 16, 24, 32, 48, 64), (96, 192), (1, 2, 4, 8, 12)
"""Of a block, in tiles."""


@dataclass(frozen=True)
class PackedMatmul(Template[Contraction, Cpu, CFunction]):
    """A block has `rows` rows, and a panel has the columns of one `tile`."""

    tile: Tile
    rows: int

    renders = Contraction

    @classmethod
    def candidates(cls, kernel: Contraction, cpu: Cpu, options: Options) -> list[Self]:
        if not _suits(kernel := _with_stored_levels(kernel), cpu):
            return []
        sizes = _typical_sizes(kernel)
        if kernel.sums_levels:
            shapes = [tile for dot in dots_for_levels(cpu, kernel.dtype) for tile in tiles(cpu, DType.I8, dot)]
        elif _suits_dots(kernel, sizes) and (offered := dots(cpu, kernel.dtype)):
            shapes = [tile for dot in offered for tile in tiles(cpu, kernel.dtype, dot)]
        else:
            shapes = tiles(cpu, kernel.dtype.wide)
        # Every block packs its own panels, unless that was done at build time.
        heights = _HEIGHTS if sizes.is_prepacked else _HEIGHTS + _TALL
        found = [
            cls(tile, microkernel.even_length(sizes.m, tile.rows * count, tile.rows))
            for tile in shapes
            for count in (_AMX_HEIGHTS if tile.is_amx else heights)
        ]
        return sorted(found, key=lambda x: x.rows)

    def estimate(self, kernel: Contraction, cpu: Cpu) -> float:
        """For the slowest thread."""
        sizes, tile = _typical_sizes(kernel), self.tile
        blocks, count = math.ceil(sizes.m / self.rows), math.ceil(sizes.n / tile.columns)
        compute, panel_bytes = tile.cycles(math.ceil(sizes.m / blocks), sizes.k), sizes.k * tile.step_bytes
        if sizes.is_prepacked and sizes.weight_bits < 8 * tile.stored.itemsize:
            compute += _WIDENING_CYCLES * sizes.k * tile.vectors if sizes.m > panels.FEW_ROWS else 0
            panel_bytes = sizes.k * tile.columns * sizes.weight_bits // 8
        fetch = 0 if count * panel_bytes <= cpu.l2_bytes else panel_bytes / cpu.memory_rate
        piece = max(compute, fetch) + fetch / 6 + 100 if sizes.is_prepacked else compute + panel_bytes / 4
        taps = None if tile.is_amx else _split(_with_planes_apart(_with_stored_levels(kernel)), tile)[0]
        block_bytes = self.rows * tile.row_type.itemsize * sizes.k / sym.hint(extent(taps or ()))
        if block_bytes > cpu.l2_bytes:
            piece += block_bytes / cpu.l3_rate / 4
        if tile.dot and taps is None:
            piece += block_bytes / _COPY_RATE / count
        return (math.ceil(sizes.batch * blocks * count / cpu.threads) + microkernel.drift(cpu)) * piece

    @property
    def packing(self) -> Hashable:
        return self.tile.columns, self.tile.steps, self.tile.depth_multiple

    def render(self, kernel: Contraction, cpu: Cpu) -> CFunction:
        return _PanelWriter(_with_planes_apart(_with_stored_levels(kernel)), cpu, self).write()


@dataclass(frozen=True)
class _ProductSizes:
    batch: int
    m: int
    n: int
    k: int
    is_prepacked: bool
    weight_bits: int


def _suits(kernel: Contraction, cpu: Cpu) -> bool:
    """Whether tiles beat plain loops. They need columns to share each load, and rows to repay packing at run time."""
    if kernel.sum_dtype not in (DType.F32, DType.F64, DType.I32) or not kernel.n or not kernel.k:
        return False
    if kernel.sums_levels:
        return _has_plain_weights(kernel)
    if sym.bounds(extent(kernel.n))[1] * 4 <= cpu.lanes and _suits_loops(kernel, cpu):
        return False
    if kernel.windows and kernel.batch and sym.hint(extent(kernel.n)) * sym.hint(kernel.k[-1].extent) < 16:
        return False
    return panels.is_prepacked(kernel) or not (sym.bounds(extent(kernel.m))[1] < 4 or _suits_columns(kernel, cpu))


def _suits_columns(kernel: Contraction, cpu: Cpu) -> bool:
    """Whether a few rows meet a large matrix, whose own rows are better read in order than a panel at a time."""
    b, rows = kernel.b, extent(kernel.m)
    if not (isinstance(b, Load) and isinstance(rows, int) and len(kernel.m) == 1 and not kernel.windows):
        return False
    is_large = sym.hint(extent(kernel.k + kernel.n)) * b.arg.dtype.itemsize > 4 * cpu.l2_bytes
    is_wide = typical_step(b.offset, kernel.n[-1]) == 1 and sym.hint(kernel.n[-1].extent) >= columns.NARROWEST
    return rows <= columns.MOST_SHARING and is_large and is_wide


def _suits_dots(kernel: Contraction, sizes: _ProductSizes) -> bool:
    """Whether `b` is floats that were packed at build time, or that enough rows meet to repay pairing them."""
    if sizes.is_prepacked:
        return _has_plain_weights(kernel) and kernel.b.dtype.is_float
    return kernel.dtype.is_half and kernel.holes is None and sizes.m > panels.FEW_ROWS


def _has_plain_weights(kernel: Contraction) -> bool:
    return kernel.holes is None and packing.is_packable(kernel.b, kernel.n + kernel.k)


def _with_stored_levels(kernel: Contraction) -> Contraction:
    """The tiles widen 8-bit weights by themselves."""
    b = kernel.b
    while isinstance(b, body.Apply) and (b.fn == "cast" or b.fn in body.ROUNDINGS) and b.dtype is DType.F32:
        b = b.args[0]
    narrow = dataclasses.replace(kernel, b=b) if b is not kernel.b and b.dtype is DType.I8 else kernel
    return narrow if _has_plain_weights(narrow) else kernel


def _suits_loops(kernel: Contraction, cpu: Cpu) -> bool:
    """Whether plain loops could run the sum or the rows along the lanes."""
    loads = [x for x in body.walk(kernel.a, kernel.b) if isinstance(x, Load)]
    long = (var for var in (kernel.k[-1], *kernel.m[-1:]) if sym.hint(var.extent) >= 2 * cpu.lanes)
    return any(all(typical_step(x.offset, var) <= 1 for x in loads) for var in long)


def _with_planes_apart(kernel: Contraction) -> Contraction:
    """If the output is transposed, moves to `batch` the leading variables of `m` that would break its rows' run."""
    first = _adjacent_from(kernel.stores[0].offset, kernel.m)
    if sym.hint(extent(kernel.m[first:])) < 64:
        return kernel
    return dataclasses.replace(kernel, batch=kernel.m[:first] + kernel.batch, m=kernel.m[first:])


def _adjacent_from(offset: Size, variables: Vars) -> int:
    """The first of the trailing variables that together step through adjacent elements."""
    first = len(variables)
    while first and sym.coefficient_of(offset, variables[first - 1]) == extent(variables[first:]):
        first -= 1
    return first


@functools.lru_cache(1)
def _typical_sizes(kernel: Contraction) -> _ProductSizes:
    kernel = _with_planes_apart(_with_stored_levels(kernel))
    batch, m, n, k = (max(sym.hint(extent(x)), 1) for x in (kernel.batch, kernel.m, kernel.n, kernel.k))
    # The hint of a symbolic size may be far too small, and a block that is too large for the rows costs little.
    m = m if sym.is_static(extent(kernel.m)) else int(min(max(m, 192), sym.bounds(extent(kernel.m))[1]))
    return _ProductSizes(batch, m, n, k, panels.is_prepacked(kernel), panels.stored_bits(kernel))


def _split(kernel: Contraction, tile: Tile) -> tuple[Vars | None, Vars]:
    """The taps, and the variables that run through adjacent elements of `a`. The taps are None if `a` needs copying."""
    a, k = kernel.a, kernel.k
    if not isinstance(a, Load):
        return None, k[-1:]
    first = _adjacent_from(a.offset, k)
    adjacent = k[min(first, len(k) - 1) :]
    while not a.mask.vars.isdisjoint(k[first:]):
        first += 1
    taps, run = k[:first], k[first:]
    long_enough = not taps or (sym.hint(extent(run)) >= _SHORTEST_RUN and sym.is_static(extent(taps)))
    is_whole = tile.is_amx or sym.mod(extent(run), tile.steps) == 0
    return (taps, run) if a.arg.dtype is tile.row_type and run and long_enough and is_whole else (None, adjacent)


class _PanelWriter:
    def __init__(self, kernel: Contraction, cpu: Cpu, plan: PackedMatmul) -> None:
        self.tile, self.block_rows, self.dtype = plan.tile, plan.rows, plan.tile.row_type
        self.row, self.column = sym.loop_var("row", extent(kernel.m)), sym.loop_var("column", extent(kernel.n))
        self.flat = {**merged(kernel.m, self.row), **merged(kernel.n, self.column)}
        self.panel = sym.loop_var("panel", sym.ceildiv(self.column.extent, self.tile.columns))
        self.weights = panels.panels_for(kernel, self.tile)
        self.kernel, self.writer = self.weights.kernel, VectorWriter(self.weights.kernel, cpu)
        self.taps, self.run = _split(kernel, self.tile)
        self.is_copied = self.taps is None or self.tile.is_amx
        self.tap_count = 1 if self.is_copied else sym.hint(extent(self.taps or ()))
        multiple = self.tile.depth_multiple
        self.depth = sym.ceildiv(extent(kernel.k), multiple) * multiple if self.is_copied else extent(self.run)
        offsets = [store.rewritten(body.Rewriter(self.flat)).offset for store in kernel.stores]
        self.is_transposed = all(typical_step(x, self.row) == 1 < typical_step(x, self.column) for x in offsets)
        self.group_rows = 2 * self.tile.rows
        """So many rows are multiplied and then stored. If the lanes run down them, they are whole vectors."""
        if self.is_transposed:
            self.group_rows = max(min(math.lcm(self.group_rows, cpu.lanes), self.block_rows), self.group_rows)

    def write(self) -> CFunction:
        kernel, writer = self.kernel, self.writer
        block = sym.loop_var("block", sym.ceildiv(self.row.extent, self.block_rows))
        table = RowTable(writer, self.block_rows, 0, self.dtype) if self.is_copied else self._table_of_runs()
        # Groups and heads interleave in memory, so they take turns on one block of rows while that is cached.
        near = []
        if isinstance(kernel.a, Load) and kernel.m:
            row_step = typical_step(kernel.a.offset, kernel.m[-1])
            near = [var for var in kernel.batch if typical_step(kernel.a.offset, var) < row_step]
        counters = (*(var for var in kernel.batch if var not in near), block, *near, self.panel)
        with writer.pieces(counters) as piece:
            first, count = span(writer, "first_row", block, self.block_rows, self.row.extent)
            with microkernel.unless_held(writer, piece // self.panel.extent):
                self._fill_table(table, first, count)
            with writer.barrier():
                self._multiply(table, first, count)
        kind = "conv" if kernel.windows else "matmul"
        return CFunction.of(kind, kernel, writer, extent(counters), self.weights.packed)

    def _table_of_runs(self) -> RowTable:
        is_masked = isinstance(self.kernel.a, Load) and self.kernel.a.mask is not body.TRUE
        count = self.block_rows * extent(self.taps or ())
        return RowTable(self.writer, count, extent(self.run) if is_masked else 0, self.dtype)

    def _point_at_runs(self, table: RowTable, taps: Vars, first: Var, count: Size) -> None:
        table.clear_zeros()
        start = body.substitute(self.kernel.a, {**self.flat, **dict.fromkeys(self.run, 0)})
        assert isinstance(start, Load)
        with self.writer.loop(self.row, first, first + count):
            self._point_at_taps(table, (self.row - first) * extent(taps), taps, start)

    def _fill_table(self, table: RowTable, first: Var, count: Size) -> None:
        writer, row, k, itemsize = self.writer, self.row, self.kernel.k, self.dtype.itemsize
        if self.taps is not None and not self.is_copied:
            self._point_at_runs(table, self.taps, first, count)
            return
        # An odd number of cache lines for each row keeps a tile's rows in different sets of the cache.
        line = 64 // min(itemsize, 4)
        step = sym.ceildiv(self.depth, 2 * line) * 2 * line + line
        copy, outer = writer.reserve("copy", self.dtype, self.block_rows * step), k[: len(k) - len(self.run)]
        table.point_into(copy, self.block_rows, step)
        if self.dtype.is_float and (spare := self.depth - extent(k)) != 0:
            # The weights are zero there, which would not make up for a NaN.
            with writer.loop(row, first, first + count):
                end = writer.address(copy, (row - first) * step + extent(k))
                writer.line(f"__builtin_memset({end}, 0, {writer.index(spare * itemsize)});")
        if self.taps is not None:
            self._point_at_runs(runs := self._table_of_runs(), self.taps, first, count)
            sizes = ", ".join(map(writer.index, (count, extent(self.taps), extent(self.run) * itemsize)))
            writer.line(f"join_runs({runs.pointer}, {sizes}, {writer.address(copy, 0)}, {step * itemsize});")
            return
        run = sym.loop_var("run", extent(self.run))
        element = body.substitute(self.kernel.a, {**self.flat, **merged(self.run, run)})
        element = body.apply("cast", element, dtype=self.dtype.wide)
        with writer.loop(row, first, first + count):
            writer.stores([Store(copy, (row - first) * step + position((*outer, run)), element)], (*outer, run))

    def _point_at_taps(self, table: RowTable, first: Size, taps: Vars, start: Load) -> None:
        writer, entry, header = self.writer, first + position(taps), ""
        if start.mask is not body.TRUE and self.kernel.reads_strided_image:
            # A window lies inside the image if two opposite corners do, and most windows do.
            corners = (dict.fromkeys(taps, 0), {tap: tap.extent - 1 for tap in taps})
            inside = body.all_of(body.substitute(start.mask, corner) for corner in corners)
            with writer.block(f"if ({writer.value(inside)})"), writer.loops(taps):
                table.put(entry, Load(start.arg, start.offset, body.TRUE))
            header = "else"
        with writer.block(header) if header else writer.barrier(), writer.loops(taps):
            table.put(entry, start)

    def _chunks(self) -> tuple[Var, int, Size]:
        """A counter for the stretches of k, and the taps and the depth of a whole one."""
        # AMX goes through a stretch so fast that it must come from the first-level cache.
        longest = _LONGEST_CHUNK // self.dtype.itemsize if self.tile.is_amx else _LONGEST_CHUNK * self.tile.steps
        if isinstance(self.depth, int) and self.depth <= longest:
            taps = microkernel.even_length(self.tap_count, longest // self.depth)
            return sym.loop_var("chunk", math.ceil(self.tap_count / taps)), taps, self.depth
        multiple = max(self.weights.depth_multiple, 16)
        depth = microkernel.even_length(self.depth, longest, multiple) if isinstance(self.depth, int) else longest
        return sym.loop_var("chunk", self.tap_count * sym.maximum(sym.ceildiv(self.depth, depth), 1)), 1, depth

    def _multiply(self, table: RowTable, first: Var, count: Size) -> None:
        writer, tile, (chunk, chunk_taps, chunk_depth) = self.writer, self.tile, self._chunks()
        group_rows = self.group_rows
        held_rows = group_rows if chunk.extent == 1 else self.block_rows
        sums = writer.reserve("sums", self.kernel.sum_dtype, held_rows * tile.columns)
        left, width = span(writer, "first_column", self.panel, tile.columns, self.column.extent)
        self.weights.open(writer, panels.Place(self.panel, self.column, left, width))
        with writer.loop(chunk):
            cuts = chunk.extent // self.tap_count if chunk_depth != self.depth else 1
            tap, taps = span(writer, "first_tap", chunk // cuts, chunk_taps, self.tap_count)
            start = chunk % cuts * chunk_depth
            depth = sym.minimum(chunk_depth, self.depth - start)
            stretch = self.weights.stretch(writer, tap * self.depth + start, taps * depth, chunk_taps * chunk_depth)
            step_bytes = self.weights.step_bytes
            # While the block's tiles run, the next stretch of the weights arrives in the second-level cache.
            pace = min(math.ceil(step_bytes * tile.rows / self.block_rows), 64) if self.weights.packed else 0
            with writer.loop(group := sym.loop_var("group", sym.ceildiv(count, group_rows)), 0, group.extent):
                done = group * group_rows
                rows, held = sym.minimum(group_rows, count - done), 0 if chunk.extent == 1 else done * tile.columns
                result = Load(sums, held + (self.row - first - done) * tile.columns + self.column - left, body.TRUE)
                stores = with_result(self.kernel.stores, result, self.flat)
                ahead = taps * depth * (step_bytes + group_rows // tile.rows * pace * group)
                soon = f"(char *){stretch.source} + {writer.index(ahead)}"
                if self._streams_rows():
                    entry = writer.index(done * self.tap_count + tap)
                    soon = f"{table.pointer}[{entry}] + {writer.index(group_rows * self.depth)}"
                    pace = self.dtype.itemsize * tile.rows
                microkernel.call(
                    writer,
                    stretch.multiplier,
                    self._prefetch_list(stores, chunk, first + done, rows, left),
                    rows=table.at(done * self.tap_count + tap),
                    count=rows,
                    row_step=self.tap_count,
                    taps=taps,
                    start=start,
                    depth=depth,
                    panel=stretch.panel,
                    factors=stretch.factors,
                    c=writer.address(sums, held),
                    c_step=tile.columns,
                    accumulate=chunk,
                    soon=soon,
                    soon_step=pace,
                )
                with writer.block(f"if ({writer.index(chunk)} == {writer.index(chunk.extent - 1)})"):
                    if self.kernel.holes is not None:
                        panel, place = self.weights.weights, self.weights.start + self.column - left
                        again = microkernel.sum_without_holes(self.kernel, panel, place, tile.columns, self.flat)
                        with (
                            microkernel.unless_finite(writer, sums, held, rows * tile.columns),
                            writer.loop(self.row, first + done, first + done + rows),
                            writer.vector_loop(self.column, left, left + width),
                        ):
                            writer.store(Store(sums, result.offset, again))
                    self._store(stores, first + done, rows, left, width)

    def _streams_rows(self) -> bool:
        """Whether the weights stay cached, and it is the rows, one after another in memory, that are worth fetching."""
        a = body.substitute(self.kernel.a, self.flat)
        weight_bytes = sym.hint(self.weights.step_bytes * self.panel.extent * extent(self.kernel.k))
        if weight_bytes > self.writer.cpu.l2_bytes // 2 or self.taps != () or self.is_copied:
            return False
        return isinstance(a, Load) and sym.coefficient_of(a.offset, self.row) == self.depth

    def _prefetch_list(
        self, stores: list[Store], chunk: Var, first: Size, count: Size, left: Var
    ) -> microkernel.PrefetchList | None:
        """Lists the lines that the store hooks of these rows will read and write, if those may be far away."""
        writer, tile = self.writer, self.tile
        far = microkernel.far_accesses(writer.cpu, stores, self.row, self.column, tile)
        found = [(access.arg, sym.substitute(access.offset, {self.column: left})) for access in far]
        if not found:
            return None
        wanted = microkernel.PrefetchList(
            writer, self.group_rows * sum(microkernel.lines(arg, tile.columns) for arg, _ in found)
        )
        with (
            writer.block(f"if ({writer.index(chunk)} == {writer.index(chunk.extent - 1)})"),
            writer.loop(self.row, first, first + count),
        ):
            for arg, offset in found:
                wanted.add(arg, offset, tile.columns)
        return wanted

    def _store(self, stores: list[Store], first: Size, count: Size, left: Var, width: Size) -> None:
        writer, row, column = self.writer, self.row, self.column
        if self.is_transposed:
            # Gathering from the sums is far cheaper than scattering to it.
            writer.bind(size := sym.symbol("rows in group", 1, self.group_rows), writer.named(count))
            down = sym.loop_var("down", size)
            with writer.loop(column, left, left + width), writer.vector_loop(down):
                for store in stores:
                    writer.store(moved := store.rewritten(body.Rewriter({row: first + down})))
                    # Each column is a stream of its own, and the hardware follows only a few.
                    writer.prefetch(moved.arg, moved.offset + self.group_rows)
            return
        with writer.loop(row, first, first + count), writer.vector_loop(column, left, left + width):
            for store in stores:
                writer.store(store)
