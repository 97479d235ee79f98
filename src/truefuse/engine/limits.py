"""How fast a machine can compute and move memory, which a profile compares each kernel with."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# Operations a cycle and multiprocessor, for dense 16-bit products summed in float32. TF32 runs at half this rate, and
# so do GeForce cards.
_TENSOR_RATES = {(8, 0): 2048, (8, 6): 1024, (8, 9): 1024, (9, 0): 4096, (10, 0): 8192, (12, 0): 1024}


@dataclass(frozen=True)
class Limits:
    """What a machine can do in a second."""

    flops: float
    bytes: float

    def floor(self, flops: float, traffic: float) -> float:
        """The seconds that this much arithmetic and memory traffic must take."""
        return max(flops / self.flops, traffic / self.bytes)


@functools.cache
def cpu_limits() -> Limits:
    """The rates that NumPy reaches on a large float32 matmul and on reading a large matrix."""
    square, tall = np.ones((1024, 1024), np.float32), np.ones((1 << 16, 1024), np.float32)
    return Limits(2 * 1024**3 / _fastest(lambda: square @ square), tall.nbytes / _fastest(lambda: tall @ square[0]))


def gpu_limits(device_index: int, half: bool) -> Limits | None:
    """The card's nominal rates at its boost clock, for 16-bit floats or for TF32. None for an unknown card."""
    from cuda.bindings import driver

    device = driver.cuDeviceGet(device_index)[1]

    def attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return driver.cuDeviceGetAttribute(key, device)[1] or 0

    rate = _TENSOR_RATES.get((attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")), 0)
    halvings = (not half) + (b"GeForce" in driver.cuDeviceGetName(128, device)[1])
    flops = (rate >> halvings) * attribute("MULTIPROCESSOR_COUNT") * attribute("CLOCK_RATE") * 1e3
    bandwidth = 2 * attribute("MEMORY_CLOCK_RATE") * 1e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return Limits(flops, bandwidth) if flops and bandwidth else None


def _fastest(call: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
