"""How each scalar operation is spelled in Triton."""

from __future__ import annotations

import math
from collections.abc import Sequence

from truefuse.ir import DType, Number
from truefuse.ir.scalar import SCALAR_OPS, TRANSCENDENTAL
from truefuse.schedule.body import NARROWINGS, ROUNDINGS, WIDENINGS, Apply, Const, Scalar, const
from truefuse.schedule.levels import clipped_levels

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LIBDEVICE = {"round": "rint", "rem": "fmod"}
_FLOAT8 = {DType.F8E4M3: "8e4nv", DType.F8E5M2: "8e5"}


def type_name(dtype: DType) -> str:
    if dtype.is_float8:
        return f"tl.float{_FLOAT8[dtype]}"
    return "tl.int1" if dtype is DType.BOOL else f"tl.{dtype.value}"


def signature_name(dtype: DType) -> str:
    """Bools lie in memory as bytes."""
    if dtype is DType.BOOL:
        return "u8"
    if dtype.is_float8:
        return f"fp{_FLOAT8[dtype]}"
    return f"fp{8 * dtype.itemsize}" if dtype.is_float and dtype is not DType.BF16 else str(dtype)


def literal(language: str, value: Number, dtype: DType, shape: tuple[int, ...] = ()) -> str:
    """`language` is the module to call: "tl" or "gl"."""
    if dtype.is_float and value == 0 and math.copysign(1, value) < 0:
        # Triton takes any zero for the positive one.
        sign = f"{language}.full({shape}, {1 << 8 * dtype.itemsize - 1}, tl.uint{8 * dtype.itemsize})"
        return f"{sign}.to({type_name(dtype)}, bitcast=True)"
    number = int(value) if dtype is DType.BOOL else value
    text = repr(number) if math.isfinite(value) else f'float("{value}")'
    return f"{language}.full({shape}, {text}, {type_name(dtype)})"


def is_plain(x: Scalar) -> bool:
    """Whether a constant can stand as a Python number beside a tensor, and keep its type and value."""
    if not isinstance(x, Const) or x.dtype not in (DType.F32, DType.I32, DType.I64):
        return False
    return repr(x.value) in ("0", "0.0") or 1e-30 < abs(x.value) < 2**31


def combined(combine: str, dtype: DType, a: str, b: str) -> str:
    if combine in ("add", "mul"):
        return f"{a} {_INFIX[combine]} {b}"
    if dtype is DType.BOOL:
        return f"{a} {'|' if combine == 'max' else '&'} {b}"
    return f"nan_{combine}({a}, {b})" if dtype.is_float else f"tl.{combine}imum({a}, {b})"


def combiner(combine: str) -> str:
    """The device function for `tl.reduce` and `tl.associative_scan`."""
    return {"add": "plus", "mul": "times"}.get(combine, f"nan_{combine}")


def lane_type(dtype: DType) -> DType:
    """The type in which values cross between threads in a reduction."""
    return dtype if dtype.itemsize >= 4 else DType.I32


def converted(text: str, source: DType, dtype: DType) -> str:
    if dtype is source:
        return text
    if dtype is DType.BOOL:
        return f"({text} != 0)"
    if source.is_float and dtype.is_integer and dtype not in (DType.I32, DType.I64, DType.U64):
        text = f"{text}.to(tl.int64)"
    return f"{text}.to({type_name(dtype)})"


def spelled(language: str, node: Apply, args: Sequence[str]) -> str:
    fn, source, dtype = node.fn, node.args[-1].dtype, node.dtype
    if fn in ROUNDINGS:
        return f"{args[0]}.to({type_name(ROUNDINGS[fn])}).to(tl.float32)"
    if fn in WIDENINGS:
        return f"{args[0]}.to({type_name(WIDENINGS[fn])}, bitcast=True).to(tl.float32)"
    if fn == "cast":
        return converted(args[0], source, dtype)
    if fn.startswith("bitcast"):
        half = ROUNDINGS.get(fn.replace("bitcast", "round"))
        if half is None:
            return f"{args[0]}.to({type_name(dtype)}, bitcast=True)"
        if dtype.is_float:
            return f"{args[0]}.to({type_name(half)}, bitcast=True).to(tl.float32)"
        return f"{args[0]}.to({type_name(half)}).to({type_name(dtype)}, bitcast=True)"
    if source is DType.BOOL and fn in ("lt", "le"):
        return f"{args[0]}.to(tl.int32) {_INFIX[fn]} {args[1]}.to(tl.int32)"
    if fn in _INFIX:
        return f"{args[0]} {_INFIX[fn]} {args[1]}"
    if fn in ("max", "min"):
        # Triton widens narrow integers here.
        text = combined(fn, dtype, *args)
        return f"{text}.to({type_name(dtype)})" if dtype.is_integer and dtype.itemsize < 4 else text
    if fn in ("shl", "shr"):
        return f"{args[0]} {'<<' if fn == 'shl' else '>>'} ({args[1]} & {8 * dtype.itemsize - 1})"
    if fn in ("div", "rem") and dtype.is_integer:
        return f"int_{fn}({args[0]}, {args[1]})"
    if fn == "div":
        is_plain_division = dtype is DType.F64 or _is_inexact(node)
        return f"{args[0]} / {args[1]}" if is_plain_division else f"tl.div_rn({args[0]}, {args[1]})"
    if fn == "neg":
        return f"{args[0]} * -1.0" if dtype.is_float else f"0 - {args[0]}"
    if fn == "not":
        if dtype is DType.BOOL:
            return f"{args[0]} == 0"
        return f"{args[0]} ^ {literal(language, dtype.convert(-1), dtype)}"
    if fn == "sqrt" and dtype is DType.F32:
        return f"tl.sqrt_rn({args[0]})"
    if fn in ("where", "abs", "floor", "ceil", "sqrt") or _is_shifted_exponential(node):
        return f"tl.{fn}({', '.join(args)})"
    return f"libdevice.{_LIBDEVICE.get(fn, fn)}({', '.join(args)})"


def as_device_function(node: Apply) -> tuple[str, tuple[Scalar, ...]] | None:
    """The device function that computes `node`, at times with its operands, and that function's arguments."""
    if node.fn in (*NARROWINGS, "whole_plus", "at_least"):
        return node.fn, node.args
    if found := _as_levels(node):
        return found
    for fn in ("erf", "tanh"):
        if (x := _under(_beside(node, "add", 1), fn)) is not None:
            return f"one_plus_{fn}", (x,)
    if node.fn == "tanh" and node.dtype is DType.F32:
        return "tanh", node.args
    if node.fn == "div" and isinstance(divisor := node.args[1], Const) and _is_correctable(divisor):
        return "over_constant", (*node.args, const(1 / divisor.value, DType.F32))
    if node.fn == "div" and (x := _under(_beside(node.args[1], "add", 1), "exp")) is not None:
        return "over_one_plus_exp", (node.args[0], x)
    if node.fn == "mul" and (x := _beside(node.args[0], "mul", 0.5)) is not None:
        scaled = _under(_beside(node.args[1], "add", 1), "erf")
        if scaled is not None and _beside(scaled, "mul", math.sqrt(0.5)) is x:
            return "gelu", (x,)
    return None


def _as_levels(node: Apply) -> tuple[str, tuple[Scalar, ...]] | None:
    """One instruction rounds and saturates two bytes, where a conversion runs at an eighth of the rate."""
    if node.fn == "bitcast" and node.dtype is DType.I8 and isinstance(flipped := node.args[0], Apply):
        levels, bits = flipped.args if flipped.fn == "xor" else (None, None)
        found = _as_levels(levels) if isinstance(levels, Apply) and bits is const(128, DType.U8) else None
        return ("flipped_levels", found[1]) if found and found[0] == "uint8_levels" else None
    if (clipped := clipped_levels(node)) is None:
        return None
    whole, lo, hi = clipped
    match whole:
        case Apply(fn="round", args=(real,)):
            pass
        case Apply(fn="add", args=(Apply(fn="round", args=(ratio,)), zero)) if _is_level(zero):
            real = Apply("whole_plus", DType.F32, ratio, zero)
        case _:
            return None
    # The instruction makes a NaN zero.
    if lo != 0 or node.dtype is DType.I8:
        real = Apply("at_least", DType.F32, real, const(lo, DType.F32))
    if hi != node.dtype.highest:
        real = Apply("min", DType.F32, real, const(hi, DType.F32))
    return f"{node.dtype.value}_levels", (real,)


def _is_level(x: Scalar) -> bool:
    if isinstance(x, Const):
        return x.value in range(-255, 256)
    return (stored := _under(x, "cast")) is not None and stored.dtype in (DType.I8, DType.U8)


def _is_correctable(divisor: Const) -> bool:
    """A power of two needs no correction, and one goes wrong where all the bits of the significand are set."""
    return divisor.dtype is DType.F32 and 1 < divisor.value < 2**31 and 0.5 < math.frexp(divisor.value)[0] < 1 - 2**-24


def _under(node: Scalar | None, fn: str) -> Scalar | None:
    return node.args[0] if isinstance(node, Apply) and node.fn == fn else None


def _beside(node: Scalar, fn: str, number: float) -> Scalar | None:
    """The other operand, if `node` is `fn` of this float32 number."""
    known = const(number, DType.F32)
    if not isinstance(node, Apply) or node.fn != fn or known not in node.args:
        return None
    return node.args[1] if node.args[0] is known else node.args[0]


def takes_numbers(node: Apply) -> bool:
    return node.fn in _INFIX and not all(isinstance(arg, Const) for arg in node.args)


def _is_inexact(division: Apply) -> bool:
    """The fast quotient may be two units in the last place off, which only matters where the exact one is known."""
    near = [*division.args, *(inner for arg in division.args for inner in arg.args)]
    return any(isinstance(x, Apply) and x.fn in SCALAR_OPS and SCALAR_OPS[x.fn].cost >= TRANSCENDENTAL for x in near)


def _is_shifted_exponential(node: Apply) -> bool:
    """As in a softmax. Triton's quick `exp` rounds its argument again, and so errs as much as the subtraction did."""
    difference = _under(node, "exp")
    is_shifted = isinstance(difference, Apply) and difference.fn == "sub" and not isinstance(difference.args[1], Const)
    return is_shifted and node.dtype is DType.F32


def dot_precision(dtype: DType, tf32: bool) -> str:
    """The last argument of `tl.dot`, if it needs one."""
    if dtype is not DType.F32:
        return ""
    return ', input_precision="tf32"' if tf32 else ', input_precision="ieee"'
