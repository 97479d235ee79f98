"""How C spells conversions and operations on vectors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from truefuse.backends.cpu.codegen import lanes, syntax
from truefuse.backends.cpu.codegen.lanes import NATIVE
from truefuse.backends.cpu.codegen.syntax import INFIX, ctype, grouped
from truefuse.ir import DType, scalar

F32, I32, BOOL = DType.F32, DType.I32, DType.BOOL
_ON_MASKS = {
    "and": "{0} & {1}",
    "min": "{0} & {1}",
    "or": "{0} | {1}",
    "max": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "ne": "{0} ^ {1}",
    "eq": "~({0} ^ {1})",
    "lt": "~{0} & {1}",
    "le": "~{0} | {1}",
    "not": "~{0}",
    "where": "({0} & {1}) | (~{0} & {2})",
}


def identity(combine: str, dtype: DType) -> str:
    return f"vsplat_{ctype(dtype)}({syntax.literal(scalar.identity(combine, dtype), dtype)})"


def combiner(combine: str, dtype: DType) -> str:
    """The function or macro that combines two vectors."""
    return f"v{combine}_{dtype}" if combine in ("max", "min") else f"v{combine}"


def stored_as(dtype: DType) -> DType:
    if dtype is BOOL:
        return DType.U8
    return DType.U16 if dtype.is_half else dtype


def converted(text: str, source: DType, dtype: DType) -> str:
    if source is dtype:
        return text
    if source.itemsize < 4:
        return converted(f"vfrom_{source}({text})", I32, dtype)
    return f"vto_{dtype}({converted(text, source, I32)})" if dtype.itemsize < 4 else f"CONVERT({text}, v{dtype})"


def divided(x: str, divisor: float) -> str:
    """The reciprocal's first part is rounded towards zero, so that both have one sign and infinities survive."""
    first = np.float32(1 / divisor)
    first = np.nextafter(first, np.float32(0)) if abs(float(first) * divisor) > 1 else first
    high, low = (syntax.literal(part, F32) for part in (float(first), 1 / divisor - float(first)))
    if float(first) * divisor == 1:
        return f"{x} * {high}"
    return f"vdivide({x}, {syntax.literal(divisor, F32)}, {high}, {low})"


def cast(x: str, source: DType, dtype: DType) -> str:
    if source is BOOL:
        return converted(f"-vbits({x})", I32, dtype)
    if dtype is BOOL:
        if source.itemsize < 4:
            return cast(converted(x, source, I32), I32, BOOL)
        return f"vne_{source}({x}, (v{source}){{0}})" if source in NATIVE else f"vmask(CONVERT({x} != 0, vi32))"
    if source.is_float and dtype.is_integer and dtype.itemsize < 8:
        return converted(f"vwhole({x})", I32, dtype) if source is F32 else f"CONVERT(CONVERT({x}, vi64), v{dtype})"
    return f"vlong({x})" if (source, dtype) == (F32, DType.I64) else converted(x, source, dtype)


def operation(fn: str, dtype: DType, operands: Sequence[str]) -> str:
    """An operation that has vector instructions, on operands of `dtype`."""
    a, b = operands[0], operands[-1]
    if dtype is BOOL:
        return _ON_MASKS[fn].format(*operands)
    if fn in ("neg", "not"):
        return f"{'-' if fn == 'neg' else '~'}{a}"
    if fn in ("shl", "shr"):
        return f"{a} {'<<' if fn == 'shl' else '>>'} ({b} & {8 * dtype.itemsize - 1})"
    if fn in INFIX or (fn == "rem" and not dtype.is_float):
        return f"{grouped(a)} {INFIX.get(fn, '%')} {b}"
    assert fn in lanes.HELPERS[dtype]
    return f"v{fn}_{dtype}({', '.join(operands)})"
