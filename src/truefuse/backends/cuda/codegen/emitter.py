"""Writes loop bodies as Triton statements. Each expression goes to the outermost block in which it can be computed."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from truefuse.backends.cuda.codegen import device_functions, scalars
from truefuse.engine.format.plan import TensorMap
from truefuse.ir import DType, Number, Size, Var, scalar, sym
from truefuse.schedule import body
from truefuse.schedule.body import Apply, Checked, Const, Fold, Index, Indirect, Load, NonNegative, Result, Scalar
from truefuse.schedule.kernel import Kernel, Store, extent, merged

Tile = tuple[int, ...]
"""The shape of a Triton value: () for a scalar, and otherwise of the kernel's rank, with 1 where it is broadcast."""

_MOST_UNROLLED_NODES = 2500


@dataclass(frozen=True)
class Term:
    """An expression or a name in the generated code."""

    text: str
    shape: Tile = ()

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class VarBinding:
    """What a variable stands for. Lanes where `mask` is false lie past the end, and must not touch memory."""

    value: Term
    mask: Term | None = None


@dataclass(eq=False)
class _Scope:
    """Nothing is hoisted out of a `sealed` scope."""

    bindings: dict[Var, VarBinding]
    sealed: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[object, Term] = field(default_factory=dict)


def broadcast(*terms: Term) -> Tile:
    return tuple(map(max, zip(*(term.shape for term in terms if term.shape))))


class Emitter:
    """Collects the statements of one function. A subclass that writes Gluon overrides what differs there."""

    language = "tl"
    """The module that has the reductions and `full`."""
    decorator = "@triton.jit"
    descriptor_imports = "from triton.tools.tensor_descriptor import TensorDescriptor"

    def __init__(self, kernel: Kernel, most_warps: int = 32) -> None:
        self.most_warps = most_warps
        self.index_type = "tl.int64" if kernel.wide else "tl.int32"
        self.symbols = kernel.symbols
        self.scopes = [_Scope({})]
        self.functions: list[str] = []
        """Device functions of this kernel's own."""
        self.is_reversible = False
        """Whether the statements read the parameter `backwards`."""
        self.has_reduced = False
        """Whether the statements reduce a tile, which passes through shared memory."""
        self.streams = False
        """Whether the L2 cache is to give up what is stored before anything else."""
        self._numbers = itertools.count()
        self._private_loops = itertools.count()
        for position, symbol in enumerate(kernel.symbols):
            self.bind(symbol, self.let(self.as_index(f"size{position}"), name="n"))

    @property
    def lines(self) -> list[str]:
        return self.scopes[0].lines

    def line(self, *lines: str) -> None:
        self.scopes[-1].lines += lines

    def let(self, text: str, shape: Tile = (), name: str = "v") -> Term:
        term = Term(f"{name}{next(self._numbers)}", shape)
        self.line(f"{term} = {text}")
        return term

    def bind(self, var: Var, value: Term, mask: Term | None = None) -> None:
        self.scopes[-1].bindings[var] = VarBinding(value, mask)

    def as_index(self, text: str) -> str:
        return f"tl.cast({text}, {self.index_type})"

    def literal(self, value: Number, dtype: DType, shape: Tile = ()) -> str:
        return scalars.literal(self.language, value, dtype, shape)

    def identity(self, fold: Fold, shape: Tile = ()) -> str:
        return self.literal(scalar.identity(fold.combine, fold.dtype), fold.dtype, shape)

    def reduction(self, function: str, *arguments: object) -> str:
        """A call of `max`, `min`, `sum` or `reduce`."""
        self.has_reduced = True
        return f"{self.language}.{function}({', '.join(map(str, arguments))})"

    def shared_layout(self, tensor_map: TensorMap) -> str | None:
        """How a descriptor's tile lies in shared memory, if the language must be told."""
        return None

    def arange(self, count: int, axis: int) -> str:
        return f"tl.arange(0, {count})"

    def lanes(self, count: int, axis: int, rank: int) -> Term:
        """0 to `count` along one axis of the tile."""
        text = self.arange(count, axis)
        if self.index_type == "tl.int64":
            text += ".to(tl.int64)"
        if rank > 1:
            text += f"[{', '.join(':' if i == axis else 'None' for i in range(rank))}]"
        return Term(text, tuple(count if i == axis else 1 for i in range(rank)))

    def bind_tile(self, var: Var, start: str, count: int, axis: int, rank: int, whole: bool = False) -> Term:
        """Binds `var` to `count` values from `start`, a multiple of `count`. If `whole`, none is past the end."""
        lanes = self.lanes(count, axis, rank)
        value = self.let(lanes.text if start == "0" else f"{start} + {lanes}", lanes.shape, var.name[0])
        fits = whole or sym.mod(var.extent, count) == 0
        self.bind(var, value, None if fits else self.let(f"{value} < {self.size(var.extent)}", value.shape, "live"))
        return value

    @contextlib.contextmanager
    def block(self, header: str | None = None, sealed: bool = False) -> Iterator[None]:
        """A scope for bindings, which is indented under `header` if there is one."""
        self.scopes.append(scope := _Scope({}, sealed))
        yield
        self.scopes.pop()
        self.line(*([f"{header}:", *(f"    {line}" for line in scope.lines)] if header else scope.lines))

    @contextlib.contextmanager
    def loop(self, *limits: object, options: str = "", sealed: bool = False) -> Iterator[Term]:
        name = f"at{next(self._numbers)}"
        span = ", ".join(map(str, limits))
        steps = f"tl.range({span}, {options})" if options else f"range({span})"
        with self.block(f"for {name} in {steps}", sealed):
            yield self.let(self.as_index(name), name="step")

    def value(self, node: Scalar) -> Term:
        if isinstance(node, Const):
            return Term(self.literal(node.value, node.dtype))
        with self._home(node, node.vars) as found:
            if found is None:
                found = self.scopes[-1].known[node] = self._computed(node)
        return found

    def operand(self, node: Scalar, dtype: DType, shape: Tile) -> Term:
        """A full tile of `dtype` for `tl.dot`, which is zero past the ends of all bound loops."""
        masks, name = self._masks(self._tile_vars(node.vars)), scalars.type_name(dtype)
        if isinstance(node, Load) and (node.arg.dtype is dtype or dtype.is_float8):
            found = self._load(node, masks, name if dtype.is_float8 else "")
        else:
            found, zero = self.value(node), 0 if dtype.itemsize == 1 else 0.0
            if masks:
                found = Term(f"tl.where({conjunction(masks)}, {found}, {zero})", broadcast(found, *masks))
            how = ", bitcast=True" if dtype.is_float8 else ""
            found = Term(f"{found}.to({name}{how})", found.shape)
        return self.let(self.spread(found, shape), shape)

    def spread(self, term: Term, shape: Tile) -> str:
        if term.shape == shape:
            return term.text
        return f"tl.broadcast_to({term}, {shape})"

    def laid_out_like(self, term: Term, other: Term) -> Term:
        return term

    def size(self, x: Size) -> Term:
        if isinstance(x, int):
            return Term(str(x))
        if isinstance(x, Var):
            return self._binding(x).value
        with self._home(x, x.vars) as found:
            if found is None:
                found = self.scopes[-1].known[x] = self._atom(x) if isinstance(x, sym.Atom) else self._sum(x)
        return found

    def store(self, store: Store, everywhere: Iterable[Var] = ()) -> None:
        """Stores once for each value of the variables that `store` mentions, and of those in `everywhere`."""
        value, dtype = self.value(store.value), store.arg.dtype
        masks = self._masks(store.vars.union(everywhere), store.mask)
        spans = [self._binding(var).value for var in everywhere]
        shape = broadcast(value, self.size(store.offset), *masks, *spans)
        pointer = self.spread(self.pointer(store.arg.position, store.offset), shape)
        text = scalars.converted(value.text, store.value.dtype, DType.U8 if dtype is DType.BOOL else dtype)
        mask = f", mask={conjunction(masks)}" if masks else ""
        if store.combine == "set":
            policy = ', eviction_policy="evict_first"' if self.streams else ""
            self.line(f"tl.store({pointer}, {text}{mask}{policy})")
        elif store.combine == "add" or (store.combine != "mul" and dtype.is_integer):
            self.line(f'tl.atomic_{store.combine}({pointer}, {self.spread(value, shape)}{mask}, sem="relaxed")')
        else:
            self._retry_until_swapped(store, Term(pointer, shape), value, masks)

    def reduced(self, combine: str, dtype: DType, term: Term, axis: int) -> Term:
        lane = scalars.lane_type(dtype)
        text = scalars.converted(term.text, dtype, lane)
        if combine == "add" or (combine != "mul" and not dtype.is_float):
            text = self.reduction("sum" if combine == "add" else combine, text, axis, "keep_dims=True")
        else:
            text = self.reduction("reduce", text, axis, scalars.combiner(combine), "keep_dims=True")
        return self.let(scalars.converted(text, lane, dtype), (*term.shape[:axis], 1, *term.shape[axis + 1 :]))

    def along(self, var: Var, fold: Fold) -> Term:
        """A fold's body over the whole tile of `var`, with the fold's identity past its end."""
        term, binding = self.value(fold.body), self._binding(var)
        shape = broadcast(term, binding.value)
        if binding.mask is None:
            return Term(self.spread(term, shape), shape)
        return Term(f"tl.where({binding.mask}, {term}, {self.identity(fold)})", shape)

    @contextlib.contextmanager
    def knowing(self, values: Mapping[Scalar, Term]) -> Iterator[None]:
        """A scope in which these nodes are not computed, but have these values."""
        with self.block(sealed=True):
            self.scopes[-1].known.update(values.items())
            yield

    def store_results(self, kernel: Kernel, result: Term) -> None:
        """Runs the store hooks on what a template has computed."""
        self.store_knowing(kernel, {node: result for node in kernel.nodes if isinstance(node, Result)})

    def store_knowing(self, kernel: Kernel, values: Mapping[Scalar, Term]) -> None:
        """Runs the store hooks at every point of these nodes, whose values are given."""
        with self.knowing(values):
            self.store_all(kernel.stores, [var for node in values for var in node.vars if not var.is_symbol])

    def store_all(self, stores: Sequence[Store], everywhere: Sequence[Var] = ()) -> None:
        # All loads go ahead of all stores, past which the compiler would not move them.
        values = [store.value for store in stores]
        if any(isinstance(node, Checked) for node in body.walk(*values)):
            self._read_ahead(values)
        for value in values:
            self.value(value)
        for store in stores:
            self.store(store, everywhere)

    def _read_ahead(self, roots: Sequence[Scalar]) -> None:
        """Writes the loads and folds under `roots`, because a check is a store too. Weights can wait."""
        seen, pending = {node for scope in self.scopes for node in scope.known}, list(reversed(roots))
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if isinstance(node, Fold) or (isinstance(node, Load) and not node.arg.constant):
                    self.value(node)
                else:
                    pending += reversed(node.children)

    def shape_of(self, variables: Iterable[Var]) -> Tile:
        return broadcast(*(self._binding(var).value for var in variables))

    def fold(self, fold: Fold) -> Term:
        """A private loop, of which as much is written out as keeps the code small."""
        room, count = _MOST_UNROLLED_NODES // len(body.walk(fold.body)), 0
        while count < len(fold.over) and sym.is_static(length := extent(fold.over[-count - 1 :])):
            if sym.hint(length) > min(room, 64):
                break
            count += 1
        rest = body.unrolled(fold, count) if count else fold
        if count == len(fold.over) or not isinstance(rest, Fold):
            return self.value(rest)
        shape, flat = self.shape_of(fold.vars), sym.loop_var(f"private{next(self._private_loops)}", extent(rest.over))
        total = self.let(self.identity(fold, shape), shape, "acc")
        with self.loop(self.size(flat.extent)) as step:
            self.bind(flat, step)
            term = self.value(body.substitute(rest.body, merged(rest.over, flat)))
            self.accumulate(total, fold, term)
        return total

    def accumulate(self, total: Term, fold: Fold, term: Term) -> None:
        text = scalars.combined(fold.combine, fold.dtype, total.text, term.text)
        if fold.dtype.itemsize < 4:
            text = f"({text}).to({scalars.type_name(fold.dtype)})"
        self.line(f"{total} = {text}")

    @contextlib.contextmanager
    def _home(self, key: object, variables: frozenset[Var]) -> Iterator[Term | None]:
        """Gives the known term for `key`, or else moves to the scope where it belongs while it is written."""
        scopes = self.scopes
        depth = next((i for i in reversed(range(len(scopes))) if not variables.isdisjoint(scopes[i].bindings)), 0)
        found = next((scope.known[key] for scope in scopes[depth:] if key in scope.known), None)
        self.scopes = scopes[: max([depth, *(i for i, scope in enumerate(scopes) if scope.sealed)]) + 1]
        yield found
        self.scopes = scopes

    def _binding(self, var: Var) -> VarBinding:
        return next(scope.bindings[var] for scope in reversed(self.scopes) if var in scope.bindings)

    def _tile_vars(self, mentioned: frozenset[Var]) -> frozenset[Var]:
        """The variables that an operand mentions, and those of the innermost scope, which it is summed over."""
        return mentioned.union(self.scopes[-1].bindings)

    def _harmless_overhang(self, load: Load) -> set[Var]:
        """The variable whose spare lanes would still read inside the array, such as the fourth of three channels."""
        for var in load.vars:
            count = math.prod(self._binding(var).value.shape)
            if not var.is_symbol and sym.coefficient_of(load.offset, var) == 1 and sym.in_range(var.extent - 1, count):
                padded = sym.substitute(load.offset, {var: sym.loop_var("padded", count)})
                if count <= 8 and sym.in_range(padded, load.arg.size):
                    return {var}
        return set()

    def _masks(self, variables: Iterable[Var], mask: Scalar = body.TRUE) -> list[Term]:
        ordered = sorted(variables, key=lambda var: var.name)
        tails = [tail for var in ordered if (tail := self._binding(var).mask) is not None]
        return list(dict.fromkeys([*tails, *map(self.value, body.conjuncts(mask))]))

    def _computed(self, node: Scalar) -> Term:
        if isinstance(node, Index):
            at = self.size(node.at)
            return self.let(f"tl.cast({at}, tl.int64)", at.shape)
        if isinstance(node, NonNegative):
            return self._comparison(node.at)
        if isinstance(node, Load):
            loaded = self._load(node, self._masks(node.vars - self._harmless_overhang(node)))
            stored = DType.U8 if node.arg.dtype is DType.BOOL else node.arg.dtype
            return self.let(scalars.converted(loaded.text, stored, node.dtype), loaded.shape)
        if isinstance(node, Fold):
            return self.fold(node)
        if isinstance(node, Checked):
            return self._checked(node)
        assert isinstance(node, Apply), f"the template has not defined {node}"
        return self._applied(node)

    def _checked(self, node: Checked) -> Term:
        x = self.value(node.args[0])
        if tails := self._masks(node.vars):
            live = conjunction([self.laid_out_like(tail, x) for tail in tails])
            x = self.let(f"tl.where({live}, {x}, 0.0)", broadcast(x, *tails))
        # Triton would fill a pack that is longer than a thread's share with undefined values.
        share = max(math.prod(x.shape) // (32 * self.most_warps), 1)
        pack = max(count for count in device_functions.CHECKED_PACKS if share % count == 0)
        return self.let(f"checked_{pack}({x}, {node.code}, {node.status})", x.shape)

    def _applied(self, node: Apply) -> Term:
        first, last = node.args[0], node.args[-1]
        if node.fn == "cast" and isinstance(first, Load) and first.dtype in (DType.I8, DType.U8):
            x = self.value(first)
            if node.dtype is DType.F32 and math.prod(x.shape) >= 4 * 32 * self.most_warps:
                return self.let(f"widen_{first.dtype.value}({x})", x.shape)
        if found := scalars.as_device_function(node):
            function, arguments = found
            operands = [self.value(x) for x in arguments]
            shape = broadcast(*operands)
            if function in device_functions.TO_BYTES and math.prod(shape) < 4:
                function += "_alone"
            return self.let(f"{function}({', '.join(map(str, operands))})", shape)
        if node.fn == "div" and node.dtype.is_float and isinstance(last, Const) and _has_exact_inverse(last):
            return self.value(body.apply("mul", first, body.const(1 / last.value, node.dtype)))
        plain = scalars.takes_numbers(node)
        args = [
            Term(repr(x.value)) if plain and isinstance(x, Const) and scalars.is_plain(x) else self.value(x)
            for x in node.args
        ]
        shape = broadcast(*args)
        texts = [arg.text for arg in args]
        if node.fn in ("div", "pow", "atan2", "rem") and node.dtype.is_float:
            texts = [self.spread(arg, shape) for arg in args]
        return self.let(scalars.spelled(self.language, node, texts), shape)

    def _load(self, node: Load, tails: Sequence[Term], float8: str = "") -> Term:
        """With the name of a `float8` type, the array's bytes are read as that."""
        masks = list(dict.fromkeys([*tails, *self._masks((), node.mask)]))
        pointer = self.pointer(node.arg.position, node.offset)
        if float8:
            base = f"arg{node.arg.position}"
            pointer = Term(pointer.text.replace(base, f"{base}.to(tl.pointer_type({float8}))", 1), pointer.shape)
        shape = broadcast(pointer, *masks)
        guard = f", mask={conjunction(masks)}, other={0.0 if float8 else 0}" if masks else ""
        return Term(f"tl.load({self.spread(pointer, shape)}{guard})", shape)

    def pointer(self, position: int, offset: Size) -> Term:
        """The constant goes on last, where it becomes part of the instruction and neighbours share the address."""
        constant = sym.constant_term(offset)
        at = self.size(offset - constant)
        text = f"arg{position}" if offset == constant else f"arg{position} + {at}"
        return Term(f"{text} + {constant}" if constant else text, at.shape)

    def _terms(self, x: Size) -> list[tuple[int, Term]]:
        """The terms of a sum, those that change least often first, so that the compiler can hoist their partial sum."""

        def age(term: tuple[sym.Monomial, int]) -> tuple[int, bool]:
            variables = sym.variables(*term[0])
            depths = (i for i, scope in enumerate(self.scopes) if not variables.isdisjoint(scope.bindings))
            return max(depths, default=0), not self.shape_of(variables)

        parts = []
        for atoms, factor in sorted(sym.terms(x), key=age):
            factors = [self.size(atom) for atom in atoms]
            if abs(factor) != 1 or not atoms:
                factors.append(Term(str(abs(factor))))
            parts.append((1 if factor > 0 else -1, Term(" * ".join(map(str, factors)), broadcast(*factors))))
        return parts

    def _sum(self, x: Size) -> Term:
        parts = self._terms(x)
        return self.let(_signed_sum(parts), broadcast(*(term for _, term in parts)), "o")

    def _comparison(self, x: Size) -> Term:
        """Triton sees that a mask is constant over a vector only in the forms `lanes >= bound` and `lanes < bound`."""
        parts = self._terms(x)
        lanes = [(sign, term) for sign, term in parts if term.shape]
        bound = [(sign, term) for sign, term in parts if not term.shape]
        shape = broadcast(*(term for _, term in lanes))
        if not lanes:
            return self.let(f"{_signed_sum(bound)} >= 0")
        if lanes[-1][0] > 0:
            return self.let(f"{_signed_sum(lanes)} >= {_signed_sum(_negated(bound))}", shape)
        varying = sym.total(sym.product(atoms) * n for atoms, n in sym.terms(x) if self.shape_of(sym.variables(*atoms)))
        return self.let(f"{_signed_sum(_negated(lanes))} < {self.size(x + 1 - varying)}", shape)

    def _atom(self, atom: sym.Atom) -> Term:
        if isinstance(atom, Indirect):
            position = self.value(atom.position)
            return self.let(f"{position}.to({self.index_type})", position.shape, "o")
        assert isinstance(atom, sym.Binary)
        a, b = self.size(atom.a), self.size(atom.b)
        if isinstance(atom, sym.Min | sym.Max):
            text = f"tl.{'minimum' if isinstance(atom, sym.Min) else 'maximum'}({a}, {b})"
        elif sym.always_le(0, atom.a) and sym.always_le(0, atom.b):
            divisor = b if sym.always_le(1, atom.b) else f"tl.maximum({b}, 1)"
            text = f"{a} {'//' if isinstance(atom, sym.FloorDiv) else '%'} {divisor}"
        else:
            function = "floor_div" if isinstance(atom, sym.FloorDiv) else "floor_mod"
            text = f"{function}({self.as_index(a.text)}, {self.as_index(b.text)})"
        return self.let(text, broadcast(a, b), "o")

    def _retry_until_swapped(self, store: Store, pointer: Term, value: Term, masks: Sequence[Term]) -> None:
        """Combines through compare-and-swap, which has no mask: idle lanes swap a word for itself."""
        dtype, shape = store.arg.dtype, pointer.shape
        word = f"tl.int{8 * dtype.itemsize}"
        live = self.let(f"tl.full({shape}, 1, tl.int1)" + "".join(f" & {mask}" for mask in masks), shape, "live")
        cell = self.let(f"tl.where({live}, {pointer}, arg{store.arg.position}).to(tl.pointer_type({word}))", shape)
        with self.block(f"while tl.max({live}.to(tl.int32)) > 0", sealed=True):
            old = self.let(f"tl.load({cell}, volatile=True)", shape)
            current = f"{old}.to({scalars.type_name(dtype)}, bitcast=True)"
            wanted = f"({scalars.combined(store.combine, dtype, current, value.text)}).to({word}, bitcast=True)"
            seen = self.let(f'tl.atomic_cas({cell}, {old}, tl.where({live}, {wanted}, {old}), sem="relaxed")', shape)
            self.line(f"{live} = {live} & ({seen} != {old})")


def _has_exact_inverse(x: Const) -> bool:
    return scalars.is_plain(x) and abs(math.frexp(x.value)[0]) == 0.5


def conjunction(masks: Sequence[Term]) -> str:
    return " & ".join(map(str, masks))


def _negated(parts: Sequence[tuple[int, Term]]) -> list[tuple[int, Term]]:
    return [(-sign, term) for sign, term in parts]


def _signed_sum(parts: Sequence[tuple[int, Term]]) -> str:
    text = " ".join(f"{'+' if sign > 0 else '-'} {term}" for sign, term in parts)
    if text.startswith("- "):
        return "-" + text.removeprefix("- ")
    return text.removeprefix("+ ") or "0"


def power_of_two(size: float) -> int:
    """The least one that is at least `size`. Each side of a tile must be one."""
    return 1 << max(math.ceil(size) - 1, 0).bit_length()
