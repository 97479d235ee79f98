"""The GPU runtime, as far as it can be tested without a GPU."""

import re
import subprocess

import pytest

from tests.support.mock_gpu import cuda_headers
from tests.support.processes import ROOT, run_python
from truefuse.native import build

pytest.importorskip("triton")

DRIVER = build.ROOT / "c" / "cuda" / "driver.h"
FIELDS = {
    (
        "kernel_node",
        "CUDA_KERNEL_NODE_PARAMS",
    ): "function=func grid=gridDimX block=blockDimX "
    "shared_bytes=sharedMemBytes parameters=kernelParams extra=extra kernel=kern context=ctx",
    ("launch_attribute", "CUlaunchAttribute"): "id=id value=value.programmaticStreamSerializationAllowed",
    ("launch_config", "CUlaunchConfig"): "grid=gridDimX block=blockDimX shared_bytes=sharedMemBytes stream=hStream "
    "attributes=attrs attribute_count=numAttrs",
    ("edge", "CUgraphEdgeData"): "from_port=from_port to_port=to_port type=type",
    ("pool_properties", "CUmemPoolProps"): "type=allocType location_type=location.type location=location.id",
    ("tensor_map", "CUtensorMap"): "words=opaque",
}
SIGNATURES = r"""
#include <cuda.h>
#include <cstddef>
#include <string_view>
#define _Atomic
#define _Alignas alignas
#include "DRIVER"

template <typename... Ours, typename... Theirs> constexpr bool alike(cu_result (*)(Ours...), CUresult (*)(Theirs...)) {
    return ((sizeof(Ours) == sizeof(Theirs)) && ...);
}
#define TEXT(name) #name
#define EXPANDED(name) std::string_view(TEXT(name))
#define SAME(name, suffix, ...) \
    static_assert(alike((cu_result (*)(__VA_ARGS__))nullptr, cu##name##suffix)); \
    static_assert(CUDA_VERSION < 13000 || EXPANDED(cu##name) == "cu" #name #suffix \
                  || std::string_view(#name) == "EventElapsedTime");
DRIVER_FUNCTIONS(SAME)
"""
"""The first version of cuEventElapsedTime is meant, since the second needs CUDA 12.8."""


def test_the_drivers_declarations_agree_with_cuda_h():
    constants = re.findall(r"^    ([A-Z0-9_]+) = \d+,$", DRIVER.read_text(), re.MULTILINE)
    claims = [f"(int){name} == (int){'CUDA' if 'ERROR' in name else 'CU'}_{name}" for name in constants]
    for (ours, theirs), fields in FIELDS.items():
        claims.append(f"sizeof({ours}) == sizeof({theirs}) && alignof({ours}) >= alignof({theirs})")
        claims += [f"offsetof({ours}, {a}) == offsetof({theirs}, {b})" for a, b in re.findall(r"(\S+)=(\S+)", fields)]
    source = SIGNATURES.replace('"DRIVER"', f'"{DRIVER}"') + "".join(f"static_assert({x});\n" for x in claims)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{cuda_headers()}", f"-I{build.ROOT / 'include'}", "-xc++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert len(constants) > 20 and not result.returncode, result.stderr


def test_on_the_mock_driver(mock_driver):
    script = """
        import contextlib, sys, pytest
        with contextlib.redirect_stdout(sys.stderr):
            sys.exit(pytest.main(["-q", "-s", "--noconftest", "-p", "no:cacheprovider", "tests/native/on_mock.py"]))
    """
    run_python(script, cwd=ROOT, LD_LIBRARY_PATH=str(mock_driver))
