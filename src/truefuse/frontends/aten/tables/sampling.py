"""Grid sampling, resizing, and torchvision's detection operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from truefuse import ops
from truefuse.errors import UnsupportedError
from truefuse.frontends.aten.registry import Call, RefusedError, converts
from truefuse.ir import DType, Size, Value, sym

# ATen's GridSamplerInterpolation and GridSamplerPadding.
_INTERPOLATIONS = {0: "linear", 1: "nearest", 2: "cubic"}
_PADDINGS = {0: "zeros", 1: "border", 2: "reflection"}

_SMALL_OUTPUT = 128
"""Up to this sum of output sides, PyTorch's CPU resizes with a kernel that ignores the scale at ratios of 1 and 2."""


@converts("grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")
def grid_sampler(x: Value, grid: Value, interpolation: int, padding: int, align_corners: bool) -> Value:
    if interpolation not in _INTERPOLATIONS or padding not in _PADDINGS:
        raise UnsupportedError(f"unknown interpolation mode {interpolation} or padding mode {padding}")
    return ops.grid_sample(x, grid, _INTERPOLATIONS[interpolation], _PADDINGS[padding], align_corners)


@converts("cudnn_grid_sampler")
def cudnn_grid_sampler(x: Value, grid: Value) -> Value:
    return ops.grid_sample(x, grid, "linear", "zeros", align_corners=True)


@converts("affine_grid_generator")
def affine_grid(theta: Value, size: Sequence[Size], align_corners: bool) -> Value:
    return ops.affine_grid(theta, size[2:], align_corners)


@converts("cudnn_affine_grid_generator")
def cudnn_affine_grid(theta: Value, *size: Size) -> Value:
    return affine_grid(theta, size, align_corners=True)


@converts("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
def upsample_nearest(x: Value, _sizes: Any, *given: Any, call: Call) -> Value:
    sizes, scales = _target(x, given, call)
    if not call.on_cuda and x.ndim > 3 and sym.always_le(sym.total(sizes), _SMALL_OUTPUT):
        scales = [None if new in (old, 2 * old) else scale for old, new, scale in zip(x.shape[2:], sizes, scales)]
    return ops.resize(x, sizes, "nearest", "asymmetric", scales=scales, rounding="floor")


@converts("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d")
def upsample_nearest_exact(x: Value, _sizes: Any, *given: Any, call: Call) -> Value:
    sizes, scales = _target(x, given, call)
    return ops.resize(x, sizes, "nearest", scales=scales, rounding="round_prefer_ceil")


@converts("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
def upsample_linear(x: Value, _sizes: Any, align_corners: bool, *given: Any, call: Call) -> Value:
    sizes, scales = _target(x, given, call)
    if not call.on_cuda:
        scales = [None if old == new else scale for old, new, scale in zip(x.shape[2:], sizes, scales)]
    return _interpolate(x, sizes, scales, "linear", align_corners)


@converts("upsample_bicubic2d")
def upsample_bicubic(x: Value, _sizes: Any, align_corners: bool, *given: Any, call: Call) -> Value:
    return _interpolate(x, *_target(x, given, call), "cubic", align_corners)


@converts("_upsample_bilinear2d_aa")
def upsample_bilinear_antialiased(x: Value, _sizes: Any, align_corners: bool, *given: Any, call: Call) -> Value:
    return _antialias(x, "linear", align_corners, given, call)


@converts("_upsample_bicubic2d_aa")
def upsample_bicubic_antialiased(x: Value, _sizes: Any, align_corners: bool, *given: Any, call: Call) -> Value:
    return _antialias(x, "cubic", align_corners, given, call)


@converts("_upsample_lanczos2d_aa")
def upsample_lanczos(x: Value, _sizes: Any, align_corners: bool, *given: Any, call: Call) -> Value:
    return _antialias(x, "lanczos", align_corners, given, call)


@converts("torchvision.roi_align")
def roi_align(x: Value, rois: Value, scale: float, height: Size, width: Size, samples: int, aligned: bool) -> Value:
    return ops.roi_align(x, *_boxes_and_images(rois), (height, width), scale, samples, aligned)


@converts("torchvision.roi_pool")
def roi_pool(x: Value, rois: Value, scale: float, height: Size, width: Size) -> tuple[Value, None]:
    return ops.roi_pool(x, *_boxes_and_images(rois), (height, width), scale), None


@converts("torchvision.nms")
def nms(boxes: Value, scores: Value, iou_threshold: float) -> Value:
    return ops.select(ops.nms(boxes, scores, iou_threshold), 1, 0)


@converts("torchvision.deform_conv2d")
def deform_conv(x: Value, weight: Value, offset: Value, mask: Value, bias: Value, *settings: Any) -> Value:
    stride, padding, dilation, (groups, offset_groups, use_mask) = (
        settings[:2],
        settings[2:4],
        settings[4:6],
        settings[6:],
    )
    return ops.deform_conv(
        x, weight, offset, mask if use_mask else None, bias, stride, padding, dilation, groups, offset_groups
    )


def _boxes_and_images(rois: Value) -> tuple[Value, Value]:
    return ops.narrow(rois, 1, 1, 4), ops.cast(ops.select(rois, 1, 0), DType.I32)


def _target(x: Value, given: Sequence[Any], call: Call) -> tuple[list[Size], list[Any]]:
    """The output sizes and the scales. The `vec` overloads give those as one list, and the others one by one."""
    sizes, listed = list(call.shape()[2:]), isinstance(given[0], Sequence)
    scales = list(given[0]) if listed else list(given) * (len(sizes) // len(given))
    if not all(scale is None or isinstance(scale, int | float) for scale in scales):
        raise UnsupportedError("the scale factor is known only when the model runs")
    if listed:
        sizes = [old * int(scale) if scale % 1 == 0 else new for old, new, scale in zip(x.shape[2:], sizes, scales)]
    ignored = call.on_cuda and tuple(sizes) == x.shape[2:]
    return sizes, [None if ignored or not scale else scale for scale in scales]


def _interpolate(x: Value, sizes: Sequence[Size], scales: Any, mode: str, align_corners: bool, **options: Any) -> Value:
    if not x.dtype.is_float:
        raise RefusedError("PyTorch interpolates integer images in fixed point, which is not reproduced")
    if align_corners:
        return ops.resize(x, sizes, mode, "align_corners")
    return ops.resize(x, sizes, mode, scales=scales, **options)


def _antialias(x: Value, mode: str, align_corners: bool, given: Sequence[Any], call: Call) -> Value:
    sizes, scales = _target(x, given, call)
    for axis, (old, new) in enumerate(zip(x.shape[2:], sizes)):
        if old == new and (align_corners or not call.on_cuda):
            scales[axis] = None
        elif align_corners:
            # Here aligned corners change only the scale: pixels keep their centres.
            gaps = ops.full((), new - 1, DType.F64)
            scales[axis] = ops.where(gaps > 0, gaps / (old - 1), math.inf)
    return _interpolate(x, sizes, scales, mode, False, antialias=True, cubic_coefficient=-0.5, exclude_outside=True)
