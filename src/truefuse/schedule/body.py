"""Loop bodies: interned expressions from indices to one value. They are data, so they print, hash and compose.

Bodies hold no 16-bit floats. Loading one gives a float32, `round_f16` and `round_bf16` mark where the model rounds,
and storing one rounds. They hold 8-bit floats as bytes. Every expression is safe to evaluate at every index in range:
`where` is not lazy.
"""

from __future__ import annotations

import contextlib
import hashlib
import operator
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from truefuse.ir import DType, Number, Size, Var, scalar, sym
from truefuse.ir.interned import Interned

ROUNDINGS = {"round_f16": DType.F16, "round_bf16": DType.BF16}
WIDENINGS = {f"widen_{dtype}": dtype for dtype in DType if dtype.is_float8}
NARROWINGS = {f"narrow_{dtype}": dtype for dtype in DType if dtype.is_float8}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


@dataclass(frozen=True)
class Arg:
    """A kernel's pointer argument: `size` elements, aligned to 16 bytes. A `constant` one is a weight."""

    position: int
    dtype: DType
    size: Size
    constant: bool = False

    def __repr__(self) -> str:
        return f"arg{self.position}"


class Scalar(metaclass=Interned):
    """One node of a body. `args` are its scalar operands, `sizes` its index operands, `vars` its free variables."""

    dtype: DType
    args: tuple[Scalar, ...]
    sizes: tuple[Size, ...]
    vars: frozenset[Var]

    def _define(self, dtype: DType, label: str, args: Sequence[Scalar] = (), sizes: Sequence[Size] = ()) -> None:
        self.dtype, self.label, self.args, self.sizes = dtype, label, tuple(args), tuple(sizes)
        self.vars = sym.variables(*sizes).union(*(arg.vars for arg in args))
        indirect = (atom.position for size in sizes for atom in sym.atoms(size) if isinstance(atom, Indirect))
        self.children: tuple[Scalar, ...] = tuple(dict.fromkeys((*args, *indirect)))

    def rebuild(self, args: Sequence[Scalar], sizes: Sequence[Size]) -> Scalar:
        return self

    @cached_property
    def digest(self) -> str:
        """A name for the structure that is the same in every process."""
        text = f"{self.label}:{self.dtype}{[arg.digest for arg in self.args]}{self.sizes}"
        return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()

    def __repr__(self) -> str:
        operands = ", ".join(map(repr, (*self.sizes, *self.args)))
        return f"{self.label}({operands})" if operands else self.label


class Const(Scalar):
    def __init__(self, text: str, value: Number, dtype: DType) -> None:
        self.value = value
        self._define(dtype, text)


class Index(Scalar):
    """The value of an index expression, as an int64."""

    def __init__(self, at: Size) -> None:
        self.at = at
        self._define(DType.I64, "index", sizes=[at])

    def rebuild(self, args: Sequence[Scalar], sizes: Sequence[Size]) -> Scalar:
        return index(sizes[0])


class NonNegative(Scalar):
    """Whether an index expression is at least zero."""

    def __init__(self, at: Size) -> None:
        self.at = at
        self._define(DType.BOOL, "nonnegative", sizes=[at])

    def rebuild(self, args: Sequence[Scalar], sizes: Sequence[Size]) -> Scalar:
        return nonnegative(sizes[0])


class Load(Scalar):
    """Element `offset` of an argument. Where `mask` is false it is zero, and memory must not be touched."""

    def __init__(self, arg: Arg, offset: Size, mask: Scalar) -> None:
        self.arg, self.offset, self.mask = arg, offset, mask
        self._define(arg.dtype.wide, repr(arg), [mask], [offset])

    def rebuild(self, args: Sequence[Scalar], sizes: Sequence[Size]) -> Scalar:
        return const(0, self.dtype) if args[0] is FALSE else Load(self.arg, sym.recombine(sizes[0]), args[0])


class Apply(Scalar):
    """One of `SCALAR_OPS`, or `cast`, `bitcast`, `round_f16`, `round_bf16` or a conversion of `float8.py`.

    A bitcast between a 16-bit integer and float32 goes through the 16-bit float type: `bitcast_f16`, `bitcast_bf16`.
    """

    def __init__(self, fn: str, dtype: DType, *args: Scalar) -> None:
        self.fn = fn
        self._define(dtype, f"{fn}<{dtype}>" if "cast" in fn else fn, args)

    @property
    def values(self) -> tuple[Scalar, ...]:
        """The operands, other than a condition."""
        return self.args[1:] if self.fn == "where" else self.args

    def rebuild(self, args: Sequence[Scalar], sizes: Sequence[Size]) -> Scalar:
        return apply(self.fn, *args, dtype=self.dtype)


class Checked(Apply):
    """Its operand. Evaluating it copies `code` to `status` where that is finite but too large for float16.

    Lanes past the end of a loop must not count. The code is data, so that equal layers still give equal kernels.
    """

    def __init__(self, x: Scalar, code: Arg, status: Arg) -> None:
        self.fn, self.code, self.status = "checked", code, status
        self._define(x.dtype, f"checked<{code}, {status}>", [x])

    def rebuild(self, args: Sequence[Scalar], sizes: Sequence[Size]) -> Scalar:
        return Checked(args[0], self.code, self.status)


class Fold(Scalar):
    """`body`, combined over every value of the variables `over`, which are bound here and may hide outer ones."""

    def __init__(self, combine: str, over: tuple[Var, ...], body: Scalar) -> None:
        self.combine, self.over, self.body = combine, over, body
        self._define(body.dtype, f"fold<{combine} {[(var, var.extent) for var in over]}>", [body])
        self.vars = (body.vars - set(over)) | sym.variables(*(var.extent for var in over))

    def rebuild(self, args: Sequence[Scalar], sizes: Sequence[Size]) -> Scalar:
        return Fold(self.combine, self.over, args[0])


class Result(Scalar):
    """What a template computed, such as a matmul's sum, at the position `at`. Store hooks are written in it."""

    def __init__(self, dtype: DType, at: tuple[Size, ...]) -> None:
        self._define(dtype, "result", sizes=at)

    def rebuild(self, args: Sequence[Scalar], sizes: Sequence[Size]) -> Scalar:
        return Result(self.dtype, tuple(sizes))


class Indirect(sym.Atom):
    """An integer scalar used inside an index expression. It is known to lie in [0, hi]."""

    def __init__(self, position: Scalar, hi: float) -> None:
        self.position = position
        self._define(f"@{position.digest}", position.vars, 0, hi)

    def substitute(self, mapping: Mapping[Var, Size]) -> Size:
        return indirect(substitute(self.position, mapping), self.hi)


def stored_as(dtype: DType) -> DType:
    """The type of an argument that points at values of `dtype`."""
    return DType.U8 if dtype.is_float8 else dtype


def const(value: Number, dtype: DType) -> Const:
    if dtype.is_float8:
        return const(int(np.array(dtype.convert(value), dtype.numpy).view(np.uint8)), DType.U8)
    value = dtype.convert(value)
    return Const(repr(value), value, dtype.wide)


TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)


def index(at: Size) -> Scalar:
    return const(at, DType.I64) if isinstance(at, int) else Index(at)


def as_size(x: Scalar) -> Size | None:
    """The index expression that an int64 scalar equals, if it is one."""
    if isinstance(x, Const) and x.dtype is DType.I64:
        return int(x.value)
    return x.at if isinstance(x, Index) else None


def indirect(position: Scalar, hi: float) -> Size:
    if isinstance(position, Const):
        return int(position.value)
    return position.at if isinstance(position, Index) else Indirect(position, hi)


def is_indirect(*sizes: Size) -> bool:
    """Whether any of these index expressions depends on data."""
    return any(isinstance(atom, Indirect) for size in sizes for atom in sym.atoms(size))


def nonnegative(at: Size) -> Scalar:
    if sym.always_le(0, at):
        return TRUE
    return FALSE if sym.always_le(at, -1) else NonNegative(at)


def inside(at: Sequence[Size], shape: Sequence[Size]) -> Scalar:
    """Whether `at` is an index into `shape`."""
    return all_of(nonnegative(margin) for i, size in zip(at, shape) for margin in (i, size - 1 - i))


def conjuncts(x: Scalar) -> Iterator[Scalar]:
    if isinstance(x, Apply) and x.fn == "and" and x.dtype is DType.BOOL:
        for arg in x.args:
            yield from conjuncts(arg)
    elif x is not TRUE:
        yield x


def all_of(conditions: Iterable[Scalar]) -> Scalar:
    result: Scalar = TRUE
    for part in dict.fromkeys(part for condition in conditions for part in conjuncts(condition)):
        result = apply("and", result, part)
    return result


def apply(fn: str, *args: Scalar, dtype: DType | None = None) -> Scalar:
    """Makes an `Apply`, or something simpler that is exactly equal. Only casts need `dtype`."""
    rule = scalar.SCALAR_OPS.get(fn)
    dtype = dtype or (DType.BOOL if rule and rule.compares else args[-1].dtype)
    if fn in ROUNDINGS and is_rounded(args[0], ROUNDINGS[fn]):
        return args[0]
    if fn == "cast" and args[0].dtype is dtype:
        return args[0]
    if (rule or fn == "cast" or fn in ROUNDINGS) and all(isinstance(arg, Const) for arg in args):
        operands = [np.array(arg.value, arg.dtype.numpy) for arg in args if isinstance(arg, Const)]
        if fn in ROUNDINGS:
            return const(operands[0].item(), ROUNDINGS[fn])
        return const(scalar.apply(fn, dtype, *operands).item(), dtype)
    if fn == "where" and (simpler := _simpler_choice(args, const(0, dtype))) is not None:
        return simpler
    if fn in ("and", "or") and dtype is DType.BOOL:
        neutral = TRUE if fn == "and" else FALSE
        for known, other in (args, args[::-1]):
            if isinstance(known, Const):
                return other if known is neutral else known
    return _on_indices(fn, [as_size(arg) for arg in args]) or Apply(fn, dtype, *args)


def _simpler_choice(args: Sequence[Scalar], zero: Scalar) -> Scalar | None:
    """A `where` that needs no choice, or whose choice between a load and zero can be that load's mask."""
    condition, yes, no = args
    if condition is FALSE:
        return no
    mask = getattr(yes, "mask", None) if no is zero else None
    if yes is no or set(conjuncts(condition)) <= set(conjuncts(mask or TRUE)):
        return yes
    match no:
        case Apply(fn=rounding, args=(Apply(fn="mul", args=(x, Const(value=slope))) as leak,)) if rounding in ROUNDINGS:
            # A leaky ReLU. A choice between 16-bit floats would convert them one by one, at an eighth of the rate.
            is_leaky = x is yes and 0 < slope < 1 and condition is Apply("lt", DType.BOOL, zero, x)
            if is_leaky and is_rounded(x, ROUNDINGS[rounding]):
                return apply(rounding, apply("max", x, leak))
    if mask is not None and all(isinstance(x, NonNegative) for x in conjuncts(condition)):
        return yes.rebuild([all_of([mask, condition])], yes.sizes)
    return None


def is_rounded(x: Scalar, dtype: DType) -> bool:
    """Whether the float32 `x` is known to hold a value of the 16-bit `dtype`."""
    if isinstance(x, Apply):
        if x.fn in ("max", "min", "neg", "abs", "where"):
            return all(is_rounded(arg, dtype) for arg in x.values)
        if x.fn in WIDENINGS:
            return True
        return ROUNDINGS.get(x.fn) is dtype or (x.fn == "cast" and x.args[0].dtype is DType.BOOL)
    if isinstance(x, Const):
        return x is const(x.value, dtype)
    if isinstance(x, Fold):
        return x.combine in ("max", "min") and is_rounded(x.body, dtype)
    return isinstance(x, Load) and x.arg.dtype is dtype


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Bodies are walked recursively. Fusion bounds their depth, but above Python's default."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 10_000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def walk(*roots: Scalar, skip: Container[Scalar] = ()) -> list[Scalar]:
    """Each node under `roots` once, operands first. Nodes in `skip` are not entered."""
    order: dict[Scalar, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order[node] = None
        elif node not in order and node not in skip:
            stack += [(node, True), *((child, False) for child in reversed(node.children))]
    return list(order)


class Rewriter:
    """Rebuilds bodies and index expressions bottom-up, replacing variables and passing each new node to `visit`."""

    def __init__(self, mapping: Mapping[Var, Size] | None = None, visit: Callable[[Any], Scalar] | None = None) -> None:
        self.mapping, self.visit = mapping or {}, visit
        self._done: dict[Scalar, Scalar] = {}

    def __call__(self, x: Scalar) -> Scalar:
        if self.visit is None and x.vars.isdisjoint(self.mapping):
            return x
        if x not in self._done:
            inner = self
            if isinstance(x, Fold) and not self.mapping.keys().isdisjoint(x.over):
                inner = Rewriter({var: to for var, to in self.mapping.items() if var not in x.over}, self.visit)
            rebuilt = x.rebuild([inner(arg) for arg in x.args], [self.size(size) for size in x.sizes])
            self._done[x] = self.visit(rebuilt) if self.visit else rebuilt
        return self._done[x]

    def size(self, x: Size) -> Size:
        if not is_indirect(x):
            return sym.substitute(x, self.mapping)
        return sym.total(sym.product(map(self._atom, atoms)) * factor for atoms, factor in sym.terms(x))

    def _atom(self, atom: sym.Atom) -> Size:
        if isinstance(atom, Indirect):
            return indirect(self(atom.position), atom.hi)
        if isinstance(atom, sym.Binary):
            return atom.with_operands(self.size(atom.a), self.size(atom.b))
        return atom.substitute(self.mapping)


def substitute(x: Scalar, mapping: Mapping[Var, Size]) -> Scalar:
    """Replaces free variables. The new ones must not be variables that a fold in `x` binds."""
    return Rewriter(mapping)(x)


def unrolled(fold: Fold, count: int | None = None) -> Scalar:
    """`fold` with its last `count` variables (all by default) written out. Their extents must be static."""
    keep = len(fold.over) - (len(fold.over) if count is None else count)
    points = np.ndindex(*(sym.hint(var.extent) for var in fold.over[keep:]))
    result, *others = (substitute(fold.body, dict(zip(fold.over[keep:], point))) for point in points)
    for other in others:
        result = apply(fold.combine, result, other)
    return Fold(fold.combine, fold.over[:keep], result) if keep else result


def _on_indices(fn: str, operands: Sequence[Size | None]) -> Scalar | None:
    """Arithmetic on indices stays in the index algebra, which knows their bounds."""
    if len(operands) != 2 or (a := operands[0]) is None or (b := operands[1]) is None:
        return None
    if any(isinstance(x, int) and abs(x) >= 2**31 for x in (a, b)):
        return None
    if fn in _ARITHMETIC:
        result = _ARITHMETIC[fn](a, b)
        return index(result) if all(abs(factor) < 2**31 for _, factor in sym.terms(result)) else None
    if fn in ("lt", "le"):
        return nonnegative(b - a - 1 if fn == "lt" else b - a)
    if fn in ("div", "rem") and sym.always_le(0, a) and sym.always_le(1, b):
        return index(a // b if fn == "div" else a % b)
    if fn in ("max", "min"):
        return index(sym.maximum(a, b) if fn == "max" else sym.minimum(a, b))
    return None
