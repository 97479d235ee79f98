"""A bitonic network in which a thread only ever compares keys that it holds.

A round compares the keys whose places differ in one bit. A thread with 32 keys has five such bits in its registers, so
the keys change hands once in five rounds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from truefuse.backends.cuda.codegen.emitter import Term
from truefuse.backends.cuda.codegen.gluon import GluonEmitter

_LANE_BITS = 5


class _Round(NamedTuple):
    """Orders the pairs across a `bit`: falling, but rising where the bit `turn` is set.

    With no `turn`, only the greater of each pair is kept.
    """

    bit: int
    turn: int | None


def greatest(e: GluonEmitter, keys: Term, count: int, warps: int) -> Term:
    """The `count` greatest keys of each row, in falling order. `count` is a power of two."""
    rounds, held = list(_rounds(_bits(keys.shape[1]), _bits(count))), list[int]()
    for position, (bit, turn) in enumerate(rounds):
        if bit not in held:
            room = max(_bits(keys.shape[0] * keys.shape[1] // warps) - _LANE_BITS, 1)
            held = _next_bits(rounds[position:], room)
            keys, places = _handed_out(e, keys, held, room, warps, f"hand{position}")
        low, high = _pairs(e, keys, bit)
        if turn is None:
            shape = keys.shape[0], keys.shape[1] // 2
            keys, held = e.let(f"tl.where({low} < {high}, {high}, {low}).reshape{shape}", shape, "keys"), []
            continue
        swaps = e.let(f"({low} < {high}) != ({_pairs(e, places, bit)[0]} & {1 << turn} != 0)", name="swaps")
        joined = f"tl.join(tl.where({swaps}, {high}, {low}), tl.where({swaps}, {low}, {high}))"
        keys = e.laid_out_like(Term(f"{joined}.permute(0, 1, 3, 2).reshape{keys.shape}", keys.shape), keys)
        keys = e.let(keys.text, keys.shape, "keys")
    return keys


def _rounds(length: int, kept: int) -> Iterator[_Round]:
    """Runs double until they have `kept` bits. From then on, the greater half of two runs becomes one."""
    for size in range(1, length + 1):
        if size > kept:
            yield _Round(kept, None)
        run = min(size, kept)
        yield from (_Round(bit, run) for bit in reversed(range(run)))


def _next_bits(rounds: Sequence[_Round], room: int) -> list[int]:
    """As many as there is `room` for, up to the round that halves the keys."""
    found: dict[int, None] = {}
    for bit, turn in rounds:
        found[bit] = None
        if turn is None or len(found) == room:
            break
    return list(found)


def _handed_out(
    e: GluonEmitter, keys: Term, held: Sequence[int], room: int, warps: int, name: str
) -> tuple[Term, Term]:
    """The keys with the `held` bits in registers, and their places. Where keys are few, threads hold copies."""
    rows, columns = keys.shape
    others = [[0, 1 << bit] for bit in range(_bits(columns)) if bit not in held]
    others += [[1 << bit, 0] for bit in range(_bits(rows))]
    bases = [[0, 1 << bit] for bit in sorted(held)] + others + [[0, 0]] * (_LANE_BITS + _bits(warps))
    registers, lanes, rest = bases[:room], bases[room : room + _LANE_BITS], bases[room + _LANE_BITS :]
    e.linear_layout(name, registers, lanes, rest[: _bits(warps)], keys.shape)
    with e.in_layout(name):
        places = e.let(e.spread(e.lanes(columns, 1, 2), keys.shape), keys.shape, "places")
    return e.let(f"gl.convert_layout({keys}, {name})", keys.shape, "keys"), places


def _pairs(e: GluonEmitter, x: Term, bit: int) -> tuple[str, str]:
    rows, columns = x.shape
    both = e.let(f"tl.split({x}.reshape({rows}, {columns >> bit + 1}, 2, {1 << bit}).permute(0, 1, 3, 2))", name="pair")
    return f"{both}[0]", f"{both}[1]"


def _bits(power: int) -> int:
    return power.bit_length() - 1
