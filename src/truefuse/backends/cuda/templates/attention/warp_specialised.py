"""Warp-specialised attention for Hopper, for long sequences of 16-bit floats.

While a consumer takes the softmax of one block of keys, the tensor cores multiply the weights of the block before by
its values. Blocks are taken from the last to the first, because only the last can hold keys that a row must not see.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen import tma
from truefuse.backends.cuda.codegen.dependent_launch import wait_for_inputs
from truefuse.backends.cuda.codegen.emitter import Term, power_of_two
from truefuse.backends.cuda.codegen.gluon import GluonEmitter, WarpGroups, as_matrix
from truefuse.backends.cuda.codegen.scalars import type_name
from truefuse.backends.cuda.codegen.source import Rendered, finish
from truefuse.backends.cuda.codegen.tma import TmaAccess
from truefuse.backends.cuda.target import Gpu
from truefuse.backends.cuda.templates.attention.softmax import OnlineSoftmax, padded, trims_keys, with_one_batch_loop
from truefuse.backends.template import Template
from truefuse.engine.format.plan import TensorMap
from truefuse.ir import Size, Var, sym
from truefuse.schedule.body import Fold
from truefuse.schedule.kernel import Attention, extent

_ROWS, _WARPS = 64, 4
"""Those of one consumer."""
_SHORTEST, _LONG, _WIDEST = 129, 1024, 128
_MANY_ROWS = 1 << 15


@dataclass(frozen=True)
class WarpSpecialisedAttention(Template[Attention, Gpu, Rendered]):
    """Each 64 of the `queries` have a consumer warp group, and those share the stages.

    A `persistent` block takes tile after tile, and fetches for the next during each.
    """

    queries: int
    keys: int
    stages: int
    persistent: bool = False

    renders = Attention

    @classmethod
    def candidates(cls, kernel: Attention, gpu: Gpu, options: Options) -> Iterator[Self]:
        is_long = sym.hint(kernel.key.extent) >= _SHORTEST and sym.hint(kernel.query.extent) >= _ROWS
        is_narrow = max(padded(kernel.depth), padded(kernel.width)) <= _WIDEST
        if not (gpu.is_hopper and kernel.dtype.is_half and is_long and is_narrow):
            return
        if _rings(kernel, _ROWS) is None or any(isinstance(x, Fold) for x in kernel.nodes):
            return
        row = (sum(x.width for x in _pieces(kernel.depth)) + padded(kernel.width)) * kernel.dtype.itemsize
        # A bias takes as many registers as the scores do. Blocks of one consumer live two to a multiprocessor.
        shapes = [(128, 128), (64, 128), (64, 64)] if kernel.bias is None else [(128, 64), (64, 64), (128, 128)]
        tried = [(*shape, False) for shape in shapes]
        if _may_persist(kernel, gpu):
            tried = [(*shapes[0], True), tried[0], (*shapes[1], True), *tried[1:]]
        for queries, keys, persistent in tried:
            room = gpu.shared_bytes * queries // 128 - 2048 - queries * row // 2
            stages = min(room // (keys * row), 3 + persistent)
            if stages >= 2 and (queries <= keys or not kernel.causal):
                yield cls(queries, keys, stages, persistent)

    @classmethod
    def rank(cls, kernel: Attention, position: int) -> float:
        """These lead where the rows are long or many, or each has a bias of its own to load."""
        is_much = sym.hint(kernel.key.extent) >= _LONG or _rows(kernel) >= _MANY_ROWS
        if is_much or (kernel.bias is not None and kernel.query in kernel.bias.vars):
            return {0: -1, 1: 0.5}.get(position, 2.5)
        return 2.5 if position < 2 else math.inf

    def render(self, kernel: Attention, gpu: Gpu) -> Rendered:
        rings, groups = _rings(kernel, self.keys), WarpGroups(gpu, self.queries // _ROWS, _WARPS)
        assert rings is not None
        kernel, heads = with_one_batch_loop(kernel)
        main = _AttentionRole(self, kernel, gpu)
        producer, consumer = _AttentionProducer(self, kernel, gpu), _AttentionConsumer(self, kernel, gpu)
        maps = list(dict.fromkeys(found.tensor_map for each in rings.values() for found in each))
        e, shared = main.e, [] if self.persistent else ["head", "first", "last", "steps"]
        for name, each in rings.items():
            for i, found in enumerate(each):
                e.ring(f"{name}{i}", self.stages, maps, found.tensor_map)
                shared.append(f"{name}{i}")
            e.barriers(f"{name}_ready", self.stages)
            e.barriers(f"{name}_free", self.stages, arrivals=groups.consumers)
            shared += [f"{name}_ready", f"{name}_free"]
        main.plan()
        consumer.write()
        producer.write(rings, maps, heads)
        e.warp_specialise(
            groups, producer=producer.e, consumer=consumer.e, maps=len(maps), pointers=len(kernel.args), shared=shared
        )
        return finish("attention", e, kernel, main.grid, _WARPS, maps=maps, maxnreg=groups.registers)


def _rows(kernel: Attention) -> int:
    return sym.hint(extent(kernel.batch) * kernel.query.extent)


def _may_persist(kernel: Attention, gpu: Gpu) -> bool:
    """Tiles of unequal lengths are spread better by the card, as each block ends."""
    return _rows(kernel) > 2 * _ROWS * gpu.processors and not (kernel.causal or trims_keys(kernel))


class _Piece(NamedTuple):
    start: int
    width: int


def _pieces(depth: Var) -> list[_Piece]:
    """Triton's tiles are powers of two, so a depth of 80 is summed as 64 and 16, and not padded to 128."""
    first = padded(depth) // 2
    second = max(power_of_two(depth.hi + 1 - first), 16)
    return [_Piece(0, first), _Piece(first, second)] if second < first else [_Piece(0, padded(depth))]


def _rings(kernel: Attention, keys: int) -> dict[str, list[TmaAccess]] | None:
    """How the values and each piece of the keys are fetched, if TMA can."""
    rings: dict[str, list[TmaAccess]] = {"keys": [], "values": []}
    parts = [("keys", kernel.k, kernel.depth, piece) for piece in _pieces(kernel.depth)]
    for name, hook, across, piece in (*parts, ("values", kernel.v, kernel.width, _Piece(0, padded(kernel.width)))):
        if (found := tma.stack(hook, kernel.key, across, (keys, piece.width))) is None:
            return None
        rings[name].append(replace(found, at=(*found.at[:-1], piece.start)))
    return rings


class _AttentionRole(OnlineSoftmax):
    e: GluonEmitter

    def __init__(self, template: WarpSpecialisedAttention, kernel: Attention, gpu: Gpu) -> None:
        super().__init__(kernel, GluonEmitter(kernel), template.queries, template.keys)
        self.t, self.gpu, self.pieces = template, gpu, _pieces(kernel.depth)
        self.stride = gpu.processors * (2 if template.queries == _ROWS else 1)
        self.grid = sym.minimum(self.blocks, self.stride) if template.persistent else self.blocks

    def plan(self) -> None:
        e = self.e
        if self.t.persistent:
            wait_for_inputs(e, self.kernel, self.gpu, self.grid)
            return
        if self.kernel.end is None:
            # What is read here is one row of a mask.
            e.blocked_layout("coalesced", per_thread=[1, 8], threads=[1, 32], warps=[1, _WARPS], order=[1, 0])
        else:
            # It is a bound for each query.
            e.blocked_layout("coalesced", per_thread=[1, 1], threads=[32, 1], warps=[_WARPS, 1], order=[1, 0])
        _, head, start = self.locate()
        if self.kernel.end is not None:
            e.bind_tile(self.kernel.query, start.text, self.queries, 0, 2)
        wait_for_inputs(e, self.kernel, self.gpu, self.blocks)
        self._find_keys(head, start)
        e.has_reduced |= self.kernel.bias is not None

    def _find_keys(self, head: Term, start: Term) -> None:
        """A tile always has a block of keys, even if the mask hides it all."""
        e, keys, (begin, end) = self.e, self.keys, self.visible(start)
        e.line(f"head, first = {head}, {start}", f"last = {e.as_index(f'tl.maximum({end} - 1, 0) // {keys} * {keys}')}")
        e.line(f"steps = tl.cast(tl.maximum(last - {begin}, 0) // {keys} + 1, tl.int32)")

    @contextlib.contextmanager
    def _each_tile(self) -> Iterator[Term | None]:
        """Gives a persistent block's next tile, or its last one again. `taken` counts the steps of the earlier ones."""
        e = self.e
        e.line("taken = 0")
        if not self.t.persistent:
            e.bind(self.kernel.batch[0], Term("head"))
            yield None
            return
        with e.loop("tl.program_id(0)", count := e.size(self.blocks), self.stride, sealed=True) as tile:
            self._find_keys(*self.locate(tile)[1:])
            yield e.let(f"tl.where({tile} + {self.stride} < {count}, {tile} + {self.stride}, {tile})", name="next")
            e.line("taken += steps")

    def _slot(self, step: str) -> tuple[str, str]:
        """The stage that a step uses, and the phase of its barriers."""
        count = f"tl.cast(taken + {step}, tl.int32)"
        return f"{count} % {self.t.stages}", f"{count} // {self.t.stages} & 1"


class _AttentionProducer(_AttentionRole):
    def write(
        self, rings: Mapping[str, Sequence[TmaAccess]], maps: Sequence[TensorMap], heads: Mapping[Var, Size]
    ) -> None:
        e, kernel = self.e, self.kernel
        with self._each_tile(), e.loop("steps") as step:
            e.bind(kernel.key, e.let(f"last - {step} * {self.keys}", name="key"))
            stage, phase = self._slot(step.text)
            for name, each in rings.items():
                size = sum(math.prod(found.tensor_map.block) for found in each) * kernel.dtype.itemsize
                e.line(f"hopper.mbarrier.wait({name}_free.index({stage}), {phase} ^ 1)")
                e.line(f"hopper.mbarrier.expect({name}_ready.index({stage}), {size})")
                for i, found in enumerate(each):
                    at = ", ".join(f"tl.cast({e.size(sym.substitute(x, heads))}, tl.int32)" for x in found.at)
                    source, ready = f"map{maps.index(found.tensor_map)}, [{at}]", f"{name}_ready.index({stage})"
                    e.line(f"hopper.tma.async_copy_global_to_shared({source}, {ready}, {name}{i}.index({stage}))")


class _AttentionConsumer(_AttentionRole):
    def write(self) -> None:
        e, kernel = self.e, self.kernel
        self._define_layouts()
        if self.t.persistent:
            self._fetch_ahead(Term(e.as_index("tl.program_id(0)")))
        with self._each_tile() as following:
            for i, piece in enumerate(self.pieces):
                own = self._queries("first", piece) if following is None else f"ahead{i}"
                e.line(f"queries{i} = gl.convert_layout({own}, gl.DotOperandLayout(0, scored, 2))")
            if following is not None:
                self._fetch_ahead(following)
            with e.in_layout("scored"), e.block():
                self._attend(self._bind_queries("first"))
            narrow = f"({self.normalised()}).to({type_name(kernel.dtype)})"
            with e.in_layout(f"coalesced_{self.width}"), e.block():
                self._bind_queries("first")
                e.bind_tile(kernel.width, "0", self.width, 1, 2)
                result = e.let(f"gl.convert_layout({narrow}, {e.layout}).to(tl.float32)", (_ROWS, self.width))
                e.store_results(kernel, result)

    def _define_layouts(self) -> None:
        e = self.e
        for width in sorted({self.width, *(x.width for x in self.pieces)}):
            along = min(width, 64) // 8
            threads = [32 // along, along]
            e.blocked_layout(f"coalesced_{width}", per_thread=[1, 8], threads=threads, warps=[_WARPS, 1], order=[1, 0])
        e.accumulator_layout("scored", _WARPS, self.keys, self.kernel.dtype.itemsize)
        e.accumulator_layout("held", _WARPS, self.width, self.kernel.dtype.itemsize)

    def _bind_queries(self, first: str) -> Term:
        """In the last tile, all of a consumer's rows may lie past the end."""
        e, query = self.e, self.kernel.query
        rows = e.bind_tile(query, f"{first} + team * {_ROWS}", _ROWS, 0, 2, whole=True)
        if sym.mod(query.extent, self.queries) != 0:
            e.bind(query, rows, e.let(f"{rows} < {e.size(query.extent)}", rows.shape, "live"))
        return rows

    def _fetch_ahead(self, tile: Term) -> None:
        with self.e.block():
            first = self.locate(tile)[2].text
            for i, piece in enumerate(self.pieces):
                self.e.line(f"ahead{i} = {self._queries(first, piece)}")

    def _queries(self, first: str, piece: _Piece) -> Term:
        e, kernel = self.e, self.kernel
        with e.in_layout(f"coalesced_{piece.width}"), e.block():
            self._bind_queries(first)
            e.bind_tile(kernel.depth, str(piece.start), piece.width, 1, 2)
            return e.operand(kernel.q, kernel.dtype, (_ROWS, piece.width))

    def _attend(self, query: Term) -> None:
        e, kernel = self.e, self.kernel
        e.line(
            f"top = gl.full(({_ROWS},), {self.first_top}, tl.float32, gl.SliceLayout(1, scored))",
            f"total = gl.zeros(({_ROWS},), tl.float32, gl.SliceLayout(1, scored))",
            f"acc = gl.zeros(({_ROWS}, {self.width}), tl.float32, held)",
        )
        self._start_scores("0")
        with e.block():
            is_ragged = kernel.causal or sym.mod(kernel.key.extent, self.keys) != 0
            weights, _ = self._weigh("0", query, is_ragged, in_flight=0)
        self._keep(weights)
        with e.loop(1, "steps") as step:
            self._start_scores(step.text)
            self._start_values(f"{step} - 1")
            weights, fade = self._weigh(step.text, query, masked=False, in_flight=1)
            self._end_values(f"{step} - 1")
            e.line(f"acc = acc * {self.by_row(fade.text)}")
            self._keep(weights)
        self._start_values("steps - 1")
        self._end_values("steps - 1")

    def _await(self, ring: str, step: str) -> None:
        stage, phase = self._slot(step)
        self.e.line(f"hopper.mbarrier.wait({ring}_ready.index({stage}), {phase})")

    def _start_scores(self, step: str) -> None:
        self._await("keys", step)
        start = f"gl.zeros({_ROWS, self.keys}, tl.float32, scored), use_acc=False"
        for i, piece in enumerate(self.pieces):
            keys = as_matrix(f"keys{i}.index({self._slot(step)[0]})", [piece.width, self.keys], is_transposed=True)
            self.e.line(f"product = hopper.warpgroup_mma(queries{i}, {keys}, {start}, is_async=True)")
            start = "product"

    def _weigh(self, step: str, query: Term, masked: bool, in_flight: int) -> tuple[Term, Term]:
        e, kernel, keys = self.e, self.kernel, self.keys
        at = e.let(f"tl.multiple_of(last - {step} * {keys}, {keys})")
        key = e.bind_tile(kernel.key, at.text, keys, 1, 2, whole=not masked)
        if kernel.bias is not None:
            # Its loads then go ahead of the wait.
            e.value(kernel.bias)
        e.line(f"product = hopper.warpgroup_mma_wait({in_flight}, deps=(product,))")
        e.line(f"hopper.mbarrier.arrive(keys_free.index({self._slot(step)[0]}))")
        weights, fade = self.weigh("product", query, key, masked)
        # The compilers would put the softmax after the next wait for the tensor cores. The first line ties it down, and
        # the second is a loop, past which nothing is then moved.
        e.line(f"total = hopper.warpgroup_mma_wait({in_flight}, deps=(total,))")
        self._await("values", step)
        return weights, fade

    def _keep(self, weights: Term) -> None:
        narrow = f"{weights}.to({type_name(self.kernel.dtype)})"
        self.e.line(f"kept = gl.convert_layout({narrow}, gl.DotOperandLayout(0, held, 2))")

    def _start_values(self, step: str) -> None:
        values = as_matrix(f"values0.index({self._slot(step)[0]})", [self.keys, self.width])
        self.e.line(f"summed = hopper.warpgroup_mma(kept, {values}, acc, is_async=True)")

    def _end_values(self, step: str) -> None:
        self.e.line("acc, kept = hopper.warpgroup_mma_wait(0, deps=(summed, kept))")
        self.e.line(f"hopper.mbarrier.arrive(values_free.index({self._slot(step)[0]}))")

    def by_row(self, vector: str) -> str:
        return f"gl.convert_layout({vector}, gl.SliceLayout(1, held))[:, None]"
