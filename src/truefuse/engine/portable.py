"""The part of an engine that no target is baked into."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from truefuse.ir import Graph


@dataclass(frozen=True, eq=False)
class Portable:
    """The graph that an engine was lowered from, its parameters, and the graph that folds those into the weights."""

    graph: Graph
    parameters: Mapping[str, np.ndarray]
    folding: Graph
