"""Sets truefuse against the CPU's own limits: a large matmul, scaling with threads, and a deployed process's memory."""

import argparse
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

import truefuse
from benchmarks import harness, machine, peers, render, worker, workloads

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
loading = time.perf_counter() - start
for _ in range(4):
    call()
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([peak, loading]))
"""


def deployed(runtime, path, inputs, threads):
    """The most memory that was resident over a few calls, and the seconds to import and load."""
    environment = {**os.environ, "TRUEFUSE_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", _PROGRAM.format(loader=_LOADERS[runtime]), str(path), str(inputs)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def one_round(call, threads):
    """A call's seconds, and the FMA rate on either side of it: a shared host changes speed from second to second."""
    torch.set_num_threads(threads)
    call()
    before, start = machine.fma_rate(threads), time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "fma_rate": (before + machine.fma_rate(threads)) / 2}


def measure(name, folder, threads, rounds):
    workload, engine, inputs = workloads.load(name, "cpu"), folder / f"{name}.engine", folder / f"{name}.npz"
    with torch.no_grad():
        flops = worker._reference(workload)[1]
        module = truefuse.compile(workload.model, inputs=list(workload.inputs), verify=False)
        exported = peers.exported(workload, harness.Task(name, "onnxruntime", "cpu", threads, False, {}, folder))
    call = functools.partial(module, *workload.inputs)
    timed = [{"one": one_round(call, 1), "all": one_round(call, threads)} for _ in range(rounds)]
    next(part.engine for part in module.modules() if hasattr(part, "engine")).save(engine)
    np.savez(inputs, *(x.numpy() for x in workload.inputs))
    memory = {"onnxruntime": deployed("onnxruntime", exported, inputs, threads)[0]}
    memory["truefuse"], loading = deployed("truefuse", engine, inputs, threads)
    file = {"file_bytes": engine.stat().st_size, "load_seconds": loading}
    return {"workload": name, "flops": flops, "rounds": timed, "peak_bytes": memory, **file}


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--workloads", nargs="+", default=["matmul", "resnet50_b1", "bert_b1_s128"])
    flags.add_argument("--rounds", type=int, default=21, help="turns for each number of threads")
    flags.add_argument("--caches", type=Path, help="keep the engines and ONNX exports here")
    flags.add_argument("-o", "--output", type=Path, help="a JSON file")
    options = flags.parse_args()
    threads = len(os.sched_getaffinity(0))
    os.environ.pop("TRUEFUSE_NUM_THREADS", None)
    with harness.cache_folder(options) as folder:
        rows = [measure(name, folder, threads, options.rounds) for name in options.workloads]
    torch.set_num_threads(threads)
    limits = machine.describe("cpu", threads)
    harness.save({"machine": limits, "rows": rows}, options.output)

    print(f"{limits['name']}. Ratios are taken within a round: the median, and in brackets the quartiles.\n")
    shares = ("Share of the FMA rate, 1 thread", f"{threads} threads")
    header = ["Workload", "1 thread, ms", f"{threads} threads, ms", "Scaling", "Scaling of pure FMAs", *shares]
    print(render.table(header, list(map(_speed_cells, rows))), end="\n\n")
    header = ["Workload", "truefuse, MiB", "ONNX Runtime, MiB", "File, MiB", "Import and load, s"]
    print(render.table(header, list(map(_memory_cells, rows))))


def _speed_cells(row):
    seconds, rates = (
        {side: np.array([each[side][key] for each in row["rounds"]]) for side in ("one", "all")}
        for key in ("seconds", "fma_rate")
    )
    return [
        f"`{row['workload']}`",
        *(render.number(np.median(taken) * 1e3) for taken in seconds.values()),
        _spread(seconds["one"] / seconds["all"], ".2f"),
        _spread(rates["all"] / rates["one"], ".2f"),
        *(_spread(row["flops"] / seconds[side] / rates[side], ".0%") for side in seconds),
    ]


def _spread(ratios, style):
    low, middle, high = np.percentile(ratios, [25, 50, 75])
    return f"{middle:{style}} ({low:{style}} to {high:{style}})"


def _memory_cells(row):
    memory = (f"{row['peak_bytes'][runtime] / 2**20:.0f}" for runtime in _LOADERS)
    return [f"`{row['workload']}`", *memory, *map(render.number, (row["file_bytes"] / 2**20, row["load_seconds"]))]


if __name__ == "__main__":
    main()
