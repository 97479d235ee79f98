"""What a model may ask for. Real models stay far below each figure; a hostile file is refused before it costs much."""

from truefuse.errors import ModelError

NODES = 500_000
"""Nodes in a model, counting each expansion of a function and each unrolled trip of a loop."""
NESTING = 32
"""Subgraphs and function calls inside one another."""
RANK = 32
ELEMENTS = 1 << 40
"""Elements of any one tensor."""
FOLDED_BYTES = 1 << 31
"""Bytes of a tensor that is computed from constants alone, unless it comes from a weight of comparable size."""
PARTS = 1 << 16
"""Pieces that one node may cut a tensor into."""
SIZE_FORMULA = 4096
"""Characters in the formula for a dynamic size."""


class LimitError(ModelError):
    """A model is past one of the limits."""


def require_within(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise LimitError(f"the model has {what} of {amount:,}, past the limit of {limit:,}")
