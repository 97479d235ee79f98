"""Compiles ONNX models."""

from truefuse.frontends.onnx import Model, ShapeRange, TensorInfo, load
from truefuse.onnx import backend
from truefuse.onnx.backend import Backend
from truefuse.onnx.compiler import build
from truefuse.onnx.reference import reference_outputs
from truefuse.onnx.runners import runtime_session
from truefuse.onnx.session import InferenceSession

__all__ = [
    "Backend",
    "InferenceSession",
    "Model",
    "ShapeRange",
    "TensorInfo",
    "backend",
    "build",
    "load",
    "reference_outputs",
    "runtime_session",
]
