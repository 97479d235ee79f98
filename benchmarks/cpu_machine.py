"""Sets truefuse against the CPU's own limits: a large matmul, scaling with threads, and a deployed process's memory."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import truefuse
from benchmarks import harness, machine, peers, render, workloads

# Each runs in a process that imports nothing else, so that its peak memory is a deployment's.
_LOADERS = {
    "truefuse": "import functools, truefuse; call = functools.partial(truefuse.Engine.load(path).run, inputs)",
    "onnxruntime": """
import functools, onnxruntime
onnxruntime.disable_telemetry_events()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(os.environ["TRUEFUSE_NUM_THREADS"])
session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
call = functools.partial(session.run, None, {x.name: array for x, array in zip(session.get_inputs(), inputs)})
""",
}
_PROGRAM = """
import json, os, re, sys, time, numpy
path, inputs = sys.argv[1], list(numpy.load(sys.argv[2]).values())
start = time.perf_counter()
{loader}
loading, seconds = time.perf_counter() - start, []
for _ in range(8):
    start = time.perf_counter()
    call()
    seconds.append(time.perf_counter() - start)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([seconds[2:], peak, loading]))
"""


def deployed(runtime, path, inputs, threads):
    """The seconds of a few warm calls, the most memory that was resident, and the seconds to import and load."""
    environment = {**os.environ, "TRUEFUSE_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", _PROGRAM.format(loader=_LOADERS[runtime]), str(path), str(inputs)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def measure(name, folder, threads, rounds):
    workload, engine, inputs = workloads.load(name, "cpu"), folder / f"{name}.engine", folder / f"{name}.npz"
    with torch.no_grad():
        module = truefuse.compile(workload.model, inputs=list(workload.inputs), verify=False)
        exported = peers.exported(workload, harness.Task(name, "onnxruntime", "cpu", threads, False, {}, folder))
    next(part.engine for part in module.modules() if hasattr(part, "engine")).save(engine)
    np.savez(inputs, *(x.numpy() for x in workload.inputs))
    seconds, memory = {1: [], threads: []}, {"onnxruntime": deployed("onnxruntime", exported, inputs, threads)[1]}
    for _ in range(rounds):
        for count, samples in seconds.items():
            taken, memory["truefuse"], loading = deployed("truefuse", engine, inputs, count)
            samples += taken
    one, many = (statistics.median(seconds[count]) for count in (1, threads))
    file = {"file_bytes": engine.stat().st_size, "load_seconds": loading}
    return {"workload": name, "one_thread_seconds": one, "seconds": many, "peak_bytes": memory, **file}


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--workloads", nargs="+", default=["matmul", "resnet50_b1", "bert_b1_s128"])
    flags.add_argument("--rounds", type=int, default=3, help="turns for each number of threads")
    flags.add_argument("--caches", type=Path, help="keep the engines and ONNX exports here")
    flags.add_argument("-o", "--output", type=Path, help="a JSON file")
    options = flags.parse_args()
    threads = len(os.sched_getaffinity(0))
    torch.set_num_threads(threads)
    with harness.cache_folder(options) as folder:
        rows = [measure(name, folder, threads, options.rounds) for name in options.workloads]
    limits = machine.describe("cpu", threads)
    harness.save({"machine": limits, "rows": rows}, options.output)

    peak = limits["flops"]["float32"]
    print(f"{limits['name']}: {peak / 1e9:.0f} GFLOP/s, {peak / limits['one_thread_flops']:.2f}× one thread's", end="")
    print(f", and {limits['bandwidth'] / 1e9:.1f} GB/s.\n")
    header = ["Workload", "1 thread, ms", f"{threads} threads, ms", "Scaling", "truefuse, MiB", "ONNX Runtime, MiB"]
    print(render.table([*header, "File, MiB", "Import and load, s"], list(map(_cells, rows))))
    for row in rows:
        if row["workload"] == "matmul":
            side = len(workloads.load("matmul", "cpu").inputs[0])
            rate = 2 * side**3 / row["seconds"]
            print(f"\nThe {side}³ matmul runs at {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the FMA peak.")


def _cells(row):
    one, many = row["one_thread_seconds"], row["seconds"]
    memory = (f"{row['peak_bytes'][runtime] / 2**20:.0f}" for runtime in _LOADERS)
    times, file = (one * 1e3, many * 1e3), (row["file_bytes"] / 2**20, row["load_seconds"])
    return [
        f"`{row['workload']}`",
        *map(render.number, times),
        f"{one / many:.2f}×",
        *memory,
        *map(render.number, file),
    ]


if __name__ == "__main__":
    main()
