"""The CUDA driver: errors, devices and memory."""

from __future__ import annotations

import contextlib
import functools
import importlib
import weakref
from collections.abc import Iterator
from typing import Any

from truefuse.errors import DeviceError

cu: Any = None
with contextlib.suppress(ImportError):
    cu = importlib.import_module("cuda.bindings.driver")

_KEPT_IN_POOL = 1 << 30


def ok(result: tuple[Any, ...]) -> Any:
    """The value that a driver call gave, or the exception for its error."""
    if result[0]:
        kind = MemoryError if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def device_count() -> int:
    """How many GPUs can be used: none without the driver or without cuda-bindings."""
    try:
        ok(cu.cuInit(0))
        return int(ok(cu.cuDeviceGetCount()))
    except (AttributeError, RuntimeError, OSError):
        return 0


@functools.cache
def device(index: int) -> Device:
    if cu is None:
        raise DeviceError("running on a GPU needs cuda-bindings; install truefuse with its 'cuda' extra")
    if not 0 <= index < device_count():
        raise DeviceError(f"there is no GPU {index}: this machine has {device_count()} with a working NVIDIA driver")
    return Device(index)


class Device:
    """One GPU and its primary context, which is the one that PyTorch uses too."""

    def __init__(self, index: int) -> None:
        self.handle = ok(cu.cuDeviceGet(index))
        self.context = ok(cu.cuDevicePrimaryCtxRetain(self.handle))
        self.context_address = int(self.context)
        self.name = ok(cu.cuDeviceGetName(128, self.handle)).split(b"\0")[0].decode()
        self.capability = 10 * self._ask("COMPUTE_CAPABILITY_MAJOR") + self._ask("COMPUTE_CAPABILITY_MINOR")
        self.processors = self._ask("MULTIPROCESSOR_COUNT")
        self.cache_bytes = self._ask("L2_CACHE_SIZE")
        self.index = index

    def _ask(self, attribute: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return int(ok(cu.cuDeviceGetAttribute(key, self.handle)))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's device, and allows allocation even while some stream is being captured."""
        ok(cu.cuCtxPushCurrent(self.context))
        mode = ok(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            yield
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def release_with(self, owner: object, function: Any, *args: Any) -> None:
        """Calls a driver function when `owner` dies. At exit the driver cleans up by itself."""

        def release() -> None:
            with self.current():
                function(*args)

        weakref.finalize(owner, release).atexit = False

    @functools.cached_property
    def pool(self) -> Any:
        """Unlike the default pool, this one keeps its memory across synchronisations."""
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        pool = ok(cu.cuMemPoolCreate(properties))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        ok(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_KEPT_IN_POOL)))
        return pool


class Block:
    """Device memory. With a `stream` it is taken and given back in that stream's order, and else freeing waits."""

    def __init__(self, owner: Device, size: int, stream: int | None = None) -> None:
        self.size = size
        with owner.current():
            if stream is None:
                self.pointer = int(ok(cu.cuMemAlloc(max(size, 1))))
                owner.release_with(self, cu.cuMemFree, self.pointer)
            else:
                self.pointer = int(ok(cu.cuMemAllocFromPoolAsync(max(size, 1), owner.pool, stream)))
                owner.release_with(self, cu.cuMemFreeAsync, self.pointer, stream)
