"""The module that a compile returns."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from truefuse.build.report import Report
from truefuse.dynamo.partitioning import Block, copy_into, state_of
from truefuse.dynamo.program import Program, attribute
from truefuse.dynamo.runtime import TorchTensorRTModule
from truefuse.dynamo.runtime._TorchTensorRTModule import call_directly
from truefuse.dynamo.signature import Signature, ValuePort


class CompiledModule(fx.GraphModule):
    """Calls its children in turn: engines named `_run_on_acc_N`, and PyTorch parts named `_run_on_gpu_N`.

    Its own tensors are the buffers that the model changes and the weights that PyTorch parts read, under the model's
    names. The rest of the weights are in the engines.
    """

    _signature: Signature
    _split: Report
    """The report without its engines, which hold their own."""

    @staticmethod
    def of(attributes: Mapping[str, Any], graph: fx.Graph, signature: Signature, split: Report) -> CompiledModule:
        module = CompiledModule({**attributes, "_signature": signature}, graph, "CompiledModule")
        module._signature, module._split = signature, split
        return module.eval()

    @property
    def engines(self) -> dict[str, TorchTensorRTModule]:
        return {name: child for name, child in self.named_children() if isinstance(child, TorchTensorRTModule)}

    @property
    def report(self) -> Report:
        return dataclasses.replace(self._split, engines=[child.report for child in self.engines.values()])

    @property
    def written(self) -> set[str]:
        """The names of the buffers and arguments that calls write to."""
        written = []
        for call in self.graph.find_nodes(op="call_module", sort=False):
            child = attribute(self, call.target)
            if isinstance(child, TorchTensorRTModule):
                written += [x for x, a in zip(call.args, child.boundary.arguments) if a.new_contents is not None]
            else:
                state = state_of(child)
                written += [
                    x for x, inner in zip(call.args, child.graph.find_nodes(op="placeholder")) if inner in state
                ]
        return {str(node.target) for node in written if isinstance(node, fx.Node)}

    def recompile(self) -> Any:
        code = super().recompile()
        # Each GraphModule has a class to itself, whose __call__ adds several microseconds of wrappers.
        type(self).__call__ = call_directly  # type: ignore[method-assign]
        return code

    def __reduce__(self) -> tuple[Any, ...]:
        # GraphModule pickles its code and traces that again, which would not give back this class or these children.
        return _restore, (_Record.of(self), self._signature, self._split)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        return _restore(copy.deepcopy(_Record.of(self), memo), self._signature, copy.deepcopy(self._split))

    def __copy__(self) -> CompiledModule:
        return _restore(_Record.of(self), self._signature, self._split)


def assemble(
    program: Program, parts: Sequence[tuple[Block, torch.nn.Module, Sequence[fx.Node]]], split: Report
) -> CompiledModule:
    """Joins up `parts`, each a block, the module that runs it, and the program's values that it is called with."""
    graph, signature = fx.Graph(), program.signature
    attributes: dict[str, Any] = {}

    def method(name: str, *args: Any) -> fx.Node:
        return graph.call_method(name, (graph.get_attr("_signature"), *args))

    values: dict[fx.Node, Any] = dict(zip(program.inputs, signature.emit_inputs(graph, method)))
    checked = {node for _, child, inputs in parts[:1] if isinstance(child, TorchTensorRTModule) for node in inputs}
    for position, (node, port) in enumerate(zip(program.inputs, signature.ports)):
        if node not in checked or isinstance(port, ValuePort):
            method("check", position, values[node])

    def value_of(node: Any) -> Any:
        if isinstance(node, fx.Node) and node.name in program.weights and node not in values:
            weight = program.weights[node.name]
            attributes[weight.name] = weight.tensor.detach() if weight.tensor.requires_grad else weight.tensor
            values[node] = graph.get_attr(weight.name)
        return copy_into(graph, node, values) if isinstance(node, fx.Node) else node

    for position, (block, child, inputs) in enumerate(parts):
        attributes[block.name(position)] = child
        call = graph.call_module(block.name(position), tuple(map(value_of, inputs)))
        lone = isinstance(child, TorchTensorRTModule) and len(block.outputs) == 1
        for index, node in enumerate(block.outputs):
            if isinstance(node, fx.Node):
                values[node] = call if lone else graph.call_function(operator.getitem, (call, index))
    graph.output(signature.emit_results(list(map(value_of, program.results)), method))
    for node in graph.nodes:
        node.meta = {}
    return CompiledModule.of(attributes, graph, signature, split)


@dataclass(frozen=True)
class _Named:
    """Stands for a node, or as a target, for an operator under `torch.ops`."""

    name: str


@dataclass(frozen=True)
class _Record:
    """A GraphModule as data that pickles, which neither its nodes nor operators do."""

    nodes: list[tuple[str, str, Any, Any, Any]]
    attributes: dict[str, Any]

    @staticmethod
    def of(gm: fx.GraphModule) -> _Record:
        def encode(x: Any) -> Any:
            if isinstance(x, torch._ops.OperatorBase):
                return _Named(f"ops.{x}" if isinstance(x, torch._ops.OpOverload) else f"ops.higher_order.{x.name()}")
            return _Named(x.name) if isinstance(x, fx.Node) else x

        nodes, attributes = [], {}
        for node in gm.graph.nodes:
            nodes.append((node.name, node.op, *_map((node.target, node.args, node.kwargs), encode)))
            if node.op in ("get_attr", "call_module") and not isinstance(
                found := attribute(gm, node.target), Signature
            ):
                attributes[node.target] = _Record.of(found) if isinstance(found, fx.GraphModule) else found
        return _Record(nodes, attributes)

    def parts(self) -> tuple[dict[str, Any], fx.Graph]:
        graph, made = fx.Graph(), {}

        def decode(x: Any) -> Any:
            if not isinstance(x, _Named):
                return x
            return functools.reduce(getattr, x.name.split("."), torch) if "." in x.name else made[x.name]

        for name, op, *call in self.nodes:
            made[name] = graph.create_node(op, *_map(tuple(call), decode), name=name)
        restored = {k: fx.GraphModule(*v.parts()) if isinstance(v, _Record) else v for k, v in self.attributes.items()}
        return restored, graph


def _restore(record: _Record, signature: Signature, split: Report) -> CompiledModule:
    return CompiledModule.of(*record.parts(), signature, split)


def _map(arguments: Any, function: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(arguments, function)
