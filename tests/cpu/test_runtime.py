"""The thread pool, and loading code."""

import dataclasses
import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import truefuse
from tests.cpu.harness import build, normal, run, trace
from truefuse import ops
from truefuse.engine import cpu
from truefuse.errors import EngineFileError, InputError

WEIGHT = normal(96, 96)


def model(x, w):
    return ops.softmax(ops.matmul(ops.tanh(ops.matmul(x, w)), w) * 0.1)


def reference(x):
    scores = np.exp(np.tanh(x.astype(np.float64) @ WEIGHT) @ WEIGHT * 0.1)
    return scores / scores.sum(-1, keepdims=True)


@pytest.fixture
def engine(monkeypatch):
    """More threads than cores, so that some are always descheduled at an awkward moment."""
    monkeypatch.setattr(cpu, "thread_count", lambda wanted=0: 5)
    return build(*trace(model, [normal(700, 96)], [WEIGHT]))


def test_any_number_of_threads_gives_the_same_bits(engine, monkeypatch):
    x = normal(700, 96)
    results = [run(engine, [x])[0] for _ in range(30)]
    monkeypatch.setattr(cpu, "thread_count", lambda wanted=0: 1)
    (alone,) = run(build(*trace(model, [x], [WEIGHT])), [x])
    np.testing.assert_allclose(alone, reference(x), rtol=2e-5)
    assert all(np.array_equal(result, alone) for result in results)


def test_concurrent_callers_get_their_own_answers(engine):
    inputs = [normal(700, 96, seed=seed) for seed in range(8)]
    alone = [run(engine, [x])[0] for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda x: run(engine, [x])[0], inputs * 8))
    assert all(np.array_equal(a, b) for a, b in zip(together, alone * 8))


def test_workers_sleep_between_calls(engine):
    run(engine, [normal(700, 96)])
    time.sleep(0.05)
    before = time.process_time() - time.thread_time()
    time.sleep(0.2)
    assert time.process_time() - time.thread_time() - before < 0.02


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_workers(engine):
    x = normal(700, 96)
    (wanted,) = run(engine, [x])
    if (child := os.fork()) == 0:
        try:
            right = np.array_equal(run(engine, [x])[0], wanted)
            os._exit(len(os.listdir("/proc/self/task")) * right)
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5


@pytest.mark.parametrize(
    ("own", "openmp", "wanted"), [("", "", 6), ("", "4,2", 4), ("3", "4", 3), ("64", "", 6), ("", "none", 6)]
)
def test_thread_settings_and_affinity(own, openmp, wanted, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)))
    monkeypatch.setenv("TRUEFUSE_NUM_THREADS", own)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert cpu.thread_count() == wanted


@pytest.mark.parametrize(("own", "wanted"), [("", [1, 4, 6, 2]), ("3", [3] * 4)])
def test_a_compiled_module_follows_the_thread_setting_of_torch(own, wanted, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)))
    monkeypatch.setenv("TRUEFUSE_NUM_THREADS", own)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    layer, x = torch.nn.Linear(96, 96).eval(), torch.from_numpy(normal(700, 96))
    compiled, expected, before = truefuse.compile(layer, inputs=[x], verify=False), layer(x), torch.get_num_threads()
    (runtime,) = (part.engine.executor.runtime for part in compiled.modules() if hasattr(part, "engine"))
    teams, run_segment = [], runtime.run
    runtime.run = lambda *arguments: (teams.append(arguments[-1]), run_segment(*arguments))
    try:
        for count in (1, 4, 9, 2):
            torch.set_num_threads(count)
            torch.testing.assert_close(compiled(x), expected)
    finally:
        torch.set_num_threads(before)
    assert teams == wanted


@pytest.mark.parametrize("setting", ["0", "-1", "two"])
def test_a_bad_thread_setting_is_an_error(setting, monkeypatch):
    monkeypatch.setenv("TRUEFUSE_NUM_THREADS", setting)
    with pytest.raises(InputError, match="TRUEFUSE_NUM_THREADS must be a positive integer"):
        cpu.thread_count()


def test_a_plan_for_other_instruction_sets_is_refused(engine):
    target = dataclasses.replace(engine.plan.target, features=(*engine.plan.target.features, "avx9000"))
    with pytest.raises(EngineFileError, match=r"(?s)lacks avx9000.*truefuse convert"):
        cpu.CpuRuntime(dataclasses.replace(engine.plan, target=target), [])


def test_code_is_unloaded_with_its_engine_and_never_mistaken_for_another():
    def loaded():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("memfd:truefuse"), len(os.listdir("/proc/self/fd"))

    x = np.arange(3, dtype=np.float32)
    run(build(trace(lambda x: x - 1, [x])[0]), [x])
    before = loaded()
    engines = [build(trace(lambda x, n=n: x + n, [x])[0]) for n in (1, 2, 3)]
    assert [run(engine, [x])[0][0] for engine in engines] == [1, 2, 3]
    del engines
    assert loaded() == before


def test_running_needs_no_compiler(engine, tmp_path):
    engine.save(tmp_path / "model.engine")
    program = "import sys, numpy, truefuse; e = truefuse.Engine.load(sys.argv[1])\n"
    program += "print(e.run([numpy.zeros((700, 96), 'f')])['output0'].sum())"
    command = [sys.executable, "-c", program, tmp_path / "model.engine"]
    printed = subprocess.run(command, env={**os.environ, "PATH": ""}, capture_output=True, text=True, check=True).stdout
    assert float(printed) == pytest.approx(700)
