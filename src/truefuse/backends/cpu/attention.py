"""Attention."""

from __future__ import annotations

import math

from truefuse.backends.cpu.function import Function, with_result
from truefuse.backends.cpu.writer import Writer
from truefuse.schedule import body
from truefuse.schedule.body import Fold, Load, Scalar, apply, const
from truefuse.schedule.kernel import Attention, Store, extent


def by_rows(kernel: Attention, writer: Writer) -> Function:
    """One query to a piece, with no packing: for few queries, for float64 and for small problems."""
    key, dtype = kernel.key, kernel.dtype.wide
    scores, weights = (writer.reserve(name, dtype, key.extent) for name in ("scores", "weights"))
    with writer.pieces((*kernel.batch, kernel.query)):
        with writer.loop(key):
            product = Fold("add", (kernel.depth,), apply("mul", kernel.q, kernel.k))
            writer.store(Store(scores, key, _score(kernel, product)))
        with writer.barrier():
            with writer.loop(key):
                writer.store(Store(weights, key, _weight(kernel, Load(scores, key, body.TRUE))))
            with writer.barrier(), writer.loop(kernel.width):
                weight = Load(weights, key, body.TRUE)
                mixed = Fold("add", (key,), apply("mul", weight, kernel.v))
                for store in with_result(kernel.stores, _normalised(kernel, mixed, Fold("add", (key,), weight))):
                    writer.store(store)
    return Function.of("attention", kernel, writer, extent((*kernel.batch, kernel.query)))


def _score(kernel: Attention, product: Scalar) -> Scalar:
    dtype = product.dtype
    score = apply("mul", product, const(kernel.scale, dtype))
    if kernel.bias is not None:
        score = apply("add", score, apply("cast", kernel.bias, dtype=dtype))
    if kernel.causal:
        score = apply("where", body.nonnegative(kernel.query - kernel.key), score, const(-math.inf, dtype))
    return score


def _weight(kernel: Attention, score: Scalar) -> Scalar:
    """The softmax's numerator. It is zero all along a row that is wholly masked."""
    top, zero = Fold("max", (kernel.key,), score), const(0, score.dtype)
    return apply("exp", apply("sub", score, apply("where", apply("eq", top, const(-math.inf, top.dtype)), zero, top)))


def _normalised(kernel: Attention, mixed: Scalar, total: Scalar) -> Scalar:
    zero, one = const(0, total.dtype), const(1, total.dtype)
    if kernel.masked_rows == "zero":
        total = apply("where", apply("eq", total, zero), one, total)
    return apply("mul", mixed, apply("div", one, total))
