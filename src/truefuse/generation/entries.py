"""The graphs of the entry points that run the model: "encode", "prefill" and "decode"."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from truefuse import ops
from truefuse.generation.state import Extents, next_of, ranging
from truefuse.generation.tracing import CACHE
from truefuse.ir import DType, Graph, Size, Tracer, Value, Var, coming_from, sym
from truefuse.ir.narrowing import narrowed
from truefuse.passes.hoisting import hoist

_ENCODED = "encoded"
_SHORT, _LONG = 128, 1024
"""The numbers of tokens, in all rows together, that a prompt's variants are tuned for."""
_MOST_SHORT = 384
_FEW_ROWS = 16


def model_graphs(
    graph: Graph, encoder_inputs: Collection[str], extents: Extents, on_gpu: bool
) -> dict[str, list[Graph]]:
    """By entry point, each with its variants. A GPU has more of those: its tiles suit only a narrow range of sizes."""
    found: dict[str, list[Graph]] = {}
    if encoder_inputs:
        encode, graph = hoist(graph, encoder_inputs, _ENCODED)
        names = tuple(map(next_of, encode.output_names))
        encode = Graph(encode.inputs, encode.nodes, encode.outputs, names)
        found["encode"] = _by_tokens(encode, encode.inputs[0].shape[1], extents) if on_gpu else [encode]
    (columns,), chunk = (
        graph.inputs[graph.input_names.index("columns")].shape,
        ranging("columns", 1, extents.chunk, 128),
    )
    prefill = _with_state(_at(graph, {columns: chunk}), "columns")
    # The decoder of an encoder's input is seldom given more than a few tokens.
    found["prefill"] = _by_tokens(prefill, chunk, extents, has_long=not encoder_inputs) if on_gpu else [prefill]
    steps = (_at(graph, {columns: 1, extents.batch(): batch}) for batch in _batches(extents, on_gpu))
    return found | {"decode": [_with_state(x, "column") for x in steps]}


def long_prompts(extents: Extents) -> tuple[int, int] | None:
    """Rows and a length that reach a GPU's variants for many tokens, if it has those."""
    rows = min(extents.max_batch, _MOST_SHORT)
    return (rows, _MOST_SHORT // rows + 1) if extents.max_batch * extents.max_length >= _LONG else None


def _batches(extents: Extents, on_gpu: bool) -> list[Size]:
    """One row has a step of its own, in which every layer is a matrix times a vector."""
    few = [ranging("batch", 2, _FEW_ROWS, _FEW_ROWS)] if on_gpu and extents.max_batch > 2 * _FEW_ROWS else []
    return [1] if extents.max_batch == 1 else [1, *few, extents.batch(least=2, typical=extents.max_batch)]


def _by_tokens(graph: Graph, length: Size, extents: Extents, has_long: bool = True) -> list[Graph]:
    """Variants for few tokens and for many. Each is tuned for several rows, whose logits then share their weights."""
    if not isinstance(length, Var):
        return [_at(graph, {extents.batch(): extents.batch(typical=2)})]

    def tuned(rows: int, tokens: int, limits: Sequence[Size] = ()) -> Graph:
        batch = extents.batch(typical=rows)
        own = ranging(length.name, int(length.lo), int(length.hi), tokens // sym.hint(batch))
        return _at(graph, {extents.batch(): batch, length: own}, limits)

    if not (has_long and long_prompts(extents)):
        return [tuned(2, _SHORT)]
    long = tuned(max(8, _LONG // extents.max_length), _LONG)
    return [tuned(2, _SHORT, [_MOST_SHORT - extents.batch() * length]), long]


def _at(graph: Graph, sizes: Mapping[Size, Size], limits: Sequence[Size] = ()) -> Graph:
    return narrowed(graph, {size: value for size, value in sizes.items() if isinstance(size, Var)}, limits)


def _with_state(graph: Graph, columns: str) -> Graph:
    """Each cache is read from a state and replaces it. `columns` is the name under which those are given."""
    with Tracer() as tracer:
        names = (columns if name == "columns" else name for name in graph.input_names)
        new = {x: tracer.input(name, x.dtype, x.shape) for name, x in zip(names, graph.inputs)}
        states: dict[str, Value] = {}
        for node in graph.nodes:
            operands = [new[x] for x in node.inputs]
            if is_cache := any(CACHE in x.labels for x in node.outputs):
                operands[0] = tracer.input(f"cache{len(states)}", node.output.dtype, node.output.shape)
            with coming_from(node.source):
                new.update(zip(node.outputs, node.clone(operands).outputs))
            if is_cache:
                states[f"cache{len(states)}"] = new[node.output]
        states["logits"] = ops.cast(new[graph.outputs[0]], DType.F32)
        if columns == "columns":
            given = new[graph.inputs[graph.input_names.index(columns)]]
            states["column"] = ops.narrow(given, 0, given.shape[0] - 1, 1)
        return tracer.finish(list(states.values()), [next_of(name) for name in states])
