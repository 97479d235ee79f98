"""Each way to run a workload. A peer takes the workload and its task, and gives a `Runner`."""

import fcntl
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import torch


@dataclass
class Runner:
    """`call` runs the workload once and gives its outputs. `facts` go into the results as they are."""

    call: Callable[[], object]
    facts: dict = field(default_factory=dict)
    profile: Callable[[], list] | None = None


def eager(workload, task):
    torch.backends.cudnn.benchmark = True
    call = functools.partial(workload.model, *workload.inputs)
    return Runner(call, _device_memory(workload, call))


def eager_graph(workload, task):
    plain = eager(workload, task)
    return _in_a_graph(plain.call, workload, plain.facts)


def inductor(workload, task, **options):
    import torch._inductor.config
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    # Inductor's compile workers use torch's own ptxas, whose version is in Triton's cache key. With another one here,
    # the tuner would miss all that they compiled, and compile each candidate again, one at a time.
    _set_triton_ptxas_path()
    torch._dynamo.reset()
    torch._inductor.config.freezing = torch.backends.cudnn.benchmark = True
    model, inputs = workload.model, workload.inputs
    if workload.channels_last:
        model = model.to(memory_format=torch.channels_last)
        inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]

    def compiled():
        call = functools.partial(torch.compile(model, options=options, dynamic=False), *inputs)
        with _tuning_in_turn():
            call()
        return call

    if task.device == "cpu":
        return Runner(compiled(), {"options": options})
    if not workload.host_constants:
        call = compiled()
        memory = _device_memory(workload, call)
        try:
            return _in_a_graph(call, workload, {"options": options, **memory})
        except CaptureError:
            torch._dynamo.reset()
    options["triton.cudagraphs"] = True
    call = compiled()

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        return call()

    # This mode records its graphs in the second call.
    return Runner(step, {"options": options, "captured_bytes": _with_memory(workload, step)[1]})


def torchao(workload, task):
    """Inductor, on the model whose linear layers torchao has quantised. It has no scheme for convolutions."""
    import torchao.quantization as ao

    configs = {
        "int8": ao.Int8DynamicActivationInt8WeightConfig,
        "fp8": ao.Float8DynamicActivationFloat8WeightConfig,
        "int8_weights": ao.Int8WeightOnlyConfig,
        # This packing runs on PyTorch's own kernel, which takes bfloat16.
        "int4_weights": functools.partial(ao.Int4WeightOnlyConfig, int4_packing_format="tile_packed_to_4d"),
    }
    if task.quantize is None:
        raise ValueError("the torchao peer needs --quantize")
    # Left alone, torchao would turn on TF32 and Inductor's slow tuning for itself.
    ao.quantize_(workload.model, configs[task.quantize](set_inductor_config=False))
    return inductor(workload, task)


def _tuning_in_turn():
    """Inductor times its candidates under the lock that truefuse's tuner takes, so that neither disturbs the other."""
    from torch._inductor.runtime.benchmarking import benchmarker

    from truefuse.backends.cuda.tune.stopwatch import exclusive_use

    def in_turn(call, *args, measure=benchmarker.benchmark_gpu, **kwargs):
        # The first call may compile.
        call()
        with exclusive_use():
            return measure(call, *args, **kwargs)

    return mock.patch.object(benchmarker, "benchmark_gpu", in_turn)


def onnxruntime(workload, task):
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads = task.threads
    session = ort.InferenceSession(exported(workload, task), options, ["CPUExecutionProvider"])
    feed = {argument.name: x.numpy() for argument, x in zip(session.get_inputs(), workload.inputs)}
    return Runner(functools.partial(session.run, None, feed), {"version": ort.__version__})


def openvino(workload, task):
    # Importing OpenVINO reports to Intel unless this module is missing.
    sys.modules.setdefault("openvino_telemetry", None)
    import openvino as ov

    config = {"INFERENCE_NUM_THREADS": task.threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = ov.Core().compile_model(exported(workload, task), "CPU", config).create_infer_request()
    feed = [x.numpy() for x in workload.inputs]
    return Runner(
        lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple(), {"version": ov.__version__}
    )


def truefuse_static(workload, task, inputs=None):
    import truefuse

    settings = {"disable_tf32": not task.tf32, **_quantizing(list(workload.inputs), task), **task.settings}
    module = truefuse.compile(workload.model, inputs=inputs or list(workload.inputs), **settings)
    call = functools.partial(module, *workload.inputs)
    facts = _facts(truefuse.report(module))
    if task.device == "cuda":
        # A compiled module may keep outputs ready for its next call.
        before = torch.cuda.memory_allocated()
        for _ in range(2):
            call()
        facts["memory_bytes"] += torch.cuda.memory_allocated() - before
    return Runner(call, facts, functools.partial(_profile, module, call))


def _quantizing(call, task):
    """There is no error budget, because random weights amplify errors."""
    import truefuse

    return (
        {"quantize": truefuse.Quantize(task.quantize, error_budget=None), "calibration": [call, call]}
        if task.quantize
        else {}
    )


def truefuse_dynamic(workload, task):
    """Any batch up to twice the workload's, or 8; for text, also any length from 8 to 512."""
    import truefuse

    def ranged(x):
        text = x.ndim == 2 and not x.is_floating_point()
        least, most = ((8,), (512,)) if text else (x.shape[1:], x.shape[1:])
        shapes = {"min_shape": (1, *least), "opt_shape": x.shape, "max_shape": (max(2 * len(x), 8), *most)}
        return truefuse.Input(**{name: tuple(shape) for name, shape in shapes.items()}, dtype=x.dtype, torch_tensor=x)

    return truefuse_static(workload, task, [ranged(x) for x in workload.inputs])


def truefuse_onnx(workload, task):
    """The engine of the workload's ONNX export, called on arrays that are already on the device."""
    import onnx

    import truefuse.onnx

    path = exported(workload, task)
    feed = {given.name: x.cpu().numpy() for given, x in zip(onnx.load(path).graph.input, workload.inputs)}
    session = truefuse.onnx.InferenceSession(path, device=task.device, tf32=task.tf32, **_quantizing(feed, task))
    engine, inputs = session.engine, list(workload.inputs)
    outputs = [torch.from_dlpack(array) for array in engine.run(inputs).values()]
    # Outputs are new and addresses go straight to the executor, as when a compiled module is called.
    direct = engine.executor.direct(tuple(tuple(x.shape) for x in inputs))

    def call():
        if direct is None:
            return [torch.from_dlpack(array) for array in engine.run(inputs).values()]
        fresh = [torch.empty_like(x) for x in outputs]
        direct.call(tuple([x.data_ptr() for x in inputs + fresh]), 0)
        return fresh

    return Runner(call, _facts(session.report), lambda: engine.profile(inputs).to_json())


PEERS = {
    "eager": eager,
    "eager-graph": eager_graph,
    "inductor": inductor,
    "max-autotune": functools.partial(inductor, max_autotune=True, coordinate_descent_tuning=True),
    "max-autotune-quick": functools.partial(inductor, max_autotune=True),
    "onnxruntime": onnxruntime,
    "openvino": openvino,
    "truefuse": truefuse_static,
    "truefuse-dynamic": truefuse_dynamic,
    "truefuse-onnx": truefuse_onnx,
    "truefuse-float": truefuse_static,
    "torchao": torchao,
}
FROM_ONNX = ("onnxruntime", "openvino", "truefuse-onnx")


def exported(workload, task):
    """The path of the workload's ONNX export, which the first peer that needs it writes."""
    path = task.folder / f"{task.workload}.{task.device}.onnx"
    with open(path.with_suffix(".lock"), "a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if lock.seek(0, 2) == 0:
            torch.onnx.export(workload.model, workload.inputs, path, dynamo=True, external_data=False, verbose=False)
            lock.write("done")
    return str(path)


def weight_bytes(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))


class CaptureError(RuntimeError):
    pass


def _in_a_graph(call, workload, facts):
    """What the capture allocates includes the libraries' workspaces."""
    replay, captured = _with_memory(workload, functools.partial(_captured, call))
    return Runner(replay, {**facts, "captured_bytes": captured})


def _captured(call):
    """Replays `call` on the same input tensors, with no copy in or out."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    try:
        # The outer block restores the current stream, which a capture that fails does not.
        with torch.cuda.stream(side):
            for _ in range(3):
                call()
            with torch.cuda.graph(graph, stream=side):
                outputs = call()
    except RuntimeError as error:
        raise CaptureError("cannot be captured in a CUDA graph") from error

    def replay():
        graph.replay()
        return outputs

    return replay


def _device_memory(workload, call):
    """That of a warm call."""
    call()
    return {"memory_bytes": _with_memory(workload, call)[1]} if workload.inputs[0].is_cuda else {}


def _with_memory(workload, call):
    """What `call` gives, and its bytes: the weights once, plus the most that it has allocated at a time."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return result, weight_bytes(workload.model) + torch.cuda.max_memory_allocated() - before


def _facts(report):
    stages = {}
    for engine in report.engines:
        stages.update({stage: stages.get(stage, 0) + seconds for stage, seconds in engine.seconds.items()})
    return {
        "kernels": report.kernel_count,
        "verified": report.verified,
        "fallback_ops": report.fallback_ops,
        "quantized_layers": len(report.quantized),
        "cached": all(engine.cached for engine in report.engines),
        "memory_bytes": sum(engine.weight_bytes + engine.activation_bytes for engine in report.engines),
        "build_stages": stages,
    }


def _profile(module, call):
    """Runs `call` once to see what each engine is given, and times the engines' kernels on those inputs."""
    rows = []
    for part in module.modules():
        if hasattr(part, "engine"):
            part.register_forward_pre_hook(lambda part, args: rows.extend(part.engine.profile(args).to_json()))
    call()
    return rows
