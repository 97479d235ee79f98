"""Elementwise kernels, with any short reductions as private loops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen.dependent_launch import wait_for_inputs
from truefuse.backends.cuda.codegen.emitter import Emitter, power_of_two
from truefuse.backends.cuda.codegen.serpentine import own_tile
from truefuse.backends.cuda.codegen.source import Rendered, finish
from truefuse.backends.cuda.target import VECTOR_BYTES, Gpu
from truefuse.backends.cuda.templates.loops.blocking import (
    Blocking,
    blockings,
    register_blocked,
    work,
)
from truefuse.backends.template import Template
from truefuse.ir import Var, sym
from truefuse.schedule.body import Load, Rewriter
from truefuse.schedule.kernel import Loops, flattened, typical_step

_WORTH_TIMING = 1 << 21
_HEAVY = 600
"""With this many operations to a lane, a full vector of lanes would not fit in a thread's registers."""


@dataclass(frozen=True)
class Pointwise(Template[Loops, Gpu, Rendered]):
    """A tile of `rows` points by `columns` values of the loop `across`.

    Each lane does a `block` of neighbouring points, and what those have in common is done once.
    """

    rows: int
    warps: int
    across: Var | None = None
    columns: int = 1
    block: Blocking = ()

    renders = Loops

    @classmethod
    def candidates(cls, kernel: Loops, gpu: Gpu, options: Options) -> Iterator[Self]:
        if kernel.inner:
            return
        if not kernel.outer:
            yield cls(rows=128, warps=4)
            return
        points, operations = max(sym.hint(kernel.points), 1), work(kernel)
        vector = VECTOR_BYTES // min(store.arg.dtype.itemsize for store in kernel.stores)
        transposed, last = _transposed_loop(kernel), kernel.outer[-1]
        blocks = [()] if kernel.collides else blockings(kernel)
        is_light = operations < 40 and len(blocks) == 1
        shares_work = (kernel.collides or not is_light) and _shares_work(kernel, last)
        if transposed is None and _skips_along(kernel, last):
            # A thread's vector of results would spread each of its warp's loads over many cache lines.
            yield cls(rows=256, warps=8)
        if transposed is not None and sym.hint(last.extent) < vector and points >= _WORTH_TIMING:
            # A few planes are interleaved. A tile across them would store runs of only so many elements.
            yield cls(rows=128 * vector, warps=4)
        for scale, block in itertools.product(_scales(is_light, points), blocks):
            blocked, copies = dict(block), math.prod(count for _, count in block)
            lanes, most = points / copies, min(vector, _most_per_thread(operations * copies, block))
            # Enough for a vector load in each thread, unless that would leave multiprocessors idle.
            each = max(1, int(min(most, power_of_two(lanes / (128 * 2 * gpu.processors))) * scale))
            warps = 4 if lanes >= 128 * gpu.processors else 2
            tile = 32 * warps * each
            columns = min(math.gcd(sym.divisor(last.extent), 64), tile)
            if transposed is not None and transposed not in blocked:
                length = power_of_two(sym.hint(transposed.extent))
                rows = min(max(tile // min(length, 32), 32), power_of_two(lanes / max(sym.hint(transposed.extent), 1)))
                yield cls(rows, warps, across=transposed, columns=min(length, max(tile // rows, 32)), block=block)
            elif shares_work and last not in blocked and columns >= 8:
                yield cls(tile // columns, warps, across=last, columns=columns, block=block)
            else:
                yield cls(tile, warps, block=block)

    def render(self, kernel: Loops, gpu: Gpu) -> Rendered:
        kernel = register_blocked(kernel, self.block)
        e = Emitter(kernel, self.warps)
        mapping, (x,) = flattened(x=[var for var in kernel.outer if var is not self.across])
        kernel = kernel.rewritten(Rewriter(mapping), outer=(x, *(var for var in kernel.outer if var is self.across)))
        count = 1 if self.across is None else sym.ceildiv(self.across.extent, self.columns)
        blocks = sym.ceildiv(x.extent, self.rows) * count
        block = own_tile(e, kernel, gpu, blocks)
        if self.across is None:
            e.bind_tile(x, f"{block} * {self.rows}", self.rows, 0, 1)
        else:
            e.bind_tile(x, f"{block} // {e.size(count)} * {self.rows}", self.rows, 0, 2)
            start = "0" if count == 1 else f"{block} % {e.size(count)} * {self.columns}"
            e.bind_tile(self.across, start, self.columns, 1, 2)
        wait_for_inputs(e, kernel, gpu, blocks, [store.value for store in kernel.stores])
        e.store_all(kernel.stores, kernel.outer if kernel.collides else ())
        return finish("pointwise", e, kernel, blocks, self.warps)


def _scales(is_light: bool, points: int) -> tuple[float, ...]:
    """Factors on a thread's share of the points."""
    if not is_light:
        return 1, 0.5, 0.25, 2
    # A card starts about one block in a nanosecond, which is too slow for light blocks of one vector to a thread.
    return (1,) if points < _WORTH_TIMING else (2, 1)


def _most_per_thread(operations: int, block: Blocking) -> int:
    if operations < _HEAVY:
        return 8
    return 4 if len(block) < 2 else 2


def _transposed_loop(kernel: Loops) -> Var | None:
    """A loop other than the innermost along which some access is contiguous, if that access moves with both."""
    last = kernel.outer[-1]
    loads = [x for x in kernel.nodes if isinstance(x, Load)]
    for offset in [x.offset for x in kernel.stores] + [x.offset for x in loads]:
        if typical_step(offset, last) > 1:
            for var in kernel.outer[:-1]:
                if typical_step(offset, var) == 1:
                    return var
    return None


def _skips_along(kernel: Loops, var: Var) -> bool:
    """Whether a large kernel reads windows that lie a few elements apart along `var`, as strided pooling does."""
    points = sym.hint(kernel.points)
    images = (x for x in kernel.nodes if isinstance(x, Load) and sym.hint(x.arg.size) >= 2 * points)
    return points >= 1 << 16 and any(1 < typical_step(x.offset, var) <= 4 for x in images)


def _shares_work(kernel: Loops, var: Var) -> bool:
    return any(var not in x.vars and not x.vars.isdisjoint(kernel.outer) for x in kernel.nodes)
