"""One int8 file through truefuse, ONNX Runtime and OpenVINO on the CPU.

ONNX Runtime's quantiser writes it as that project advises: Q/DQ with calibration for convolutions, and dynamic
quantisation for transformers. With --bfloat16, truefuse and OpenVINO are each asked to run the float file in that type.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime import quantization

import truefuse.onnx
from benchmarks import zoo


def minilm():
    model = zoo.Bert()
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    model.model = transformers.BertModel(transformers.BertConfig(**sizes))
    return model.eval(), zoo.padded_text(8, 128)


WORKLOADS = {
    "resnet50_b1": lambda: zoo.load("resnet50_b1"),
    "mobilenet_v3_b1": lambda: zoo.load("mobilenet_v3_b1"),
    "bert_b1_s128": lambda: zoo.load("bert_b1_s128"),
    "minilm_b8_s128": minilm,
}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def write(name, folder):
    """The float file, the int8 file and an input, which are kept for the next run."""
    floats, levels, inputs = (folder / f"{name}.{end}" for end in ("onnx", "int8.onnx", "npz"))
    if not inputs.exists():
        model, arguments = WORKLOADS[name]()
        feed = {f"x{i}": x.numpy() for i, x in enumerate(arguments)}
        torch.onnx.export(model, arguments, floats, input_names=list(feed), opset_version=18, dynamo=False)
        if arguments[0].is_floating_point():
            how = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
            quantization.quantize_static(floats, levels, Reader(feed), **how)
        else:
            quantization.quantize_dynamic(floats, levels, per_channel=True)
        np.savez(inputs, **feed)
    return floats, levels, dict(np.load(inputs))


def runtime(path, feed, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)[0]


def openvino(path, feed, threads, precision=None):
    # Importing OpenVINO reports to Intel unless this module is missing.
    sys.modules.setdefault("openvino_telemetry", None)
    import openvino as ov

    config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    config |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    request = ov.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]


def best_seconds(calls, rounds):
    """The peers take turns, with a pause in which the last one's threads stop spinning."""
    best = dict.fromkeys(calls, np.inf)
    for _ in range(rounds):
        for peer, call in calls.items():
            time.sleep(0.2)
            for _ in range(4):
                start = time.perf_counter()
                call()
                best[peer] = min(best[peer], time.perf_counter() - start)
    return best


def measure(name, folder, threads, rounds, bfloat16):
    floats, levels, feed = write(name, folder)
    path, how = (floats, {"precision": "bfloat16"}) if bfloat16 else (levels, {})
    built = truefuse.onnx.build(path, inputs=feed, device="cpu", **how)
    calls = {"truefuse": lambda: next(iter(built.engine.run(feed).values()))}
    calls["ONNX Runtime"] = runtime(path, feed, threads)
    calls["OpenVINO"] = openvino(path, feed, threads, "bf16" if bfloat16 else None)
    want, best = runtime(floats, feed, threads)(), best_seconds(calls, rounds)
    errors = {peer: np.linalg.norm(call() - want) / np.linalg.norm(want) for peer, call in calls.items()}
    cells = [f"{best[peer] * 1e3:.1f} ({errors[peer]:.2f})" for peer in calls]
    gain = min(seconds for peer, seconds in best.items() if peer != "truefuse") / best["truefuse"]
    share = len(built.engine.serialize()) / floats.stat().st_size
    return f"| `{name}` | {built.engine.target.arch} | {' | '.join(cells)} | {gain:.2f}× | {share:.2f} |"


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    flags.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    flags.add_argument("--rounds", type=int, default=5)
    flags.add_argument("--bfloat16", action="store_true", help="in place of int8; ONNX Runtime stays in float32")
    flags.add_argument("--files", type=Path, help="a folder in which to keep the models")
    options = flags.parse_args()
    os.environ["TRUEFUSE_NUM_THREADS"] = str(options.threads)
    print("| Workload | Target | truefuse, ms (error) | ONNX Runtime | OpenVINO | Speed-up | File over float32's |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in options.workloads:
            how = options.threads, options.rounds, options.bfloat16
            print(measure(name, options.files or Path(folder), *how), flush=True)


if __name__ == "__main__":
    main()
