"""Builds ONNX models of 1,000 and 10,000 nodes, to show how build time and memory grow with the size of a model."""

import argparse
import itertools
import multiprocessing
import os
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import render

_WIDTH = 16


def deep(node, weight, count):
    """Residual layers, each of which becomes a kernel launch."""
    x = "x"
    for _ in range(count // 4):
        x = node("Add", x, node("Tanh", node("Add", node("MatMul", x, weight(_WIDTH, _WIDTH)), weight(_WIDTH))))
    return x


def fused(node, weight, count):
    """One chain of elementwise nodes, all of which could fuse."""
    x = "x"
    for _ in range(count // 3):
        x = node("Relu", node("Add", node("Mul", x, weight(_WIDTH)), weight(_WIDTH)))
    return x


def wide(node, weight, count):
    """Independent branches that are all alive until one node joins them."""
    return node("Concat", *(node("Softmax", node("Add", "x", weight(_WIDTH))) for _ in range(count // 2)), axis=0)


SHAPES = {shape.__name__: shape for shape in (deep, fused, wide)}


def model_of(shape, count):
    nodes, weights, names, rng = [], [], map("t{}".format, itertools.count()), np.random.default_rng(0)

    def node(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [next(names)], **attributes))
        return nodes[-1].output[0]

    def weight(*sizes):
        # Small matrices keep a deep stack from amplifying rounding errors.
        values = rng.uniform(-1, 1, sizes) * (1 if len(sizes) == 1 else 1 / count)
        weights.append(numpy_helper.from_array(values.astype(np.float32), next(names)))
        return weights[-1].name

    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [4, _WIDTH])
    y = helper.make_tensor_value_info(SHAPES[shape](node, weight, count), onnx.TensorProto.FLOAT, [None, _WIDTH])
    graph = helper.make_graph(nodes, shape, [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9).SerializeToString()


def measure(shape, count, device):
    """Wall seconds, processor seconds with the compilers', and the bytes that the build adds to the peak memory."""
    import truefuse.onnx

    def used():
        own, children = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        return np.array([time.monotonic(), sum(own[:2]) + sum(children[:2]), peak * 1024])

    with tempfile.TemporaryDirectory() as os.environ["TRUEFUSE_CACHE_DIR"]:
        # The first build pays for imports and for the runtime's own code, whatever its size.
        truefuse.onnx.build(model_of(shape, 8), device=device)
        model = model_of(shape, count)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = used()
        report = truefuse.onnx.build(model, device=device).report
    assert report.verified, report
    return *(used() - before), report.kernel_count


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    flags.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    flags.add_argument("--nodes", nargs="+", type=int, default=[1000, 10_000])
    options = flags.parse_args()
    print(render.table(["Model", "Nodes", "Kernels", "Wall, s", "Processor, s", "Memory, MiB"], []))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for shape, count in itertools.product(options.shapes, options.nodes):
            wall, processor, memory, kernels = pool.submit(measure, shape, count, options.device).result()
            print(
                f"| {shape} | {count} | {kernels} | {wall:.1f} | {processor:.1f} | {memory / 2**20:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
