"""Decides whether two tensors agree, with tolerances measured from the source model's own error.

An element's error is taken relative to its own size plus the typical size in its tensor, so that neither values near
zero nor a mask's huge ones decide the outcome. The arithmetic suits NumPy arrays and device tensors alike.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from truefuse.ir import DType, Graph, Node, Op, Value
from truefuse.verify.reference import Reference, Tensor
from truefuse.verify.results import Measurement

MULTIPLE = 4
"""How many times the source model's own error an engine may err."""

FLOORS = {DType.F64: 2.0**-40, DType.F32: 2.0**-15, DType.F16: 2.0**-8, DType.BF16: 2.0**-5}
"""The relative error that always passes. TF32 has the digits of float16."""

CONTRACTIONS = frozenset({Op.MATMUL, Op.CONV, Op.ATTENTION})

# Below these sizes a type has lost digits, or a device may flush to zero.
_SMALLEST = {DType.F64: 1e-290, DType.F32: 1e-30, DType.F16: 2.0**-14, DType.BF16: 1e-30}
_SAMPLE = 4096
_BLOCK = 1 << 16
"""NumPy arrays are judged so many elements at a time, which keeps the steps between in the cache."""
_LOOSE = 0.25
"""An allowed relative error above this, or a fifth of it on average, says little."""
_HOST = Reference()


@dataclass(frozen=True)
class Tolerance:
    """`floor` is the relative error that always passes, and `fixed` a user's (rtol, atol), which replaces measuring.

    `lenient` passes over elements where the source is not finite: generated inputs may leave a model's domain.
    """

    floor: float
    fixed: tuple[float, float] | None = None
    lenient: bool = False
    multiple: float = MULTIPLE


@dataclass(frozen=True)
class Verdict:
    """`problem` is empty if the tensors agree. `loose` says that the source errs too much for that to mean a lot.

    `gross` says that they differ so much that a run in wider floats could at best make the verdict loose. Unequal
    integers always count as gross, although one that equals the wider run's passes.
    """

    measurement: Measurement
    problem: str = ""
    loose: bool = False
    gross: bool = False


def node_floor(node: Node, tf32: bool) -> float:
    """The floor for the coarsest float that `node` reads or writes."""
    floors = [FLOORS.get(value.dtype, 0.0) for value in (*node.inputs, *node.outputs)]
    if tf32 and node.op in CONTRACTIONS and node.inputs[0].dtype is DType.F32:
        floors.append(FLOORS[DType.F16])
    for inner in node.attrs.values():
        if isinstance(inner, Graph):
            floors += (node_floor(each, tf32) for each in inner.nodes)
    return max(floors, default=0.0)


def floors_along(graph: Graph, tf32: bool, exact: frozenset[Value] = frozenset()) -> dict[Value, float]:
    """For each value, the floor for the coarsest float on the way to it from the inputs and the `exact` values."""
    floors = {value: FLOORS.get(value.dtype, 0.0) for value in graph.inputs}
    for node in graph.nodes:
        inherited = (floors[x] for x in node.inputs if x.dtype.is_float and x not in exact)
        floors.update(dict.fromkeys(node.outputs, max(node_floor(node, tf32), max(inherited, default=0.0))))
    return floors


def identical(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in zip(first, second))


def compare(
    name: str,
    got: Tensor,
    want: Tensor,
    tolerance: Tolerance,
    *,
    precise: Tensor | None = None,
    slack: np.ndarray | None = None,
    arrays: Reference = _HOST,
) -> Verdict:
    """Judges `got` by `want`, or by how far both lie from `precise`. Each element may be off by its `slack` as well."""
    if tuple(got.shape) != tuple(want.shape):
        return Verdict(Measurement(name, 0, 0, 0), f"its shape is {list(got.shape)} instead of {list(want.shape)}")
    if 0 in got.shape:
        return Verdict(Measurement(name, 0, 0, 0))
    dtype = DType.of(got.dtype) if isinstance(got, np.ndarray | np.generic) else arrays.dtype(got)
    if precise is not None and (tuple(precise.shape) != tuple(want.shape) or tolerance.fixed):
        precise = None
    with np.errstate(all="ignore"):
        flat = [None if x is None else arrays.widen(x).reshape(-1) for x in (got, want, precise, slack)]
        judge = _Judge(name, tuple(got.shape), tolerance, arrays)
        return judge.floats(dtype, *flat) if dtype.is_float else judge.integers(*flat)


@dataclass(frozen=True)
class _Judge:
    name: str
    shape: tuple[int, ...]
    tolerance: Tolerance
    arrays: Reference

    def integers(self, got: Any, want: Any, precise: Any, slack: Any) -> Verdict:
        """Where the source's own rounding decided otherwise than wider floats do, either decision is right."""
        wrong = got != want
        if not wrong.any():
            return Verdict(Measurement(self.name, 0, 0, 0))
        a, b = (self.arrays.numpy(x).astype(np.float64) for x in (got, want))
        # At least one, because float64 cannot tell large integers apart.
        error = np.where(self.arrays.numpy(wrong), np.maximum(abs(a - b), 1), 0)
        if precise is not None:
            apart = np.maximum(
                abs(a - self.arrays.numpy(precise).astype(np.float64)), self.arrays.numpy(got != precise)
            )
            error = np.minimum(error, apart)
        measurement = Measurement(self.name, float(error.max()), 0, float(np.sqrt(np.mean(b * b))))
        wrong = error > (0 if slack is None else self.arrays.numpy(slack))
        return (
            Verdict(measurement, self._describe(wrong, error, got, want), gross=True)
            if wrong.any()
            else Verdict(measurement)
        )

    def floats(self, dtype: DType, got: Any, want: Any, precise: Any, slack: Any) -> Verdict:
        if not all(math.isfinite(float(x.max()) - float(x.min())) for x in (got, want, precise) if x is not None):
            if problem := self._special_values(got, want, precise, slack):
                return Verdict(Measurement(self.name, 0, 0, 0), problem)
            usable = _finite(got) & _finite(want) & (True if precise is None else _finite(precise))
            got, want, precise = (None if x is None else _zero_outside(usable, x) for x in (got, want, precise))
        truth = want if precise is None else precise
        scale = self._typical(truth) + _SMALLEST[dtype]
        if self.tolerance.fixed:
            rtol, atol = self.tolerance.fixed
            error, allowed = abs(got - truth), atol + rtol * abs(truth)
            at = int(error.argmax())
            measurement = Measurement(self.name, float(error[at]), float(allowed[at]), scale)
            wrong = error > allowed
            return Verdict(measurement, self._describe(wrong, error, got, want) if wrong.any() else "")
        most = mean = max(self.tolerance.floor or FLOORS[dtype], self.arrays.floor)
        mean, source_error = mean / 2, None
        if precise is not None:
            source_error, (own, _, own_spread) = float(abs(want - precise).max()), _survey(want, precise, scale, None)
            most, mean = most + self.tolerance.multiple * own, mean + self.tolerance.multiple * own_spread
        worst, at, spread = _survey(got, truth, scale, slack)
        allowed = most * (abs(float(truth[at])) + scale) + (0.0 if slack is None else float(slack[at]))
        measurement = Measurement(self.name, float(abs(got[at] - truth[at])), allowed, scale, source_error)
        if worst > most:
            relative = _relative(got, truth, scale, slack)
            problem = self._describe(relative > most, relative, got, want, allowed)
            return Verdict(measurement, problem, gross=worst > 2 * _LOOSE)
        # A few elements say nothing about the spread.
        if len(got) >= 64 and spread > mean:
            return Verdict(measurement, f"its elements are off by {spread:.2%} on average, where {mean:.2%} is allowed")
        return Verdict(measurement, loose=most > _LOOSE or mean > _LOOSE / 5)

    def _special_values(self, got: Any, want: Any, precise: Any, slack: Any) -> str:
        wrong = ~_finite(got) & _finite(want)
        if not self.tolerance.lenient:
            differs = ~_finite(want) & ~_same(got, want)
            if precise is not None:
                # The source may overflow where the engine, which rounds less often, does not.
                differs = differs & ~_finite(precise) & ~_same(got, precise)
            wrong = wrong | (differs if slack is None else differs & _finite(slack))
        return self._describe(wrong, wrong * 1, got, want) if wrong.any() else ""

    def _typical(self, x: Any) -> float:
        # An odd stride keeps the sample from following one channel.
        sample = abs(self.arrays.numpy(x[:: len(x) // _SAMPLE | 1]).astype(np.float64))
        sample = sample[sample > 0]
        if not sample.size:
            return float(abs(x).max())
        return float(min(np.sqrt(np.mean(sample * sample)), 32 * np.quantile(sample, 0.25)))

    def _describe(self, wrong: Any, badness: Any, got: Any, want: Any, allowed: float | None = None) -> str:
        at = int((badness * wrong).argmax())
        index = [int(i) for i in np.unravel_index(at, self.shape)]
        a, b = (self.arrays.numpy(x[at : at + 1]).item() for x in (got, want))
        text = f"{int(wrong.sum())} of {len(got)} elements differ; at {index} it is {a:.7g} instead of {b:.7g}"
        if math.isfinite(a - b):
            text += f", an error of {abs(a - b):.3g}" + (f" where {allowed:.3g} is allowed" if allowed else "")
        return text


def _finite(x: Any) -> Any:
    return abs(x) < math.inf


def _same(a: Any, b: Any) -> Any:
    return (a == b) | ((a != a) & (b != b))


def _zero_outside(mask: Any, x: Any) -> Any:
    copy = x * 1
    copy[~mask] = 0
    return copy


def _relative(x: Any, truth: Any, scale: float, slack: Any) -> Any:
    error = abs(x - truth)
    return (error if slack is None else (error - slack).clip(0, None)) / (abs(truth) + scale)


def _survey(x: Any, truth: Any, scale: float, slack: Any) -> tuple[float, int, float]:
    """The largest relative error, its position, and the root mean square of them all."""
    step = _BLOCK if isinstance(x, np.ndarray) else len(x)
    peaks, squares = [], 0.0
    for start in range(0, len(x), step):
        part = slice(start, start + step)
        relative = _relative(x[part], truth[part], scale, None if slack is None else slack[part])
        at = int(relative.argmax())
        peaks.append((float(relative[at]), start + at))
        squares += float((relative * relative).sum())
    return *peaks[np.argmax([peak for peak, _ in peaks])], math.sqrt(squares / len(x))
