"""Every GPU template, and the candidates that they have for a kernel."""

from __future__ import annotations

from typing import Any

from truefuse.backends.base import Options
from truefuse.backends.cuda.codegen.source import Rendered
from truefuse.backends.cuda.target import Gpu
from truefuse.backends.cuda.templates.attention.flash import FlashAttention
from truefuse.backends.cuda.templates.attention.warp_specialised import WarpSpecialisedAttention
from truefuse.backends.cuda.templates.external import ExternalCall
from truefuse.backends.cuda.templates.gather.direct import Gather
from truefuse.backends.cuda.templates.gather.packed import PackedGather
from truefuse.backends.cuda.templates.loops.pointwise import Pointwise
from truefuse.backends.cuda.templates.loops.rows import RowReduction
from truefuse.backends.cuda.templates.matmul.few_rows import FewRows
from truefuse.backends.cuda.templates.matmul.nibbles import NibbleMatmul
from truefuse.backends.cuda.templates.matmul.pipelined import PipelinedMatmul, UnpipelinedMatmul
from truefuse.backends.cuda.templates.matmul.warp_specialised import WarpSpecialisedMatmul
from truefuse.backends.cuda.templates.sort.scan import BlockScan
from truefuse.backends.cuda.templates.sort.sorts import BitonicSort, RankSort
from truefuse.backends.template import Candidate, Template, ranked
from truefuse.ir import sym
from truefuse.schedule import float8
from truefuse.schedule.body import Load
from truefuse.schedule.kernel import Contraction, Kernel, extent, typical_step
from truefuse.schedule.loops import normalized

TEMPLATES: list[type[Template[Any, Gpu, Rendered]]] = [
    NibbleMatmul,
    FewRows,
    PipelinedMatmul,
    UnpipelinedMatmul,
    WarpSpecialisedMatmul,
    FlashAttention,
    WarpSpecialisedAttention,
    Pointwise,
    RowReduction,
    Gather,
    PackedGather,
    BlockScan,
    BitonicSort,
    RankSort,
    ExternalCall,
]


def candidates(kernel: Kernel, gpu: Gpu, options: Options) -> list[Candidate[Gpu, Rendered]]:
    """Every way to render `kernel` that is worth a try, the likeliest first. Loops take a product that nothing does."""
    kernel = kernel if gpu.has_float8 else float8.in_integers(kernel)
    found = ranked(TEMPLATES, kernel, gpu, options)
    if isinstance(kernel, Contraction) and all(isinstance(x.template, FewRows | NibbleMatmul) for x in found):
        found += ranked(TEMPLATES, normalized(kernel.as_loops(rows=_shares_its_sum(kernel))), gpu, options)
    return found


def _shares_its_sum(kernel: Contraction) -> bool:
    """A long sum is shared by a block's threads if there are few sums or it runs along memory. Others are private."""
    if sym.is_static(extent(kernel.k)) and sym.hint(extent(kernel.k)) <= 64:
        return False
    is_contiguous = isinstance(kernel.b, Load) and typical_step(kernel.b.offset, kernel.k[-1]) == 1
    return is_contiguous or sym.hint(kernel.points) < 1 << 16
