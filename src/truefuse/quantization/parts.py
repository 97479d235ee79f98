"""Finds what a convolution's input is put together from, so that each part is rounded once, where it is made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass

import numpy as np

from truefuse.ir import Graph, Node, Op, Shape, Value, primitives, sym
from truefuse.passes.dequantized import index_in_operand, only_moves
from truefuse.quantization.activations import Observer


def before_views(x: Value, compute: Callable[[Value], Value]) -> Value:
    """`compute`, which treats all pixels alike, is applied to what `x` is a crop or an enlargement of."""
    whole, at = _origin(x)
    return compute(x) if whole is x else primitives.view(compute(whole), x.shape, lambda *_: at)


def by_parts(x: Value, compute: Callable[[slice, Value], Value]) -> Value:
    """`compute` takes some channels of `x`, and the part that has them."""

    def joined(whole: Value) -> Value:
        results, start = [], 0
        for part in _parts(whole):
            channels = slice(start, start := start + sym.hint(part.shape[1]))
            results.append(before_views(part, functools.partial(compute, channels)))
        return primitives.concat(results, 1)

    return before_views(x, joined)


@dataclass(frozen=True)
class Family:
    """Inputs that have parts in common. `channels` says where each one's lie when all parts are put end to end."""

    widths: list[int]
    channels: dict[Value, np.ndarray]

    def observer(self, observers: Mapping[Value, Observer]) -> Observer:
        """What would have been seen of all the parts."""
        count, width = min(len(observers[x].rows) for x in self.channels), sum(self.widths)
        whole = Observer(np.zeros((2, width), np.float32), np.zeros((count, width), np.float32), 1)
        for x, at in self.channels.items():
            seen = observers[x]
            whole.ends[:, at] = np.minimum(whole.ends[0, at], seen.ends[0]), np.maximum(whole.ends[1, at], seen.ends[1])
            whole.rows[:, at] = seen.rows[np.arange(count) * len(seen.rows) // count]
        return whole

    def widened(self, x: Value, filters: np.ndarray) -> np.ndarray:
        """Those of a reader of `x`, with zeros for the other parts."""
        taps = filters.reshape(len(filters), -1, len(self.channels[x]))
        wide = np.zeros((*taps.shape[:2], sum(self.widths)), np.float32)
        wide[..., self.channels[x]] = taps
        return wide.reshape(len(filters), -1)


def find_families(graph: Graph, inputs: Collection[Value], layers: Container[Node]) -> list[Family]:
    """Those of `inputs` with a concatenation among them. One that is needed in floats anyway is rounded whole."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        passes_on = node.op is Op.CONCAT or only_moves(node)
        if node not in layers and (not passes_on or node.output in needed):
            needed.update(node.inputs)
    groups: list[dict[Value, list[Value]]] = []
    for x in inputs:
        parts = _parts(whole := _origin(x)[0])
        if len(set(parts)) == len(parts) and (len(parts) == 1 or whole not in needed):
            related = [group for group in groups if any(part in own for own in group.values() for part in parts)]
            groups = [group for group in groups if not any(group is other for other in related)]
            groups.append({y: own for group in related for y, own in group.items()} | {x: parts})
    return [_family(group) for group in groups if any(len(parts) > 1 for parts in group.values())]


def _family(inputs: Mapping[Value, list[Value]]) -> Family:
    widths = {part: sym.hint(part.shape[1]) for parts in inputs.values() for part in parts}
    ends = np.cumsum(list(widths.values()))
    at = {part: np.arange(end - width, end) for (part, width), end in zip(widths.items(), ends)}
    channels = {x: np.concatenate([at[part] for part in parts]) for x, parts in inputs.items()}
    return Family(list(widths.values()), channels)


def _parts(x: Value) -> list[Value]:
    if x.node.op is Op.CONCAT and x.node["axis"] == 1 and sym.is_static(*(y.shape[1] for y in x.node.inputs)):
        return [part for y in x.node.inputs if y.shape[1] != 0 for part in _parts(y)]
    return [x]


def _origin(x: Value) -> tuple[Value, Shape]:
    """The earliest tensor with the same channels, and not far more pixels, that `x` is a view of, and where."""
    current, at = found = x, (own := primitives.axis_indices(x.shape))
    while only_moves(node := current.node):
        current, at = node.inputs[0], index_in_operand(node, at)
        is_alike = current.ndim == x.ndim and (current.shape[1], at[1]) == (x.shape[1], own[1])
        if is_alike and sym.hint(current.size) <= 2 * sym.hint(x.size):
            found = current, at
    return found
