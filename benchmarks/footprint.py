"""On the CPU, the file size, load time and peak memory of a new process that runs an engine, or ONNX Runtime."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import truefuse
from benchmarks import peers, render, workloads

_LOADERS = {
    "truefuse": "from truefuse import Engine; load = lambda path: Engine.load(path).run",
    "onnxruntime": """
import onnxruntime as ort
ort.disable_telemetry_events()
def load(path):
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda arrays: session.run(None, {x.name: array for x, array in zip(session.get_inputs(), arrays)})
""",
}
_MEASURE = """
import json, re, sys, time, numpy as np
arrays, start = list(np.load(sys.argv[2]).values()), time.perf_counter()
run = load(sys.argv[1])
seconds = time.perf_counter() - start
for _ in range(3):
    run(arrays)
print(json.dumps([seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024]))
"""


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--workloads", nargs="+", default=["resnet50_b1", "bert_b1_s128"])
    flags.add_argument("--peers", nargs="+", choices=_LOADERS, default=list(_LOADERS))
    options = flags.parse_args()
    rows = []
    for name in options.workloads:
        workload = workloads.load(name, "cpu")
        with tempfile.TemporaryDirectory() as folder:
            np.savez(inputs := Path(folder, "inputs.npz"), *(x.numpy() for x in workload.inputs))
            for peer in options.peers:
                if peer == "truefuse":
                    path = Path(folder, "model.engine")
                    path.write_bytes(
                        truefuse.convert_method_to_trt_engine(workload.model, inputs=list(workload.inputs))
                    )
                else:
                    path = Path(
                        peers.exported(workload, SimpleNamespace(folder=Path(folder), workload=name, device="cpu"))
                    )
                command = [sys.executable, "-c", _LOADERS[peer] + _MEASURE, path, inputs]
                seconds, peak = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
                sizes = (peers.weight_bytes(workload.model) / 2**20, path.stat().st_size / 2**20)
                rows.append([f"`{name}`", peer, *map(render.number, (*sizes, seconds, peak))])
    print(render.table(["Workload", "Runner", "Weights, MiB", "File, MiB", "Load, s", "Peak memory, MiB"], rows))


if __name__ == "__main__":
    main()
