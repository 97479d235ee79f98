"""What it takes to run a loop variable along the lanes of a vector, and which variable gains most from it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from truefuse.backends.cpu.codegen.syntax import COMPARISONS
from truefuse.ir import DType, Size, Var, scalar, sym
from truefuse.schedule import body
from truefuse.schedule.body import Apply, Const, Fold, Index, Indirect, Load, NonNegative, Scalar
from truefuse.schedule.kernel import Store

NATIVE = (DType.F32, DType.I32, DType.BOOL)
"""The types whose vectors fill one register."""

_ORDER = {"max", "min", "where", *COMPARISONS}
_FUNCTIONS = {name for name, op in scalar.SCALAR_OPS.items() if op.kinds == "f"} | {"abs", "exp_weight", *_ORDER}
HELPERS = {
    **{dtype: _ORDER for dtype in DType if dtype.is_integer},
    DType.F32: _FUNCTIONS | {"checked", "rem", "at_least", "nearest"},
    DType.F64: _FUNCTIONS,
    DType.I32: _ORDER | {"abs"},
    DType.I64: _ORDER | {"abs"},
}
"""The operations for which vector.h has a function."""

OPERATORS = ("add", "sub", "mul", "and", "or", "xor", "not", "neg", "shl", "shr")
"""The operations that C has for every vector type."""

INT32_ROOM = 2**31 - 2**20


@functools.lru_cache(maxsize=1 << 14)
def stride(size: Size, var: Var, lanes: int) -> Size | None:
    """How far `size` moves from lane to lane, if evenly, in a vector that starts at a multiple of `lanes`."""
    step = sym.coefficient_of(size, var)
    if step is not None or any(isinstance(atom, Indirect) and var in atom.vars for atom in sym.atoms(size)):
        return step
    lane, vector = sym.loop_var("lane", lanes), sym.loop_var("vector", sym.ceildiv(var.extent, lanes))
    step = sym.coefficient_of(body.Rewriter({var: vector * lanes + lane}).size(size), lane)
    return step if isinstance(step, int) else None


def repeats(load: Load, var: Var, lanes: int) -> int | None:
    """How many lanes in turn read each of some adjacent floats, as the channels of a group do its mean."""
    if load.arg.dtype is not DType.F32 or var in load.mask.vars or sym.mod(var.extent, lanes) != 0:
        return None
    varying = varying_part(load.offset, var)
    return next((count for count in (2, 4, 8) if count < lanes and varying == var // count), None)


def interleaved(stores: Sequence[Store], var: Var, lanes: int) -> dict[Store, tuple[Store, ...]]:
    """The stores of which two to four fill memory in turn along `var`, each with all of those in order."""
    plain = (x for x in stores if x.combine == "set" and x.mask is body.TRUE and x.arg.dtype is not DType.BOOL)
    places = {(x.arg, x.offset): x for x in plain if x.arg.dtype.itemsize <= 4}
    groups: dict[Store, tuple[Store, ...]] = {}
    for first in places.values() if len(places) == len(stores) else ():
        if isinstance(count := stride(first.offset, var, lanes), int) and 2 <= count <= 4:
            group = tuple(x for i in range(count) if (x := places.get((first.arg, first.offset + i))))
            if len(group) == count and groups.keys().isdisjoint(group):
                groups |= dict.fromkeys(group, group)
    return groups


def fits_int32(size: Size) -> bool:
    """Whether `size` can be computed in 32 bits. Sums and products may wrap on the way, but other operands not."""
    parts = [size, *(operand for atom in sym.atoms(size) for operand in atom.operands)]
    return all(sym.bounds(part)[0] > -INT32_ROOM and sym.bounds(part)[1] < INT32_ROOM for part in parts)


def varying_part(size: Size, var: Var) -> Size:
    return sym.total(sym.product(atoms) * factor for atoms, factor in sym.terms(size) if var in sym.variables(*atoms))


def is_foreseen(offset: Size, var: Var) -> bool:
    """Whether the lanes' offsets come from a formula or a table, as in resizing, rather than from the input."""
    nodes = body.walk(body.index(varying_part(offset, var)))
    return all(node.arg.constant for node in nodes if isinstance(node, Load))


@functools.lru_cache(maxsize=1 << 14)
def held_as(node: Scalar) -> DType:
    """The element type of the vector that holds `node`. An int64 whose values are small takes half the room."""
    return DType.I32 if node.dtype is DType.I64 and magnitude(node) < INT32_ROOM else node.dtype


def working_type(node: Apply) -> DType:
    """The type to which the operands, other than a condition, are brought."""
    operands = node.values
    narrow = all(held_as(x) is DType.I32 for x in operands) and held_as(node) is not DType.I64
    return DType.I32 if narrow else operands[-1].dtype


@functools.lru_cache(maxsize=1 << 14)
def magnitude(node: Scalar) -> float:
    """A bound on the size of an integer."""
    if isinstance(node, Const):
        return abs(node.value)
    if isinstance(node, Index):
        return max(map(abs, sym.bounds(node.at))) if fits_int32(node.at) else math.inf
    if isinstance(node, Apply):
        if node.fn == "cast" and not (source := node.args[0].dtype).is_float:
            return INT32_ROOM - 1 if source is DType.I32 else source.highest
        if node.fn in ("where", "max", "min"):
            return max(map(magnitude, node.args[-2:]))
        if node.fn in ("div", "rem") and isinstance(divisor := node.args[1], Const) and divisor.value > 0:
            return min(magnitude(node.args[0]), divisor.value if node.fn == "rem" else math.inf)
        if node.fn in ("add", "sub", "mul"):
            a, b = map(magnitude, node.args)
            return max(a, 1) * max(b, 1) if node.fn == "mul" else a + b
    return math.inf


def is_direct(node: Apply) -> bool:
    """Whether vector instructions do the operation, rather than a loop over the lanes."""
    dtype = working_type(node)
    if node.fn == "div":
        return dtype.is_float or _is_plain_divisor(node.args[1])
    if node.fn == "rem":
        return dtype is DType.F32 or (not dtype.is_float and _is_plain_divisor(node.args[1]))
    converts = "cast" in node.fn or node.fn in body.ROUNDINGS
    return converts or dtype is DType.BOOL or node.fn in OPERATORS or node.fn in HELPERS.get(dtype, ())


def _is_plain_divisor(node: Scalar) -> bool:
    return isinstance(node, Const) and node.value > 0


def operations(node: Scalar) -> int:
    """The rough cost of one node alone, in scalar code."""
    rule = scalar.SCALAR_OPS.get(node.fn) if isinstance(node, Apply) else None
    if rule:
        return rule.cost
    return 0 if isinstance(node, Const) else 1


def cost(item: Scalar | Store, var: Var | None, lanes: int) -> float:
    """The rough cost of one node or store alone, for a whole vector if it depends on `var`."""
    if var is None or var not in item.vars:
        return 1 if isinstance(item, Store) else operations(item)
    if isinstance(item, Load | Store):
        step = stride(item.offset, var, lanes)
        if step == 1 or (step == 0 and isinstance(item, Load)):
            # Part of a vector goes lane by lane, where its type has no masked accesses.
            is_masked = item.arg.dtype.itemsize == 4 or (lanes == 16 and item.arg.dtype.itemsize < 4)
            if step == 1 and not is_masked and sym.hint(var.extent) < lanes:
                return 3 * sym.hint(var.extent)
            return 1 if item.arg.dtype in NATIVE else 2
        is_float_load = isinstance(item, Load) and item.arg.dtype is DType.F32
        if is_float_load and isinstance(step, int) and -2 <= step <= (8 if lanes == 16 else 2):
            return 1.5 * max(step, 2)
        if step == 0 and isinstance(item, Store) and var not in item.value.vars:
            return 1
        if step is None and isinstance(item, Load) and repeats(item, var, lanes):
            return 1.5
        native = item.arg.dtype in (DType.F32, DType.I32) and fits_int32(varying_part(item.offset, var))
        each = 0.75 if isinstance(item, Load) else 1.5
        if not native:
            each = 2
        return lanes * each + (_index_cost(item.offset, var, lanes) if step is None else 0)
    if isinstance(item, Index | NonNegative):
        return 1 + _index_cost(item.at, var, lanes)
    if isinstance(item, Fold):
        return 1
    assert isinstance(item, Apply)
    if not is_direct(item):
        return lanes * (operations(item) + 1)
    return operations(item) * (1 if held_as(item) in NATIVE else 3)


def _index_cost(size: Size, var: Var, lanes: int) -> float:
    slow = (x for x in sym.atoms(size) if isinstance(x, sym.Binary) and var in x.vars and not is_direct_index(x))
    return 2 * len(sym.terms(varying_part(size, var))) + 6 * lanes * len(list(slow))


def is_direct_index(atom: sym.Binary) -> bool:
    if isinstance(atom, sym.Min | sym.Max):
        return fits_int32(atom)
    return isinstance(atom.b, int) and sym.bounds(atom.a)[0] >= 0 and fits_int32(atom)


def trips(var: Var, along: Var | None, lanes: int) -> int:
    """How often the loop over `var` typically runs, when `along` runs along the lanes."""
    return max(-(-sym.hint(var.extent) // (lanes if var is along else 1)), 1)


def best_variable(items: Iterable[Scalar | Store], variables: Sequence[Var], lanes: int) -> Var | None:
    """Which of some nested loops to run along the lanes, if any. `items` are all the nodes and stores inside."""
    inside = [item for item in items if not item.vars.isdisjoint(variables)]

    def total(along: Var | None) -> float:
        repeats = math.prod(trips(var, along, lanes) for var in variables)
        return repeats * (2 + sum(cost(item, along, lanes) for item in inside)) + (0 if along is None else 8)

    return min((None, *reversed(variables)), key=total)
