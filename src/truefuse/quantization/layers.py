"""Finds the layers of a graph that can be quantised."""

from __future__ import annotations

from dataclasses import dataclass

from truefuse import ops
from truefuse.ir import DType, Graph, Node, Op, Source, Value, sym
from truefuse.ir.quantized import LAYER_OPS, unpacking, weight_position
from truefuse.passes.rewrite import Facts
from truefuse.quantization.settings import Quantize
from truefuse.quantization.weights import kind_for

ARRIVED = "the model has quantised it already"
_FEWEST_WEIGHTS = 1 << 12
_FEWEST_CHANNELS = 8


@dataclass(frozen=True, eq=False)
class Layer:
    """A matmul, a convolution or an embedding's gather. With `rounds_input`, its input takes 8 bits too.

    `rows` is its weight with an output channel in each row. An embedding and its tied output layer have the same.
    """

    position: int
    node: Node
    source: Source
    rows: Value
    kind: str
    rounds_input: bool

    @property
    def scheme(self) -> str:
        return self.kind if self.rounds_input else f"{self.kind}_weights"

    @property
    def input(self) -> Value:
        return self.node.inputs[0]

    @property
    def channel_axis(self) -> int:
        return 1 if self.node.op is Op.CONV else self.input.ndim - 1

    @property
    def keeps_mean(self) -> bool:
        """Whether a bias makes up for what rounding its weights does to the mean of its input."""
        return self.node.op is Op.CONV

    @property
    def has_range(self) -> bool:
        """Whether its input has a calibrated scale. Otherwise each row is scaled as the engine runs."""
        return self.rounds_input and (self.node.op is Op.CONV or self.kind == "fp8")


def find_layers(graph: Graph, how: Quantize) -> tuple[list[Layer], dict[Source, str]]:
    """Those to quantise, and why any other stays as it is."""
    facts, layers, left = Facts(), list[Layer](), dict[Source, str]()
    for node in graph.nodes:
        facts.learn(node)
        if node.source is None:
            continue
        if any(
            x.op in (Op.MATMUL, Op.CONV)
            for inner in node.attrs.values()
            if isinstance(inner, Graph)
            for x in inner.walk()
        ):
            left[node.source] = "it is a branch or a loop"
        elif node.op not in LAYER_OPS or not _has_weight(node, facts):
            continue
        elif reason := "it is excluded" if how.excludes(node.source) else _obstacle(node):
            left[node.source] = reason
        else:
            rows = node.inputs[weight_position(node)]
            if node.op is Op.MATMUL:
                rows = rows.node.inputs[0] if rows.node.op is Op.TRANSPOSE else ops.swapaxes(rows, 0, 1)
            kind = kind_for(how.scheme, sym.hint(sym.product(rows.shape[1:])))
            rounds_input = how.has_activations and node.op is not Op.GATHER
            layers.append(Layer(len(layers), node, node.source, rows, kind, rounds_input))
    return layers, left


def _obstacle(node: Node) -> str:
    weight = node.inputs[weight_position(node)]
    if not weight.dtype.is_float or weight.dtype.is_float8 or unpacking(weight) or _has_levels(weight):
        return ARRIVED
    if node.op is Op.CONV and (sym.hint(weight.shape[1]) < _FEWEST_CHANNELS or "holes" in node.attrs):
        return "each filter reads few channels"
    return "it has few weights" if sym.hint(weight.size) < _FEWEST_WEIGHTS else ""


def _has_levels(weight: Value) -> bool:
    outputs = (x for node in Graph.of([weight]).nodes for x in node.outputs)
    return any(x.dtype.itemsize == 1 and x.dtype is not DType.BOOL and x.size == weight.size for x in outputs)


def _has_weight(node: Node, facts: Facts) -> bool:
    """Only what comes from parameters alone, and is applied to data."""
    weight = node.inputs[weight_position(node)]
    is_levels = node.op is not Op.GATHER and weight.dtype is DType.I32
    if not (weight.dtype.wide is DType.F32 or is_levels) or (weight.ndim != 2 and node.op is not Op.CONV):
        return False
    is_stored = facts.is_constant(weight) and any(x.op is Op.PARAMETER for x in Graph.of([weight]).nodes)
    return is_stored and not facts.is_constant(node.output)
