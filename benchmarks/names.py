"""What can be timed. Nothing here imports torch, so the workers start at once."""

import re
from typing import NamedTuple

# The slowest to build come first, so that they do not end a parallel run alone.
ZOO = (
    "rtdetr_r50_b1",
    "raft_small_b1",
    "resnet50_b1",
    "resnet50_b32",
    "mobilenet_v3_b1",
    "convnext_tiny_b8",
    "vit_b16_b1",
    "bert_b1_s128",
    "bert_b32_s128",
    "gpt2_b1_s256",
    "whisper_enc_b1",
)
OTHERS = ("swin_t_b8", "resnext50_b8", "wav2vec2_b1", "unet_b2", "t5_enc_b8_s512", "llama_b1_s1024", "llama_decode")
PRODUCTION = (
    "sd15_unet_b2",
    "vae_decoder_512",
    "esrgan_360p",
    "vit_l16_b64",
    "llama1b_prefill_2048",
    "whisper_large_enc",
)
HELD_OUT = ("dit_xl_512_b4", "convnext_large_b64", "t5_xl_enc_b8_s512")
"""Large models of other kinds. No kernel or rewrite is tuned on them."""
OPERATORS = ("sort", "top_50", "softmax", "lstm", "matmul_of_inputs", "max_pool", "roi_align")
EXTRA = (*OTHERS, *PRODUCTION, *HELD_OUT, *OPERATORS, "llama8b_linears", "resnet50_b256", "matmul", "tiny")
GROUPS = {"zoo": ZOO, "others": OTHERS, "production": PRODUCTION, "held-out": HELD_OUT, "operators": OPERATORS}
DEFAULT_WORKLOADS = {"cuda": ZOO, "cpu": tuple(name for name in ZOO if "_b1_" in f"{name}_")}

DEFAULT_PEERS = {
    "cuda": ("truefuse", "eager", "eager-graph", "inductor"),
    "cpu": ("truefuse", "eager", "inductor", "onnxruntime", "openvino"),
}
PEERS = {
    device: (
        *peers,
        "max-autotune",
        "max-autotune-quick",
        "truefuse-dynamic",
        "truefuse-onnx",
        "truefuse-float",
        "torchao",
    )
    for device, peers in DEFAULT_PEERS.items()
}
QUANTIZED_PEERS = ("truefuse", "truefuse-dynamic", "truefuse-onnx", "torchao")
"""Those that `--quantize` applies to."""


class GridSampleRow(NamedTuple):
    input_side: int
    output_side: int
    padding: str
    aligned: bool
    smooth: bool

    @property
    def name(self):
        marks = ("_aligned" if self.aligned else "") + ("_smooth" if self.smooth else "")
        return f"grid_{self.input_side}_to_{self.output_side}_{self.padding}{marks}"

    @staticmethod
    def parse(name):
        found = re.fullmatch(r"grid_(\d+)_to_(\d+)_(zeros|border)(_aligned)?(_smooth)?", name)
        return found and GridSampleRow(int(found[1]), int(found[2]), found[3], bool(found[4]), bool(found[5]))
