"""Restates a grouped convolution with fewer, wider groups. Each back end decides how wide suits it."""

from __future__ import annotations

from truefuse.ir import Node, Value, primitives, sym


def join_groups(conv: Node, count: int) -> Value:
    """The same convolution with `count` groups taken as one, and zeros between their weights."""
    (x, weight), groups = conv.inputs, conv["groups"]
    filters, channels = sym.hint(weight.shape[0]) // groups, sym.hint(weight.shape[1])
    shape = (weight.shape[0], count * channels, *weight.shape[2:])
    spread = primitives.view(weight, shape, lambda o, c, *taps: (o, c - o // filters % count * channels, *taps), 0)
    return primitives.conv(x, spread, conv["stride"], conv["padding"], conv["dilation"], groups // count)
