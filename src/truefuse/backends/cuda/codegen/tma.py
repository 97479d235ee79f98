"""Finds the accesses that TMA, the tensor memory accelerator, can make, and their descriptors."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from truefuse.engine.format.plan import TensorMap
from truefuse.ir import Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Arg, Load, NonNegative, Scalar
from truefuse.schedule.kernel import Contraction, Vars, extent, flattened, position

_MOST_AXES = 5
_LONGEST_SIDE = 256
_WIDEST_DILATION = 4


@dataclass(frozen=True)
class _MapAxis:
    """One axis of a described array. `at` is the position on it, in the kernel's own variables."""

    size: Size
    stride: Size
    block: int
    at: Size


@dataclass(frozen=True)
class TmaAccess:
    """A descriptor, and the position of a tile in it."""

    tensor_map: TensorMap
    at: tuple[Size, ...]
    is_transposed: bool = False


def matrix(arg: Arg, offset: Size, groups: Sequence[Vars], block: Sequence[int]) -> TmaAccess | None:
    """An unmasked access as a strided array, with one axis for each group of loops."""
    if (whole := _matrix(arg, offset, tuple(groups))) is None or max(block) > _LONGEST_SIDE:
        return None
    return TmaAccess(dataclasses.replace(whole.tensor_map, block=tuple(block)), whole.at)


@functools.lru_cache(64)
def _matrix(arg: Arg, offset: Size, groups: tuple[Vars, ...]) -> TmaAccess | None:
    mapping, flat = flattened(**{f"axis{i}": group for i, group in enumerate(groups)})
    offset, axes = sym.recombine(sym.substitute(offset, mapping)), []
    for group, var in zip(groups, flat):
        if (stride := sym.coefficient_of(offset, var)) is None:
            return None
        axes.append(_MapAxis(var.extent, stride, 1, position(group)))
    return _described(arg, sym.substitute(offset, dict.fromkeys(flat, 0)), axes)


def operand(hook: Scalar, groups: Sequence[Vars], block: Sequence[int]) -> TmaAccess | None:
    """The last group is summed over. The tensor cores also take 16-bit floats that lie along the one before."""
    if not isinstance(hook, Load) or hook.mask is not body.TRUE:
        return None
    found = matrix(hook.arg, hook.offset, groups, block)
    if found or not hook.arg.dtype.is_half:
        return found
    found = matrix(hook.arg, hook.offset, [*groups[:-2], groups[-1], groups[-2]], [*block[:-2], block[-1], block[-2]])
    return found and dataclasses.replace(found, is_transposed=True)


def stack(hook: Scalar, rows: Var, columns: Var, block: Sequence[int]) -> TmaAccess | None:
    """An unmasked load as a stack of matrices. Each other loop that it moves with, whole or divided, is an axis."""
    if not isinstance(hook, Load) or hook.mask is not body.TRUE:
        return None
    strides: dict[sym.Atom, Size] = defaultdict(int)
    offset: Size = 0
    for atoms, factor in sym.terms(hook.offset):
        moving = [atom for atom in atoms if atom.vars != sym.symbols(atom)]
        step = factor * sym.product(atom for atom in atoms if atom not in moving)
        if len(moving) > 1:
            return None
        if moving:
            strides[moving[0]] += step
        else:
            offset += step
    axes, sides = [], dict[sym.Atom, int](zip((rows, columns), block))
    for atom in (*(atom for atom in strides if atom not in sides), *sides):
        if (size := _values_taken(atom)) is None or (atom not in sides and not atom.vars.isdisjoint(sides)):
            return None
        axes.append(_MapAxis(size, strides[atom], sides.get(atom, 1), atom))
    return _described(hook.arg, offset, axes) if sym.always_le(1, rows.extent) else None


def _values_taken(index: Size) -> Size | None:
    """For a loop variable, or a quotient or remainder of one."""
    if isinstance(index, Var):
        return index.extent
    if not isinstance(index, sym.FloorDiv | sym.Mod) or not isinstance(index.b, int) or index.b < 1:
        return None
    whole = _values_taken(index.a)
    return whole and (sym.ceildiv(whole, index.b) if isinstance(index, sym.FloorDiv) else sym.minimum(whole, index.b))


@functools.lru_cache(64)
def image(kernel: Contraction, box: tuple[int, ...], depth: int) -> TmaAccess | None:
    """A convolution's image, read in boxes of pixels. What lies outside it arrives as zeros, which is its padding."""
    a, ranges = kernel.a, _masked_ranges(kernel.a)
    if not isinstance(a, Load) or ranges is None or sym.mod(kernel.k[-1].extent, depth) != 0:
        return None
    blocks, offset, axes = {**dict(zip(kernel.m, box)), kernel.k[-1]: depth}, a.offset, []
    # Groups lie side by side along the channels.
    channels = (*kernel.batch, kernel.k[-1])
    spans: list[tuple[Size, Size]] = [*ranges.items(), (position(channels), extent(channels))]
    # Taps come before the pixels, so that the box and the channels are the last axes.
    taps = [tap for tap in kernel.k[:-1] if not any(tap in at.vars and at.vars & set(kernel.m) for at in ranges)]
    undescribed, skipped = set[Size](ranges), list[_MapAxis]()
    for var in (*taps, *blocks):
        at, size = next((span for span in spans if var in sym.variables(span[0])), (var, var.extent))
        pace, step = sym.coefficient_of(at, var), sym.coefficient_of(offset, var)
        if pace is None or step is None or sym.mod(step, pace) != 0 or len(sym.variables(at) & blocks.keys()) > 1:
            return None
        # An empty array has no descriptor, which is harmless only if there is then nothing to compute.
        if not (sym.always_le(1, size) or (var in kernel.m and sym.always_le(var.extent, size))):
            return None
        is_aligned = sym.divisor(step // pace) * a.arg.dtype.itemsize % 16 == 0
        if pace == 1 or blocks.get(var, 1) == 1:
            axes.append(_MapAxis(size, step // pace, blocks.get(var, 1), at))
        elif sym.mod(size, pace) == 0 and var in kernel.m and is_aligned:
            axes.append(_MapAxis(size // pace, step, blocks[var], at // pace))
            skipped.append(_MapAxis(pace, step // pace, 1, at % pace))
        else:
            return None
        offset -= at * (step // pace)
        undescribed.discard(at)
    if undescribed or (skipped and axes[-1].at in ranges):
        return None
    # An axis that is read in strides has only every so many pixels. Those between are reached as further channels.
    size = axes[-1].size + sym.total((x.size - 1) * x.stride for x in skipped)
    at = axes[-1].at + sym.total(x.at * x.stride for x in skipped)
    return _described(a.arg, offset, [*axes[:-1], dataclasses.replace(axes[-1], size=size, at=at)])


@functools.lru_cache(64)
def halo(kernel: Contraction) -> tuple[Var, int] | None:
    """The tap that moves a convolution's window down the image, and by how many rows, if the stride there is 1."""
    if len(kernel.m) < 2 or not isinstance(kernel.a, Load):
        return None
    row = sym.coefficient_of(kernel.a.offset, kernel.m[-2])
    for tap in kernel.k[:-1]:
        step = sym.coefficient_of(kernel.a.offset, tap)
        for spacing in range(1, _WIDEST_DILATION + 1):
            if row is not None and step == spacing * row and isinstance(tap.extent, int):
                return tap, spacing
    return None


@functools.lru_cache(64)
def with_halo(kernel: Contraction, found: TmaAccess) -> TmaAccess | None:
    """An image's box with the rows below it that the other taps of the `halo` read."""
    if (moving := halo(kernel)) is None or len(found.at) < 3:
        return None
    (tap, spacing), block = moving, list(found.tensor_map.block)
    steps = [sym.coefficient_of(at, tap) for at in found.at]
    if steps != [*[0] * (len(steps) - 3), spacing, 0, 0] or sym.coefficient_of(found.at[-3], kernel.m[-2]) != 1:
        return None
    block[-3] += (sym.hint(tap.extent) - 1) * spacing
    return TmaAccess(dataclasses.replace(found.tensor_map, block=tuple(block)), found.at)


def interleaved(found: TmaAccess, vector: int) -> TmaAccess | None:
    """A matrix of weights with its rows in another order, so that each thread's sums are runs of `vector` columns.

    Of every eight columns of an accumulator, each of four threads holds two.
    """
    x, run = found.tensor_map, 4 * vector
    *gates, (size, row, block, at), depth = zip(x.shape, x.strides, x.block, found.at)
    if found.is_transposed or sym.mod(size, run) != 0 or block % run or (gates and block != run):
        return None
    # There are only five axes, so beside gates a tile has just one group of runs.
    pairs = (size // 2, 2 * row, vector // 2, at // 2) if gates else (vector // 2, 2 * row, vector // 2, 0)
    outer = gates or [(size // run, run * row, block // run, at // run)]
    shape, strides, blocks, corner = zip(*outer, pairs, (4, vector * row, 4, 0), (2, row, 2, 0), depth)
    return TmaAccess(dataclasses.replace(x, shape=shape, strides=strides, block=blocks), corner)


@functools.lru_cache(64)
def best_box(kernel: Contraction, rows: int) -> tuple[int, ...] | None:
    """Powers of two, one for each loop of `m`, that multiply to `rows` and overhang least. Wide boxes win ties."""
    ranges = _masked_ranges(kernel.a) or {}
    sizes, bits = [sym.hint(var.extent) for var in kernel.m], rows.bit_length() - 1

    def is_boxable(var: sym.Var) -> bool:
        """A padded axis that is read in strides must be a whole number of them."""
        return all(
            (pace := sym.coefficient_of(at, var)) is not None and sym.mod(n, pace) == 0 for at, n in ranges.items()
        )

    choices = (range(bits + 1 if is_boxable(var) else 1) for var in kernel.m)
    boxes = (tuple(1 << bit for bit in split) for split in itertools.product(*choices) if sum(split) == bits)
    return min(boxes, key=lambda box: (math.prod(-(-n // side) for n, side in zip(sizes, box)), box), default=None)


@functools.lru_cache(64)
def _masked_ranges(hook: Scalar) -> Mapping[sym.Expr, Size] | None:
    """A load's mask as positions that must each lie in range(size), if it is no more than that."""
    conditions = list(body.conjuncts(hook.mask)) if isinstance(hook, Load) else []
    margins = [x.at for x in conditions if isinstance(x, NonNegative) and isinstance(x.at, sym.Expr)]
    lower, upper = {}, {}
    for margin in margins:
        indices = margin.vars - sym.symbols(margin)
        slopes = [sym.coefficient_of(margin, var) for var in indices]
        if not slopes or not all(isinstance(slope, int) for slope in slopes):
            return None
        moving = margin - sym.substitute(margin, dict.fromkeys(indices, 0))
        if sym.always_le(0, moving):
            lower[moving] = margin
        else:
            upper[-moving] = margin
    ranges = {}
    for moving in (*lower, *upper):
        at = lower.get(moving, moving)
        if not isinstance(at, sym.Expr) or not sym.always_le(0, moving):
            return None
        last = {var: var.extent - 1 for var in at.vars if not var.is_symbol}
        ranges[at] = (upper[moving] + at if moving in upper else sym.substitute(at, last)) + 1
    return ranges if len(lower) + len(upper) == len(conditions) else None


def _described(arg: Arg, offset: Size, axes: Sequence[_MapAxis]) -> TmaAccess | None:
    """The descriptor, if the array meets the hardware's rules on alignment and size."""
    vector, steps = 16 // arg.dtype.itemsize, [offset, *(axis.stride for axis in axes[:-1])]
    if axes[-1].stride != 1 or len(axes) > _MOST_AXES or any(sym.divisor(step) % vector for step in steps):
        return None
    if 0 in steps[1:] or not all(sym.always_le(0, step) and sym.symbols(step) == sym.variables(step) for step in steps):
        return None
    # An axis with no bound is checked at launch: to be too long, its array would have to take 32 GiB.
    if any(2**31 <= sym.bounds(axis.size)[1] < math.inf or axis.block > _LONGEST_SIDE for axis in axes):
        return None
    if not sym.always_le(1, axes[-1].size):
        return None
    tensor_map = TensorMap(
        arg=arg.position,
        dtype=arg.dtype,
        offset=offset,
        shape=tuple(axis.size for axis in axes),
        strides=tuple(axis.stride for axis in axes),
        block=tuple(axis.block for axis in axes),
        swizzle=0,
    )
    return TmaAccess(tensor_map, tuple(axis.at for axis in axes))


def parameter_count(x: TensorMap) -> int:
    """The descriptor, and then its shape and strides."""
    return 1 + 2 * len(x.shape)


def as_rows(block: Sequence[int]) -> list[int]:
    """The block as Triton is told it: a box of pixels lands in shared memory exactly as that many rows would.

    Told the truth, Triton 3.6 passes the tile through registers, which is slower and at times gives wrong sums. It
    takes only powers of two, so of a box with a halo it is told the first few rows. The descriptor says what is copied.
    """
    return [*[1] * (len(block) - 2), math.gcd(math.prod(block[:-1]), _LONGEST_SIDE), block[-1]]
