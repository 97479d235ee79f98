"""Times whole `generate` calls beside transformers, with and without a compiler, and beside llama.cpp."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers as hf

from benchmarks import gguf_file, render
from benchmarks.production import LLAMA_1B, LLAMA_8B
from truefuse import Quantize, generation

WHISPER_SMALL = {"d_model": 768} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}.items()
}
SHAPES = {
    "llama1b": hf.LlamaConfig(**LLAMA_1B),
    "llama8b": hf.LlamaConfig(**LLAMA_8B),
    "whisper_small": hf.WhisperConfig(**WHISPER_SMALL),
}
PEERS = ("truefuse", "eager", "inductor", "compile-config", "llama.cpp")
GGUF_TYPES = {None: "F32", "int8": "Q8_0", "int8_weights": "Q8_0", "int4_weights": "Q4_0"}


def load(name, device, dtype):
    config = SHAPES[name] if name in SHAPES else hf.AutoConfig.from_pretrained(name)
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    kind = hf.AutoModelForSpeechSeq2Seq if hasattr(config, "num_mel_bins") else kind
    if name not in SHAPES:
        return kind.from_pretrained(name, dtype=dtype).to(device)
    torch.manual_seed(0)
    with torch.device(device):
        return kind.from_config(config, dtype=dtype).eval()


def inputs_of(model, batch, length):
    if model.main_input_name == "input_ids":
        tokens = torch.randint(3, model.config.vocab_size, (batch, length), device=model.device)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    shape = (batch, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": torch.randn(shape, device=model.device, dtype=model.dtype)}


def generate_of(peer, model, options):
    if peer == "truefuse":
        how = {}
        if options.quantize:
            # With no budget every layer is quantised, as the peer's are.
            calls = [inputs_of(model, 1, options.prompt) for _ in range(4)]
            how = {"quantize": Quantize(options.quantize, error_budget=None), "calibration": calls}
        return generation.compile(model, options.prompt + options.new, options.batch, **how).generate
    if peer == "eager":
        return model.generate
    config = hf.CompileConfig(backend="truefuse", mode=None) if peer == "compile-config" else hf.CompileConfig()
    config._compile_all_devices = True
    return lambda **call: model.generate(**call, cache_implementation="static", compile_config=config)


def timer(peer, model, options, folder):
    """Gives the seconds to the first token, and to the last."""
    if peer == "llama.cpp":
        return llama_cpp_timer(model, options, folder)
    generate, inputs = generate_of(peer, model, options), inputs_of(model, options.batch, options.prompt)

    def seconds(count):
        started = time.perf_counter()
        generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False).tolist()
        return time.perf_counter() - started

    seconds(options.new)
    return lambda: (seconds(1), seconds(options.new))


def llama_cpp_timer(model, options, folder):
    """`llama-bench` leaves out sampling. Its `--pure` files have every matrix in the one type."""
    if options.batch != 1 or options.quantize not in GGUF_TYPES or not shutil.which("llama-bench"):
        sys.exit("llama.cpp needs batch 1, a scheme of integers, and llama-bench on the PATH")
    plain, path, threads = folder / "plain.gguf", folder / "model.gguf", str(options.threads)
    gguf_file.write_llama(model, plain)
    subprocess.run(
        ["llama-quantize", "--pure", plain, path, GGUF_TYPES[options.quantize]], check=True, capture_output=True
    )
    command = ["llama-bench", "-m", path, "-t", threads, "-r", "1", "-o", "json", "-p", str(options.prompt), "-n", "0"]
    command += ["-pg", f"{options.prompt},{options.new - 1}", "-ngl", "99" if options.device == "cuda" else "0"]

    def seconds():
        rows = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        return tuple(row["avg_ns"] / 1e9 for row in rows)

    return seconds


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("model", help=f"{', '.join(SHAPES)} with random weights, or a name on the hub")
    flags.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    flags.add_argument("--peers", nargs="+", choices=PEERS, default=["truefuse", "eager"])
    flags.add_argument("--quantize", help="for truefuse and llama.cpp")
    flags.add_argument("--batch", type=int, default=1)
    flags.add_argument("--prompt", type=int, default=32)
    flags.add_argument("--new", type=int, default=128)
    flags.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    flags.add_argument("--rounds", type=int, default=5, help="the peers take turns, and each one's best time counts")
    options = flags.parse_args()
    os.environ["TRUEFUSE_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    model = load(options.model, options.device, torch.bfloat16 if options.device == "cuda" else torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        timers, builds = {}, {}
        for peer in options.peers:
            started = time.perf_counter()
            timers[peer] = timer(peer, model, options, Path(folder))
            builds[peer] = time.perf_counter() - started
        rounds = [{peer: seconds() for peer, seconds in timers.items()} for _ in range(options.rounds)]
    rows = []
    for peer in options.peers:
        first, last = map(min, zip(*(each[peer] for each in rounds)))
        figures = (first * 1e3, (last - first) / (options.new - 1) * 1e3, last / options.new * 1e3, builds[peer])
        rows.append([peer, *map(render.number, figures)])
    print(render.table(["Peer", "First token, ms", "Each further one, ms", "Whole call, ms a token", "Build, s"], rows))


if __name__ == "__main__":
    main()
