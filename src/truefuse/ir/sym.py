"""Symbolic integers: the sizes of tensors and the indices into them.

A `Size` is an `int` or an interned polynomial over atoms (variables, floor divisions, remainders, minima and maxima).
`==` compares structure, so `size == 1` is false for a size that merely could be 1. There is no `<`: ask `always_le`.
Division rounds down, as in Python. Dividing by zero never fails, but gives no particular value: `n * k // n` is `k`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from truefuse.ir.interned import Interned

Size: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Size, ...]"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"

_memo = functools.lru_cache(maxsize=1 << 16)


class Expr(metaclass=Interned):
    """A sum of products of atoms that is not a plain integer."""

    __array_ufunc__ = None
    terms: Terms
    vars: frozenset[Var]
    lo: float
    hi: float

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.vars = frozenset().union(*(atom.vars for monomial, _ in terms for atom in monomial))
        spans = [_term_bounds(monomial, coefficient) for monomial, coefficient in terms]
        self.lo, self.hi = sum(lo for lo, _ in spans), sum(hi for _, hi in spans)

    def __add__(self, other: Size) -> Size:
        return _add(self, _operand(other)) if _is_size(other) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, _operand(other)) if _is_size(other) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return _multiply(self, -1)

    def __sub__(self, other: Size) -> Size:
        return self + -other if _is_size(other) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, _operand(other)) if _is_size(other) else NotImplemented

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(_operand(other), self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, _operand(other)) if _is_size(other) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return mod(_operand(other), self)

    def __bool__(self) -> bool:
        raise TypeError(f"the size {self} is symbolic, so it has no truth value")

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (to_json(self),)

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in self.terms:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors + [repr(atom) for atom in monomial]))
        return " ".join(parts).removeprefix("+ ")


class Atom(Expr):
    """A factor that the polynomial cannot open. `key` orders atoms the same way in every process."""

    key: str
    operands: tuple[Size, ...] = ()

    def _define(self, key: str, variables: frozenset[Var], lo: float, hi: float) -> None:
        self.key, self.vars, self.lo, self.hi, self.terms = key, variables, lo, hi, (((self,), 1),)

    def substitute(self, mapping: Mapping[Var, Size]) -> Size:
        raise NotImplementedError

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.key


class Var(Atom):
    """A symbol (a size known at run time) or, if it has an `extent`, an index that runs from 0 up to that."""

    def __init__(self, name: str, lo: int, hi: float, hint: int, extent: Size | None) -> None:
        self.name, self.hint, self._extent = name, hint, extent
        self._define(name, frozenset([self]), lo, hi)

    @property
    def is_symbol(self) -> bool:
        return self._extent is None

    @property
    def extent(self) -> Size:
        assert self._extent is not None, f"{self} is a symbol, not an index"
        return self._extent

    def substitute(self, mapping: Mapping[Var, Size]) -> Size:
        return mapping.get(self, self)

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        return values[self]


class Binary(Atom):
    """An atom with two operands. Make one with `floordiv`, `mod`, `minimum` or `maximum`, which simplify."""

    form: str

    def __init__(self, a: Size, b: Size) -> None:
        self.a, self.b, self.operands = a, b, (a, b)
        shown = [f"({x})" if len(terms(x)) > 1 and "," not in self.form else x for x in (a, b)]
        self._define(self.form.format(*shown), variables(a, b), *self._bounds())

    def _bounds(self) -> tuple[float, float]:
        raise NotImplementedError

    def with_operands(self, a: Size, b: Size) -> Size:
        return _BUILDERS[type(self).__name__](a, b)

    def substitute(self, mapping: Mapping[Var, Size]) -> Size:
        return self.with_operands(substitute(self.a, mapping), substitute(self.b, mapping))


class FloorDiv(Binary):
    form = "({} // {})"

    def _bounds(self) -> tuple[float, float]:
        (lo, hi), (least, most) = bounds(self.a), bounds(self.b)
        if least < 0:
            return -max(abs(lo), abs(hi)), max(abs(lo), abs(hi))
        corners = [_floor_ratio(x, y) for x in (lo, hi) for y in (max(least, 1), max(most, 1))] + [0] * (least == 0)
        return min(corners), max(corners)

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        a, b = evaluate(self.a, values), evaluate(self.b, values)
        return a // (b + (b == 0)) * (b != 0)


class Mod(Binary):
    form = "({} % {})"

    def _bounds(self) -> tuple[float, float]:
        (lo, hi), (least, most) = bounds(self.a), bounds(self.b)
        top = max(most - 1, 0)
        return min(least + 1, 0), min(top, hi) if lo >= 0 else top

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        b = evaluate(self.b, values)
        return evaluate(self.a, values) % (b + (b == 0))


class Min(Binary):
    form = "min({}, {})"

    def _bounds(self) -> tuple[float, float]:
        return min(bounds(self.a)[0], bounds(self.b)[0]), min(bounds(self.a)[1], bounds(self.b)[1])

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        a, b = evaluate(self.a, values), evaluate(self.b, values)
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else np.minimum(a, b)


class Max(Binary):
    form = "max({}, {})"

    def _bounds(self) -> tuple[float, float]:
        return max(bounds(self.a)[0], bounds(self.b)[0]), max(bounds(self.a)[1], bounds(self.b)[1])

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        a, b = evaluate(self.a, values), evaluate(self.b, values)
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else np.maximum(a, b)


def symbol(name: str, lo: int = 0, hi: float = math.inf, hint: int | None = None) -> Var:
    """A size in [lo, hi] that is known only at run time. Kernels are tuned for `hint`."""
    typical = int(min(max(16 if hint is None else hint, lo), hi))
    return Var(name, lo, hi if math.isinf(hi) else int(hi), typical, None)


def loop_var(name: str, extent: Size) -> Var:
    """An index that takes each value in range(extent)."""
    return Var(name, 0, max(bounds(extent)[1] - 1, 0), 0, extent)


def indices(prefix: str, shape: Iterable[Size]) -> Shape:
    """One index for each axis: a loop variable, or 0 where the size is 1."""
    return tuple(0 if size == 1 else loop_var(f"{prefix}{axis}", size) for axis, size in enumerate(shape))


def terms(x: Size) -> Terms:
    return x.terms if isinstance(x, Expr) else (((), x),) if x else ()


def constant_term(x: Size) -> int:
    return dict(terms(x)).get((), 0)


def bounds(x: Size) -> tuple[float, float]:
    """The least and the greatest value that `x` could take; either may be infinite."""
    return (x.lo, x.hi) if isinstance(x, Expr) else (x, x)


def variables(*sizes: Size) -> frozenset[Var]:
    return frozenset().union(*(x.vars for x in sizes if isinstance(x, Expr)))


def symbols(*sizes: Size) -> frozenset[Var]:
    return frozenset(var for var in variables(*sizes) if var.is_symbol)


def atoms(x: Size) -> Iterator[Atom]:
    """Every atom in `x`, nested ones included."""
    for monomial, _ in terms(x):
        for atom in monomial:
            yield atom
            for operand in atom.operands:
                yield from atoms(operand)


def is_static(*sizes: Size) -> bool:
    return not any(isinstance(x, Expr) for x in sizes)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def total(sizes: Iterable[Size]) -> Size:
    return _collect(term for size in sizes for term in terms(size))


def ceildiv(a: Size, b: Size) -> Size:
    """Rounds up, for a positive `b`."""
    return floordiv(a + b - 1, b)


def evaluate(x: Size, values: Mapping[Var, Any]) -> Any:
    """The value of `x`, where variables map to integers or integer arrays."""
    if not isinstance(x, Expr):
        return x
    result: Any = 0
    for monomial, coefficient in x.terms:
        term: Any = coefficient
        for atom in monomial:
            term = term * atom.evaluate(values)
        result = result + term
    return result


def hint(x: Size) -> int:
    """The value of `x` at the sizes that kernels are tuned for."""
    return int(evaluate(x, {var: var.hint for var in x.vars})) if isinstance(x, Expr) else x


def substitute(x: Size, mapping: Mapping[Var, Size]) -> Size:
    """Replaces variables, all at once, and simplifies."""
    if not isinstance(x, Expr) or x.vars.isdisjoint(mapping):
        return x
    return total(
        product(atom if atom.vars.isdisjoint(mapping) else atom.substitute(mapping) for atom in monomial) * coefficient
        for monomial, coefficient in x.terms
    )


def coefficient_of(x: Size, var: Var) -> Size | None:
    """How far `x` moves when `var` grows by one, or None if `x` is not linear in `var`."""
    found = []
    for monomial, coefficient in terms(x):
        rest = tuple(atom for atom in monomial if var not in atom.vars)
        if len(rest) < len(monomial):
            if len(rest) + 1 < len(monomial) or var not in monomial:
                return None
            found.append((rest, coefficient))
    return _collect(found)


def divisor(x: Size) -> int:
    """The greatest integer known to divide `x`; 0 for zero."""
    return math.gcd(*(coefficient for _, coefficient in terms(x)))


def always_le(a: Size, b: Size) -> bool:
    """Whether a <= b can be proved for all values of the variables."""
    return _never_negative(b - a)


def in_range(x: Size, size: Size) -> bool:
    """Whether 0 <= x < size can be proved."""
    return _never_negative(x) and _never_negative(size - 1 - x)


@_memo
def floordiv(a: Size, b: Size) -> Size:
    if isinstance(b, int):
        if isinstance(a, int) or b == 0:
            return a // b if b else 0
        if b <= 1:
            return a if b == 1 else floordiv(-a, -b)
    elif bounds(b)[0] < 0:
        return FloorDiv(a, b)
    quotient, rest = _split(a, b)
    if rest == 0 or in_range(rest, b):
        return quotient
    if not isinstance(b, int):
        return quotient + FloorDiv(rest, b)
    lo, hi = (_floor_ratio(bound, b) for bound in bounds(rest))
    if lo == hi:
        return quotient + int(lo)
    if scaled := _factor_out(rest, b):
        factor, high, _ = scaled
        return quotient + floordiv(high, b // factor)
    if isinstance(rest, Mod) and isinstance(rest.b, int) and rest.b % b == 0:
        return quotient + mod(floordiv(rest.a, b), rest.b // b)
    for monomial, coefficient in terms(rest):
        inner = monomial[0] if len(monomial) == 1 else None
        if coefficient == 1 and isinstance(inner, FloorDiv) and isinstance(inner.b, int):
            return quotient + floordiv(inner.a + (rest - inner) * inner.b, inner.b * b)
    return quotient + FloorDiv(rest, b)


@_memo
def mod(a: Size, b: Size) -> Size:
    if isinstance(b, int):
        if isinstance(a, int) or b in (0, 1):
            return a % b if isinstance(a, int) and b else 0
        if b < 0:
            return -mod(-a, -b)
    elif bounds(b)[0] < 0:
        return Mod(a, b)
    _, rest = _split(a, b)
    if rest == 0 or in_range(rest, b):
        return rest
    if not isinstance(b, int):
        return Mod(rest, b)
    lo, hi = (_floor_ratio(bound, b) for bound in bounds(rest))
    if lo == hi:
        return rest - int(lo) * b
    if scaled := _factor_out(rest, b):
        factor, high, low = scaled
        return mod(high, b // factor) * factor + low
    for monomial, coefficient in terms(rest):
        inner = monomial[0] if len(monomial) == 1 else None
        if isinstance(inner, Mod) and isinstance(inner.b, int) and inner.b * coefficient % b == 0:
            return mod(rest + (inner.a - inner) * coefficient, b)
    return Mod(rest, b)


def minimum(a: Size, b: Size) -> Size:
    return a if always_le(a, b) else b if always_le(b, a) else Min(*sorted((a, b), key=repr))


def maximum(a: Size, b: Size) -> Size:
    return b if always_le(a, b) else a if always_le(b, a) else Max(*sorted((a, b), key=repr))


def clamp(x: Size, lo: Size, hi: Size) -> Size:
    return minimum(maximum(x, lo), hi)


@_memo
def recombine(x: Size) -> Size:
    """Joins quotients and remainders again: `a // n * n + a % n` becomes `a`."""
    for monomial, coefficient in terms(x):
        for position, atom in enumerate(monomial):
            if isinstance(atom, Mod) and (isinstance(atom.b, int) or variables(atom.a) - symbols(atom.a)):
                scale = product(monomial[:position] + monomial[position + 1 :]) * coefficient
                joined = x + scale * (atom.a - atom.b * floordiv(atom.a, atom.b) - atom)
                if _divisions(joined) < _divisions(x):
                    return recombine(joined)
    return x


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> Shape:
    """The strides of a gapless tensor whose axes lie in `order`, outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def offset(index: Sequence[Size], strides: Sequence[Size]) -> Size:
    return recombine(total(i * stride for i, stride in zip(index, strides, strict=True)))


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    return offset(index, dense_strides(shape))


def unflatten(flat: Size, shape: Sequence[Size]) -> Shape:
    """The row-major index of position `flat`, which must lie inside `shape`."""
    index: list[Size] = []
    first = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    for axis in reversed(range(len(shape))):
        index.append(0 if shape[axis] == 1 else flat if axis == first else mod(flat, shape[axis]))
        flat = floordiv(flat, shape[axis])
    return tuple(reversed(index))


def reshape_index(index: Sequence[Size], shape: Sequence[Size], target: Sequence[Size]) -> Shape:
    """Where `index` of a tensor of `shape` lies once that is reshaped to `target`. Unmixed axes stay apart."""
    result: list[Size] = []
    start = 0
    for stop in range(1, len(shape)):
        count = product(shape[start:stop])
        ends = (end for end in range(len(result), len(target) + 1) if product(target[len(result) : end]) == count)
        if (end := next(ends, None)) is not None:
            result += unflatten(flatten(index[start:stop], shape[start:stop]), target[len(result) : end])
            start = stop
    return (*result, *unflatten(flatten(index[start:], shape[start:]), target[len(result) :]))


def to_json(x: Size) -> Any:
    if isinstance(x, Var):
        if x.is_symbol:
            return ["symbol", x.name, x.lo, None if math.isinf(x.hi) else x.hi, x.hint]
        return ["index", x.name, to_json(x.extent)]
    if isinstance(x, Binary):
        return [type(x).__name__, to_json(x.a), to_json(x.b)]
    if isinstance(x, Expr):
        return ["sum", *([coefficient, *map(to_json, monomial)] for monomial, coefficient in x.terms)]
    return x


def from_json(data: Any) -> Size:
    match data:
        case int():
            return data
        case ["symbol", str(name), int(lo), int() | None as hi, int(typical)]:
            return symbol(name, lo, math.inf if hi is None else hi, typical)
        case ["index", str(name), extent]:
            return loop_var(name, from_json(extent))
        case ["sum", *products]:
            return total(product(map(from_json, factors)) for factors in products)
        case [str(kind), a, b] if kind in _BUILDERS:
            return _BUILDERS[kind](from_json(a), from_json(b))
    raise ValueError(f"not a size: {data!r}")


_BUILDERS: dict[str, Callable[[Size, Size], Size]] = {"FloorDiv": floordiv, "Mod": mod, "Min": minimum, "Max": maximum}


def _is_size(x: object) -> bool:
    return isinstance(x, int | Expr | np.integer)


def _operand(x: Size) -> Size:
    return x if isinstance(x, Expr) else int(x)


def _order(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return -len(term[0]), [atom.key for atom in term[0]]


def _collect(pairs: Iterable[tuple[Monomial, int]]) -> Size:
    summed: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        summed[monomial] = summed.get(monomial, 0) + coefficient
    kept = sorted((term for term in summed.items() if term[1]), key=_order)
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    if len(kept) == 1 and kept[0][1] == 1 and len(kept[0][0]) == 1:
        return kept[0][0][0]
    return Expr(tuple(kept))


@_memo
def _add(a: Size, b: Size) -> Size:
    return _collect(terms(a) + terms(b))


@_memo
def _multiply(a: Size, b: Size) -> Size:
    return _collect(
        (tuple(sorted(left + right, key=lambda atom: atom.key)), x * y) for left, x in terms(a) for right, y in terms(b)
    )


def _term_bounds(monomial: Monomial, coefficient: int) -> tuple[float, float]:
    lo: float = coefficient
    hi: float = coefficient
    for atom in monomial:
        corners = [x * y if x and y else 0 for x in (lo, hi) for y in (atom.lo, atom.hi)]
        lo, hi = min(corners), max(corners)
    return lo, hi


def _floor_ratio(a: float, b: float) -> float:
    return a if math.isinf(a) else -(a < 0) if math.isinf(b) else a // b


def _divisions(x: Size) -> int:
    return sum(isinstance(atom, FloorDiv | Mod) for monomial, _ in terms(x) for atom in monomial)


def _split(a: Size, b: Size) -> tuple[Size, Size]:
    """(q, r) with a = q*b + r, moving into q what `b` plainly divides."""
    if isinstance(b, int):
        whole = _collect((m, c // b) for m, c in terms(a) if c % b == 0 or (not m and c > 0))
        return whole, a - whole * b
    lead, scale = b.terms[0]
    found = []
    for monomial, coefficient in terms(a):
        rest = list(monomial)
        if coefficient % scale == 0 and all(rest.count(atom) >= lead.count(atom) for atom in lead):
            for atom in lead:
                rest.remove(atom)
            found.append((tuple(rest), coefficient // scale))
    whole = _collect(found)
    remainder = a - whole * b
    return (whole, remainder) if len(terms(remainder)) < len(terms(a)) else (0, a)


def _factor_out(a: Size, b: int) -> tuple[int, Size, Size] | None:
    """(f, high, low) with a = f*high + low and 0 <= low < f, for the greatest such factor f of `b`."""
    for factor in sorted({math.gcd(c, b) for m, c in terms(a) if m} - {1, b}, reverse=True):
        high = _collect((m, c // factor) for m, c in terms(a) if c % factor == 0 or not m)
        low = a - high * factor
        if in_range(low, factor):
            return factor, high, low
    return None


@_memo
def _never_negative(x: Size, depth: int = 12) -> bool:
    """Interval bounds, sharpened by replacing one atom at a time with its worst case."""
    lo, hi = bounds(x)
    if lo >= 0 or hi < 0 or depth == 0:
        return lo >= 0
    # Indices go first: their extents are what cancels against the sizes.
    present = dict.fromkeys(atom for monomial, _ in terms(x) for atom in monomial)
    for atom in sorted(present, key=lambda atom: (len(symbols(atom)) == len(atom.vars), isinstance(atom, Var))):
        if any(monomial.count(atom) > 1 for monomial, _ in terms(x)):
            continue
        slope = _collect((tuple(a for a in m if a is not atom), c) for m, c in terms(x) if atom in m)
        rising = _never_negative(slope, depth - 1)
        if rising or _never_negative(-slope, depth - 1):
            rest = x - slope * atom
            if isinstance(atom, Min if rising else Max):
                return all(_never_negative(rest + slope * side, depth - 1) for side in atom.operands)
            if isinstance(atom, FloorDiv) and isinstance(atom.b, int):
                undivided = rest * atom.b + slope * (atom.a - rising * (atom.b - 1))
                if _never_negative(undivided, depth - 1):
                    return True
            return any(_never_negative(rest + slope * worst, depth - 1) for worst in _extremes(atom, rising))
    return False


def _extremes(atom: Atom, lower: bool) -> Iterator[Size]:
    """Sizes that bound `atom` from below or from above."""
    if isinstance(atom, Max if lower else Min):
        yield from atom.operands
    if not lower and isinstance(atom, Var) and not atom.is_symbol:
        yield atom.extent - 1
        return
    # An index is divided only by a size that it runs over, and no index exists while that size is zero.
    if not lower and isinstance(atom, Mod) and bounds(atom.b)[0] >= (len(symbols(atom.a)) == len(variables(atom.a))):
        yield atom.b - 1
    if not math.isinf(bound := atom.lo if lower else atom.hi):
        yield int(bound)
