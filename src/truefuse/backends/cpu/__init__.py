"""The CPU back end: generated C, with explicit vectors, on one team of threads."""

from truefuse.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
