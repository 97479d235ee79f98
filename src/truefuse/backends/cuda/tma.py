"""Finds the operands of a contraction that the tensor memory accelerator can fetch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from truefuse.engine.plan import TensorMap
from truefuse.ir import Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load, Scalar
from truefuse.schedule.kernel import Contraction, extent, merged


@dataclass(frozen=True)
class Axis:
    """One axis of a described array. `at` is a tile's first position on it, in the kernel's own variables."""

    size: Size
    stride: Size
    block: int
    at: Size


def tensor_map(load: Load, offset: Size, axes: Sequence[Axis]) -> TensorMap | None:
    """The descriptor, if the array meets the hardware's rules on alignment and size."""
    vector = 16 // load.arg.dtype.itemsize
    steps = [offset, *(axis.stride for axis in axes[:-1])]
    if axes[-1].stride != 1 or len(axes) > 5 or any(sym.divisor(step) % vector for step in steps) or 0 in steps[1:]:
        return None
    if not all(sym.always_le(0, step) and sym.symbols(step) == sym.variables(step) for step in steps):
        return None
    if not all(sym.in_range(axis.size - 1, 2**31) and axis.block <= 256 for axis in axes):
        return None
    shape, strides, block = (tuple(getattr(axis, name) for axis in axes) for name in ("size", "stride", "block"))
    return TensorMap(load.arg.position, load.arg.dtype, offset, shape, strides, block, 0)


def matrix(
    operand: Scalar, groups: Sequence[Sequence[Var]], block: Sequence[int]
) -> tuple[TensorMap, list[Axis]] | None:
    """An operand as a strided array with one axis for each group of loops."""
    if not isinstance(operand, Load) or operand.mask is not body.TRUE:
        return None
    flat = [sym.loop_var(f"axis{i}", extent(group)) for i, group in enumerate(groups)]
    offset = sym.recombine(
        sym.substitute(operand.offset, {k: v for g, x in zip(groups, flat) for k, v in merged(g, x).items()})
    )
    axes = []
    for group, var, size in zip(groups, flat, block):
        if (stride := sym.coefficient_of(offset, var)) is None:
            return None
        axes.append(Axis(var.extent, stride, size, sym.flatten(group, [x.extent for x in group])))
    found = tensor_map(operand, sym.substitute(offset, dict.fromkeys(flat, 0)), axes)
    return found and (found, axes)


def image(kernel: Contraction, box: Sequence[int], depth: int) -> tuple[TensorMap, list[Axis]] | None:
    """A convolution's image, read in boxes of pixels. What lies outside it arrives as zeros, which is its padding."""
    a, windows = kernel.a, kernel.windows
    taps = [window.tap for window in windows if isinstance(window.tap, Var)]
    if not isinstance(a, Load) or not windows or kernel.batch or len(kernel.k) != len(taps) + 1:
        return None
    channel, axes = kernel.k[-1], []
    offset = sym.substitute(a.offset, dict.fromkeys(kernel.m + kernel.k, 0))
    by_pixel = {window.out: window for window in windows}
    if any(window.out == 0 and (window.tap != 0 or window.before != 0) for window in windows):
        return None
    for var, block in zip(kernel.m, box):
        window, stride = by_pixel.get(var), sym.coefficient_of(a.offset, var)
        if window is not None and window.stride == 1:
            axes.append(Axis(window.size, window.step, block, var + window.tap * window.dilation - window.before))
            offset += window.before * window.step
        elif stride is not None and (window is None or (window.tap == 0 and window.before == 0)):
            size = var.extent if window is None else sym.minimum(var.extent, sym.ceildiv(window.size, window.stride))
            axes.append(Axis(size, stride, block, var))
        else:
            return None
    if (step := sym.coefficient_of(a.offset, channel)) is None or sym.mod(channel.extent, depth) != 0:
        return None
    axes.append(Axis(channel.extent, step, depth, channel))
    found = tensor_map(a, offset, axes)
    return found and (found, axes)


def best_box(variables: Sequence[Var], rows: int) -> tuple[int, ...]:
    """Powers of two, one for each loop, that multiply to `rows` and overhang least. Wide boxes win ties."""
    sizes, bits = [sym.hint(var.extent) for var in variables], rows.bit_length() - 1
    splits = (split for split in itertools.product(range(bits + 1), repeat=len(sizes)) if sum(split) == bits)
    boxes = (tuple(1 << bit for bit in split) for split in splits)
    return min(boxes, key=lambda box: (math.prod(-(-size // side) for size, side in zip(sizes, box)), box))
