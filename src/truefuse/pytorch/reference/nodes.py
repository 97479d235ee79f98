"""Each node of an fx graph as a small model of its own, for checking its conversion."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from truefuse.frontends.aten import ImportedGraph, ImportOptions, Weight, import_graph, source_of
from truefuse.frontends.aten.meta import dtype_of
from truefuse.frontends.aten.nodes import traced_value
from truefuse.frontends.aten.schema import bind, leaves, parameters, returns_view, unbind
from truefuse.ir import Source
from truefuse.pytorch.reference.eager import isolated
from truefuse.pytorch.trace.graphs import attribute
from truefuse.torch_internals.operators import HigherOrderOperator, OpOverload, short_name
from truefuse.torch_internals.symbolic import SYMBOLIC, FakeTensorMode, ShapeEnv, example
from truefuse.verify.reference import Conversion, Feed, NodeTrial
from truefuse.verify.sizes import Budget, Cost, Range, sample_sizes

MakeTrial = Callable[[fx.GraphModule, Mapping[str, Weight], ImportedGraph, Feed], NodeTrial]

_CPU = torch.device("cpu")
_SMALL = 8
"""Sizes up to this are kept. Larger ones become the next few numbers, so that they stay in order and distinct."""

_NEARBY = 24
_OTHER_SIZES = Budget(run=Cost(0, 1 << 16), seconds=0, least=6, most=6)

_SOUND_ON_THE_CPU = frozenset({"aten", "prims", "quantized_decomposed", "torchvision"})
_TRUSTED_OPERANDS = frozenset({"lengths", "batch_sizes", "input_lengths", "target_lengths", "rois", "random_samples"})
"""Kernels read out of bounds unless these are consistent, so no values are made up for them."""


def maker(node: fx.Node) -> Source:
    return source_of(node.all_input_nodes[0] if node.target is operator.getitem else node)


def conversions(
    module: fx.GraphModule, weights: Mapping[str, Weight], options: ImportOptions, make: MakeTrial
) -> Iterator[Conversion]:
    for node in module.graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            inner = (attribute(module, x.target) for x in node.all_input_nodes if x.op == "get_attr")
            for each in (c for x in inner if isinstance(x, fx.GraphModule) for c in conversions(x, {}, options, make)):
                # Only a node of the outer graph can be left to PyTorch.
                yield dataclasses.replace(each, source=dataclasses.replace(each.source, name=node.name))
        elif isinstance(node.target, OpOverload) and any(_is_tensor(x) for x in leaves(traced_value(node))):
            builtin = not (options.custom and options.custom(node))
            # A view has no branches, so varied inputs to the whole engine show all of it.
            if not (builtin and returns_view(node.target) and short_name(node.target) not in ("to", "type_as")):
                alone = _IsolatedNode(node, weights, options, builtin, make)
                yield Conversion(source_of(node), alone.key(), builtin, alone.trials, alone.at_other_sizes)


@dataclasses.dataclass(frozen=True)
class _IsolatedNode:
    node: fx.Node
    weights: Mapping[str, Weight]
    options: ImportOptions
    builtin: bool
    make: MakeTrial
    symbols: Mapping[sympy.Symbol, int] = dataclasses.field(default_factory=dict)
    """The values of dynamic sizes, where they are not the example's."""

    @property
    def op(self) -> Any:
        return self.node.target

    @functools.cached_property
    def shapes(self) -> dict[fx.Node, list[int]]:
        traced = {x: traced_value(x) for x in self.node.all_input_nodes}
        return {x: [self._number(size) for size in value.shape] for x, value in traced.items() if _is_tensor(value)}

    @functools.cached_property
    def stays_on_its_device(self) -> bool:
        """A library may register a GPU's kernel for the CPU too, and that crashes on the host's memory.

        Made-up integers go to no GPU, where a bad index would spoil the process.
        """
        has_floats = all(traced_value(x).is_floating_point() for x in self.shapes)
        return has_floats and self.op.namespace not in _SOUND_ON_THE_CPU

    def _placed(self, device: torch.device) -> torch.device:
        return device if self.stays_on_its_device else _CPU

    def key(self) -> str:
        sizes, order = next(self._shrinkings()), list(self.shapes)

        def typed(x: fx.Node) -> Any:
            return order.index(x), traced_value(x).dtype, [sizes.get(size, size) for size in self.shapes[x]]

        described = fx.node.map_arg(self._operands(sizes), typed)
        return f"{torch.__version__} {self.op} {self.builtin} {described}"

    def trials(self) -> Iterator[NodeTrial]:
        if self.builtin and _TRUSTED_OPERANDS & {parameter.name for parameter in parameters(self.op)}:
            return
        for sizes in self._shrinkings():
            # A user's converter may want its weights as constants.
            for real_weights in (False,) if self.builtin else (False, True):
                try:
                    with isolated(_CPU), _quiet_fake_tensors():
                        trial = self._trial(sizes, real_weights)
                except Exception as error:
                    logging.getLogger(__name__).debug("%s does not convert at sizes %s: %r", self.node, sizes, error)
                    continue
                yield trial

    def at_other_sizes(self) -> Iterator[NodeTrial]:
        """At small values of its dynamic sizes, where rounding a position goes wrong if it does anywhere."""
        values = leaves([traced_value(x) for x in self.node.all_input_nodes])
        numbers = [n for x in values for n in (x.shape if _is_tensor(x) else [x]) if isinstance(n, SYMBOLIC)]
        ranges = {}
        for symbol in sorted({symbol for n in numbers for symbol in n.node.expr.free_symbols}, key=str):
            if symbol.name not in self.options.ranges:
                return
            low, high, _ = self.options.ranges[symbol.name]
            most = min(high, max(low, 1) + _NEARBY)
            ranges[symbol] = Range(low, most, int(most))

        def cost(chosen: Mapping[sympy.Symbol, int]) -> Cost:
            return Cost(0, sum(map(math.prod, dataclasses.replace(self, symbols=chosen).shapes.values())))

        def has_elements(chosen: Mapping[sympy.Symbol, int]) -> bool:
            return all(min(shape, default=1) > 0 for shape in dataclasses.replace(self, symbols=chosen).shapes.values())

        for sample in sample_sizes(ranges, cost, [has_elements], _OTHER_SIZES) if ranges else ():
            resized = dataclasses.replace(self, symbols=sample.sizes)
            yield from itertools.islice(resized.trials(), 1)

    def _number(self, x: Any) -> Any:
        if not (self.symbols and isinstance(x, SYMBOLIC)):
            return example(x)
        try:
            return x.node.pytype(x.node.expr.xreplace({symbol: sympy.Integer(n) for symbol, n in self.symbols.items()}))
        except (ZeroDivisionError, AssertionError):
            return 0

    def _shrinkings(self) -> Iterator[dict[int, int]]:
        """Every large size, then those of the first operand alone, then none."""
        if self.symbols:
            yield {}
            return
        # Recurrent layers crash PyTorch, even on fake tensors, unless their weights are a whole number of gates.
        if self.builtin and not any(parameter.name in ("hx", "hx_") for parameter in parameters(self.op)):
            first, *others = [set(shape) for shape in self.shapes.values()] or [set()]
            stated = {size for size in leaves(self._operands({})) if isinstance(size, int)}
            every = first.union(*others) if self.shapes else stated
            for chosen in dict.fromkeys(map(frozenset, (every, first.difference(stated, *others)))):
                if large := sorted(size for size in chosen if size > _SMALL):
                    yield {size: _SMALL + rank for rank, size in enumerate(large, 1)}
        yield {}

    def _operands(self, sizes: Mapping[int, int]) -> Any:
        """The node's (args, kwargs) for a trial, with numbers in the place of symbols, and `sizes` replaced."""

        def operand(x: Any, is_size: bool) -> Any:
            x = self._number(traced_value(x)) if isinstance(x, fx.Node) and x not in self.shapes else x
            if isinstance(x, torch.device):
                return self._placed(x)
            return sizes.get(x, x) if is_size and type(x) is int else x

        bound = bind(self.op, self.node.args, self.node.kwargs)
        for each in parameters(self.op):
            bound[each.name] = fx.node.map_aggregate(
                bound[each.name], functools.partial(operand, is_size=each.takes_sizes)
            )
        args, kwargs = unbind(self.op, bound)
        # A user's converter sees the arguments in the form that the model's node has.
        if self.builtin:
            return tuple(args), kwargs
        return tuple(args[: len(self.node.args)]), {name: bound[name] for name in self.node.kwargs}

    def _trial(self, sizes: Mapping[int, int], real_weights: bool) -> NodeTrial:
        graph, copies = fx.Graph(), {}
        with FakeTensorMode(shape_env=ShapeEnv()):
            for given, shape in self.shapes.items():
                copies[given] = graph.placeholder(given.name)
                small, traced = [sizes.get(size, size) for size in shape], traced_value(given)
                copies[given].meta["val"] = torch.empty(small, dtype=traced.dtype, device=self._placed(traced.device))
            args, kwargs = fx.node.map_arg(self._operands(sizes), copies.__getitem__)
            node = graph.create_node("call_function", self.op, args, kwargs, self.node.name)
            args, kwargs = fx.node.map_arg((args, kwargs), traced_value)
            node.meta.update(val=self.op(*args, **kwargs), stack_trace=self.node.meta.get("stack_trace"))
        graph.output(self._results(graph, node))
        module = fx.GraphModule(torch.nn.Module(), graph)
        weights = {x.name: self.weights[x.name] for x in copies if real_weights and x.name in self.weights}
        custom = self.options.custom
        options = ImportOptions(custom=lambda x: custom(self.node) if custom and x is node else None)
        return self.make(module, weights, import_graph(module, weights, options), self._offsets(node))

    def _results(self, graph: fx.Graph, node: fx.Node) -> list[fx.Node]:
        """Of several results, those that the model uses: the others may be scratch space that differs by device."""
        if not isinstance(traced := traced_value(node), list | tuple):
            return [node]
        used = {user.args[1] for user in self.node.users if user.target is operator.getitem and user.users}
        results = []
        for position in (i for i in range(len(traced)) if i in used):
            results.append(graph.call_function(operator.getitem, (node, position)))
            results[-1].meta["val"] = traced[position]
        return results

    def _offsets(self, node: fx.Node) -> Feed:
        bound = bind(self.op, node.args, node.kwargs)
        if not all(isinstance(bound.get(name), fx.Node) for name in ("offsets", "indices")):
            return {}
        offsets, indices = traced_value(bound["offsets"]), traced_value(bound["indices"])
        starts = np.linspace(0, indices.numel(), offsets.numel(), endpoint=bool(bound.get("include_last_offset")))
        return {bound["offsets"].name: starts.astype(dtype_of(offsets.dtype).numpy)}


@contextlib.contextmanager
def _quiet_fake_tensors() -> Iterator[None]:
    """They log a traceback whenever sizes do not fit an operator, which shrunken ones often do not."""
    logger = logging.getLogger(FakeTensorMode.__module__)

    def nothing(record: logging.LogRecord) -> bool:
        return False

    logger.addFilter(nothing)
    try:
        yield
    finally:
        logger.removeFilter(nothing)


def _is_tensor(x: object) -> bool:
    return isinstance(x, torch.Tensor)
