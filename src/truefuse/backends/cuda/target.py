"""What the back end knows about a card."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from truefuse.engine.execution.limits import Limits
from truefuse.errors import UnsupportedError
from truefuse.passes.reductions import Splitting

VECTOR_BYTES = 16
"""The widest load or store of one thread, on every card."""


@dataclass(frozen=True)
class Rates:
    """What the cost models go by. A rate is for one nanosecond and one multiprocessor, unless it is the card's."""

    warpgroup_flops: float
    """Of the matrix instructions that take 64 rows, in 16-bit floats."""
    warp_flops: float
    """Of the older ones."""
    exact_flops: float
    """Of float32 without TF32."""
    shared_bytes: float
    fetch_bytes: float
    store_bytes: float
    partial_sum_bytes: float
    epilogue_nodes: float
    card_l2_bytes: float
    card_memory_bytes: float
    step_ns: float
    """The latency of one step of a sum."""
    promotion_ns: float
    """What the tensor cores lose in each step while fp8 sums are added to the accumulators."""
    first_fetch_ns: float
    split_k_ns: float
    launch_ns: float
    card_typical_flops: float
    card_typical_bytes: float
    """What an ordinary kernel reaches."""


H100_RATES = Rates(
    warpgroup_flops=13300,
    warp_flops=2900,
    exact_flops=650,
    shared_bytes=470,
    fetch_bytes=180,
    store_bytes=60,
    partial_sum_bytes=35,
    epilogue_nodes=500,
    card_l2_bytes=14500,
    card_memory_bytes=2900,
    step_ns=60,
    promotion_ns=80,
    first_fetch_ns=330,
    split_k_ns=1250,
    launch_ns=2000,
    card_typical_flops=400_000,
    card_typical_bytes=2000,
)
"""Fitted to some 500 timings of 23 layers. No other card has been measured."""


@dataclass(frozen=True)
class Datasheet:
    """A card's published figures. `tensor_flops` are of one cycle and multiprocessor, in 16 bits with 32-bit sums."""

    processors: int
    gigahertz: float
    tensor_flops: float
    float32_lanes: int
    gigabytes_a_second: float
    l2_mib: int

    def rates(self, has_warpgroups: bool) -> Rates:
        """The H100's, each scaled by the ratio of the figures that bound it."""
        fitted, clock = H100_RATES, self.gigahertz / _H100.gigahertz
        tensor, lanes = clock * self.tensor_flops / _H100.tensor_flops, clock * self.float32_lanes / _H100.float32_lanes
        count, memory = self.processors / _H100.processors, self.gigabytes_a_second / _H100.gigabytes_a_second
        by_clock = ("shared_bytes", "fetch_bytes", "store_bytes", "partial_sum_bytes")
        return dataclasses.replace(
            fitted,
            warpgroup_flops=fitted.warpgroup_flops * tensor,
            # The older instructions reach a card's peak if they are all that it has.
            warp_flops=fitted.warp_flops * clock if has_warpgroups else fitted.warpgroup_flops * tensor,
            exact_flops=fitted.exact_flops * lanes,
            epilogue_nodes=fitted.epilogue_nodes * lanes,
            card_l2_bytes=fitted.card_l2_bytes * clock * count,
            card_memory_bytes=fitted.card_memory_bytes * memory,
            step_ns=fitted.step_ns / clock,
            card_typical_flops=fitted.card_typical_flops * tensor * count,
            card_typical_bytes=fitted.card_typical_bytes * memory,
            **{name: getattr(fitted, name) * clock for name in by_clock},
        )


_H100 = Datasheet(132, 1.83, 4096, 128, 3352, 50)

AMPERE_AND_ADA = ("sm_80", "sm_86", "sm_89")
"""Code for the first runs on the others too, if it keeps within their shared memory."""


@dataclass(frozen=True)
class Gpu:
    capability: int
    processors: int
    shared_bytes: int
    """The most for one block."""
    rates: Rates = H100_RATES
    l2_bytes: int = 40_000_000
    """A kernel whose arrays are larger waits for memory."""
    l2_resident_bytes: int = 24 << 20
    """How much of what one kernel touches the next one still finds in the L2 cache."""
    registers: int = 65536
    reserved_shared_bytes: int = 1024
    """What the driver takes for each block."""
    tensor_memory_columns: int = 512
    datasheet: Datasheet | None = None
    """What the rates were derived from, unless they were fitted."""

    has_costly_launches = True
    splitting = Splitting(rows=512, contiguous_rows=512, save_launches=has_costly_launches)
    runs_concurrently = True
    reads_plain_weights = True

    @staticmethod
    def named(arch: str, processors: int | None = None, limits: Limits | None = None) -> Gpu:
        """A typical card of that architecture, or one with these `processors` and these `limits` in 16 bits."""
        if arch not in _CARDS:
            known = ", ".join(_CARDS)
            raise UnsupportedError(f"cannot build for the GPU architecture {arch!r}; the supported ones are {known}")
        gpu = dataclasses.replace(_CARDS[arch], processors=processors or _CARDS[arch].processors)
        if gpu.datasheet is None:
            return gpu
        card = dataclasses.replace(gpu.datasheet, processors=gpu.processors)
        if limits:
            each = limits.flops / (card.processors * card.gigahertz * 1e9)
            card = dataclasses.replace(card, tensor_flops=each, gigabytes_a_second=limits.bytes / 1e9)
        return dataclasses.replace(gpu, rates=card.rates(gpu.has_warpgroups), datasheet=card)

    def compatible(self) -> Gpu:
        """This card, as it runs code that all of `AMPERE_AND_ADA` load."""
        assert self.arch in AMPERE_AND_ADA
        return dataclasses.replace(
            self, capability=80, shared_bytes=min(_CARDS[x].shared_bytes for x in AMPERE_AND_ADA)
        )

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_float8(self) -> bool:
        """Whether it has instructions that convert and multiply 8-bit floats."""
        return self.capability >= 89

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def is_hopper(self) -> bool:
        """Later cards have other matrix instructions than the ones that the warp-specialised templates name."""
        return self.capability == 90

    @property
    def has_warpgroups(self) -> bool:
        """Whether matrix instructions read shared memory themselves, and take tiles of 64 rows."""
        return self.capability in (90, 100, 103, 110)


def _card(capability: int, shared_kib: int, card: Datasheet) -> Gpu:
    gpu = Gpu(capability, card.processors, shared_kib << 10)
    # The shares of the cache that were found on the H100.
    l2_share = card.l2_mib / _H100.l2_mib
    sizes = {"l2_bytes": int(gpu.l2_bytes * l2_share), "l2_resident_bytes": int(gpu.l2_resident_bytes * l2_share)}
    return dataclasses.replace(gpu, rates=card.rates(gpu.has_warpgroups), datasheet=card, **sizes)


# Shared memory is from NVIDIA's programming guide, and the rest is that of a typical card.
_CARDS = {
    gpu.arch: gpu
    for gpu in (
        _card(80, 163, Datasheet(108, 1.41, 2048, 64, 2039, 40)),  # A100 80GB
        _card(86, 99, Datasheet(82, 1.70, 512, 128, 936, 6)),  # RTX 3090
        _card(87, 163, Datasheet(16, 1.30, 2048, 128, 205, 4)),  # Jetson AGX Orin
        _card(89, 99, Datasheet(128, 2.52, 512, 128, 1008, 72)),  # RTX 4090
        Gpu(90, _H100.processors, 227 << 10),
        _card(100, 227, Datasheet(148, 1.86, 8192, 128, 8000, 126)),  # B200
        _card(103, 227, Datasheet(148, 1.86, 8192, 128, 8000, 126)),  # B300
        _card(110, 227, Datasheet(20, 1.57, 8192, 128, 273, 32)),  # Jetson Thor
        _card(120, 99, Datasheet(170, 2.41, 512, 128, 1792, 96)),  # RTX 5090
        _card(121, 99, Datasheet(48, 2.41, 1024, 128, 273, 24)),  # GB10
    )
}
