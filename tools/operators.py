"""Writes docs/operators.md from the frontends' tables of converters.

python -m tools.operators
"""

import collections
from pathlib import Path

from truefuse.cache.atomic import replacing

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"

INTRODUCTION = """\
# Operators

`python -m tools.operators` writes this page from the tables of converters. [A recipe](internals/recipes.md) says how
to add an operator.
"""

ATEN = """\
## PyTorch

The {count} operators below have a converter, which also serves their in-place, `out=` and `_copy` forms. Names are in
`torch.ops.aten` unless they say otherwise. An operator that is not listed is replaced by PyTorch's own decomposition of
it, and compiles if all of that does. Between them, the two ways cover the Core ATen set. `dryrun=True` lists what a
model would leave to PyTorch, with the reasons.

{table}

Control flow and wrappers: {control}.

Tensors may be bool, signed or unsigned integers of 8 to 64 bits, float16, bfloat16, float32 or float64. Complex tensors
work with the operators in the last row. Sparse, nested, quantised and float8 tensors stay in PyTorch.

Recurrent layers take dynamic lengths and packed sequences, and `istft` a dynamic `length`, when truefuse traces the
model. `torch.export.export` by itself fixes those sizes.

### Where an engine differs from eager

- Memory from `empty` and its relatives holds zeros.
- Random operators draw other numbers than eager, from a seed that PyTorch's generator gives on each call. A
  `generator=` argument is refused.
- Integer division by zero gives zero on a GPU, where eager does not raise either. On a CPU it raises.
- A scatter that sums 16-bit floats does so in float32, and rounds once.
- Resizing picks the pixels that eager does on the example's device and in its layout.
- Among equal elements, `sort`, `topk` and their relatives take the first, where eager leaves the choice open.
- A NaN or an infinity in an attention key does no harm if a boolean or a causal mask hides it, or if a GPU skips its
  whole block as masked, even where eager gives NaN. Nor, on a CPU, does one in a value that a causal mask hides.
- One in a convolution's filter may or may not be multiplied by the padding, as between eager's own kernels. One in a
  Fourier transform's input may spoil both parts of every bin.
- At padded positions `nn.TransformerEncoder` gives what eager gives under `torch.no_grad()`. An export of your own
  holds PyTorch's path for training.
- For a few operators PyTorch traces other strides than its kernels give. Verification corrects them, so with
  `verify=False` such a result has the traced strides.
- A function of a complex number with an infinite or NaN part may give NaN where eager gives an infinity or a limit.
- A parameter that is returned as a result is a copy.
- A call raises `InputError` if its sizes would change the number of results of `split`, make `squeeze` drop an axis or
  take another branch of the model's Python code; if an input that the model writes to overlaps another or itself; or
  if an input of `as_strided` is laid out otherwise than the example.

### The sweep of PyTorch's operator database

`python -m tests.sweeps.opinfo` compiles the samples of every entry in `torch.testing._internal`'s database and compares
values, dtypes, strides and aliasing with eager. It fails if one sample is wrong, or if fewer than 450 float32 entries
compile whole. It takes `--dtype`, `--device`, `--dynamic`, `--samples` and `--jobs`.
"""

ONNX = """\
## ONNX

The default domain, from opset 7 to {opset}. [onnx.md](onnx.md) has the types, the forms that are refused and the
results of the standard's tests.

{table}
"""

# The standard's operators up to this opset that have no converter. They are written out so that the page does not
# change with the version of onnx, and a test holds them against the one that is installed.
OPSET = 29
EXPANDED = [
    "BlackmanWindow",
    "CausalConvWithState",
    "CenterCropPad",
    "GeGLU",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "LinearAttention",
    "LogCumSumExp",
    "MeanVarianceNormalization",
    "Pack",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
    "Swish",
    "Unpack",
]
UNSUPPORTED = [
    "DequantizePacked",
    "ImageDecoder",
    "RegexFullMatch",
    "StringConcat",
    "StringNormalizer",
    "StringSplit",
    "TfIdfVectorizer",
]


def _table(heading, families):
    rows = (f"| {family} | {', '.join(f'`{name}`' for name in sorted(names))} |" for family, names in families.items())
    return "\n".join([f"| Family | {heading} |", "|---|---|", *rows])


def aten_section():
    from truefuse.frontends.aten.addressing import SPECIAL
    from truefuse.frontends.aten.control import HIGHER_ORDER
    from truefuse.frontends.aten.registry import BUILT_IN, ON_COMPLEX

    def packets(keys):
        # Prims appear only inside decompositions.
        return {".".join(key.split(".")[:2]).removeprefix("aten.") for key in keys if not key.startswith("prims.")}

    families = collections.defaultdict(set)
    for key, converter in BUILT_IN.items():
        families[converter.family] |= packets([key])
    families["views"] |= packets(SPECIAL)
    rows = {**{name: families[name] for name in sorted(families)}, "on complex tensors": packets(ON_COMPLEX)}
    control = ", ".join(f"`{name}`" for name in sorted(HIGHER_ORDER))
    return ATEN.format(count=len(set().union(*rows.values())), table=_table("Operators", rows), control=control)


def onnx_section():
    from truefuse.frontends.onnx.registry import CONVERTERS, MICROSOFT

    rows = {
        "converted": {name for domain, name in CONVERTERS if not domain},
        "expanded from their definitions": EXPANDED,
        "`com.microsoft`": {name for domain, name in CONVERTERS if domain == MICROSOFT},
        "not supported": UNSUPPORTED,
    }
    return ONNX.format(opset=OPSET, table=_table("Operators", rows))


SECTIONS = [aten_section, onnx_section]


def page():
    return "\n".join([INTRODUCTION, *(section() for section in SECTIONS)])


if __name__ == "__main__":
    with replacing(PAGE) as file:
        file.write(page().encode())
