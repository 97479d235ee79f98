"""What the installed `onnx` package says about an operator: its defaults, its types and its definition."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TypeProto, defs, helper

from truefuse.errors import ModelError, UnsupportedError
from truefuse.frontends.onnx.types import Narrow, element_type_of, held, type_name
from truefuse.frontends.onnx.walk import domain_of
from truefuse.ir import Value

_OPTION = defs.OpSchema.FormalParameterOption


class NoDefinition(UnsupportedError):
    """The standard cannot write an operator out as a function for this node."""


def opsets(owner: ModelProto | FunctionProto, outer: Mapping[str, int]) -> dict[str, int]:
    versions = {**outer, **{domain_of(entry.domain): entry.version for entry in owner.opset_import}}
    if versions.get("", 1) > defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model uses opset {versions['']}, and the installed onnx package knows only those up to "
            f"{defs.onnx_opset_version()}: upgrade it, or export for an older opset"
        )
    return versions


@functools.lru_cache(maxsize=1024)
def find_schema(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(name, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def is_function(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def with_defaults(schema: defs.OpSchema, attributes: Mapping[str, Any], scope: Any) -> dict[str, Any]:
    defaults = {name: (a.default_value, scope) for name, a in schema.attributes.items() if a.default_value.type}
    return {**defaults, **attributes}


def check_call(schema: defs.OpSchema, inputs: Sequence[Any], attributes: Mapping[str, AttributeProto]) -> None:
    """Raises unless a node's inputs and attributes are ones that its operator takes."""
    declared, formals = schema.attributes, schema.inputs
    for name, attribute in attributes.items():
        if name not in declared:
            raise UnsupportedError(f"it has the attribute {name!r}, which this operator does not take in this opset")
        if attribute.type != declared[name].type.value:  # type: ignore[attr-defined]
            raise ModelError(f"its attribute {name!r} has the wrong type")
    if missing := [name for name, a in declared.items() if a.required and name not in attributes]:
        raise ModelError(f"it lacks the attribute {missing[0]!r}")
    if len(inputs) > schema.max_input:
        raise ModelError(f"it has {len(inputs)} inputs, and takes at most {schema.max_input}")
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
    for position, formal in enumerate(formals):
        given = inputs[position] if position < len(inputs) else None
        if given is None and formal.option == _OPTION.Single and not schema.name.startswith("Optional"):
            raise ModelError(f"it lacks its input {formal.name!r}")
        if isinstance(given, Narrow):
            kind = f"tensor({type_name(given.element_type).lower()})"
            if kind not in allowed.get(formal.type_str, ()):
                raise ModelError(f"its input {formal.name!r} cannot be a {kind}")


def keep_narrow(schema: defs.OpSchema, inputs: Sequence[Any], results: list[Any]) -> list[Any]:
    """Gives a narrow input's type to the results that the operator declares to be of that type."""
    narrow = {formal.type_str: x.element_type for formal, x in zip(schema.inputs, inputs) if isinstance(x, Narrow)}
    if not narrow or not all(formal.is_homogeneous for formal in schema.outputs):
        return results
    kinds = [schema.outputs[min(i, len(schema.outputs) - 1)].type_str for i in range(len(results))]
    return [
        Narrow(x, narrow[kind]) if isinstance(x, Value) and kind in narrow else x for x, kind in zip(results, kinds)
    ]


def definition(
    schema: Any, opset: int, node: NodeProto, attributes: Mapping[str, AttributeProto], inputs: Sequence[Any]
) -> FunctionProto:
    """The function that the standard defines an operator as, for this node."""
    dependent = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if dependent:
        call = NodeProto(op_type=node.op_type, domain=node.domain, output=node.output)
        call.input.extend("" if x is None else f"input{i}" for i, x in enumerate(inputs))
        for name, attribute in attributes.items():
            call.attribute.add().CopyFrom(attribute)
            call.attribute[-1].name = name
        types = [_type_of(x).SerializeToString() for x in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
        except Exception as error:
            raise NoDefinition(f"the standard has no definition for these attributes and types: {error}") from error
    else:
        body = schema.get_function_with_opset_version(version)
    function = FunctionProto.FromString(body)
    if not function.node:
        raise NoDefinition("the standard has no definition for these attributes and types")
    return function


def _type_of(tensor: Any) -> TypeProto:
    if isinstance(tensor, tuple) and tensor:
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element_type_of(tensor[0]), None))
    if not isinstance(tensor, Value | Narrow):
        return TypeProto()
    shape = [size if isinstance(size, int) else None for size in held(tensor).shape]
    return helper.make_tensor_type_proto(element_type_of(tensor), shape)
