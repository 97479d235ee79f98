"""Device arrays, streams and capture."""

import numpy as np
import pytest

from tests.engine.models import assert_scores, build, scorer, scorer_inputs, trace
from truefuse import DeviceError, InputError, ops
from truefuse.ir import DType, sym

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def on_gpu(torch, arrays):
    return {name: torch.as_tensor(array).cuda() for name, array in arrays.items()}


def on_host(tensors):
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def buffers(torch, batch):
    return on_gpu(torch, {"scores": np.zeros((batch, 5), "f4"), "hidden": np.zeros((batch, 12), "f4")})


def test_device_arrays_pass_in_and_out(torch):
    engine, inputs = scorer("cuda"), scorer_inputs(9)
    tensors = on_gpu(torch, inputs)
    shifted = torch.cat([tensors["x"].new_zeros(1), tensors["x"].flatten()])[1:].view(9, 12)
    for x in (tensors["x"], tensors["x"].T.contiguous().T, shifted):
        outputs = engine.run({**tensors, "x": x})
        assert_scores(on_host({name: torch.from_dlpack(array) for name, array in outputs.items()}), inputs)
    chained = engine.run({"x": outputs["hidden"], "ids": inputs["ids"]})
    assert_scores({name: array.numpy() for name, array in chained.items()}, {**inputs, "x": outputs["hidden"].numpy()})
    with pytest.raises(InputError, match="needs strides"):
        engine.run(tensors, {"hidden": torch.empty(12, 9, device="cuda").T})


def test_two_streams_each_get_their_own_answers(torch):
    engine, streams = scorer("cuda"), [torch.cuda.Stream(), torch.cuda.Stream()]
    batches = [scorer_inputs(1500, seed) for seed in range(40)]
    calls = [(on_gpu(torch, inputs), buffers(torch, 1500)) for inputs in batches]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            # The calls queue up behind this, so that both streams really run at once.
            torch.cuda._sleep(200_000_000)
    for position, (inputs, outputs) in enumerate(calls):
        engine.run(inputs, outputs, stream=streams[position % 2])
    for stream in streams:
        engine.synchronize(stream)
    for inputs, (_, outputs) in zip(batches, calls):
        assert_scores(on_host(outputs), inputs)


def test_call_inside_the_users_graph_capture(torch):
    engine, graph = scorer("cuda"), torch.cuda.CUDAGraph()
    tensors, outputs = on_gpu(torch, scorer_inputs(6)), buffers(torch, 6)
    engine.run(tensors, outputs)
    with torch.cuda.graph(graph):
        engine.run(tensors, outputs, stream=torch.cuda.current_stream())
    for seed in (1, 2):
        inputs = scorer_inputs(6, seed)
        for name, tensor in tensors.items():
            tensor.copy_(torch.as_tensor(inputs[name]))
        graph.replay()
        engine.run(scorer_inputs(700))
        assert_scores(on_host(outputs), inputs)


def test_failed_check_of_a_queued_call_surfaces_later(torch):
    engine, good = scorer("cuda"), scorer_inputs()
    bad = on_gpu(torch, {**good, "ids": np.array([0, 99, 0])})
    engine.run(bad, stream=0)
    with pytest.raises(InputError, match="out of range"):
        engine.synchronize(0)
    engine.run(bad, stream=0)
    torch.cuda.synchronize()
    with pytest.raises(InputError, match=r"an earlier call .* out of range"):
        engine.run(good)
    assert_scores(engine.run(good), good)


def test_out_of_device_memory_leaves_the_engine_working():
    size = sym.symbol("size", 1)
    graph = trace(lambda x: {"y": ops.reshape(x, (size, 1)) * x}, x=(DType.F32, (size,)))
    engine = build(graph, "cuda")
    with pytest.raises((MemoryError, DeviceError)):
        engine.run([np.ones(1 << 20, np.float32)])
    x = np.arange(3, dtype=np.float32)
    np.testing.assert_array_equal(engine.run([x])["y"], np.outer(x, x))
