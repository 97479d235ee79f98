import numpy as np
import pytest
import torch
from torch import nn

import truefuse
from tests.pytorch.models import Fn, Net, assert_close, children, image, shift
from truefuse import Input, ops
from truefuse.dynamo.conversion import ConverterPriority, dynamo_tensorrt_converter
from truefuse.pytorch.extensions.decompositions import register_torch_trt_decomposition
from truefuse.pytorch.extensions.passes import (
    _aten_lowering_pass,
    _remove_lowering_pass,
    clean_up_graph_after_modifications,
    dump_lowering_passes,
)
from truefuse.testing import assert_matches_eager

aten, SHIFT = torch.ops.aten, torch.ops.example.shift.default


def add_shift(ctx, target, args, kwargs, name):
    assert isinstance(args[0], ops.Value) and target is SHIFT and ctx.compilation_settings.min_block_size
    return args[0] + args[1]


def fallbacks(model, inputs, **settings):
    return truefuse.report(truefuse.compile(model, inputs, min_block_size=1, **settings)).fallback_ops


def test_a_converter_takes_a_custom_operator_into_the_engine(device):
    dynamo_tensorrt_converter(torch.ops.example.shift)(add_shift)
    assert_matches_eager(lambda x: shift(x.t(), 2.0).sin(), [torch.randn(3, 4, device=device)])


def test_an_operator_of_a_library_is_checked_on_the_models_device(device):
    """Its kernel for the CPU may be a GPU's, which takes any address for its own."""
    seen = set()

    @torch.library.custom_op(f"example::halve_on_{device}", mutates_args=(), device_types=("cpu", "cuda"))
    def halve(x: torch.Tensor) -> torch.Tensor:
        seen.add(x.device.type)
        return x / 2

    halve.register_fake(torch.empty_like)
    converts = dynamo_tensorrt_converter(getattr(torch.ops.example, f"halve_on_{device}"))
    converts(lambda ctx, target, args, kwargs, name: args[0] * 0.5)
    fast = truefuse.compile(Fn(halve), [torch.randn(3, 4, device=device)], require_full_compilation=True)
    assert seen == {device} and truefuse.report(fast).verification.conversions == 1


@pytest.mark.parametrize("validator", [lambda node: node.args[1] > 0, lambda node, settings: node.args[1] > 0])
def test_a_validator_picks_the_nodes(validator):
    dynamo_tensorrt_converter(SHIFT, capability_validator=validator)(add_shift)
    assert fallbacks(Fn(lambda x: shift(shift(x, 1.0), -1.0)), [torch.randn(3)]) == ["shift_1 (example.shift.default)"]


def test_dynamic_nodes_need_a_converter_that_says_it_takes_them():
    dynamo_tensorrt_converter(SHIFT)(add_shift)
    model, spec = Fn(lambda x: shift(x.sin(), 1.0)), Input(min_shape=[1], opt_shape=[3], max_shape=[8])
    assert fallbacks(model, [spec], device="cpu")
    assert not fallbacks(model, [spec], device="cpu", assume_dynamic_shape_support=True)


def test_priorities_order_converters_round_the_built_in_one():
    used = set()

    def register(label, **options):
        @dynamo_tensorrt_converter(aten.relu.default, **options)
        def relu(ctx, target, args, kwargs, name):
            used.add(label)
            return ops.maximum(args[0], 0)

    register("standard")
    register("disabled", priority=ConverterPriority.HIGH, enabled=False)
    assert_matches_eager(Net(), [image()])
    assert not used
    register("earlier", priority=ConverterPriority.HIGH)
    register("later", priority=ConverterPriority.HIGH)
    assert_matches_eager(Net(), [image()])
    assert used == {"later"}
    with pytest.raises(AssertionError, match="overloads"):
        dynamo_tensorrt_converter(aten.add)


@pytest.mark.parametrize("constant", [np.ones(3, np.float32), torch.ones(3)])
def test_a_converter_may_return_a_constant(constant):
    dynamo_tensorrt_converter(aten.ones.default, priority=ConverterPriority.HIGH)(lambda *_: constant)
    assert_matches_eager(lambda x: x + torch.ones(3), [torch.randn(3)])


def test_a_converter_that_needs_tensorrt_says_so():
    dynamo_tensorrt_converter(SHIFT)(lambda ctx, *_: ctx.net.add_identity)
    with pytest.raises(truefuse.UnsupportedError, match=r"truefuse\.ops"):
        assert_matches_eager(lambda x: shift(x, 1.0), [torch.randn(3)])
    with pytest.raises(truefuse.UnsupportedError, match="needs TensorRT itself"):
        from truefuse.dynamo.conversion import impl  # noqa: F401


def test_a_wrong_converter_is_caught_though_the_example_hides_it(device):
    dynamo_tensorrt_converter(aten.relu.default, priority=ConverterPriority.HIGH)(lambda _, __, args, *___: args[0] * 1)
    model, x = Fn(lambda x: (x.exp().relu() - 1).relu().cos()), torch.rand(8, device=device) + 1
    with pytest.warns(UserWarning, match=r"(?s)relu.*test_extensions.py.*leaving relu, relu_1 to PyTorch") as warned:
        fast = truefuse.compile(model, [x], min_block_size=1)
    report = truefuse.report(fast)
    assert sum(each.category is UserWarning for each in warned) == 1 and report.verified
    assert report.fallback_ops == ["relu (aten.relu.default)", "relu_1 (aten.relu.default)"]
    assert_close(fast(-x), model(-x))
    with pytest.raises(truefuse.VerificationError, match="relu"):
        truefuse.compile(model, [x], require_full_compilation=True)


def test_a_wrong_built_in_converter_is_left_out_of_a_graph_that_needs_functionalising(monkeypatch, tmp_path):
    from truefuse.frontends.aten.registry import BUILT_IN

    monkeypatch.setenv("TRUEFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(BUILT_IN, "aten.relu", BUILT_IN["aten.abs"])
    model, x = Net(), image()
    with pytest.warns(UserWarning, match="leaving relu_ to PyTorch") as warned:
        fast = truefuse.compile(model, [x], min_block_size=1)
    assert sum(each.category is UserWarning for each in warned) == 1 and truefuse.report(fast).fallback_ops == [
        "relu (aten.relu.default)"
    ]
    assert_close(fast(x), model(x))


def test_a_decomposition_replaces_an_operator():
    register_torch_trt_decomposition(torch.ops.example.shift)(lambda x, by: x + by)
    assert children(assert_matches_eager(lambda x: shift(x, 1.0), [torch.randn(3)])) == ["_run_on_acc_0"]


def test_passes_run_in_order_on_the_decomposed_graph():
    order = []

    @_aten_lowering_pass
    def widen(gm, settings):
        order.append("widen")
        assert len(gm.graph.find_nodes(op="placeholder")) == 1
        (node,) = gm.graph.find_nodes(op="call_function", target=aten.relu.default)
        gm.register_buffer("twice", 2 * gm.get_submodule("0").bias)
        with gm.graph.inserting_after(node):
            twice = gm.graph.get_attr("twice")
        with gm.graph.inserting_after(twice):
            joined = gm.graph.call_function(aten.cat.default, ([node.args[0], twice],))
        node.replace_all_uses_with(joined)
        return clean_up_graph_after_modifications(gm)

    @_aten_lowering_pass(index=0)
    def first(gm, settings):
        order.append("first")
        return gm

    assert dump_lowering_passes() == "['first', 'widen']"
    model, other, x = *(nn.Sequential(nn.Linear(3, 2), nn.ReLU(True), nn.Tanh()) for _ in range(2)), torch.randn(3)
    fast = truefuse.compile(model, [x], immutable_weights=False)
    assert order == ["first", "widen"]
    assert_close(fast(x), torch.cat([model[0](x), 2 * model[0].bias]).tanh())
    refitted = truefuse.dynamo.refit_module_weights(fast, torch.export.export(other, (x,)))
    assert_close(refitted(x), torch.cat([other[0](x), 2 * other[0].bias]).tanh())
    _remove_lowering_pass(index=1)
    assert dump_lowering_passes() == "['first']"


def test_the_public_helper_notices_values_strides_and_aliasing():
    def rewrite_to(target, *args):
        @_aten_lowering_pass(index=0)
        def rewrite(gm, settings):
            (node,) = gm.graph.find_nodes(op="call_function", target=aten.clone.default)
            node.target, node.args = target, (node.args[0], *args)
            return gm

    x = torch.ones(3, 3)
    for rewrite, complaint in [
        ((aten.neg.default,), "not close"),
        ((aten.t.default,), "strides"),
        ((aten.alias.default,), "share memory"),
    ]:
        rewrite_to(*rewrite)
        with pytest.raises(AssertionError, match=complaint):
            assert_matches_eager(torch.clone, [x])
        _remove_lowering_pass(index=0)
