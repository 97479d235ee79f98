"""Device functions. A kernel's source carries those that it calls."""

from __future__ import annotations

import re
from collections.abc import Sequence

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
    known = {text[len("def ") : text.index("(")]: text.strip() for text in (*_FUNCTIONS.strip().split("\n\n"), *own)}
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
