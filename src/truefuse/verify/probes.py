"""Inputs to try. A user's example may be all zeros or an identity grid, so it is never the only one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from truefuse.ir import SEED, DType, Graph, Op, Value, Var, scalar, sym
from truefuse.ir.control import bind_symbols
from truefuse.ir.graph import HOST_OPS
from truefuse.verify.reference import Feed

_MOST_ELEMENTS = 1 << 30
"""The far end of a range is brought nearer until the graph's tensors have no more elements than this in all."""

_LANDMARKS = np.array([0, 1, -1, 0.5, -0.5, 1.5, -1.5, 2, 2.5, -2.5, 3, -3, 6, -6])


@dataclass(frozen=True)
class Probe:
    """One set of inputs. `fallback` is tried if the model refuses it. An `optional` one is much like the example."""

    name: str
    inputs: Feed
    generated: bool = True
    fallback: Probe | None = None
    optional: bool = False

    def and_fallbacks(self) -> Iterator[Probe]:
        yield self
        if self.fallback:
            yield from self.fallback.and_fallbacks()


def data_inputs(graph: Graph) -> dict[str, Value]:
    return {name: value for name, value in zip(graph.input_names, graph.inputs) if name != SEED}


def symbols_of(graph: Graph, inputs: Feed) -> dict[Var, int]:
    values, known = data_inputs(graph), dict[Var, int]()
    bind_symbols([value.shape for value in values.values()], [inputs[name].shape for name in values], known)
    return known


def invent(graph: Graph) -> Feed:
    """An example at the sizes that kernels are tuned for. Integers are 0 or 1, which nearly any table has rows for."""
    rng = np.random.default_rng(0)
    steering = _steering(graph)

    def fill(value: Value) -> np.ndarray:
        shape = [sym.hint(size) for size in value.shape]
        if value.dtype.is_float:
            return _as(rng.random(shape, np.float32), value.dtype)
        return _as(np.ones(shape, int) if value in steering else rng.integers(0, 2, shape), value.dtype)

    return {name: fill(value) for name, value in data_inputs(graph).items()}


def whole_model_probes(graph: Graph, examples: Sequence[Feed], generated: bool) -> Iterator[Probe]:
    """The examples, a variation of the first, and that at the near and far ends of the dynamic ranges."""
    for position, inputs in enumerate(examples):
        yield Probe(f"given inputs {position}" if position else "example", inputs, generated=False)
    values = data_inputs(graph)
    if not (generated and values):
        return
    example = examples[0] if examples else invent(graph)
    rng, steering = np.random.default_rng(1), _steering(graph)
    gentle = any(node.op is Op.LOOP for node in graph.walk())

    def probe(title: str, base: Feed) -> Probe:
        varied = {name: x if values[name] in steering else _vary(x, rng, gentle) for name, x in base.items()}
        floats = {name: (varied if values[name].dtype.is_float else base)[name] for name in base}
        free = [name for name, value in values.items() if not (value.dtype.is_float or value in steering)]
        zeros = {**floats, **{name: np.zeros_like(base[name]) for name in free}}
        if not free:
            return Probe(title, varied)
        return Probe(title, varied, fallback=Probe(title, floats, fallback=Probe(title, zeros)))

    if not examples:
        yield Probe("generated inputs", example)
    optional = bool(examples) and all(_is_varied(x) for name, x in example.items() if values[name] not in steering)
    yield dataclasses.replace(probe("varied values", example), optional=optional)
    tried = [symbols_of(graph, example)]
    for title, sizes in _ends(graph, tried[0]):
        if sizes not in tried:
            tried.append(sizes)
            shapes = {name: [sym.evaluate(size, sizes) for size in value.shape] for name, value in values.items()}
            yield probe(title, {name: _resize(example[name], shape) for name, shape in shapes.items()})


def revealing_probes(graph: Graph, fixed: Feed) -> Iterator[Probe]:
    """Inputs for one operator that reach both signs, its kinks and bounds, the points between pixels and its tails."""
    values = {name: value for name, value in data_inputs(graph).items() if name not in fixed}
    rng, divisors = np.random.default_rng(2), _divisors(graph)

    def floats(kind: str, shape: list[int]) -> np.ndarray:
        if kind == "positive":
            return rng.uniform(0.05, 0.95, shape)
        x = rng.standard_normal(shape) * {"small": 0.01, "unit": 0.8, "large": 8, "landmark": 2}[kind]
        return np.where(rng.random(shape) < 0.5, rng.choice(_LANDMARKS, shape), x) if kind == "landmark" else x

    for kind in ("unit", "landmark", "positive", "small", "large"):
        shapes = {name: [sym.hint(size) for size in value.shape] for name, value in values.items()}
        drawn = {name: _as(floats(kind, shapes[name]), x.dtype) for name, x in values.items() if x.dtype.is_float}
        probe = None
        # Wide integers come first; narrower ones follow for an operator that takes them as indices or divisors.
        for lo, hi in [(0, 0), (0, 1), (0, 2), (1, 7), (-7, 7)][: 5 if len(drawn) < len(values) else 1]:
            integers = {
                name: _as(rng.integers(*_within(x.dtype, lo, hi), shapes[name], endpoint=True), x.dtype)
                for name, x in values.items()
                if name not in drawn
            }
            integers.update(
                {
                    name: _as(x + (x == 0), values[name].dtype)
                    for name, x in integers.items()
                    if values[name] in divisors
                }
            )
            probe = Probe(f"{kind} values", {**fixed, **drawn, **integers}, fallback=probe)
        assert probe is not None
        yield probe


def _within(dtype: DType, lo: int, hi: int) -> tuple[int, int]:
    return (0, min(hi, 1)) if dtype is DType.BOOL else (max(lo, int(dtype.lowest)), hi)


def _as(array: np.ndarray, dtype: DType) -> np.ndarray:
    return np.asarray(scalar.cast(np.asarray(array), dtype))


def _steering(graph: Graph) -> set[Value]:
    """What says where a scatter writes or how large a tensor is, and floats that hold indices, as boxes do.

    Other values could be invalid there, and not every operator of a framework checks before it reads.
    """
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        steers = node.op in HOST_OPS or not found.isdisjoint(node.outputs)
        operands = node.inputs if steers else node.inputs[2:] if node.op is Op.SCATTER else ()
        found.update(x for x in operands if not x.dtype.is_float)
    found = {value for value in found if value.dtype.is_integer}
    for node in graph.nodes:
        if node.attrs.get("fn") == "cast" and node.inputs[0].dtype.is_float and node.output.dtype.is_integer:
            base = node.inputs[0]
            while base.node.op in (Op.VIEW, Op.RESHAPE, Op.TRANSPOSE):
                base = base.node.inputs[0]
            found.add(base)
    return found | _divisors(graph)


def _divisors(graph: Graph) -> set[Value]:
    """The integers that something is divided by. A zero among them may end a framework's process."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.attrs.get("fn") in ("div", "rem"):
            found.add(node.inputs[1])
        if any(x in found and x.dtype.is_integer for x in node.outputs):
            found.update(node.inputs)
    return {value for value in found if value.dtype.is_integer}


def _is_varied(x: np.ndarray) -> bool:
    """Whether `x` changes along each of its axes and, if it holds floats, has many values of either sign."""
    if DType.of(x.dtype).is_float:
        sample = _as(x.reshape(-1)[:: x.size // 4096 | 1], DType.F64)
        if min(np.unique(side).size for side in (sample[sample < 0], sample[sample > 0])) < 16:
            return False
    return all((x != x.take([0], axis)).any() for axis, size in enumerate(x.shape) if size > 1)


def _vary(x: np.ndarray, rng: np.random.Generator, gentle: bool) -> np.ndarray:
    """Other values of the same kind as those in `x`."""
    dtype = DType.of(x.dtype)
    if x.size == 0:
        return x
    if not dtype.is_float:
        lo, hi = int(x.min()), int(x.max())
        if lo == hi and x.size > 1:
            varied = np.where(rng.random(x.shape) < 0.6, x, _as(np.array(hi == 0), dtype))
            varied[..., 0] = x[..., 0]  # a mask keeps one position in each row
            return varied
        # Offsets, positions and padding masks are valid only in order.
        ordered = x.size == 1 or (x[..., 1:] >= x[..., :-1]).all() or (x[..., 1:] <= x[..., :-1]).all()
        return x if ordered else rng.permuted(x, axis=-1)
    sample = _as(x.reshape(-1)[:: x.size // 65536 | 1], DType.F64)
    if not (abs(sample) < 1e4).all():  # an additive mask
        return x
    noise = rng.standard_normal(x.shape, np.float32)
    if gentle:  # a loop may end only for values like the example's
        return _as(_as(x, dtype.wide) * (1 + 0.02 * noise), dtype)
    mean = float(sample.mean())
    return _as(mean + noise * (float(sample.std()) or abs(mean) or 1.0), dtype)


def _ends(graph: Graph, example: Mapping[Var, int]) -> Iterator[tuple[str, dict[Var, int]]]:
    def elements(sizes: Mapping[Var, int]) -> int:
        counts = (value.size for node in graph.nodes if node.op not in (Op.VIEW, Op.FULL) for value in node.outputs)
        return sum(sym.hint(sym.substitute(count, sizes)) for count in counts)

    yield "smallest sizes", {var: int(min(max(var.lo, 1), var.hi)) for var in example}
    # An odd size leaves a partial tile.
    far = {var: 2 * size + 1 if math.isinf(var.hi) else int(var.hi) for var, size in example.items()}
    title = "larger sizes" if any(math.isinf(var.hi) for var in far) else "largest sizes"
    limit = max(_MOST_ELEMENTS, elements(example)) if example else 0
    while example and elements(far) > limit:
        far, title = {var: (size + example[var]) // 2 for var, size in far.items()}, "larger sizes"
    yield title, far


def _resize(x: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if x.size == 0:
        return np.zeros(shape, x.dtype)
    return np.asarray(x[np.ix_(*(np.arange(new) % old for new, old in zip(shape, x.shape)))])
