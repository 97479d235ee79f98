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
_FEWEST_WITH_A_SPREAD, _CONSTANT = 16, 1e-12


def error_of(calls: Iterable[tuple[Outputs, Outputs]], metric: Metric | None) -> float:
    """Over pairs of a call's outputs and the float model's: the mean `metric`, or the error of the worst output."""
    if metric is not None:
        error = float(np.mean([metric(got, want) for got, want in calls]))
    else:
        totals = sum(np.array([_sums(*pair) for pair in zip(*call)]).reshape(-1, 4) for call in calls)
        error = float(np.max([_error(*sums) for sums in np.asarray(totals)], initial=0.0))
    return math.inf if math.isnan(error) else error


def relative(got: Tensor, want: Tensor) -> float:
    """For finite floats, on any device."""
    size = float(squares(want).sum())
    return math.sqrt(float(squares(got - want).sum()) / size) if size else 0.0


def _error(differences: float, size: float, total: float, count: float) -> float:
    """Over the output's spread about its mean. An offset, as logits have, tells nothing apart and would hide errors."""
    if count >= _FEWEST_WITH_A_SPREAD and (spread := size - total**2 / count) > _CONSTANT * size:
        size = spread
    return math.sqrt(differences / size) if size else differences


def _sums(got: np.ndarray, want: np.ndarray) -> tuple[float, float, float, float]:
    """Of the squared differences, of the squares of `want`, of its elements, and their count.

    An integer or a boolean has a square of 1 and no offset, and a difference of 1 if it is unequal.
    """
    if got.shape != want.shape:
        return math.inf, 1, 0, 0
    if want.dtype.kind in "biu":
        return int(np.count_nonzero(got != want)), want.size, 0, 0
    ours, theirs = (x.astype(np.float64).reshape(-1) for x in (got, want))
    usable = np.abs(theirs) < _MASKED
    ours, theirs = ours[usable], theirs[usable]
    with np.errstate(all="ignore"):
        return float(np.square(ours - theirs).sum()), float(np.square(theirs).sum()), float(theirs.sum()), theirs.size
