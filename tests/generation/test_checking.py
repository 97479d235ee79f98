"""A build fails if the engine goes wrong at a late step, with padding, or in a long sequence."""

import contextlib
import copy
import dataclasses

import numpy as np
import pytest
import torch
import transformers as hf

import truefuse
from tests.support.language_models import language_model
from truefuse import generation
from truefuse.generation import checking
from truefuse.generation.compiler import GeneratorBuild
from truefuse.generation.session import Session
from truefuse.generation.state import Extents
from truefuse.generation.tracing import trace
from truefuse.ir import DType
from truefuse.pipeline.settings import Settings
from truefuse.torch_internals import patches
from truefuse.verify.compare import FLOORS, Tolerance


@pytest.fixture(scope="module")
def check(compiled):
    """Gives the check of a build, to run once a fault is planted."""
    model, generator = compiled("llama")
    build = GeneratorBuild(model, generator.extents, Settings())
    return lambda: build.check(generator, truefuse.Verify())


def test_the_report_lists_what_was_tried(compiled):
    attempts = compiled("llama")[1].report.verification.attempts
    assert {tuple(x.shapes["tokens"]) for x in attempts} == {(1, 29), (3, 33), (4, 4), (2, 300)}


@pytest.mark.parametrize(
    ("state", "spoilt", "where"),
    [
        ("positions", lambda x: np.minimum(x, 20), "one row"),
        ("mask", np.ones_like, "a padded batch"),
        ("positions", lambda x: x % 256, "the longest sequence"),
    ],
)
def test_a_fault_in_the_state_is_found(check, monkeypatch, state, spoilt, where):
    decode = Session.decode

    def faulty(self):
        self.context.set_state(state, spoilt(self.read(state)))
        decode(self)

    monkeypatch.setattr(Session, "decode", faulty)
    with pytest.raises(truefuse.VerificationError, match=where):
        check()


def test_a_fault_in_a_sampler_is_found(check, monkeypatch):
    choose = Session.choose

    def faulty(self):
        self.context.set_state("logits", -self.read("logits"))
        choose(self)

    monkeypatch.setattr(Session, "choose", faulty)
    with pytest.raises(truefuse.VerificationError, match="not among its 1 best"):
        check()


def test_an_engine_in_tf32_may_err_as_the_model_would_in_tf32_and_no_more():
    model = language_model("qwen", hidden_size=128, num_hidden_layers=4, initializer_range=0.1)
    trials = [GeneratorBuild(model, Extents(256, 2, 256), Settings()).inventor.trial("a batch", 2, 20, 4)]

    def cut(x):
        fraction, exponent = torch.frexp(x)
        return torch.ldexp(torch.trunc(fraction * 2**11), exponent - 11)

    engine = copy.deepcopy(model)
    for layer in (x for x in engine.modules() if isinstance(x, torch.nn.Linear)):
        layer.weight = torch.nn.Parameter(cut(layer.weight.detach()))
        layer.register_forward_pre_hook(lambda _, inputs: cut(inputs[0]))

    def check(scale, tf32):
        got = scale * checking.source_logits(engine, trials[0])
        return checking.check_floats(model, trials, lambda *_: got, Tolerance(FLOORS[DType.F16]), tf32)

    assert [x.outcome for x in check(1, tf32=True)] == ["matches"]
    for scale, tf32 in ((1, False), (1.1, True)):
        with pytest.raises(truefuse.VerificationError, match="differs from the model"):
            check(scale, tf32)


def test_a_model_that_a_trace_does_not_capture_is_refused():
    model = language_model("gpt2", n_layer=1)
    model.lm_head.register_forward_hook(lambda _, __, x: x if torch.compiler.is_exporting() else 1.01 * x)
    with pytest.raises(truefuse.VerificationError, match="differs from the model on one row"):
        generation.compile(model, max_length=16, max_batch=1)


def test_a_model_that_takes_the_newest_key_to_be_the_last_is_refused_by_name():
    sizes = {"vocab_size": 300, "hidden_size": 16, "num_heads": 2, "max_position_embeddings": 32, "window_size": 4}
    model = hf.GPTNeoForCausalLM(hf.GPTNeoConfig(**sizes, num_layers=1, attention_types=[[["local"], 1]]))
    with pytest.raises(truefuse.UnsupportedError, match="GPTNeoForCausalLM does not work with a cache of fixed size"):
        generation.compile(model, max_batch=1)


def test_samplers_are_built_again_if_the_config_misstates_the_vocabulary():
    model = language_model("gpt2", n_layer=1)
    model.config.vocab_size += 1
    assert generation.compile(model, max_length=16, max_batch=1).verified


def test_remembering_the_arithmetic_of_sizes_leaves_the_trace_as_it_is(monkeypatch):
    def traced():
        return str(trace(language_model("gemma"), Extents(256, 4, 256), None).graph)

    remembered = traced()
    monkeypatch.setattr(patches, "remembered_sizes", contextlib.nullcontext)
    assert traced() == remembered


@pytest.mark.parametrize("family", ["llama", "whisper"])
def test_wider_floats_need_no_copy_of_the_model(compiled, family):
    model, generator = compiled(family)
    trial = GeneratorBuild(model, generator.extents, Settings()).inventor.trial("", 2, 5, 3)
    trial = dataclasses.replace(trial, encoded={name: x.round() for name, x in trial.encoded.items()})
    narrow = language_model(family).bfloat16()
    got = checking.source_logits(narrow, trial, precise=True)
    assert narrow.dtype is torch.bfloat16
    np.testing.assert_allclose(got, checking.source_logits(narrow.float(), trial), atol=1e-5)
