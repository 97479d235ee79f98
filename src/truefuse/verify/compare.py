"""Decides whether two tensors agree, with tolerances measured from the source model's own error.

An element's error is taken relative to its own size plus the typical size in its tensor, so that neither values near
zero nor a mask's huge ones decide the outcome. The arithmetic suits NumPy arrays and device tensors alike.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from truefuse.ir import DType, Graph, Node, Value, scalar
from truefuse.ir.graph import CONTRACTION_OPS
from truefuse.ir.quantized import level_type
from truefuse.verify.reference import Reference, Tensor
from truefuse.verify.results import Measurement
from truefuse.weights.sources import Grid

MULTIPLE = 4
"""How many times the source model's own error an engine may err."""

FLOORS = {DType.F64: 2.0**-40, DType.F32: 2.0**-15, DType.F16: 2.0**-8, DType.BF16: 2.0**-5}
"""The relative error that always passes. TF32 has the digits of float16."""


# Below these sizes a type has lost digits, or a device may flush to zero.
_SMALLEST = {DType.F64: 1e-290, DType.F32: 1e-30, DType.F16: 2.0**-14, DType.BF16: 1e-30}
_SAMPLE = 4096
_HOST_CHUNK, _DEVICE_CHUNK = 1 << 16, 1 << 23
"""Tensors are judged so many elements at a time. That takes little memory, and on the host stays in the cache."""
_LOOSE = 0.25
"""An allowed relative error above this, or a fifth of it on average, says little."""
_CAP, _CAP_IN_FLOORS = 2.0**-10, 16
"""A capped tolerance ends at the greater of these: above an error in a coordinate, and below that of a wrong pixel."""
_HOST = Reference()


@dataclass(frozen=True)
class Tolerance:
    """`floor` is the relative error that always passes, and `fixed` a user's (rtol, atol), which replaces measuring.

    `lenient` passes over elements where the source is not finite: generated inputs may leave a model's domain.
    `capped` limits what a run in wider floats can excuse, for a result that such a run may gather from other positions.
    """

    floor: float
    fixed: tuple[float, float] | None = None
    lenient: bool = False
    multiple: float = MULTIPLE
    capped: bool = False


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
    if tf32 and node.op in CONTRACTION_OPS and node.inputs[0].dtype is DType.F32:
        floors.append(FLOORS[DType.F16])
    # The tensor cores keep about 14 bits of a run of fp8 products.
    if node.op in CONTRACTION_OPS and all((level_type(x) or x.dtype).is_float8 for x in node.inputs[:2]):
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
    def same(a: np.ndarray, b: np.ndarray) -> bool:
        return a.shape == b.shape and all(a[at].tobytes() == b[at].tobytes() for at in _cuts(a.shape, _HOST_CHUNK))

    return all(map(same, first, second))


def compare(
    name: str,
    got: Tensor,
    want: Tensor,
    tolerance: Tolerance,
    *,
    precise: Tensor | None = None,
    slack: np.ndarray | None = None,
    arrays: Reference = _HOST,
    grid: Grid | None = None,
) -> Verdict:
    """Judges `got` by `want`, or by how far both lie from `precise`. Each element may be off by its `slack` as well.

    If they are samples, `grid` says where they lie in the tensor.
    """
    if tuple(got.shape) != tuple(want.shape):
        return Verdict(Measurement(name, 0, 0, 0), f"its shape is {list(got.shape)} instead of {list(want.shape)}")
    if 0 in got.shape:
        return Verdict(Measurement(name, 0, 0, 0))
    dtype = DType.of(got.dtype) if isinstance(got, np.ndarray | np.generic) else arrays.dtype(got)
    if dtype.is_float8:
        # These are levels, as integers are: a neighbouring one passes only with slack.
        dtype = dtype.wide
    if precise is not None and (tuple(precise.shape) != tuple(want.shape) or tolerance.fixed):
        precise = None
    if precise is not None and tolerance.capped:
        cap = max(_CAP, _CAP_IN_FLOORS * (tolerance.floor or FLOORS.get(dtype, 0.0)))
        coarse = compare(
            name, got, want, replace(tolerance, floor=cap if dtype.is_float else 0), slack=slack, arrays=arrays
        )
        precise = None if coarse.problem else precise
    with np.errstate(all="ignore"):
        if dtype.is_float:
            return _TensorComparison(name, _Chunk(got, want, precise, slack), tolerance, arrays, grid).floats(dtype)
        on_host = (None if x is None else arrays.numpy(x) for x in (got, want, precise, slack))
        return _TensorComparison(name, _Chunk(*on_host), tolerance, _HOST, grid).integers()


class Distance(NamedTuple):
    """The largest and the mean difference between two tensors. Both are infinite if the shapes differ."""

    largest: float
    mean: float


def distance(a: Tensor, b: Tensor, arrays: Reference = _HOST) -> Distance:
    """It passes over elements that are not finite."""
    if tuple(a.shape) != tuple(b.shape):
        return Distance(math.inf, math.inf)
    largest = total = 0.0
    for at in _cuts(a.shape, _HOST_CHUNK) if 0 not in a.shape else ():
        with np.errstate(all="ignore"):
            gaps = abs(np.subtract(*(scalar.cast(arrays.numpy(x[at]), DType.F64) for x in (a, b))))
        gaps = np.where(np.isfinite(gaps), gaps, 0)
        largest, total = max(largest, float(gaps.max())), total + float(gaps.sum())
    return Distance(largest, total / max(math.prod(a.shape), 1))


def has_finite(tensor: Tensor, arrays: Reference = _HOST) -> bool:
    parts = (arrays.widen(tensor[at]) for at in _cuts(tensor.shape, _HOST_CHUNK))
    return any(bool(_finite(part).any()) for part in parts)


def _cuts(shape: Sequence[int], most: int) -> Iterator[tuple[Any, ...]]:
    """Indices that take a tensor apart in row-major order, into views of at most `most` elements."""
    if math.prod(shape) <= most:
        yield (...,)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(*shape[:axis]):
        yield from ((*outer, slice(start, start + step)) for start in range(0, shape[axis], step))


class _Chunk(NamedTuple):
    """The same elements of each tensor that a verdict needs."""

    got: Any
    want: Any
    precise: Any
    slack: Any

    @property
    def truth(self) -> Any:
        return self.want if self.precise is None else self.precise

    def is_finite(self) -> bool:
        return all(math.isfinite(float(x.max()) - float(x.min())) for x in self[:3] if x is not None)

    def finite_part(self) -> _Chunk:
        usable = _finite(self.got) & _finite(self.want) & _finite(self.truth)
        got, want, precise = (None if x is None else _zero_outside(usable, x) for x in self[:3])
        return _Chunk(got, want, precise, self.slack)


class _Peak:
    """The largest of the numbers that were added, where it lies, the elements there, and the sum of all squares."""

    def __init__(self) -> None:
        self.value, self.position, self.elements, self.squares = -1.0, 0, _Chunk(0, 0, None, None), 0.0

    def add(self, numbers: Any, start: int, chunk: _Chunk) -> None:
        at = int(numbers.argmax())
        # A NaN comes from infinite slack on an error that overflowed, and says nothing about the other elements.
        if math.isnan(value := float(numbers[at])):
            self.add(_zero_outside(numbers == numbers, numbers), start, chunk)
            return
        self.squares += float((numbers * numbers).sum())
        if value > self.value:
            self.value, self.position = value, start + at
            self.elements = _Chunk(*(None if x is None else x[at].item() for x in chunk))


@dataclass(frozen=True)
class _TensorComparison:
    name: str
    whole: _Chunk
    tolerance: Tolerance
    arrays: Reference
    grid: Grid | None

    @property
    def size(self) -> int:
        return math.prod(self.whole.got.shape)

    def integers(self) -> Verdict:
        """Where the source's own rounding decided otherwise than wider floats do, either decision is right."""

        def apart(a: Any, b: Any) -> np.ndarray:
            # At least one, because float64 cannot tell large integers apart.
            return np.maximum(abs(a.astype(np.float64) - b.astype(np.float64)), a != b)

        def error(chunk: _Chunk) -> np.ndarray:
            return np.minimum(apart(chunk.got, chunk.want), apart(chunk.got, chunk.truth))

        if not any((chunk.got != chunk.want).any() for _, chunk in self._chunks()):
            return Verdict(Measurement(self.name, 0, 0, 0))
        squares = sum(float(np.square(chunk.want.astype(np.float64)).sum()) for _, chunk in self._chunks())
        largest = max(float(error(chunk).max()) for _, chunk in self._chunks())
        measurement = Measurement(self.name, largest, 0, math.sqrt(squares / self.size))
        problem = self._describe(lambda x: error(x) > (0 if x.slack is None else x.slack), error, finite=False)
        return Verdict(measurement, problem, gross=bool(problem))

    def floats(self, dtype: DType) -> Verdict:
        scale, tolerance = self._typical() + _SMALLEST[dtype], self.tolerance
        relative, own, own_error = _Peak(), _Peak(), 0.0

        def error(chunk: _Chunk) -> Any:
            return abs(chunk.got - chunk.truth)

        def badness(chunk: _Chunk) -> Any:
            if tolerance.fixed:
                return error(chunk)
            beyond = error(chunk) if chunk.slack is None else (error(chunk) - chunk.slack).clip(0, None)
            return beyond / (abs(chunk.truth) + scale)

        for start, chunk in self._chunks():
            if not chunk.is_finite():
                if self._wrong_specials(chunk).any():
                    problem = self._describe(self._wrong_specials, lambda x: self._wrong_specials(x) * 1, finite=False)
                    return Verdict(Measurement(self.name, 0, 0, 0), problem)
                chunk = chunk.finite_part()
            relative.add(badness(chunk), start, chunk)
            if chunk.precise is not None:
                gaps = abs(chunk.want - chunk.precise)
                own.add(gaps / (abs(chunk.precise) + scale), start, chunk)
                own_error = max(own_error, float(gaps.max()))
        worst = relative.elements
        if tolerance.fixed:
            rtol, atol = tolerance.fixed
            problem = self._describe(lambda x: error(x) > atol + rtol * abs(x.truth), error)
            return Verdict(Measurement(self.name, error(worst), atol + rtol * abs(worst.truth), scale), problem)
        floor = max(tolerance.floor or FLOORS[dtype], self.arrays.floor)
        most = floor + tolerance.multiple * max(own.value, 0)
        mean = floor / 2 + tolerance.multiple * math.sqrt(own.squares / self.size)
        allowed = most * (abs(worst.truth) + scale) + (worst.slack or 0.0)
        measurement = Measurement(self.name, error(worst), allowed, scale, None if worst.precise is None else own_error)
        if relative.value > most:
            problem = self._describe(lambda x: badness(x) > most, badness, allowed)
            return Verdict(measurement, problem, gross=relative.value > 2 * _LOOSE)
        # A few elements say nothing about the spread.
        if self.size >= 64 and (spread := math.sqrt(relative.squares / self.size)) > mean:
            return Verdict(measurement, f"its elements are off by {spread:.2%} on average, where {mean:.2%} is allowed")
        return Verdict(measurement, loose=most > _LOOSE or mean > _LOOSE / 5)

    def _chunks(self) -> Iterator[tuple[int, _Chunk]]:
        """Flat parts in which arithmetic is fastest, each with the position of its first element."""
        start, widen = 0, self.arrays.widen
        on_host = isinstance(widen(self.whole.got[(*[slice(1)] * self.whole.got.ndim, ...)]), np.ndarray)
        for at in _cuts(self.whole.got.shape, _HOST_CHUNK if on_host else _DEVICE_CHUNK):
            chunk = _Chunk(*(None if x is None else widen(x[at]).reshape(-1) for x in self.whole))
            yield start, chunk
            start += len(chunk.got)

    def _wrong_specials(self, chunk: _Chunk) -> Any:
        got, want, precise, slack = chunk
        wrong = ~_finite(got) & _finite(want)
        if self.tolerance.lenient:
            return wrong
        differs = ~_finite(want) & ~_same(got, want)
        if precise is not None:
            # The source may overflow where the engine, which rounds less often, does not.
            differs = differs & ~_finite(precise) & ~_same(got, precise)
        return wrong | (differs if slack is None else differs & _finite(slack))

    def _typical(self) -> float:
        # An odd stride keeps the sample from following one channel.
        truth, positions = self.whole.truth, np.arange(0, self.size, self.size // _SAMPLE | 1)
        picked = truth if len(positions) == self.size else truth[np.unravel_index(positions, tuple(truth.shape))]
        sample = abs(scalar.cast(self.arrays.numpy(picked), DType.F64))
        sample = sample[(sample > 0) & (sample < math.inf)]
        if not sample.size:
            return max(float(abs(chunk.finite_part().truth).max()) for _, chunk in self._chunks())
        return float(min(np.sqrt(np.mean(sample * sample)), 32 * np.quantile(sample, 0.25)))

    def _describe(
        self,
        is_wrong: Callable[[_Chunk], Any],
        badness: Callable[[_Chunk], Any],
        allowed: float | None = None,
        finite: bool = True,
    ) -> str:
        """How many elements are wrong and which is the worst, or nothing. With `finite`, others are passed over."""
        count, worst = 0, _Peak()
        for start, chunk in self._chunks():
            chunk = chunk.finite_part() if finite else chunk
            wrong = is_wrong(chunk)
            count += int(wrong.sum())
            worst.add(badness(chunk) * wrong, start, chunk)
        if not count:
            return ""
        index = [int(i) for i in np.unravel_index(worst.position, tuple(self.whole.got.shape))]
        index, kind = ([int(at[i]) for at, i in zip(self.grid, index)], "sampled ") if self.grid else (index, "")
        a, b = worst.elements.got, worst.elements.want
        text = f"{count} of {self.size} {kind}elements differ; at {index} it is {a:.7g} instead of {b:.7g}"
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
