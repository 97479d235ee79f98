"""Where a product's panels come from: packed as it runs, packed at build time, or widened from narrow weights."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from truefuse.backends.cpu.codegen import block_scaled, microkernel, packing
from truefuse.backends.cpu.codegen.function import Packed
from truefuse.backends.cpu.codegen.tiles import Tile
from truefuse.backends.cpu.codegen.vectors import VectorWriter
from truefuse.ir import DType, Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.block_scaled import BlockScaled
from truefuse.schedule.body import Arg, Load, Rewriter, Scalar
from truefuse.schedule.kernel import Contraction, Store, Vars, extent, merged

FEW_ROWS = 16
"""So many rows widen narrow weights in registers. More would do that over and over, so their block does it once."""


@dataclass(frozen=True)
class Place:
    """The columns of a piece: `width` of them from `left` on, which `column` runs over. They make up one `panel`."""

    panel: Var
    column: Var
    left: Var
    width: Size


@dataclass(frozen=True)
class Stretch:
    """Some steps of a panel, as C text: the routine for them, what that reads, and where they lie in the weights."""

    multiplier: str
    panel: str
    source: str
    factors: str = "0"


def is_prepacked(kernel: Contraction) -> bool:
    return packing.is_packable(kernel.b, kernel.n + kernel.k) or block_scaled.packable(kernel) is not None


def stored_bits(kernel: Contraction) -> int:
    """Of each weight that is packed at build time."""
    found = block_scaled.packable(kernel)
    return found.bits if found else 8 * _packed_as(kernel).itemsize


def panels_for(kernel: Contraction, tile: Tile) -> PanelSource:
    if found := block_scaled.packable(kernel):
        return _BlockScaledPanels(kernel, tile, found)
    if is_prepacked(kernel):
        return _PackedPanels(kernel, tile)
    return _PairedPanels(kernel, tile) if tile.dot else PanelSource(kernel, tile)


def _packed_as(kernel: Contraction) -> DType:
    return DType.I8 if kernel.b.dtype is DType.I8 else kernel.dtype


class PanelSource:
    """Packs each piece's panel into scratch memory. `kernel` has the arguments that the code is to be given."""

    weights: Arg
    start: Size = 0
    packed: Packed = ()

    def __init__(self, kernel: Contraction, tile: Tile) -> None:
        self.kernel, self.tile = kernel, tile
        self.depth_multiple, self.step_bytes = tile.depth_multiple, tile.step_bytes

    def open(self, writer: VectorWriter, place: Place) -> None:
        """Sets `weights` and `start` to where the piece's panel is."""
        kernel, tile = self.kernel, self.tile
        self.weights = writer.reserve("panel", tile.stored, extent(kernel.k) * tile.columns)
        start = Store(self.weights, 0, body.substitute(kernel.b, merged(kernel.n, place.column)))
        microkernel.pack_panel(writer, tile, start, kernel.k, place.column, place.left, place.width)

    def stretch(self, writer: VectorWriter, first: Size, steps: Size, most_steps: Size) -> Stretch:
        source = self._source(writer, first)
        return Stretch(microkernel.declare(writer, self.tile.name, self.tile.routine), source, source)

    def _source(self, writer: VectorWriter, first: Size) -> str:
        offset = self.start + first * (self.step_bytes // self.weights.dtype.itemsize)
        return writer.define("const void *", writer.address(self.weights, offset), "panel")


class _PairedPanels(PanelSource):
    """Two steps of a column's bfloat16 are packed as the bits of one float32."""

    def open(self, writer: VectorWriter, place: Place) -> None:
        kernel, depth = self.kernel, extent(self.kernel.k)
        pair = sym.loop_var("pair", sym.ceildiv(depth, self.depth_multiple) * (self.depth_multiple // 2))
        step = sym.loop_var("step", depth)
        element = body.substitute(kernel.b, {**merged(kernel.n, place.column), **merged(kernel.k, step)})
        self.weights = writer.reserve("panel", DType.F32, pair.extent * self.tile.columns)
        words = dataclasses.replace(self.tile, stored=DType.F32, dot=None)
        start = Store(self.weights, 0, _adjacent_pair(writer, element, step, pair) or _joined_pair(element, step, pair))
        microkernel.pack_panel(writer, words, start, (pair,), place.column, place.left, place.width)


def _adjacent_pair(writer: VectorWriter, element: Scalar, step: Var, pair: Var) -> Scalar | None:
    """One load, if the pairs lie together in memory and on a boundary of 32 bits."""
    if not isinstance(element, Load) or element.arg.dtype is not DType.BF16 or element.mask is not body.TRUE:
        return None
    rest = element.offset - step
    if step in sym.variables(rest) or sym.mod(rest, 2) != 0 or sym.mod(step.extent, 2) != 0:
        return None
    arg = Arg(element.arg.position, DType.F32, element.arg.size // 2)
    writer.pointers[arg] = f"((const f32 *){writer.pointers[element.arg]})"
    return Load(arg, rest // 2 + pair, body.nonnegative(step.extent // 2 - 1 - pair))


def _joined_pair(element: Scalar, step: Var, pair: Var) -> Scalar:
    def bits(at: Size) -> Scalar:
        inside = body.substitute(element, {step: sym.minimum(at, step.extent - 1)})
        value = body.apply("where", body.nonnegative(step.extent - 1 - at), inside, body.const(0, DType.F32))
        return body.apply("bitcast", value, dtype=DType.U32)

    low = body.apply("shr", bits(2 * pair), body.const(16, DType.U32))
    return body.apply("bitcast", body.apply("or", low, bits(2 * pair + 1)), dtype=DType.F32)


class _PackedPanels(PanelSource):
    def __init__(self, kernel: Contraction, tile: Tile) -> None:
        assert isinstance(kernel.b, Load)
        stored, shape = _packed_as(kernel), {"steps": tile.steps, "depth_multiple": tile.depth_multiple}
        self.panels = _panels(kernel, kernel.b, kernel.k, tile, stored, **shape)
        kernel, self.weights = packing.with_packed_argument(kernel, self.panels, self.panels.size)
        super().__init__(kernel, tile)
        self.packed, self.step_bytes = ((self.weights.position, self.panels),), tile.columns * stored.itemsize

    def open(self, writer: VectorWriter, place: Place) -> None:
        self.start = self.panels.start(place.panel)

    def stretch(self, writer: VectorWriter, first: Size, steps: Size, most_steps: Size) -> Stretch:
        if self.weights.dtype is self.tile.stored:
            return super().stretch(writer, first, steps, most_steps)
        source, has_few = self._source(writer, first), self._has_few_rows()
        if has_few is body.TRUE:
            return Stretch(self._narrow_multiplier(writer), source, source)
        copy = writer.reserve("widened", self.tile.stored, most_steps * self.tile.columns)
        multiplier, panel = microkernel.declare(writer, self.tile.name, self.tile.routine), writer.address(copy, 0)
        is_few = writer.value(has_few)
        with writer.block(f"if (!{is_few})"):
            self._widen(writer, copy, first, steps, most_steps)
        if has_few is body.FALSE:
            return Stretch(multiplier, panel, source)
        either = f"({is_few} ? {self._narrow_multiplier(writer)} : {multiplier})"
        return Stretch(either, f"{is_few} ? {source} : {panel}", source)

    def _has_few_rows(self) -> Scalar:
        return body.nonnegative(FEW_ROWS - extent(self.kernel.m))

    def _narrow_multiplier(self, writer: VectorWriter) -> str:
        narrow = dataclasses.replace(self.tile, stored=self.weights.dtype)
        return microkernel.declare(writer, narrow.name, narrow.routine)

    def _widen(self, writer: VectorWriter, copy: Arg, first: Size, steps: Size, most_steps: Size) -> None:
        columns = self.tile.columns
        step, lane = sym.loop_var("step", most_steps), sym.loop_var("lane", self.tile.lanes)
        with writer.loop(step, 0, steps), writer.vector_loop(lane):
            for left in range(0, columns, self.tile.lanes):
                at = step * columns + left + lane
                weight = Load(self.weights, self.start + first * columns + at, body.TRUE)
                writer.store(Store(copy, at, body.apply("cast", weight, dtype=copy.dtype)))


class _BlockScaledPanels(_PackedPanels):
    """The levels and the loads of their factors are only rearranged, so each stays as narrow as it came."""

    def __init__(self, kernel: Contraction, tile: Tile, found: BlockScaled) -> None:
        self.found, byte = found, found.byte
        self.panels = _panels(kernel, byte, found.bytes_along, tile, byte.arg.dtype, steps=4 if found.bits == 4 else 1)
        loads = [x for x in body.walk(found.scale, found.offset) if isinstance(x, Load)]
        self.factors = {
            x: _panels(kernel, x, (found.group,), tile, x.arg.dtype)
            for x in loads
            if found.group in x.vars and not x.vars.isdisjoint(kernel.n)
        }
        packings = [self.panels, *self.factors.values()]
        kept = [x for x in loads if x not in self.factors]
        kernel, args = packing.with_packed_arguments(kernel, [(x, x.size) for x in packings], kept)
        PanelSource.__init__(self, kernel, tile)
        self.weights, *self.factor_args = args
        self.packed = tuple((arg.position, panels) for arg, panels in zip(args, packings))
        self.depth_multiple, self.step_bytes = found.length, tile.columns * found.bits // 8

    def open(self, writer: VectorWriter, place: Place) -> None:
        super().open(writer, place)
        self.place = place

    def stretch(self, writer: VectorWriter, first: Size, steps: Size, most_steps: Size) -> Stretch:
        self.factor_table = self._factor_table(writer, first, steps, most_steps)
        return dataclasses.replace(super().stretch(writer, first, steps, most_steps), factors=self.factor_table)

    def _factor_table(self, writer: VectorWriter, first: Size, steps: Size, most_steps: Size) -> str:
        found, place, columns = self.found, self.place, self.tile.columns
        table = writer.reserve("factors", DType.F32, most_steps // found.length * 2 * columns)
        within, earliest = place.column - place.left, first // found.length
        moved = {
            load: Load(arg, panels.start(place.panel) + found.group * columns + within, body.TRUE)
            for (load, panels), arg in zip(self.factors.items(), self.factor_args)
        }
        packed, flat = Rewriter(visit=lambda x: moved.get(x, x)), merged(self.kernel.n, place.column)
        if place.width != columns:
            clear = f"__builtin_memset({writer.address(table, 0)}, 0, {writer.index(4 * table.size)});"
            writer.line(f"if ({writer.index(place.width)} < {columns}) {clear}")
        with (
            writer.loop(found.group, earliest, earliest + steps // found.length),
            writer.vector_loop(place.column, place.left, place.left + place.width),
        ):
            for row, factor in enumerate((found.scale, found.offset)):
                at = (2 * (found.group - earliest) + row) * columns + within
                writer.store(Store(table, at, body.substitute(packed(factor), flat)))
        return writer.address(table, 0)

    def _has_few_rows(self) -> Scalar:
        return body.nonnegative(FEW_ROWS // 2 - extent(self.kernel.m))

    def _narrow_multiplier(self, writer: VectorWriter) -> str:
        return microkernel.declare(
            writer, block_scaled.name(self.found, self.tile), block_scaled.routine(self.found, self.tile)
        )

    def _widen(self, writer: VectorWriter, copy: Arg, first: Size, steps: Size, most_steps: Size) -> None:
        name, source = f"{block_scaled.name(self.found, self.tile)}_widen", self._source(writer, first)
        writer.links.add(block_scaled.routine(self.found, self.tile))
        writer.line(f"widener {name};")
        writer.line(f"{name}({source}, {self.factor_table}, {writer.index(steps)}, {writer.address(copy, 0)});")


def _panels(kernel: Contraction, load: Load, k: Vars, tile: Tile, dtype: DType, **shape: int) -> packing.Panels:
    batch = tuple(var for var in kernel.batch if var in load.vars)
    return packing.Panels(load.arg.position, load.offset, batch, kernel.n, k, tile.columns, dtype, **shape)
