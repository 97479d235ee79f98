"""The CPU instruction sets that engines are built for, and which of them this machine has."""

from __future__ import annotations

import functools
import platform
from collections.abc import Container
from dataclasses import dataclass, replace

from truefuse.engine.execution.native import library
from truefuse.errors import UnsupportedError


@dataclass(frozen=True)
class Isa:
    """`features` are named as Linux names them. Each of the `registers` holds `lanes` float32 values.

    Only products of 8-bit and 16-bit numbers use the `extensions`, so an engine needs just those that it has used.
    """

    name: str
    machine: str
    features: tuple[str, ...]
    lanes: int
    registers: int
    extensions: tuple[str, ...] = ()

    def extended(self, extensions: Container[str]) -> Isa:
        return replace(self, extensions=tuple(name for name in EXTENSIONS[self.name] if name in extensions))

    @property
    def full_name(self) -> str:
        return "+".join((self.name, *self.extensions))

    @property
    def all_features(self) -> tuple[str, ...]:
        return (*self.features, *(x for name in self.extensions for x in EXTENSIONS[self.name][name]))


_AVX2 = ("avx", "avx2", "fma", "f16c")
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512", "x86_64", (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl"), 16, 32),
        Isa("avx2", "x86_64", _AVX2, 8, 16),
        Isa("sse2", "x86_64", ("sse2",), 4, 16),
        Isa("neon", "aarch64", ("asimd",), 4, 32),
    )
}
"""The best for each machine comes first."""

EXTENSIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "avx512": {"vnni": ("avx512_vnni",), "bf16": ("avx512_bf16",), "amx": ("amx_tile", "amx_int8", "amx_bf16")},
    "avx2": {"vnni": ("avx_vnni",)},
    "sse2": {},
    "neon": {"dot": ("asimddp",)},
}
"""What each instruction set may have added to it, with the features that this takes."""


def named(arch: str) -> Isa:
    """An instruction set and its extensions, as in "avx512+vnni"."""
    name, *extensions = arch.split("+")
    if name not in ISAS:
        raise UnsupportedError(f"there is no CPU target {arch!r}; the targets are {', '.join(ISAS)}")
    if unknown := [x for x in extensions if x not in EXTENSIONS[name]]:
        known = ", ".join(f"{name}+{x}" for x in EXTENSIONS[name]) or "none"
        raise UnsupportedError(f"the CPU target {name} has no extension {unknown[0]!r}; it has {known}")
    return ISAS[name].extended(extensions)


@functools.cache
def host_features() -> frozenset[str]:
    """What the processor has and the operating system has switched on."""
    known = {x for isa in ISAS.values() for x in isa.extended(EXTENSIONS[isa.name]).all_features}
    return frozenset(name for name in known if library().truefuse_python_has_feature(name.encode()))


def is_amd() -> bool:
    """No other maker's processors have SSE4a."""
    return bool(library().truefuse_python_has_feature(b"sse4a"))


def native() -> Isa:
    for isa in ISAS.values():
        if host_features().issuperset(isa.features):
            return isa.extended([x for x, needs in EXTENSIONS[isa.name].items() if host_features().issuperset(needs)])
    raise UnsupportedError(f"the CPU back end needs an x86_64 or aarch64 processor, not {platform.machine()}")
