"""Faults in passes and kernels of a quantised engine. With no error budget, each must still be caught and placed."""

import dataclasses

import pytest
import torch
from torch import nn

import truefuse
from truefuse import ops
from truefuse.backends.cpu.codegen import packing
from truefuse.ir import DType, Op, primitives
from truefuse.passes import quantized
from truefuse.passes.dequantized import Factor
from truefuse.passes.rewrite import Rule, number, rewrite
from truefuse.pipeline import lower
from truefuse.schedule import block_scaled, body
from truefuse.verify import rationing


def changed(owner, name, change):
    """A plant that passes what a function gives, and its arguments, through `change`."""

    def plant(monkeypatch):
        right = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: change(right(*args), *args))

    return plant


def given(owner, name, change):
    def plant(monkeypatch):
        right = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: right(*change(*args)))

    return plant


def in_lowering(op, change):
    """A plant that changes each node once, in the graph that kernels are made from."""

    def wrong(graph, *_):
        if not any(node.op is Op.PARAMETER and "levels" in node["name"] for node in graph.nodes):
            return graph
        pending = set(graph.nodes)

        def once(node, facts):
            return None if facts.original not in pending else pending.remove(facts.original) or change(node)

        return rewrite(graph, [Rule(op, once)])

    return changed(lower, "optimize", wrong)


def elementwise(fn, change, literal=None):
    def matching(node):
        is_it = node["fn"] == fn and (literal is None or number(node.inputs[1]) == literal)
        return change(*node.inputs) if is_it else None

    return in_lowering(Op.ELEMENTWISE, matching)


def scales(change):
    return given(quantized, "scaled", lambda sums, factors, facts: (sums, change(factors, sums), facts))


def along_rows(factors, sums):
    row, column = primitives.axis_indices(sums.shape)
    return [x.read_at(sums.shape, (column, row)) for x in factors]


def int4(**fields):
    def change(found, *_):
        return found and dataclasses.replace(found, **{name: make(found) for name, make in fields.items()})

    def plant(monkeypatch):
        block_scaled.block_scaled.cache_clear()
        changed(block_scaled, "_in_layout", change)(monkeypatch)

    return plant


def pack_without_pairs(monkeypatch):
    panels = packing.Panels
    monkeypatch.setattr(packing, "Panels", lambda *args, **shape: panels(*args))


def sums_in_16_bits(node):
    return (
        ops.clip(node.clone(node.inputs).output, -(1 << 15), (1 << 15) - 1) if node.output.dtype is DType.I32 else None
    )


FAULTS = {
    "a lost zero point": ("conv", changed(quantized, "_as_type", lambda got, *_: (got[0], None))),
    "padding that is not the zero point": (
        "conv",
        changed(
            quantized,
            "_sums_inside",
            lambda got, table, axis, _: ops.broadcast_to(ops.narrow(got, axis, 0, 1), got.shape),
        ),
    ),
    "one channel's scale for all": ("conv", scales(lambda xs, _: [Factor(x.value, (0,) * len(x.at)) for x in xs])),
    "a lost scale": ("linear", scales(lambda xs, _: xs[1:])),
    "scales on the wrong axis": ("linear", scales(along_rows)),
    "a scale of 1/128 for 1/127": (
        "linear",
        scales(lambda xs, _: [*xs, Factor(ops.full((), 127 / 128, DType.F32), ())]),
    ),
    "panels in the wrong order": ("conv", pack_without_pairs),
    "sums that saturate in 16 bits": ("linear", in_lowering(Op.MATMUL, sums_in_16_bits)),
    "rounding down": ("linear", elementwise("round", ops.floor)),
    "rounding towards zero": ("conv", elementwise("round", ops.trunc)),
    "unsigned levels that saturate at 127": ("conv", elementwise("min", lambda x, _: ops.minimum(x, 127), 255)),
    "levels that wrap round": ("conv", elementwise("min", lambda x, _: ops.where(x > 255, x - 256, x), 255)),
    "swapped nibbles": ("int4", elementwise("shr", lambda x, by: x >> (4 - by))),
    "nibbles taken as signed": ("int4", int4(flip=lambda _: 0x88)),
    "nibbles from the wrong bytes": ("int4", int4(apart=lambda x: x.apart // 2)),
    "a lost offset": ("int4", int4(offset=lambda _: body.const(0.0, DType.F32))),
}


@pytest.mark.parametrize("work", [rationing.WORK, 1], ids=["whole", "the least sample"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_cannot_hide_in_the_budget(name, work, monkeypatch, request):
    monkeypatch.setattr(rationing, "WORK", work)
    kind, plant = FAULTS[name]
    layer, shape = (
        (nn.Conv2d(32, 32, 3, padding=1), (1, 32, 9, 9)) if kind == "conv" else (nn.Linear(128, 128), (128, 128))
    )
    model, calls = nn.Sequential(nn.Tanhshrink(), layer, nn.Softsign()).eval(), [[torch.randn(shape)] for _ in range(4)]
    plant(monkeypatch)
    request.addfinalizer(block_scaled.block_scaled.cache_clear)
    how = truefuse.Quantize("int4_weights" if kind == "int4" else "int8", None)
    with pytest.raises(truefuse.VerificationError, match=r"wrong at (conv2d|linear)"):
        truefuse.compile(model, [1.5 * calls[0][0]], quantize=how, calibration=calls, require_full_compilation=True)
