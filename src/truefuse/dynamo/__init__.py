"""Compiles exported PyTorch programs, under the names of Torch-TensorRT's `dynamo` package."""

from truefuse.dynamo import _defaults, _engine_cache, conversion, lowering, runtime, utils
from truefuse.dynamo._compiler import compile
from truefuse.dynamo._settings import CompilationSettings
from truefuse.dynamo._tracer import trace
from truefuse.dynamo._unavailable import cross_compile_for_windows, load_cross_compiled_exported_program
from truefuse.dynamo.debug import Debugger

__all__ = [
    "CompilationSettings",
    "Debugger",
    "compile",
    "conversion",
    "cross_compile_for_windows",
    "load_cross_compiled_exported_program",
    "lowering",
    "runtime",
    "trace",
    "utils",
]
