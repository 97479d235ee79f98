"""One trace of a transformers model, from which the graphs of all its entry points are made.

The model runs some columns of a batch against a cache of fixed size. That cache is zeros in the trace, and becomes
state afterwards, so nothing here knows how many layers or heads a model has.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from transformers import cache_utils

from truefuse.errors import UnsupportedError
from truefuse.frontends.aten import ImportedGraph, import_graph
from truefuse.generation.state import Extents, ranging
from truefuse.ir import Graph, Op, Size, Value, Var
from truefuse.ir.graph import HOST_OPS
from truefuse.ir.narrowing import narrowed
from truefuse.pipeline.stack import with_room
from truefuse.pytorch.partition.decompose import decompose, opens_subclasses
from truefuse.pytorch.partition.refusals import import_options
from truefuse.pytorch.settings import CompilationSettings
from truefuse.pytorch.trace.arguments import Arguments, DynamicExample
from truefuse.pytorch.trace.export import export_module
from truefuse.pytorch.trace.program import FlatProgram
from truefuse.torch_internals.patches import quantizers
from truefuse.weights import Parameters

CACHE = "truefuse.cache"
"""The label of each value that is a layer's keys or values, with the new ones written in."""

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_BATCH, _COLUMNS, _SOURCE, _CAPACITY = 2, 3, 5, 7
"""The example's sizes."""


@dataclass(frozen=True)
class Traced:
    """`graph` gives the logits of the last of its `columns`. `encoder_inputs` names what only an encoder takes."""

    graph: Graph
    parameters: Parameters
    encoder_inputs: tuple[str, ...]


@with_room
def trace(model: Any, extents: Extents, encoder_example: torch.Tensor | None) -> Traced:
    _require_plain_cache(model)
    rows = torch.zeros((_BATCH, _CAPACITY), dtype=torch.int64, device=model.device)
    per_row = {0: extents.batch(), 1: extents.capacity}
    inputs: dict[str, tuple[torch.Tensor, Mapping[int, Size]]] = {
        "tokens": (rows, per_row),
        "mask": (rows == 0, per_row),
        "positions": (rows.clone(), per_row),
        "columns": (torch.arange(_COLUMNS, device=model.device), {0: ranging("tokens", 1, extents.max_length, 128)}),
    }
    encoded = _encoder_inputs(model, extents, encoder_example) if model.config.is_encoder_decoder else {}
    inputs |= encoded
    varying = {name: DynamicExample(x, dict.fromkeys(axes, Dim.DYNAMIC)) for name, (x, axes) in inputs.items()}
    quantizers.decompress(model)
    with torch.no_grad():
        exported = export_module(FixedCacheStep(model), Arguments((), varying), model.device, may_return_cache=False)
        imported = _imported(exported, model.device)
    graph = imported.graph
    if written := imported.boundary.mutated:
        raise UnsupportedError(
            f"{type(model).__name__} writes to {written[0]} as it runs, which generation cannot keep"
        )
    if host := next((x for x in graph.nodes if x.op in HOST_OPS and x.op is not Op.ASSUME), None):
        raise UnsupportedError(f"{host.source} makes the host branch, loop or read a size in every step")
    sizes = {
        symbol: size
        for name, x in zip(graph.input_names, graph.inputs)
        for axis, size in inputs[name][1].items()
        if isinstance(symbol := x.shape[axis], Var)
    }
    for cache in graph.outputs[1:]:
        _scatter_behind(cache).label(CACHE)
    graph = dataclasses.replace(graph, outputs=graph.outputs[:1], output_names=("logits",), layouts={})
    return Traced(narrowed(graph, sizes), imported.parameters, tuple(encoded))


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def decoder_arguments(model: Any, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> dict[str, Any]:
    """The keywords under which `generate` would pass these."""
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    arguments = {f"{prefix}input_ids": tokens, f"{prefix}attention_mask": mask}
    if takes(model, name := f"{prefix}position_ids"):
        arguments[name] = positions
    return arguments


class FixedCacheStep(torch.nn.Module):
    """Gives the last logits, and then each layer's keys and values."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        # With the model's own members, so that weights and layers keep the names that the user knows.
        for members in ("_modules", "_parameters", "_buffers"):
            vars(self)[members] = dict(vars(model)[members])
        vars(self)["source"] = model

    def forward(
        self, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor, **encoded: Any
    ) -> list[torch.Tensor]:
        model, written = vars(self)["source"], list[torch.Tensor]()
        cache: Any = _FixedCache(columns, mask.shape[1], written)
        if model.config.is_encoder_decoder:
            cache = cache_utils.EncoderDecoderCache(cache, cache_utils.DynamicCache())
        arguments = decoder_arguments(model, tokens.index_select(1, columns), mask, positions.index_select(1, columns))
        arguments["cache" if takes(model, "cache") else "past_key_values"] = cache
        if takes(model, "logits_to_keep"):
            arguments["logits_to_keep"] = 1
        logits = model(**arguments, **encoded, use_cache=True, return_dict=True).logits
        if not written:
            raise UnsupportedError(f"{type(model).__name__} keeps no cache of keys and values")
        return [logits[:, -1].to(torch.float32, copy=True), *written]


class _FixedLayer(cache_utils.CacheLayerMixin):
    """A sliding window's layer is like any other: its mask hides the old keys, and attention skips those."""

    is_compileable, is_sliding = True, False

    def __init__(self, columns: torch.Tensor, capacity: int, written: list[torch.Tensor]) -> None:
        super().__init__()
        self.columns, self.capacity, self.written = columns, capacity, written

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """There is nothing to allocate."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.keys, self.values = (
            x.new_zeros((*x.shape[:2], self.capacity, x.shape[3])).index_copy(2, self.columns, x)
            for x in (key_states, value_states)
        )
        self.written += (self.keys, self.values)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity, 0

    def get_seq_length(self) -> Any:
        return self.columns[0]

    def get_max_length(self) -> int:
        return self.capacity


class _FixedCache(cache_utils.Cache):
    """Its first layer answers for the sizes, and others are added as the model reaches them."""

    def __init__(self, columns: torch.Tensor, capacity: int, written: list[torch.Tensor]) -> None:
        layer: Any = functools.partial(_FixedLayer, columns, capacity, written)
        super().__init__(layer_class_to_replicate=layer)
        self.first: _FixedLayer = layer()
        self.layers.append(self.first)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.first.get_mask_sizes(query_length)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.first.get_seq_length()


def _imported(exported: ExportedProgram, device: torch.device) -> ImportedGraph:
    """A tensor subclass, which is what torchao makes of a weight, is first taken apart."""
    program, settings = FlatProgram.of(exported), CompilationSettings()
    if opens_subclasses(program):
        program = decompose(exported, settings, False, [], device.type, None)
    return import_graph(program.gm, program.weights, import_options(program, settings))


def _require_plain_cache(model: Any) -> None:
    kinds = {type(layer) for layer in cache_utils.DynamicCache(config=model.config).layers}
    if others := sorted(kind.__name__ for kind in kinds.difference(_PLAIN_LAYERS)):
        raise UnsupportedError(
            f"{type(model).__name__} has cache layers of the kind {others[0]}, and only keys and values are kept"
        )


def _encoder_inputs(
    model: Any, extents: Extents, example: torch.Tensor | None
) -> dict[str, tuple[torch.Tensor, Mapping[int, Size]]]:
    if model.main_input_name == "input_ids":
        tokens = torch.zeros((_BATCH, _SOURCE), dtype=torch.int64, device=model.device)
        axes = {0: extents.batch(), 1: ranging("source", 1, extents.max_length, 64)}
        return {"input_ids": (tokens, axes), "attention_mask": (torch.ones_like(tokens), axes)}
    config = model.config
    if example is not None:
        shape = tuple(example.shape[1:])
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    else:
        raise UnsupportedError(f"the shape of {model.main_input_name} is not known; pass a batch as encoder_example")
    features = torch.zeros((_BATCH, *shape), dtype=model.dtype, device=model.device)
    return {model.main_input_name: (features, {0: extents.batch()})}


def _scatter_behind(cache: Value) -> Value:
    while cache.node.op is not Op.SCATTER:
        (cache,) = cache.node.inputs
    return cache
