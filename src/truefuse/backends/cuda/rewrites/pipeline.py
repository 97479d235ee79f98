"""Puts a graph into the shapes that the GPU's templates are fast at, or can take at all."""

from __future__ import annotations

import functools

from truefuse.backends.cuda.rewrites import attention, convolution, matmul, quantized, scatter, sort
from truefuse.backends.cuda.rewrites.horizontal_fusion import fuse_horizontally
from truefuse.backends.cuda.target import Gpu
from truefuse.ir import Graph, Op
from truefuse.passes import simplify
from truefuse.passes.affine import fold_affine
from truefuse.passes.quantized import multiply_bytes
from truefuse.passes.requantize import fold_scales
from truefuse.passes.rewrite import Rule, rewrite
from truefuse.passes.upsampling import fold_upsampling


def prepare(graph: Graph, gpu: Gpu, in_place: bool = False) -> Graph:
    reshaping = (
        attention.expand_wide_attention,
        attention.bound_keys,
        scatter.widen_combining_scatter,
        sort.select_in_chunks,
        convolution.fold_taps_into_channels,
        convolution.fold_taps_into_filters,
        convolution.merge_narrow_groups,
    )
    graph = multiply_bytes(fuse_horizontally(graph, in_place), functools.partial(quantized.type_to_multiply, gpu))
    graph = rewrite(fold_upsampling(fold_scales(fold_affine(graph))), reshaping)
    # These also apply to the layers that those above have made.
    fitting = (
        convolution.pad_channels,
        convolution.store_rearranged_image,
        matmul.pad_depth,
        Rule(Op.MATMUL, functools.partial(matmul.store_depth_last, graph)),
    )
    graph = rewrite(rewrite(graph, fitting), [simplify.flatten_concats, simplify.merge_views])
    # This comes last, or its view of the weights would become a reshape, and be folded into a copy of them.
    return rewrite(graph, [matmul.split_k_into_norms(graph, gpu)])
