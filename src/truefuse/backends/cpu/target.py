"""What the back end knows about a processor."""

from __future__ import annotations

from dataclasses import dataclass, replace

from truefuse.engine.cpu.cores import cache_sizes, usable_cores
from truefuse.engine.cpu.isa import Isa, is_amd, native
from truefuse.passes.reductions import Splitting


@dataclass(frozen=True)
class Cpu:
    """An instruction set, the `threads` that block sizes should suit, and one core's caches.

    The defaults were fitted on a Skylake Xeon, and serve for a processor that is not at hand.
    """

    isa: Isa
    threads: int = 16
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    """What a kernel can count on staying in the second-level cache."""
    uncached_bytes: int = 1 << 20
    """A tensor of this size is unlikely to be in a core's own caches."""
    l3_rate: float = 7.0
    """The bytes a cycle that one core draws from the last-level cache."""
    memory_rate: float = 4.0
    """And from memory."""
    prefetched_streams: int = 16
    """How many interleaved runs through memory the hardware's prefetcher follows."""
    prefetch_level: int = 2
    """The cache into which loops prefetch. Zen 5 loses a third of its last-level cache's rate with the second."""

    has_costly_launches = False
    runs_concurrently = False
    reads_plain_weights = False

    @staticmethod
    def here() -> Cpu:
        """This machine, as far as the process can use it."""
        cpu, sizes = Cpu(native(), usable_cores(), prefetch_level=1 if is_amd() else 2), cache_sizes()
        own = sizes.get(2, cpu.uncached_bytes)
        return replace(cpu, l1_bytes=sizes.get(1, cpu.l1_bytes), l2_bytes=own // 2, uncached_bytes=own)

    @property
    def splitting(self) -> Splitting:
        """A thread that keeps a whole row finds it in its cache on each later pass."""
        return Splitting(rows=128, contiguous_rows=min(2 * self.threads, 128))

    @property
    def lanes(self) -> int:
        """The float32 values in a vector."""
        return self.isa.lanes

    @property
    def registers(self) -> int:
        return self.isa.registers
