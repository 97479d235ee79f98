"""Writes Gluon, Triton's lower-level language, for the warp-specialised templates of Hopper.

A producer warp does nothing but fill a ring of stages in shared memory, for one or two consumer warp groups. Each stage
has a barrier that says when it is ready and one for when it is free again, and their phases flip each time round.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truefuse.backends.cuda.codegen import scalars, tma
from truefuse.backends.cuda.codegen.emitter import Emitter, Term, Tile
from truefuse.backends.cuda.target import Gpu
from truefuse.engine.format.plan import TensorMap

SWIZZLED_ROWS, SWIZZLED_BYTES = 8, 128
"""A tile with longer rows lies in shared memory as several tiles, one after another."""
_PRODUCER_WARPS, _PRODUCER_REGISTERS = 4, 32
"""Registers are handed out by the warp group, so the producer counts as a whole one although one warp works."""

Bases = list[list[int]]
"""For each bit of the number of a register, a lane or a warp, how far it moves along each axis of a tile."""


@dataclass(frozen=True)
class WarpGroups:
    """A producer and `consumers` of `warps` each, with `blocks` of those to a multiprocessor."""

    gpu: Gpu
    consumers: int
    warps: int
    blocks: int = 1

    @property
    def registers(self) -> int:
        """For each thread at the start. A lone small consumer leaves room for a second block, of any kernel."""
        warps = self.consumers * self.warps
        blocks = 2 if warps == 4 else self.blocks
        return self.gpu.registers // (32 * (warps + _PRODUCER_WARPS) * blocks) // 8 * 8

    @property
    def consumer_registers(self) -> int:
        """For each of a consumer's threads, once the producer has given up those that it does not need."""
        warps = self.consumers * self.warps
        left = self.registers * (warps + _PRODUCER_WARPS) - _PRODUCER_WARPS * _PRODUCER_REGISTERS
        return left // warps // 8 * 8


class GluonEmitter(Emitter):
    """Gluon takes most of Triton's functions as they are, but must be told how a tile is spread over the threads."""

    language = "gl"
    decorator = "@gluon.jit"
    descriptor_imports = (
        "from triton.experimental import gluon\n"
        "from triton.experimental.gluon import language as gl\n"
        "from triton.experimental.gluon.language import NVMMASharedLayout\n"
        "from triton.experimental.gluon.language.nvidia import hopper\n"
        "from triton.experimental.gluon.language.nvidia.ampere import mma_v2\n"
        "from triton.experimental.gluon.nvidia.hopper import TensorDescriptor"
    )
    layout = "coalesced"
    """The name of the layout that new tiles get. A template defines it."""

    @contextlib.contextmanager
    def in_layout(self, name: str) -> Iterator[None]:
        outer, self.layout = self.layout, name
        yield
        self.layout = outer

    def arange(self, count: int, axis: int) -> str:
        return f"gl.arange(0, {count}, gl.SliceLayout({1 - axis}, {self.layout}))"

    def spread(self, term: Term, shape: Tile) -> str:
        if term.shape == shape:
            return term.text
        return f"gl.broadcast({term}, gl.zeros({shape}, tl.int1, {self.layout}))[0]"

    def laid_out_like(self, term: Term, other: Term) -> Term:
        if not term.shape or not other.shape:
            return term
        return Term(f"gl.convert_layout({term}, {other}.type.layout)", term.shape)

    def shared_layout(self, tensor_map: TensorMap) -> str:
        block, itemsize = tensor_map.block, tensor_map.dtype.itemsize
        swizzle = min(block[-1] * itemsize, SWIZZLED_BYTES)
        return f"NVMMASharedLayout(swizzle_byte_width={swizzle}, element_bitwidth={8 * itemsize}, rank={len(block)})"

    def blocked_layout(
        self, name: str, *, per_thread: list[int], threads: list[int], warps: list[int], order: list[int]
    ) -> None:
        self.line(f"{name}: gl.constexpr = gl.BlockedLayout({per_thread}, {threads}, {warps}, {order})")

    def accumulator_layout(self, name: str, warps: int, columns: int, itemsize: int) -> None:
        # Triton 3.6 knows no instruction for 256 columns of integers.
        instruction = [16, min(columns, 128 * itemsize), 32 // itemsize]
        self.line(f"{name}: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [{warps}, 1], {instruction})")

    def runs_layout(self, name: str, warps: int, vector: int) -> None:
        """An accumulator's rows, with a run of `vector` columns for each of four threads."""

        def bases(axis: int, first: int, end: int) -> Bases:
            return [
                [0, 1 << bit] if axis else [1 << bit, 0] for bit in range(first.bit_length() - 1, end.bit_length() - 1)
            ]

        registers, lanes = bases(1, 1, vector) + bases(0, 8, 16), bases(1, vector, 4 * vector) + bases(0, 1, 8)
        self.linear_layout(name, registers, lanes, bases(0, 16, 16 * warps), (16 * warps, 4 * vector))

    def linear_layout(self, name: str, registers: Bases, lanes: Bases, warps: Bases, shape: Tile) -> None:
        self.line(
            f"{name}: gl.constexpr = gl.DistributedLinearLayout({registers}, {lanes}, {warps}, [], {list(shape)})"
        )

    def ring(self, name: str, stages: int, maps: Sequence[TensorMap], filler: TensorMap) -> None:
        dtype, shape = scalars.type_name(filler.dtype), [stages, *tma.as_rows(filler.block)]
        self.line(f"{name} = gl.allocate_shared_memory({dtype}, {shape}, map{maps.index(filler)}.layout)")

    def ring_of_rows(self, name: str, stages: int, filler: TensorMap) -> None:
        """A ring in which an operand may start at any eighth row, where the swizzling pattern begins again."""
        *rows, width = filler.block
        shape, dtype = [stages * math.prod(rows) // SWIZZLED_ROWS, SWIZZLED_ROWS, width], filler.dtype
        layout = self.shared_layout(dataclasses.replace(filler, block=(SWIZZLED_ROWS, width)))
        self.line(f"{name} = gl.allocate_shared_memory({scalars.type_name(dtype)}, {shape}, {layout})")

    def rows_of(self, ring: str, filler: TensorMap, stage: Term, first: int, shape: Sequence[int]) -> str:
        """The part of a `ring_of_rows` that has this `shape`, and starts at the row `first` of a stage."""
        start = f"{stage} * {math.prod(filler.block[:-1]) // SWIZZLED_ROWS} + {first // SWIZZLED_ROWS}"
        layout = self.shared_layout(dataclasses.replace(filler, block=tuple(shape)))
        return f"{ring}.index({start})._reinterpret({scalars.type_name(filler.dtype)}, {list(shape)}, {layout})"

    def barriers(self, name: str, count: int, arrivals: int = 1) -> None:
        self.line(f"{name} = gl.allocate_shared_memory(tl.int64, [{count}, 1], hopper.mbarrier.MBarrierLayout())")
        self.line(f"for i in gl.static_range({count}):", f"    hopper.mbarrier.init({name}.index(i), {arrivals})")

    def warp_specialise(
        self,
        groups: WarpGroups,
        *,
        producer: Emitter,
        consumer: Emitter,
        maps: int,
        pointers: int,
        shared: Sequence[str],
    ) -> None:
        """Makes the two roles into functions, and hands over to them.

        The producer gets the kernel's `maps`, a consumer its `pointers` and its own number, and both get `shared`.
        """
        sizes = [f"size{i}" for i in range(len(self.symbols))]
        for_consumer = [*(f"arg{i}" for i in range(pointers)), *sizes, *shared]
        for_producer = [*(f"map{i}" for i in range(maps)), *sizes, *shared]
        self.functions += [
            _function("multiply", [*for_consumer, "team: gl.constexpr"], consumer),
            _function("fetch", for_producer, producer),
        ]
        roles = [f"(multiply, ({', '.join(for_consumer)}, {i}))" for i in range(groups.consumers)]
        roles.append(f"(fetch, ({', '.join(for_producer)}))")
        # The first consumer runs on the kernel's own warps, so only the other roles are listed.
        others = range(1, groups.consumers)
        warps = [*(groups.warps for _ in others), 1]
        registers = [*(groups.consumer_registers for _ in others), _PRODUCER_REGISTERS]
        if self.has_reduced:
            # Triton 3.6 hands the arguments over through the shared memory that held the last reduction's result, with
            # no barrier between. A slow warp then reads another number, such as a count of steps, and the block hangs.
            self.line("tl.debug_barrier()")
        self.line(f"gl.warp_specialize([{', '.join(roles)}], {warps}, {registers})")


def as_matrix(stage: str, shape: list[int], is_transposed: bool = False) -> str:
    """A stage as an operand of that shape."""
    return f"{stage}.reshape({shape[::-1]}).permute((1, 0))" if is_transposed else f"{stage}.reshape({shape})"


def _function(name: str, parameters: Sequence[str], e: Emitter) -> str:
    return f"def {name}({', '.join(parameters)}):\n" + textwrap.indent("\n".join(e.lines), "    ")
