"""Makes the graph in which a model's layers are quantised."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from truefuse import ops
from truefuse.errors import UnsupportedError
from truefuse.ir import DType, Graph, Node, Op, Source, Tracer, Value
from truefuse.ir.quantized import LAYER_OPS, is_rounded, weight_position
from truefuse.passes.rewrite import Facts, Rule, rewrite
from truefuse.passes.upsampling import fold_upsampling
from truefuse.quantization import activations, parts, smoothing
from truefuse.quantization.activations import Observer
from truefuse.quantization.arrays import is_finite, library, on_host
from truefuse.quantization.choices import Choices
from truefuse.quantization.errors import relative
from truefuse.quantization.layers import Layer, find_layers
from truefuse.quantization.settings import Quantize
from truefuse.quantization.weights import QuantizedMatrix, lost_mean, on_grid, smoothed, spread_rows
from truefuse.verify.reference import Tensor
from truefuse.weights import Home, Parameters
from truefuse.weights.store import packer_for

_MOST_LOSS = 4
"""Rounding the parts of a concatenation once for all its readers may multiply a layer's squared error by this."""


class Quantizer:
    """Set `choices`, or `calibrate`, and then `round_weights`. `parameters` has the model's and those that it adds.

    The arithmetic is done as weights are packed: by the model's framework on the device `home`, or else by NumPy.
    """

    def __init__(self, graph: Graph, parameters: Parameters, how: Quantize, home: Home) -> None:
        self.found, self._unfit = find_layers(graph, how)
        # Levels cannot be summed, so taps are summed before they are rounded.
        self.graph = fold_upsampling(graph, {layer.node for layer in self.found if layer.rounds_input})
        if self.graph is not graph:
            self.found, self._unfit = find_layers(self.graph, how)
        self.parameters, self.choices = dict(parameters), Choices()
        self._packer = packer_for(parameters, home)
        self._matrices: dict[Value, QuantizedMatrix] = {}
        self._readers: dict[Value, list[Layer]] = defaultdict(list)
        for layer in self.found:
            self._readers[layer.input].append(layer)
        self._uses = Counter(layer.rows for layer in self.found)

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.found if layer.position not in self.choices.left]

    @property
    def left(self) -> dict[Source, str]:
        """Why any other layer is not quantised."""
        return self._unfit | {self.found[position].source: why for position, why in self.choices.left.items()}

    @functools.cached_property
    def observers(self) -> dict[Value, Observer]:
        """The inputs that calibration watches."""
        return {
            x: Observer() for x, readers in self._readers.items() if readers[0].has_range or self._may_smooth(readers)
        }

    def observing(self, keeps_outputs: bool) -> Graph:
        """The float graph with an output for each of `observers`. Those come last, if it `keeps_outputs` of its own."""
        graph = self.graph
        read = [activations.summary(x, self._readers[x][0].channel_axis) for x in self.observers]
        outputs = dict(zip(graph.output_names, graph.outputs)) if keeps_outputs else {}
        outputs |= {f"truefuse.summary{i}": x for i, x in enumerate(read)}
        earlier, tracer = set(graph.nodes), Tracer()
        tracer.inputs += graph.inputs
        tracer.nodes += (*graph.nodes, *(node for node in Graph.of(read).nodes if node not in earlier))
        layouts = {name: order for name, order in graph.layouts.items() if name in (*graph.input_names, *outputs)}
        return tracer.finish(list(outputs.values()), list(outputs), layouts)

    def calibrate(self) -> None:
        """From what the `observers` have seen."""
        with self._packer.working():
            for x, seen in self.observers.items():
                self._calibrate(self._readers[x], seen)
            images = [x for x, readers in self._readers.items() if self._may_join(readers)]
            for family in parts.find_families(self.graph, images, {layer.node for layer in self.layers}):
                self._calibrate_together(family)

    def round_weights(self) -> None:
        with self._packer.working():
            for layer in self.layers:
                self._round(layer)

    def error_of(self, layer: Layer) -> float | None:
        """What rounding does to its operands."""
        if (matrix := self._matrices.get(layer.rows)) is None:
            return None
        return math.hypot(matrix.error, self.choices.input_errors.get(self._input_key(layer), 0))

    def leave(self, layers: Iterable[Layer], reason: str) -> None:
        self.choices.left.update((layer.position, reason) for layer in layers)

    def take_back(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            del self.choices.left[layer.position]

    def adopt(self, other: Quantizer) -> None:
        """The choices that were made for the same model in another precision."""
        if [(x.source, x.kind) for x in self.found] != [(x.source, x.kind) for x in other.found]:
            raise UnsupportedError("mixed precision changes which layers this model has; give `quantize` alone")
        self.choices = other.choices

    def quantized(self) -> Graph:
        """Levels get labels, by which verification finds them in an engine."""
        graph = self._rewritten(self.graph, {})
        joined = {x for node in graph.nodes if node.op is Op.CONCAT for x in node.inputs if x.dtype.itemsize == 1}
        for position, node in enumerate(graph.nodes):
            is_levels = node.outputs and (is_rounded(node.output) or node.output in joined)
            if node.source and is_levels and not node.output.labels:
                node.output.label(f"{node.source.name}.levels{position}")
        return graph

    def switchable(self) -> Graph:
        """One graph for every choice of `layers`, so that trying a choice takes no build."""
        # With an input for each, like layers keep like kernels.
        switches = {x: Node(Op.INPUT, [], {"name": _switch_name(x)}, [(DType.BOOL, ())]).output for x in self.layers}
        graph = dataclasses.replace(self.graph, inputs=(*self.graph.inputs, *switches.values()))
        return self._rewritten(graph, switches)

    def switches(self, positions: Collection[int]) -> dict[str, np.ndarray]:
        """The further inputs with which the switchable graph quantises just these layers."""
        return {_switch_name(layer): np.array(layer.position in positions) for layer in self.layers}

    def _calibrate(self, readers: Sequence[Layer], seen: Observer) -> None:
        first = readers[0]
        if not (seen.calls and is_finite(seen.ends)):
            self.leave(readers if first.has_range else (), "its input has a NaN or an infinity on the calibration data")
            return
        seen = dataclasses.replace(seen, rows=self._packer.placed(seen.rows))
        weights = [spread_rows(self._array(layer)) for layer in readers] if self._may_smooth(readers) else []
        self._choose(readers, seen, _rounding_for(first, seen, weights if all(map(is_finite, weights)) else []))

    def _calibrate_together(self, family: parts.Family) -> None:
        """Its inputs get one scale and zero, and the same smoothing for a part, unless one of them loses too much."""
        readers = {x: self._readers[x] for x in family.channels}
        weights = {x: [on_host(spread_rows(self._array(layer))) for layer in readers[x]] for x in readers}
        wide = [family.widened(x, rows) for x in readers for rows in weights[x]]
        if not all(map(is_finite, wide)):
            return
        first, whole = next(iter(readers.values()))[0], family.observer(self.observers)
        common = _rounding_for(first, whole, wide if first.kind == "int8" else [], family.widths)
        shares = {x: {key: y[at] if y.ndim else y for key, y in common.items()} for x, at in family.channels.items()}

        def error(x: Value, arrays: Mapping[str, np.ndarray]) -> float:
            rounded = functools.partial(Observer.rounded, scale=arrays["scale"], zero=arrays.get("zero"))
            factors = arrays.get("smoothing", np.ones(len(family.channels[x]), np.float32))
            return smoothing.error(self.observers[x], weights[x], first, rounded, factors)

        if all(error(x, shares[x]) <= _MOST_LOSS * error(x, self._input_arrays(readers[x][0])) for x in readers):
            for x in readers:
                self._choose(readers[x], self.observers[x], shares[x] | {"by_parts": np.array(True)})

    def _choose(self, readers: Sequence[Layer], seen: Observer, arrays: dict[str, np.ndarray]) -> None:
        """Each reader has an entry, as at other shapes or in mixed precision they may not share their input."""
        if "smoothing" in arrays:
            seen = seen.smoothed(arrays["smoothing"])
        if readers[0].keeps_mean:
            arrays["mean"] = on_host(seen.rows.mean(0))
        error = relative(_rounded_rows(readers[0], seen), seen.rows)
        for layer in readers:
            self.choices.inputs[layer.position], self.choices.input_errors[layer.position] = arrays, error

    def _round(self, layer: Layer) -> None:
        arrays = self._input_arrays(layer)
        self.parameters.update((self._name(layer, key), array) for key, array in arrays.items())
        if layer.rows in self._matrices and "mean" not in arrays:
            return
        if not is_finite(array := self._array(layer)):
            self.leave([layer], "its weights have a NaN or an infinity")
            return
        factors = arrays.get("smoothing")
        if "mean" in arrays:
            filters = smoothed(array, factors)
            self.parameters[_bias_name(layer)] = lost_mean(filters, layer.kind, arrays["mean"], layer.node["groups"])
        if layer.rows not in self._matrices:
            name = f"truefuse.matrix{layer.position}"
            matrix = QuantizedMatrix.of(name, array, layer.kind, factors, self._packer.source)
            self._matrices[layer.rows] = matrix
            self.parameters.update(matrix.arrays)

    def _may_smooth(self, readers: Sequence[Layer]) -> bool:
        """A weight that two layers share cannot be smoothed for either. Fp8 has no need of it."""
        gains = readers[0].kind == "int4" or readers[0].scheme == "int8"
        return gains and all(map(self._owns_dense_weight, readers))

    def _may_join(self, readers: Sequence[Layer]) -> bool:
        is_ready = readers[0].has_range and readers[0].position in self.choices.inputs
        return is_ready and all(x.node.op is Op.CONV and self._owns_dense_weight(x) for x in readers)

    def _owns_dense_weight(self, layer: Layer) -> bool:
        is_dense = layer.node.op is not Op.GATHER and layer.node.attrs.get("groups", 1) == 1
        return is_dense and self._uses[layer.rows] == 1

    def _array(self, layer: Layer) -> Tensor:
        """A filter is stored as it is summed, with its channels last."""
        array = self._packer.placed(next(self._packer.results([layer.rows.node])))
        return library(array).moveaxis(array, 1, -1).reshape(len(array), -1)

    def _input_key(self, layer: Layer) -> int:
        return self._readers[layer.input][0].position

    def _input_arrays(self, layer: Layer) -> dict[str, np.ndarray]:
        return self.choices.inputs.get(self._input_key(layer), {})

    def _name(self, layer: Layer, key: str) -> str:
        return f"truefuse.input{self._input_key(layer)}.{key}"

    def _rewritten(self, graph: Graph, switches: Mapping[Layer, Value]) -> Graph:
        pending = {layer.node: layer for layer in self.layers}
        images = {
            x.input: [y for y in self._readers[x.input] if y.node in pending]
            for x in self.layers
            if x.node.op is Op.CONV and x.has_range
        }
        added, users = set[Node](), graph.users()

        def chosen(rounded: Value, plain: Value, layers: Iterable[Layer], facts: Facts) -> Value:
            if not switches or rounded is plain:
                return rounded
            is_on = (facts.new(switches[layer]) for layer in layers)
            return ops.where(functools.reduce(operator.or_, is_on), rounded, plain)

        def quantize(node: Node, facts: Facts) -> Value | None:
            if (layer := pending.pop(facts.original, None)) is None:
                return None
            operands = zip(self._operands(layer, node), node.inputs)
            y = node.clone([chosen(x, plain, [layer], facts) for x, plain in operands]).output
            if _bias_name(layer) not in self.parameters:
                return y
            bias = ops.parameter(_bias_name(layer), DType.F32, self.parameters[_bias_name(layer)].shape)
            return chosen(y + ops.expand_dims(bias, range(1, y.ndim - 1)), y, [layer], facts)

        def add_levels(node: Node, facts: Facts) -> Value | None:
            """A residual is read from the levels that a convolution reads, so that no floats need be stored."""
            old = facts.original
            if old.op is not Op.ELEMENTWISE or old in added or images.keys().isdisjoint(old.inputs):
                return None
            if any(x.attrs.get("fn") != "add" for x in (users[old.output] if old["fn"] == "cast" else [old])):
                return None
            added.add(old)
            operands = [
                chosen(self._rounded(images[x][0], y, is_for_weights=False), y, images[x], facts)
                if x in images and x.node.op is not Op.INPUT
                else y
                for x, y in zip(old.inputs, node.inputs)
            ]
            return node.clone(operands).output

        return rewrite(graph, [*(Rule(op, quantize) for op in LAYER_OPS), Rule(Op.ELEMENTWISE, add_levels)])

    def _operands(self, layer: Layer, node: Node) -> list[Value]:
        operands, position = list(node.inputs), weight_position(node)
        rows = ops.cast(self._matrices[layer.rows].dequantized(), operands[position].dtype)
        if node.op is Op.CONV:
            filters, channels, *taps = operands[position].shape
            order = (0, len(taps) + 1, *range(1, len(taps) + 1))
            rows = ops.transpose(ops.reshape(rows, (filters, *taps, channels)), order)
        operands[position] = ops.swapaxes(rows, 0, 1) if node.op is Op.MATMUL else rows
        if node.op is not Op.GATHER:
            operands[0] = self._rounded(layer, operands[0])
        return operands

    def _rounded(self, layer: Layer, x: Value, is_for_weights: bool = True) -> Value:
        """Smoothed, if it `is_for_weights` that were."""
        arrays = self._input_arrays(layer)
        with activations.shared_with_residuals():
            scale, zero, factors = (
                ops.parameter(self._name(layer, key), DType.of(arrays[key].dtype), arrays[key].shape)
                if key in arrays
                else None
                for key in ("scale", "zero", "smoothing")
            )
            factors = None if factors is None else ops.expand_dims(factors, range(1, x.ndim - layer.channel_axis))
        if scale is None:
            wide = x if factors is None else ops.widen(x) * (1 / factors)
            return ops.cast(activations.by_rows(wide) if layer.rounds_input else wide, x.dtype)
        whole = functools.partial(activations.by_range, steps=scale if factors is None else scale * factors, zero=zero)
        if "by_parts" in arrays:
            levels = parts.by_parts(x, functools.partial(self._levels_of_part, arrays))
        else:
            levels = parts.before_views(x, whole) if layer.node.op is Op.CONV else whole(x)
        with activations.shared_with_residuals():
            y = ops.dequantize(levels, scale, zero)
            return ops.cast(y if is_for_weights or factors is None else y * factors, x.dtype)

    def _levels_of_part(self, arrays: Mapping[str, np.ndarray], channels: slice, part: Value) -> Value:
        """Equal arrays are one parameter, so all the inputs that have a part get the very same levels."""

        def shared(array: np.ndarray) -> Value:
            digest = hashlib.sha256(repr((part.labels, array.dtype, array.shape)).encode() + array.tobytes())
            name = f"truefuse.part.{digest.hexdigest()[:16]}"
            self.parameters.setdefault(name, array)
            return ops.parameter(name, DType.of(array.dtype), array.shape)

        steps = arrays["scale"]
        if "smoothing" in arrays:
            steps = (steps * arrays["smoothing"][channels]).reshape(-1, *[1] * (part.ndim - 2))
        return activations.by_range(part, shared(steps), shared(arrays["zero"]) if "zero" in arrays else None)


def _rounding_for(
    layer: Layer, seen: Observer, weights: Sequence[Tensor], widths: Sequence[int] = ()
) -> dict[str, np.ndarray]:
    """Of its input, which without `weights` is not smoothed."""
    arrays, rounded = dict[str, np.ndarray](), functools.partial(_rounded_rows, layer)
    if weights and (factors := smoothing.factors(seen, weights, layer, rounded, widths)) is not None:
        arrays["smoothing"], seen = factors, seen.smoothed(factors)
    if layer.has_range:
        arrays |= zip(("scale", "zero"), [seen.fp8_scale()] if layer.kind == "fp8" else seen.scale_and_zero())
    return arrays


def _switch_name(layer: Layer) -> str:
    return f"truefuse.switch{layer.position}"


def _bias_name(layer: Layer) -> str:
    """Of what gives a convolution's results their mean back."""
    return f"truefuse.bias{layer.position}"


def _rounded_rows(layer: Layer, seen: Observer) -> Tensor:
    """What the layer makes of the sample of its input, with no clipping."""
    if layer.has_range:
        return seen.rounded(seen.fp8_scale()) if layer.kind == "fp8" else seen.rounded(*seen.scale_and_zero([1]))
    return on_grid(seen.rows, "int8") if layer.rounds_input else seen.rows
