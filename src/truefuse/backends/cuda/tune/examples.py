"""The examples that a gather is timed on: how scattered its positions are decides what is fastest."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from truefuse.backends.base import Options
from truefuse.ir import Graph, Op, Value, interpret, sym
from truefuse.ir.validator import node_symbols
from truefuse.schedule import body
from truefuse.schedule.body import Indirect, Load
from truefuse.schedule.task import Task

_SAMPLED = 4096
_MOST_COMPUTED = 1 << 26
"""Elements in all, which take NumPy a few tenths of a second."""

ExampleArrays = Mapping[int, np.ndarray]
"""Arrays by the position of their argument, with their axes in memory order."""


def contents(task: Task, options: Options) -> ExampleArrays:
    """The arrays that a kernel's positions come from, as far as they follow from the example inputs."""
    atoms = (atom for node in task.kernel.nodes for size in node.sizes for atom in sym.atoms(size))
    positions = [atom.position for atom in atoms if isinstance(atom, Indirect)]
    found = {}
    for position in sorted({x.arg.position for x in body.walk(*positions) if isinstance(x, Load)}):
        buffer, value = task.buffers[position], task.buffers[position].value
        if value is not None and value.size == buffer.size and (array := _computed(value, options)) is not None:
            found[position] = np.ascontiguousarray(array.transpose(buffer.order), buffer.dtype.numpy)
    return found


def _computed(value: Value, options: Options) -> np.ndarray | None:
    """None if it takes weights or much work."""
    graph = Graph.of([value])
    work = sum(sym.hint(x.size) for node in graph.nodes for x in node.outputs)
    if work > _MOST_COMPUTED or any(node.op is Op.PARAMETER for node in graph.nodes):
        return None
    inputs = []
    for x in graph.inputs:
        if (example := options.example(x.node["name"])) is None or example.shape != tuple(map(sym.hint, x.shape)):
            return None
        inputs.append(example.astype(x.dtype.numpy, copy=False))
    symbols = {x: x.hint for node in graph.nodes for x in node_symbols(node)}
    with np.errstate(all="ignore"):
        return interpret(graph, inputs, symbols=symbols)[0]


def signature(arrays: ExampleArrays) -> str:
    """Tells examples apart that call for different choices: positions that run smoothly, and scattered ones."""
    return "".join(f" smooth{position}" for position, x in arrays.items() if _is_smooth(x))


def _is_smooth(array: np.ndarray) -> bool:
    """Coordinates may be interleaved, so an element's neighbour is one of the next few."""
    if array.size < _SAMPLED:
        return False
    flat = array.reshape(-1)
    at = np.linspace(0, flat.size - 4, _SAMPLED, dtype=np.int64)
    with np.errstate(all="ignore"):
        own, *near = (flat[at + lag].astype(np.float64) for lag in range(4))
        return bool(min(np.median(abs(x - own)) for x in near) < np.median(abs(own - np.median(own))) / 4)
