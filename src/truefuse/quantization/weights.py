"""Rounds a matrix of weights to levels, and says how a graph gets the floats back. Each row is an output channel."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from truefuse import ops
from truefuse.ir import DType, Value
from truefuse.quantization.arrays import beside, cast, joined, library, on_host
from truefuse.quantization.errors import relative
from truefuse.verify.reference import Tensor
from truefuse.weights import WeightSource

GROUP = 64
"""So many int4 levels along a row share a scale and an offset."""
_HALF = GROUP // 2
_FACTOR = DType.BF16
"""Of those. Rounding them moves a weight by a few hundredths of a level, and saves a tenth of the bytes."""
_HOST_CHUNK, _DEVICE_CHUNK = 1 << 18, 1 << 26
"""So many weights are rounded at a time."""
_SAMPLED_ROWS = 128


@dataclass(frozen=True)
class QuantizedMatrix:
    """`arrays` are the new parameters by name: levels and scales, and for int4 also offsets."""

    shape: tuple[int, int]
    kind: str
    arrays: dict[str, WeightSource]
    error: float

    @staticmethod
    def of(
        name: str,
        matrix: Tensor,
        kind: str,
        smoothing: np.ndarray | None = None,
        keep: Callable[[Tensor], WeightSource] = np.asarray,
    ) -> QuantizedMatrix:
        """Rounds it where it lies, each column times the `smoothing` of its channel. `keep` makes the parameters."""

        def rounded(start: int) -> dict[str, Tensor]:
            return _ROUNDINGS[kind](smoothed(matrix[start : start + step], smoothing))

        step = max((_HOST_CHUNK if str(matrix.device) == "cpu" else _DEVICE_CHUNK) // matrix.shape[1], 1)
        with ThreadPoolExecutor() as pool:
            # A framework has threads of its own, and a stream for each of ours.
            parts = list((pool.map if library(matrix) is np else map)(rounded, range(0, len(matrix), step)))
        arrays = {f"{name}.{key}": keep(joined([part[key] for part in parts])) for key in parts[0]}
        sample = smoothed(spread_rows(matrix), smoothing)
        return QuantizedMatrix(
            (matrix.shape[0], matrix.shape[1]), kind, arrays, relative(on_grid(sample, kind), sample)
        )

    def dequantized(self) -> Value:
        """As float32, in the graph that is being traced."""
        levels, *factors = (ops.parameter(name, DType.of(x.dtype), x.shape) for name, x in self.arrays.items())
        if self.kind != "int4":
            return ops.dequantize(levels, *factors)
        scales, offsets = (ops.view(ops.widen(x), self.shape, lambda n, k: (n, k // GROUP)) for x in factors)
        pairs = ops.view(levels, self.shape, lambda n, k: (n, k // GROUP * _HALF + k % _HALF))
        shifts = ops.iota(self.shape, lambda n, k: k // _HALF % 2 * 4)
        nibbles = ops.cast(pairs, DType.I32) >> ops.cast(shifts, DType.I32) & 15
        return ops.dequantize(nibbles, scales) + offsets


def kind_for(scheme: str, width: int) -> str:
    """A row that is no whole number of groups takes 8 bits."""
    kind = scheme.removesuffix("_weights")
    return "int8" if kind == "int4" and width % GROUP else kind


def smoothed(rows: Tensor, factors: np.ndarray | None) -> Tensor:
    """In float32, times the factor of each input channel. A filter's row has the channels once for each tap."""
    wide = cast(rows, DType.F32)
    return wide if factors is None else wide * beside(rows, np.tile(factors, rows.shape[1] // len(factors)))


def lost_mean(filters: Tensor, kind: str, mean: np.ndarray, groups: int) -> np.ndarray:
    """What rounding takes from each filter's result where the input's channels have their `mean`."""
    lost = (filters - on_grid(filters, kind)).reshape(groups, len(filters) // groups, -1, len(mean) // groups)
    return on_host((lost * beside(lost, mean.reshape(groups, 1, 1, -1))).sum((2, 3))).reshape(-1)


def spread_rows(matrix: Tensor) -> Tensor:
    return cast(matrix[:: -(-len(matrix) // _SAMPLED_ROWS)], DType.F32)


def on_grid(rows: Tensor, kind: str) -> Tensor:
    """What `rows` become when they are rounded and dequantised."""
    levels, scales, *offsets = _ROUNDINGS[kind](rows).values()
    if not offsets:
        return cast(levels, DType.F32) * scales
    pairs = levels.reshape(len(rows), -1, _HALF)
    nibbles = library(rows).concatenate([pairs & 15, pairs >> 4], 2)
    scale, offset = (cast(x, DType.F32)[..., None] for x in (scales, *offsets))
    return (nibbles * scale + offset).reshape(rows.shape)


def _to_fp8(rows: Tensor) -> dict[str, Tensor]:
    scales = _row_scales(rows, top := DType.F8E4M3.largest)
    return {"levels": cast(_divided(rows, scales).clip(-top, top), DType.F8E4M3), "scales": scales}


def _to_int8(rows: Tensor) -> dict[str, Tensor]:
    scales = _row_scales(rows, 127)
    return {"levels": cast(_divided(rows, scales).round().clip(-127, 127), DType.I8), "scales": scales}


def _to_int4(rows: Tensor) -> dict[str, Tensor]:
    """A group's first half is in its bytes' low nibbles, so that neighbouring levels lie in neighbouring bytes."""
    xp, groups = library(rows), rows.reshape(len(rows), -1, GROUP)
    offsets = xp.amin(groups, 2, keepdims=True)
    levels = _divided(groups - offsets, (xp.amax(groups, 2, keepdims=True) - offsets) * (1 / 15)).round().clip(0, 15)
    # The line of least squared error through these levels lies a little inside the extremes.
    middle = levels.mean(2)
    centred = levels - middle[..., None]
    scales = cast((centred * groups).sum(2) / (centred * centred).sum(2).clip(1e-6, None), _FACTOR)
    offsets = cast(groups.mean(2) - cast(scales, DType.F32) * middle, _FACTOR)
    nibbles = cast(levels, DType.U8)
    pairs = nibbles[..., :_HALF] | nibbles[..., _HALF:] << 4
    return {"levels": pairs.reshape(len(rows), -1), "scales": scales, "offsets": offsets}


def _row_scales(rows: Tensor, top: float) -> Tensor:
    """Symmetric. A GPU divides by a number by way of its reciprocal, so the host does too, and gets the same levels."""
    return library(rows).amax(abs(rows), 1, keepdims=True) * (1 / top)


def _divided(values: Tensor, scales: Tensor) -> Tensor:
    return values / library(values).where(scales > 0, scales, 1.0)


_ROUNDINGS = {"int8": _to_int8, "fp8": _to_fp8, "int4": _to_int4}
