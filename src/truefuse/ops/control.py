"""Branches, loops, and sizes that depend on data."""

from truefuse.ir.control import assume_equal, assume_le, cond, loop, read_size

__all__ = ["assume_equal", "assume_le", "cond", "loop", "read_size"]
