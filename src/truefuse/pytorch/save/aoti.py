"""AOTInductor packages. Where it can, the package has libtruefuse linked in, and so needs no Python."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
import urllib.parse
import warnings
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

from torch.export import ExportedProgram
from torch.utils import cpp_extension

from truefuse import native
from truefuse.errors import BuildError
from truefuse.pytorch.call.compiled_module import CompiledModule
from truefuse.pytorch.call.engine_module import TorchTensorRTModule
from truefuse.pytorch.call.operator import EXECUTE
from truefuse.pytorch.save.loaded import engine_nodes
from truefuse.torch_internals.export import aot_inductor_package

_SHIM = Path(__file__).with_name("aoti_shim.hpp")
_FORWARDING = """;
#define aoti_torch_cpu_execute_engine(...) truefuse_execute(this->device_idx_, stream, __VA_ARGS__)
int truefuse_declarations_end()"""
"""Inductor takes the operator for a CPU's, as its first argument is there, and so does not select the run's stream.
This follows our declaration in its code, and passes that on. The last line takes the semicolon that Inductor adds."""


def write_package(module: CompiledModule, exported: ExportedProgram, file: BinaryIO, configs: Any) -> None:
    children, configs = list(module.engines.values()), dict(configs or {})
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as restoring:
        if reason := _reason_for_python(children):
            warnings.warn(f"this package runs only in a process that imports truefuse: {reason}", stacklevel=5)
        else:
            declaration, body = _shim(children[0])
            device = "" if children[0].engine.target.on_host else "#define USE_CUDA\n"
            source = f'{device}#include "{_SHIM.name}"\nextern "C" {declaration} {body}'
            _compile(source, Path(folder, "truefuse_shim.o"))
            configs["aot_inductor.custom_ops_to_c_shims"] = {EXECUTE: [declaration + _FORWARDING]}
            configs["aot_inductor.custom_op_libs"] = [":truefuse_shim.o", f":{native.object_file().name}"]
            # Inductor takes the names of libraries but no folder to find them in, and writes strings unescaped.
            folders = filter(None, [folder, str(native.LIB), os.environ.get("LIBRARY_PATH")])
            restoring.enter_context(mock.patch.dict(os.environ, LIBRARY_PATH=os.pathsep.join(folders)))
            for node in engine_nodes(exported.graph):
                restoring.callback(node.update_arg, 1, outline := str(node.args[1]))
                node.update_arg(1, urllib.parse.quote(outline))
        path = aot_inductor_package(exported, f"{folder}/model.pt2", configs)
        with open(path, "rb") as package:
            shutil.copyfileobj(package, file)


def _reason_for_python(children: list[TorchTensorRTModule]) -> str:
    if len(children) != 1:
        return f"the module has {len(children)} engines"
    boundary = children[0].boundary
    if any(x.kind == "number" or x.is_complex or x.addressed for x in boundary.arguments):
        return "an argument is a float or is complex, or the model depends on its strides"
    results = [x for x in boundary.results if x.kind not in ("constant", "same")]
    is_plain = all(x.kind == "output" and not x.steps and boundary.outputs[x.index].is_dense for x in results)
    if not (results and is_plain and len({x.index for x in results}) == len(results)):
        return "a result is a number, is not dense, or shares memory with another or with an argument"
    if any(x.on_host for x in boundary.outputs):
        return "it runs on a GPU and has a result on the CPU"
    return ""


def _shim(child: TorchTensorRTModule) -> tuple[str, str]:
    """The declaration and the body of the function that Inductor calls in the operator's place."""
    boundary, engine = child.boundary, child.engine
    sizes, tensors = ([x.name for x in boundary.arguments if x.kind == kind] for kind in ("size", "tensor"))
    inputs = [
        f"{{true, {sizes.index(x.name)}, nullptr}}"
        if x.name in sizes
        else f"{{false, {tensors.index(x.name)}, aoti_torch_dtype_{x.dtype.value}}}"
        for x in engine.inputs
    ]
    outputs = [result.index for result in boundary.results if result.kind == "output"]
    results = [f"{{{position}, aoti_torch_dtype_{engine.outputs[position].dtype.value}}}" for position in outputs]
    places = [f"result{number}" for number in range(len(outputs))]
    declaration = (
        "AOTITorchError truefuse_execute(int32_t gpu, void *stream, AtenTensorHandle file, const char *, "
        "const int64_t *sizes, int64_t, const AtenTensorHandle *tensors, int64_t, "
        f"{', '.join(f'AtenTensorHandle *{x}' for x in places)})"
    )
    described = f"{{{', '.join(inputs)}}}, {{{', '.join(results)}}}, {int(bool(engine.plan.checks))}"
    body = f"""{{
        static Package &package = *new Package(file, gpu, {described});
        package.run(Place(gpu, stream), sizes, tensors, {{{", ".join(places)}}});
        return AOTI_TORCH_SUCCESS;
    }}"""
    return declaration, body


def _compile(source: str, path: Path) -> None:
    folders = [f"-I{folder}" for folder in (_SHIM.parent, native.INCLUDE, *cpp_extension.include_paths())]
    flags = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", *folders, "-c", "-xc++", "-", "-o", str(path)]
    try:
        command = [*shlex.split(os.environ.get("CXX", "") or "c++"), *flags]
        result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"an aot_inductor package needs a C++ compiler; install g++ or name one in CXX ({error})"
        ) from None
    if result.returncode:
        raise BuildError(f"the C++ compiler failed:\n{result.stderr[:4000]}")
