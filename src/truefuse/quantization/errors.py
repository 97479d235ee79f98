"""How far a quantised model's outputs lie from the float model's."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from truefuse.quantization.arrays import squares
from truefuse.quantization.settings import Metric
from truefuse.verify.reference import Tensor

Outputs = list[np.ndarray]

_MASKED = 1e18
"""Elements from this size on are a mask's, and would hide all else."""


def error_of(calls: Iterable[tuple[Outputs, Outputs]], metric: Metric | None) -> float:
    """Over pairs of a call's outputs and the float model's: the mean `metric`, or the error of the worst output."""
    if metric is not None:
        error = float(np.mean([metric(got, want) for got, want in calls]))
    else:
        totals = sum(np.array([_difference_and_size(*pair) for pair in zip(*call)]).reshape(-1, 2) for call in calls)
        errors = [math.sqrt(difference / size) if size else difference for difference, size in np.asarray(totals)]
        error = float(np.max(errors, initial=0.0))
    return math.inf if math.isnan(error) else error


def relative(got: Tensor, want: Tensor) -> float:
    """For finite floats, on any device."""
    size = float(squares(want).sum())
    return math.sqrt(float(squares(got - want).sum()) / size) if size else 0.0


def _difference_and_size(got: np.ndarray, want: np.ndarray) -> tuple[float, float]:
    """Sums of squares. An integer or a boolean counts as 1, and as a difference of 1 if it is unequal."""
    if got.shape != want.shape:
        return math.inf, 1
    if want.dtype.kind in "biu":
        return int(np.count_nonzero(got != want)), want.size
    ours, theirs = (x.astype(np.float64).reshape(-1) for x in (got, want))
    usable = np.abs(theirs) < _MASKED
    with np.errstate(all="ignore"):
        return float(np.square(ours[usable] - theirs[usable]).sum()), float(np.square(theirs[usable]).sum())
