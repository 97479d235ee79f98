"""The timing cache, and what tuning promises."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from tests.cuda.interpreted import uncompiled
from tests.cuda.picks import having
from tests.cuda.programs import traced
from truefuse import UnsupportedError
from truefuse.backends.base import Options
from truefuse.backends.cuda import CudaBackend, backend
from truefuse.backends.cuda.tune import examples, tuner
from truefuse.backends.cuda.tune.in_situ import ModelPrefix
from truefuse.backends.cuda.tune.launch import dependencies, in_a_row
from truefuse.backends.cuda.tune.timing_cache import TimingCache
from truefuse.engine import Engine
from truefuse.ir import DType, Tracer, primitives, sym
from truefuse.pipeline.lower import lower
from truefuse.schedule.scheduler import schedule
from truefuse.weights import pack_weights


def test_choices_travel_in_the_timing_cache_file(tmp_path, monkeypatch):
    path = tmp_path / "new" / "timing.cache"
    TimingCache(path).update({"a" * 64: "first"})
    TimingCache(path).update({"b" * 64: "second"})
    monkeypatch.setenv("TRUEFUSE_CACHE_DIR", str(tmp_path / "elsewhere"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert [TimingCache(path).get(key * 64) for key in "abc"] == ["first", "second", None]


def test_a_file_that_is_no_timing_cache_is_left_as_it_is(tmp_path):
    (path := tmp_path / "timing_cache.bin").write_bytes(b"\x00\xff another tool's")
    with pytest.warns(UserWarning, match="not a truefuse timing cache"):
        TimingCache(path).update({"d" * 64: "first"})
    assert path.read_bytes() == b"\x00\xff another tool's"


def test_the_fastest_wins_and_is_timed_again_only_when_the_candidates_change(tmp_path, monkeypatch):
    timed, every = [], backend.candidates

    def seconds(trials, *_):
        timed.extend(trials)
        return sum(1 if "warp_specialize" in x.compiled.code.source else 2 for x in trials)

    def build(count):
        def slowest_first(*args):
            found = every(*args)
            return [having("PipelinedMatmul")(found), *[x for x in found if "WarpSpecialised" in x.label][:count]]

        monkeypatch.setattr(backend, "candidates", slowest_first)
        timed.clear()
        target = CudaBackend("sm_90")
        target.device = SimpleNamespace(name="a card", current=contextlib.nullcontext)
        (code,) = lower(traced("linear")[0], target, Options()).plan.kernels
        assert "warp_specialize" in code.source
        return bool(timed)

    monkeypatch.setenv("TRUEFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuner, "Stopwatch", lambda *_: SimpleNamespace(seconds=seconds, seconds_in_situ=seconds))
    monkeypatch.setattr(backend, "compile_all", lambda kernels, *_: [uncompiled(x) for x in kernels])
    assert [build(count) for count in (1, 1, 2, 2)] == [True, False, True, False]


def test_a_smooth_grid_is_tuned_apart_from_scattered_ones():
    graph, maker = traced("sampling")
    (task,), random = schedule(graph, []), np.random.default_rng(0)
    shape = maker.inputs[1].shape
    smooth = np.broadcast_to(np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[2:0:-1])), -1), shape)
    grids = [random.uniform(-1, 1, shape), random.standard_normal(shape), smooth, smooth * 0.7 + 0.1]
    a, b, c, d = (examples.signature(examples.contents(task, Options(example={"x2": grid}.get))) for grid in grids)
    assert a == b != c == d


def test_positions_that_an_earlier_kernel_computes_are_timed_as_they_will_be():
    with Tracer() as tracer:
        table, steps = tracer.input("table", DType.F32, (900,)), tracer.input("steps", DType.I32, (300,))
        outputs = [primitives.gather(table, [primitives.scan(steps, "add", 0)])]
    *_, task = schedule(tracer.finish(outputs), [])
    given = np.arange(300, dtype=np.int32) % 3
    (positions,) = examples.contents(task, Options(example={"steps": given}.get)).values()
    np.testing.assert_array_equal(positions, given.cumsum())
    assert not examples.contents(task, Options())


def test_timing_in_situ_gives_aligned_places_and_feeds_each_kernel_from_the_last():
    prefix = ModelPrefix.of(schedule(traced("odd_convolutions")[0], []))
    places = {}
    for task, offsets in zip(prefix.tasks, prefix.offsets, strict=True):
        assert [places.setdefault(buffer, at) for buffer, at in zip(task.buffers, offsets)] == offsets
        spans = sorted((places[x], places[x] + sym.hint(x.size) * x.dtype.itemsize) for x in task.buffers)
        assert all(start % 256 == 0 for start, _ in spans) and spans[-1][1] <= prefix.size
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
    assert len(prefix.tasks) > 3


def test_the_launch_after_a_first_one_starts_early_if_any_does():
    def linked(kinds, after):
        launchers = [SimpleNamespace(is_empty=x == "-", code=SimpleNamespace(dependent_launch=x == "e")) for x in kinds]
        return dependencies(launchers, after)

    assert linked("-llle", in_a_row(5)) == {1: ([], False), 2: ([1], True), 3: ([2], False), 4: ([3], True)}
    assert linked("eeell", [[], [0], [], [1, 2], [1]])[3] == ([1, 2], True)
    assert linked("lll", in_a_row(3)) == {0: ([], False), 1: ([0], False), 2: ([1], False)}


def test_an_old_architecture_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="sm_75"):
        CudaBackend("sm_75")


@pytest.mark.gpu
def test_a_second_build_times_nothing_and_picks_the_same_kernels(tmp_path, monkeypatch):
    graph, options = traced("convolution")[0], Options(timing_cache=tmp_path / "timing.cache")
    first = lower(graph, CudaBackend(), options).plan
    monkeypatch.setenv("TRUEFUSE_CACHE_DIR", str(tmp_path / "elsewhere"))
    monkeypatch.delattr(tuner, "Stopwatch")
    assert first.tuned and lower(graph, CudaBackend(), options).plan.kernels == first.kernels


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["linear", "convolution", "attention", "rows"])
def test_a_thousand_replays_give_the_same_bits(name):
    graph, maker = traced(name)
    lowered = lower(graph, CudaBackend(), Options())
    engine = Engine(lowered.plan, pack_weights(lowered.folding, maker.parameters))
    runs = {b"".join(np.asarray(x).tobytes() for x in engine.run(maker.inputs).values()) for _ in range(1000)}
    assert len(runs) == 1
