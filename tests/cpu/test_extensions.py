"""Each x86 extension for 8-bit and 16-bit products: assembled as it is, and run in emulation."""

import platform

import ml_dtypes
import numpy as np
import pytest

from tests.cpu.emulated import emulate
from tests.cpu.harness import build, check, normal, trace
from tests.cpu.test_quantized import convolution, integer_operands, integer_products, levels
from truefuse import ops
from truefuse.ir import primitives

pytestmark = [
    pytest.mark.usefixtures("fast_paths"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's"),
]


def halves(x, image, w, filters):
    y = primitives.conv(image, filters, (1, 1), ((1, 1), (1, 1)), (1, 1), 1)
    return [ops.matmul_wide(x, ops.swapaxes(w, 0, 1)), y]


def inputs_paired_as_they_run(x, y, odd, even):
    parts = ops.narrow(x, 2, 0, 202), ops.swapaxes(ops.narrow(y, 2, 1, 202), 1, 2)
    products = [(x, ops.swapaxes(y, 1, 2)), (x, odd), parts, (parts[0], ops.swapaxes(even, 0, 1))]
    return [ops.matmul_wide(a, b) for a, b in products]


def bfloat16(*shapes):
    return [normal(*shape, dtype=ml_dtypes.bfloat16) for shape in shapes]


IMAGE = [levels(2, 40, 9, 11, dtype=np.uint8), np.array(101, np.uint8)]
INTEGERS = [
    (integer_products, *integer_operands(53, 330, 70)),
    (convolution(1), IMAGE, [levels(50, 40, 3, 3), normal(50, 1, 1, 1)]),
]
HALVES = [(halves, bfloat16((45, 203), (1, 40, 9, 9)), bfloat16((70, 203), (50, 40, 3, 3)))]
HALVES += [(inputs_paired_as_they_run, bfloat16((2, 45, 203), (2, 37, 203), (203, 70), (41, 202)), [])]
CASES = [
    ("avx2+vnni", "vpdpbusd", INTEGERS),
    ("avx512+vnni", "vpdpbusd", INTEGERS),
    ("avx512+amx", "tdpbusd", INTEGERS),
]
CASES += [("avx512+bf16", "vdpbf16ps", HALVES), ("avx512+amx", "tdpbf16ps", HALVES)]
EACH = pytest.mark.parametrize(("arch", "instruction", "programs"), CASES, ids=[f"{x[0]}-{x[1]}" for x in CASES])


@EACH
def test_it_assembles(arch, instruction, programs):
    assert instruction in build(*trace(*programs[0]), arch).source


@EACH
def test_in_emulation(arch, instruction, programs, tmp_path, monkeypatch):
    emulate(arch, tmp_path, monkeypatch)
    for program in programs:
        assert instruction in check(*program, arch).source
