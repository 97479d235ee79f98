"""Runs every tuning candidate of every GPU template against the NumPy interpreter, under a deadline.

The tuner may pick any of them, and runs those that it does not pick. So each must be right, and must end.
"""

import argparse
import collections
import functools
import itertools
import multiprocessing
import multiprocessing.connection
import os
import sys
import time

import numpy as np

from tests.cuda import programs
from tests.cuda import test_quantized as narrow
from tests.cuda.programs import F16, F32
from truefuse import ops
from truefuse.backends.base import Options
from truefuse.backends.cuda import CudaBackend
from truefuse.backends.cuda.compile.compiler import Compiled, compile_all
from truefuse.backends.cuda.templates.table import candidates
from truefuse.engine.cuda import CudaRuntime
from truefuse.engine.execution.executor import Executor
from truefuse.ir import DType, Tracer, interpret, primitives, sym
from truefuse.pipeline.lower import lower
from truefuse.weights import pack_weights

REPLAYS = 100
"""A race shows only when blocks crowd the card, and then in few of them."""


def attention(m, mask, batch, queries, keys, depth, dtype=F16, heads=4, width=None):
    length = sym.symbol("length", 1, 4096, keys) if keys % 2 else keys
    shapes = (queries, depth), (length, depth), (length, width or depth)
    q, k, v = (m.input(dtype, batch, heads, *shape) for shape in shapes)
    behind = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    lengths = np.linspace(0, keys, batch).astype(int)[:, None, None, None]
    masks = {
        "window": lambda: (abs(behind) <= 64) & (np.arange(keys) < np.maximum(lengths, keys // 2)),
        "padding": lambda: np.arange(keys) < lengths,
        "left_padding": lambda: np.arange(keys) >= lengths,
        "scattered": lambda: m.random.random((1, 1, queries, keys)) > 0.5,
        "bias": lambda: m.draw(dtype, (1, heads, queries, keys)),
    }
    if mask not in masks:
        return [ops.attention(q, k, v, causal=mask == "causal")]
    array = masks[mask]()
    return [ops.attention(q, k, v, m.given(array, (*array.shape[:-1], length)))]


def linear(m, rows, columns, depth, dtype=F16):
    y = ops.linear(m.input(dtype, sym.symbol("rows", 1, 1 << 16, rows), depth), m.weight(dtype, columns, depth))
    return [ops.tanh(y) + m.input(dtype, *y.shape)]


def convolution(m, shape, filters, taps, **geometry):
    return [m.conv(m.conv(m.input(F16, *shape), shape[1], 1), filters, taps, **geometry)]


def columns(m, *shape):
    return [ops.var(ops.widen(m.input(F16, *shape)), 1)]


def planes(m, batch, count, side):
    return [ops.moveaxis(m.input(F16, batch, count, side, side), 1, -1)]


def sort(m, rows, length, count):
    return [primitives.argsort(m.given(m.draw(F32, (rows, length)).round(2)), 1, True, count)]


def case(function, *args, **options):
    name = "_".join(map(str, [function.__name__, *args, *options.values()])).replace(" ", "")
    return name, lambda m: function(m, *args, **options)


CASES = programs.PROGRAMS | dict(
    [
        case(attention, "window", 8, 1024, 1024, 64, heads=12),
        case(attention, "window", 3, 601, 777, 128, DType.BF16),
        case(attention, "padding", 16, 300, 1031, 64),
        case(attention, "left_padding", 5, 130, 640, 40),
        case(attention, "scattered", 8, 197, 197, 80),
        case(attention, "bias", 8, 129, 515, 32),
        case(attention, "causal", 16, 1025, 1025, 64),
        case(attention, "causal", 2, 200, 512, 128),
        case(attention, "none", 16, 577, 577, 72),
        case(attention, "none", 2, 130, 300, 96),
        case(attention, "padding", 4, 1, 2049, 128),
        case(attention, "window", 2, 100, 531, 32, F32),
        *(case(attention, "causal", 1, 270, 411, depth) for depth in (16, 32, 64, 128)),
        case(attention, "padding", 2, 100, 411, 128, width=32),
        case(attention, "none", 2, 200, 256, 160),
        case(attention, "causal", 9, 300, 300, 256),
        case(columns, 3, 1000, 720),
        case(planes, 15, 3, 224),
        case(attention, "none", 1, 100, 411, 16, width=64),
        case(sort, 40, 4000, None),
        case(sort, 300, 1000, 50),
        *(case(sort, 5001, length, count) for length, count in ((2, None), (5, 1), (24, 2), (33, None), (130, 40))),
        case(linear, 9001, 776, 328),
        case(linear, 130, 1000, 2304, DType.BF16),
        case(linear, 3, 520, 4096),
        case(convolution, (9, 64, 57, 55), 96, 3),
        case(convolution, (1, 256, 14, 15), 200, 3, stride=2),
        case(convolution, (2, 512, 8, 8), 256, 3),
        *(case(x, kind) for x in (narrow.linear, narrow.block, narrow.gated) for kind in ("int8", "fp8")),
        *(case(narrow.narrow_weights, kind, rows) for kind in ("int8", "int4") for rows in (1, 7, 40)),
    ]
)


class NthCandidate(CudaBackend):
    """Gives each kernel its candidate number `turn`, or its first if it has no such, or if that does not fit."""

    def __init__(self, arch, turn):
        super().__init__(arch)
        self.turn, self.turns, self.tried, self.unusable = turn, 0, [], []

    def choose(self, tasks, users, options):
        chosen = {}
        for kernel in users:
            found = candidates(kernel, self.machine, options)
            self.turns, own = max(self.turns, len(found)), found[self.turn : self.turn + 1]
            for candidate in own + found:
                (compiled,) = compile_all([candidate.rendered], self.machine, lambda *_: None)
                if candidate in own:
                    is_usable = isinstance(compiled, Compiled)
                    (self.tried if is_usable else self.unusable).append(candidate.label)
                if isinstance(compiled, Compiled):
                    chosen[kernel] = compiled
                    break
        return chosen


@functools.lru_cache(2)
def traced(name):
    with Tracer() as tracer:
        outputs = CASES[name](maker := programs.Maker(tracer))
    return tracer.finish(outputs), maker


@functools.lru_cache(2)
def expected(name):
    graph, maker = traced(name)
    with np.errstate(all="ignore"):
        return interpret(graph, maker.inputs, maker.parameters)


def serve(connection, arch):
    """For each job, reports the candidates before it runs them, and then what went wrong."""
    while True:
        name, turn = connection.recv()
        (graph, maker), backend = traced(name), NthCandidate(arch, turn)
        tf32 = name in ("linear_float32", "many_tiles") or name.endswith("fp8")
        try:
            lowered = lower(graph, backend, Options(tf32=tf32))
            wanted = None if arch else expected(name)
            connection.send(("running", backend.turns, backend.tried, backend.unusable))
            if not arch:
                runtime = CudaRuntime(lowered.plan, pack_weights(lowered.folding, maker.parameters))
                for times in (1, REPLAYS):
                    results = programs.run(Executor(lowered.plan, runtime), maker.inputs, times)
                    programs.assert_agree(graph, results, wanted, tf32)
            connection.send(("done", ""))
        except Exception as error:
            connection.send(("done", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"))


class Worker:
    def __init__(self, arch):
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, arch), daemon=True)
        self.process.start()
        theirs.close()
        self.job, self.deadline, self.labels = None, None, []

    def receive(self):
        try:
            return self.connection.recv()
        except EOFError:
            return "done", "the process died"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the names of the cases to run; by default all")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--deadline", type=float, default=30, help="seconds for one candidate's calls")
    parser.add_argument("--compile-for", metavar="ARCH", help="only fill the cache for this card, such as sm_90")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    waiting = [(name, 0) for name in reversed(CASES) if any(part in name for part in args.names or [""])]
    workers, tried, unusable, failures = [Worker(args.compile_for) for _ in range(args.jobs)], [], [], 0
    last = {}
    while waiting or any(worker.job for worker in workers):
        for worker in (worker for worker in workers if not worker.job and waiting):
            # A worker keeps the reference of its last case.
            worker.job = next((job for job in waiting if job[0] == last.get(worker)), waiting[0])
            waiting.remove(worker.job)
            worker.connection.send(worker.job)
            last[worker] = worker.job[0]
        ready = multiprocessing.connection.wait([worker.connection for worker in workers], 1)
        for position, worker in enumerate(workers):
            is_late = worker.deadline is not None and time.monotonic() > worker.deadline
            if worker.connection not in ready and not is_late:
                continue
            kind, *news = worker.receive() if worker.connection in ready else ("done", "it did not end")
            name, turn = worker.job
            if kind == "running":
                turns, worker.labels, refused = news
                tried, unusable = tried + worker.labels, unusable + refused
                waiting += zip(itertools.repeat(name), range(1, turns if turn == 0 else 0))
                worker.deadline = time.monotonic() + args.deadline
                continue
            if news[0]:
                failures += 1
                print(f"FAILED {name}, turn {turn}, {worker.labels}: {news[0]}", flush=True)
                # A fault on the device spoils its process's context.
                worker.process.kill()
                workers[position] = Worker(args.compile_for)
            worker.job, worker.deadline, worker.labels = None, None, []
    for worker in workers:
        worker.process.kill()
    counts = collections.Counter(label.partition("(")[0] for label in tried)
    print(", ".join(f"{count} {template}" for template, count in counts.most_common()))
    print(f"{len(tried)} candidates, {failures} failed; {len(unusable)} more do not compile or fit, and are never used")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
