"""Writes one kernel as a C function of scalar code.

A value is computed once, in the outermost open block where its variables are known, so that loop-invariant work is
hoisted whatever the C compiler's level of optimisation.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from truefuse.backends.cpu.codegen import syntax
from truefuse.backends.cpu.codegen.syntax import ctype, grouped
from truefuse.ir import DType, Size, Var, scalar, sym
from truefuse.schedule import body
from truefuse.schedule.body import Apply, Arg, Checked, Const, Fold, Index, Indirect, Load, NonNegative, Scalar
from truefuse.schedule.kernel import Kernel, Store, extent, merged

SHORT_SUM = 128
"""A float32 accumulator takes at most this many terms. Longer sums are kept more precisely."""


def kept_as(combine: str, dtype: DType, terms: float) -> DType:
    """The type of a total that takes its terms one by one."""
    return DType.F64 if dtype is DType.F32 and combine == "add" and terms > SHORT_SUM else dtype


@dataclass(frozen=True, order=True)
class Routine:
    """A file of fixed C, with the macros that specialise it and the extension of the instruction set that it uses."""

    file: str
    macros: tuple[str, ...] = ()
    extension: str = ""


@dataclass
class CBlock:
    """Nothing is hoisted out of a `barrier`, because it is safe or right only inside.

    If the block's variable `along` runs along the lanes of vectors, `live` masks off the lanes past its end.
    """

    barrier: bool = False
    along: Var | None = None
    live: str = ""
    variables: dict[Var, str] = field(default_factory=dict)
    known: dict[object, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)


class Writer:
    header, width = "scalar.h", 1

    def __init__(self, kernel: Kernel) -> None:
        self.blocks = [CBlock(barrier=True)]
        self.pointers: dict[Arg, str] = {arg: repr(arg) for arg in kernel.args}
        self.symbols = kernel.symbols
        self.scratch: Size = 0
        self.links: set[Routine] = set()
        self._names: collections.Counter[str] = collections.Counter()
        self.expect(kernel)
        written = {store.arg for store in kernel.stores} | {x.status for x in kernel.nodes if isinstance(x, Checked)}
        for arg in kernel.args:
            kind = ctype(arg.dtype) if arg in written else f"const {ctype(arg.dtype)}"
            self.line(f"{kind} *restrict {arg} = (void *)args[{arg.position}];")
        for position, symbol in enumerate(self.symbols):
            self.bind(symbol, self.define("i64", f"sizes[{position}]", "size"))

    def expect(self, kernel: Kernel) -> None:
        """Notes the kernel's folds, so that those over the same variables can share a loop."""
        self._folds = [node for node in kernel.nodes if isinstance(node, Fold)]

    def text(self) -> str:
        """The statements of the function."""
        return "".join(f"    {line}\n" for line in self.blocks[0].lines)

    def line(self, text: str) -> None:
        self.blocks[-1].lines.append(text)

    def fresh(self, stem: str) -> str:
        self._names[stem] += 1
        return f"{stem}{self._names[stem] - 1}" if stem == "t" else f"{stem}_{self._names[stem] - 1}"

    def define(self, kind: str, expression: str, stem: str = "t") -> str:
        """Declares a C variable in the current block."""
        name = self.fresh(stem)
        declared = f"{kind}{name}" if kind.endswith("*") else f"{kind} {name}"
        self.line(f"{declared} = {expression};")
        return name

    def bind(self, var: Var, name: str) -> None:
        """Gives `var` the value of a C variable, for the rest of the current block."""
        self.blocks[-1].variables[var] = name

    def assume(self, node: Scalar, name: str) -> None:
        """Makes a C variable stand for `node`, for the rest of the current block."""
        self.blocks[-1].known[node] = name

    def variable(self, stem: str, expression: str, limit: Size) -> Var:
        """A new index in range(limit), with the value of a C expression."""
        name = self.define("i64", expression, stem)
        self.bind(var := sym.loop_var(name, limit), name)
        return var

    def reserve(self, stem: str, dtype: DType, count: Size) -> Arg:
        """An array in the thread's scratch memory. Read it only inside a barrier that opens after it is written."""
        arg = Arg(-1 - len(self.pointers), dtype, count)
        self.pointers[arg] = self.reserve_as(stem, f"{ctype(dtype)} ", count * dtype.itemsize)
        return arg

    def reserve_as(self, stem: str, kind: str, size: Size) -> str:
        """A pointer to `size` bytes of scratch memory, which hold elements of the C type `kind`."""
        with self.outermost(frozenset(), through_barriers=True):
            pointer = self.define(f"{kind}*", f"(void *)(scratch + {self.index(self.scratch)})", stem)
        self.scratch = self.scratch + sym.ceildiv(size, 64) * 64
        return pointer

    @contextmanager
    def block(self, header: str = "", barrier: bool = True, closing: str = "") -> Iterator[None]:
        self.blocks.append(CBlock(barrier))
        yield
        inner = self.blocks.pop().lines
        self.blocks[-1].lines += [f"{header} {{".lstrip(), *(f"    {line}" for line in inner), "}" + closing]

    @contextmanager
    def barrier(self) -> Iterator[None]:
        """What is evaluated inside stays below the statements written so far."""
        self.blocks.append(CBlock(barrier=True))
        yield
        inner = self.blocks.pop().lines
        self.blocks[-1].lines += inner

    @contextmanager
    def loop(self, var: Var, start: Size = 0, stop: Size | None = None, step: int = 1) -> Iterator[None]:
        """Runs `var` over its extent, or over a part that is not empty."""
        with ExitStack() as stack:
            if stop is None and not sym.always_le(1, var.extent):
                stack.enter_context(self.block(f"if ({self.index(var.extent)} > 0)"))
            name = self.fresh(re.sub(r"[^a-z]|_\d+$", "", var.name)[:8] or "i")
            first, end = self.index(start), self.index(var.extent if stop is None else stop)
            advance = f"{name}++" if step == 1 else f"{name} += {step}"
            with self.block(f"for (i64 {name} = {first}; {name} < {end}; {advance})", barrier=False):
                self.bind(var, name)
                yield

    @contextmanager
    def loops(self, variables: Iterable[Var]) -> Iterator[None]:
        with ExitStack() as stack:
            for var in variables:
                stack.enter_context(self.loop(var))
            yield

    @contextmanager
    def nest(self, variables: Sequence[Var], along: Var | None, stores: Sequence[Store] = ()) -> Iterator[None]:
        """Scalar code has no lanes for a variable to run `along`."""
        assert along is None
        with self.loops(variables):
            yield

    @contextmanager
    def pieces(self, variables: Sequence[Var], alone: bool = True) -> Iterator[Var]:
        """An outermost loop, which the threads share. Each piece is one point of `variables`.

        A loop that is not `alone` in its kernel takes its pieces off the front of what is left.
        """
        count = "" if alone else self.named(extent(variables))
        limits = "begin; piece < end" if alone else f"imax(begin, 0); piece < imin(end, {count})"
        with self.block(f"for (i64 piece = {limits}; piece++)"):
            self.bind(piece := sym.loop_var("piece", extent(variables)), "piece")
            self.unflatten(variables, piece)
            yield piece
        if not alone:
            self.line(f"begin -= {count}, end -= {count};")

    def unflatten(self, variables: Sequence[Var], flat: Size) -> None:
        for var, at in merged(variables, flat).items():
            self.bind(var, self.named(at))

    @contextmanager
    def outermost(self, variables: frozenset[Var], through_barriers: bool = False) -> Iterator[CBlock]:
        """Makes current the outermost block in which `variables` mean what they mean now."""
        depth = len(self.blocks)
        while depth > 1 and variables.isdisjoint(self.blocks[depth - 1].variables):
            if self.blocks[depth - 1].barrier and not through_barriers:
                break
            depth -= 1
        inner = self.blocks[depth:]
        del self.blocks[depth:]
        yield self.blocks[-1]
        self.blocks += inner

    def recall(self, key: object, variables: frozenset[Var]) -> str | None:
        for block in reversed(self.blocks):
            if key in block.known:
                return block.known[key]
            if not variables.isdisjoint(block.variables):
                break
        return None

    def index(self, size: Size) -> str:
        """An int64 expression."""
        return syntax.polynomial(size, self._atom)

    def named(self, size: Size) -> str:
        """A C variable that holds an index expression."""
        text = self.index(size)
        return text if text.isidentifier() else self.define("i64", text)

    def _atom(self, atom: sym.Atom) -> str:
        if isinstance(atom, Var):
            return next(block.variables[atom] for block in reversed(self.blocks) if atom in block.variables)
        if name := self.recall(atom, atom.vars):
            return name
        with self.outermost(atom.vars) as block:
            if isinstance(atom, Indirect):
                text = self.value(atom.position)
            else:
                assert isinstance(atom, sym.Binary)
                text = syntax.index_operation(atom, self.index(atom.a), self.index(atom.b))
            block.known[atom] = self.define("i64", text)
            return block.known[atom]

    def value(self, root: Scalar) -> str:
        """A C variable or literal that holds `root`."""
        # A stack of our own, because fused chains can be deeper than Python's.
        stack = [root]
        while stack:
            node = stack[-1]
            if self._known(node):
                stack.pop()
            elif not isinstance(node, Fold) and (needed := [x for x in node.children if not self._known(x)]):
                stack += reversed(needed)
            else:
                with self.outermost(node.vars) as block:
                    if isinstance(node, Fold):
                        together = self._siblings(node)
                        block.known.update(zip(together, self.folds(together)))
                    else:
                        block.known[node] = self.compute(node)
        return self._known(root) or ""

    def _known(self, node: Scalar) -> str | None:
        return syntax.literal(node.value, node.dtype) if isinstance(node, Const) else self.recall(node, node.vars)

    def _siblings(self, fold: Fold) -> list[Fold]:
        """`fold`, and the others that can share its loop because they wait for nothing."""

        def ready(other: Fold) -> bool:
            inside = (x for x in body.walk(other.body) if isinstance(x, Fold) and x.vars.isdisjoint(other.over))
            return not self._known(other) and all(map(self._known, inside))

        alike = (x for x in self._folds if x is not fold and x.over == fold.over and x.vars == fold.vars)
        return [fold, *filter(ready, alike)]

    def compute(self, node: Scalar) -> str:
        """Writes one node whose operands are known."""
        if isinstance(node, Index):
            return self.named(node.at)
        if isinstance(node, NonNegative):
            text = f"{self.index(node.at)} >= 0"
        elif isinstance(node, Load):
            text = syntax.widened(self.element(node.arg, node.offset), node.arg.dtype)
            text = text if node.mask is body.TRUE else f"{self.value(node.mask)} ? {text} : 0"
        elif isinstance(node, Checked):
            text = f"checked({self.value(node.args[0])}, {node.code}, {node.status})"
        else:
            assert isinstance(node, Apply), node
            text = syntax.operation(node.fn, node.dtype, [self.value(x) for x in node.args], node.args[-1].dtype)
        return self.define(ctype(node.dtype), text)

    def element(self, arg: Arg, offset: Size) -> str:
        return f"{self.pointers[arg]}[{self.index(offset)}]"

    def address(self, arg: Arg, offset: Size) -> str:
        return self.pointers[arg] if offset == 0 else f"{self.pointers[arg]} + {grouped(self.index(offset))}"

    def folds(self, folds: Sequence[Fold], beside: Sequence[Store] = ()) -> list[str]:
        """Writes one loop that computes folds over the same variables, and makes the stores `beside` them."""
        terms = sym.bounds(extent(folds[0].over))[1]
        totals = [self.accumulator(fold.combine, fold.dtype, terms) for fold in folds]
        with self.loops(folds[0].over):
            for fold, total in zip(folds, totals):
                self.accumulate(total, fold.combine, fold.body)
            for store in beside:
                self.store(store)
        return [self.define(ctype(fold.dtype), total) for fold, total in zip(folds, totals)]

    def fold_beside(self, fold: Fold, store: Store) -> None:
        """Makes `fold` known, from a loop that also makes `store`."""
        self.assume(fold, self.folds([fold], [store])[0])

    def is_scalar(self, node: Scalar) -> bool:
        """Whether `node` has one value here, rather than one for each lane."""
        return True

    def accumulator(self, combine: str, dtype: DType, terms: float) -> str:
        start = syntax.literal(scalar.identity(combine, dtype), dtype)
        return self.define(ctype(kept_as(combine, dtype, terms)), start, combine)

    def accumulate(self, total: str, combine: str, term: Scalar) -> None:
        self.line(f"{total} = {syntax.operation(combine, term.dtype, [total, self.value(term)], term.dtype)};")

    def stores(self, stores: Sequence[Store], variables: Sequence[Var]) -> None:
        """Writes the stores at every point of `variables`."""
        with self.loops(variables):
            self.store_all(stores)

    def store_all(self, stores: Sequence[Store]) -> None:
        for store in stores:
            self.store(store)

    def store(self, store: Store) -> None:
        if store.mask is body.FALSE:
            return
        dtype, value = store.arg.dtype, self.value(store.value)
        target = self.element(store.arg, store.offset)
        with ExitStack() as stack:
            if store.mask is not body.TRUE:
                stack.enter_context(self.block(f"if ({self.value(store.mask)})"))
            if store.combine != "set":
                old = self.define(ctype(dtype.wide), syntax.widened(target, dtype))
                value = syntax.operation(store.combine, dtype.wide, [old, value], dtype.wide)
            self.line(f"{target} = {syntax.narrowed(value, dtype)};")
