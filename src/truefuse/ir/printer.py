"""Graphs as text."""

from __future__ import annotations

import textwrap

import numpy as np

from truefuse.ir.graph import Graph, Op, Value


def format_graph(graph: Graph) -> str:
    names: dict[Value, str] = {value: value.node["name"] for value in graph.inputs}
    lines = [f"graph({', '.join(f'{name}: {value}' for value, name in names.items())}):"]
    for node in graph.nodes:
        if node.op is Op.FULL:
            names[node.output] = repr(node["value"])
            continue
        names.update({value: f"%{len(names) + i}" for i, value in enumerate(node.outputs)})
        nested = {key: value for key, value in node.attrs.items() if isinstance(value, Graph)}
        shown = [
            f"{key}={value}"
            for key, value in node.attrs.items()
            if key != "fn" and value is not None and not isinstance(value, Graph | np.ndarray)
        ]
        results = ", ".join(f"{names[value]}: {value}" for value in node.outputs)
        call = f"{node.attrs.get('fn', node.op.value)}({', '.join([names[x] for x in node.inputs] + shown)})"
        lines.append(f"  {results}{' = ' * bool(results)}{call}" + (f"  # {node.source}" if node.source else ""))
        lines += (textwrap.indent(f"{key} = {inner}", "    ") for key, inner in nested.items())
    returned = (f"{name}={names[value]}" for name, value in zip(graph.output_names, graph.outputs))
    return "\n".join([*lines, f"  return {', '.join(returned)}"])
