"""Pooling over one, two or three axes."""

from __future__ import annotations

from collections.abc import Sequence

from truefuse import ops
from truefuse.frontends.aten.registry import converts
from truefuse.ir import Size, Value

Ints = Sequence[int]
Sizes = Sequence[Size]


def _register(rank: int) -> None:
    def for_each_axis(kernel: Sizes) -> Sizes:
        return list(kernel) * rank if len(kernel) == 1 else kernel

    @converts(f"max_pool{rank}d")
    def max_pool(x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool) -> Value:
        return ops.max_pool(x, for_each_axis(kernel), stride or kernel, padding, dilation, ceil_mode)

    @converts(f"max_pool{rank}d_with_indices")
    def max_pool_with_indices(
        x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
    ) -> tuple[Value, Value]:
        return ops.max_pool_with_indices(x, for_each_axis(kernel), stride or kernel, padding, dilation, ceil_mode)

    @converts(f"avg_pool{rank}d")
    def avg_pool(
        x: Value,
        kernel: Ints,
        stride: Ints,
        padding: Ints,
        ceil_mode: bool,
        count_pad: bool,
        divisor: int | None = None,
    ) -> Value:
        return ops.avg_pool(x, for_each_axis(kernel), stride or kernel, padding, 1, ceil_mode, count_pad, divisor)


for _rank in (1, 2, 3):
    _register(_rank)

converts(*(f"adaptive_avg_pool{n}d" for n in (1, 2, 3)), "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")(
    ops.adaptive_avg_pool
)
converts("adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d")(ops.adaptive_max_pool)


@converts("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(x: Value, kernel: Ints, sizes: Sizes, samples: Value) -> tuple[Value, Value]:
    rank = len(kernel)
    samples = ops.narrow(samples, 0, 0, x.shape[0]) if x.ndim == rank + 2 else ops.select(samples, 0, 0)
    # The samples come as (width, height), but as (depth, height, width).
    columns = (1, 0) if rank == 2 else (0, 1, 2)
    return ops.fractional_max_pool(x, kernel, sizes, [ops.select(samples, -1, column) for column in columns])


@converts("max_unpool2d", "max_unpool3d")
def max_unpool(x: Value, indices: Value, sizes: Sizes, *_stride_and_padding: Ints) -> Value:
    return ops.max_unpool(x, indices, sizes)
