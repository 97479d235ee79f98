"""A rough model of how long a tiling takes, from the card's `Rates`."""

from __future__ import annotations

import functools
import math

from truefuse.backends.cuda.target import Gpu
from truefuse.backends.cuda.templates.matmul.tiles import Tiles, gates_held, is_exact_float32, promotes
from truefuse.ir import sym
from truefuse.schedule.body import Load
from truefuse.schedule.kernel import Contraction, Store, extent


def nanoseconds(kernel: Contraction, gpu: Gpu, t: Tiles, consumers: int = 0) -> float:
    """`consumers` are the warp groups that multiply, if the kernel is warp-specialised."""
    rates, blocks = gpu.rates, max(sym.hint(t.tile_count(kernel)), 1) * t.split_k
    steps, waves = t.steps(kernel) / t.split_k, math.ceil(blocks / gpu.processors)
    # A step's costs add up, rather than overlap, because fetching and multiplying share shared memory's bandwidth.
    busy = steps * (t.taps * _multiply(kernel, gpu, t) + _fetch(kernel, gpu, t, min(blocks, gpu.processors)))
    if promotes(kernel, gpu):
        busy += steps * rates.promotion_ns * (1 if consumers else 2)
    if not consumers:
        busy *= 1.1
    each_result = kernel.dtype.itemsize / rates.store_bytes + len(kernel.nodes) / rates.epilogue_nodes
    epilogue = t.m * t.n / gates_held(kernel) * each_result
    latency = busy + rates.step_ns * steps + epilogue
    if not t.persistent and not consumers:
        latency += rates.first_fetch_ns
    if consumers == 2:
        throughput = max(waves * busy + epilogue, waves * epilogue / 2 + busy)
    else:
        throughput = waves * (busy + epilogue / 2)
    in_flight = max(min(_tiles_in_flight(kernel, gpu, t, consumers), waves), 1)
    total = max(throughput, math.ceil(waves / in_flight) * latency)
    if (traffic := _traffic(kernel)) > gpu.l2_bytes:
        total = (total**4 + (traffic / rates.card_memory_bytes) ** 4) ** 0.25
    if t.split_k > 1:
        total += rates.split_k_ns + 4 * t.m * t.n * (t.split_k + 1) / rates.partial_sum_bytes
    return total + rates.launch_ns


@functools.lru_cache(64)
def _traffic(kernel: Contraction) -> int:
    """Of a table, only the rows that are looked up count."""
    touched = dict.fromkeys(kernel.args, 0)
    accesses: list[Load | Store] = [*kernel.stores, *(x for x in kernel.nodes if isinstance(x, Load))]
    for access in accesses:
        touched[access.arg] += sym.hint(extent([var for var in access.vars if not var.is_symbol]))
    return sum(min(count, sym.hint(arg.size)) * arg.dtype.itemsize for arg, count in touched.items())


def _tiles_in_flight(kernel: Contraction, gpu: Gpu, t: Tiles, consumers: int) -> int:
    """How many tiles one multiprocessor has room to work on at once."""
    if t.persistent:
        return t.persistent * max(consumers, 1)
    by_shared_memory = gpu.shared_bytes // (t.stage_bytes(kernel) * t.stages + gpu.reserved_shared_bytes)
    by_registers = 2 if consumers else gpu.registers // (t.m * t.n + 2048 * t.warps)
    return min(by_shared_memory, by_registers, 8)


def _multiply(kernel: Contraction, gpu: Gpu, t: Tiles) -> float:
    """A narrow strip spends its time reading the other operand from shared memory."""
    rates, row = gpu.rates, t.k * kernel.dtype.itemsize
    if is_exact_float32(kernel, t.tf32):
        rate = rates.exact_flops
    else:
        rate = rates.warpgroup_flops if t.m >= 64 and gpu.has_warpgroups else rates.warp_flops
    return sum(row * max(t.m * n / rate, (t.m + n * max(t.m // 64, 1)) / rates.shared_bytes) for n in t.widths)


def _fetch(kernel: Contraction, gpu: Gpu, t: Tiles, fetchers: int) -> float:
    slowness = 1 if t.tma else 1.15
    if t.k * kernel.dtype.itemsize < 128:
        slowness *= 1.65
    if len(kernel.k) > 1 and sym.mod(kernel.k[-1].extent, t.k) != 0:
        # A step straddles two taps.
        slowness *= 1.2
    return t.stage_bytes(kernel) * slowness / min(gpu.rates.fetch_bytes, gpu.rates.card_l2_bytes / fetchers)
