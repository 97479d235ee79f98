"""The two roles of a warp-specialised matmul: the producer fills a ring of stages, and a consumer empties it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from truefuse.backends.cuda.codegen import scalars, split_k, tma
from truefuse.backends.cuda.codegen.dependent_launch import preload
from truefuse.backends.cuda.codegen.emitter import Term
from truefuse.backends.cuda.codegen.gluon import GluonEmitter, as_matrix
from truefuse.backends.cuda.codegen.tma import TmaAccess
from truefuse.backends.cuda.target import VECTOR_BYTES
from truefuse.backends.cuda.templates.matmul.tiles import promotes
from truefuse.backends.cuda.templates.matmul.writer import MatmulWriter, Strip
from truefuse.ir import DType, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import ROUNDINGS, Apply, Load, Result, Scalar
from truefuse.schedule.kernel import Contraction, typical_step

_PIECE = 64
"""The scales and biases of more columns would not fit in the registers beside the sums."""


class _LayoutChange(NamedTuple):
    """The `node` at which the epilogue of a `result` changes layout, as `dtype`. `head` is that node before it does."""

    result: Result
    node: Scalar
    head: Scalar
    dtype: DType


class _MatmulRole(MatmulWriter):
    e: GluonEmitter

    @property
    def operands(self) -> list[TmaAccess]:
        found = [self.t.left(self.kernel), *(self.t.right(self.kernel, strip.width) for strip in self.strips)]
        return [x for x in found if x is not None]

    def _stage(self, tile: Term, at: Term) -> tuple[Term, Term, Term]:
        """How many steps the block has taken, the stage that this one uses, and the phase of that stage's barriers."""
        t, e = self.t, self.e
        earlier = f"{self._tiles_before(tile)} * {e.size(self.step.extent)} + " if t.persistent else ""
        taken = e.let(f"tl.cast({earlier}{at}, tl.int32)", name="taken")
        return taken, e.let(f"{taken} % {t.stages}", name="stage"), e.let(f"{taken} // {t.stages} & 1", name="phase")

    def _right(self, strip: int, stage: Term, tap: int) -> str:
        return f"right{strip}.index({f'{stage} * {self.t.taps} + {tap}' if self.t.taps > 1 else stage})"

    def _tiles_before(self, tile: Term) -> str:
        return f"tl.cast({tile} // {self.t.persistent * self.gpu.processors}, tl.int32)"


class MatmulProducer(_MatmulRole):
    def write(self) -> None:
        """The first stages get their weights while the kernel before this one still runs."""
        t, e, b = self.t, self.e, self.kernel.b
        steps = self.step.extent // t.split_k
        early = min(t.stages, steps) if isinstance(steps, int) and isinstance(b, Load) and b.arg.constant else 0
        if early:
            with e.block():
                self._locate(split_k.tile_of_block(e, t.split_k))
                with self._each_step(early) as at:
                    self._fetch_right(e.let(f"tl.cast({at}, tl.int32)", name="stage"), "True")
        e.line("gdc_wait()", "gdc_launch_dependents()")
        with self._each_tile() as tile, self._each_step() as at:
            taken, stage, phase = self._stage(tile, at)
            e.line(f"hopper.mbarrier.wait(free.index({stage}), {phase} ^ 1)")
            self._fetch_right(stage, f"{taken} >= {early}")
            x = self.operands[0].tensor_map
            place = e.rows_of("left", x, stage, 0, tma.as_rows(x.block)) if t.taps > 1 else f"left.index({stage})"
            self._copy(self._through_map(self.strips[0], self.operands[0]), place, stage, "True")

    def _fetch_right(self, stage: Term, condition: str) -> None:
        size = self.t.stage_bytes(self.kernel)
        self.e.line(f"hopper.mbarrier.expect(ready.index({stage}), {size}, pred={condition})")
        for i, (strip, found) in enumerate(zip(self.strips, self.operands[1:])):
            for tap in range(self.t.taps):
                self._copy(self._through_map(strip, found, tap), self._right(i, stage, tap), stage, condition)

    def _copy(self, source: tuple[str, str], place: str, stage: Term, condition: str) -> None:
        operands = ", ".join([*source, f"ready.index({stage})", place])
        self.e.line(f"hopper.tma.async_copy_global_to_shared({operands}, pred={condition})")


class MatmulConsumer(_MatmulRole):
    def write(self, consumers: int, vector: int) -> None:
        """With a `vector`, the weights arrive interleaved, and each thread stores runs of that many of its own sums."""
        t, e = self.t, self.e
        self._define_coalesced()
        for strip in self.strips:
            for name, width in (("held", strip.width), ("part", strip.width // self.gates)):
                e.accumulator_layout(f"{name}_{strip.start}", t.warps, width, self.kernel.dtype.itemsize)
        if vector:
            e.runs_layout("runs", t.warps, vector)
            if self.gates == 1:
                widths = [min(x, _PIECE) for x in t.widths for _ in range(math.ceil(x / _PIECE))]
                self.pieces = self._strips(widths, "piece")
        layout = "runs" if vector else "coalesced"
        if t.persistent:
            e.line("gdc_wait()")
        with self._each_tile(f"tl.program_id(0) + team * {t.persistent * self.gpu.processors}", consumers) as tile:
            with e.in_layout(layout):
                self._bind_lanes()
                by_strip = [[] if vector else self._layout_changes(strip) for strip in self.strips]
                self._preload([x for each in by_strip for x in each])
            if consumers == 2:
                e.line(f"hopper.mbarrier.wait(turn.index(team), {self._tiles_before(tile)} // 2 + 1 - team & 1)")
            self._multiply(tile, passes_turn=consumers == 2)
            with self._after_split_k(tile), self._guarding_holes(), e.in_layout(layout):
                if vector:
                    self._store_runs(vector)
                else:
                    for strip, each in zip(self.strips, by_strip):
                        self._epilogue(strip, each)

    def _preload(self, changes: Sequence[_LayoutChange]) -> None:
        t, e, early = self.t, self.e, self._early() if self.t.split_k == 1 else []
        if not t.persistent:
            preload(e, [x.head for x in changes] or early, weights_only=True)
            e.line("gdc_wait()")
        preload(e, early, skip=[x.node for x in changes], most=math.inf)

    def _store_runs(self, vector: int) -> None:
        """Undoing `tma.interleaved` and cutting the columns into pieces moves nothing between threads."""
        e, rows, parts = self.e, self.t.m, []
        # The assembler would move a rounding up past the wait for the sums, and then run the products one at a time.
        # It moves nothing past this loop, which is never entered.
        e.line("hopper.mbarrier.wait(ready.index(0), 0, pred=tl.program_id(0) < 0)")
        for strip in self.strips:
            runs = f"{strip.acc}.reshape({rows}, {strip.width // (4 * vector)}, {vector // 2}, 4, 2)"
            whole = e.let(f"{runs}.permute(0, 1, 3, 2, 4).reshape{strip.acc.shape}", strip.acc.shape)
            parts += self._halved(whole, self.gates if self.gates > 1 else math.ceil(strip.width / _PIECE))
        laid_out = (e.let(f"gl.convert_layout({x}, runs)", x.shape) for x in parts)
        for piece in self.pieces:
            gates = list(itertools.islice(laid_out, self.gates))
            results = (x for x in piece.kernel.nodes if isinstance(x, Result))
            e.store_knowing(piece.kernel, {x: gates[self.kernel.gate_of(x)] for x in results})

    def _define_coalesced(self) -> None:
        """The layout in which each thread stores a vector, and neighbouring threads the next ones."""
        t, store = self.t, self.kernel.stores[0]
        by_rows = typical_step(store.offset, self.kernel.m[-1]) != 1
        var, side = (self.kernel.n[-1], t.widths[-1] // self.gates) if by_rows else (self.kernel.m[-1], t.m)
        # Rows of an odd length cannot be stored in vectors, and then each thread must take a single element.
        rest = sym.substitute(store.offset, {var: 0})
        vector = math.gcd(VECTOR_BYTES // store.arg.dtype.itemsize, sym.divisor(rest), sym.divisor(var.extent))
        along = min(max(side // vector, 1), max(64 // vector, 8), 32)
        across = 32 // along
        self.e.blocked_layout(
            "coalesced",
            per_thread=[1, vector] if by_rows else [vector, 1],
            threads=[across, along] if by_rows else [along, across],
            warps=[t.warps, 1] if by_rows else [1, t.warps],
            order=[1, 0] if by_rows else [0, 1],
        )

    def _multiply(self, tile: Term, passes_turn: bool) -> None:
        if promotes(self.kernel, self.gpu):
            self._sum_with_promotion(tile, passes_turn)
        else:
            self._sum_in_place(tile, passes_turn)

    def _sum_in_place(self, tile: Term, passes_turn: bool) -> None:
        """One step stays in flight while the next is issued, so a stage is freed a step late."""
        t, e, names = self.t, self.e, ", ".join(str(strip.acc) for strip in self.strips)
        for strip in self.strips:
            zeros = f"gl.zeros({strip.acc.shape}, {self.sum_type}, held_{strip.start})"
            e.line(f"{strip.acc} = hopper.warpgroup_mma_init({zeros})")
        e.line("last = 0")
        with self._each_step() as at:
            stage = self._ready_stage(tile, at)
            for tap in range(t.taps):
                a, rights = self._matrices(stage, tap)
                for strip, b in zip(self.strips, rights):
                    e.line(f"{strip.acc} = hopper.warpgroup_mma({a}, {b}, {strip.acc}, is_async=True)")
                if tap == 0:
                    e.line(f"{names} = hopper.warpgroup_mma_wait({len(self.strips)}, deps=({names},))")
                    e.line(*(f"{strip.acc} = hopper.warpgroup_mma_init({strip.acc})" for strip in self.strips))
                    e.line(f"hopper.mbarrier.arrive(free.index(last), pred={at} > 0)", f"last = {stage}")
        if passes_turn:
            e.line("hopper.mbarrier.arrive(turn.index(1 - team))")
        e.line(f"{names} = hopper.warpgroup_mma_wait(0, deps=({names},))")
        if t.persistent:
            e.line("hopper.mbarrier.arrive(free.index(last))")

    def _sum_with_promotion(self, tile: Term, passes_turn: bool) -> None:
        """Each step's sums are added to the accumulators, a band of rows at a time so that few registers hold them."""
        t, e, height = self.t, self.e, self.t.band
        bands = range(0, t.m, height)
        zeros = [f"gl.zeros({height, strip.width}, tl.float32, held_{strip.start})" for strip in self.strips]
        e.line(*(f"{x.acc}_{first} = {zero}" for first in bands for x, zero in zip(self.strips, zeros)))
        names = ", ".join(f"{strip.acc}_step" for strip in self.strips)
        with self._each_step() as at:
            stage = self._ready_stage(tile, at)
            for first in bands:
                for tap in range(t.taps):
                    a, rights = self._matrices(stage, tap, first, height)
                    for strip, b, zero in zip(self.strips, rights, zeros):
                        start = f"{strip.acc}_step" if tap else f"{zero}, use_acc=False"
                        e.line(f"{strip.acc}_step = hopper.warpgroup_mma({a}, {b}, {start}, is_async=True)")
                if passes_turn and first == bands[-1]:
                    is_last = f"{at} == {e.size(self.step.extent - 1)}"
                    e.line(f"hopper.mbarrier.arrive(turn.index(1 - team), pred={is_last})")
                e.line(f"{names} = hopper.warpgroup_mma_wait(0, deps=({names},))")
                e.line(*(f"{strip.acc}_{first} += {strip.acc}_step" for strip in self.strips))
            e.line(f"hopper.mbarrier.arrive(free.index({stage}))")
        for strip in self.strips:
            parts, rows = [f"{strip.acc}_{first}" for first in bands], height
            while len(parts) > 1:
                rows *= 2
                pairs = (f"tl.join({x}, {y})" for x, y in zip(parts[::2], parts[1::2]))
                parts = [f"{pair}.permute(2, 0, 1).reshape({rows}, {strip.width})" for pair in pairs]
            e.line(f"{strip.acc} = gl.convert_layout({parts[0]}, held_{strip.start})")

    def _ready_stage(self, tile: Term, at: Term) -> Term:
        _, stage, phase = self._stage(tile, at)
        self.e.line(f"hopper.mbarrier.wait(ready.index({stage}), {phase})")
        return stage

    def _matrices(self, stage: Term, tap: int, first: int = 0, height: int = 0) -> tuple[Term, list[str]]:
        """A tap's left operand, or `height` of its rows from the `first`, and each strip's right one."""
        t, (left, *rights), height = self.t, self.operands, height or self.t.m
        if t.taps > 1:
            shift = (math.prod(left.tensor_map.block[:-1]) - t.m) // (t.taps - 1)
            a = self.e.rows_of("left", left.tensor_map, stage, tap * shift + first, (height, t.k))
        else:
            a = as_matrix(f"left.index({stage})", [t.m, t.k], left.is_transposed)
            a += f".slice({first}, {height})" if height < t.m else ""
        return self.e.let(a, name="a"), [
            as_matrix(self._right(i, stage, tap), [t.k, strip.width], not right.is_transposed)
            for i, (strip, right) in enumerate(zip(self.strips, rights))
        ]

    def _held(self, strip: Strip, axis: int) -> Term:
        with self.e.in_layout(f"held_{strip.start}"):
            return super()._held(strip, axis)

    def _layout_changes(self, strip: Strip) -> list[_LayoutChange]:
        column = sym.loop_var(f"held_{strip.var.name}", strip.var.extent)
        with self.e.in_layout(f"part_{strip.start}"):
            lanes = self.e.lanes(strip.width // self.gates, 1, 2)
        self._bind_side(column, self.corner[strip.var], self.columns, lanes)
        columnwise, found = {strip.var, self.batch, *self.kernel.symbols}, []
        for result in (x for x in strip.kernel.nodes if isinstance(x, Result)):
            node, dtype = _first_narrowing(strip.kernel, result, columnwise)
            found.append(_LayoutChange(result, node, body.substitute(node, {strip.var: column}), dtype))
        return found

    def _epilogue(self, strip: Strip, changes: Sequence[_LayoutChange]) -> None:
        e, results, moved = self.e, self._results(strip), {}
        for result, node, head, dtype in changes:
            held = e.let(f"gl.convert_layout({results[result]}, part_{strip.start})", results[result].shape)
            results_in_head: dict[Scalar, Term] = {x: held for x in body.walk(head) if isinstance(x, Result)}
            with e.knowing(results_in_head), e.in_layout(f"part_{strip.start}"):
                narrow = f"{e.value(head)}.to({scalars.type_name(dtype)})"
                wide = scalars.type_name(node.dtype)
                moved[node] = e.let(f"gl.convert_layout({narrow}, coalesced).to({wide})", held.shape)
        e.store_knowing(strip.kernel, moved)


def _first_narrowing(kernel: Contraction, node: Scalar, columnwise: set[Var]) -> tuple[Scalar, DType]:
    """Follows the sum through its bias and scale to where it is rounded: 16 bits move between threads twice as fast."""
    while True:
        users = [x for x in kernel.nodes if node in x.children]
        stored = [store.arg.dtype for store in kernel.stores if store.value is node]
        rounded = [ROUNDINGS.get(x.fn, DType.F32) if isinstance(x, Apply) else DType.F32 for x in users]
        dtype, *others = {*stored, *rounded}
        if dtype.is_half and not others and node.dtype is DType.F32:
            return node, dtype
        if (
            stored
            or len(users) != 1
            or not isinstance(users[0], Apply)
            or users[0].dtype not in (DType.F32, node.dtype)
        ):
            return node, node.dtype
        # Rounding to levels is written together with what follows it.
        if users[0].fn == "round" or not all(arg is node or arg.vars <= columnwise for arg in users[0].args):
            return node, node.dtype
        node = users[0]
