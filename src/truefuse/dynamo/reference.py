"""Eager PyTorch as the reference that an engine is checked against."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from truefuse.dynamo import reference_boundary, reference_case, reference_nodes
from truefuse.dynamo.boundary import EngineCall
from truefuse.dynamo.reference_eager import EagerRun, for_reading, isolated
from truefuse.engine import Engine
from truefuse.errors import InputError
from truefuse.frontends.aten import Imported, ImportOptions, Weight, source_of
from truefuse.frontends.aten.meta import TORCH_DTYPES, dtype_of, from_numpy, real_pairs, to_numpy
from truefuse.frontends.aten.walker import traced_value
from truefuse.ir import SEED, DType, Source
from truefuse.verify.probes import data_inputs, symbols_of
from truefuse.verify.reference import Conversion, Fault, Feed, Reference, Tap, Tensor, Trial


class TorchReference(Reference):
    """Runs `module` node by node, on the device that it was traced on, and compares tensors on `device`."""

    name = "eager PyTorch"

    def __init__(
        self,
        module: fx.GraphModule,
        weights: Mapping[str, Weight],
        imported: Imported,
        device: torch.device,
        options: ImportOptions | None = None,
    ) -> None:
        self.module, self.imported, self.device, self.options = module, imported, device, options or ImportOptions()
        self.nodes = {node.name: node for node in module.graph.nodes}
        self.weights = {name: x for name, x in weights.items() if name not in imported.boundary.argument_names}
        self._runs = 0
        self._last: tuple[Feed, list[reference_boundary.Facts]] | None = None
        self._called: tuple[Engine, Feed, list[reference_boundary.Facts]] | None = None

    def run(self, inputs: Feed, *, precise: bool = False, tap: Tap | None = None) -> Sequence[Tensor]:
        self._runs += 1
        with isolated(self.imported.device, seed=self._runs):
            arguments = self._arguments(inputs)
            eager = self._eager(precise, tap)
            arguments, results = eager(self.imported.boundary.argument_names, arguments)
            if not precise and not (tap and tap.forced):
                self._last = inputs, reference_boundary.facts(self._arguments(inputs), arguments, results)
            return self._outputs(arguments, results, eager.owner)

    def results(self, inputs: Feed) -> list[Any]:
        """What the graph returns, as eager PyTorch lays it out."""
        with isolated(self.imported.device, seed=0):
            return self._eager(False, None)(self.imported.boundary.argument_names, self._arguments(inputs))[1]

    def conversions(self) -> Iterable[Conversion]:
        def trial(module: fx.GraphModule, weights: Mapping[str, Weight], imported: Imported, fixed: Feed) -> Trial:
            reference = TorchReference(module, weights, imported, torch.device("cpu"))
            return Trial(imported.graph, reference, imported.parameters, fixed)

        return reference_nodes.conversions(self.module, self.weights, self.options, trial)

    def source_of(self, label: str) -> Source | None:
        return reference_nodes.maker(self.nodes[label]) if label in self.nodes else None

    def call_engine(self, engine: Engine, inputs: Feed) -> list[np.ndarray] | None:
        boundary, graph = self.imported.boundary, self.imported.graph
        plain = [x for x in boundary.results if x.kind == "output"]
        shown = {x.index for x in plain} | {x.new_contents for x in boundary.arguments}
        retyped = any(step.kind in ("bitcast", "to_real", "to_complex") for x in plain for step in x.steps)
        if retyped or SEED in graph.input_names or not shown >= set(range(len(graph.outputs))):
            return None
        try:
            arguments, results, found = self._call(engine, inputs)
        except InputError:
            return None
        self._called = engine, inputs, found
        return list(map(self.numpy, self._outputs(arguments, results, lambda x: x if x._base is None else x._base)))

    def check_boundary(self, engine: Engine, inputs: Feed) -> Fault | None:
        if (fault := self._boundary_fault(engine, inputs)) is None:
            return None
        written = [x.name for x in self.imported.boundary.arguments if x.new_contents is not None]
        moved = {
            name: np.asarray(inputs[name] + 1, inputs[name].dtype)
            for name in written
            if self.dtype(inputs[name]).is_float
        }
        # A cache that already holds what is written to it may change by rounding alone, on one side only.
        return fault if not moved or self._boundary_fault(engine, {**inputs, **moved}) else None

    def _boundary_fault(self, engine: Engine, inputs: Feed) -> Fault | None:
        if self._last is None or self._last[0] is not inputs:
            self.run(inputs)
        assert self._last is not None
        called, self._called = self._called, None
        found = called[2] if called and called[0] is engine and called[1] is inputs else self._call(engine, inputs)[2]
        # At a size of 0 or 1, eager may return a view where it otherwise copies. No traced graph follows it there.
        as_traced = all(size > 1 for size in symbols_of(self.imported.graph, inputs).values())
        random = len(data_inputs(self.imported.graph)) < len(self.imported.graph.inputs)
        nodes = [self.nodes[name] for name in self.imported.boundary.argument_names]
        nodes += torch.utils._pytree.tree_leaves(self.module.graph.output_node().args[0])
        if len(found) != len(self._last[1]):
            count = len(self.imported.boundary.arguments)
            return Fault("boundary", f"it gives {len(found) - count} results instead of {len(nodes) - count}")
        for node, ours, theirs in zip(nodes, found, self._last[1]):
            if problem := reference_boundary.difference(ours, theirs, as_traced, random):
                source = reference_boundary.to_blame(node, self.module) if isinstance(node, fx.Node) else None
                return Fault("boundary", problem, source_of(source) if source else None)
        return None

    def save_case(self, nodes: Collection[str], tensors: Feed, folder: Path) -> Path | None:
        return reference_case.save(self.module, self.weights, nodes, tensors, folder)

    def widen(self, tensor: Tensor) -> Tensor:
        if self.device.type == "cpu" and self.dtype(tensor) is not DType.F16:
            return super().widen(self.numpy(tensor))
        if not isinstance(tensor, torch.Tensor):
            if not self.dtype(tensor).is_float:
                return tensor
            tensor = for_reading(np.asarray(tensor))
        if not tensor.is_floating_point():
            return self.numpy(tensor)
        wide = tensor.to(self.device).to(TORCH_DTYPES[dtype_of(tensor.dtype).wide])
        return wide.numpy() if self.device.type == "cpu" else wide

    def numpy(self, tensor: Tensor) -> np.ndarray:
        return to_numpy(tensor) if isinstance(tensor, torch.Tensor) else np.asarray(tensor)

    def dtype(self, tensor: Tensor) -> DType:
        return dtype_of(tensor.dtype) if isinstance(tensor, torch.Tensor) else DType.of(tensor.dtype)

    def _call(self, engine: Engine, inputs: Feed) -> tuple[list[Any], list[Any], list[reference_boundary.Facts]]:
        """Calls the engine as a user does. Gives the arguments as it leaves them, the results, and facts about both."""
        with isolated(self.device, seed=0):
            before, arguments = (self._arguments(inputs, self.device) for _ in range(2))
            results = EngineCall(self.imported.boundary, engine)(*arguments)
            return arguments, results, reference_boundary.facts(before, arguments, results)

    def _eager(self, precise: bool, tap: Tap | None) -> EagerRun:
        weights = {
            name: x.tensor.detach().to(self._home(name, self.imported.device)) for name, x in self.weights.items()
        }
        return EagerRun(self.module, weights, precise, tap, any(x.steps for x in self.imported.boundary.results))

    def _home(self, name: str, otherwise: torch.device) -> torch.device:
        traced = traced_value(self.nodes[name]) if name in self.nodes else None
        return traced.device if isinstance(traced, torch.Tensor) and traced.device.type != "meta" else otherwise

    def _arguments(self, inputs: Feed, device: torch.device | None = None) -> list[Any]:
        """Fresh tensors, laid out as the traced ones were."""
        found = []
        for argument in self.imported.boundary.arguments:
            value = argument.value
            if argument.kind == "tensor":
                array = inputs[argument.name]
                order = self.imported.graph.layouts.get(argument.name, range(array.ndim))
                home = "cpu" if argument.on_host else device or self._home(argument.name, self.imported.device)
                value = from_numpy(array.transpose(order)).to(home).permute(np.argsort(order).tolist())
                value = torch.view_as_complex(value) if argument.is_complex else value
            elif argument.kind in ("size", "number"):
                value = len(inputs[argument.name]) if argument.kind == "size" else inputs[argument.name].item()
            found.append(value)
        return found

    def _outputs(self, arguments: Sequence[Any], results: Sequence[Any], owner: Callable[[Any], Any]) -> list[Tensor]:
        """The tensors that the engine's outputs stand for. Those that only carry a size have none."""
        boundary, values = self.imported.boundary, self.imported.graph.outputs
        outputs: list[Tensor] = [None] * len(values)
        for argument, tensor in zip(boundary.arguments, arguments):
            if argument.new_contents is not None:
                outputs[argument.new_contents] = tensor
        for described, result in zip(boundary.results, results, strict=True):
            if described.kind == "number":
                outputs[described.index] = np.array(result, values[described.index].dtype.numpy)
            elif described.kind == "output":
                outputs[described.index] = owner(result) if described.steps else result
        return [real_pairs(x) if isinstance(x, torch.Tensor) else x for x in outputs]
