"""Checks the CPU's vector and tile kernels against the interpreter, at random sizes, geometries and targets.

Small problems are given the code of large ones, and inputs lie against unreadable pages, so that a stray read crashes.
"""

import argparse
import math
import random
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from tests.cpu.harness import RUNNABLE, assert_agrees, build, guarded, normal, trace
from truefuse import ops
from truefuse.backends.cpu import backend
from truefuse.backends.cpu.rewrites import convolution as rewrites
from truefuse.backends.cpu.templates import columns, winograd
from truefuse.ir import primitives, sym

_THRESHOLDS = columns.NARROWEST, columns._FEWEST_ROWS, {}


def size(draw, most):
    return min(int(math.exp(draw.uniform(0, math.log(most + 1)))), most)


def convolution(draw):
    rank, groups = draw.choice([1, 2, 2, 2, 3]), draw.choice([1, 1, 1, 3, 8, 20])
    channels, filters = (1, draw.choice([1, 1, 2])) if groups == 20 else (size(draw, 90 // groups) for _ in "cf")
    if groups == 8 and draw.random() < 0.5:
        groups, channels, filters = size(draw, 12), *[draw.choice([2, 4, 8])] * 2
    taps, stride, dilation = (
        [draw.choice(options) for _ in range(rank)] for options in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    if draw.random() < 0.25:
        # One that suits Winograd.
        rank, groups, channels, filters = 2, 1, 16 + size(draw, 40), 16 + size(draw, 70)
        taps, stride, dilation = [3, 3], [1, 1], [1, 1]
    padding = [(draw.randint(0, 3), draw.randint(0, 3)) for _ in range(rank)]
    space = [(tap - 1) * step + size(draw, 60 // rank) for tap, step in zip(taps, dilation)]
    last = draw.random() < 0.5

    def function(x, weight):
        y = ops.relu(primitives.conv(ops.moveaxis(x, -1, 1), weight, stride, padding, dilation, groups))
        return ops.moveaxis(y, 1, -1) if last else y

    return function, [(size(draw, 3), *space, groups * channels), (groups * filters, channels, *taps)], 1


def product(draw):
    batch, m, k, n = size(draw, 3), size(draw, 300), size(draw, 1000), size(draw, 200)
    flips = [draw.random() < 0.3 for _ in range(3)]

    def flipped(x, flip):
        return ops.swapaxes(x, -1, -2) if flip else x

    def function(a, skip, b):
        return flipped(ops.matmul(flipped(a, flips[0]), flipped(b, flips[1])) + skip, flips[2])

    b = (*[batch] * draw.randint(0, 1), *((n, k) if flips[1] else (k, n)))
    return function, [(batch, k, m) if flips[0] else (batch, m, k), (m, n), b], 1


def attention(draw):
    heads, queries, keys, depth, width = size(draw, 4), size(draw, 80), size(draw, 400), size(draw, 70), size(draw, 90)
    causal, biased = draw.random() < 0.5, draw.random() < 0.5

    def function(q, k, v, bias):
        return primitives.attention(*(ops.swapaxes(x, 0, 1) for x in (q, k, v)), bias if biased else None, 0.2, causal)

    return function, [(queries, heads, depth), (keys, heads, depth), (keys, heads, width), (queries, keys)], 0


def loops(draw):
    steps = [(draw.randrange(9), draw.randrange(3), draw.sample(range(3), 3)) for _ in range(draw.randint(1, 4))]

    def function(x):
        for kind, axis, order in steps:
            widths = [(order[0], order[1]) if each == axis else (0, 0) for each in range(3)]
            x = [
                lambda x=x, order=order: ops.transpose(x, order),
                lambda x=x, widths=widths: ops.pad(x, widths, value=0.5),
                lambda x=x, axis=axis: ops.softmax(x, axis),
                lambda x=x, axis=axis: ops.flip(x, axis) - ops.max(x, axis, keepdims=True),
                lambda x=x, axis=axis: ops.concat([ops.tanh(x), x * 2], axis),
                lambda x=x, axis=axis: ops.narrow(x, axis, 0, (x.shape[axis] + 1) // 2, 2),
                lambda x=x, axis=axis: ops.sum(x * x, axis, keepdims=True),
                lambda x=x: ops.reshape(x, x.shape[::-1]),
                lambda x=x: ops.resize(x, [x.shape[2] * 2 + 1], "linear"),
            ][kind]()
        return x

    return function, [tuple(size(draw, 70) for _ in range(3))], 0


def sampling(draw):
    batch, mode, padding = size(draw, 3), draw.choice(["linear", "cubic"]), draw.choice(["zeros", "border"])
    shapes = [(batch, size(draw, 12), size(draw, 20), size(draw, 20)), (batch, size(draw, 40), size(draw, 40), 2)]
    return lambda image, grid: ops.grid_sample(image, grid, mode, padding), shapes, 0


def failure(seed):
    draw = random.Random(seed)
    backend.SMALL_WORK, winograd.BREAK_EVEN = 0, 1e9
    rewrites._LEAST_OUTPUTS = draw.choice([0, 1 << 14])
    columns.NARROWEST, columns._FEWEST_ROWS, facts = draw.choice([(4, 2, {"l2_bytes": 1 << 10}), _THRESHOLDS])
    family = draw.choice([convolution, convolution, product, attention, loops, loops, sampling])
    arch = draw.choice(RUNNABLE)
    function, shapes, weights = family(draw)
    count = len(shapes) - weights * (draw.random() < 0.8)
    dtype = draw.choice([np.float32] * 3 + [np.float64])
    arrays = [normal(*shape, dtype=dtype, seed=position) for position, shape in enumerate(shapes)]
    # Equal sizes share a symbol. Those that a weight or a convolution's groups depend on stay static.
    fixed = {1, 2, *(n for shape in shapes[count:] for n in shape)}
    fixed |= {shapes[0][-1], *shapes[1]} if family is convolution else set()
    chosen = (n for n in sorted({n for shape in shapes for n in shape} - fixed) if draw.random() < 0.25)
    free = {n: sym.symbol(f"s{n}", n if family is convolution else 2, draw.choice([2000, math.inf]), n) for n in chosen}
    try:
        graph, parameters = trace(
            function, arrays[:count], arrays[count:], [[free.get(n, n) for n in shape] for shape in shapes]
        )
        engine = build(graph, parameters, arch, **facts)
        for at_end in (False, True):
            assert_agrees(engine, graph, parameters, [guarded(x, at_end) for x in arrays[:count]], 1e-5)
    except Exception as error:
        return f"seed {seed}: {family.__name__} of {shapes} on {arch}, {sorted(free)} symbolic: {error!r:.600}"
    return None


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--seed", type=int, default=0, help="the first one")
    flags.add_argument("--count", type=int, default=500)
    flags.add_argument("--jobs", type=int, default=1)
    options, failures = flags.parse_args(), 0
    with ProcessPoolExecutor(options.jobs) as pool:
        for done, found in enumerate(pool.map(failure, range(options.seed, options.seed + options.count)), 1):
            if found:
                failures += 1
                print(found)
            if done % 25 == 0 or done == options.count:
                print(f"{done - failures} of {done} agree", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
