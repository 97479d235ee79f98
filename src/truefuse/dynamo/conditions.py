"""The conditions on sizes that a trace relied on, as graph nodes, for a model that no single engine sees whole."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from truefuse.dynamo.program import Program
from truefuse.frontends.aten import TRACED_FOR, model_conditions


def size_checks(
    program: Program, graph: fx.Graph, inputs: Mapping[fx.Node, fx.Node], guards: bool
) -> Iterator[tuple[Any, str]]:
    """Adds a node to `graph` for each tie between sizes and, with `guards`, each branch on them; gives their messages.

    `inputs` has the node of `graph` for each of the program's.
    """
    tracer: Any = fx.proxy.GraphAppendingTracer(graph)
    sizes = [each for node in program.inputs for each in _sizes(node, tracer.proxy(inputs[node]))]
    known: dict[Any, Any] = {}
    meanings: dict[Any, str] = {}
    conditions = []
    for size, actual, name in sorted(sizes, key=lambda each: not each[0].node.expr.is_Symbol):
        expr = size.node.expr
        if len(free := expr.free_symbols - known.keys()) == 1:
            (symbol,) = free
            scale, offset = expr.coeff(symbol), expr.subs(symbol, 0)
            if scale.is_Integer and offset.is_Integer and expr == scale * symbol + offset:
                known[symbol] = actual if expr.is_Symbol else (actual - int(offset)) // int(scale)
                meanings[symbol] = f"; {expr} is {name}"
        if not (free and expr.is_Symbol):
            known[own := sympy.Dummy(integer=True)] = actual
            conditions.append((sympy.Eq(own, expr), f"{TRACED_FOR} {name} is {expr}"))
    if sizes and guards:
        conditions += model_conditions(sizes[0][0].node.shape_env)
    for condition, message in conditions:
        if condition.free_symbols and condition.free_symbols <= known.keys():
            holds = tracer.create_arg(sympy_interp(PythonReferenceAnalysis, known, condition))
            yield holds, message + "".join(text for x, text in meanings.items() if x in condition.free_symbols)


def is_size_check(node: fx.Node) -> bool:
    """Whether `node` is what one of these checks becomes when its module is exported."""
    return node.target is torch.ops.aten._assert_scalar.default and str(node.args[1]).startswith(TRACED_FOR)


def _sizes(node: fx.Node, given: Any) -> Iterator[tuple[torch.SymInt, Any, str]]:
    """Each dynamic size of an input: as it was traced, as it is in a call, and by name."""
    value = node.meta.get("val")
    if isinstance(value, torch.SymInt):
        yield value, given, f"input {node.name!r}"
    for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
        if isinstance(size, torch.SymInt):
            yield size, given.size(axis), f"axis {axis} of input {node.name!r}"
