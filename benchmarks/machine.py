"""The machine's name, versions and measured limits."""

import ctypes
import functools
import importlib.metadata
import os
import platform
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import truefuse

# Twelve independent chains cover the latency of two FMA units.
_FMA = """
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float vec __attribute__((vector_size(BYTES)));
volatile float source = 0.5f, sink;
double spin(long trips) {
    vec a = (vec){0} + source, b = (vec){0} + source, sums[12];
    for (int i = 0; i < 12; i++) sums[i] = a + (float)i;
    for (long t = 0; t < trips; t++) {
        #pragma GCC unroll 12
        for (int i = 0; i < 12; i++) sums[i] = sums[i] * a + b;
    }
    for (int i = 0; i < 12; i++) for (int lane = 0; lane < BYTES / 4; lane++) sink = sums[i][lane];
    return 2.0 * 12 * (BYTES / 4) * trips;
}
"""


def describe(device, threads):
    """`flops` has the peak for each dtype, and `bandwidth` is in bytes a second."""
    versions = {"python": platform.python_version(), "truefuse": truefuse.__version__}
    for package in ("torch", "triton", "transformers", "torchvision"):
        versions.update((package, found.version) for found in importlib.metadata.distributions(name=package))
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    facts = {"cpu": model[1] if model else platform.machine(), "cores": len(os.sched_getaffinity(0))}
    return {**facts, "versions": versions, **(_gpu() if device == "cuda" else _cpu(threads, facts["cpu"]))}


def _gpu():
    def rate(work, call):
        return 4 * work / _fastest(lambda: ([call() for _ in range(4)], torch.cuda.synchronize()))

    flops = {}
    for dtype in ("float16", "float32"):
        a = torch.randn(8192, 8192, device="cuda", dtype=getattr(torch, dtype))
        flops[dtype] = rate(2 * 8192**3, lambda a=a: a @ a.T)
    source, destination = torch.empty(2, 1 << 29, dtype=torch.uint8, device="cuda")
    bandwidth = rate(2 * source.nbytes, lambda: destination.copy_(source))
    return {"name": torch.cuda.get_device_name(), "flops": flops, "bandwidth": bandwidth}


def fma_rate(threads, trips=20_000_000):
    """The operations a second in one run of nothing but FMAs. Each thread times itself, so none waits for another."""
    spin = _spin()

    def rate(_):
        start = time.perf_counter()
        return spin(trips) / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(rate, range(threads)))


@functools.cache
def _spin():
    with tempfile.TemporaryDirectory() as folder:
        native = "-mcpu=native" if platform.machine() == "aarch64" else "-march=native"
        flags = ["-O3", native, "-ffp-contract=fast", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/fma.so"]
        subprocess.run([os.environ.get("CC", "cc"), *flags], input=_FMA, text=True, check=True)
        spin = ctypes.CDLL(f"{folder}/fma.so").spin
    spin.restype, spin.argtypes = ctypes.c_double, [ctypes.c_long]
    return spin


def _cpu(threads, name):
    def peak(count):
        return max(fma_rate(count) for _ in range(5))

    data = torch.ones(1 << 27)
    limits = {"flops": {"float32": peak(threads)}, "bandwidth": data.nbytes / _fastest(data.sum)}
    return {"name": f"{name}, {threads} threads", "one_thread_flops": peak(1), **limits}


def _fastest(call):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)
