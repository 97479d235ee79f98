"""Writes vector code. Inside a loop that runs along the lanes, whatever depends on its variable is a vector."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from truefuse.backends.cpu.codegen import lanes, syntax
from truefuse.backends.cpu.codegen.lanes import held_as
from truefuse.backends.cpu.codegen.syntax import ctype
from truefuse.backends.cpu.codegen.vector_folds import write_folds
from truefuse.backends.cpu.codegen.vector_syntax import cast, converted, divided, operation, stored_as
from truefuse.backends.cpu.codegen.writer import CBlock, Writer
from truefuse.backends.cpu.target import Cpu
from truefuse.ir import DType, Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Apply, Arg, Checked, Const, Fold, Index, Indirect, Load, NonNegative, Scalar
from truefuse.schedule.kernel import Kernel, Store

F32, I32, I64, BOOL = DType.F32, DType.I32, DType.I64, DType.BOOL
_LOADS = {1: "vload", 2: "vload_even", -1: "vload_back", -2: "vload_even_back"}
"""By the step from lane to lane."""
_AHEAD_BYTES = 2048


class VectorWriter(Writer):
    header = "vector.h"

    def __init__(self, kernel: Kernel, cpu: Cpu, streams: bool = False) -> None:
        """With `streams`, long runs through large tensors are prefetched."""
        super().__init__(kernel)
        self.cpu, self.width, self.streams = cpu, cpu.lanes, streams
        self.runs: dict[Load, tuple[int, int]] = {}
        """Gathers that come from one wider load for each lane: how many elements that fetches, and which this is."""

    @contextmanager
    def vector_loop(self, var: Var, start: Size = 0, stop: Size | None = None) -> Iterator[None]:
        """Like `loop`, a vector at a time. Its limits are multiples of the width, or else the end of `var`."""
        with self.loop(var, start, stop, self.width):
            self.spread(var)
            yield

    @contextmanager
    def one_vector(self, var: Var, first: Size) -> Iterator[None]:
        with self.block():
            self.bind(var, self.named(first))
            self.spread(var)
            yield

    def spread(self, var: Var) -> None:
        """Makes `var`, which the current block binds to a multiple of the width, run along the lanes."""
        self.blocks[-1].along = var
        if sym.mod(var.extent, self.width) != 0:
            self.blocks[-1].live = self.define("vboolean", f"vfirst({self.index(var.extent - var)})", "live")

    @contextmanager
    def _overlapping_loop(self, var: Var) -> Iterator[None]:
        """The last vector ends where `var` does, and so needs no mask. Some points are visited twice."""
        with self.loop(var, step=self.width):
            self.bind(var, self.define("i64", f"imin({self.index(var)}, {self.index(var.extent - self.width)})"))
            self.blocks[-1].along = var
            yield

    @contextmanager
    def nest(self, variables: Sequence[Var], along: Var | None, stores: Sequence[Store] = ()) -> Iterator[None]:
        """If `stores` are given, they are all that the loops do."""
        with ExitStack() as stack:
            for var in variables:
                if var is along and stores and _may_overlap(stores, var, self.width):
                    stack.enter_context(self._overlapping_loop(var))
                else:
                    stack.enter_context(self.vector_loop(var) if var is along else self.loop(var))
            yield

    def stores(self, stores: Sequence[Store], variables: Sequence[Var]) -> None:
        """Writes the stores at every point of `variables`, along the lanes if that pays and none are in use."""
        free = not any(self._lanes_of(store.vars) for store in stores)
        along = lanes.best_variable(nodes_and_stores(stores), variables, self.width) if free else None
        with self.nest(variables, along, stores):
            self.store_all(stores)

    def store_all(self, stores: Sequence[Store]) -> None:
        """Those that interleave, as the parts of complex numbers and a pixel's colours do, are made together."""
        block = self._lanes_of(frozenset[Var]().union(*(store.vars for store in stores)))
        groups = lanes.interleaved(stores, block.along, self.width) if block and block.along is not None else {}
        for store in stores:
            if not block or store not in groups:
                self.store(store)
            elif store is groups[store][0]:
                self._store_interleaved(groups[store], block.live)

    def _store_interleaved(self, group: Sequence[Store], live: str) -> None:
        arg, count, wide = group[0].arg, len(group), group[0].arg.dtype.wide
        word, kind = wide if wide.itemsize == 4 else I32, stored_as(arg.dtype)
        words = [f"(vf32){converted(self.vector(store.value, wide), wide, word)}" for store in group]
        sources = self.define("vfour", f"{{{{{', '.join(words)}}}}}")
        for part in range(count):
            value = converted(f"(v{word})vinterleaved({sources}, {count}, {part})", word, wide)
            value = f"vnarrow_{arg.dtype}({value})" if arg.dtype.is_half else value
            operands = f"{self.address(arg, group[0].offset + part * self.width)}, {value}"
            mask = f"vinterleaved_live({live}, {count}, {part})"
            self.line(f"vstore_where_{kind}({operands}, {mask});" if live else f"vstore_{kind}({operands});")

    def _lanes_of(self, variables: frozenset[Var]) -> CBlock | None:
        """The block along whose lanes something with these variables varies."""
        for block in reversed(self.blocks):
            if block.along in variables:
                return block
            variables = variables.difference(block.variables)
        return None

    def is_scalar(self, node: Scalar) -> bool:
        return not self._lanes_of(node.vars)

    def vector(self, node: Scalar, dtype: DType | None = None) -> str:
        """`node` in every lane. `dtype` chooses between the two ways to hold an int64."""
        dtype, name = dtype or held_as(node), self.value(node)
        if isinstance(node, Apply) and node.fn == "where" and (held_as(node), dtype) == (I64, I32):
            # Choosing takes half as long after narrowing.
            return operation("where", I32, [self.vector(node.args[0]), *(self.vector(x, I32) for x in node.values)])
        if self.is_scalar(node):
            return f"vsplat_{ctype(dtype)}({name})"
        return name if held_as(node) is dtype else f"CONVERT({name}, v{dtype})"

    def compute(self, node: Scalar) -> str:
        block = self._lanes_of(node.vars)
        if block is None or block.along is None:
            return super().compute(node)
        if isinstance(node, Index):
            text = self._indices(node.at, block.along, held_as(node))
        elif isinstance(node, NonNegative):
            text = self._nonnegative(node.at, block.along)
        elif isinstance(node, Load):
            text = self._load(node, block)
        elif isinstance(node, Checked):
            live = block.live or "vsplat_boolean(1)"
            text = f"vchecked({self.value(node.args[0])}, {live}, {node.code}, {node.status})"
        else:
            assert isinstance(node, Apply)
            text = self._apply(node)
        return self.define(f"v{ctype(held_as(node))}", text)

    def _indices(self, size: Size, var: Var, dtype: DType) -> str:
        """An index expression in every lane."""

        def factor(atom: sym.Atom) -> str:
            if var not in atom.vars:
                return f"({dtype}){self.index(atom)}"
            if isinstance(atom, Indirect):
                return self.vector(atom.position, dtype)
            if isinstance(atom, sym.Binary):
                return converted(*self._index_operation(atom, var), dtype)
            return f"({converted('LANE_IDS', I32, dtype)} + ({dtype}){self.index(var)})"

        varying = lanes.varying_part(size, var)
        uniform = f"vsplat_{dtype}({self.index(size - varying)})"
        if varying == 0:
            return uniform
        text = syntax.polynomial(varying, factor)
        return text if varying == size else f"{text} + {uniform}"

    def _index_operation(self, atom: sym.Binary, var: Var) -> tuple[str, DType]:
        dtype = I32 if lanes.fits_int32(atom) else I64
        if not (name := self.recall((atom, "lanes"), atom.vars)):
            a, b = (self.define(f"v{dtype}", self._indices(x, var, dtype)) for x in atom.operands)
            if not lanes.is_direct_index(atom):
                name = self._by_lane(dtype, syntax.index_operation(atom, f"{a}[lane]", f"{b}[lane]", trusted=False))
            elif isinstance(atom, sym.Min | sym.Max):
                name = self.define("vi32", f"v{type(atom).__name__.lower()}_i32({a}, {b})")
            else:
                name = self.define("vi32", f"(vi32)((vu32){a} {'%' if isinstance(atom, sym.Mod) else '/'} {atom.b})")
            self.blocks[-1].known[atom, "lanes"] = name
        return name, dtype

    def _nonnegative(self, at: Size, var: Var) -> str:
        if lanes.fits_int32(at):
            return f"vle_i32(vsplat_i32(0), {self._indices(at, var, I32)})"
        step = lanes.stride(at, var, self.width)
        if isinstance(step, int) and abs(step) < 2**24:
            return f"vle_i32(vsplat_i32(imax(imin({self.index(-at)}, 1 << 30), -1 << 30)), LANE_IDS * {step})"
        return f"vmask(~CONVERT(({self._indices(at, var, I64)}) >> 63, vi32))"

    def _place(self, access: Load | Store, var: Var) -> tuple[str, str, DType]:
        """An address, and the lanes' offsets from it with their type."""
        step = lanes.stride(access.offset, var, self.width)
        if step is not None and lanes.fits_int32(step * self.width):
            address = self.address(access.arg, access.offset)
            return address, self.define("vi32", f"LANE_IDS * (i32)({self.index(step)})"), I32
        varying = lanes.varying_part(access.offset, var)
        dtype = I32 if lanes.fits_int32(varying) else I64
        at = self.define(f"v{dtype}", self._indices(varying, var, dtype))
        return self.address(access.arg, access.offset - varying), at, dtype

    def _masks(self, mask: Scalar, block: CBlock) -> tuple[str, str]:
        """The part of a mask that all lanes share, and the part that they do not. Either may be empty."""
        shared = body.all_of(x for x in body.conjuncts(mask) if block.along not in x.vars)
        own = body.all_of(x for x in body.conjuncts(mask) if block.along in x.vars)
        each = [] if own is body.TRUE else [self.value(own)]
        if block.live:
            each.append(block.live)
        return "" if shared is body.TRUE else self.value(shared), " & ".join(each)

    def _load(self, load: Load, block: CBlock) -> str:
        assert block.along is not None
        if load in self.runs and (text := self._one_of_run(load, block.along, block.live)):
            return text
        dtype, (shared, each) = load.arg.dtype, self._masks(load.mask, block)
        kind, step = stored_as(dtype), lanes.stride(load.offset, block.along, self.width)
        if isinstance(step, int) and (step == 1 or (step in _LOADS and kind is F32)):
            address, name = self.address(load.arg, load.offset), _LOADS[step]
            self._fetch_ahead(load, step, shared)
            text = f"{name}_where_{kind}({address}, {each})" if each else f"{name}_{kind}({address})"
        elif step is None and (count := lanes.repeats(load, block.along, self.width)):
            text = f"vload_repeated({self.address(load.arg, load.offset)}, {count})"
        elif step == 0 and not each:
            text = f"vsplat_{kind}(*({kind} *)({self.address(load.arg, load.offset)}))"
        elif step is not None and kind is F32 and lanes.fits_int32(step * self.width):
            address = self.address(load.arg, load.offset)
            text = f"vload_spaced({address}, {self.index(step)}, {each or 'vsplat_boolean(1)'})"
        else:
            address, at, width = self._place(load, block.along)
            call = f"vgather_{kind}(" if kind in (F32, I32) and width is I32 else f"GATHER({kind}, "
            text = f"{call}{address}, {at}, {each or 'vsplat_boolean(1)'})"
            if step is None and (kind, width) == (F32, I32) and lanes.is_foreseen(load.offset, block.along):
                text = f"vgather_near({address}, {at}, {each or 'vsplat_boolean(1)'})"
        text = f"{shared} ? {text} : (v{kind}){{0}}" if shared else text
        if dtype is BOOL:
            return f"vne_i32(vfrom_u8({text}), vsplat_i32(0))"
        return f"vwiden_{dtype}({text})" if dtype.is_half else text

    def _one_of_run(self, load: Load, along: Var, live: str) -> str | None:
        (count, which), varying = self.runs[load], lanes.varying_part(load.offset, along)
        start, known = load.offset - which, self.blocks[-1].known
        step = lanes.stride(load.offset, along, self.width)
        if isinstance(step, int) and count <= step < 2**24:
            if not (name := self.recall((load.arg, start), load.vars)):
                at = f"vwhere_i32({live}, LANE_IDS * {step}, vsplat_i32(0))" if live else f"LANE_IDS * {step}"
                call = f"vgather_{count}({self.address(load.arg, start)}, &(places){{{at}}})"
                name = known[load.arg, start] = self.define("vfour", call)
            return f"{name}.at[{which}]"
        if not body.is_indirect(varying) or not lanes.fits_int32(varying) or sym.bounds(varying)[0] < 0:
            return None
        if not (name := self.recall((load.arg, start), load.vars)):
            if not (places := self.recall((varying, "places"), load.vars)):
                at, places = self._indices(varying, along, I32), known.setdefault((varying, "places"), self.fresh("at"))
                self.line(f"PLACES({places}, {f'vwhere_i32({live}, {at}, vsplat_i32(0))' if live else at});")
            call = f"vgather_{count}({self.address(load.arg, start - varying)}, &{places})"
            name = known[load.arg, start] = self.define("vfour", call)
        return f"{name}.at[{which}]"

    def prefetch(self, arg: Arg, offset: Size, condition: str = "") -> None:
        """The element need not exist, because a prefetch cannot fault."""
        text = f"__builtin_prefetch({self.address(arg, offset)}, 0, {4 - self.cpu.prefetch_level});"
        self.line(f"if ({condition}) {text}" if condition else text)

    def _fetch_ahead(self, access: Load | Store, step: Size, condition: str) -> None:
        """The hardware's prefetcher stops at each page, and loses track of a stream among gathers."""
        arg, itemsize = access.arg, access.arg.dtype.itemsize
        if not self.streams or arg.position < 0 or sym.hint(arg.size) * itemsize < self.cpu.uncached_bytes:
            return
        if 0 < sym.hint(step) * itemsize < F32.itemsize:
            # Narrow elements go by slowly enough for the hardware, and each line would be asked for many times.
            return
        run = step
        for var in (var for block in reversed(self.blocks) for var in reversed(block.variables)):
            if not var.is_symbol and sym.coefficient_of(access.offset, var) == run:
                run = run * var.extent
            elif var in sym.variables(access.offset):
                break
        shift = sym.constant_term(access.offset)
        key = (arg, access.offset - shift, (shift * itemsize + 128) // 256)
        if sym.hint(run) * itemsize >= 2 * _AHEAD_BYTES and not self.recall(key, access.vars):
            self.blocks[-1].known[key] = "prefetched"
            for line in range(0, sym.hint(step) * self.width * itemsize, 64):
                self.prefetch(arg, access.offset + (_AHEAD_BYTES + line) // itemsize, condition)

    def store(self, store: Store) -> None:
        block = self._lanes_of(store.vars)
        if block is None or block.along is None or store.mask is body.FALSE:
            return super().store(store)
        if store.combine != "set":
            with self.barrier():
                combined = body.apply(store.combine, Load(store.arg, store.offset, store.mask), store.value)
                return self.store(Store(store.arg, store.offset, combined, store.mask))
        dtype, (shared, each) = store.arg.dtype, self._masks(store.mask, block)
        kind, step = stored_as(dtype), lanes.stride(store.offset, block.along, self.width)
        if step == 0 and each and self.is_scalar(store.value):
            with self.block(f"if ({shared} && vlanes_on({each}))" if shared else f"if (vlanes_on({each}))"):
                return super().store(Store(store.arg, store.offset, store.value))
        value = self.vector(store.value, dtype.wide)
        value = f"vto_u8(-vbits({value}))" if dtype is BOOL else value
        value = f"vnarrow_{dtype}({value})" if dtype.is_half else value
        if step == 1:
            address = self.address(store.arg, store.offset)
            self._fetch_ahead(store, 1, shared)
            text = f"vstore_where_{kind}({address}, {value}, {each})" if each else f"vstore_{kind}({address}, {value})"
        else:
            address, at, width = self._place(store, block.along)
            call = "vscatter_f32" if kind is F32 and width is I32 else "SCATTER"
            text = f"{call}({address}, {at}, {self.define(f'v{kind}', value)}, {each or 'vsplat_boolean(1)'})"
        return self.line(f"if ({shared}) {text};" if shared else f"{text};")

    def _apply(self, node: Apply) -> str:
        fn, source, dtype = node.fn, lanes.working_type(node), held_as(node)
        args = list(node.args)
        if found := _range_check(node):
            return f"vlt_u64((vu64){self.vector(found[0], I64)}, (vu64){self.vector(found[1], I64)})"
        if fn == "where" and _is_positional(args[0]) and self.is_scalar(args[0]):
            return f"{self.value(args[0])} ? {self.vector(args[1], dtype)} : {self.vector(args[2], dtype)}"
        operands = [self.vector(x, BOOL if x.dtype is BOOL else source) for x in args]
        if not lanes.is_direct(node):
            return self._operation_by_lane(fn, dtype, source, operands)
        if fn == "cast":
            return cast(operands[0], source, dtype)
        if fn == "nearest":
            return f"vnearest({operands[0]})"
        if fn == "bitcast":
            return f"(v{dtype}){self.vector(args[0], args[0].dtype)}"
        if fn.startswith(("bitcast_", "round_")):
            half = fn.partition("_")[2]
            bits = f"vnarrow_{half}({operands[0]})" if source.is_float else f"(vu16){operands[0]}"
            return f"vwiden_{half}({bits})" if dtype.is_float else f"(v{dtype}){bits}"
        if fn == "div" and source is F32 and isinstance(args[1], Const) and 2**-20 < abs(args[1].value) < 2**20:
            return divided(operands[0], args[1].value)
        if fn in ("max", "min") and source is F32:
            for position, x in enumerate(args):
                if isinstance(x, Const) and not math.isnan(x.value):
                    return f"{'vabove' if fn == 'max' else 'vbelow'}({operands[position]}, {operands[1 - position]})"
        return converted(operation(fn, source, operands), source, source if dtype is BOOL else dtype)

    def _operation_by_lane(self, fn: str, dtype: DType, source: DType, operands: Sequence[str]) -> str:
        each = [self.define(f"v{source}", operand) + "[lane]" for operand in operands]
        return self._by_lane(dtype, syntax.operation(fn, source, each, source))

    def _by_lane(self, dtype: DType, expression: str) -> str:
        name = self.define(f"v{dtype}", "{0}")
        self.line(f"EACH_LANE {name}[lane] = {expression};")
        return name

    def folds(self, folds: Sequence[Fold], beside: Sequence[Store] = ()) -> list[str]:
        over, outer = folds[0].over, self._lanes_of(folds[0].vars)
        along = None
        if not outer:
            along = lanes.best_variable([*body.walk(*(fold.body for fold in folds)), *beside], over, self.width)
        if not outer and along is None:
            return super().folds(folds, beside)
        return write_folds(self, self.vector, folds, beside, outer.along if outer else None, along)


def _is_positional(condition: Scalar) -> bool:
    """Whether it follows from the position alone, so that a branch on it is well predicted."""
    return not any(isinstance(x, Load) for x in body.walk(condition))


def _range_check(node: Apply) -> tuple[Scalar, Scalar] | None:
    """The int64 and the size of `0 <= x < size`, which is one comparison without a sign."""
    match node.args if node.fn == "and" else None:
        case Apply(fn="le", args=(Const(value=0), x)), Apply(fn="lt", args=(same, size)) if x is same:
            limit = body.as_size(size)
            return (x, size) if held_as(x) is I64 and limit is not None and sym.always_le(0, limit) else None
    return None


def _may_overlap(stores: Sequence[Store], var: Var, width: int) -> bool:
    """Whether `var` ends in part of a vector, and the stores could be made again by one that starts anywhere."""
    if sym.mod(var.extent, width) == 0 or not sym.always_le(width, var.extent):
        return False
    nodes = [x for x in nodes_and_stores(stores) if not isinstance(x, Store)]
    read = {x.arg for x in nodes if isinstance(x, Load)}
    sizes = [*(size for x in nodes for size in x.sizes), *(store.offset for store in stores)]
    is_even = all(lanes.stride(size, var, width) == sym.coefficient_of(size, var) for size in sizes)
    return is_even and all(store.combine == "set" and store.arg not in read for store in stores)


def nodes_and_stores(stores: Iterable[Store]) -> list[Scalar | Store]:
    """The stores, and every node that they need."""
    stores = list(stores)
    positions = (x.position for store in stores for x in sym.atoms(store.offset) if isinstance(x, Indirect))
    return [*body.walk(*(x for store in stores for x in (store.value, store.mask)), *positions), *stores]
