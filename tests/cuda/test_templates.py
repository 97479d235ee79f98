"""Every template and tiling method: in Triton's interpreter, compiled for each architecture, and on a real GPU."""

import dataclasses

import pytest

from tests.cuda.interpreted import InterpretedBackend, InterpretedRuntime, first
from tests.cuda.programs import PROGRAMS, assert_runs_right, traced
from truefuse.backends.base import Options
from truefuse.backends.cuda import CudaBackend, backend
from truefuse.backends.cuda.matmul import Tiles
from truefuse.build.lower import lower
from truefuse.engine.cuda import CudaRuntime


def having(*words):
    return lambda found: next((x for x in found if all(word in x.label for word in words)), found[0])


METHODS = {
    "split": having("split=2", "tma=False"),
    "tma": having("split=1", "tma=True"),
    "pointers": having("split=1", "tma=False"),
    "last": lambda found: found[-1],
}


def exactly(*args, **options):
    """Tiles that the cost model proposes only for sizes too large to test."""

    def pick(found):
        is_matmul = isinstance(found[0].config, Tiles)
        return dataclasses.replace(found[0], config=Tiles(*args, False, **options)) if is_matmul else found[0]

    return pick


CASES = [(name, first) for name in PROGRAMS]
CASES += [(name, METHODS[method]) for name in ("linear", "convolution") for method in ("split", "tma", "pointers")]
CASES += [("stem", METHODS["tma"]), ("sampling", having("Packed")), ("sampling", having("copies=3"))]
CASES += [
    ("linear", exactly(64, 48, 64, 4, 3, split=2)),
    ("linear", exactly(64, 48, 64, 4, 3, tma=True, resident=1, tma_out=True)),
]
CASES += [("residuals", METHODS["split"])]
CASES += [(name, METHODS["last"]) for name in ("odd_convolutions", "rows")]


@pytest.mark.parametrize(("name", "pick"), CASES)
def test_in_the_interpreter(name, pick):
    assert_runs_right(*traced(name), InterpretedBackend(pick=pick), InterpretedRuntime)


@pytest.mark.parametrize(
    ("arch", "name"),
    [("sm_90", name) for name in PROGRAMS]
    + [(arch, name) for arch in ("sm_80", "sm_89", "sm_120") for name in ("linear", "convolution", "attention")],
)
def test_compiles_without_a_gpu(arch, name):
    target = CudaBackend(arch)
    plan = lower(traced(name)[0], target, Options()).plan
    assert not plan.tuned and plan.target.arch == arch
    assert all(module.startswith(b"\x7fELF") for module in plan.modules)
    assert all(code.shared_bytes <= target.gpu.shared_bytes for code in plan.kernels)
    assert all(
        code.overlaps == ("gdc_wait()" in code.source) == (arch not in ("sm_80", "sm_89")) for code in plan.kernels
    )


def test_a_sum_is_written_over_its_residual_unless_the_product_reads_that_too():
    (segment,) = lower(traced("residuals")[0], InterpretedBackend(), Options()).plan.program.steps
    in_place = [len(set(launch.args)) < len(launch.args) for launch in segment.launches]
    assert in_place == [False, False, False, True, False, True, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "pick"), CASES)
def test_on_the_gpu(name, pick, monkeypatch):
    every = backend.candidates
    monkeypatch.setattr(backend, "candidates", lambda *args: [pick(every(*args))])
    tf32 = name == "linear_float32"
    assert_runs_right(*traced(name), CudaBackend(), lambda lowered, weights: CudaRuntime(lowered.plan, weights), tf32)
