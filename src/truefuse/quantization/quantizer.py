"""Makes the graph in which a model's layers are quantised."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from truefuse import ops
from truefuse.ir import DType, Graph, Node, Op, Source, Tracer, Value
from truefuse.ir.quantized import LAYER_OPS, is_rounded, weight_position
from truefuse.passes.rewrite import Facts, Rule, rewrite
from truefuse.quantization import activations, smoothing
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


class Quantizer:
    """Set `choices`, or `calibrate`, and then `round_weights`. `parameters` has the model's and those that it adds.

    The arithmetic is done as weights are packed: by the model's framework on the device `home`, or else by NumPy.
    """

    def __init__(self, graph: Graph, parameters: Parameters, how: Quantize, home: Home) -> None:
        self.graph, self.parameters, self.choices = graph, dict(parameters), Choices()
        self.found, self._unfit = find_layers(graph, how)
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

    def quantized(self) -> Graph:
        """Levels get labels, by which verification finds them in an engine."""
        graph = self._rewritten(self.graph, {})
        for position, node in enumerate(graph.nodes):
            if node.source and node.outputs and is_rounded(node.output) and not node.output.labels:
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
        first, arrays = readers[0], dict[str, np.ndarray]()
        if not (seen.calls and is_finite(seen.ends)):
            self.leave(readers if first.has_range else (), "its input has a NaN or an infinity on the calibration data")
            return
        seen = dataclasses.replace(seen, rows=self._packer.placed(seen.rows))
        weights = [spread_rows(self._array(layer)) for layer in readers] if self._may_smooth(readers) else []
        if weights and all(map(is_finite, weights)):
            factors = smoothing.factors(seen, weights, first.kind, functools.partial(_rounded_rows, first))
            if factors is not None:
                arrays["smoothing"], seen = factors, seen.smoothed(factors)
        if first.has_range:
            arrays |= zip(("scale", "zero"), [seen.fp8_scale()] if first.kind == "fp8" else seen.scale_and_zero())
        if first.node.op is Op.CONV:
            arrays["mean"] = on_host(seen.rows.mean(0))
        self.choices.inputs[first.position] = arrays
        self.choices.input_errors[first.position] = relative(_rounded_rows(first, seen), seen.rows)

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
        is_dense = all(x.node.op is not Op.GATHER and x.node.attrs.get("groups", 1) == 1 for x in readers)
        return gains and is_dense and all(self._uses[x.rows] == 1 for x in readers)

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
        arrays = self._input_arrays(layer).items()
        given = {
            key: ops.parameter(self._name(layer, key), DType.of(y.dtype), y.shape) for key, y in arrays if key != "mean"
        }
        factors = given.pop("smoothing", None)
        factors = None if factors is None else ops.expand_dims(factors, range(1, x.ndim - layer.channel_axis))
        if layer.kind == "fp8":
            return activations.to_fp8(x, **given)
        if layer.has_range:
            y = activations.by_range(x, **given, smoothing=factors)
            return ops.cast(y if is_for_weights or factors is None else y * factors, x.dtype)
        wide = x if factors is None else ops.widen(x) * (1 / factors)
        return ops.cast(activations.by_rows(wide) if layer.rounds_input else wide, x.dtype)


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
