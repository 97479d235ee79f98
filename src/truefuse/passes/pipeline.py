"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from truefuse.ir import Graph, validate
from truefuse.passes import attention, simplify
from truefuse.passes.horizontal_fusion import merge_siblings
from truefuse.passes.levels import pack_nibbles
from truefuse.passes.overflow import check_overflows
from truefuse.passes.reductions import Splitting, lower_reductions
from truefuse.passes.rewrite import inside_out, rewrite, to_fixed_point
from truefuse.passes.selection import compute_only_selected

Pass = Callable[[Graph], Graph]


def optimize(
    graph: Graph,
    prepare: Pass,
    splitting: Splitting,
    on_pass: Callable[[str, Graph], None] | None = None,
    in_place: bool = False,
) -> Graph:
    """`prepare` and `splitting` are the back end's. `on_pass` hears of each pass that changed the graph.

    With `in_place`, large weights are left as the model has them.
    """
    passes: dict[str, Pass] = {
        "simplify": partial(to_fixed_point, rules=simplify.RULES),
        "recognize attention": partial(to_fixed_point, rules=(*attention.RULES, *simplify.RULES)),
        "pack levels": partial(rewrite, rules=[pack_nibbles]),
        "merge siblings": partial(merge_siblings, in_place=in_place),
        "push slices down": compute_only_selected,
        "lower reductions": partial(lower_reductions, splitting=splitting),
        "simplify again": partial(to_fixed_point, rules=simplify.RULES),
        "prepare for the target": prepare,
    }
    original = graph
    for name, transform in passes.items():
        graph, before = inside_out(graph, transform), graph
        if on_pass and _differ(graph, before):
            on_pass(name, graph)
    graph = check_overflows(graph, original)
    validate(graph)
    return graph


def _differ(a: Graph, b: Graph) -> bool:
    return a is not b and (len(a.nodes) != len(b.nodes) or str(a) != str(b))
