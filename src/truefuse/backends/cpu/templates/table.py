"""Every CPU template, and the candidates that they have for a kernel. Nothing is timed, so the first one is used."""

from __future__ import annotations

from typing import Any

from truefuse.backends.base import Options
from truefuse.backends.cpu.codegen import levels, moves
from truefuse.backends.cpu.codegen.function import CFunction
from truefuse.backends.cpu.target import Cpu
from truefuse.backends.cpu.templates.attention import RowAttention, ScalarAttention, TiledAttention
from truefuse.backends.cpu.templates.columns import ColumnReduction
from truefuse.backends.cpu.templates.depthwise import Depthwise
from truefuse.backends.cpu.templates.loops import CutRows, NarrowLoops, ScalarLoops, VectorLoops
from truefuse.backends.cpu.templates.matmul import PackedMatmul
from truefuse.backends.cpu.templates.sampling import Sampling
from truefuse.backends.cpu.templates.scan import ColumnScan, RowScan, VectorScan
from truefuse.backends.cpu.templates.scatter import OrderedScatter
from truefuse.backends.cpu.templates.sort import RowSort
from truefuse.backends.cpu.templates.transposing import Transposing
from truefuse.backends.cpu.templates.winograd import Winograd
from truefuse.backends.template import Candidate, Template, ranked
from truefuse.schedule import float8
from truefuse.schedule.kernel import Contraction, Kernel

TEMPLATES: list[type[Template[Any, Cpu, CFunction]]] = [
    Depthwise,
    PackedMatmul,
    Winograd,
    TiledAttention,
    RowAttention,
    OrderedScatter,
    NarrowLoops,
    Transposing,
    Sampling,
    ColumnReduction,
    CutRows,
    VectorLoops,
    ScalarLoops,
    ColumnScan,
    VectorScan,
    RowScan,
    RowSort,
]
"""The more particular stand first. Those that have estimates are compared by them."""

SCALAR_TEMPLATES: list[type[Template[Any, Cpu, CFunction]]] = [ScalarAttention, ScalarLoops, RowScan, RowSort]
"""For kernels so small that only the time to compile them matters."""


def candidates(kernel: Kernel, cpu: Cpu, options: Options, is_small: bool = False) -> list[Candidate[Cpu, CFunction]]:
    """Every way to render `kernel`, the best first. Loops take a product that nothing else does."""
    kernel = moves.as_bits(levels.shortened(float8.in_integers(kernel)))
    table = SCALAR_TEMPLATES if is_small else TEMPLATES
    found = ranked(table, kernel, cpu, options)
    if not found and isinstance(kernel, Contraction):
        return ranked(table, kernel.as_loops(), cpu, options)
    return found
