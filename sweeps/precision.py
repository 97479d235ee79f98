"""Builds float32 models in mixed precision, and compares them with float32 and with a cast to half.

python -m sweeps.precision [--device cuda] [--dtype bfloat16] [--jobs 4] [--html FOLDER] [NAME ...]

Without names it runs the pretrained models, whose weights come from the Hugging Face hub or its local cache. Each must
stay finite and close to float32, and pick the same class or token wherever float32's margin is clear. A workload of the
zoo, or "zoo" for all, must run within 10% of the time of a build from the model cast to the 16-bit type.
"""

import argparse
import copy
import multiprocessing
import statistics
import sys
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import torch
import transformers as hf

import truefuse
from benchmarks import zoo
from sweeps.models import Tensors

CLOSE = {"float16": 0.01, "bfloat16": 0.05}
CLEAR_MARGIN = {"float16": 0.1, "bfloat16": 0.8}
MOST_SLOWDOWN = 1.1

SENTENCES = [
    "A gorgeous, witty film that earns every one of its tears.",
    "The plot is a mess and the acting is worse.",
    "It is neither as bad as I feared nor as good as I hoped.",
    "I would gladly sit through it again.",
    "Two hours that I will never get back.",
    "The second half almost makes up for the first.",
    "Nobody involved seems to have read the script.",
    "A small story, told with great care.",
]


def flan_t5(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name)

    def batch(sentences):
        prompts = [f"translate English to German: {sentence}" for sentence in sentences]
        given = tokenizer(prompts, padding="max_length", max_length=32, return_tensors="pt")
        answer = model.generate(**given, min_new_tokens=11, max_new_tokens=11, do_sample=False)
        return [given.input_ids, given.attention_mask, answer]

    names = ("input_ids", "attention_mask", "decoder_input_ids")
    return Tensors(model, names, use_cache=False), batch(SENTENCES[:4]), batch(SENTENCES[4:])


def distilbert(name):
    given = hf.AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    model = Tensors(hf.AutoModelForSequenceClassification.from_pretrained(name), ("input_ids", "attention_mask"))
    return model, *([given.input_ids[half], given.attention_mask[half]] for half in (slice(4), slice(4, 8)))


def resnet(name):
    # Smooth blobs, which unlike noise give activations of the size that photographs do.
    images = torch.nn.functional.interpolate(torch.randn(8, 3, 14, 14), size=224, mode="bicubic")
    return Tensors(hf.AutoModelForImageClassification.from_pretrained(name)), [images[:4]], [images[4:]]


PRETRAINED = {
    "google/flan-t5-small": flan_t5,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": distilbert,
    "microsoft/resnet-50": resnet,
}


def compile_mixed(name, model, inputs, options):
    precisions = {getattr(torch, options.dtype)}
    compiled = truefuse.compile(model, inputs, enabled_precisions=precisions, require_full_compilation=True)
    if options.html:
        options.html.mkdir(parents=True, exist_ok=True)
        truefuse.report(compiled).save_html(options.html / f"{name.rpartition('/')[2]}.html")
    return compiled


def accuracy(name, options):
    """Calibrates on the first batch, and judges by both that and the second."""
    model, *batches = PRETRAINED[name](name)
    model, batches = model.eval().to(options.device), [[x.to(options.device) for x in batch] for batch in batches]
    compiled = compile_mixed(name, model, batches[0], options)
    got, want = (torch.cat([run(*batch)[0].flatten(0, -2) for batch in batches]) for run in (compiled, model))
    error, top = float((got - want).norm() / want.norm()), want.topk(2).values
    clear = top[:, 0] - top[:, 1] > CLEAR_MARGIN[options.dtype]
    same = (got.argmax(-1) == want.argmax(-1))[clear]
    report = truefuse.report(compiled)
    passed = report.verified and error <= CLOSE[options.dtype] and bool(clear.any() and same.all())
    summary = f"error {error:.2%}, the same top class in {int(same.sum())} of {len(same)} clear cases"
    return passed, f"{summary}, {len(report.kept_in_float32)} nodes kept in float32"


def speed(name, options, turn):
    model, inputs = zoo.load(name)
    model, inputs = model.to(options.device), [x.to(options.device) for x in inputs]
    compiled = compile_mixed(name, model, inputs, options)
    calls, dtype = [partial(compiled, *inputs)], getattr(torch, options.dtype)
    if name in zoo.FLOAT32_ON_GPU:
        peer, narrow = truefuse.compile(model, inputs, verify=False), inputs
    else:
        narrow = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        peer = truefuse.compile(copy.deepcopy(model).to(dtype), narrow, verify=False)
    turn()
    mixed, other = median_seconds([*calls, partial(peer, *narrow)], options.device)
    (engine,), against = truefuse.report(compiled).engines, "float32" if name in zoo.FLOAT32_ON_GPU else "the cast"
    summary = (
        f"{mixed * 1e3:.3f} ms in {len(engine.launches)} kernels, {mixed / other:.2f}× {against} "
        f"({truefuse.report(peer).kernel_count} kernels), error {engine.precision_error:.2%}"
    )
    return engine.verification.passed and mixed <= MOST_SLOWDOWN * other, summary


def median_seconds(calls, device):
    """Of a call and a sync, with the calls taking turns."""
    times = [[] for _ in calls]
    for _ in range(100 if device == "cuda" else 5):
        for call, taken in zip(calls, times):
            start = time.perf_counter()
            call()
            if device == "cuda":
                torch.cuda.synchronize()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in times]


def work(name, options, built, timing, failures):
    """Everything in a group is built before anything in it is timed, and then one thing is timed at a time."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    warnings.filterwarnings("ignore", ".*errs by")
    waited = []

    def turn():
        if not waited:
            waited.append(built.wait())
            timing.acquire()

    try:
        with torch.no_grad():
            passed, summary = accuracy(name, options) if name in PRETRAINED else speed(name, options, turn)
    except Exception:
        passed, summary = False, traceback.format_exc()
    turn()
    failures.value += not passed
    print(f"{'ok' if passed else 'FAILED':6} {name}: {summary}", flush=True)
    timing.release()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(PRETRAINED), metavar="NAME")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float16", choices=list(CLOSE))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--html", type=Path, help="a folder for each build's report")
    options = parser.parse_args()
    names = [each for name in options.names for each in (zoo.WORKLOADS if name == "zoo" else [name])]
    if unknown := [name for name in names if name not in {**PRETRAINED, **zoo.WORKLOADS}]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join([*PRETRAINED, *zoo.WORKLOADS])}")
    context = multiprocessing.get_context("spawn")
    failures, timing = context.Value("i", 0), context.Lock()
    for start in range(0, len(names), options.jobs):
        group = names[start : start + options.jobs]
        built = context.Barrier(len(group), timeout=3600)
        workers = [context.Process(target=work, args=(name, options, built, timing, failures)) for name in group]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            failures.value += worker.exitcode != 0
    return failures.value > 0


if __name__ == "__main__":
    sys.exit(main())
