"""Elementwise work, gathers, scatters and reductions."""

from __future__ import annotations

from truefuse.backends.cpu.function import Function
from truefuse.backends.cpu.writer import Writer
from truefuse.schedule.kernel import Loops


def plain(kernel: Loops) -> Function:
    """Scalar code that one thread runs, in the kernel's own order."""
    writer = Writer(kernel)
    with writer.loops(kernel.outer):
        for store in kernel.stores:
            if store.vars.isdisjoint(kernel.inner):
                writer.store(store)
        if rows := [store for store in kernel.stores if not store.vars.isdisjoint(kernel.inner)]:
            with writer.loops(kernel.inner):
                for store in rows:
                    writer.store(store)
    return Function.of("loops", kernel, writer, 1)
