"""Mixed precision: moves a float32 graph to a 16-bit type, apart from the nodes that must stay as they are."""

from __future__ import annotations

import re
from dataclasses import dataclass

from truefuse.errors import UnsupportedError
from truefuse.ir import DType


@dataclass(frozen=True)
class Autocast:
    """What may run in `dtype`.

    These stay in float32: nodes whose names match a regular expression in `excluded_nodes`, those whose operator is in
    `excluded_ops`, those whose values pass `max_output` (or come near the type's limit), reductions longer than
    `max_depth`, and whichever others it takes to keep each output's relative error within `budget`.
    """

    dtype: DType = DType.F16
    excluded_nodes: tuple[str, ...] = ()
    excluded_ops: tuple[str, ...] = ()
    max_output: float | None = None
    max_depth: int | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        if not self.dtype.is_half:
            raise UnsupportedError(f"mixed precision needs float16 or bfloat16, not {self.dtype.value}")
        for pattern in self.excluded_nodes:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"the excluded node pattern {pattern!r} is no regular expression: {error}") from None
