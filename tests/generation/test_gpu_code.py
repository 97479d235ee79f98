"""Generation on a GPU, as far as it can be tested without one."""

import dataclasses
import functools
import json

import numpy as np
import pytest
import torch

from tests.support.language_models import END, language_model, prompts
from tests.support.mock_gpu import build_driver, disguised
from tests.support.processes import run_python
from truefuse import Engine
from truefuse.backends import backend_for
from truefuse.backends.base import Options
from truefuse.engine import Bundle
from truefuse.engine.format.plan import Target
from truefuse.generation import Generator
from truefuse.generation.compiler import GeneratorBuild
from truefuse.generation.sampling import sampler_graph
from truefuse.generation.state import FEW_CANDIDATES, Extents, next_of
from truefuse.pipeline.lower import lower
from truefuse.pipeline.settings import Settings
from truefuse.verify.results import Verification, Verify
from truefuse.weights import pack_weights

pytest.importorskip("triton")


class InterpretedContext:
    """Keeps the state on the host, and runs each entry point's Triton kernels in the interpreter."""

    def __init__(self, graphs, parameters):
        self.graphs, self.parameters = graphs, parameters

    def reset(self):
        self.held = {}

    def state(self, name):
        return self.held[name]

    def synchronize(self):
        pass

    def queue(self, entry, inputs):
        known = self.held | inputs
        batch, capacity = known.get("prompt", known.get("tokens")).shape
        graph = self.graphs[entry][0 if batch == 1 else -1]
        for name, x in zip(graph.input_names, graph.inputs):
            if name not in known:
                known[name] = np.zeros((batch, x.shape[1], capacity, x.shape[3]), x.dtype.numpy)
        results = interpreted_engine(graph, self).run({name: known[name] for name in graph.input_names})
        self.held |= {name.removesuffix(next_of("")): x for name, x in results.items()}


@functools.cache
def interpreted_engine(graph, context):
    from tests.cuda.interpreted import InterpretedBackend, executor

    lowered = lower(graph, InterpretedBackend(), Options(tf32=False, effort=0))
    weights = pack_weights(lowered.folding, context.parameters)
    engine = Engine(dataclasses.replace(lowered.plan, target=Target("cpu", "interpreter")), weights)
    engine.executor = executor(engine.plan, lowered, weights)
    return engine


def test_the_gpus_kernels_give_the_models_tokens_in_tritons_interpreter(compiled, monkeypatch):
    model, on_cpu = compiled("llama")
    build = GeneratorBuild(model, on_cpu.extents, Settings())
    generator = Generator(on_cpu.bundle)
    drawing = {"sample_few": [sampler_graph(build.extents, build.vocabulary, True, FEW_CANDIDATES)]}
    context = InterpretedContext(build.graphs(build.traced.graph) | drawing, build.traced.parameters)
    monkeypatch.setattr(on_cpu.bundle, "context", lambda: context)
    settings = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True, "repetition_penalty": 9.0}
    for inputs in (prompts(8), prompts(8, 3)):
        got, want = (x.generate(**inputs, **settings) for x in (generator, model))
        assert got.sequences.tolist() == want.sequences.tolist()
        torch.testing.assert_close(torch.stack(got.logits), torch.stack(want.logits), rtol=1e-4, atol=1e-4)
    sampled = prompts(2) | {"max_new_tokens": 1, "do_sample": True, "temperature": 3.0, "top_p": 0.9, "seed": 1}
    assert generator.generate(**sampled).tolist() == on_cpu.generate(**sampled).tolist()


def test_a_step_compiles_for_an_h100_with_its_cache_in_place():
    build = GeneratorBuild(language_model("llama", num_hidden_layers=1).bfloat16(), Extents(512, 1, 512), Settings())
    graphs = build.graphs(build.traced.graph)
    for entry, caches in (("decode", 2), ("greedy", 0)):
        plan = lower(graphs[entry][0], backend_for("cuda", arch="sm_90"), Options(effort=0)).plan
        assert len(plan.program.overwrites()) == caches
        assert all(plan.modules)


@pytest.mark.parametrize("family", ["llama", "t5", "whisper"])
def test_a_gpus_variants_give_the_models_tokens_and_each_is_verified(family, monkeypatch):
    """Their graphs are built for the CPU here."""
    model = language_model(family)
    build = GeneratorBuild(model, Extents(64, 40, 64), Settings())
    on_cpu, build.settings = build.settings, dataclasses.replace(build.settings, device="cuda")
    graphs, trials = build.graphs(build.traced.graph), build._trials(Verify(), Verification())
    build.settings = on_cpu
    monkeypatch.setattr(build, "graphs", lambda _: graphs)
    monkeypatch.setattr(build, "_trials", lambda *_: trials)
    generator = build.run()
    counts = {"llama": [0, 2, 3], "t5": [2, 1, 3], "whisper": [1, 1, 3]}[family]
    assert generator.verified and [len(graphs.get(x, ())) for x in ("encode", "prefill", "decode")] == counts
    assert max(x.mask.size for x in trials) > 384 and {1, 3, 40} <= {len(x.mask) for x in trials}
    for inputs in [] if family == "whisper" else [prompts(9, 4), prompts(*range(20, 40))]:
        got, want = (x.generate(**inputs, max_new_tokens=3) for x in (generator, model))
        assert got.tolist() == want.tolist()


def test_a_later_call_allocates_nothing_and_the_host_waits_only_where_a_row_can_end(compiled, tmp_path):
    model, generator = compiled("llama")
    bundle, inputs = generator.bundle, prompts(7, 3)
    entries = {name: list(map(disguised, variants)) for name, variants in bundle.entries.items()}
    Generator(Bundle(entries, bundle.state, bundle.metadata)).save(tmp_path / "model.engine")
    script = f"""
        import collections, json, sys, truefuse
        from tests.support.mock_gpu import take_log
        generator, inputs = truefuse.generation.load(sys.argv[1]), { ({k: x.tolist() for k, x in inputs.items()}) }
        def counted(count, **settings):
            take_log()
            tokens = generator.generate(**inputs, max_new_tokens=count, **settings)
            return {{"tokens": tokens.tolist(), **collections.Counter(x.split()[0] for x in take_log())}}
        calls = [counted(count, min_new_tokens=count) for count in (200, 17, 17, 81, 17)]
        print(json.dumps([*calls, counted(81, suppress_tokens=[{END}])]))
    """
    printed = run_python(script, tmp_path / "model.engine", LD_LIBRARY_PATH=str(build_driver(tmp_path)))
    first, _, _, long, short, open_ended = json.loads(printed)
    assert long["tokens"] == model.generate(**inputs, min_new_tokens=81, max_new_tokens=81).tolist()
    assert "allocate" in first and not {"allocate", "instantiate", "patch", "launch"} & {*long, *short}
    assert long["replay"] - short["replay"] == 2 * 64 and long["upload"] == short["upload"]
    assert (short["download"], long["download"], open_ended["download"]) == (1, 1, 1 + 81 // 8)
