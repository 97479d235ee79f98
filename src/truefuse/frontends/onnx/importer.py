"""Turns an ONNX model into IR."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, defs, helper

from truefuse import ops
from truefuse.errors import Error, GraphError, ModelError, UnsupportedError
from truefuse.frontends.onnx import limits, schemas, walk
from truefuse.frontends.onnx.contents import SYMBOLIC_LIMIT, Contents, Unknown, is_small
from truefuse.frontends.onnx.context import FAR, Body, Context, NotStatic
from truefuse.frontends.onnx.model import Model
from truefuse.frontends.onnx.registry import CONVERTERS, MICROSOFT
from truefuse.frontends.onnx.schemas import find_schema, is_function
from truefuse.frontends.onnx.types import Narrow, held, holder, typed
from truefuse.ir import SEED, DType, Node, Op, Size, Source, Tracer, Value, Var, coming_from, sym
from truefuse.ir.graph import current_tracer

_LITERAL_FLOATS = 16
"""Stored floats up to this count are scalars, scales or the like. Longer tensors are weights."""
_LITERAL_INDICES = 1 << 16
_LITERAL_MASK = 1 << 22
_TYPICAL_SIZE = 128
"""What kernels are tuned for where a size depends on the data."""
_MALFORMED = (Error, ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError, StopIteration)


class Missing:
    """Stands for the results of a node that could not be converted, so that the search for others can go on."""


class _BodyFailed(Exception):
    """A subgraph holds a node that could not be converted, and that is already on the list."""


@dataclass(frozen=True)
class Scope:
    """The names in view. Inside a function, `attributes` are the call's and `caller` is where the call stands."""

    opsets: Mapping[str, int]
    names: ChainMap[str, Any] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    caller: Source | None = None
    is_main: bool = False

    def child(self) -> Scope:
        return replace(self, names=self.names.new_child(), is_main=False)


@dataclass(frozen=True)
class Call:
    """A converted node, and what was known of each operand's contents. It is enough to try the node by itself."""

    source: Source
    node: NodeProto
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto]
    inputs: Sequence[Any]
    contents: Sequence[np.ndarray | None]


class Importer:
    """The state of one import. With `read_inputs`, small inputs that act as sizes are read on each call."""

    def __init__(self, model: Model, read_inputs: bool) -> None:
        self.model, self.read_inputs = model, read_inputs
        self.contents = Contents()
        self.parameters: dict[str, np.ndarray] = {}
        self.input_symbols: frozenset[Var] = frozenset()
        self.steering: set[str] = set()
        self.calls: list[Call] = []
        self.refusals: dict[str, UnsupportedError] = {}
        self._functions = {(walk.domain_of(f.domain), f.name, f.overload): f for f in model.proto.functions}
        self._reads: dict[tuple[Tracer, Unknown], Size] = {}
        self._constants: set[Value] = set()
        self._depth = self._converted = 0

    def literal(self, array: np.ndarray, name: str) -> Value | Narrow:
        """A stored tensor: part of the program if it is small or a mask, and otherwise a weight."""
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        dtype = holder(element_type)
        array = array.astype(dtype.numpy, copy=False)
        if array.size <= (_LITERAL_INDICES if dtype in (DType.I32, DType.I64) else _LITERAL_FLOATS) or _is_mask(array):
            value = ops.constant(array, dtype)
        else:
            while name in self.parameters:
                name = f"{name.partition('#')[0]}#{current_tracer().count('parameter')}"
            self.parameters[name] = array
            value = ops.parameter(name, dtype, array.shape)
        self._constants.add(value)
        return typed(value, element_type)

    def read(self, element: Unknown, lo: int) -> Size:
        """A symbol for an element that depends on data. Its uses share one read."""
        tracer: Tracer | None = current_tracer()
        while tracer is not None and (tracer, element) not in self._reads:
            tracer = tracer.parent
        if tracer is not None:
            size = self._reads[tracer, element]
            ops.assume_le(lo, size, f"a size computed from the data is less than {lo}")
            return size
        chosen = ops.cast(ops.select(ops.reshape(element.value, [-1]), 0, element.position), DType.I64)
        size = ops.read_size(ops.clip(chosen, -FAR, FAR), lo, hint=_TYPICAL_SIZE)
        self._reads[current_tracer(), element] = size
        return size

    def steering_inputs(self, value: Value) -> frozenset[str] | None:
        """The small inputs whose values, together with all shapes, fix `value`; None if it takes more than that."""
        names, seen, pending, inputs = set(), set(), [value], current_tracer().root.inputs
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            if value.node.op is Op.INPUT:
                if not is_small(value) or value not in inputs or value.node["name"] == SEED:
                    return None
                names.add(value.node["name"])
            elif (
                not is_small(value, SYMBOLIC_LIMIT**2)
                or value.node.op in (Op.PARAMETER, Op.IF, Op.LOOP)
                or (value.node.op is Op.IOTA and not sym.symbols(value.node["at"]) <= self.input_symbols)
            ):
                return None
            pending += value.node.inputs
        return frozenset(names)

    def run_graph(self, graph: GraphProto, scope: Scope, inputs: Sequence[Any]) -> list[Any]:
        stored = {tensor.name: tensor for tensor in graph.initializer}
        stored.update((tensor.values.name, tensor) for tensor in graph.sparse_initializer)
        formals = [info.name for info in graph.input if info.name not in stored]
        if len(formals) != len(inputs):
            raise ModelError(f"the graph {graph.name!r} takes {len(formals)} inputs, not {len(inputs)}")
        self._count_node()
        scope.names.update({**stored, **dict(zip(formals, inputs))})
        return self._run(graph.node, scope, [info.name for info in graph.output])

    def _run(self, nodes: Sequence[NodeProto], scope: Scope, outputs: Sequence[str]) -> list[Any]:
        recorded = current_tracer().nodes
        start = len(recorded)
        with self._nested():
            for node in walk.needed_nodes(nodes, outputs):
                self._step(node, scope)
        recorded[start:] = [node for node in recorded[start:] if not self._always_passes(node)]
        results = [self._lookup(name, scope) for name in outputs]
        if not scope.is_main and any(result is Missing for result in results):
            raise _BodyFailed
        return results

    def _always_passes(self, node: Node) -> bool:
        """Whether `node` checks indices that are known to be in range."""
        found = self.contents.concrete(node.inputs[0]) if node.op is Op.CHECK else None
        return found is not None and bool(found.all())

    @contextlib.contextmanager
    def _nested(self) -> Iterator[None]:
        limits.require_within(self._depth, limits.NESTING, "subgraphs and functions nested to a depth")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _lookup(self, name: str, scope: Scope) -> Any:
        if not name:
            return None
        if name not in scope.names:
            raise ModelError(f"the tensor {name!r} is used, but nothing defines it")
        found = scope.names[name]
        if isinstance(found, TensorProto | SparseTensorProto):
            # Read on first use. Literals may be shared between tracers, so the scope that stores it keeps the result.
            owner = next(names for names in scope.names.maps if name in names)
            with coming_from(None), _outermost():
                owner[name] = found = self.literal(self.model.array(found), name)
        return found

    def _step(self, node: NodeProto, scope: Scope) -> None:
        self._count_node()
        source = scope.caller or source_of(node)
        try:
            inputs = [self._lookup(name, scope) for name in node.input]
            if any(x is Missing for x in inputs) or any(scope.names.get(x) is Missing for x in walk.reads(node)):
                raise _BodyFailed
            with coming_from(source):
                results = self._convert_or_defer(node, scope, inputs)
        except (_BodyFailed, UnsupportedError) as error:
            known = len(self.refusals)
            self._refuse_unknown([node], scope)
            if isinstance(error, UnsupportedError) and len(self.refusals) == known:
                self.refusals.setdefault(str(source), error)
            results = [Missing] * len(node.output)
        except _MALFORMED as error:
            if getattr(error, "placed", False):
                raise
            placed = (type(error) if isinstance(error, ModelError) else ModelError)(f"in the node {source}: {error}")
            placed.placed = True  # type: ignore[attr-defined]
            raise placed from error
        for name, result in zip(node.output, results):
            scope.names[name] = result
            if name and scope.is_main and isinstance(result, Value):
                result.label(name)

    def _count_node(self) -> None:
        self._converted += 1
        limits.require_within(self._converted, limits.NODES, "a node count, with its functions expanded,")

    def _refuse_unknown(self, nodes: Sequence[NodeProto], scope: Scope, seen: set[Any] | None = None) -> None:
        """Lists the operators without a converter among `nodes`, their subgraphs and the functions they call."""
        seen = set() if seen is None else seen
        for node in walk.nested_nodes(nodes):
            domain = walk.domain_of(node.domain)
            if (key := (domain, node.op_type, node.overload)) in self._functions:
                if key not in seen:
                    seen.add(key)
                    function = self._functions[key]
                    self._refuse_unknown(function.node, Scope(schemas.opsets(function, scope.opsets)), seen)
            elif key[:2] not in CONVERTERS and not is_function(find_schema(*key[:2], scope.opsets.get(domain, 0))):
                self.refusals.setdefault(str(source_of(node)), UnsupportedError("this operator is not supported"))

    def _convert_or_defer(self, node: NodeProto, scope: Scope, inputs: list[Any]) -> list[Any]:
        try:
            return self._convert(node, scope, inputs)
        except (GraphError, schemas.NoDefinition) as error:
            # Two spellings of one size can look like a mismatch. With fixed shapes, the node converts or is invalid.
            sizes = [size for x in map(held, inputs) if isinstance(x, Value) for size in x.shape]
            if sym.symbols(*sizes) & self.input_symbols:
                raise NotStatic(f"it cannot be converted while its axes are dynamic: {error}") from error
            raise

    def _convert(self, node: NodeProto, scope: Scope, inputs: list[Any]) -> list[Any]:
        domain = walk.domain_of(node.domain)
        given = [a for a in node.attribute if not a.ref_attr_name or a.ref_attr_name in scope.attributes]
        attributes = {a.name: scope.attributes[a.ref_attr_name] if a.ref_attr_name else (a, scope) for a in given}
        if function := self._functions.get((domain, node.op_type, node.overload)):
            return self._call(function, scope, inputs, attributes, scope.caller)
        # ONNX Runtime reads its own operators without an import, and so its optimisers do not always write one.
        if domain not in scope.opsets and domain != MICROSOFT:
            raise UnsupportedError(f"the model imports no opset for the domain {domain!r}")
        opset, written = scope.opsets.get(domain, 1), _protos(attributes)
        schema = find_schema(domain, node.op_type, opset)
        while inputs and inputs[-1] is None:
            inputs.pop()
        if schema is not None:
            attributes = schemas.with_defaults(schema, attributes, scope)
            schemas.check_call(schema, inputs, _protos(attributes))
        elif defs.has(node.op_type, domain) and not node.op_type.endswith("LayerNormalization"):
            raise UnsupportedError(f"opset {opset} does not have this operator")
        if scope.caller is None and inputs and not any(walk.subgraphs(node)):
            known = [self.contents.of(x) if isinstance(x, Value) else None for x in map(held, inputs)]
            self.calls.append(Call(source_of(node), node, scope.opsets, written, inputs, known))
        results = NotImplemented
        if converter := CONVERTERS.get((domain, node.op_type)):
            if converter.attributes is not None and (unknown := sorted(attributes.keys() - converter.attributes)):
                raise UnsupportedError(f"its attribute {', '.join(map(repr, unknown))} is not supported")
            decoded = {name: self._decode(*attribute) for name, attribute in attributes.items()}
            results = converter.function(Context(self, node, opset, inputs), *map(held, inputs), **decoded)
        if results is NotImplemented:
            if schema is None or not is_function(schema):
                raise UnsupportedError("this operator is not supported")
            body = schemas.definition(schema, opset, node, _protos(attributes), inputs)
            return self._call(body, scope, inputs, attributes, scope.caller or source_of(node))
        results = results if isinstance(results, list) else [results]
        if any(node.output[len(results) :]):
            raise UnsupportedError(f"only its first {len(results)} outputs are supported")
        results = [self._settle(result, inputs) for result in results[: len(node.output)]]
        return schemas.keep_narrow(schema, inputs, results) if schema else results

    def _call(
        self, function: FunctionProto, scope: Scope, inputs: list[Any], attributes: dict[str, Any], at: Source | None
    ) -> list[Any]:
        inner = Scope(schemas.opsets(function, scope.opsets), caller=at)
        inner = replace(inner, attributes={**{a.name: (a, inner) for a in function.attribute_proto}, **attributes})
        inner.names.update(zip(function.input, [*inputs, *[None] * len(function.input)]))
        # A definition leaves out the outputs that its caller did not ask for.
        defined = {*function.input, *(name for node in function.node for name in node.output)}
        return self._run(function.node, inner, [name if name in defined else "" for name in function.output])

    def _decode(self, attribute: AttributeProto, scope: Scope) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, GraphProto):
            return Body(value, scope)
        if isinstance(value, TensorProto | SparseTensorProto):
            return self.model.array(value)
        if attribute.type == AttributeProto.STRINGS:
            return [item.decode(errors="replace") for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _settle(self, result: Any, inputs: Sequence[Any]) -> Any:
        """Holds a node's result to the limits, and replaces it with a literal if it is known."""
        if isinstance(result, Narrow):
            return replace(result, value=self._settle(result.value, inputs))
        if not isinstance(result, Value):
            return result
        check_shape(result.shape)
        operands = [x for x in map(held, inputs) if isinstance(x, Value)]
        result = self.contents.simplified(result)
        is_literal = is_small(result) and self.contents.concrete(result) is not None
        if sym.is_static(*result.shape) and (is_literal or self._constants.issuperset(operands)):
            self._constants.add(result)
            weights = sum(array.size for array in self.parameters.values()) if not is_small(result, 1 << 27) else 0
            size, allowed = sym.hint(result.size) * result.dtype.itemsize, max(limits.FOLDED_BYTES, 8 * weights)
            limits.require_within(size, allowed, "a computed constant with a size in bytes")
        return result


def _is_mask(array: np.ndarray) -> bool:
    """Exporters store the attention masks that they folded, and a causal one saves work only if its values are seen."""
    if array.ndim < 2 or min(array.shape[-2:]) < 2 or not 0 < array.size <= _LITERAL_MASK:
        return False
    if array.dtype == np.bool_:
        return True
    seen, hidden = array.flat[0], array.flat[1]
    if seen == hidden or array.flat[array.shape[-1]] != seen:
        return False
    return bool((array == np.where(np.tri(*array.shape[-2:], dtype=np.bool_), seen, hidden)).all())


def check_shape(shape: Sequence[Size]) -> None:
    limits.require_within(len(shape), limits.RANK, "a tensor with a rank")
    least = math.prod(int(max(sym.bounds(size)[0], 1)) for size in shape)
    limits.require_within(least, limits.ELEMENTS, "a tensor with an element count")
    longest = max((len(repr(size)) for size in shape), default=0)
    limits.require_within(longest, limits.SIZE_FORMULA, "a dynamic size whose formula has a length")


@contextlib.contextmanager
def _outermost() -> Iterator[None]:
    """Records into the main graph, from which any branch or loop body may take a literal."""
    root = current_tracer().root
    with Tracer() as scratch:
        yield
    root.nodes += scratch.nodes


def _protos(attributes: Mapping[str, tuple[AttributeProto, Scope]]) -> dict[str, AttributeProto]:
    return {name: proto for name, (proto, _) in attributes.items()}


def source_of(node: NodeProto) -> Source:
    name = node.name or next(filter(None, node.output), "")
    target = f"{node.domain}.{node.op_type}" if walk.domain_of(node.domain) else node.op_type
    return Source(_printable(name), _printable(target))


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
