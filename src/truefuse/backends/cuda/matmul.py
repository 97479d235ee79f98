"""The tensor-core template for matmuls and convolutions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truefuse.backends.cuda import tma
from truefuse.backends.cuda.emitter import Emitter, Term, flattened
from truefuse.backends.cuda.gpu import Gpu
from truefuse.backends.cuda.source import Rendered, Scratch, finish, preload, wait_for_inputs
from truefuse.engine.plan import Space, TensorMap
from truefuse.ir import DType, Size, Var, sym
from truefuse.schedule.body import Load, Result, Rewriter
from truefuse.schedule.kernel import Contraction, Kernel, extent, merged

_SMALL_TILE = 4096
Described = tuple[TensorMap, list[tma.Axis]]


@dataclass(frozen=True)
class Tiles:
    """Blocks of `m` by `n` results, summed `k` at a time.

    With `split`, that many blocks share a tile's sum, and the last to finish adds up their parts, in a fixed order.
    With `tma`, the copy engine fetches the operands that it can; a convolution's tile is then a `box` of pixels.
    With `resident`, that many blocks stay on each multiprocessor and take one tile after another.
    """

    m: int
    n: int
    k: int
    warps: int
    stages: int
    tf32: bool
    split: int = 1
    tma: bool = False
    box: tuple[int, ...] = ()
    resident: int = 0

    def row_tiles(self, kernel: Contraction) -> Size:
        if self.box:
            return sym.product(sym.ceildiv(var.extent, side) for var, side in zip(kernel.m, self.box))
        return sym.ceildiv(extent(kernel.m), self.m)

    def tile_count(self, kernel: Contraction) -> Size:
        return extent(kernel.batch) * self.row_tiles(kernel) * sym.ceildiv(extent(kernel.n), self.n)

    def described(self, kernel: Contraction) -> tuple[Described | None, Described | None]:
        if not self.tma:
            return None, None
        batch = [kernel.batch] * bool(kernel.batch)
        ones = [1] * len(batch)
        if self.box:
            a = tma.image(kernel, self.box, self.k)
        else:
            a = tma.matrix(kernel.a, [*batch, kernel.m, kernel.k], [*ones, self.m, self.k])
        return a, tma.matrix(kernel.b, [*batch, kernel.n, kernel.k], [*ones, self.n, self.k])

    def render(self, kernel: Contraction, gpu: Gpu) -> Rendered:
        e, described, original = Emitter(kernel), self.described(kernel), kernel
        tiles, depth = self.tile_count(kernel), extent(kernel.k)
        mapping, (batch, m, n) = flattened(batch=kernel.batch, m=() if self.box else kernel.m, n=kernel.n)
        step, lane = sym.loop_var("step", sym.ceildiv(depth, self.k)), sym.loop_var("k", self.k)
        mapping |= merged(kernel.k, step * self.k + lane)
        kernel = kernel.rewritten(Rewriter(mapping))
        blocks = sym.minimum(tiles, self.resident * gpu.processors) if self.resident else tiles * self.split
        results = [store.value for store in kernel.stores]
        with self._each_tile(e, kernel, gpu, tiles, blocks) as tile:
            corner = self._bind_tile(e, original, tile, batch, m, n)
            if not self.resident:
                wait_for_inputs(e, kernel, gpu, blocks, results if self.m * self.n <= _SMALL_TILE else ())
                if self.m * self.n <= _SMALL_TILE and self.split == 1:
                    preload(e, results)
            acc = e.let(f"tl.zeros(({self.m}, {self.n}), tl.float32)", (self.m, self.n), "acc")
            share = step.extent // self.split
            with e.loop(e.size(share)) as at:
                e.bind(step, at if self.split == 1 else e.let(f"tl.program_id(0) % {self.split} * {share} + {at}"))
                operands = []
                for side, hook in enumerate((kernel.a, kernel.b)):
                    shape = (self.k, self.n) if side else (self.m, self.k)
                    if found := described[side]:
                        at_corner = [
                            sym.substitute(sym.substitute(x.at, mapping), {**corner, lane: 0}) for x in found[1]
                        ]
                        operands.append(self._fetch(e, side and bool(described[0]), at_corner, shape, bool(side)))
                        continue
                    with e.block():
                        k = e.lanes(self.k, 1 - side, 2)
                        live = Term(f"({k} < {e.size(depth - step * self.k)})", k.shape)
                        e.bind(lane, k, None if sym.mod(depth, self.k) == 0 else live)
                        operands.append(e.operand(hook, kernel.dtype, shape))
                e.line(f"{acc} = tl.dot({operands[0]}, {operands[1]}, {acc}{precision(kernel.dtype, self.tf32)})")
            with self._when_summed(e, kernel, tile, acc) as total:
                store_results(e, kernel, total)
        scratch = [
            Scratch(Space.SLOT, DType.F32, tiles * self.split * self.m * self.n),
            Scratch(Space.ZEROED, DType.I32, tiles),
        ]
        kind, maps = "conv" if kernel.windows else "matmul", [found[0] for found in described if found]
        return finish(kind, e, kernel, blocks, self.warps, self.stages, scratch * (self.split > 1), maps)

    @contextlib.contextmanager
    def _each_tile(self, e: Emitter, kernel: Kernel, gpu: Gpu, tiles: Size, blocks: Size) -> Iterator[Term]:
        if not self.resident:
            yield e.let(e.as_index("tl.program_id(0)") + f" // {self.split}" * (self.split > 1), name="tile")
            return
        wait_for_inputs(e, kernel, gpu, blocks)
        with e.loop("tl.program_id(0)", e.size(tiles), self.resident * gpu.processors, options="flatten=True") as tile:
            yield tile

    def _bind_tile(self, e: Emitter, kernel: Contraction, tile: Term, batch: Var, m: Var, n: Var) -> dict[Var, Size]:
        """Binds the result's variables, and gives the first value of each. Neighbouring blocks share the larger operand."""
        sides = [*(zip(kernel.m, self.box) if self.box else [(m, self.m)])]
        a, b = (sym.hint(x.arg.size) if isinstance(x, Load) else 0 for x in (kernel.a, kernel.b))
        order = [(batch, 1), *([*sides, (n, self.n)] if a >= b else [(n, self.n), *sides])]
        number = sym.loop_var("tile", self.tile_count(kernel))
        e.bind(number, tile)
        places = sym.unflatten(number, [sym.ceildiv(var.extent, side) for var, side in order])
        corner = {var: place * side for (var, side), place in zip(order, places)}
        e.bind(batch, e.let(e.as_index(e.size(corner[batch]).text), name="batch"))
        e.bind_tile(n, e.size(corner[n]).text, self.n, 1, 2)
        if not self.box:
            e.bind_tile(m, e.size(corner[m]).text, self.m, 0, 2)
        for position, (var, side) in enumerate(sides if self.box else ()):
            row = e.lanes(self.m, 0, 2)
            value = e.let(f"{e.size(corner[var])} + {row} // {math.prod(self.box[position + 1 :])} % {side}", row.shape)
            fits = sym.mod(var.extent, side) == 0
            e.bind(var, value, None if fits else e.let(f"{value} < {e.size(var.extent)}", row.shape, "live"))
        return corner

    def _fetch(self, e: Emitter, position: int, at: Sequence[Size], shape: tuple[int, int], transposed: bool) -> Term:
        places = ", ".join(f"tl.cast({e.size(sym.recombine(x))}, tl.int32)" for x in at)
        text = f"map{int(position)}.load([{places}])"
        text += f".reshape{shape[::-1] if transposed else shape}" * (len(at) > 2)
        return e.let(text + ".T" * transposed, shape)

    @contextlib.contextmanager
    def _when_summed(self, e: Emitter, kernel: Kernel, tile: Term, acc: Term) -> Iterator[Term]:
        if self.split == 1:
            yield acc
            return
        size, parts, counters = self.m * self.n, f"arg{len(kernel.args)}", f"arg{len(kernel.args) + 1}"
        cells = e.let(
            f"{parts} + {tile} * {self.split * size} + {e.lanes(self.m, 0, 2)} * {self.n} + {e.lanes(self.n, 1, 2)}"
        )
        e.line(f"tl.store({cells} + tl.program_id(0) % {self.split} * {size}, {acc})", "tl.debug_barrier()")
        with e.block(f'if tl.atomic_add({counters} + {tile}, 1, sem="acq_rel") == {self.split - 1}', sealed=True):
            e.line(f"tl.store({counters} + {tile}, 0)")
            loads = [f'tl.load({cells} + {part * size}, cache_modifier=".cg")' for part in range(self.split)]
            yield e.let(" + ".join(loads), acc.shape, "total")


def precision(dtype: DType, tf32: bool) -> str:
    return f', input_precision="{"tf32" if tf32 else "ieee"}"' * (dtype is DType.F32)


def store_results(e: Emitter, kernel: Kernel, result: Term) -> None:
    """Runs the store hooks on what a template has computed."""
    with e.block(sealed=True):
        for node in kernel.nodes:
            if isinstance(node, Result):
                e.define(node, result)
        for store in kernel.stores:
            e.value(store.value)
        for store in kernel.stores:
            e.store(store, everywhere=e.masked_vars())
