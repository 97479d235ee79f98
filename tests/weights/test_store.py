"""What engines share, what a change to a model reaches, and when memory is given back."""

import functools
import gc
import operator
import weakref

import numpy as np
import pytest
import torch

from truefuse import ops
from truefuse.backends import backend_for
from truefuse.engine.cuda.weights import slabs
from truefuse.errors import InputError
from truefuse.frontends.aten.meta import to_numpy
from truefuse.frontends.aten.tensor_source import TensorSource
from truefuse.ir import DType, Graph, Tracer, interpret, primitives
from truefuse.weights import HOST, LazySource, Weights, pack_weights


def parameter(name, shape=(16, 32), dtype=DType.F32):
    return primitives.parameter(name, dtype, shape)


def folding():
    """Rows of `a` as they lie, `b` turned round, and `b` joined to `c`."""
    a, b, c = map(parameter, "abc")
    return Graph.of([ops.narrow(a, 0, 8, 8), ops.transpose(b, (1, 0)), ops.concat([b, c], 1)])


def model(device):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(16, 32, generator=generator).to(device) for name in "abc"}


def packed(tensors, device, graph=None, **options):
    sources = {name: TensorSource(x) for name, x in tensors.items()}
    return pack_weights(graph or folding(), sources, backend_for(device).home, **options)


def assert_holds(weights, tensors):
    a, b, c = (tensors[name].cpu().numpy() for name in "abc")
    np.testing.assert_equal(list(weights), [a[8:], b.T, np.concatenate([b, c], 1)])


def test_equal_weights_are_held_once_and_a_change_reaches_only_later_engines(device):
    tensors = model(device)
    first, second = packed(tensors, device), packed(model(device), device)
    assert first.addresses == second.addresses
    tensors["c"].data[15, 31] += 1
    third = packed(tensors, device)
    assert [x == y for x, y in zip(first.addresses, third.addresses)] == [True, True, False]
    assert_holds(first, model(device))
    assert_holds(third, tensors)


@pytest.mark.parametrize("source", [np.asarray, lambda x: TensorSource(torch.from_numpy(x))])
def test_sharing_goes_by_bits(source):
    graph = Graph.of([parameter("x", (3,))])
    values = [[0.0, np.nan, 1], [0.0, np.nan, 1], [-0.0, np.nan, 1]]
    same, also, other = (pack_weights(graph, {"x": source(np.float32(x))}) for x in values)
    assert same.addresses == also.addresses != other.addresses


def test_a_copy_goes_with_its_last_engine(device):
    first, second = (packed(model(device), device) for _ in range(2))
    block = weakref.ref(first.entries[0].block)
    gc.disable()
    try:
        del first
        assert_holds(second, model(device))
        del second
        assert block() is None
    finally:
        gc.enable()


def test_an_array_outlives_its_weights_and_its_neighbours():
    arrays = {name: np.full((64, 1021), i + 1, np.float32) for i, name in enumerate("abc")}
    middle = pack_weights(Graph.of([parameter(name, (64, 1021)) for name in arrays]), arrays)[1]
    gc.collect()
    np.testing.assert_equal(middle, arrays["b"])


def test_following_weights_read_in_place_and_repack_only_what_changed(device):
    tensors, stamps = model(device), {"b": 0, "c": 0}
    frozen, weights = packed(tensors, device), packed(tensors, device, follow=True)
    addresses = weights.addresses
    assert addresses[0] == tensors["a"][8:].data_ptr() and weights.copied == {"b", "c"}
    weights.stamp(stamps)
    for tensor in tensors.values():
        tensor += 1
    weights.refresh({**stamps, "c": 1})
    np.testing.assert_equal(weights[1], frozen[1])
    np.testing.assert_equal(weights[2], torch.cat([tensors["b"], tensors["c"]], 1).cpu().numpy())
    weights.refresh({"b": 1, "c": 1})
    assert_holds(weights, tensors)
    assert_holds(frozen, model(device))
    assert weights.addresses == addresses


def test_followers_share_only_with_followers_of_the_same_tensors(device):
    tensors = model(device)
    first, second, other = (packed(each, device, follow=True) for each in (tensors, tensors, model(device)))
    assert first.addresses == second.addresses and set(first.addresses).isdisjoint(other.addresses)
    # The second never sees the change, only that it was undone.
    second.refresh({"b": 0, "c": 0})
    tensors["b"].neg_()
    first.refresh({"b": 1, "c": 0})
    tensors["b"].neg_()
    second.refresh({"b": 0, "c": 0})
    assert_holds(second, tensors)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.t().contiguous().t(),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(16, 32),
        lambda x: torch._neg_view(-x),
    ],
    ids=["transposed", "unaligned", "lazily negated"],
)
def test_a_tensor_that_cannot_be_read_in_place_is_copied(device, make):
    tensors = model(device)
    weights = packed({**tensors, "a": make(tensors["a"])}, device, follow=True)
    assert "a" in weights.copied
    assert_holds(weights, tensors)


def test_a_refresh_makes_the_checks_again(device):
    with Tracer() as tracer:
        ops.check(ops.max(a := parameter("a")) < 100, "too large")
        graph = tracer.finish([a])
    tensors = model(device)
    weights = packed(tensors, device, graph, follow=True)
    assert weights.copied == {"a"}
    tensors["a"][3, 4] = 200
    for _ in range(2):
        with pytest.raises(InputError, match="too large"):
            weights.refresh({"a": 1})


RECIPES = {
    "panels": lambda a, b: ops.swapaxes(ops.reshape(ops.concat([a, ops.zeros((2, 10), a.dtype)], 0), (2, 4, 10)), 1, 2),
    "joined transposes": lambda a, b: ops.concat([ops.transpose(a, (1, 0)), ops.transpose(b, (1, 0))], 1),
    "padded": lambda a, b: primitives.view(a, (8, 13), lambda i, j: (i - 1, j - 2), fill=1),
    "reversed": lambda a, b: primitives.view(a, (6, 10), lambda i, j: (5 - i, j)),
    "interleaved": lambda a, b: primitives.view(a, (3, 60), lambda i, j: (j % 6, j // 6)),
    "repeated": lambda a, b: primitives.view(a, (4, 5), lambda i, j: (2, 2 * j)),
    "one element": lambda a, b: primitives.view(a, (), lambda: (2, 3)),
    "empty": lambda a, b: ops.narrow(a, 0, 0, 0),
    "narrowed": lambda a, b: ops.cast(a, DType.F16),
    "truncated": lambda a, b: ops.cast(a, DType.I8),
    "scaled": lambda a, b: a * (b - 3) + a,
    "chosen": lambda a, b: ops.where(a < b, a, b),
    "largest": lambda a, b: primitives.reduce(a, "max", [1]),
    "widened": lambda a, b: ops.cast(a < b, DType.F32),
    "summed integers": lambda a, b: primitives.reduce(ops.cast(a < b, DType.I32), "add", [0, 1]),
    "by way of the host": lambda a, b: ops.concat([primitives.reduce(a, "add", [0]), b], 0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.uint16], ids=str)
def test_pytorch_packs_the_bits_that_the_interpreter_does(device, dtype):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: (torch.rand(10, 7, generator=generator) * 90).to(dtype).to(device).t()[1:] for name in "ab"}
    a, b = (parameter(name, (6, 10), DType(str(dtype).removeprefix("torch."))) for name in "ab")
    graph = Graph.of([recipe(a, b) for recipe in RECIPES.values()])
    expected = interpret(graph, (), {name: to_numpy(x) for name, x in tensors.items()})
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        weights, again = (packed(tensors, device, graph) for _ in range(2))
    for name, ours, theirs in zip(RECIPES, weights, expected, strict=True):
        assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes()), name
    assert weights.addresses == again.addresses


def test_sources_are_read_one_at_a_time(device):
    alive, most = weakref.WeakValueDictionary(), []

    class Counted(LazySource):
        def read(self):
            alive[id(self)] = array = np.full(self.shape, len(most), self.dtype)
            most.append(len(alive))
            return array

    values = {name: parameter(name) for name in "abcdef"}
    graph = Graph.of([ops.transpose(x, (1, 0)) for x in values.values()])
    sources = {name: Counted(np.dtype("f4"), (16, 32)) for name in values}
    weights = pack_weights(graph, sources, backend_for(device).home)
    assert most == [1] * 6 and [x[31, 15] for x in weights] == [0, 1, 2, 3, 4, 5]
    (total,) = interpret(Graph.of([functools.reduce(operator.add, values.values())]), (), sources)
    assert max(most) == 2 and total[0, 0] == sum(range(6, 12))


def test_weights_move_between_homes(device):
    arrays = [np.arange(3 << 20, dtype=np.int32)[1:], np.empty((0, 3), np.float16), np.array(True)]
    there = Weights.of(arrays).on(backend_for(device).home)
    assert there.addresses[0] % 64 == 0 and there.on(backend_for(device).home) is there
    for ours, theirs in zip(there.on(HOST), arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_gpu_slabs_hold_weights_of_one_size():
    mib = 1 << 20
    assert slabs([50 * mib, 4, 50 * mib, 500 * mib, 0, 50 * mib, mib]) == [[0, 2], [5], [1, 4], [3], [6]]
