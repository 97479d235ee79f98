"""Runs a function once torch has been imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_torch_is_loaded(action: Callable[[], object]) -> None:
    if sys.modules.get("torch") is not None:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(action))


class _Watcher:
    """A finder that lets the others find torch, and adds a step to the loader that they choose."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action, self._searching = action, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        # The watcher stays until torch really loads, since libraries also call find_spec just to see if it is there.
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._action()

            loader.exec_module = execute_then_act
        return spec
