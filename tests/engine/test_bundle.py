"""Entry points, variants and state."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from tests.support.engines import PROJECTION, SLOTS, assert_keeps_notes, build, notebook, scorer, trace
from truefuse import Engine, EngineFileError, GraphError, InputError, ops
from truefuse.engine import Bundle
from truefuse.ir import DType, sym


@pytest.mark.parametrize("rows", [1, 2, 8])
def test_state_passes_from_call_to_call_until_it_is_reset(rows, device):
    context, other = notebook(device).context(), notebook(device).context()
    assert_keeps_notes(context.run, rows)
    assert_keeps_notes(other.run, 3, count=1)
    assert (context.state("position"), context.state("cache").shape) == (3, (SLOTS, rows, 64))
    for rows in (5, 5, 3):
        context.reset()
        assert_keeps_notes(context.run, rows)


def test_a_scatter_changes_the_state_where_it_lies():
    assert notebook().in_place("write") == ["cache"]
    # With a copy that does nothing, the sums are right only if the output is the input's own memory.
    (_, writer), reader = notebook().entries["write"], notebook().entries["read"]
    (copy,) = (x for segment in writer.plan.program.segments() for x in segment.launches if x.only_copies)
    idle = replace(writer.plan.kernels[copy.kernel], grid=(0,))
    kernels = tuple(idle if i == copy.kernel else x for i, x in enumerate(writer.plan.kernels))
    entries = {"write": writer.replace(plan=replace(writer.plan, kernels=kernels)), "read": reader}
    assert_keeps_notes(Bundle(entries, notebook().state).context().run, 2)


def test_a_file_holds_shared_weights_once(device, tmp_path):
    notebook(device).save(tmp_path / "m.engine")
    for bundle in (Bundle.load(tmp_path / "m.engine"), pickle.loads(pickle.dumps(notebook(device)))):
        assert_keeps_notes(bundle.context().run, 2)
        assert bundle.metadata == {"slots": SLOTS} and len(bundle.entries["write"]) == 2
        assert len({x.weights.addresses[0] for variants in bundle.entries.values() for x in variants}) == 1
        np.testing.assert_array_equal(
            (x := bundle.entries["read"][0]).portable.parameters(x.weights)["weight"], PROJECTION
        )
    assert (tmp_path / "m.engine").read_bytes().count(notebook(device).entries["read"][0].weights[0].tobytes()) == 1
    with pytest.raises(EngineFileError, match=r"(?s)\(write, read\).*Bundle\.load"):
        Engine.load(tmp_path / "m.engine")


def test_state_can_be_copied_to_another_context():
    first, second = notebook().context(), notebook().context()
    assert_keeps_notes(first.run, 2)
    for name in ("cache", "position"):
        second.set_state(name, first.state(name))
    x = [np.ones((2, 64), np.float32)]
    np.testing.assert_array_equal(first.run("write", x)["total"], second.run("write", x)["total"])
    with pytest.raises(InputError, match="is float32 with 3 axes, not float64 with 1"):
        second.set_state("cache", np.zeros(3))


def test_a_refused_call_keeps_the_state_and_a_failed_one_says_that_it_is_lost():
    context, x = notebook().context(), np.ones((2, 64), np.float32)
    context.run("write", [x])
    with pytest.raises(InputError, match=r"'cache' has shape \[6, 2, 64\].*'x' makes rows 1"):
        context.run("write", [x[:1]])
    assert context.state("position") == 1

    def look_up(at, count):
        return {"y": ops.take(ops.full((3,), 1, DType.I64) * count, at), "more": count + 1}

    context = Bundle(
        {"f": build(trace(look_up, at=(DType.I64, ()), count=(DType.I64, ())))}, {"count": "more"}
    ).context()
    with pytest.raises(InputError, match="out of range"):
        context.run("f", [np.int64(3)])
    with pytest.raises(InputError, match="'count' was being written by a call that failed"):
        context.run("f", [np.int64(0)])
    context.reset()
    assert [context.run("f", [np.int64(0)])["y"] for _ in range(3)] == [0, 1, 2]


def test_state_may_grow_by_a_size_from_the_data():
    def keep(x, kept):
        return {"more": ops.concat([kept, ops.take(x, ops.flat_nonzero(x > 0))], 0)}

    engine = build(trace(keep, x=(DType.F32, (3,)), kept=(DType.F32, (sym.symbol("length"),))))
    context = Bundle({"keep": engine}, {"kept": "more"}).context()
    for x in ([1, -2, 3], [-1, -1, -1], [4, 5, -6]):
        assert context.run("keep", [np.float32(x)]) == {}
    assert context.state("kept").tolist() == [1, 3, 4, 5]


@pytest.mark.parametrize(
    ("entries", "state", "message"),
    [
        (dict, {}, "needs an entry point"),
        (lambda: {"a": [scorer(), *notebook().entries["read"]]}, {}, "differ in their inputs"),
        (lambda: {"a": scorer()}, {"x": "y"}, "no entry point has the output 'y'"),
        (lambda: {"a": scorer()}, {"ids": "hidden"}, "'ids' is both float32.* and int64"),
    ],
)
def test_engines_that_do_not_fit_together_are_refused(entries, state, message):
    with pytest.raises(GraphError, match=message):
        Bundle(entries(), state)
