"""Recurrent layers: one layer in one direction, over inputs of [time, batch, features].

Each gives its output at every step and its last state. Steps past a sequence's length give zero and keep its state.
`limit` clips what goes into each gate's activation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from truefuse.ir import DType, Value, control
from truefuse.ops.activation import sigmoid
from truefuse.ops.creation import cast, full, positions, widen
from truefuse.ops.elementwise import clip, tanh, where
from truefuse.ops.indexing import gather
from truefuse.ops.linalg import linear, matmul_wide
from truefuse.ops.shape import coerce, expand_dims, flip, select, split, stack, transpose

__all__ = ["CellWeights", "gru", "lstm", "rnn"]

Activation = Callable[[Value], Value]

_LONGEST_UNROLLED = 32
"""A loop cuts the graph into segments, and unrolling costs build time."""


class CellWeights(NamedTuple):
    """[gates * hidden, features] and [gates * hidden, hidden] matrices, and their biases."""

    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None


def rnn(
    x: Value,
    h: Value,
    weights: CellWeights,
    *,
    reverse: bool = False,
    lengths: Value | None = None,
    activation: Activation = tanh,
    limit: float | None = None,
) -> tuple[Value, Value]:
    def step(projected: Value, h: Value) -> list[Value]:
        return [activation(_limited(projected + _project(h, weights.hidden, weights.hidden_bias), limit))]

    outputs, (h,) = _recur(step, 1, x, weights, [h], reverse, lengths)
    return outputs, h


def gru(
    x: Value,
    h: Value,
    weights: CellWeights,
    *,
    reverse: bool = False,
    lengths: Value | None = None,
    activations: Sequence[Activation] = (sigmoid, tanh),
    limit: float | None = None,
    linear_before_reset: bool = True,
) -> tuple[Value, Value]:
    """The gates are in the order reset, update, candidate."""
    gate, squash = activations
    thirds = [h.shape[-1]] * 3

    def step(projected: Value, h: Value) -> list[Value]:
        fed, recalled = (
            split(projected, thirds, -1),
            split(_project(h, weights.hidden, weights.hidden_bias), thirds, -1),
        )
        reset, update = (gate(_limited(a + b, limit)) for a, b in zip(fed[:2], recalled))
        if linear_before_reset:
            memory = reset * recalled[2]
        else:
            bias = None if weights.hidden_bias is None else split(weights.hidden_bias, thirds, 0)[2]
            memory = _project(cast(reset * widen(h), h.dtype), split(weights.hidden, thirds, 0)[2], bias)
        candidate = squash(_limited(fed[2] + memory, limit))
        return [candidate + update * (widen(h) - candidate)]

    outputs, (h,) = _recur(step, 3, x, weights, [h], reverse, lengths)
    return outputs, h


def lstm(
    x: Value,
    h: Value,
    c: Value,
    weights: CellWeights,
    *,
    reverse: bool = False,
    lengths: Value | None = None,
    activations: Sequence[Activation] = (sigmoid, tanh, tanh),
    limit: float | None = None,
    peepholes: Sequence[Value] | None = None,
    coupled: bool = False,
    projection: Value | None = None,
) -> tuple[Value, Value, Value]:
    """The gates are in the order input, forget, candidate, output, and the peepholes input, forget, output.

    With `coupled`, the forget gate is one minus the input gate.
    """
    gate, squash, emit = activations

    def opened(drive: Value, c: Value, peephole: int) -> Value:
        return gate(_limited(drive + widen(peepholes[peephole]) * c if peepholes else drive, limit))

    def step(projected: Value, h: Value, c: Value) -> list[Value]:
        i, f, g, o = split(projected + _project(h, weights.hidden, weights.hidden_bias), [c.shape[-1]] * 4, -1)
        admit = opened(i, widen(c), 0)
        c = (1 - admit if coupled else opened(f, widen(c), 1)) * widen(c) + admit * squash(_limited(g, limit))
        h = opened(o, c, 2) * emit(c)
        return [h if projection is None else linear(cast(h, x.dtype), projection), c]

    outputs, (h, c) = _recur(step, 4, x, weights, [h, c], reverse, lengths)
    return outputs, h, c


def _limited(x: Value, limit: float | None) -> Value:
    return x if limit is None else clip(x, -limit, limit)


def _project(x: Value, weight: Value, bias: Value | None) -> Value:
    product = matmul_wide(x, transpose(weight))
    return product if bias is None else product + widen(bias)


def _recur(
    step: Callable[..., list[Value]],
    gates: int,
    x: Value,
    weights: CellWeights,
    state: Sequence[Value],
    reverse: bool,
    lengths: Value | None,
) -> tuple[Value, Sequence[Value]]:
    (steps, batch, _), width = x.shape, state[-1].shape[1]
    for part in (part for part in weights if part is not None):
        control.assume_equal(part.shape[0], gates * width, f"{part} is not for {gates} gates of width {width}")
    projected = _project(x, weights.input, weights.input_bias)
    state = [coerce(part, (batch, part.shape[1])) for part in state]
    ends = None if lengths is None else expand_dims(cast(coerce(lengths, (batch,)), DType.I64), 1)

    def advance(t: int | Value, row: Value, state: Sequence[Value]) -> tuple[Value, list[Value]]:
        new = [cast(part, x.dtype) for part in step(row, *state)]
        if ends is None:
            return new[0], new
        return where(ends > t, new[0], 0), [where(ends > t, a, b) for a, b in zip(new, state)]

    def trip(done: Value, *state: Value) -> tuple[Value, Sequence[Value], Sequence[Value]]:
        t, frame = (steps - 1) - done if reverse else done, projected.shape[1:]
        output, new = advance(t, gather(projected, [t, positions(frame, 0), positions(frame, 1)]), state)
        return done + 1 < steps, [done + 1, *new], [output]

    if isinstance(steps, int) and 0 < steps <= _LONGEST_UNROLLED:
        rows = []
        for t in range(steps)[:: -1 if reverse else 1]:
            output, state = advance(t, select(projected, 0, t), state)
            rows.append(output)
        return stack(rows[::-1] if reverse else rows), state
    start = full((), 0, DType.I64)
    (_, *state), (outputs,) = control.loop(start < steps, [start, *state], trip)
    outputs = coerce(outputs, (steps, *outputs.shape[1:]))
    return flip(outputs, 0) if reverse else outputs, state
