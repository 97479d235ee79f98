"""From a module and a description of its inputs to an exported program."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from truefuse.compat.input import Input
from truefuse.errors import Error, InputError, RangeError
from truefuse.pipeline.stack import with_room
from truefuse.pytorch.tensors.kinds import is_strided
from truefuse.pytorch.tensors.layouts import Layout
from truefuse.pytorch.trace import aliasing, autocast, failures, kv_caches
from truefuse.pytorch.trace.arguments import Arguments, DynamicExample, example_of, require_contents, weights_of
from truefuse.pytorch.trace.environment import tracing
from truefuse.pytorch.trace.exclusive import exclusive
from truefuse.pytorch.trace.script.mirror import Mirror
from truefuse.pytorch.trace.script.module import export_script
from truefuse.pytorch.trace.sharded import localised
from truefuse.torch_internals import pytree
from truefuse.torch_internals.distributed import is_sharded
from truefuse.torch_internals.export import markable, tie, without_guard_logs
from truefuse.torch_internals.guards import model_conditions
from truefuse.torch_internals.patches import quantizers
from truefuse.torch_internals.patches.layout_queries import layout_queries
from truefuse.torch_internals.patches.sizes import conversions_of_sizes
from truefuse.torch_internals.size_limits import lines_in_guards
from truefuse.torch_internals.symbolic import example, shape_env_of


def trace(
    mod: torch.nn.Module,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> ExportedProgram:
    """Exports `mod`, with a dynamic size for each axis on which an `Input` has a range. Reads `device` and `strict`."""
    arguments = Arguments.given(inputs, arg_inputs, kwarg_inputs)
    device = arguments.device(kwargs.get("device"), weights_of(mod))
    return export_module(mod, arguments, device, strict=kwargs.get("strict", False))


@exclusive()
def export_module(
    module: torch.nn.Module,
    arguments: Arguments,
    device: torch.device | None,
    *,
    may_return_cache: bool = True,
    **options: Any,
) -> ExportedProgram:
    """Leaves of `arguments` may also be `DynamicExample`. Without a `device`, everything stays where it is.

    The trace is made under the caller's autocast for that device.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"truefuse compiles a torch.nn.Module or an ExportedProgram, not {type(module).__name__}")
    module = placed(module, device)
    if isinstance(module, torch.jit.ScriptModule):
        return export_script(module, arguments, device, lambda plain: export_module(plain, arguments, device))
    if may_return_cache:
        kv_caches.allow_as_results(module, pytree.tree_leaves((arguments.args, arguments.kwargs), kv_caches.is_ours))
    leaves, structure = pytree.tree_flatten((arguments.args, arguments.kwargs))
    varying = [_varying(leaf, device) for leaf in leaves]
    # A tensor that the caller keeps on the host, beside others on the GPU, will come that way in later calls too.
    is_placed = any(isinstance(each.value, torch.Tensor) and each.value.device == device for each in varying)
    values = _apart([example_of(each.value, None if is_placed else device) for each in varying])
    if any(map(is_sharded, weights_of(module))):
        args, kwargs = structure.unflatten(values)
        module = localised(module, args, kwargs, is_dynamic=any(each.dims for each in varying))
        options["strict"] = False
    shapes, marked = torch.export.ShapesCollection(), list(values)
    for position, each in enumerate(varying):
        if each.dims:
            marked[position] = markable(each.value) if isinstance(each.value, int) else values[position]
            shapes[marked[position]] = each.dims
    dynamic_shapes = shapes.dynamic_shapes(module, *structure.unflatten(marked)) if len(shapes) else None
    args, kwargs = structure.unflatten(values)
    device_type = device.type if device else "cpu"
    with autocast.casting(device_type, autocast.ambient(device_type) if device else None):
        attempt = functools.partial(_export, module, args, kwargs, dynamic_shapes=dynamic_shapes, **options)
        is_settled = dynamic_shapes is None or options.get("strict") or device is None or isinstance(module, Mirror)
        exported = attempt() if is_settled else _with_fewest_frozen(attempt)
    _tie_shared_dims(exported, leaves)
    return exported


def placed(module: Any, device: torch.device | None) -> Any:
    """The module, or if its weights are elsewhere, a copy on `device`."""
    devices = {weight.device for weight in weights_of(module)}
    if device:
        require_contents(module)
    if not (device and devices) or device in devices:
        return module
    # Each goes straight to the device. A plain copy would first hold them all a second time where they are.
    moved = {
        id(x): torch.nn.Parameter(x.detach().to(device), x.requires_grad)
        for x in module.parameters()
        if type(x) is torch.nn.Parameter
    }
    return copy.deepcopy(module, moved).to(device)


@with_room
def _export(module: torch.nn.Module, args: Any, kwargs: Any, **options: Any) -> ExportedProgram:
    quantizers.decompress(module)
    with (
        quantizers.traceable(module),
        tracing(module),
        layout_queries() as queries,
        lines_in_guards(),
        without_guard_logs(),
    ):
        try:
            exported = torch.export.export(module, args, kwargs, **options)
        except (Error, MemoryError, Warning):
            raise
        except Exception as error:
            raise failures.explained(error) from error
        aliasing.mark_queried(exported.graph_module, queries)
    return exported


def _with_fewest_frozen(trace: Callable[..., ExportedProgram]) -> ExportedProgram:
    """`int`, `float` and `math.sqrt` freeze a size when they are called, but not when Dynamo reads the call."""
    first: ExportedProgram | Exception
    with conversions_of_sizes() as conversions:
        try:
            first = trace()
        except RangeError as error:
            first = error
    if conversions:
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            second = trace(strict=True)
            if isinstance(first, Exception) or _serves_more(second, first):
                return second
    if isinstance(first, Exception):
        raise first
    return first


def _serves_more(second: ExportedProgram, first: ExportedProgram) -> bool:
    """With fewer conditions on sizes, and with all the writes: Dynamo loses an assignment to a submodule's buffer."""
    conditions = [len(model_conditions(shape_env_of(each))) for each in (first, second)]
    writes = [
        len(each.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)) for each in (first, second)
    ]
    return conditions[1] < conditions[0] and writes[1] >= writes[0]


def _varying(leaf: Any, device: torch.device | None) -> DynamicExample:
    if not isinstance(leaf, Input):
        return leaf if isinstance(leaf, DynamicExample) else DynamicExample(leaf, None)
    least, typical, most = leaf.ranges
    dims = {axis: _dim(least[axis], most[axis]) for axis in range(len(least)) if least[axis] != most[axis]}
    if leaf.is_shape_tensor:
        return DynamicExample(max(typical[0], 2), dims[0]) if dims else DynamicExample(typical[0], None)
    # Export fixes any size that it sees as 0 or 1.
    return DynamicExample(
        leaf.sample([max(n, 2) if axis in dims else n for axis, n in enumerate(typical)], device), dims
    )


def _apart(values: list[Any]) -> list[Any]:
    """Export would take two examples that share memory for one input."""
    storages = set()
    for position, value in enumerate(values):
        if is_strided(value):
            if (storage := value.untyped_storage().data_ptr()) in storages:
                values[position] = Layout.of(value).copy_of(value)
            storages.add(storage)
    return values


def _dim(least: int, most: int) -> Any:
    """A named `Dim` would forbid any other tie between sizes, and any condition that export cannot prove."""
    # Export would fix a size whose range ends at 2. The engine is built for the range that the Input states.
    return Dim.DYNAMIC(min=least, max=max(most, 3))


def _tie_shared_dims(exported: ExportedProgram, leaves: Sequence[Any]) -> None:
    if not any(isinstance(leaf, Input) and leaf.shared_dims for leaf in leaves):
        return
    placeholders = exported.graph.find_nodes(op="placeholder")
    first: dict[str, Any] = {}
    for node, leaf in zip(placeholders[-len(leaves) :], leaves):
        for axis, name in leaf.shared_dims.items() if isinstance(leaf, Input) else ():
            size = node.meta["val"] if leaf.is_shape_tensor else node.meta["val"].shape[axis]
            other = first.setdefault(name, size)
            if example(size) != example(other):
                raise InputError(
                    f"the axes that share the name {name!r} need one opt_shape, and have {example(other)} and "
                    f"{example(size)}"
                )
            if isinstance(size, torch.SymInt) and isinstance(other, torch.SymInt):
                tie(exported, other, size)
