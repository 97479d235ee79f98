"""Loop nests: which order of the loops is cheapest, how the threads share them, and what happens at one point."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from truefuse.backends.cpu.codegen import lanes, neighbours, restructure
from truefuse.backends.cpu.codegen.vectors import VectorWriter, nodes_and_stores
from truefuse.backends.cpu.codegen.writer import Writer
from truefuse.backends.cpu.target import Cpu
from truefuse.engine.cpu.runtime import CACHE_LINE
from truefuse.ir import Size, Var, scalar, sym
from truefuse.schedule import body
from truefuse.schedule.body import Arg, Fold, Load, Rewriter, Scalar
from truefuse.schedule.kernel import Loops, Store, Vars, extent, position, typical_step

_PIECE_COST = 4000
"""About a microsecond: long enough to hide finding the piece, and short enough to keep the threads level."""

_PARTIAL_STORE = 16
"""The cost of storing part of a vector without AVX-512."""

_LONGEST_KEPT_ROW = 1 << 16


@dataclass(frozen=True)
class Nest:
    """The order of the outer loops, which of them runs along the lanes, and what the whole kernel then costs."""

    order: Vars
    along: Var | None
    cost: float


def cheapest_form(kernel: Loops, cpu: Cpu) -> tuple[Loops, Nest]:
    """The kernel with its gathers paired, and perhaps a loop unrolled or joined, and the nest that runs it."""
    kernel = neighbours.paired(kernel)
    forms = [(form, _best_nest(form, cpu)) for form in (kernel, *restructure.variants(kernel, cpu.lanes))]
    if forms[0][1].along is None and (form := restructure.jammed(kernel)):
        forms.append((form, _best_nest(form, cpu)))
    # Unrolling takes longer to compile, so it must gain something.
    return min(forms, key=lambda pair: pair[1].cost * (1 if pair[0] is kernel else 1.15))


def write_point(writer: Writer, kernel: Loops) -> None:
    """Everything that happens at one point of the outer loops."""
    rows = [store for store in kernel.stores if not store.vars.isdisjoint(kernel.inner)]
    kept: dict[Scalar, Scalar] = {}
    for node in kernel.nodes:
        if isinstance(node, Fold) and node.over == kernel.inner:
            if writer.is_scalar(node) and _is_worth_keeping(node, rows):
                row = Load(writer.reserve("row", node.dtype, extent(node.over)), position(node.over), body.TRUE)
                writer.fold_beside(node, Store(row.arg, row.offset, node.body))
                kept[node.body] = row
            writer.value(node)
    writer.store_all([store for store in kernel.stores if store not in rows])
    if rows:
        with writer.barrier() if kept else nullcontext():
            writer.stores([store.rewritten(_Keeping(kept)) for store in rows], kernel.inner)


def _is_worth_keeping(fold: Fold, stores: Sequence[Store]) -> bool:
    """Whether the stores need a fold's terms again, as a softmax's do, and would do better to read them back."""
    is_expensive = lanes.operations(fold.body) >= scalar.TRANSCENDENTAL and fold.body.vars.issuperset(fold.over)
    if not is_expensive or sym.hint(extent(fold.over)) > _LONGEST_KEPT_ROW:
        return False
    without = _Keeping({fold.body: Load(Arg(-1, fold.dtype, 1), 0, body.TRUE)})
    return any(without(store.value) is not store.value for store in stores)


class _Keeping(Rewriter):
    """Replaces nodes, other than inside the folds that computed them."""

    def __init__(self, kept: dict[Scalar, Scalar]) -> None:
        super().__init__(visit=(lambda x: kept.get(x, x)) if kept else None)

    def __call__(self, x: Scalar) -> Scalar:
        return x if isinstance(x, Fold) else super().__call__(x)


def _best_nest(kernel: Loops, cpu: Cpu) -> Nest:
    """Tries each outer loop along the lanes, and each as the innermost: what does not depend on that is hoisted."""
    items = nodes_and_stores(kernel.stores)
    rows = {node.over for node in items if isinstance(node, Fold)} | {kernel.inner}
    own: dict[Var, Var | None] = {}
    for over in rows:
        own |= dict.fromkeys(over, lanes.best_variable(items, over, cpu.lanes))
    needs = _needed_loops(items)
    nests, fours = [], {load for load, (count, _) in neighbours.runs(kernel).items() if count == 4}
    for along in (*reversed(kernel.outer), None):
        shared = set() if along is None else _shared_accesses(kernel, fours, along, cpu.lanes)
        for last in reversed(kernel.outer):
            order = (*(var for var in kernel.outer if var is not last), last)
            total = sum(_total_cost(item, needs[item], order, along, own, cpu, item in shared) for item in items)
            total += sum(_latency(over, order, along, own, cpu.lanes) for over in rows if over)
            # The scheduler's order suits the memory system in ways that this estimate does not see.
            nests.append(Nest(order, along, total * (1 if order == kernel.outer else 1.25)))
    return min(nests, key=lambda nest: nest.cost, default=Nest((), None, 0))


def _needed_loops(items: Sequence[Scalar | Store]) -> dict[Scalar | Store, frozenset[Var]]:
    """The variables whose loops each item stands in. What varies within a fold cannot be hoisted out of that."""
    around: dict[Var, frozenset[Var]] = {}
    for fold in (item for item in items if isinstance(item, Fold)):
        around |= {var: around.get(var, frozenset()) | fold.vars for var in fold.over}
    return {item: item.vars.union(*(around.get(var, ()) for var in item.vars)) for item in items}


def _shared_accesses(kernel: Loops, fours: set[Load], along: Var, width: int) -> set[Load | Store]:
    """Those that are made together and shuffled. Interleaved stores are no reason to take on slow gathers."""
    shared: set[Load | Store] = {load for load in fours if typical_step(load.offset, along) >= 4}
    others = (x for x in kernel.nodes if isinstance(x, Load) and x not in shared)
    if all(lanes.cost(load, along, width) <= 3 for load in others):
        shared.update(lanes.interleaved(kernel.stores, along, width))
    return shared


def _total_cost(
    item: Scalar | Store,
    needs: frozenset[Var],
    order: Vars,
    along: Var | None,
    own: dict[Var, Var | None],
    cpu: Cpu,
    is_shared: bool,
) -> float:
    """What one node or store costs over the whole kernel. `own` has the lanes that inner loops would choose."""
    width = cpu.lanes
    depth = max((position + 1 for position, var in enumerate(order) if var in needs), default=0)
    inner = [var for var in own if var in item.vars]
    if along not in item.vars and inner and along not in order[:depth]:
        along = own[inner[-1]]
    repeats = math.prod(lanes.trips(var, along, width) for var in (*order[:depth], *inner))
    each = lanes.cost(item, along, width)
    if isinstance(item, Store) and along is not None and along in item.vars and sym.hint(along.extent) < width < 16:
        each += _PARTIAL_STORE
    if isinstance(item, Load | Store) and depth and sym.hint(item.arg.size) * item.arg.dtype.itemsize > cpu.l1_bytes:
        each += _miss_cost(item, (*order[:depth], *inner), along, cpu)
    return repeats * each / (4 if is_shared else 1)


def _latency(over: Vars, order: Vars, along: Var | None, own: dict[Var, Var | None], width: int) -> float:
    """What a loop of folds costs beyond its operations: each step waits for the one before."""
    along = own[over[-1]] if along is None else along
    return 4 * math.prod(lanes.trips(var, along, width) for var in (*order, *over))


def _miss_cost(access: Load | Store, loops: Sequence[Var], along: Var | None, cpu: Cpu) -> float:
    """The cost of the cache lines that one access brings in, unless a recent one or the prefetcher did."""
    width = cpu.lanes
    steps = {var: typical_step(access.offset, var) * access.arg.dtype.itemsize for var in loops}
    lines = min(width * steps[along] / CACHE_LINE, width) if along in steps and along is not None else 0
    reach = 1
    for var in reversed(loops):
        step = steps[var] * (width if var is along else 1)
        if step < CACHE_LINE or (step <= 2 * CACHE_LINE and lines <= 2):
            return 0 if reach <= cpu.prefetched_streams else 2
        if (reach := reach * lanes.trips(var, along, width)) > 4 * cpu.prefetched_streams:
            break
    return 4 * max(lines, 1) if not math.isinf(max(steps.values())) else 0


@contextmanager
def shared_loops(writer: Writer, nest: Nest, alone: bool, stores: Sequence[Store] = ()) -> Iterator[Size]:
    """Opens the outer loops. A piece is a stretch of one of them, with all of those inside it.

    If `stores` are given, they are all that the loops do.
    """
    order, along, width = nest.order, nest.along, writer.width
    if not order:
        with writer.pieces((), alone):
            yield 1
        return
    split, cost = len(order) - 1, max(nest.cost / math.prod(lanes.trips(var, along, width) for var in order), 1)
    while split and sym.is_static(order[split].extent) and cost * lanes.trips(order[split], along, width) < _PIECE_COST:
        split, cost = split - 1, cost * lanes.trips(order[split], along, width)
    cut, trips = order[split], lanes.trips(order[split], along, width)
    length = math.ceil(_PIECE_COST / cost)
    if sym.is_static(cut.extent):
        length = math.ceil(trips / max(trips // length, 1))
    lengths = [width if var is along else 1 for var in order[: split + 1]]
    lengths[-1] *= length
    counters = [sym.loop_var(f"part{i}", sym.ceildiv(var.extent, n)) for i, (var, n) in enumerate(zip(order, lengths))]
    with writer.pieces(counters, alone):
        for var, counter, n in zip(order[:split], counters, lengths):
            writer.bind(var, writer.named(counter * n))
            if var is along and isinstance(writer, VectorWriter):
                writer.spread(var)
        start = counters[-1] * lengths[-1]
        loop = writer.vector_loop if cut is along and isinstance(writer, VectorWriter) else writer.loop
        stop = sym.minimum(start + lengths[-1], cut.extent)
        with loop(cut, start, stop), writer.nest(order[split + 1 :], along, stores):
            yield extent(counters)
