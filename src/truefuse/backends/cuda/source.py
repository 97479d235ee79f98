"""Wraps a kernel's statements in a Python module that can be compiled, or saved and run."""

from __future__ import annotations

import hashlib
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from truefuse.backends.cuda import scalars
from truefuse.backends.cuda.emitter import Emitter
from truefuse.backends.cuda.gpu import Gpu
from truefuse.engine.plan import Space, TensorMap
from truefuse.ir import DType, Size, sym
from truefuse.schedule import body
from truefuse.schedule.body import Load, Result, Scalar, is_indirect
from truefuse.schedule.kernel import Kernel

_PREFETCHED_BYTES = range(1 << 13, 1 << 24)
_MOST_EARLY_LOADS = 8
_PREFETCH = (
    "{ .reg .pred first; .reg .b32 lane; mov.u32 lane, %tid.x; setp.eq.u32 first, lane, 0;"
    " @first cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }"
)
_HELPERS = {
    **scalars.HELPERS,
    "prefetch": f"""
def prefetch(pointer, size):
    ask: tl.constexpr = "{_PREFETCH}"
    tl.inline_asm_elementwise(ask, "=r,l,r", [pointer, size], tl.int32, is_pure=False, pack=1)
""",
}


@dataclass(frozen=True)
class Scratch:
    """A pointer argument that a template adds for itself."""

    space: Space
    dtype: DType
    size: Size


@dataclass(frozen=True)
class Rendered:
    """A kernel's source. Its arguments are the kernel's own pointers, `scratch`, `symbols` and `maps`."""

    entry: str
    source: str
    blocks: Size
    pointers: int
    scratch: tuple[Scratch, ...]
    symbols: tuple[Size, ...]
    maps: tuple[TensorMap, ...]
    before: Rendered | None = None
    """A kernel with the same arguments, which runs first and fills the scratch space."""


def wait_for_inputs(e: Emitter, kernel: Kernel, gpu: Gpu, blocks: Size, early: Sequence[Scalar] = ()) -> None:
    """Fetches weights while the kernels before this one still run, waits for those, and lets the next ones start.

    Until then only weights may be touched. Every kernel waits, even one that needs no input: later kernels rely on
    its end meaning that all before it have ended too.
    """
    if not gpu.has_dependent_launch:
        return
    loads = [x for x in kernel.nodes if isinstance(x, Load) and x.arg.constant]
    gathered = {x.arg for x in loads if is_indirect(x.offset)}
    for arg in dict.fromkeys(x.arg for x in loads if x.arg not in gathered):
        size = sym.hint(arg.size) * arg.dtype.itemsize // 16 * 16
        if size in _PREFETCHED_BYTES:
            sharers = min(sym.hint(blocks), gpu.processors) or 1
            share = max(math.ceil(size / sharers / 1024), 4) * 1024
            with e.block(f"if tl.program_id(0) < {math.ceil(size / share)}"):
                start = e.let(f"tl.program_id(0) * {share}")
                address = f"arg{arg.position} + {start} // {arg.dtype.itemsize}"
                e.line(f"prefetch({address}, tl.minimum({size} - {start}, {share}))")
    preload(e, early, weights_only=True)
    e.line("gdc_wait()", "gdc_launch_dependents()")


def preload(e: Emitter, roots: Sequence[Scalar], weights_only: bool = False) -> None:
    """Issues the few loads under `roots` that can go now, so that their latency is hidden."""
    bound = {var for scope in e.scopes for var in scope.bindings}

    def is_ready(x: Scalar) -> bool:
        waits = (
            isinstance(y, Result) or (weights_only and isinstance(y, Load) and not y.arg.constant) for y in body.walk(x)
        )
        return x.vars <= bound and not any(waits)

    loads = [x for x in body.walk(*roots) if isinstance(x, Load) and (x.arg.constant or not weights_only)]
    for load in filter(is_ready, loads if len(loads) <= _MOST_EARLY_LOADS else []):
        e.value(load)


def finish(
    kind: str,
    e: Emitter,
    kernel: Kernel,
    blocks: Size,
    warps: int,
    stages: int = 1,
    scratch: Sequence[Scratch] = (),
    maps: Sequence[TensorMap] = (),
) -> Rendered:
    pointers = [*(arg.dtype for arg in kernel.args), *(extra.dtype for extra in scratch)]
    signature = {f"arg{i}": f"*{scalars.signature_name(dtype)}" for i, dtype in enumerate(pointers)}
    signature |= {f"size{i}": "i64" for i in range(len(e.symbols))}
    plain = ", ".join(signature)
    signature |= {
        f"map{i}": f"tensordesc<{scalars.signature_name(x.dtype)}{_as_rows(x.block)}>" for i, x in enumerate(maps)
    }
    statements = textwrap.indent("\n".join(e.lines), "    ")
    options = {"num_warps": warps, "num_stages": stages}
    entry = f"{kind}_{hashlib.blake2b(f'{statements}{signature}{options}'.encode(), digest_size=4).hexdigest()}"

    def host(size: Size) -> str:
        named = {var: sym.symbol(f"size{i}", int(var.lo), var.hi) for i, var in enumerate(e.symbols)}
        return str(sym.substitute(size, named))

    imports = ["import triton", "import triton.language as tl"]
    if used := [name for name in ("gdc_launch_dependents", "gdc_wait", "libdevice") if name in statements]:
        imports.append(f"from triton.language.extra.cuda import {', '.join(used)}")
    imports += ["from triton.tools.tensor_descriptor import TensorDescriptor"] * bool(maps)
    descriptors = "".join(
        f", TensorDescriptor(arg{x.arg}[{host(x.offset)}:], [{', '.join(map(host, x.shape))}],"
        f" [{', '.join(map(host, x.strides))}], {list(x.block)})"
        for x in maps
    )
    is_boxed = any(_as_rows(x.block) != list(x.block) for x in maps)
    caveat = "    # Engines use SIGNATURE. Launched this way on a GPU, Triton 3.6 may sum a box of pixels wrongly.\n"
    parts = [
        "\n".join(imports) + f"\n\nSIGNATURE = {signature}\nOPTIONS = {options}",
        *(f"@triton.jit{text.rstrip()}" for name, text in _HELPERS.items() if re.search(rf"\b{name}\b", statements)),
        f"@triton.jit\ndef {entry}({', '.join(signature)}):\n{statements}",
        f"def launch_{entry}({plain}):\n{caveat * is_boxed}"
        f"    {entry}[({host(blocks)},)]({plain}{descriptors}, **{options})\n",
    ]
    return Rendered(entry, "\n\n\n".join(parts), blocks, len(pointers), tuple(scratch), e.symbols, tuple(maps))


def _as_rows(block: Sequence[int]) -> list[int]:
    """The block as Triton is told it: a box of pixels lands in shared memory exactly as that many rows would.

    Told the truth, Triton 3.6 passes the tile through registers, which is slower and at times gives wrong sums.
    """
    return [*[1] * (len(block) - 2), math.prod(block[:-1]), block[-1]]


def power_of_two(size: float) -> int:
    """The least one that is at least `size`."""
    return 1 << max(math.ceil(size) - 1, 0).bit_length()
