"""Every template and tiling method: in Triton's interpreter, compiled for each architecture, and on a real GPU."""

import dataclasses

import pytest

from tests.cuda.interpreted import InterpretedBackend, InterpretedRuntime
from tests.cuda.picks import attending, first, having, last, only, pipelined, warp_specialised
from tests.cuda.programs import PROGRAMS, Maker, assert_runs_right, traced
from truefuse import ops
from truefuse.backends.base import Options
from truefuse.backends.cuda import CudaBackend
from truefuse.backends.cuda.target import Gpu
from truefuse.backends.cuda.templates.loops import blocking
from truefuse.backends.cuda.templates.loops.rows import RowReduction
from truefuse.backends.cuda.templates.matmul import warp_specialised as specialised
from truefuse.backends.cuda.templates.sort.sorts import BitonicSort, RankSort
from truefuse.engine.cuda import CudaRuntime
from truefuse.ir import DType, Tracer, sym
from truefuse.pipeline.lower import lower

METHODS = {
    "split": having("split_k=3", "tma=False"),
    "tma": having("split_k=1", "tma=True"),
    "pointers": having("split_k=1", "tma=False"),
}


def several_rows(found):
    best = found[0]
    if not isinstance(best.template, RowReduction):
        return best
    return dataclasses.replace(best, template=dataclasses.replace(best.template, rows=4))


def as_network(**how):
    """The sort that only many rows get."""

    def pick(found):
        is_sort = isinstance(found[0].template, RankSort)
        return dataclasses.replace(found[0], template=BitonicSort(**how)) if is_sort else found[0]

    return pick


ONLY_AS_PICKED = (
    "many_tiles",
    "divided",
    "residuals",
    "strided",
    "windows",
    "wide",
    "three_blocks",
    "wide_window",
    "many_sorts",
    "long_sorts",
    "turned",
    "padded_text",
    "equal_rows",
    "sparse_sampling",
)
CASES = [(name, first) for name in PROGRAMS if name not in ONLY_AS_PICKED]
CASES += [(name, METHODS[method]) for name in ("linear", "convolution") for method in ("tma", "pointers")]
CASES += [("convolution", METHODS["split"])]
CASES += [("sampling", having("Pointwise", ", 3),"))]
CASES += [
    ("sampling", having(kind, f"paired={paired}"))
    for kind in ("PackedGather", "Gather(block")
    for paired in (True, False)
]
CASES += [
    ("sampling_halves", having("PackedGather")),
    ("decoding", having("split_kv=1)")),
    ("decoding", having("split_kv=3")),
]
WARP_SPECIALISED = [
    ("padded_text", having("WarpSpecialisedAttention")),
    ("spoilt_keys", having("WarpSpecialisedAttention")),
    ("extreme_scores", attending(64, 64, persistent=True)),
    ("strided", warp_specialised(64, 32, 32, stages=4)),
    ("many_tiles", warp_specialised(64, 48, 32, stages=3, persistent=1, consumers=2)),
    ("many_tiles", warp_specialised(128, 64, 32, warps=8, stages=2, persistent=1)),
    ("residuals", warp_specialised(64, 32, 32, stages=4, split_k=2)),
    ("turned", warp_specialised(128, 96, 64, warps=8, stages=2)),
    ("turned", warp_specialised(64, 16, 32, stages=3, persistent=1, consumers=2)),
    ("turned", warp_specialised(128, 128, 64, stages=3, persistent=1, consumers=2)),
    ("linear", warp_specialised(64, 64, 128, stages=2)),
    ("divided", warp_specialised(64, 64, 128, stages=2)),
    ("gated", warp_specialised(64, 96, 32, stages=3, persistent=1, consumers=2)),
    ("gated", warp_specialised(64, 16, 32, stages=3, split_k=2)),
    ("residuals", warp_specialised(64, 32, 32, stages=4, split_k=2, runs=8)),
    ("wide", warp_specialised(128, 192, 32, stages=3, persistent=1, consumers=2, runs=8)),
    ("wide", warp_specialised(128, 256, 64, warps=8, stages=3, runs=8)),
    ("windows", warp_specialised(128, 96, 32, stages=3, persistent=1, consumers=2, runs=8, halo=3)),
    ("windows", warp_specialised(128, 64, 32, warps=8, stages=3, halo=3)),
    ("convolution", warp_specialised(64, 64, 64, stages=2, runs=8, halo=3)),
    ("enlarged", warp_specialised(64, 64, 32, stages=3, persistent=1, consumers=2, runs=8, halo=2)),
    ("three_blocks", attending(128, 128)),
    ("three_blocks", attending(128, 64, 3, persistent=True)),
    ("three_blocks", attending(64, 128, persistent=True)),
]
CASES += WARP_SPECIALISED
CASES += [
    ("linear", pipelined(64, 48, 64, stages=3, split_k=2)),
    ("gated", pipelined(64, 48, 32, stages=3, split_k=2)),
    ("gated", pipelined(64, 64, 64, stages=3, tma=True, persistent=1, tma_store=True)),
    ("linear", pipelined(64, 48, 64, stages=3, tma=True, persistent=1, tma_store=True)),
]
CASES += [("normed_product", having("pieces=3"))]
CASES += [("windowed", having("Flash")), ("long_attention", having("WarpSpecialisedAttention(queries=64, keys=64"))]
CASES += [("many_sorts", as_network(rows=2, warps=2)), ("long_sorts", as_network(rows=1, warps=1, doubles=True))]
CASES += [("turned", pipelined(128, 48, 64, stages=3, tma=True))]
CASES += [("stem", pipelined(128, 48, 32, stages=1)), ("sparse_sampling", having("streaming=True"))]
CASES += [("equal_rows", several_rows)]
CASES += [("residuals", pipelined(64, 64, 64, stages=3))]
CASES += [(name, last) for name in ("odd_convolutions", "rows")]


@pytest.mark.parametrize(("name", "pick"), CASES)
def test_in_the_interpreter(name, pick):
    labels = []

    def noted(found):
        labels.append((chosen := pick(found)).label)
        return chosen

    assert_runs_right(*traced(name), InterpretedBackend(pick=noted), InterpretedRuntime, name == "many_tiles")
    assert any(all(word in label for word in getattr(pick, "words", ())) for label in labels), "no such candidate"


@pytest.mark.parametrize(
    ("arch", "name"),
    [("sm_90", name) for name in PROGRAMS if name not in ONLY_AS_PICKED]
    + [(arch, name) for arch in ("sm_80", "sm_89", "sm_120") for name in ("linear", "convolution", "attention")],
)
def test_compiles_without_a_gpu(arch, name):
    target = CudaBackend(arch)
    plan = lower(traced(name)[0], target, Options()).plan
    assert not plan.tuned and plan.target.arch == arch
    assert all(module.startswith(b"\x7fELF") for module in plan.modules)
    assert all(code.shared_bytes <= target.machine.shared_bytes for code in plan.kernels)
    assert all(
        code.dependent_launch == ("gdc_wait()" in code.source) == (arch not in ("sm_80", "sm_89"))
        for code in plan.kernels
    )


@pytest.mark.parametrize(("name", "pick"), [*WARP_SPECIALISED, ("sampling", having("PackedGather"))])
def test_what_the_interpreter_stands_in_for_compiles(name, pick, monkeypatch):
    only(pick, monkeypatch)
    plan = lower(traced(name)[0], CudaBackend("sm_90"), Options()).plan
    assert any("warp_specialize" in code.source or "from_neighbour" in code.source for code in plan.kernels)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_the_sorting_network_compiles(arch, monkeypatch):
    only(as_network(rows=2, warps=2, doubles=True), monkeypatch)
    plan = lower(traced("many_sorts")[0], CudaBackend(arch), Options()).plan
    assert any("DistributedLinearLayout" in code.source for code in plan.kernels)


def test_the_bounds_of_a_window_are_read_before_the_roles_start():
    plan = lower(traced("windowed")[0], InterpretedBackend(pick=having("WarpSpecialisedAttention")), Options()).plan
    specialised = [code.source for code in plan.kernels if "warp_specialize" in code.source]
    assert specialised and all("tl.debug_barrier()\n    gl.warp_specialize" in source for source in specialised)


@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
def test_wide_heads_take_fewer_keys_at_a_time_and_as_many_queries(arch):
    with Tracer() as tracer:
        maker = Maker(tracer)
        graph = tracer.finish([ops.attention(*(maker.input(DType.F16, 1, 2, 130, 160) for _ in "qkv"))])
    pick = having("queries=64", "split_kv=1")
    (code,) = lower(graph, InterpretedBackend(arch, pick), Options()).plan.kernels
    assert "tl.zeros((64, 256)" in code.source
    assert_runs_right(graph, maker, InterpretedBackend(arch, pick), InterpretedRuntime)


def test_a_halo_is_offered_only_for_rows_that_lie_in_one_piece(monkeypatch):
    monkeypatch.setattr(specialised, "takes_halos", lambda: True)
    with Tracer() as tracer:
        maker = Maker(tracer)
        graph = tracer.finish([maker.conv(maker.conv(maker.input(DType.F16, 2, 512, 8, 8), 512, 1), 256, 3)])
    offered = []
    lower(
        graph, InterpretedBackend(pick=lambda found: offered.extend(x.template for x in found) or found[0]), Options()
    )
    tiles = [x for x in offered if isinstance(x, specialised.WarpSpecialisedMatmul)]
    assert max(x.k for x in tiles if x.taps > 1) == 64 < max(x.k for x in tiles)


def test_only_a_kernel_with_little_data_lets_the_next_start_before_its_own_turn():
    for rows, is_first in ((1, True), (512, False)):
        with Tracer() as tracer:
            graph = tracer.finish([ops.sum(Maker(tracer).input(DType.F16, rows, 2048), 1)])
        (code,) = lower(graph, InterpretedBackend(), Options()).plan.kernels
        assert (code.source.index("gdc_launch_dependents()") < code.source.index("gdc_wait()")) == is_first


def test_a_sum_that_is_longer_than_the_one_tuned_for_still_ends():
    with Tracer() as tracer:
        depth, maker = 16 * sym.symbol("depth", 1, 64, 1), Maker(tracer)
        a, b = (maker.given(maker.draw(DType.F16, (64, 48), 0.2), (64, depth)) for _ in "ab")
        product = ops.matmul(a, ops.swapaxes(b, 0, 1))
    target = InterpretedBackend(pick=lambda found: next(x for x in found if "WarpSpecialisedMatmul(m=64" in x.label))
    assert_runs_right(tracer.finish([product]), maker, target, InterpretedRuntime)


REVERSED = [
    ("many_tiles", warp_specialised(64, 48, 32, stages=3, persistent=1, consumers=2)),
    ("residuals", warp_specialised(64, 32, 32, stages=4, split_k=2)),
    ("normed_product", first),
    ("sampling", having("PackedGather")),
    ("wide_window", having(", 2))")),
]


@pytest.mark.parametrize(("name", "pick"), REVERSED)
@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_what_only_large_arrays_get(where, name, pick, monkeypatch):
    named = Gpu.named
    monkeypatch.setattr(Gpu, "named", lambda *args: dataclasses.replace(named(*args), l2_resident_bytes=0))
    monkeypatch.setattr(blocking, "_FEWEST_LANES", 0)
    kernels = lower(traced(name)[0], InterpretedBackend(pick=pick), Options()).plan.kernels
    assert {code.scalars[-1] for code in kernels} == {0, 1}
    if where == "gpu":
        test_on_the_gpu(name, pick, monkeypatch)
    else:
        test_in_the_interpreter(name, pick)


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_long_rows_stream_their_results_only_if_they_overflow_the_cache(where, monkeypatch):
    def streams():
        kernels = lower(traced("rows")[0], InterpretedBackend(), Options()).plan.kernels
        return any("evict_first" in code.source for code in kernels)

    assert not streams()
    named = Gpu.named
    monkeypatch.setattr(Gpu, "named", lambda *args: dataclasses.replace(named(*args), l2_resident_bytes=0))
    assert streams()
    if where == "gpu":
        test_on_the_gpu("rows", first, monkeypatch)
    else:
        test_in_the_interpreter("rows", first)


def test_a_small_group_norm_is_one_kernel_and_a_large_one_three():
    plan = lower(traced("group_norms")[0], InterpretedBackend(), Options()).plan
    kinds = [plan.kernels[x.kernel].entry.partition("_")[0] for x in plan.program.steps[0].launches]
    two_input_copies = 2
    assert kinds.count("rows") + kinds.count("pointwise") == two_input_copies + 1 + 3


def test_a_sum_is_written_over_its_residual_unless_the_product_reads_that_too():
    (segment,) = lower(traced("residuals")[0], InterpretedBackend(), Options()).plan.program.steps
    in_place = [len(set(launch.args)) < len(launch.args) for launch in segment.launches]
    assert in_place == [False, False, False, True, False, True, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "pick"), CASES)
def test_on_the_gpu(name, pick, monkeypatch):
    only(pick, monkeypatch)
    tf32 = name in ("linear_float32", "many_tiles")
    assert_runs_right(*traced(name), CudaBackend(), lambda lowered, weights: CudaRuntime(lowered.plan, weights), tf32)
