"""Puts a graph into the shapes that the CPU's templates are fast at."""

from __future__ import annotations

import functools

from truefuse.backends.cpu.rewrites import attention, convolution, integer
from truefuse.backends.cpu.target import Cpu
from truefuse.ir import Graph, Op
from truefuse.passes.quantized import multiply_bytes
from truefuse.passes.requantize import fold_scales
from truefuse.passes.rewrite import Rule, rewrite
from truefuse.passes.upsampling import fold_upsampling


def prepare(graph: Graph, cpu: Cpu) -> Graph:
    graph = fold_scales(multiply_bytes(graph, functools.partial(integer.type_to_multiply, cpu)))
    rules = (
        Rule(Op.MATMUL, integer.scale_after_sum),
        Rule(Op.CONV, integer.scale_after_sum),
        Rule(Op.CONV, functools.partial(convolution.merge_narrow_groups, cpu.lanes)),
        attention.bound_cached_keys,
        convolution.pad_thin_image,
        Rule(Op.CONV, functools.partial(convolution.filter_along_rows, graph, cpu.lanes)),
        convolution.filter_planes_apart,
    )
    return rewrite(fold_upsampling(graph), rules)
