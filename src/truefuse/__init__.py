"""An inference compiler that checks every engine it builds."""

from truefuse._version import __version__
from truefuse.errors import (
    BuildError,
    DeviceError,
    EngineFileError,
    Error,
    InputError,
    UnsupportedError,
    VerificationError,
)

__all__ = [
    "BuildError",
    "DeviceError",
    "EngineFileError",
    "Error",
    "InputError",
    "UnsupportedError",
    "VerificationError",
    "__version__",
]
