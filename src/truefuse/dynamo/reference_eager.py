"""Runs an fx graph eagerly, one node at a time: in float64 if asked, and with its inner tensors read or replaced."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from truefuse.frontends.aten.meta import from_numpy
from truefuse.frontends.aten.walker import traced_value
from truefuse.verify.reference import Tap

_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
_BIT_EXACT = frozenset({"aten.view.dtype", "aten.view_copy.dtype", "aten._assert_tensor_metadata.default"})


@contextlib.contextmanager
def isolated(device: torch.device, seed: int) -> Iterator[None]:
    """Plain eager execution, whatever the caller is tracing, that leaves the random generators as they were."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index or 0])
    states = [generator.get_state() for generator in generators]
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states):
                generator.set_state(state)


def for_reading(array: np.ndarray) -> torch.Tensor:
    """A tensor that shares the array's memory, where PyTorch allows that."""
    if array.flags.writeable and array.dtype.isbuiltin == 1 and min(array.strides, default=0) >= 0:
        return torch.from_numpy(np.asarray(array))
    return from_numpy(array)


def storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class EagerRun:
    """One run. With `track_owners`, `owner` can afterwards tell which tensor a result is a view of."""

    def __init__(
        self,
        module: fx.GraphModule,
        weights: Mapping[str, torch.Tensor],
        precise: bool,
        tap: Tap | None,
        track_owners: bool,
    ) -> None:
        self.module, self.weights, self.precise, self.tap = module, weights, precise, tap
        self.owners: dict[int, tuple[Any, ...]] | None = {} if track_owners else None
        self.read_only = {storage_of(tensor) for tensor in weights.values()} if tap else set()

    def __call__(self, names: Sequence[str], arguments: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The arguments as the graph leaves them, and the leaves of its result."""
        given = dict(zip(names, map(self._widened, arguments)))
        env: dict[fx.Node, Any] = {}
        last_use = {operand: node for node in self.module.graph.nodes for operand in node.all_input_nodes}
        for node in self.module.graph.nodes:
            if node.op == "placeholder":
                env[node] = given[node.name] if node.name in given else self.weights[node.name]
            elif node.op == "get_attr":
                env[node] = operator.attrgetter(str(node.target))(self.module)
                if isinstance(env[node], torch.Tensor):
                    self.read_only.add(storage_of(env[node]))
            elif node.op == "call_function":
                env[node] = self._tapped(node.name, self._call(node, env))
                for operand in node.all_input_nodes:
                    if last_use[operand] is node:
                        del env[operand]
        results = fx.node.map_arg(self.module.graph.output_node().args[0], env.__getitem__)
        return list(given.values()), pytree.tree_leaves(results)

    def owner(self, view: torch.Tensor) -> torch.Tensor:
        assert self.owners is not None
        if storage_of(view) not in self.owners:
            return view
        dtype, *layout = self.owners[storage_of(view)]
        return torch.empty(0, dtype=dtype, device=view.device).set_(view.untyped_storage(), *layout)

    def _call(self, node: fx.Node, env: Mapping[fx.Node, Any]) -> Any:
        target: Any = node.target
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), env.__getitem__)
        if not self.precise:
            result = target(*args, **kwargs)
        else:
            result = None
            if str(target) not in _BIT_EXACT:
                args, kwargs = fx.node.map_aggregate((args, kwargs), self._widened)
                with contextlib.suppress(RuntimeError, TypeError):
                    result = [target(*args, **kwargs)]
            if result is None:
                # The operator has no float64 kernel, so it runs as traced.
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: _as_traced(x, env[x]))
                result = [target(*args, **kwargs)]
            result = fx.node.map_aggregate(result[0], self._widened)
        if getattr(target, "_opname", None) in _UNINITIALISED and isinstance(result, torch.Tensor):
            # Any contents would be right, and engines give zeros.
            result.fill_(0)
        if self.owners is not None and target is not operator.getitem:
            read = {storage_of(x) for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
            for x in reversed(pytree.tree_leaves(result)):
                if isinstance(x, torch.Tensor) and storage_of(x) not in read:
                    self.owners[storage_of(x)] = x.dtype, x.storage_offset(), x.shape, x.stride()
        return result

    def _widened(self, x: Any) -> Any:
        if self.precise and isinstance(x, torch.dtype) and x in _NARROW:
            return torch.float64
        return x.double() if self.precise and isinstance(x, torch.Tensor) and x.dtype in _NARROW else x

    def _tapped(self, name: str, result: Any) -> Any:
        if self.tap is None or not isinstance(result, torch.Tensor):
            return result
        if name in self.tap.watched:
            self.tap.observe(name, result.clone())
        if name not in self.tap.forced:
            return result
        forced = for_reading(self.tap.forced[name]).to(result.device)
        if forced.shape != result.shape or storage_of(result) in self.read_only:
            return forced.to(result.dtype, memory_format=torch.contiguous_format, copy=True)
        # Written in place, so that its views follow. A broadcast cannot be written to, and follows its base.
        is_broadcast = any(stride == 0 and size > 1 for stride, size in zip(result.stride(), result.shape))
        return result if is_broadcast else result.copy_(forced)


def _as_traced(node: fx.Node, value: Any) -> Any:
    traced = traced_value(node)
    return value.to(traced.dtype) if isinstance(value, torch.Tensor) and isinstance(traced, torch.Tensor) else value
