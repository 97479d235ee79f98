"""Serpentine order: kernels whose arrays overflow the L2 cache take turns at running backwards.

Each then begins with the part of its input that the one before touched last, which is still in the cache. The direction
is a parameter of the kernel, so both share one cubin.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence

from truefuse.backends.base import KernelCall
from truefuse.backends.cuda.codegen.emitter import Emitter, Term
from truefuse.backends.cuda.target import Gpu
from truefuse.engine.format.plan import KernelCode
from truefuse.ir import Size, sym
from truefuse.schedule.kernel import Kernel
from truefuse.schedule.task import Buffer


def overflows_cache(kernel: Kernel, gpu: Gpu) -> bool:
    activations = sum(sym.hint(arg.size) * arg.dtype.itemsize for arg in kernel.args if not arg.constant)
    return activations > gpu.l2_resident_bytes


def in_either_order(e: Emitter, kernel: Kernel, gpu: Gpu, number: Term, count: Size) -> Term:
    """Which of the `count` tiles to do as the `number`-th."""
    if not overflows_cache(kernel, gpu):
        return number
    e.is_reversible = True
    return e.let(f"tl.where(backwards != 0, {e.size(count - 1)} - {number}, {number})", name="part")


def own_tile(e: Emitter, kernel: Kernel, gpu: Gpu, blocks: Size) -> Term:
    """The tile that this block does, if each does one."""
    return in_either_order(e, kernel, gpu, Term(e.as_index("tl.program_id(0)")), blocks)


def alternate(
    calls: Sequence[Sequence[KernelCall]], codes: Sequence[KernelCode], reversible: Container[int]
) -> tuple[tuple[KernelCode, ...], tuple[tuple[KernelCall, ...], ...]]:
    """The codes with the backward ones that are needed added, and the calls with some pointing to those."""
    ran_forwards: dict[Buffer, bool] = {}
    backward: dict[int, int] = {}

    def turned(call: KernelCall) -> KernelCall:
        touched = (x for x in call.buffers if x in ran_forwards)
        largest = max(touched, key=lambda x: sym.hint(x.size) * x.dtype.itemsize, default=None)
        turns = call.kernel in reversible and largest is not None and ran_forwards[largest]
        ran_forwards.update((x, not turns) for x in call.buffers if x in call.written or x in ran_forwards)
        if not turns:
            return call
        return dataclasses.replace(call, kernel=backward.setdefault(call.kernel, len(codes) + len(backward)))

    result = tuple(tuple(map(turned, each)) for each in calls)
    return (*codes, *(dataclasses.replace(codes[i], scalars=(*codes[i].scalars[:-1], 1)) for i in backward)), result
