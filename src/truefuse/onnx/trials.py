"""One-node models, with which each conversion is checked by itself."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from truefuse.frontends.onnx import Model, load
from truefuse.frontends.onnx.importer import Call
from truefuse.frontends.onnx.types import Narrow, element_type_of, held, numpy_dtype
from truefuse.ir import Op, Size, Value, sym

_LONGEST_AXIS = 12
_MOST_ELEMENTS = 1 << 25
# A generated scale may be zero, and the references then overflow an int32 where the standard says to saturate.
_SCALES = {("QuantizeLinear", "input1")}


def key(call: Call) -> str:
    """The same for nodes that one check serves."""
    operands = [(repr(x), _constant(found)) for x, found in zip(call.inputs, call.contents)]
    parts = [repr([(kind, None if data is None else data.tobytes()) for kind, data in operands]).encode()]
    parts += [_bare(call).SerializeToString(), repr(sorted(call.opsets.items())).encode()]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def is_shape_arithmetic(call: Call) -> bool:
    """Such a node leaves nothing in the engine but sizes, which any run of the whole shows."""
    known = (x is None or _constant(found) is not None for x, found in zip(call.inputs, call.contents))
    return call.node.op_type in ("Shape", "Size") or all(known)


def isolated(call: Call, parameters: Mapping[str, np.ndarray]) -> Iterator[Model]:
    """The node as a model: first with its long axes cut short, which not every operator allows, and then whole."""
    if not all(x is None or isinstance(x, Value | Narrow) for x in call.inputs):
        return
    shapes = [[] if x is None else [_typical(size) for size in held(x).shape] for x in call.inputs]
    short = [[size if size <= _LONGEST_AXIS else 7 + size % 5 for size in shape] for shape in shapes]
    for attempt in [short, shapes][short == shapes :]:
        if sum(map(math.prod, attempt)) > _MOST_ELEMENTS:
            return
        node, inputs, stored = _bare(call), [], []
        for name, x, found, shape in zip(node.input, call.inputs, call.contents, attempt):
            if x is None:
                continue
            value, element_type, data = held(x), element_type_of(x), _constant(found)
            data = parameters.get(value.node["name"]) if value.node.op is Op.PARAMETER else data
            if data is None and (call.node.op_type, name) in _SCALES:
                data = np.linspace(0.25, 2, math.prod(shape)).reshape(shape)
            if data is None:
                inputs.append(helper.make_tensor_value_info(name, element_type, shape))
            else:
                part = np.asarray(data[tuple(map(slice, shape))])
                stored.append(numpy_helper.from_array(part.astype(numpy_dtype(element_type)), name))
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        opsets = [helper.make_opsetid(domain, version) for domain, version in call.opsets.items()]
        yield load(helper.make_model(helper.make_graph([node], "node", inputs, outputs, stored), opset_imports=opsets))


def _bare(call: Call) -> NodeProto:
    """The node without the names that the model gave."""
    node = NodeProto(op_type=call.node.op_type, domain=call.node.domain)
    node.input.extend("" if x is None else f"input{i}" for i, x in enumerate(call.inputs))
    node.output.extend(name and f"output{i}" for i, name in enumerate(call.node.output))
    for name, attribute in call.attributes.items():
        node.attribute.add().CopyFrom(attribute)
        node.attribute[-1].name = name
    return node


def _typical(size: Size) -> int:
    """A size with each symbol small, but above 1 so that a mistaken broadcast shows."""
    small = {var: int(min(max(min(var.hint, 32), 3, var.lo), var.hi)) for var in sym.variables(size)}
    return int(sym.evaluate(size, small))


def _constant(contents: Any) -> np.ndarray | None:
    if contents is None or contents.dtype != object:
        return contents
    if not all(isinstance(item, int | sym.Expr) for item in contents.flat):
        return None
    return np.array([_typical(item) for item in contents.flat], np.int64).reshape(contents.shape)
