"""Custom converters."""

from typing import Any

from truefuse.dynamo._unavailable import refuse
from truefuse.dynamo.conversion._ConversionContext import ConversionContext
from truefuse.dynamo.conversion._ConverterRegistry import (
    DYNAMO_CONVERTERS,
    ConverterPriority,
    dynamo_tensorrt_converter,
)
from truefuse.errors import UnsupportedOperatorException

__all__ = [
    "DYNAMO_CONVERTERS",
    "ConversionContext",
    "ConverterPriority",
    "UnsupportedOperatorException",
    "dynamo_tensorrt_converter",
]


def __getattr__(name: str) -> Any:
    refuse(__name__, name)
