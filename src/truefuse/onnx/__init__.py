"""Compiles ONNX models."""

from truefuse.frontends.onnx import Model, ShapeRange, TensorInfo, load

__all__ = ["Model", "ShapeRange", "TensorInfo", "load"]
