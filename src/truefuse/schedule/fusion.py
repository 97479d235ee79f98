"""Groups the roots into kernels, in one topological pass.

A root joins an earlier group when its position follows one-to-one from a position that the group is already at, and
when it then reads the group's other members only at the positions where those are held.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Sequence

from truefuse.ir import DType, Node, Op, Shape, Value, sym
from truefuse.ir.interpreter import failure_message
from truefuse.ir.primitives import operand_index, result_index
from truefuse.schedule import body
from truefuse.schedule.body import Fold, Rewriter, Scalar
from truefuse.schedule.constants import is_broadcast
from truefuse.schedule.gates import Gates, slice_start
from truefuse.schedule.group import Group, Write, anchor_group, loops_group
from truefuse.schedule.growing import Extension, find_extensions, homes_of
from truefuse.schedule.kernel import Contraction, Loops, extent, operations
from truefuse.schedule.lowering import NotFusible, Read, part_starts, rounded
from truefuse.schedule.roots import ANCHORS, MOST_INLINED_PARTS, ONE_TO_ONE, Roots

_MOST_WORK = 800
_MOST_SIBLING_WORK = 400
_MOST_EPILOGUE_WORK = 160
_MOST_COPIED_WORK = 24
_MOST_PLACEMENTS = 2
_MOST_HOST_POINTS = 1 << 18

Attempt = Callable[[Group, Shape], Scalar]


def fuse(
    nodes: Sequence[Node],
    stored: Collection[Value],
    outputs: Sequence[Value],
    gates: Gates,
    piggyback_scalars: bool,
    checks: list[str],
) -> tuple[list[Group], dict[Value, Value]]:
    """The groups in an order that can run, each with its writes, and for values that lie at the start of another, that.

    The messages of checks are added to `checks`.
    """
    roots = Roots(nodes, outputs, gates)
    fuser = _Fuser(roots, {*stored, *roots.values}, checks, find_extensions(nodes, roots.values, outputs))
    given = set(stored)
    scalars = [value for value in outputs if piggyback_scalars and _is_lone_scalar(value, given, roots)]
    for position, node in enumerate(nodes):
        if not node.outputs or (node.output in roots.values and node.output not in scalars):
            fuser.add(node, position)
    for value in scalars:
        fuser.piggyback(value, len(nodes) - 1)
    return fuser.finish(outputs), fuser.homes


class _Fuser:
    def __init__(self, roots: Roots, stored: set[Value], checks: list[str], extensions: dict[Value, Extension]) -> None:
        self.roots, self.stored, self.checks = roots, stored, checks
        self.extensions, self.homes = extensions, homes_of(extensions)
        self.position = 0
        self.groups: list[Group] = []
        self.writers: dict[Value, list[Group]] = defaultdict(list)
        self.visits: dict[Value, dict[Group, Shape]] = defaultdict(dict)
        self.placements: dict[Value, int] = defaultdict(int)
        self.seen: dict[Group, set[Scalar]] = defaultdict(set)

    def add(self, node: Node, position: int) -> None:
        self.position = position
        if node.op is Op.CHECK:
            self._check(node)
        elif node.op is Op.CONCAT:
            self._concat(node)
        elif node.op is Op.SCATTER:
            self._scatter(node)
        elif node.op is Op.REDUCE and node not in self.roots.private:
            self._row_reduction(node)
        elif node.op in ANCHORS:
            group = anchor_group(node, self.stored, len(self.roots.gates.get(node, [node])))
            self._commit(group, *group.kernel.hooks.values())
            self._admit(group, node.output, *group.lowering.members[node.output])
        else:
            value = node.output
            group, at, result = self._place(value, lambda group, at: group.lowering.compute(value, at))
            self._admit(group, value, at, result)

    def piggyback(self, value: Value, position: int) -> None:
        """Leaves a scalar to a small kernel that is sure to run, where storing it again and again costs little."""
        # The copy that starts a scatter must stay alone, so that an update in place can drop it.
        unwritten = (x for x in reversed(self.groups) if x.is_open and not x.writes)
        hosts = (x for x in unwritten if isinstance(x.kernel, Loops | Contraction))
        host = next((x for x in hosts if sym.in_range(extent(x.order) - 1, _MOST_HOST_POINTS)), None)
        if host is None:
            self.add(value.node, position)
        else:
            self._admit(host, value, (), host.lowering.compute(value, ()))

    def finish(self, outputs: Sequence[Value]) -> list[Group]:
        """Stores the members that something else reads, and drops groups that store nothing."""
        wanted, kept = set(outputs), []
        for group in reversed(self._ordered()):
            held = [Write(value, *member) for value, member in group.lowering.members.items()]
            group.writes = [write for write in held + group.writes if write.target in wanted or write.target is None]
            if gates := [Rewriter(gate) for gate in group.lowering.gates]:
                group.writes = list(dict.fromkeys(write.rewritten(gate) for write in group.writes for gate in gates))
            if group.writes:
                kept.append(group)
                wanted.update(self.homes.get(read.value, read.value) for read in group.reads())
        return kept[::-1]

    def _row_reduction(self, node: Node) -> None:
        (x,), axes = node.inputs, node["axes"]

        def as_rows(group: Group, at: Shape) -> Loops:
            """The group's kernel with the reduced axes as its inner loops."""
            reduced = sym.variables(*(at[axis] for axis in axes))
            kept = sym.variables(*(i for axis, i in enumerate(at) if axis not in axes))
            outer, inner = (tuple(var for var in group.order if var in side) for side in (kept, reduced))
            whole = len(outer) + len(inner) == len(group.order) and set(outer).isdisjoint(inner)
            if not isinstance(group.kernel, Loops) or not whole or group.kernel.inner not in ((), inner):
                raise NotFusible
            return dataclasses.replace(group.kernel, outer=outer, inner=inner)

        def attempt(group: Group, at: Shape) -> Scalar:
            return rounded(Fold(node["combine"], as_rows(group, at).inner, group.lowering.read(x, at)), x.dtype)

        group, at, result = self._place(x, attempt)
        group.kernel = as_rows(group, at)
        group.lowering.credit(node)
        self._admit(group, node.output, tuple(0 if axis in axes else i for axis, i in enumerate(at)), result)

    def _check(self, node: Node) -> None:
        (condition,) = node.inputs
        group, _, holds = self._place(condition, lambda group, at: group.lowering.read(condition, at))
        group.lowering.credit(node)
        if holds is not body.TRUE:
            self.checks.append(failure_message(node))
            group.writes.append(Write(None, (), body.const(len(self.checks), DType.I32), body.apply("not", holds)))

    def _concat(self, node: Node) -> None:
        """Each part is written in place by the kernel that makes it, and one more kernel copies in the others."""
        axis, starts, value = node["axis"], part_starts(node), self.homes.get(node.output, node.output)
        left: list[int] = []
        shared: dict[Shape, tuple[Group, Shape]] = {}
        earlier, done = self.extensions.get(node.output, (node.output, 0))
        if done:
            self.writers[node.output] += self.writers[earlier]

        def write(position: int, group: Group, at: Shape, result: Scalar) -> None:
            shifted = (*at[:axis], at[axis] + starts[position], *at[axis + 1 :])
            self._write(group, node, Write(value, shifted, result))

        for position, part in list(enumerate(node.inputs))[done:]:
            if placed := self._in_place(part) or (self._is_costly(part) and self._own_kernel_for(part, shared)):
                write(position, *placed)
            else:
                left.append(position)
        while left and all(node.inputs[position].shape in shared for position in left):
            write(position := left.pop(0), *self._own_kernel_for(node.inputs[position], shared))
        for first in range(0, len(left), MOST_INLINED_PARTS):
            parts = left[first : first + MOST_INLINED_PARTS]
            begin, end = starts[parts[0]], starts[parts[-1] + 1]
            group, at = loops_group((*value.shape[:axis], end - begin, *value.shape[axis + 1 :]), self.stored)
            at = (*at[:axis], at[axis] + begin, *at[axis + 1 :])
            gaps = (range(a + 1, b) for a, b in itertools.pairwise(parts) if b > a + 1)
            inside = (body.inside([at[axis] - starts[gap[0]]], [starts[gap.stop] - starts[gap[0]]]) for gap in gaps)
            result = group.lowering.joined(node, parts, at)
            self._commit(group, result)
            group.is_open = False
            self._write(group, node, Write(value, at, result, body.all_of(body.apply("not", x) for x in inside)))

    def _scatter(self, node: Node) -> None:
        x, updates, *indices = node.inputs
        base, at, result = self._in_place(x) or self._start(x, lambda group, at: group.lowering.read(x, at))
        self._write(base, node, Write(node.output, at, result))
        group, at = loops_group(updates.shape, self.stored, collides=True)
        target, inside, _ = group.lowering.positions(x, indices, at, guarded=False)
        update = group.lowering.read(updates, at)
        self._commit(group, update, inside, *map(body.index, target))
        group.is_open = False
        self._link(base, group)
        self._write(group, node, Write(node.output, target, update, inside, node["combine"]))

    def _in_place(self, part: Value) -> tuple[Group, Shape, Scalar] | None:
        # Each placement is one more store for the producer, and brings the target to life earlier.
        self.placements[part] += 1
        if self.placements[part] > _MOST_PLACEMENTS:
            return None
        return self._join(part, lambda group, at: group.lowering.read(part, at))

    def _is_costly(self, part: Value) -> bool:
        """The copying kernel works out each of its parts at every position, so expensive ones get their own."""
        group, at = loops_group(part.shape, self.stored)
        return operations(body.walk(group.lowering.read(part, at))) > _MOST_COPIED_WORK

    def _own_kernel_for(self, part: Value, shared: dict[Shape, tuple[Group, Shape]]) -> tuple[Group, Shape, Scalar]:
        """Parts of one shape share it while it has room."""
        fresh, origin = loops_group(part.shape, self.stored)
        group, at = shared.get(part.shape, (fresh, origin))
        if group is not fresh and not self._fits(group, group.lowering.read(part, at)):
            group, at = fresh, origin
        shared[part.shape] = group, at
        self._commit(group, result := group.lowering.read(part, at))
        return group, at, result

    def _write(self, group: Group, node: Node, write: Write) -> None:
        group.writes.append(write)
        group.lowering.credit(node)
        self.writers[node.output].append(group)

    def _place(self, value: Value, attempt: Attempt) -> tuple[Group, Shape, Scalar]:
        group, at, result = self._join(value, attempt) or self._start(value, attempt)
        if isinstance(group.kernel, Loops):
            for leaf, position in self._leaves(value, at):
                self.visits[leaf].setdefault(group, position)
        return group, at, result

    def _start(self, value: Value, attempt: Attempt) -> tuple[Group, Shape, Scalar]:
        group, at = loops_group(value.shape, self.stored)
        result = attempt(group, at)
        self._commit(group, result)
        return group, at, result

    def _join(self, value: Value, attempt: Attempt) -> tuple[Group, Shape, Scalar] | None:
        candidates = self._candidates(value, {})
        for group in sorted(candidates, key=lambda group: -group.position):
            credited = dict(group.lowering.sources)
            try:
                result = attempt(group, candidates[group])
                if self._fits(group, result):
                    self._commit(group, result)
                    return group, candidates[group], result
            except NotFusible:
                pass
            group.lowering.sources = credited
        return None

    def _candidates(self, value: Value, done: dict[Value, dict[Group, Shape]]) -> dict[Group, Shape]:
        """The groups that pass over `value` or its one-to-one operands, and the position in `value` that each is at."""
        if value not in done:
            done[value] = dict(list(self.visits[value].items())[-4:])
            is_inlined = value not in self.stored or len(done) == 1
            if value.node.op in ONE_TO_ONE and is_inlined and value not in self.writers:
                for operand in value.node.inputs:
                    for group, at in self._candidates(operand, done).items():
                        if group not in done[value]:
                            done[value][group] = result_index(value.node, at)
            elif value.node.op is Op.GATHER and is_inlined and value not in self.writers:
                # The kernel that checks its indices passes over them anyway.
                for index in value.node.inputs[1:]:
                    done[value].update(x for x in self._candidates(index, done).items() if _only_checks(x[0]))
            elif value in self.roots.gate_views and value not in self.writers:
                for group, at in self._candidates(value.node.inputs[0], done).items():
                    done[value].update((group, within) for within in _within_gate(value, group, at))
        return done[value]

    def _leaves(self, value: Value, at: Shape) -> Iterator[tuple[Value, Shape]]:
        """The stored or rearranged values that `value` reads one-to-one, and where."""
        pending, seen = [(value, at)], {value}
        while pending:
            current, at = pending.pop()
            is_new_root = current is value and current in self.roots.values and current not in self.writers
            if current in self.stored and not is_new_root:
                yield current, at
            elif current.node.op in ONE_TO_ONE:
                pending += ((x, operand_index(current.node, at)) for x in current.node.inputs if x not in seen)
                seen.update(current.node.inputs)
            elif current.node.inputs and not is_broadcast(current.node):
                yield current, at

    def _fits(self, group: Group, result: Scalar) -> bool:
        seen = self.seen[group]
        fresh = body.walk(result, skip=seen)
        if not group.is_open or len(seen) + len(fresh) > _MOST_WORK:
            return False
        suits_an_epilogue = len(seen) + len(fresh) <= _MOST_EPILOGUE_WORK and not any(
            isinstance(x, Fold) for x in fresh
        )
        if not isinstance(group.kernel, Loops) and not suits_an_epilogue:
            return False
        held = {member for _, member in group.lowering.members.values()}
        held |= {body.substitute(member, gate) for member in held for gate in group.lowering.gates}
        held = held or {x for x in seen if isinstance(x, body.Apply)}
        is_sibling = result not in held and all(held.isdisjoint(x.children) for x in fresh)
        # A mere sibling is no reason to hold up a kernel that others wait for, or to take the room of what follows.
        if is_sibling and (group.feeds or len(seen) > _MOST_SIBLING_WORK):
            return False
        sources = {writer for x in fresh if isinstance(x, Read) for writer in self.writers.get(x.value, ())}
        return not self._reaches(group, sources)

    @staticmethod
    def _reaches(start: Group, goals: set[Group]) -> bool:
        pending, seen = [start], {start}
        while goals and pending:
            if (group := pending.pop()) in goals:
                return True
            pending += (later for later in group.feeds if later not in seen)
            seen.update(group.feeds)
        return False

    def _commit(self, group: Group, *results: Scalar) -> None:
        if group not in self.seen:
            self.groups.append(group)
            group.position = self.position
        fresh = body.walk(*results, skip=self.seen[group])
        self.seen[group].update(fresh)
        for read in (x for x in fresh if isinstance(x, Read)):
            for writer in self.writers.get(read.value, ()):
                self._link(writer, group)

    def _admit(self, group: Group, value: Value, at: Shape, result: Scalar) -> None:
        group.lowering.members[value] = at, result
        self.seen[group].update(body.walk(result, skip=self.seen[group]))
        self.writers[value].append(group)
        self.visits[value][group] = at

    @staticmethod
    def _link(earlier: Group, later: Group) -> None:
        earlier.feeds[later] = later.needs[earlier] = None

    def _ordered(self) -> list[Group]:
        """Topological, and otherwise in the order in which the groups were begun."""
        number = {group: i for i, group in enumerate(self.groups)}
        waiting = {group: len(group.needs) for group in self.groups}
        ready, order = [number[group] for group in self.groups if not group.needs], []
        while ready:
            order.append(self.groups[heapq.heappop(ready)])
            for later in order[-1].feeds:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, number[later])
        assert len(order) == len(self.groups), "fusion made a cycle"
        return order


def _only_checks(group: Group) -> bool:
    return not group.lowering.members and all(write.target is None for write in group.writes)


def _is_lone_scalar(output: Value, given: Container[Value], roots: Roots) -> bool:
    """Whether an output that nothing reads is plain arithmetic on scalars in memory, as a loop's counter is."""
    pending, seen = [output], {output}
    while pending:
        value = pending.pop()
        if value in given and value is not output:
            continue
        is_inlined = value is output or value not in roots.values
        if value.shape or value.node.op not in (Op.ELEMENTWISE, Op.FULL) or not is_inlined:
            return False
        pending += (x for x in value.node.inputs if x not in seen)
        seen.update(value.node.inputs)
    return True


def _within_gate(view: Value, group: Group, at: Shape) -> Iterator[Shape]:
    """The position in the view of a gate, if the group holds that gate while it is at `at` in the whole."""
    for gate in group.lowering.gates:
        within = tuple(sym.substitute(i, gate) - start for i, start in zip(at, slice_start(view.node) or ()))
        if not gate.keys().isdisjoint(sym.variables(*at)) and body.inside(within, view.shape) is body.TRUE:
            yield within
