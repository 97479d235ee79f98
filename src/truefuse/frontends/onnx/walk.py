"""Ways through a model's nested graphs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from truefuse.errors import ModelError
from truefuse.frontends.onnx import limits


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
    """`nodes`, and those of their subgraphs."""
    limits.require_within(depth, limits.NESTING, "subgraphs nested to a depth")
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node, depth + 1)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for owner in (model.graph, *model.functions):
        yield from nested_nodes(owner.node)


def expanded_count(model: ModelProto) -> int:
    """The number of nodes once the model's own functions are expanded, found without expanding them."""
    bodies = {(domain_of(f.domain), f.name, f.overload): f.node for f in model.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        limits.require_within(depth, limits.NESTING, "functions nested to a depth")
        total = 0
        for node in nested_nodes(nodes):
            if (key := (domain_of(node.domain), node.op_type, node.overload)) in bodies and key not in counts:
                counts[key] = count(bodies[key], depth + 1)
            total += 1 + counts.get(key, 0)
        return total

    return count(model.graph.node, 0)


def stored_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor that the model stores, wherever it is."""
    nodes = list(all_nodes(model))
    attributes = [a for node in nodes for a in node.attribute] + [a for f in model.functions for a in f.attribute_proto]
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    for graph in graphs:
        yield from graph.initializer
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            sparse.append(attribute.sparse_tensor)
        yield from attribute.tensors
        sparse += attribute.sparse_tensors
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def stored_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}


def reads(node: NodeProto) -> list[str]:
    """The names that `node` needs from the graph around it, those that its subgraphs capture included."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {*(x.name for x in graph.input), *stored_names(graph), *(x for inner in graph.node for x in inner.output)}
        used = [*(name for inner in graph.node for name in reads(inner)), *(x.name for x in graph.output)]
        names += (name for name in used if name not in own)
    return names


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that `outputs` depend on, in an order that can run and otherwise in the file's."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise ModelError(f"the tensor {name!r} is computed twice")
            producers[name] = position
    waits: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (position := pending.pop()) not in waits:
            waits[position] = [producers[name] for name in reads(nodes[position]) if name in producers]
            pending += waits[position]
    done: dict[int, None] = {}
    entered: set[int] = set()
    stack = sorted(waits, reverse=True)
    while stack:
        missing = [position for position in waits[stack[-1]] if position not in done]
        if not missing:
            done[stack.pop()] = None
        elif stack[-1] in entered:
            raise ModelError(f"the graph has a cycle through {list(nodes[stack[-1]].output)}")
        else:
            entered.add(stack[-1])
            stack += missing
    return [nodes[position] for position in done]
