"""The entry points that begin a call and that choose each token. They run on the device, so no step needs the host."""

from __future__ import annotations

import math
from collections.abc import Mapping

from truefuse import ops
from truefuse.generation.state import FREE, Count, Extents, Rate, Role, next_of
from truefuse.ir import DType, Graph, Tracer, Value, primitives

_GPU_ROWS = 16
"""A GPU's samplers are tuned for so many. Their blocks are then large enough for more, and still many for one."""


def start_graph(extents: Extents, vocabulary: int) -> Graph:
    """Takes the prompts and the settings of a call, and makes state of them."""
    rows = (extents.batch(), extents.capacity)
    with Tracer() as tracer:
        tokens, mask = tracer.input("prompt", DType.I64, rows), tracer.input("prompt_mask", DType.BOOL, rows)
        roles = tracer.input("token_roles", DType.U8, (vocabulary,))
        counts = tracer.input("given_counts", DType.I64, (len(Count),))
        rates = tracer.input("given_rates", DType.F32, (len(Rate),))
        # As in transformers, padding is at position 0, and new tokens count on from the prompt's last column.
        counted = ops.where(mask, ops.cumsum(ops.cast(mask, DType.I64), 1) - 1, 0)
        column, last = ops.positions(rows, 1), _at(counts, Count.PROMPT_LENGTH) - 1
        onward = ops.gather(counted, [ops.positions(rows, 0), last]) + column - last
        positions, finished = ops.where(column > last, onward, counted), ops.zeros(rows[:1], DType.BOOL)
        given = {"tokens": tokens, "mask": mask, "roles": roles, "counts": counts, "rates": rates}
        return _finish(tracer, {**given, "positions": positions, "finished": finished})


def penalty_graph(extents: Extents, vocabulary: int, on_gpu: bool) -> Graph:
    """Makes the tokens up to `column` less likely. One that was seen twice is written twice, with the same number."""
    rows = (batch := extents.batch(typical=_GPU_ROWS if on_gpu else 1), extents.capacity)
    with Tracer() as tracer:
        logits = tracer.input("logits", DType.F32, (batch, vocabulary))
        tokens, mask = tracer.input("tokens", DType.I64, rows), tracer.input("mask", DType.BOOL, rows)
        column, rates = tracer.input("column", DType.I64, (1,)), tracer.input("rates", DType.F32, (len(Rate),))
        places = [ops.positions(rows, 0), ops.where(mask & (ops.positions(rows, 1) <= column), tokens, FREE)]
        old, penalty = ops.gather(logits, places), _at(rates, Rate.REPETITION_PENALTY)
        new = ops.where(old < 0, old * penalty, old / penalty)
        return _finish(tracer, {"logits": primitives.scatter(logits, places, new)})


def sampler_graph(extents: Extents, vocabulary: int, on_gpu: bool, candidates: int) -> Graph:
    """Puts a token in the column after `column`, drawn from the best `candidates`. With one, it is greedy search."""
    rows = (batch := extents.batch(typical=_GPU_ROWS if on_gpu else 1), extents.capacity)
    with Tracer() as tracer:
        logits = tracer.input("logits", DType.F32, (batch, vocabulary))
        tokens = tracer.input("tokens", DType.I64, rows)
        column, finished = tracer.input("column", DType.I64, (1,)) + 1, tracer.input("finished", DType.BOOL, (batch,))
        roles = tracer.input("roles", DType.U8, (vocabulary,))
        counts, rates = tracer.input("counts", DType.I64, (len(Count),)), tracer.input("rates", DType.F32, (len(Rate),))
        scores = ops.where(_is_banned(roles, counts, column), -math.inf, logits)
        if candidates == 1:
            # A CPU is slower at one pass over 64-bit integers than at two over floats.
            token = _best(scores) if on_gpu else ops.argmax(scores, -1)
        else:
            tracer.seed = _at(counts, Count.SEED) + _at(column, 0) * (1 << 32)
            token = _drawn(scores, candidates, _at(counts, Count.TOP_K), rates)
        forced = ops.gather(tokens, [ops.arange(batch), column])
        token = ops.where(finished, _at(counts, Count.PAD_TOKEN), ops.where(forced < 0, token, forced))
        tokens = ops.where(ops.equal(ops.positions(rows, 1), column), ops.expand_dims(token, 1), tokens)
        finished |= _has(ops.gather(roles, [token], 0), Role.END)
        return _finish(tracer, {"tokens": tokens, "column": column, "finished": finished})


def _best(scores: Value) -> Value:
    """As `ops.argmax`, in one pass: a score and its place make one integer, and those are in the scores' order."""
    bits = primitives.bitcast(scores, DType.I32)
    magnitude = bits & DType.I32.highest
    rank = ops.where(ops.isnan(scores), DType.I32.highest, ops.where(bits < 0, -magnitude, magnitude))
    greatest = ops.max(ops.cast(rank, DType.I64) * (1 << 32) - ops.positions(scores.shape, 1), 1)
    return -greatest & ((1 << 32) - 1)


def _is_banned(roles: Value, counts: Value, column: Value) -> Value:
    is_first, is_early = ops.equal(column, _at(counts, Count.PROMPT_LENGTH)), column < _at(counts, Count.MIN_LENGTH)
    return (
        _has(roles, Role.SUPPRESSED) | _has(roles, Role.SUPPRESSED_FIRST) & is_first | _has(roles, Role.END) & is_early
    )


def _drawn(scores: Value, candidates: int, top_k: Value, rates: Value) -> Value:
    """Temperature, top-k, top-p and min-p, in transformers' order. The best token always stays."""
    ranked, order = ops.topk(scores, candidates)
    best, row = ops.narrow(ranked, 1, 0, 1), ops.positions((scores.shape[0], 1), 0)
    ops.check(ops.isfinite(best), "no token can be drawn: the logits have a NaN or an infinity, or all are suppressed")
    kth = ops.gather(ranked, [row, ops.where(top_k > 0, ops.minimum(top_k, candidates), candidates) - 1])
    weights = ops.where(ranked >= kth, ops.exp((ranked - best) / _at(rates, Rate.TEMPERATURE)), 0.0)
    running = ops.cumsum(weights, 1)
    top_p, total = _at(rates, Rate.TOP_P), ops.narrow(running, 1, candidates - 1, 1)
    stays = ((running - weights < top_p * total) | (top_p >= 1)) & (weights >= _at(rates, Rate.MIN_P)) & (weights > 0)
    last = ops.max(ops.where(stays, ops.positions(stays.shape, 1), 0), 1, keepdims=True)
    target = ops.uniform(last.shape, DType.F32) * ops.gather(running, [row, last])
    place = ops.minimum(ops.sum(ops.cast(running <= target, DType.I64), 1, keepdims=True), last)
    return ops.squeeze(ops.gather(order, [row, place]), 1)


def _has(roles: Value, role: Role) -> Value:
    return (roles & int(role)) > 0


def _at(vector: Value, place: int) -> Value:
    return ops.select(vector, 0, int(place))


def _finish(tracer: Tracer, states: Mapping[str, Value]) -> Graph:
    return tracer.finish(list(states.values()), [next_of(name) for name in states])
