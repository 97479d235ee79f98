"""Operators on boxes, which are rows of (x1, y1, x2, y2)."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from truefuse.errors import GraphError
from truefuse.ir import DType, Size, Value, control, primitives, sym
from truefuse.ops import reduction
from truefuse.ops.creation import cast, full, positions, widen
from truefuse.ops.elementwise import ceil, clip, floor, maximum, minimum, not_equal, trunc, where
from truefuse.ops.indexing import checked_index, gather, nonzero
from truefuse.ops.sampling import as_index, linear_taps, weighted_corners, weighted_sum
from truefuse.ops.shape import broadcast_to, coerce, expand_dims, reshape, select, stack
from truefuse.ops.sorting import pick

__all__ = ["nms", "roi_align", "roi_pool"]


def roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    sizes: Sequence[Size],
    scale: float = 1.0,
    samples: int = 0,
    aligned: bool = False,
    mode: str = "avg",
) -> Value:
    """Pools each of the [K, 4] `boxes` of [N, C, H, W] into `sizes` bins. `images` says which image each is on.

    A bin is sampled `samples` times each way, or if that is not positive, about once for each pixel; the host then
    reads the greatest count. The "max" mode is ONNX's, which takes the greatest weighted corner of any sample.
    """
    if mode not in ("avg", "max"):
        raise GraphError(f"unknown pooling mode {mode!r}; the modes are avg and max")
    count, real = boxes.shape[0], x.dtype.wide
    corners = reshape(cast(boxes, real) * scale - 0.5 * aligned, (count, 1, 1, 1, 1, 1, 4))
    taps, counts, used = [], [], full((), True, DType.BOOL)
    for axis, (size, bins) in enumerate(zip(x.shape[2:], sizes, strict=True)):
        start, end = select(corners, -1, 1 - axis), select(corners, -1, 3 - axis)
        width = (end - start if aligned else maximum(end - start, 1)) / bins
        across = full((), samples, real) if samples > 0 else ceil(width)
        most = samples if samples > 0 else _greatest(cast(maximum(across, 1), DType.I64), hint=2)
        place, sample = _counting(bins, 2 + axis, real), _counting(most, 4 + axis, real)
        at = start + place * width + (sample + 0.5) * width / across
        inside = (at >= -1) & (at <= size) & (sample < across)
        inner = linear_taps(where(inside, minimum(maximum(at, 0), size - 1), 0), size)
        taps.append([(where(inside, index, -1), weight) for index, weight in inner])
        counts.append(maximum(across, 1))
        used = used & (sample < counts[-1])
    lead = _planes(x, images)
    if mode == "max":
        greatest = functools.reduce(maximum, weighted_corners(x, lead, taps))
        return cast(reduction.max(where(used, greatest, -math.inf), (4, 5)), x.dtype)
    means = reduction.sum(weighted_sum(x, lead, taps), (4, 5), keepdims=True) / (counts[0] * counts[1])
    return cast(reshape(means, means.shape[:4]), x.dtype)


def roi_pool(x: Value, boxes: Value, images: Value, sizes: Sequence[Size], scale: float = 1.0) -> Value:
    """Like `roi_align`, but boxes snap to pixels and each bin gives its maximum, or 0 if it has no pixels."""
    scaled = reshape(widen(boxes) * scale, (boxes.shape[0], 1, 1, 1, 1, 1, 4))
    corners = trunc(where(scaled < 0, scaled - 0.5, scaled + 0.5))
    pixels, filled = [], full((), True, DType.BOOL)
    for axis, (size, bins) in enumerate(zip(x.shape[2:], sizes, strict=True)):
        start, end = select(corners, -1, 1 - axis), select(corners, -1, 3 - axis)
        width, place = maximum(end - start + 1, 1) / bins, _counting(bins, 2 + axis, scaled.dtype)
        edges = floor(place * width), ceil((place + 1) * width)
        first, stop = (as_index(clip(edge + start, 0, size), size) for edge in edges)
        longest = _greatest(maximum(stop - first, 1), sym.bounds(size)[1], hint=2)
        pixels.append(minimum(first + _counting(longest, 4 + axis, first.dtype), stop - 1))
        filled = filled & (first < stop)
    return reduction.max(where(filled, gather(x, [*_planes(x, images), *pixels]), 0), (4, 5))


def nms(
    boxes: Value,
    scores: Value,
    iou_threshold: float | Value,
    score_threshold: float | Value | None = None,
    limit: int | Value | None = None,
) -> Value:
    """Greedy non-maximum suppression along the last axis of `scores`, against which [..., n, 4] `boxes` broadcast.

    Gives the [count, scores.ndim] positions that are kept, best first within each row, and at most `limit` to a row.
    """
    boxes = broadcast_to(coerce(widen(boxes), (*boxes.shape[:-2], scores.shape[-1], 4)), (*scores.shape, 4))
    last, size = scores.ndim - 1, scores.shape[-1]
    eligible = full(scores.shape, True, DType.BOOL)
    if score_threshold is not None:
        eligible = scores > score_threshold
        scores = where(eligible, scores, -math.inf)
        size = _greatest(reduction.sum(cast(eligible, DType.I64), -1), sym.bounds(size)[1], sym.hint(size) // 8)
    order = primitives.argsort(scores, last, True, size)
    eligible = pick(eligible, order, last)
    corners = [pick(select(boxes, -1, i), order, last) for i in range(4)]

    # Each round settles at least the best unsettled box, and in practice all are settled after a few. The overlaps
    # are computed afresh in each, inside the reduction, because n² of them may not fit in memory.
    def settle(kept: Value) -> tuple[Value, Sequence[Value], Sequence[Value]]:
        better = positions((size, size), 1) < positions((size, size), 0)
        beaten = reduction.any((_overlaps(corners) > iou_threshold) & better & expand_dims(kept, -2), -1)
        return reduction.any(not_equal(eligible & ~beaten, kept)), [eligible & ~beaten], []

    (kept,), _ = control.loop(reduction.any(eligible), [eligible], settle)
    if limit is not None:
        kept = kept & (reduction.cumsum(cast(kept, DType.I64), -1) <= limit)
    found = nonzero(kept)
    columns = [select(found, 1, axis) for axis in range(scores.ndim)]
    return stack([*columns[:-1], gather(order, columns)], 1)


def _counting(count: Size, axis: int, dtype: DType) -> Value:
    """0, 1, 2, ... along one axis of [box, channel, bin row, bin column, sample row, sample column]."""
    return cast(positions((count, *[1] * (5 - axis)), 0), dtype)


def _planes(x: Value, images: Value) -> list[Value]:
    image = checked_index(images, x.shape[0], negative=False)
    return [expand_dims(image, range(1, 6)), _counting(x.shape[1], 1, DType.I64)]


def _greatest(counts: Value, hi: float = math.inf, hint: int | None = None) -> Size:
    return control.read_size(maximum(reduction.max(counts), 0), 0, hi, hint)


def _overlaps(corners: Sequence[Value]) -> Value:
    """The intersection over union of each pair of boxes."""
    x1, y1, x2, y2 = corners
    width, height = (
        maximum(minimum(*_paired(end)) - maximum(*_paired(start)), 0) for start, end in ((x1, x2), (y1, y2))
    )
    first, second = _paired((x2 - x1) * (y2 - y1))
    return width * height / (first + second - width * height)


def _paired(x: Value) -> tuple[Value, Value]:
    return expand_dims(x, -1), expand_dims(x, -2)
