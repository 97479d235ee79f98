"""A process that builds one peer for one workload, checks it, and times it when the harness says so."""

import gc
import os
import sys
import time
import traceback
from multiprocessing.connection import Connection

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import machine, peers, workloads

# A peer may be this many times as far from the float32 result as eager is, or else within its dtype's floor.
_MULTIPLE = 4
_FLOORS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Worker:
    def build(self, task):
        self.task, self.runner, self.workload = task, None, None
        gc.collect()
        torch.set_num_threads(task.building_threads)
        # A peer's graph reads the workload's tensors, and does not keep them alive.
        self.workload = workload = workloads.load(task.workload, task.device)
        workload.dtype = getattr(torch, task.dtype) if task.dtype else workload.dtype
        exact, flops = _reference(workload)
        _allow_tf32(task.tf32)
        workload.to(dtype=workload.dtype)
        expected = _arrays(workload.model(*workload.inputs))
        if task.peer in peers.FROM_ONNX:
            peers.exported(workload, task)
        read = workload.input_bytes or sum(x.nbytes for x in workload.inputs)
        written = sum(x.nbytes for x in expected)
        facts = {"dtype": str(workload.dtype).removeprefix("torch."), "flops": flops, "quantize": task.quantize}
        facts["bytes"] = peers.weight_bytes(workload.model) + read + written

        start = time.monotonic()
        self.runner = peers.PEERS[task.peer](workload, task)
        time_calls(self.runner.call, task.device, seconds=0, least=1)
        facts.update(self.runner.facts, built=(start, time.monotonic()))
        if task.peer.startswith("truefuse"):
            facts["memory_bytes"] += written

        for _ in range(2):
            self.runner.call()
        error = _error(_arrays(self.runner.call()), exact, workload.ranked)
        allowed = max(
            _MULTIPLE * _error(expected, exact, workload.ranked), _FLOORS[workload.dtype], task.quantized_error
        )
        return {**facts, "error": error, "allowed_error": allowed, "matches": error <= allowed}

    def time(self, seconds, least):
        torch.set_num_threads(self.task.threads)
        cores = os.sched_getaffinity(0)
        # Cores differ by microseconds in how quickly they launch, so every peer launches from the same one.
        os.sched_setaffinity(0, {max(cores)} if self.task.device == "cuda" else cores)
        # The first calls warm the caches and raise the clocks.
        time_calls(self.runner.call, self.task.device, seconds / 4, 1)
        samples = time_calls(self.runner.call, self.task.device, seconds, least)
        os.sched_setaffinity(0, cores)
        return samples

    def profile(self):
        return self.runner.profile and self.runner.profile()

    def machine(self):
        return machine.describe(self.task.device, self.task.threads)


def time_calls(call, device, seconds, least):
    """The wall time of each call with its sync, for so many seconds and at least so many calls."""
    wait, clock = torch.cuda.synchronize if device == "cuda" else lambda: None, time.perf_counter
    samples, deadline = [], clock() + seconds
    while len(samples) < least or clock() < deadline:
        start = clock()
        call()
        wait()
        samples.append(clock() - start)
    return samples


def _allow_tf32(allow):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allow


def _reference(workload):
    """The outputs in true float32, and the operations in the model's matmuls and convolutions."""
    _allow_tf32(False)
    # The counter cannot see inside the fused attention kernels.
    torch.backends.mha.set_fastpath_enabled(False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        outputs = _arrays(workload.model(*workload.inputs))
    torch.backends.mha.set_fastpath_enabled(True)
    return outputs, counter.get_total_flops()


def _arrays(outputs):
    return [torch.as_tensor(x).clone() for x in tree_leaves(outputs)]


def _error(outputs, exact, ranked):
    """The largest root-mean-square error of an output, relative to that output's own size."""
    if [x.shape for x in outputs] != [x.shape for x in exact]:
        raise ValueError(f"the outputs have shapes {[x.shape for x in outputs]}, not {[x.shape for x in exact]}")
    errors = []
    for got, wanted in zip(outputs, exact):
        got, wanted = (x.sort(1).values if ranked else x for x in (got.float(), wanted.float()))
        errors.append(((got - wanted).norm() / wanted.norm()).nan_to_num(1e30, 1e30).item())
    return max(errors)


def serve(connection):
    worker = Worker()
    while True:
        try:
            method, *arguments = connection.recv()
        except EOFError:
            return
        try:
            with torch.no_grad():
                reply = getattr(worker, method)(*arguments), None
        except Exception as error:
            reply = None, {"failure": f"{type(error).__name__}: {error}"[:2000], "traceback": traceback.format_exc()}
        connection.send(reply)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
