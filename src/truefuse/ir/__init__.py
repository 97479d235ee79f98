"""The intermediate representation: pure graphs of a few primitives, over tensors with symbolic sizes."""

from truefuse.ir import sym
from truefuse.ir.dtype import DType, Number
from truefuse.ir.graph import SEED, Graph, Node, Op, Source, Tracer, Value, coming_from
from truefuse.ir.interpreter import interpret
from truefuse.ir.sym import Shape, Size, Var
from truefuse.ir.validator import validate

__all__ = [
    "SEED",
    "DType",
    "Graph",
    "Node",
    "Number",
    "Op",
    "Shape",
    "Size",
    "Source",
    "Tracer",
    "Value",
    "Var",
    "coming_from",
    "interpret",
    "sym",
    "validate",
]
