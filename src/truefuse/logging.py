"""Context managers that set how much truefuse logs, as in Torch-TensorRT."""

from __future__ import annotations

import logging

__all__ = ["LOGGER", "debug", "errors", "graphs", "info", "internal_errors", "set_level", "warnings"]

LOGGER = logging.getLogger("truefuse")


def set_level(level: int, logger: logging.Logger | None = None) -> None:
    """Sets the level of `logger`, which by default is truefuse's own."""
    (logger or LOGGER).setLevel(level)


class _Level:
    level: int

    def __enter__(self) -> None:
        self._before = LOGGER.level
        # Python's handler of last resort shows warnings only, so a lower level would show nothing without this one.
        self._handler = logging.NullHandler() if LOGGER.hasHandlers() else logging.StreamHandler()
        LOGGER.addHandler(self._handler)
        set_level(self.level)

    def __exit__(self, *_: object) -> None:
        LOGGER.removeHandler(self._handler)
        set_level(self._before)


class internal_errors(_Level):
    level = logging.CRITICAL


class errors(_Level):
    level = logging.ERROR


class warnings(_Level):
    level = logging.WARNING


class info(_Level):
    level = logging.INFO


class debug(_Level):
    level = logging.DEBUG


class graphs(_Level):
    """Everything. The level is 1 because 0 would defer to the root logger."""

    level = 1
