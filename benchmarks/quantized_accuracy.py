"""Pretrained models quantised with the default error budget: their accuracy, and the time and size that they keep.

Calibration takes the first part of the data, and the measures the rest.
"""

import argparse
import copy
import re
import time
from pathlib import Path

import torch
import transformers as hf
from PIL import Image
from torchvision import transforms

import truefuse
from benchmarks.zoo import Pick

_CALIBRATION_CALLS, _CALLS, _IMAGES = 8, 32, 1536
_CLEAR = 0.2
"""A case is clear if the float model's top class leads the next by this much probability."""


class Text(torch.nn.Module):
    def __init__(self, model, result):
        super().__init__()
        self.model, self.result = model, result

    def forward(self, ids, mask):
        return self.result(self.model(input_ids=ids, attention_mask=mask), mask)


def sentences(name, options):
    lines = [x for x in re.split(r"(?<=[.?!])\s+", options.text.read_text()) if len(x) > 30]
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    for start in range(0, 8 * (_CALIBRATION_CALLS + _CALLS), 8):
        how = {"padding": "max_length", "max_length": 48, "truncation": True, "return_tensors": "pt"}
        batch = tokenizer(lines[start : start + 8], **how)
        yield [batch.input_ids, batch.attention_mask]


def agreement(got, want, _):
    first, second = want.softmax(1).topk(2).values.T
    clear = first - second > _CLEAR
    same = got.argmax(1) == want.argmax(1)
    return f"{same[clear].float().mean():.1%} of {clear.sum()} clear cases"


def resnet50(options):
    crop = transforms.RandomResizedCrop(224, (0.2, 1)), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    prepare = transforms.Compose([*crop, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    photos = [Image.open(path).convert("RGB") for path in sorted(options.images.iterdir())]
    images = torch.stack([prepare(photos[i % len(photos)]) for i in range(8 * _CALIBRATION_CALLS + _IMAGES)])
    model = Pick(hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), "logits")
    return model, [[x] for x in images.split(8)], agreement


def sst2(options):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = Text(hf.AutoModelForSequenceClassification.from_pretrained(name), lambda out, _: (out.logits,))
    return model, list(sentences(name, options)), agreement


def minilm(options):
    def cosine(got, want, _):
        each = torch.cosine_similarity(got, want)
        return f"cosine {each.mean():.4f}, least {each.min():.4f}"

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = Text(hf.AutoModel.from_pretrained(name), lambda out, mask: ((out[0] * mask[..., None]).sum(1),))
    return model, list(sentences(name, options)), cosine


def language_model(name):
    def perplexity(got, want, calls):
        ids = torch.cat([call[0] for call in calls])[:, 1:].flatten()
        ours, floats = (torch.nn.functional.cross_entropy(x[:, :-1].flatten(0, 1), ids).exp() for x in (got, want))
        return f"perplexity {ours:.2f} against {floats:.2f} ({ours / floats - 1:+.1%})"

    def load(options):
        ids = hf.AutoTokenizer.from_pretrained(name)(options.text.read_text(), return_tensors="pt").input_ids
        model = hf.AutoModelForCausalLM.from_pretrained(name, use_cache=False, dtype=torch.float32)
        return Pick(model, "logits"), [[x] for x in ids.split(128, 1)[: _CALIBRATION_CALLS + _CALLS]], perplexity

    return load


MODELS = {
    "resnet50": (resnet50, ["int8", "fp8"]),
    "sst2": (sst2, ["int8", "fp8"]),
    "minilm": (minilm, ["int8", "fp8"]),
    "smollm2": (language_model("HuggingFaceTB/SmolLM2-135M-Instruct"), ["int8_weights", "int4_weights"]),
    "gpt2": (language_model("openai-community/gpt2"), ["int8_weights"]),
}


def results(module, calls):
    return torch.cat([module(*call)[0].float() for call in calls])


def milliseconds(modules, call):
    """The best of several turns."""
    best = [float("inf")] * len(modules)
    for position, module in [*enumerate(modules)] * 7:
        start = time.perf_counter()
        module(*call)[0].cpu()
        best[position] = min(best[position], (time.perf_counter() - start) * 1e3)
    return best


def torchao_int4(model):
    from torchao import quantization as ao

    how = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64), mapping_type=ao.MappingType.ASYMMETRIC)
    ao.quantize_(model := copy.deepcopy(model), how)
    return model


def measure(name, options):
    torch.manual_seed(0)
    load, schemes = MODELS[name]
    model, calls, score = load(options)
    model, calls = model.eval().to(options.device), [[x.to(options.device) for x in call] for call in calls]
    calibration, calls = calls[:_CALIBRATION_CALLS], calls[_CALIBRATION_CALLS:]
    want, floats = results(model, calls), truefuse.compile(model, calibration[0])
    for scheme in (x for x in schemes if x != "fp8" or options.device == "cuda"):
        kept = free = truefuse.compile(model, calibration[0], quantize=scheme, calibration=calibration)
        if any("budget" in layer.reason for layer in truefuse.report(kept).engines[0].layers):
            free = truefuse.compile(
                model, calibration[0], quantize=truefuse.Quantize(scheme, None), calibration=calibration
            )
        modules = [floats, kept, free]
        plain, ours, _ = engines = [truefuse.report(x).engines[0] for x in modules]
        sizes = " / ".join(f"{x.weight_bytes / plain.weight_bytes:.2f}" for x in engines[1:])
        times = " / ".join(f"{x:.1f}" for x in milliseconds(modules, calls[0]))
        build = sum(ours.seconds.values()) / sum(plain.seconds.values())
        accuracy = score(results(kept, calls), want, calls)
        print(
            f"| {name} | {scheme} | {ours.quantization_summary} | {accuracy} | {times} | {sizes} | {build:.1f} |",
            flush=True,
        )
        if scheme == "int4_weights":
            print(f"| {name} | torchao's int4 | | {score(results(torchao_int4(model), calls), want, calls)} | | | |")


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    flags.add_argument("--text", type=Path, required=True, help="plain prose, at least 6,000 words")
    flags.add_argument(
        "--images", type=Path, required=True, help="a folder of photographs, which are cropped at random"
    )
    flags.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = flags.parse_args()
    print("| Model | Scheme | Quantised | Accuracy | ms: floats / budget / none | Size: budget / none | Build time |")
    print("|---|---|---|---|--:|--:|--:|")
    with torch.no_grad():
        for name in options.models:
            measure(name, options)


if __name__ == "__main__":
    main()
