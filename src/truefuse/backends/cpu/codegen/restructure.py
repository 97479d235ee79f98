"""Other ways to write a kernel's loops, which do the same stores."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from truefuse.backends.cpu.codegen.lanes import operations
from truefuse.ir import Size, Var, sym
from truefuse.schedule import body
from truefuse.schedule.body import Apply, NonNegative, Rewriter
from truefuse.schedule.kernel import Loops, extent, merged
from truefuse.schedule.loops import normalized, with_loops

_MOST_REGIONS, _MOST_STRETCHES = 8, 4
_MOST_COPIES = 4
_MOST_UNROLLED_NODES, _MOST_JAMMED_NODES = 600, 24


def regions(kernel: Loops, most: int = _MOST_REGIONS) -> list[Loops]:
    """Cuts the loops where a concatenation changes parts, so that no point computes the parts that it discards."""
    for var, cut in _cuts(kernel) if most > 1 else ():
        halves = [_narrowed(kernel, var, 0, cut), _narrowed(kernel, var, cut, sym.hint(var.extent))]
        before, after = sym.hint(var.extent) * _cost(kernel), cut * _cost(halves[0])
        if after + (sym.hint(var.extent) - cut) * _cost(halves[1]) < 0.8 * before - 8 * sym.hint(var.extent):
            first = regions(halves[0], most - 1)
            return [normalized(region) for region in (*first, *regions(halves[1], most - len(first)))]
    return [kernel]


def stretches(kernel: Loops, most: int = _MOST_STRETCHES) -> list[Loops]:
    """Cuts the last loop where an index turns round, stops or wraps, as at the edges of a padded row."""
    var = kernel.outer[-1]
    offsets = (node.offset for node in kernel.nodes if isinstance(node, body.Load))
    turns = [x for offset in offsets for x in sym.atoms(offset) if isinstance(x, sym.Min | sym.Max | sym.Mod)]
    signs = [x.a - x.b for x in turns] + [x.a for x in turns if isinstance(x, sym.Mod)]
    # The parts of a concatenation are left to `regions`.
    masks = (x for node in kernel.nodes if isinstance(node, body.Load) for x in body.conjuncts(node.mask))
    signs += [] if any(_cuts(kernel)) else [x.at for x in masks if isinstance(x, NonNegative)]
    cut = next(filter(None, (_sign_change(at, var) or _sign_change(-at - 1, var) for at in signs)), 0)
    if not cut or most == 1:
        return [kernel]
    halves = [_narrowed(kernel, var, 0, cut), _narrowed(kernel, var, cut, sym.hint(var.extent))]
    return [
        x for half in halves for x in (stretches(half, most - 1) if len(half.outer) == len(kernel.outer) else [half])
    ]


def variants(kernel: Loops, width: int) -> Iterator[Loops]:
    """The kernel with one short outer loop written out, or with the last one, if it wastes lanes, joined to the next.

    Copies that are written out share work, and their sums overlap in time.
    """
    if len(kernel.outer) > 1 and isinstance(short := kernel.outer[-1].extent, int) and short % width and short < 48:
        both = sym.loop_var("joined", extent(kernel.outer[-2:]))
        yield with_loops(kernel, (*kernel.outer[:-2], both), kernel.inner, merged(kernel.outer[-2:], both))
    for var in kernel.outer:
        count = var.extent
        if isinstance(count, int) and count <= _MOST_COPIES and count * len(kernel.nodes) <= _MOST_UNROLLED_NODES:
            yield written_out(kernel, var)


def jammed(kernel: Loops) -> Loops | None:
    """The last outer loop unrolled into the reductions, if they share a row. Its last point may be visited again."""
    if not kernel.outer or not _shares_rows(kernel, var := kernel.outer[-1]):
        return None
    group, copy = sym.loop_var("group", sym.ceildiv(var.extent, _MOST_COPIES)), sym.loop_var("copy", _MOST_COPIES)
    at = {var: sym.minimum(group * _MOST_COPIES + copy, var.extent - 1)}
    return written_out(with_loops(kernel, (*kernel.outer[:-1], group, copy), kernel.inner, at), copy)


def _shares_rows(kernel: Loops, var: Var) -> bool:
    """Whether a small kernel only reduces rows, and reads one of them again at each of many values of `var`."""
    if len(kernel.nodes) > _MOST_JAMMED_NODES or sym.hint(var.extent) < 4 * _MOST_COPIES:
        return False
    rows = {x for fold in kernel.nodes if isinstance(fold, body.Fold) for x in fold.over}
    only_reduces = all(store.vars.isdisjoint(kernel.inner) and store.combine == "set" for store in kernel.stores)
    loads = (x for x in kernel.nodes if isinstance(x, body.Load))
    return only_reduces and any(var not in x.vars and not rows.isdisjoint(x.vars) for x in loads)


def written_out(kernel: Loops, var: Var) -> Loops:
    copies = (store.rewritten(Rewriter({var: i})) for i in range(sym.hint(var.extent)) for store in kernel.stores)
    outer = tuple(other for other in kernel.outer if other is not var)
    return dataclasses.replace(kernel, stores=tuple(dict.fromkeys(copies)), outer=outer)


def _cuts(kernel: Loops) -> Iterator[tuple[Var, int]]:
    """Values of outer variables at which the condition of a `where` may change."""
    conditions = (node.args[0] for node in kernel.nodes if isinstance(node, Apply) and node.fn == "where")
    for condition in dict.fromkeys(x for x in conditions if isinstance(x, NonNegative)):
        for var in kernel.outer:
            if cut := _sign_change(condition.at, var):
                yield var, cut


def _sign_change(at: Size, var: Var) -> int | None:
    """The value of `var` from which on `at` is no longer negative, whatever the other variables are."""
    step = sym.coefficient_of(at, var)
    if isinstance(step, int) and step > 0 and isinstance(var.extent, int):
        least, most = sym.bounds(at - step * var)
        if most - least < step and 0 < (cut := -(int(least) // step)) < var.extent:
            return cut
    return None


def _narrowed(kernel: Loops, var: Var, start: int, stop: int) -> Loops:
    part = sym.loop_var(var.name, stop - start)
    if part.extent == 1:
        return with_loops(kernel, tuple(x for x in kernel.outer if x is not var), kernel.inner, {var: start})
    return with_loops(kernel, tuple(part if x is var else x for x in kernel.outer), kernel.inner, {var: start + part})


def _cost(kernel: Loops) -> int:
    def each(node: body.Scalar) -> int:
        if not isinstance(node, body.Load):
            return operations(node)
        # Only 32-bit lanes have quick masked loads on every target.
        return 4 if node.mask is body.TRUE or node.arg.dtype.itemsize == 4 else 12

    return sum(map(each, kernel.nodes))
