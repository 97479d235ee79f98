"""Compares the wall time of a cold build with verification and without, each in a new process with an empty cache."""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks import harness, names, render


def cold_build(name, device, verify):
    """The seconds that `truefuse.compile` takes, and how many of them its report puts down to verification."""
    with tempfile.TemporaryDirectory(prefix="truefuse-benchmark-") as folder:
        os.environ.update(TRUEFUSE_CACHE_DIR=f"{folder}/truefuse", TRITON_CACHE_DIR=f"{folder}/triton")
        from benchmarks import workloads
        from truefuse import compile, report

        workload = workloads.load(name, device)
        workload.to(dtype=workload.dtype)
        start = time.perf_counter()
        module = compile(workload.model, list(workload.inputs), verify=verify, require_full_compilation=True)
        seconds, checks = time.perf_counter() - start, report(module).verification
    if checks.passed != verify:
        raise RuntimeError(f"{name} is {checks}")
    return seconds, checks.seconds


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if shutil.which("nvidia-smi") else "cpu")
    flags.add_argument("--workloads", nargs="+", default=names.ZOO)
    flags.add_argument("--rounds", type=int, default=1, help="builds of each kind, of which the median is taken")
    options = flags.parse_args()
    harness.check_names(flags, options.device, options.workloads, [])
    print(
        render.table(["Workload", "Unverified, s", "Verified, s", "Added", "Reported, s", "Added, by the report"], []),
        flush=True,
    )
    for name in options.workloads:
        rounds = [
            [in_new_process(cold_build, name, options.device, verify) for verify in (False, True)]
            for _ in range(options.rounds)
        ]
        plain, checked, reported = map(statistics.median, zip(*((off[0], *on) for off, on in rounds)))
        # This share lies within one build, so a machine whose speed drifts moves it less.
        share = statistics.median(part / (whole - part) for _, (whole, part) in rounds)
        cells = f"{plain:.1f} | {checked:.1f} | {checked / plain - 1:.0%} | {reported:.1f} | {share:.0%}"
        print(f"| `{name}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
