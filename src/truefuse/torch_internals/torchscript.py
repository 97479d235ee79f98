"""A TorchScript method as plain statements, and the end of one as a function of its own."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

from truefuse.torch_internals.size_limits import line_text

_PLACE = re.compile(r'File "([^"\n]+)", line (\d+)')


@dataclass(frozen=True)
class Variable:
    """`kind` is TorchScript's name for its type, such as "BoolType"."""

    number: int
    kind: str = field(compare=False)
    native: Any = field(compare=False, repr=False)

    @property
    def may_hold_tensors(self) -> bool:
        return "Tensor" in self.type_text

    @property
    def type_text(self) -> str:
        return self.native.type().str()

    @property
    def is_used(self) -> bool:
        return bool(self.native.uses())


@dataclass(frozen=True, eq=False)
class ScriptBlock:
    inputs: tuple[Variable, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[Variable, ...]

    def walk(self) -> Iterator[Statement]:
        """Its statements, with those in their blocks."""
        for statement in self.statements:
            yield statement
            for block in statement.blocks:
                yield from block.walk()

    @functools.cached_property
    def free(self) -> list[Variable]:
        """What it reads from outside."""
        blocks = [self, *(block for statement in self.walk() for block in statement.blocks)]
        made = {x for block in blocks for x in block.inputs} | {x for each in self.walk() for x in each.outputs}
        read = [x for each in self.walk() for x in each.inputs] + [x for block in blocks for x in block.outputs]
        return [x for x in dict.fromkeys(read) if x not in made]


@dataclass(frozen=True, eq=False)
class Statement:
    """`kind` is as in "aten::add" or "prim::If"."""

    kind: str
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    blocks: tuple[ScriptBlock, ...]
    native: Any

    @functools.cached_property
    def schema(self) -> torch.FunctionSchema | None:
        text = self.native.schema()
        return None if text == "(no schema)" else torch._C.parse_schema(text)

    @property
    def operator(self) -> OpOverload | None:
        if self.schema is None:
            return None
        namespace, _, name = self.schema.name.partition("::")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        return getattr(packet, self.schema.overload_name or "default", None)

    @property
    def writes(self) -> bool:
        """Whether it changes a tensor, a list or a dict."""
        return self.schema is not None and self.schema.is_mutable

    @property
    def writes_a_tensor(self) -> bool:
        return self.writes and self.inputs[0].kind == "TensorType"

    @property
    def constant(self) -> Any:
        """That of a "prim::Constant". One that names a function was inlined, and is None."""
        return None if self.outputs[0].kind == "FunctionType" else self.outputs[0].native.toIValue()

    @property
    def integer(self) -> int:
        """That in a constant tensor, which no tracer sees being read."""
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return int(self.constant)

    @property
    def line(self) -> str:
        """The line of the model's source, which may not be on this machine."""
        found = _PLACE.search(self.native.sourceRange())
        return line_text(found[1], int(found[2])) if found else ""

    @contextlib.contextmanager
    def as_source(self) -> Iterator[None]:
        """The nodes that are traced inside the block get this statement's line."""
        mode, found = get_proxy_mode(), _PLACE.search(self.native.sourceRange())
        last = next(iter(reversed(mode.tracer.graph.nodes)), None) if mode else None
        yield
        for node in reversed(mode.tracer.graph.nodes) if mode and found else ():
            if node is last:
                break
            file, line = found[1], int(found[2])  # type: ignore[index]
            node.meta["stack_trace"] = f'File "{file}", line {line}, in forward\n{linecache.getline(file, line)}'

    def attribute(self, name: str) -> Any:
        return getattr(self.native, self.native.kindOf(name))(name) if self.native.hasAttribute(name) else None


@dataclass(frozen=True)
class Method:
    """`body` takes the module and then the arguments. The graph owns what the statements refer to."""

    body: ScriptBlock
    schema: torch.FunctionSchema
    graph: Any

    @staticmethod
    def of(module: torch.jit.ScriptModule) -> Method:
        """Its `forward` with all calls inlined, and with constants and unchanging attributes read first."""
        forward: Any = module.forward
        graph = forward.inlined_graph.copy()
        _hoist_reads(graph)
        return Method(_block(graph), forward.schema, graph)

    def end_as_function(self, start: int, values: Mapping[Variable, Any]) -> tuple[bytes, list[Any]]:
        """The statements from `start` on, saved as a function of tensors, and what to pass for those.

        `values` has what the statements read. A symbolic number among the arguments must be put in a tensor.
        """
        builder = _FunctionBuilder()
        copies = {x.number: builder.rebuilt(value, x.native.type()) for x, value in values.items()}
        for statement in self.body.statements[start:]:
            clone = builder.graph.insertNode(builder.graph.createClone(statement.native, lambda x: copies[x.unique()]))
            copies.update(zip((x.number for x in statement.outputs), clone.outputs()))
        builder.graph.registerOutput(copies[self.body.outputs[0].number])
        function: Any = torch._C._create_function_from_graph("forward", builder.graph)
        return function.save_to_buffer(), builder.arguments


def load_function(data: bytes) -> Callable[..., Any]:
    """The inverse of `Method.end_as_function`. Unlike `torch.jit.load`, it gives no warning about TorchScript's age."""
    unit = torch._C.CompilationUnit()
    module = torch._C.import_ir_module_from_buffer(unit, data, None, {}, False)  # type: ignore[call-arg, arg-type]
    return torch.jit._recursive.wrap_cpp_module(module)


def members_of(module: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A scripted module's own parameters, buffers and children."""
    return dict(module._parameters.items()), dict(module._buffers.items()), dict(module._modules.items())


def attribute_of(module: Any, name: str) -> Any:
    return module._c.getattr(name)


def _block(native: Any) -> ScriptBlock:
    def variables(values: Any) -> tuple[Variable, ...]:
        return tuple(Variable(x.unique(), x.type().kind(), x) for x in values)

    statements = tuple(
        Statement(x.kind(), variables(x.inputs()), variables(x.outputs()), tuple(map(_block, x.blocks())), x)
        for x in native.nodes()
    )
    return ScriptBlock(variables(native.inputs()), statements, variables(native.outputs()))


def _hoist_reads(graph: Any) -> None:
    body = _block(graph)
    assigned = {each.attribute("name") for each in body.walk() if each.kind == "prim::SetAttr"}
    fixed, last = {body.inputs[0]}, graph.prependNode(graph.create("prim::Constant"))
    last.output().setType(torch._C.NoneType.get())
    for each in body.walk():
        is_fixed_read = each.kind == "prim::GetAttr" and each.inputs[0] in fixed
        if each.kind == "prim::Constant" or (is_fixed_read and each.attribute("name") not in assigned):
            each.native.moveAfter(last)
            last = each.native
            fixed.update(each.outputs)


class _FunctionBuilder:
    def __init__(self) -> None:
        self.graph: Any = torch._C.Graph()
        self.arguments: list[Any] = []
        self._containers: dict[int, Any] = {}

    def rebuilt(self, value: Any, kind: Any) -> Any:
        """A value of the graph that equals `value`, and has the type `kind`."""
        if kind.kind() == "OptionalType" and value is not None:
            return self._node("prim::unchecked_cast", [self.rebuilt(value, kind.getElementType())], kind)
        if isinstance(value, list | tuple | dict):
            # Two variables may name one list.
            if id(value) not in self._containers:
                self._containers[id(value)] = self._container(value, kind)
            return self._containers[id(value)]
        if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            self.arguments.append(value)
            given = self.graph.addInput().setType(torch._C.TensorType.get())
            reader = {"IntType": "aten::Int", "FloatType": "aten::Float", "BoolType": "aten::Bool"}.get(kind.kind())
            if reader is None and not isinstance(value, torch.Tensor):
                reader = "aten::item"
            return self._node(reader, [given], kind) if reader else given
        if value is None and kind.kind() not in ("NoneType", "OptionalType"):
            return self._node("prim::Uninitialized", [], kind)
        if not isinstance(value, bool | int | float | complex | str | torch.device | None):
            raise TypeError(f"it uses a {kind.annotation_str}, which cannot be passed on")
        constant = self.graph.insertConstant(value)
        return self._node("prim::unchecked_cast", [constant], kind) if kind.kind() == "OptionalType" else constant

    def _container(self, value: Any, kind: Any) -> Any:
        if isinstance(value, dict):
            types = kind.getKeyType(), kind.getValueType()
            parts = [self.rebuilt(x, each) for pair in value.items() for x, each in zip(pair, types)]
            return self._node("prim::DictConstruct", parts, kind)
        if kind.kind() == "TupleType":
            return self._node("prim::TupleConstruct", list(map(self.rebuilt, value, kind.elements())), kind)
        return self._node("prim::ListConstruct", [self.rebuilt(x, kind.getElementType()) for x in value], kind)

    def _node(self, name: str, inputs: Sequence[Any], kind: Any) -> Any:
        return self.graph.insertNode(self.graph.create(name, inputs)).output().setType(kind)
