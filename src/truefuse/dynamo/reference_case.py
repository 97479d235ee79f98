"""Writes a few nodes of a graph, and what they were fed, as a script for a bug report."""

from __future__ import annotations

import operator
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import fx

from truefuse._version import __version__
from truefuse.frontends.aten import Weight
from truefuse.frontends.aten.meta import from_numpy
from truefuse.frontends.aten.walker import traced_value
from truefuse.verify.reference import Feed

_SCRIPT = '''\
"""A case that truefuse {version} compiled wrongly, with torch {torch}. It raises VerificationError while that lasts.

If it needs your own operators or converters, import them first.
"""

import math
import operator
from math import inf, nan
from pathlib import Path

import torch
from torch import device

import truefuse

data = torch.load(Path(__file__).with_name("tensors.pt"), weights_only=True)


class Case(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, weight in data["weights"].items():
            self.register_buffer(name, weight)

{forward}


truefuse.compile(Case().eval(), inputs=data["inputs"], require_full_compilation=True)
print("the engine matches eager PyTorch")
'''


def save(
    module: fx.GraphModule, weights: Mapping[str, Weight], names: Collection[str], tensors: Feed, folder: Path
) -> Path | None:
    """The nodes `names`, and those between them and the nearest `tensors`. None if an operand is not to be had."""
    chosen = {node for node in module.graph.nodes if node.name in names and node.op == "call_function"}
    chosen |= {user for node in chosen for user in node.users if user.target is operator.getitem}
    pending, fed = list(chosen), set()
    while pending:
        for operand in pending.pop().all_input_nodes:
            if operand.op == "call_function" and operand.name not in tensors and operand not in chosen:
                chosen.add(operand)
                pending.append(operand)
            elif operand not in chosen:
                fed.add(operand)
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    inputs, held = [], {}
    for node in (node for node in module.graph.nodes if node in fed):
        traced = traced_value(node)
        if node.name in weights:
            held[node.name] = weights[node.name].tensor.detach().clone()
            copies[node] = graph.create_node("get_attr", node.name)
        elif node.name in tensors and isinstance(traced, torch.Tensor):
            inputs.append(from_numpy(tensors[node.name]).to(traced.device))
            with graph.inserting_before(next((x for x in graph.nodes if x.op != "placeholder"), None) or graph._root):
                copies[node] = graph.placeholder(node.name)
        elif node.name in tensors and isinstance(traced, torch.SymInt):
            copies[node] = len(tensors[node.name])
        else:
            return None
    ordered = [node for node in module.graph.nodes if node in chosen]
    for node in ordered:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].type = None
    last = [node for node in ordered if not node.users or not chosen.issuperset(node.users)]
    results = [copies[node] for node in last if isinstance(traced_value(node), torch.Tensor)]
    if not results:
        return None
    graph.output(tuple(results))
    forward = textwrap.indent(graph.python_code("self").src.strip(), "    ")
    torch.save({"inputs": inputs, "weights": held}, folder / "tensors.pt")
    (script := folder / "case.py").write_text(
        _SCRIPT.format(version=__version__, torch=torch.__version__, forward=forward)
    )
    return script
