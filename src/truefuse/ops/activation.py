"""Activation functions."""

from __future__ import annotations

import math

from truefuse.errors import GraphError
from truefuse.ir import Number, Value
from truefuse.ops.creation import cast, widen
from truefuse.ops.elementwise import abs, clip, erf, exp, expm1, log1p, maximum, minimum, tanh, where
from truefuse.ops.shape import split

__all__ = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "leaky_relu",
    "log_sigmoid",
    "mish",
    "relu",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "softshrink",
    "softsign",
    "threshold",
]


def relu(x: Value) -> Value:
    return maximum(x, 0)


def leaky_relu(x: Value, slope: Number | Value = 0.01) -> Value:
    """With a tensor for `slope`, which broadcasts, this is PReLU."""
    scaled = widen(x) * (widen(slope) if isinstance(slope, Value) else slope)
    return where(x > 0, x, cast(scaled, x.dtype))


def threshold(x: Value, limit: Number, value: Number = 0) -> Value:
    """`value` wherever x <= limit."""
    return where(x <= limit, value, x)


def elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    wide = widen(x)
    return cast(where(wide > 0, wide * scale, expm1(wide * input_scale) * (alpha * scale)), x.dtype)


def celu(x: Value, alpha: float = 1.0) -> Value:
    return elu(x, alpha, input_scale=1 / alpha)


def selu(x: Value, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Value:
    return elu(x, alpha, scale)


def sigmoid(x: Value) -> Value:
    return cast(1 / (1 + exp(-widen(x))), x.dtype)


def log_sigmoid(x: Value) -> Value:
    wide = widen(x)
    return cast(minimum(wide, 0) - log1p(exp(-abs(wide))), x.dtype)


def silu(x: Value) -> Value:
    wide = widen(x)
    return cast(wide / (1 + exp(-wide)), x.dtype)


def gelu(x: Value, approximate: str = "none") -> Value:
    wide = widen(x)
    if approximate == "none":
        gate = erf(wide * math.sqrt(0.5))
    elif approximate == "tanh":
        gate = tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * (wide * wide * wide)))
    else:
        raise GraphError(f"unknown gelu approximation {approximate!r}; the choices are none and tanh")
    return cast(0.5 * wide * (1 + gate), x.dtype)


def softplus(x: Value, beta: float = 1.0, linear_above: float = 20.0) -> Value:
    wide = widen(x)
    scaled = wide * beta
    # In this form the exponential cannot overflow, whatever `linear_above` is.
    smooth = maximum(scaled, 0) + log1p(exp(-abs(scaled)))
    return cast(where(scaled > linear_above, wide, smooth / beta), x.dtype)


def mish(x: Value) -> Value:
    wide = widen(x)
    # tanh(log(1 + e)) = n / (n + 2) with n = e² + 2e, which saves two of the three transcendentals.
    e = exp(minimum(wide, 20))
    n = e * (e + 2)
    return cast(wide * (n / (n + 2)), x.dtype)


def softsign(x: Value) -> Value:
    wide = widen(x)
    return cast(wide / (1 + abs(wide)), x.dtype)


def hardsigmoid(x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return cast(clip(widen(x) * slope + offset, 0, 1), x.dtype)


def hardswish(x: Value) -> Value:
    wide = widen(x)
    return cast(wide * clip(wide + 3, 0, 6) * (1 / 6), x.dtype)


def hardshrink(x: Value, limit: Number = 0.5) -> Value:
    return where(abs(x) <= limit, 0, x)


def softshrink(x: Value, limit: Number = 0.5) -> Value:
    return x - clip(x, -limit, limit)


def glu(x: Value, axis: int = -1) -> Value:
    """The first half of `axis`, gated by the sigmoid of the second."""
    value, gate = split(widen(x), [x.shape[axis] // 2] * 2, axis)
    return cast(value * sigmoid(gate), x.dtype)
