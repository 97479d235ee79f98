"""The fused norms, activations and products that ONNX Runtime's optimisers write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from truefuse import ops
from truefuse.frontends.onnx import broadcast
from truefuse.frontends.onnx.context import Context, one_of
from truefuse.frontends.onnx.converters import layers
from truefuse.frontends.onnx.converters.recurrent import activation_functions
from truefuse.frontends.onnx.registry import MICROSOFT, converts
from truefuse.ir import DType, Value


def _plus(x: Value, *terms: Value | None) -> Value:
    """The sum in the wide type, with the shape of `x`."""
    return sum((broadcast.expand(ops.widen(term), x.shape) for term in terms if term is not None), ops.widen(x))


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(cx: Context, x: Value, bias: Value | None = None) -> Value:
    return ops.cast(ops.gelu(_plus(x, bias), "tanh" if cx.node.op_type == "FastGelu" else "none"), x.dtype)


@converts("QuickGelu", domain=MICROSOFT)
def quick_gelu(_: Context, x: Value, alpha: float = 1.702) -> Value:
    return ops.cast(ops.widen(x) * ops.sigmoid(ops.widen(x) * alpha), x.dtype)


@converts("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(_: Context, x: Value, bias: Value) -> Value:
    value, gate = ops.split(_plus(x, bias), [x.shape[-1] // 2] * 2, -1)
    return ops.cast(value * ops.gelu(gate), x.dtype)


@converts("BiasAdd", domain=MICROSOFT)
def bias_add(_: Context, x: Value, bias: Value, skip: Value) -> Value:
    return ops.cast(_plus(x, bias, skip), x.dtype)


@converts("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    _: Context,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = _plus(x, bias, skip)
    y = ops.layer_norm(total, -1, scale, shift, epsilon)
    return [ops.cast(y, x.dtype), *ops.moments(total, -1, epsilon), ops.cast(total, x.dtype)]


@converts("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    _: Context, x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = _plus(x, bias, skip)
    inverse = ops.rsqrt(ops.mean(total * total, -1, keepdims=True) + epsilon)
    y = ops.cast(ops.rms_norm(total, -1, scale, epsilon), x.dtype)
    return [y, ops.zeros(inverse.shape, inverse.dtype), inverse, ops.cast(total, x.dtype)]


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    _: Context,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    lookups = [(words, ids), (places, ops.arange(ids.shape[1]) if position_ids is None else position_ids)]
    lookups += [] if segments is None or segment_ids is None else [(segments, segment_ids)]
    total = _plus(*(ops.take(table, index, negative=False) for table, index in lookups))
    lengths = (
        ops.zeros(ids.shape[:1], DType.I32) if mask is None else ops.sum(ops.cast(ops.equal(mask, 1), DType.I32), 1)
    )
    y = ops.layer_norm(total, -1, scale, shift, epsilon)
    return [ops.cast(y, words.dtype), lengths, ops.cast(total, words.dtype)]


@converts("GroupNorm", domain=MICROSOFT)
def group_norm(
    _: Context,
    x: Value,
    scale: Value,
    shift: Value,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> Value:
    channel = -1 if channels_last else 1
    y = ops.group_norm(ops.moveaxis(ops.widen(x), channel, 1), groups, scale, shift, epsilon)
    return ops.moveaxis(ops.cast(ops.silu(y) if one_of(activation, "activation", 0, 1) else y, x.dtype), 1, channel)


@converts("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    cx: Context,
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: int = 1,
) -> list[Value]:
    one_of(channels_last, "channels_last", 1)
    total = _plus(x, ops.expand_dims(skip, (1, 2)) if skip.ndim == 2 else skip, bias)
    y = group_norm(cx, total, scale, shift, groups=groups, activation=activation, epsilon=epsilon)
    return [ops.cast(y, x.dtype), ops.cast(total, x.dtype)]


@converts("NhwcConv", domain=MICROSOFT)
def channels_last_conv(cx: Context, x: Value, weight: Value, bias: Value | None = None, **window: Any) -> Value:
    x, weight = (ops.moveaxis(operand, -1, 1) for operand in (x, weight))
    return ops.moveaxis(layers.conv(cx, x, weight, bias, **window), 1, -1)


@converts("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    _: Context,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arrange(x: Value, batch: int, last: int) -> Value:
        x = ops.moveaxis(x, 0, -2) if batch else x
        return ops.swapaxes(x, -1, -2) if last and x.ndim > 1 else x

    return ops.cast(layers.product(arrange(a, transBatchA, transA), arrange(b, transBatchB, transB)) * alpha, a.dtype)


@converts("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    cx: Context,
    *operands: Value,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    given = [[] if number is None else [number] for number in (activation_alpha, activation_beta)]
    (activate,) = activation_functions([activation], *given)
    return activate(layers.gemm(cx, *operands, alpha=alpha, beta=beta, transA=transA, transB=transB))


@converts("FusedConv", domain=MICROSOFT)
def fused_conv(
    cx: Context,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = ops.cast(_plus(layers.conv(cx, x, weight, bias, **window), skip), x.dtype)
    if activation in ("Clip", ""):
        return ops.clip(y, *activation_params)
    return activation_functions([activation], activation_params[:1], activation_params[1:])[0](y)
