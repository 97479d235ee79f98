"""Programmatic dependent launch: what a kernel does while the ones before it are still running."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from truefuse.backends.cuda.codegen.device_functions import by_one_thread
from truefuse.backends.cuda.codegen.emitter import Emitter
from truefuse.backends.cuda.target import Gpu
from truefuse.ir import Size, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load, Result, Scalar, is_indirect
from truefuse.schedule.kernel import Kernel

_PREFETCHED_BYTES = range(1 << 13, 1 << 24)
_MOST_EARLY_LOADS = 12
_MOST_SIGNALS_EACH = 32
"""Blocks that let the next kernel start are themselves started at half the rate, which shows when they are many."""
_FEW_BYTES = 1 << 16
"""A kernel with no more data than this besides its weights lets the next one start even before its own turn has come.
Weights then keep arriving through a norm's wait, which makes a decoding step 3 to 5% shorter."""
_PREFETCH = by_one_thread("prefetch", "@first cp.async.bulk.prefetch.L2.global [$1], $2;", pointer="l", size="r")


def wait_for_inputs(e: Emitter, kernel: Kernel, gpu: Gpu, blocks: Size, early: Sequence[Scalar] = ()) -> None:
    """Fetches weights while the kernels before this one still run, waits for those, and lets the next ones start.

    Until then only weights may be touched. Every kernel waits, even one that needs no input: later kernels rely on
    its end meaning that all before it have ended too.
    """
    if gpu.has_dependent_launch:
        signal = ["gdc_launch_dependents()"] if sym.hint(blocks) <= _MOST_SIGNALS_EACH * gpu.processors else []
        is_brief = sum(sym.hint(x.size) * x.dtype.itemsize for x in kernel.args if not x.constant) <= _FEW_BYTES
        e.line(*(signal if is_brief else []))
        prefetch_weights(e, kernel, gpu, blocks)
        preload(e, early, weights_only=True)
        e.line("gdc_wait()", *([] if is_brief else signal))


def prefetch_weights(e: Emitter, kernel: Kernel, gpu: Gpu, blocks: Size) -> None:
    """Each block asks for its share of the weights to be brought into the L2 cache."""
    e.functions.append(_PREFETCH)
    loads = [x for x in kernel.nodes if isinstance(x, Load) and x.arg.constant]
    gathered = {x.arg for x in loads if is_indirect(x.offset)}
    for arg in dict.fromkeys(x.arg for x in loads if x.arg not in gathered):
        size = sym.hint(arg.size) * arg.dtype.itemsize // 16 * 16
        if size in _PREFETCHED_BYTES:
            fetchers = min(sym.hint(blocks), gpu.processors) or 1
            share = max(math.ceil(size / fetchers / 1024), 4) * 1024
            with e.block(f"if tl.program_id(0) < {math.ceil(size / share)}"):
                start = e.let(f"tl.program_id(0) * {share}")
                address = f"arg{arg.position} + {start} // {arg.dtype.itemsize}"
                e.line(f"prefetch({address}, tl.minimum({size} - {start}, {share}))")


def preload(
    e: Emitter,
    roots: Sequence[Scalar],
    weights_only: bool = False,
    skip: Container[Scalar] = (),
    most: float = _MOST_EARLY_LOADS,
) -> None:
    """Issues the few loads under `roots`, but not under `skip`, that can go now, so that their latency is hidden."""
    bound = {var for scope in e.scopes for var in scope.bindings}

    def must_wait(x: Scalar) -> bool:
        return isinstance(x, Result) or (weights_only and isinstance(x, Load) and not x.arg.constant)

    loads = [x for x in body.walk(*roots, skip=skip) if isinstance(x, Load) and not must_wait(x)]
    if len(loads) <= most:
        for load in loads:
            if load.vars <= bound and not any(map(must_wait, body.walk(load))):
                e.value(load)
