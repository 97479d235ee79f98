"""Random operators. Each call draws afresh: ONNX ties no particular numbers to a `seed`, so it has no effect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from truefuse import ops
from truefuse.frontends.onnx.context import Context
from truefuse.frontends.onnx.registry import converts
from truefuse.frontends.onnx.types import holder
from truefuse.ir import DType, Size, Value


def _type(like: Any, shape: Sequence[int], dtype: int | None) -> tuple[Sequence[Size], DType]:
    return shape if like is None else like.shape, like.dtype if dtype is None else holder(dtype)


@converts("RandomUniform", "RandomUniformLike")
def uniform(
    _: Context, like: Any = None, *, low: float, high: float, shape: Any = (), dtype: Any = None, seed: Any = None
) -> Value:
    return ops.uniform(*_type(like, shape, dtype), low, high)


@converts("RandomNormal", "RandomNormalLike")
def normal(
    _: Context, like: Any = None, *, mean: float, scale: float, shape: Any = (), dtype: Any = None, seed: Any = None
) -> Value:
    return ops.normal(*_type(like, shape, dtype), mean, scale)


@converts("Bernoulli")
def bernoulli(_: Context, p: Value, dtype: int | None = None, seed: Any = None) -> Value:
    return ops.cast(ops.bernoulli(p.shape, p), _type(p, (), dtype)[1])


@converts("Multinomial")
def multinomial(_: Context, logits: Value, dtype: int, sample_size: int, seed: Any = None) -> Value:
    return ops.cast(ops.multinomial(ops.softmax(ops.widen(logits)), sample_size, replacement=True), holder(dtype))


@converts("Dropout")
def dropout(cx: Context, x: Value, ratio: Any = None, training: Value | None = None, seed: Any = None) -> list[Value]:
    whole = ops.full(x.shape, True, DType.BOOL if cx.opset >= 10 else x.dtype)
    if training is None or not cx.number(training, "training mode"):
        return [x, whole]
    known = 0.5 if ratio is None else cx.array(ratio, "ratio").item()
    y, kept = ops.dropout(x, known) if known else (x, whole)
    # Both outputs must be draws in their own right: ONNX Runtime can be handed a result, but not a mask to apply.
    return [y, kept & whole]
