"""Compiles ResNet-50, on the GPU if there is one, and prints the check, the build time and the speed beside eager."""

import statistics
import time

import torch

import truefuse
from benchmarks import workloads
from benchmarks.worker import time_calls


@torch.no_grad()
def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    workload = workloads.load("resnet50_b1", device)
    model, inputs = workload.to(dtype=workload.dtype).model, workload.inputs
    where = torch.cuda.get_device_name() if device == "cuda" else f"the CPU, with {torch.get_num_threads()} threads"
    print(f"Compiling ResNet-50 (random weights, batch 1, {workload.dtype}) on {where}", flush=True)

    start = time.perf_counter()
    fast = truefuse.compile(model, inputs=list(inputs))
    seconds = time.perf_counter() - start
    report = truefuse.report(fast)
    print(f"{report}\n\nBuilt and checked in {seconds:.1f} s", flush=True)

    samples = {model: [], fast: []}
    for _ in range(4):
        for module, times in samples.items():
            # The pause lets the other one's threads stop spinning.
            time.sleep(0.2)
            times += time_calls(lambda module=module: module(*inputs), device, seconds=0.3, least=3)
    eager, ours = (statistics.median(times) * 1e3 for times in samples.values())
    print(f"Eager PyTorch {eager:8.3f} ms\ntruefuse      {ours:8.3f} ms, {eager / ours:.2f}× as fast")
    return int(not report.verified)


if __name__ == "__main__":
    raise SystemExit(main())
