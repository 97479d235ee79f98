"""Random operators. The model is given the numbers that the engine drew, and the draws are checked by themselves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from truefuse.ir import SEED, DType, Graph, Value, scalar


def first_draws(graph: Graph) -> list[Value]:
    """The first labelled value on each path from the seed."""
    return [value for value in _random_values(graph, None) if value.labels]


def unrepeatable(graph: Graph, forced: Collection[str]) -> set[Value]:
    """The values that depend on the seed other than through the tensors that were `forced`."""
    return {value for value in _random_values(graph, forced) if not any(label in forced for label in value.labels)}


def _random_values(graph: Graph, stops: Collection[str] | None) -> list[Value]:
    spreading = {value for name, value in zip(graph.input_names, graph.inputs) if name == SEED}
    found: list[Value] = []
    for node in graph.nodes if spreading else ():
        if not spreading.isdisjoint(node.inputs):
            found += node.outputs
            spreading.update(x for x in node.outputs if not any(stops is None or name in stops for name in x.labels))
    return found


def compare_distributions(got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> str:
    """How the results of repeated calls differ in distribution; empty if chance could explain it."""
    if got[0].shape != want[0].shape:
        return f"its shape is {list(got[0].shape)} instead of {list(want[0].shape)}"
    if not got[0].size:
        return ""
    a, b = (np.sort(scalar.cast(np.stack(draws), DType.F64), None) for draws in (got, want))
    if np.isfinite(b).all() and not np.isfinite(a).all():
        return "it draws values that are not finite"
    repeats = [sum(np.array_equal(x, y) for x, y in itertools.pairwise(draws)) for draws in (got, want)]
    if repeats[0] == len(got) - 1 and repeats[1] < len(want) // 4:
        return "it draws the same values on every call"
    # The Kolmogorov-Smirnov distance, with a threshold that chance passes about once in 10⁸ times.
    points = np.concatenate([a, b])
    gaps = abs(np.searchsorted(a, points, "right") - np.searchsorted(b, points, "right")) / a.size
    if gaps.max() > 3.1 * math.sqrt(2 / a.size):
        at = points[gaps.argmax()]
        return f"{np.mean(a <= at):.1%} of its draws are at most {at:.4g}, against {np.mean(b <= at):.1%}"
    # Of two samples from one distribution, each has half a chance of holding the next most extreme value.
    if (outside := max(np.sum(a < b[0]), np.sum(a > b[-1]), np.sum(b < a[0]), np.sum(b > a[-1]))) > 30:
        return f"its draws span [{a[0]:.4g}, {a[-1]:.4g}] instead of [{b[0]:.4g}, {b[-1]:.4g}], with {outside} apart"
    return ""
