"""Times candidate kernels as they will run: one after another in a graph, with their weights not yet in the cache."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterator, Sequence

import numpy as np

from truefuse.backends.cuda.compiler import Compiled
from truefuse.engine.cuda.driver import Block, Device, cu, ok
from truefuse.engine.cuda.launch import Function, Launcher, chain
from truefuse.engine.plan import Space
from truefuse.ir import sym
from truefuse.schedule.kernel import Kernel

_CHAINED = 8
_ALIGNMENT = 1024
_PATTERN_BYTES = 1 << 20
_LONG_KERNEL = 100e-6


class Stopwatch:
    """Owns memory that any of `kernels` can run on. Whatever it holds, no kernel goes out of bounds."""

    def __init__(self, device: Device, kernels: Sequence[tuple[Kernel, Sequence[Compiled]]], repeats: int) -> None:
        self.device, self.repeats = device, 1 + 2 * repeats
        needed = max(sum(_sizes(kernel, each)) for kernel, candidates in kernels for each in candidates)
        self.memory = Block(device, max(needed, _PATTERN_BYTES) + 2 * device.cache_bytes)
        self.counters = Block(device, _PATTERN_BYTES)
        self.eviction = Block(device, device.cache_bytes)
        # Zeros would run faster than real data. These bits are modest numbers in every float type.
        pattern = np.random.default_rng(0).uniform(-1, 1, _PATTERN_BYTES // 2).astype(np.float16)
        ok(cu.cuMemcpyHtoD(self.memory.pointer, pattern.ctypes.data, _PATTERN_BYTES))
        ok(cu.cuMemsetD8(self.counters.pointer, 0, self.counters.size))
        filled = _PATTERN_BYTES
        while (count := min(filled, self.memory.size - filled)) > 0:
            ok(cu.cuMemcpyDtoD(self.memory.pointer + filled, self.memory.pointer, count))
            filled += count

    def seconds(self, kernel: Kernel, candidate: Compiled) -> float:
        sizes = _sizes(kernel, candidate)
        pointers = list(itertools.accumulate(sizes, initial=self.memory.pointer))
        free, end = pointers.pop(), self.memory.pointer + self.memory.size
        for position, scratch in enumerate(candidate.rendered.scratch, len(kernel.args)):
            if scratch.space is Space.ZEROED:
                pointers[position] = self.counters.pointer
        code = candidate.code
        used = sym.symbols(*code.scalars, *code.grid, *(n for x in code.maps for n in (x.offset, *x.shape, *x.strides)))
        launcher = Launcher(Function(self.device, code, candidate.cubin), len(pointers), {x: x.hint for x in used})
        is_long = max(sym.hint(kernel.flops) / 4e14, sum(sizes) / 2e12) > _LONG_KERNEL
        steps = []
        for _ in range(2 if is_long else _CHAINED):
            steps.append((launcher, list(pointers)))
            for arg in kernel.args:
                if arg.constant and free + sizes[arg.position] <= end:
                    pointers[arg.position], free = free, free + sizes[arg.position]
        return chain(self.device, steps).time(0, self.repeats, before=self._evict) / len(steps)

    def _evict(self) -> None:
        ok(cu.cuMemsetD32Async(self.eviction.pointer, 0, self.eviction.size // 4, 0))


@contextlib.contextmanager
def exclusive_use() -> Iterator[None]:
    """Builds that name the same file in TRUEFUSE_GPU_LOCK take turns, so that they do not disturb each other's timing."""
    if not (path := os.environ.get("TRUEFUSE_GPU_LOCK")):
        yield
        return
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _sizes(kernel: Kernel, candidate: Compiled) -> list[int]:
    arrays = [*((x.size, x.dtype) for x in kernel.args), *((x.size, x.dtype) for x in candidate.rendered.scratch)]
    return [(sym.hint(size) * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT for size, dtype in arrays]
