"""Compiles exported PyTorch programs, under the names of Torch-TensorRT's `dynamo` package."""

from truefuse.dynamo import _versions as _versions  # isort: split

from truefuse.dynamo import _defaults as _defaults
from truefuse.dynamo import _engine_cache as _engine_cache
from truefuse.dynamo import conversion, lowering, runtime, utils
from truefuse.dynamo._compiler import compile
from truefuse.dynamo._exporter import export
from truefuse.dynamo._refit import refit_module_weights
from truefuse.dynamo._serializer import convert_exported_program_to_serialized_trt_engine
from truefuse.dynamo._settings import CompilationSettings
from truefuse.dynamo._tracer import trace
from truefuse.dynamo._unavailable import cross_compile_for_windows, load_cross_compiled_exported_program
from truefuse.dynamo.debug import Debugger

__all__ = [
    "CompilationSettings",
    "Debugger",
    "compile",
    "conversion",
    "convert_exported_program_to_serialized_trt_engine",
    "cross_compile_for_windows",
    "export",
    "load_cross_compiled_exported_program",
    "lowering",
    "refit_module_weights",
    "runtime",
    "trace",
    "utils",
]
