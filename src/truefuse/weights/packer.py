"""Runs the graph that folds parameters into weights, one weight at a time."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from truefuse.ir import Node, Value
from truefuse.ir.interpreter import Interpreter
from truefuse.weights.memory import Block, Home, as_words

_COMPARED = 1 << 20
"""Elements that are compared at a time."""


class Packer:
    """Packs with NumPy, on the host. A frontend's subclass works in its own arrays, on the device `home`."""

    def __init__(self, parameters: Mapping[str, ArrayLike], home: Home) -> None:
        self.parameters, self.home = parameters, home
        self.interpreter = Interpreter(parameters, {})

    def results(self, targets: Sequence[Node]) -> Iterator[Any]:
        """Each target's array, or None for a check. A source is read at its first use and dropped after its last."""
        seen: set[Node] = set()
        stretches = [_unseen_cone(target, seen) for target in targets]
        uses = Counter(value for node in seen for value in node.inputs)
        uses.update(value for target in targets for value in target.outputs)
        arrays: dict[Value, Any] = {}

        def take(value: Value) -> Any:
            uses[value] -= 1
            return arrays[value] if uses[value] else arrays.pop(value)

        for target, nodes in zip(targets, stretches):
            for node in nodes:
                arrays.update(zip(node.outputs, self.run(node, [take(value) for value in node.inputs])))
            yield take(target.output) if target.outputs else None

    def run(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        return self.interpreter.run(node, operands)

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Within this, others may compute with its arrays."""
        return contextlib.nullcontext()

    def placed(self, array: Any) -> Any:
        """One of its results or a NumPy array, as an array of its own."""
        return array

    def source(self, array: Any) -> Any:
        """One of its own arrays as a parameter, which stays where it is."""
        return array

    def write(self, block: Block, array: Any) -> None:
        block.home.write(block, 0, array)

    def matches(self, block: Block, array: Any) -> bool:
        """Whether the block holds just these bits."""
        words = np.atleast_1d(as_words(array))
        held = block.read().view(words.dtype).reshape(words.shape)
        if not words.size:
            return True
        axis = int(np.argmax(words.shape))
        parts = min(-(-words.size // _COMPARED), words.shape[axis])
        return all(map(np.array_equal, np.array_split(held, parts, axis), np.array_split(words, parts, axis)))

    def borrow(self, name: str, array: Any) -> Block | None:
        """The memory of the parameter `name` itself, if `array` is a stretch of it that an engine can read."""
        return None

    def finish(self) -> None:
        """Waits until all that was written has landed."""


def _unseen_cone(target: Node, seen: set[Node]) -> list[Node]:
    """The nodes that `target` needs and that are not in `seen`, each right after its operands. Adds them to `seen`."""
    ordered: list[Node] = []
    pending = [(target, False)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += ((value.node, False) for value in reversed(node.inputs))
    return ordered
