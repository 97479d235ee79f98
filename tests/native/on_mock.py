"""The GPU runtime over the mock driver. `test_gpu.py` runs these in a process that has that as its libcuda."""

import gc
import itertools
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_size_t, c_void_p

import numpy as np
import pytest

import truefuse
from benchmarks import gpu_calls
from tests.engine import test_bundle, test_faults, test_loops
from tests.native import calls, test_calls
from tests.native.calls import context_of, sizes
from tests.support import mock_gpu
from tests.support.engines import assert_collects, assert_scores, build, collector, scorer, scorer_inputs, trace
from tests.support.mock_gpu import disguised_plan, take_log
from truefuse import Engine, EngineFileError, InputError, cli, ops
from truefuse.backends.cuda.tune.launch import CudaFunction, CudaGraph, Launcher
from truefuse.engine.cuda import driver
from truefuse.engine.cuda.driver import cu, ok
from truefuse.engine.cuda.memory import Allocation
from truefuse.engine.format import plan as plans
from truefuse.engine.format.plan import Ref, Space
from truefuse.engine.streaming import automatic_budget, with_budgets
from truefuse.ir import DType, primitives, sym

for _module in (test_calls, test_bundle, test_loops):
    for _name, _test in vars(_module).items():
        if _name.startswith("test_") and "device" in _test.__code__.co_varnames[: _test.__code__.co_argcount]:
            globals()[_name] = _test
test_threads = test_faults.test_eight_threads_each_get_their_own_answer
test_reentry = test_faults.test_a_callback_may_call_the_engine_that_it_is_stepping
test_indices = test_faults.test_index_out_of_range_is_reported_and_touches_nothing

CARD = driver.device(0)


@pytest.fixture
def device():
    return "mock"


@pytest.fixture
def stream():
    return CARD.new_stream()


class OnCard:
    """An array in the mock's device memory, which the host can see too."""

    def __init__(self, array):
        self.memory = Allocation(CARD, array.nbytes)
        self.pointer, self.shape = c_void_p(self.memory.pointer), array.shape
        described = {
            "version": 3,
            "data": (self.memory.pointer, False),
            "shape": array.shape,
            "typestr": array.dtype.str,
        }
        self.__cuda_array_interface__ = {**described, "stream": None}
        self.seen = np.asarray(types.SimpleNamespace(__array_interface__=described))
        self.seen[...] = array


def on_card(arrays):
    return {name: OnCard(array) for name, array in arrays.items()}


def seen(arrays):
    return {name: array.seen for name, array in arrays.items()}


def buffers(batch):
    return on_card({"scores": np.zeros((batch, 5), "f4"), "hidden": np.zeros((batch, 12), "f4")})


def fresh_scorer():
    return scorer("mock").replace()


def verbs():
    return [line.split()[0] for line in take_log()]


def captured(stream, work):
    """A function that replays what `work` queues, and waits."""
    with CARD.current():
        ok(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    try:
        work()
    finally:
        with CARD.current():
            executable = ok(cu.cuGraphInstantiate(ok(cu.cuStreamEndCapture(stream)), 0))

    def replay():
        with CARD.current():
            ok(cu.cuGraphLaunch(executable, stream))
            ok(cu.cuStreamSynchronize(stream))

    return replay


@pytest.mark.parametrize("seed", range(20))
def test_a_graph_is_the_one_that_the_tuner_makes_through_cuda_bindings(seed):
    """Random launches, some empty and some dependent, with TMA descriptors for small and large tensors."""
    rng, rows = np.random.default_rng(seed), sym.symbol("rows", 1)
    kernels, launches = [], []
    for position in range(8):
        dtype, width = rng.choice([DType.F16, DType.BF16, DType.F32, DType.I8]), int(rng.choice([16, 4096]))
        layout = plans.TensorMap(
            position % 2, dtype, 16 * rows, (3, rows, width), (rows * width, width, 1), (1, 8, 16), 3
        )
        grid = ((rows + 1) // 2 * int(rng.random() < 0.75), 2, 3)[: rng.integers(1, 4)]
        maps, is_dependent = (layout,) * rng.integers(3), rng.random() < seed / 20
        kernels.append(plans.KernelCode(f"k{position}", 0, "", (rows * 3, 7), grid, 128, 512, is_dependent, maps))
        after = tuple(i for i in range(position) if rng.random() < 0.3)
        launches.append(plans.Launch(position, (Ref(Space.INPUT), Ref(Space.OUTPUT)), after, (), 0, 0))
    x, y = (plans.TensorSpec(name, DType.F32, (rows, 64), (0, 1)) for name in "xy")
    program = plans.Program((x,), (plans.Segment((0,), (y,), (), (), tuple(launches)),), (1,), (y,))
    plan = disguised_plan(plans.Plan(plans.Target("cuda", "sm_90"), program, tuple(kernels), (), (), ()))
    arrays = on_card({"x": np.zeros((21, 64), "f4"), "y": np.zeros((22, 64), "f4")})
    pointers, engine = [array.pointer.value for array in arrays.values()], Engine(plan, ())
    take_log()
    with CARD.current():
        functions = [CudaFunction(CARD, code, plan.modules[code.module]) for code in plan.kernels]
        launchers = [Launcher(function, code, 2, {rows: 21}) for function, code in zip(functions, plan.kernels)]
        CudaGraph(CARD, [(launcher, pointers, x.after) for launcher, x in zip(launchers, launches)]).launch(1)
    wanted = take_log()
    engine.executor.direct(((21, 64),)).call(pointers, 0)
    assert [x for x in take_log() if not x.startswith("allocate")] == wanted and len(wanted) > 3


def test_a_graph_is_replayed_and_the_oldest_of_four_is_patched(stream):
    engine, inputs, outputs = fresh_scorer(), scorer_inputs(), [buffers(3) for _ in range(6)]
    given, made = on_card(inputs), []
    for each in (*outputs, outputs[-1]):
        take_log()
        engine.run(given, each, stream=stream)
        made.append({"instantiate", "patch", "replay", "launch", "wait"}.intersection(verbs()))
    assert made == [{"instantiate", "replay"}] * 4 + [{"patch", "replay"}] * 2 + [{"replay"}]
    engine.synchronize(stream)
    for each in outputs:
        assert_scores(seen(each), inputs)


def test_400_shapes_in_turn_are_launched_then_get_graphs_and_then_only_replay(stream):
    context, given, outputs = context_of(scorer("mock")), on_card(scorer_inputs(400)), buffers(400)
    for name, array in outputs.items():
        context("set_output", name, array.pointer, c_size_t(array.seen.nbytes))
    passes = []
    for _ in range(3):
        take_log()
        for batch in range(400, 0, -1):
            for name, array in given.items():
                context("set_input", name, array.pointer, *sizes((batch, *array.shape[1:])))
            context("run", c_void_p(stream))
        passes.append(verbs())
    assert [each.count("instantiate") for each in passes] == [1, 399, 0] and passes[2] == ["replay"] * 400
    context("synchronize", c_void_p(stream))
    assert_scores(seen(outputs), scorer_inputs(400))


def test_a_counted_loop_never_waits_and_goes_in_powers_of_two(stream):
    engine, x = build(test_loops.recurrence(8), "mock"), OnCard(np.ones((300, 8), np.int32))
    engine.run([x], stream=stream)
    take_log()
    engine.run([x], stream=stream)
    found = verbs()
    around = len(list(engine.plan.program.segments())) - 1
    assert "wait" not in found and found.count("replay") == around + len([128, 128, 32, 8, 4])


def test_a_call_in_the_callers_capture(stream):
    engine, given, outputs = fresh_scorer(), on_card(scorer_inputs(6)), buffers(6)
    replay = captured(stream, lambda: engine.run(given, outputs, stream=stream))
    for seed in (1, 2):
        for name, array in (inputs := scorer_inputs(6, seed)).items():
            given[name].seen[...] = array
        engine.run(scorer_inputs(700 * seed))
        replay()
        assert_scores(seen(outputs), inputs)
    given["ids"].seen[0] = 99
    replay()
    assert_scores(engine.run(scorer_inputs()), scorer_inputs())
    with pytest.raises(InputError, match="out of range"):
        engine.synchronize()


def test_a_capture_from_c_needs_the_callers_memory(stream):
    context, inputs, outputs = context_of(scorer("mock")), scorer_inputs(), buffers(3)

    def capture():
        return captured(stream, lambda: context("run", c_void_p(stream)))

    context.run(inputs)
    test_calls.refused(calls.INVALID_INPUT, "input 'x' would be copied", capture)
    for name, array in (given := on_card(inputs)).items():
        context("set_input", name, array.pointer, *sizes(array.shape))
    test_calls.refused(calls.INVALID_INPUT, "is not the caller's", capture)
    test_calls.refused(calls.INVALID_INPUT, "not on the GPU", context, "set_output", "scores", bytes(99), c_size_t(99))
    for name, array in outputs.items():
        context("set_output", name, array.pointer, c_size_t(array.seen.nbytes))
    capture()()
    assert_scores(seen(outputs), seen(given))


def test_a_failed_check_reaches_its_own_caller_whether_it_was_replayed_or_launched(stream):
    engine = fresh_scorer()
    for batch in (3, 4, 4):
        bad = on_card({**scorer_inputs(batch), "ids": np.full(batch, 99)})
        engine.run(bad, stream=stream)
        with ThreadPoolExecutor(1) as pool:
            assert_scores(pool.submit(engine.run, scorer_inputs(), stream=stream).result(), scorer_inputs())
        with pytest.raises(InputError, match=r"an earlier call .* out of range"):
            engine.run(bad, stream=stream)
    for batch in (5, 5):
        bad, outputs = on_card({**scorer_inputs(batch), "ids": np.full(batch, 99)}), buffers(batch)
        engine.run(bad, outputs, stream=stream)
        with pytest.raises(InputError, match="out of range"):
            engine.executor.settle(stream)
    with pytest.raises(InputError, match="out of range"):
        np.asarray(engine.run(bad, stream=stream)["scores"])
    engine.run(bad, stream=stream)
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="out of range"):
        pool.submit(engine.synchronize, stream).result()


def test_callers_that_never_wait_do_not_use_up_the_status_words():
    engine, inputs, outputs = fresh_scorer(), on_card(scorer_inputs()), buffers(3)
    engine.run(bad := on_card({**scorer_inputs(), "ids": np.array([0, 99, 0])}), stream=0)
    for _ in range(1100):
        (thread := threading.Thread(target=engine.run, args=(inputs, outputs), kwargs={"stream": 0})).start()
        thread.join()
    with pytest.raises(InputError, match="out of range"):
        engine.synchronize(0)
    del bad


def test_stepping_and_profiling():
    engine, positions = fresh_scorer(), []
    assert_scores(engine.step(scorer_inputs(), lambda _, position, *rest: positions.append(position)), scorer_inputs())
    assert positions == list(range(engine.kernel_count))
    assert [row.seconds for row in engine.profile(scorer_inputs(), 3).kernels] == [1e-3] * engine.kernel_count


def test_nothing_is_left_on_the_card():
    def live_after_use():
        context = context_of(collector("mock"))
        assert_collects(context, [1, 2, -3], 5)
        with pytest.raises(calls.Failure):
            context_of(scorer("mock")).run({**scorer_inputs(), "ids": np.array([0, 99, 0])})
        del context
        gc.collect()
        with CARD.current():
            ok(cu.cuCtxSynchronize())
        return mock_gpu.driver().mock_live_objects()

    assert live_after_use() == live_after_use()


def test_the_wrong_card_and_too_much_memory():
    plan = scorer("mock").plan
    other = plans.Plan(
        plans.Target("cuda", "sm_80"), plan.program, plan.kernels, plan.modules, plan.weights, plan.checks
    )
    with pytest.raises(EngineFileError, match="built for sm_80, and the Mock is sm_90"):
        Engine.load(Engine(other, scorer().weights).serialize())
    test_calls.refused(calls.DEVICE_ERROR, "there is no GPU 3", calls.CEngine, scorer("mock").serialize(), 3)
    size = sym.symbol("size", 1)
    engine = build(trace(lambda x: {"y": ops.reshape(x, (size, 1)) * x}, x=(DType.F32, (size,))), "mock")
    context, x = context_of(engine), np.arange(3, dtype=np.float32)
    test_calls.refused(calls.OUT_OF_MEMORY, "OUT_OF_MEMORY", context.run, {"x": np.ones(1 << 20, np.float32)})
    np.testing.assert_array_equal(context.run({"x": x})["y"], np.outer(x, x))


WIDTHS = [256, 512, 256, 256, 128, 384, 256, 256, 512, 256, 256, 256, 256]
LAYERS = {
    f"w{i}": (np.random.default_rng(i).standard_normal(shape) / 16).astype(np.float32)
    for i, shape in enumerate(itertools.pairwise(WIDTHS))
}


def deep(most_rows=4):
    def model(x):
        for name, weight in LAYERS.items():
            x = ops.tanh(ops.matmul(x, primitives.parameter(name, DType.F32, weight.shape)))
        return {"y": x}

    return build(trace(model, x=(DType.F32, (sym.symbol("rows", 1, most_rows, most_rows), 256))), "mock", LAYERS)


@pytest.mark.parametrize("copies_early", [False, True])
@pytest.mark.parametrize("share", [0, 0.5, 0.8, 1])
def test_streamed_weights_give_the_same_bits_within_the_budget(share, copies_early, stream):
    engine, x = deep(), np.random.default_rng(0).standard_normal((4, 256), np.float32)
    budget, wanted, data = int(share * engine.weight_bytes), engine.run([x])["y"], engine.serialize()
    given, output = OnCard(x), OnCard(np.zeros_like(wanted))
    gc.collect()
    mock_gpu.driver().mock_copy_early(copies_early)
    before, context = mock_gpu.driver().mock_device_bytes(), calls.CContext(calls.CEngine(data, weight_budget=budget))
    context("set_input", "x", given.pointer, *sizes(x.shape))
    context("set_output", "y", output.pointer, c_size_t(wanted.nbytes))
    take_log()
    for _ in range(3):
        context("run", c_void_p(stream))
    streamed = sum(int(line.split()[1]) for line in take_log() if line.startswith("upload")) // 3
    context("synchronize", c_void_p(stream))
    np.testing.assert_array_equal(output.seen, wanted)
    ring = 2 * max(engine.plan.weights)
    assert mock_gpu.driver().mock_device_bytes() - before <= max(budget, ring) + (64 << 10)
    assert streamed == 0 if share == 1 else engine.weight_bytes - budget <= streamed <= engine.weight_bytes
    output.seen[...] = 0
    captured(stream, lambda: context("run", c_void_p(stream)))()
    np.testing.assert_array_equal(output.seen, wanted)
    streaming = Engine.load(data, weight_budget=budget)
    np.testing.assert_array_equal(streaming.run([x])["y"], wanted)
    np.testing.assert_array_equal(streaming.step([x], lambda *_: None)["y"], wanted)


@pytest.fixture
def small_card():
    """The file of a model with variants, for which the card has room for only 60% of the weights."""
    engine = deep().replace(variants=[deep(2).replace(metadata={"variant": "two rows"})])
    x = np.random.default_rng(0).standard_normal((4, 256), np.float32)
    wanted = x
    for weight in LAYERS.values():
        wanted = np.tanh(wanted @ weight)
    gc.collect()
    mock_gpu.driver().mock_leave_free(engine.weight_bytes * 6 // 10)
    yield engine.serialize(), x, wanted
    mock_gpu.driver().mock_leave_free(1 << 30)


def test_a_model_larger_than_the_card_runs_with_the_automatic_budget(small_card):
    data, x, wanted = small_card
    with pytest.raises(MemoryError):
        Engine.load(data)
    gc.collect()
    (engine,) = with_budgets(engines := [Engine.read(data)], automatic_budget(engines))
    for rows in (4, 2):
        np.testing.assert_allclose(engine.run([x[:rows]])["y"], wanted[:rows], atol=1e-4)
        assert len(engine.profile([x[:rows]], 1).kernels) >= len(LAYERS)


@pytest.mark.parametrize("budget", ["50%", "-1", "1.5M"])
def test_the_budget_of_trtexec(small_card, budget, tmp_path):
    (path := tmp_path / "deep.engine").write_bytes(small_card[0])
    words = ["trtexec", f"--loadEngine={path}", "--duration=0", "--warmUp=0", "--allowWeightStreaming"]
    assert cli.main([*words, f"--weightStreamingBudget={budget}"]) == 0
    assert cli.main([*words, "--weightStreamingBudget=-2"]) == 1


def test_the_budget_of_a_pytorch_module():
    import torch

    fast = truefuse.compile(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))), [torch.ones(4, 256)])
    (child,), x = fast.engines.values(), np.ones((4, 256), np.float32)
    (wanted,) = child.engine.run([x]).values()
    child.engine = mock_gpu.disguised(child.engine)

    def on_the_card():
        np.testing.assert_array_equal(*child.engine.run([x]).values(), wanted)
        gc.collect()
        return mock_gpu.driver().mock_device_bytes()

    whole = on_the_card()
    with truefuse.runtime.weight_streaming(fast) as streaming:
        assert streaming.get_automatic_weight_streaming_budget() == streaming.total_device_budget
        streaming.device_budget = streaming.total_device_budget // 2
        assert whole - on_the_card() >= 0.49 * streaming.total_device_budget
    assert abs(whole - on_the_card()) < 0.01 * whole


def test_the_benchmark_runs(tmp_path, monkeypatch, capsys):
    deep().save(path := tmp_path / "deep.engine")
    monkeypatch.setattr("sys.argv", ["", str(path)])
    gpu_calls.main()
    assert capsys.readouterr().out.startswith("4 shapes")
