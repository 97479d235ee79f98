"""Cuts a computation down to what some of its results need, so that a large kernel can be checked on a sample.

The results lie on a grid: some positions along each axis. Going back node by node, each operand is needed on a grid
too. What comes of that is a small graph of the same primitives, which is run and bounded like any other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from truefuse.ir import DType, Node, Op, Size, Value, Var, primitives, sym
from truefuse.ir.graph import VIEW_OPS
from truefuse.ir.interpreter import Interpreter
from truefuse.verify.cost import depth
from truefuse.verify.provenance import cone
from truefuse.verify.watch import Arrays, computed
from truefuse.weights.sources import Grid, part_of

_PRODUCTS_PER_ELEMENT = 32
"""NumPy sums so many products in the time that it takes for one element of anything else."""
_TILE = 128


class TooMuchWork(Exception):
    pass


def work_of(node: Node, symbols: Mapping[Var, int]) -> int:
    """About how many elements the interpreter goes through."""
    if node.op in (Op.FULL, Op.RESHAPE, Op.TRANSPOSE):
        return 0
    size = sum(x.size for x in (node.inputs if node.op is Op.REDUCE else node.outputs))
    size, products = (
        x if isinstance(x, int) else sym.evaluate(x, {var: symbols.get(var, var.hint) for var in sym.variables(x)})
        for x in (size, depth(node))
    )
    return size + size * products // _PRODUCTS_PER_ELEMENT


def spread(size: int, count: int, random: np.random.Generator) -> np.ndarray:
    """About `count` positions: both ends, both sides of the last tile's edge, and one from each stretch between."""
    if count >= size:
        return np.arange(size)
    tile = min(_TILE, 1 << (size - 1).bit_length() - 1)
    edge = (size - 1) // tile * tile
    fixed = np.array([size - 1, 0, edge, edge - 1][: count // 2], np.int64)
    ends = np.arange(count - len(fixed) + 1) * size // (count - len(fixed))
    return np.union1d(fixed, random.integers(ends[:-1], ends[1:]))


class Cutout:
    """Makes parts of values from the `given` arrays. Raises `TooMuchWork` as soon as they would take over `limit`.

    The method for a primitive has its name. Any other primitive is computed whole.
    """

    def __init__(self, given: Arrays, machine: Interpreter, limit: float = math.inf) -> None:
        self._given, self._machine, self._room = given, machine, limit
        self._parts: dict[tuple[Any, ...], Value] = {}
        self._readers: dict[Value, Callable[[], np.ndarray]] = {}
        self._wholes: dict[Node, Node] = {}
        self.origins: dict[Value, Value] = {}
        """What each part is a part of."""

    def of(self, value: Value, grid: Grid) -> Value:
        """That part of `value`, which is computed even if it is given."""
        part = self._made(value, grid)
        return primitives.copy(part) if part in self._readers else part

    def known(self, part: Value) -> Arrays:
        """Reads what `part` is computed from."""
        needed = {part, *(x for node in cone([part], self._readers) for x in node.inputs)}
        return {x: self._readers[x]() for x in needed & self._readers.keys()}

    def _part(self, value: Value, grid: Sequence[np.ndarray]) -> Value:
        if (key := (value, *(x.tobytes() for x in grid))) not in self._parts:
            if value in self._given:
                read = functools.partial(part_of, self._given[value], tuple(grid))
                self._parts[key] = self._leaf(Op.INPUT, value.dtype, _shape(grid), read)
            else:
                self._parts[key] = self._made(value, tuple(grid))
            self.origins[self._parts[key]] = value
        return self._parts[key]

    def _made(self, value: Value, grid: Grid) -> Value:
        if math.prod(_shape(grid)) > self._room and value.node.op not in (Op.FULL, *VIEW_OPS):
            raise TooMuchWork
        method = getattr(self, f"_{value.node.op.value}", None)
        return method(value.node, grid) if method else self._from_whole(value, grid)

    def _parameter(self, node: Node, grid: Grid) -> Value:
        read = functools.partial(part_of, self._machine.parameters[node["name"]], grid)
        return self._leaf(Op.PARAMETER, node.output.dtype, _shape(grid), read)

    def _constant(self, node: Node, grid: Grid) -> Value:
        return self._literal(part_of(node["data"], grid), _shape(grid))

    def _full(self, node: Node, grid: Grid) -> Value:
        return self._like(node, [], grid)

    def _iota(self, node: Node, grid: Grid) -> Value:
        return self._literal(self._formula(node, [node["at"]], grid)[0], _shape(grid))

    def _elementwise(self, node: Node, grid: Grid) -> Value:
        return self._like(node, [self._part(x, grid) for x in node.inputs], grid)

    def _transpose(self, node: Node, grid: Grid) -> Value:
        return self._like(node, [self._part(node.inputs[0], [grid[i] for i in np.argsort(node["perm"])])], grid)

    def _reshape(self, node: Node, grid: Grid) -> Value:
        at = primitives.operand_index(node, primitives.axis_indices(node.output.shape))
        inner, local = self._reached(node.inputs[0], self._formula(node, at, grid))
        x = self._part(node.inputs[0], inner)
        return self._like(node, [x], grid) if x.size == math.prod(_shape(grid)) else self._read(x, local, _shape(grid))

    def _view(self, node: Node, grid: Grid) -> Value:
        inner, local = self._reached(node.inputs[0], self._formula(node, node["at"], grid))
        return self._read(self._part(node.inputs[0], inner), local, _shape(grid), node["fill"])

    def _concat(self, node: Node, grid: Grid) -> Value:
        axis, start, parts = node["axis"], 0, []
        for x in node.inputs:
            at, start = grid[axis] - start, start + (size := self._sizes(x)[axis])
            if (inside := at[(at >= 0) & (at < size)]).size:
                parts.append(self._part(x, (*grid[:axis], inside, *grid[axis + 1 :])))
        return self._like(node, parts, grid)

    def _gather(self, node: Node, grid: Grid) -> Value:
        x, *indices = node.inputs
        if not self._are_exact(indices):
            parts = [self._part(x, self._whole(x)), *(self._part(index, grid) for index in indices)]
            return self._like(node, parts, grid)
        inner, local = self._reached(x, [self._array(index, grid) for index in indices])
        return self._read(self._part(x, inner), local, _shape(grid), node["fill"])

    def _scatter(self, node: Node, grid: Grid) -> Value:
        x, updates, *indices = node.inputs
        if not self._are_exact(indices):
            return self._from_whole(node.output, grid)
        whole = self._whole(updates)
        local = [_places(self._array(index, whole), wanted) for index, wanted in zip(indices, grid)]
        lands = np.broadcast_to(functools.reduce(np.logical_and, (at >= 0 for at in local)), _shape(whole))
        if not lands.any():
            return self._part(x, grid)
        inner = tuple(map(np.unique, np.nonzero(lands))) if lands.ndim else ()
        at = (self._literal(part_of(np.broadcast_to(each, lands.shape), inner), _shape(inner)) for each in local)
        return self._like(node, [self._part(x, grid), self._part(updates, inner), *at], grid)

    def _reduce(self, node: Node, grid: Grid) -> Value:
        return self._like(node, [self._across(node.inputs[0], grid, *node["axes"])], grid)

    def _matmul(self, node: Node, grid: Grid) -> Value:
        a, b = node.inputs
        return self._like(node, [self._across(a, grid, -1), self._across(b, grid[-b.ndim :], -2)], grid)

    def _conv(self, node: Node, grid: Grid) -> Value:
        """Each result's window is laid out by itself, and the filters stride from one to the next."""
        x, weight = node.inputs
        if "holes" in node.attrs:
            return self._from_whole(node.output, grid)
        (samples, filters, *space), (count, channels, *taps) = grid, self._sizes(weight)
        groups = np.unique(filters // (each := count // node["groups"]))
        filters = filters if len(groups) == 1 else _runs(groups * each, each)
        axes = zip(space, taps, node["stride"], node["dilation"], node["padding"])
        windows = [_runs(at * step - self._size(pads[0]), n, spacing) for at, n, step, spacing, pads in axes]
        read = samples, _runs(groups * channels, channels), *windows
        inner, local = self._reached(x, np.ix_(*read))
        patches = self._read(self._part(x, inner), local, _shape(read), 0)
        operands, have = [patches, self._part(weight, (filters, *self._whole(weight)[1:]))], (samples, filters, *space)
        plain = {"stride": tuple(taps), "padding": ((0, 0),) * len(taps), "dilation": (1,) * len(taps)}
        return self._narrowed(self._like(node, operands, have, groups=len(groups), **plain), have, grid)

    def _attention(self, node: Node, grid: Grid) -> Value:
        q, k, v, *biases = node.inputs
        operands = [self._across(q, grid, -1), self._across(k, grid, -2, -1), self._across(v, grid, -2)]
        masks = [self._across(x, grid, -1) for x in biases]
        if node["causal"]:
            shape = (*_shape(grid)[:-1], self._sizes(k)[-2])
            is_seen = self._literal(np.arange(shape[-1]) <= grid[-2][:, None], shape)
            bias = masks[0] if masks else primitives.full(shape, 0, DType.F32)
            masks[:1] = [primitives.elementwise("where", is_seen, bias, -math.inf)]
        # Few results may need many scores.
        self._spend(math.prod(_shape(grid)[:-1]) * self._sizes(k)[-2])
        return self._like(node, operands + masks, grid, causal=False)

    def _from_whole(self, value: Value, grid: Grid) -> Value:
        if (node := value.node) not in self._wholes:
            self._spend(work_of(node, self._machine.symbols))
            operands = [self._part(x, self._whole(x)) for x in node.inputs]
            self._wholes[node] = Node(node.op, operands, node.attrs, [(x.dtype, self._sizes(x)) for x in node.outputs])
        return self._narrowed(self._wholes[node].outputs[node.outputs.index(value)], self._whole(value), grid)

    def _across(self, value: Value, grid: Grid, *axes: int) -> Value:
        """Its part that is whole along `axes`."""
        inner, sizes = list(grid), self._sizes(value)
        for axis in axes:
            inner[axis] = np.arange(sizes[axis])
        return self._part(value, inner)

    def _reached(self, value: Value, indices: Sequence[np.ndarray]) -> tuple[Grid, list[np.ndarray]]:
        """The least grid that has these elements of `value`, and their indices in it: -1 for those outside."""
        grid, local = [], []
        for index, size in zip(indices, self._sizes(value)):
            index, is_read = np.clip(index, -1, size), np.zeros(size + 1, bool)
            is_read[index] = True
            grid.append(np.flatnonzero(is_read[:-1]) if is_read[:-1].any() else np.arange(min(size, 1)))
            local.append(np.append(np.cumsum(is_read[:-1]) - 1, -1)[index])
        return tuple(grid), local

    def _narrowed(self, x: Value, have: Grid, grid: Grid) -> Value:
        return self._read(x, np.ix_(*map(_places, grid, have)), _shape(grid))

    def _read(self, x: Value, indices: Sequence[np.ndarray], shape: tuple[int, ...], fill: Any = None) -> Value:
        """`x[indices]`. Where that only broadcasts or reorders axes, it is a view, which copies nothing."""
        if all(at.size == max(at.shape, default=1) and (at.ravel() == np.arange(at.size)).all() for at in indices):
            return primitives.view(
                x, shape, lambda *i: [i[np.argmax(at.shape)] if at.size > 1 else 0 for at in indices]
            )
        self._spend(2 * math.prod(shape))
        operands = [x, *(self._literal(np.asarray(at), shape) for at in indices)]
        fill = None if fill is None else x.dtype.convert(fill)
        return Node(Op.GATHER, operands, {"fill": fill}, [(x.dtype, shape)]).output

    def _like(self, node: Node, operands: Sequence[Value], grid: Grid, **changes: Any) -> Value:
        new = Node(node.op, operands, {**node.attrs, **changes}, [(node.output.dtype, _shape(grid))])
        self._spend(work_of(new, {}))
        return new.output

    def _leaf(self, op: Op, dtype: DType, shape: tuple[int, ...], read: Callable[[], np.ndarray]) -> Value:
        self._spend(math.prod(shape))
        value = Node(op, [], {}, [(dtype, shape)]).output
        self._readers[value] = functools.cache(read)
        return value

    def _literal(self, array: np.ndarray, shape: tuple[int, ...]) -> Value:
        self._spend(array.size)
        return Node(Op.CONSTANT, [], {"data": array}, [(DType.of(array.dtype), shape)]).output

    def _spend(self, work: int) -> None:
        self._room -= work
        if self._room < 0:
            raise TooMuchWork

    def _are_exact(self, indices: Sequence[Value]) -> bool:
        """Whether rounding cannot change them, so that they may be worked out ahead."""
        nodes = cone([x for x in indices if x not in self._given], self._given)
        return not any(x.dtype.is_float for node in nodes for x in node.inputs)

    def _array(self, value: Value, grid: Grid) -> np.ndarray:
        """With size 1 along the axes on which it is broadcast."""
        known = self.known(part := self._part(value, grid))
        array = known[part] if part in known else computed(cone([part], known), known, self._machine)[part]
        return np.asarray(array[tuple(slice(None) if stride else slice(1) for stride in array.strides)], np.int64)

    def _formula(self, node: Node, parts: Sequence[Size], grid: Grid) -> list[np.ndarray]:
        indices = zip(primitives.axis_indices(node.output.shape), np.ix_(*grid))
        known: dict[Var, Any] = {**self._machine.symbols, **{var: at for var, at in indices if isinstance(var, Var)}}
        for part in parts:
            if math.prod(np.size(known[var]) for var in sym.variables(part)) > self._room:
                raise TooMuchWork
        return [np.asarray(sym.evaluate(part, known), np.int64) for part in parts]

    def _size(self, size: Size) -> int:
        return int(sym.evaluate(size, self._machine.symbols))

    def _sizes(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self._size, value.shape))

    def _whole(self, value: Value) -> Grid:
        return tuple(map(np.arange, self._sizes(value)))


def _shape(grid: Sequence[np.ndarray]) -> tuple[int, ...]:
    return tuple(map(len, grid))


def _runs(starts: np.ndarray, length: int, step: int = 1) -> np.ndarray:
    return (starts[:, None] + np.arange(length) * step).ravel()


def _places(index: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each lies `among` these ascending positions, or -1."""
    at = np.searchsorted(among, index).clip(max=len(among) - 1)
    return np.where(among[at] == index, at, -1)
