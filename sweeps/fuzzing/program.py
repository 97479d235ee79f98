"""A small PyTorch program as text, which is how it is generated, run, shrunk and pinned.

    n = sizes(7, 1, 33)
    x = given((n, 5), "float32", order=(1, 0))
    w = weight((5, 3), "float32")
    y = x @ w  # rounds
    return y

It is traced at the first value of each size and run at all of them. A line whose bits may differ between two right
implementations is marked `# rounds`, and every other line must agree exactly.
"""

from __future__ import annotations

import functools
import math
import re
import textwrap
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# The operators behind `torch.cond` and `torch.while_loop`, which in eager mode would first start a compiler.
NAMES = {
    "torch": torch,
    "F": torch.nn.functional,
    "cond": torch.ops.higher_order.cond,
    "while_loop": torch.ops.higher_order.while_loop,
}
ROUNDS = "  # rounds"


@dataclass(frozen=True)
class Line:
    name: str
    expression: str
    rounds: bool = False

    @property
    def kind(self) -> str:
        """One of "sizes", "given" and "weight", or else "step"."""
        head = self.expression.partition("(")[0]
        return head if head in ("sizes", "given", "weight") else "step"

    @property
    def reads(self) -> set[str]:
        return set(re.findall(r"(?<![\w.\"])[a-z]\w*", self.expression))

    def evaluate(self, scope: dict[str, Any], setting: int = 0) -> Any:
        """Runs the line with the `setting`-th value of each size, and adds its result to `scope`."""
        if self.kind == "step":
            value = eval(_compiled(self.expression), scope)
        else:
            draw = functools.partial(_tensor, zlib.crc32(self.name.encode()) + setting * (self.kind == "given"))
            makers = {"sizes": lambda *values: values[setting], "given": draw, "weight": draw}
            value = eval(_compiled(self.expression), scope | makers)
        scope[self.name] = value
        return value

    def __str__(self) -> str:
        return f"{self.name} = {self.expression}{ROUNDS * self.rounds}"


@dataclass(frozen=True)
class Program:
    lines: tuple[Line, ...]
    outputs: tuple[str, ...]

    @staticmethod
    def parse(text: str) -> Program:
        *body, last = textwrap.dedent(text).strip().splitlines()
        lines = (Line(*line.removesuffix(ROUNDS).split(" = ", 1), line.endswith(ROUNDS)) for line in body)
        return Program(tuple(lines), tuple(last.removeprefix("return ").split(", ")))

    def of_kind(self, *kinds: str) -> list[Line]:
        return [line for line in self.lines if line.kind in kinds]

    @property
    def settings(self) -> int:
        """How many sets of sizes it runs at."""
        return min((line.expression.count(",") + 1 for line in self.of_kind("sizes")), default=1)

    def arguments(self, setting: int, device: str = "cpu") -> dict[str, Any]:
        """Its sizes, inputs and weights, made afresh."""
        scope: dict[str, Any] = {}
        for line in self.of_kind("sizes", "given", "weight"):
            line.evaluate(scope, setting)
        return {name: x.to(device) if torch.is_tensor(x) else x for name, x in scope.items()}

    def run(self, arguments: Mapping[str, Any], noise: torch.Generator | None = None) -> dict[str, Any]:
        """Every value by name. With `noise`, each line that rounds errs by about as much as a right kernel could."""
        scope = {**NAMES, **arguments}
        for line in self.of_kind("step"):
            value = line.evaluate(scope)
            if noise and line.rounds and value.is_floating_point() and value.numel():
                _disturb(value, noise)
        return scope

    def __str__(self) -> str:
        return "\n".join([*map(str, self.lines), f"return {', '.join(self.outputs)}"])


@functools.lru_cache(4096)
def _compiled(expression: str) -> Any:
    return compile(expression, "<program>", "eval")


def _tensor(
    seed: int,
    shape: Sequence[int],
    dtype: str,
    order: Sequence[int] | None = None,
    below: int | None = None,
    among: str = "",
) -> torch.Tensor:
    """Floats are multiples of 1/16 within ±2, which every type holds, so ties and zeros are common.

    A few are replaced by each of the numbers named in `among`, such as "nan -inf".
    """
    generator, kind = torch.Generator().manual_seed(seed), getattr(torch, dtype)
    if below is not None or kind in (torch.bool, torch.uint8):
        values = torch.randint(below or (2 if kind is torch.bool else 20), shape, generator=generator)
    elif kind.is_floating_point:
        values = torch.randint(-32, 33, shape, generator=generator) / 16
        for name in among.split():
            values[torch.rand(shape, generator=generator) < 0.4 / math.sqrt(values.numel() + 1)] = float(name)
    else:
        values = torch.randint(-9, 10, shape, generator=generator)
    return torch.empty_permuted(shape, order or [*range(len(shape))], dtype=kind).copy_(values)


def _disturb(value: torch.Tensor, noise: torch.Generator) -> None:
    unit = {torch.float64: 1e-14, torch.float32: 2e-6}.get(value.dtype, torch.finfo(value.dtype).eps)
    wide = value.double()
    # The floor is for a result that cancels to nearly nothing, whose error is that of its terms.
    size = wide.nan_to_num(0, 0, 0).abs()
    scale = size + size.square().mean().sqrt() + 0.02
    value.copy_(wide + unit * scale * torch.randn(value.shape, generator=noise, dtype=torch.float64).to(value.device))
