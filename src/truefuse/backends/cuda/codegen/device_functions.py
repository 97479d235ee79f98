"""Device functions. A kernel's source carries those that it calls."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

from truefuse.ir.dtype import FLOAT16_OVERFLOW
from truefuse.schedule.body import NARROWINGS

CHECKED_PACKS = (1, 2, 4, 8, 16)

_NARROW = ".reg .b16 low, high; {0} low, $2, $1; {0} high, $4, $3; mov.b32 $0, {{low, high}};"
"""Triton's own cast to an 8-bit float rounds twice on sm_89, by way of float16."""
_SATURATE = " ".join(
    [".reg .s32 n<4>; .reg .b32 high;", *(f"cvt.rni.s32.f32 n{i}, ${i + 1};" for i in range(4))]
    + [f"cvt.pack.sat.{{0}}.s32.b32 {operands};" for operands in ("high, n3, n2, 0", "$0, n1, n0, high")]
)
TO_BYTES = {
    **{x: (_NARROW.format(f"cvt.rn.satfinite.{x.removeprefix('narrow_f8')}x2.f32"), "tl.uint8") for x in NARROWINGS},
    "uint8_levels": (_SATURATE.format("u8"), "tl.uint8"),
    "int8_levels": (_SATURATE.format("s8"), "tl.int8"),
    "flipped_levels": (_SATURATE.format("u8") + " xor.b32 $0, $0, 0x80808080;", "tl.int8"),
}
"""The PTX and the type of the functions that round and saturate floats to bytes. Flipped levels are uint8 less 128."""

_FUNCTIONS = """
def floor_div(a, b):
    safe = tl.where(b == 0, 1, b)
    return tl.where(b == 0, 0, a // safe - tl.cast((a % safe != 0) & ((a < 0) != (safe < 0)), tl.int32))

def floor_mod(a, b):
    safe = tl.where(b == 0, 1, b)
    rest = a % safe
    return tl.where((rest != 0) & ((rest < 0) != (safe < 0)), rest + safe, rest)

def int_div(a, b):
    return tl.where(b == 0, b, a // tl.where(b == 0, b + 1, b))

def int_rem(a, b):
    return a % tl.where(b == 0, b + 1, b)

def nan_max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)

def nan_min(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)

def and_or(x, mask, bits):
    # An instruction takes one constant, so the assembler would make two of it.
    return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xea;", "=r,r,r,r", [x, mask, bits], tl.int32, True, 1)

def and_or_halves(x, mask: tl.constexpr, bits: tl.constexpr):
    # Neighbours hold the same word. The first gets its low half, and the second its high one.
    operands = [x, mask * 0x10001, bits * 0x10001]
    return tl.inline_asm_elementwise("lop3.b32 $0, $1, $3, $5, 0xea;", "=r,r,r,r,r,r,r", operands, tl.int16, True, 2)

def keep_order():
    # The assembler would otherwise put each load just before its use, to save registers.
    tl.inline_asm_elementwise("bar.warp.sync -1; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)

def at_least(x, lowest):
    # A NaN becomes the other operand.
    return tl.inline_asm_elementwise("max.f32 $0, $1, $2;", "=f,f,f", [x, lowest], tl.float32, True, 1)

def whole_plus(x, zero):
    # The last place of this sum counts 1. Only what saturates in any case is too large for that to hold.
    shifted = tl.inline_asm_elementwise("add.rn.f32 $0, $1, 0f4B400000;", "=f,f", [x], tl.float32, True, 1)
    return shifted + (zero - 12582912.0)

def times(a, b):
    return a * b

def plus(a, b):
    return a + b

def one_plus_erf(x):
    # erfc(t) = 2 ** (t * p(t)) to within 8e-8, which is less than the rounding of 1 + erf(x) itself.
    t = tl.minimum(tl.abs(x), 4.0, propagate_nan=tl.PropagateNan.ALL)
    p = ((1.00190635e-04 * t - 4.61384363e-04) * t - 2.30267923e-03) * t + 2.94530038e-02
    tail = quick_exp2((((p * t - 1.48963928e-01) * t - 9.18328583e-01) * t - 1.62791371) * t)
    return tl.where(x > 0, 2.0 - tail, tl.where(x <= -4.0, 0.0, tail))

def gelu(x):
    # The same polynomial, for the lower tail of the normal distribution.
    t = tl.minimum(tl.abs(x), 8.5)
    p = ((8.85568468e-06 * t - 5.76730454e-05) * t - 4.07060025e-04) * t + 7.36325095e-03
    tail = quick_exp2((((p * t - 5.26667018e-02) * t - 4.59164291e-01) * t - 1.15110882e+00) * t - 1.0)
    # Unlike a maximum with zero, this sum makes minus infinity a NaN, as eager does.
    return (0.5 * x + 0.5 * tl.abs(x)) - t * tail

def tanh(x):
    # Unlike libdevice's it has no branch, so a thread's elements overlap. The polynomial is good to 5e-9.
    s = x * x
    p = (((-5.71704168e-03 * s + 2.06505847e-02) * s - 5.37434974e-02) * s + 1.33314913e-01) * s - 3.33332839e-01
    far = 1.0 - over_one_plus_exp(2.0, 2.0 * tl.abs(x))
    return tl.where(s < 0.39, x * (1.0 + s * p), tl.where(x < 0, -far, far))

def over_constant(x, divisor, inverse):
    # Markstein's correction rounds as a division does, without its branch.
    guess = x * inverse
    excess = fused(guess, divisor, x * -1.0)
    return tl.where(excess == excess, fused(excess, inverse * -1.0, guess), guess)

def fused(a, b, c):
    return tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], tl.float32, True, 1)

def one_plus_tanh(x):
    return over_one_plus_exp(2.0, -2.0 * x)

def over_one_plus_exp(top, x):
    return top * quick_inverse(1.0 + quick_exp2(x * 1.4426950408889634))

def quick_inverse(x):
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)

def from_neighbour(x):
    return tl.inline_asm_elementwise("shfl.sync.bfly.b32 $0, $1, 1, 31, -1;", "=r,r", [x], tl.int32, False, 1)

def quick_exp2(x):
    # One instruction in place of four, because results below 1e-38 become zero.
    return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
"""


def called_by(statements: str, own: Sequence[str] = ()) -> list[str]:
    """The definitions that `statements` need, directly or not, from among the common ones and a kernel's `own`."""
    found: dict[str, str] = {}
    common = (*_FUNCTIONS.strip().split("\n\n"), *map(_overflow_check, CHECKED_PACKS), *_to_bytes(), *_widenings())
    known = {text[len("def ") : text.index("(")]: text.strip() for text in (*common, *own)}
    pending = [statements]
    while pending:
        for name in re.findall(r"(?<![.\w])\w+", pending.pop()):
            if name in known and name not in found:
                found[name] = known[name]
                pending.append(known[name])
    return list(found.values())


def by_one_thread(name: str, instructions: str, **operands: str) -> str:
    """A function in which a block's first thread runs PTX. `operands` give each argument's constraint, from $1 on."""
    guard = "{ .reg .pred first; .reg .b32 lane; mov.u32 lane, %tid.x; setp.eq.u32 first, lane, 0;"
    names, constraints = ", ".join(operands), ",".join(["=r", *operands.values()])
    return (
        f"def {name}({names}):\n"
        f'    ask: tl.constexpr = "{guard} {instructions} mov.u32 $0, 0; }}"\n'
        f'    tl.inline_asm_elementwise(ask, "{constraints}", [{names}], tl.int32, is_pure=False, pack=1)'
    )


def _to_bytes() -> Iterator[str]:
    """Each of `TO_BYTES`, for four elements at a time, and with the suffix `_alone` for a tile of fewer."""
    for name, (steps, dtype) in TO_BYTES.items():
        single = re.sub(r"\$[234]", "$1", steps)
        for suffix, text, call in (
            ("", steps, f'"=r,f,f,f,f", [x], {dtype}, is_pure=True, pack=4)'),
            ("_alone", single, f'"=r,f", [x], tl.int32, is_pure=True, pack=1).to({dtype})'),
        ):
            lines = f'convert: tl.constexpr = "{{ {text} }}"', f"return tl.inline_asm_elementwise(convert, {call}"
            yield "\n    ".join([f"def {name}{suffix}(x):", *lines])


def _widenings() -> Iterator[str]:
    """Bytes become floats by being put into the fraction of 2²³: a conversion runs at an eighth of that rate."""
    for name, shift in (("uint8", 0), ("int8", 128)):
        steps = [".reg .b32 word, bits;", f"xor.b32 word, $4, {shift * 0x01010101};"]
        for i in range(4):
            steps.append(f"prmt.b32 bits, word, 0x4B000000, 0x744{i}; sub.f32 ${i}, bits, {2.0**23 + shift};")
        yield (
            f"def widen_{name}(x):\n"
            f'    convert: tl.constexpr = "{{ {" ".join(steps)} }}"\n'
            '    return tl.inline_asm_elementwise(convert, "=f,=f,=f,=f,r", [x], tl.float32, is_pure=True, pack=4)'
        )


@functools.cache
def _overflow_check(pack: int) -> str:
    """A function that gives `x` back, and copies `code` to `status` if an element is finite but too large for float16.

    It takes `pack` of a thread's elements at a time. Where none of them rounds to an infinity or a NaN, that costs one
    instruction for each pair, since the rounding is shared with the store's. It is declared pure, because Triton would
    otherwise move its operands between threads; its result is always used, and running it twice does no harm.
    """
    elements, (code, status) = [f"${pack + i}" for i in range(pack)], (f"${n * pack}" for n in (2, 3))
    steps = [".reg .pred fine; .reg .f32 size, peak; .reg .b32 pair, zero, sum, word;"]
    steps += [f"mov.f32 ${i}, {x};" for i, x in enumerate(elements)]
    if pack > 2:
        steps.append("mov.b32 zero, 0; mov.b32 sum, 0;")
        for low, high in zip(elements[::2], elements[1::2]):
            steps.append(f"cvt.rn.f16x2.f32 pair, {high}, {low}; fma.rn.f16x2 sum, pair, zero, sum;")
        steps.append("setp.eq.b32 fine, sum, 0; @fine bra done;")
    # x * 0 + x turns an infinity into a NaN, which a maximum ignores.
    steps.append("mov.f32 peak, 0.0;")
    steps += [f"fma.rn.f32 size, {x}, 0.0, {x}; abs.f32 size, size; max.f32 peak, peak, size;" for x in elements]
    steps.append(f"setp.lt.f32 fine, peak, {FLOAT16_OVERFLOW};")
    steps.append(f"@!fine ld.global.b32 word, [{code}]; @!fine st.global.b32 [{status}], word; done:")
    constraints = ",".join(kind for kind in ("=&f", "f", "l", "l") for _ in range(pack))
    return (
        f"def checked_{pack}(x, code, status):\n"
        f'    test: tl.constexpr = "{{ {" ".join(steps)} }}"\n'
        "    operands = [x, code.to(tl.int64), status.to(tl.int64)]\n"
        f'    return tl.inline_asm_elementwise(test, "{constraints}", operands, tl.float32, is_pure=True, pack={pack})'
    )
