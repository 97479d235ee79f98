"""The CUDA driver: errors, devices and events."""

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

LEGACY_STREAM = 1
"""One of two default streams. Handle 0 is either, as cuda-bindings is set up, so the runtime never passes it on."""
_OLDEST_DRIVER = 12030
"""The first with dependent launch in graphs."""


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
def device(index: int) -> CudaDevice:
    if cu is None:
        raise DeviceError("running on a GPU needs cuda-bindings; install truefuse with its 'cuda' extra")
    if not 0 <= index < device_count():
        raise DeviceError(f"there is no GPU {index}: this machine has {device_count()} with a working NVIDIA driver")
    if (version := driver_version()) < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and truefuse needs 12.3; "
            "install driver 545 or later"
        )
    return CudaDevice(index)


@functools.cache
def driver_version() -> int:
    """The newest CUDA that the driver supports, such as 12030 for 12.3."""
    return int(ok(cu.cuDriverGetVersion()))


class CudaDevice:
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

    def release_with(self, owner: object, function: Any, *args: Any) -> weakref.finalize:
        """Calls a driver function when `owner` dies. At exit the driver cleans up by itself."""

        def release() -> None:
            with self.current():
                function(*args)

        finalizer = weakref.finalize(owner, release)
        finalizer.atexit = False
        return finalizer

    @functools.cached_property
    def copy_stream(self) -> int:
        """For copying out what is known to be ready."""
        return self.new_stream()

    def free_bytes(self) -> int:
        with self.current():
            return int(ok(cu.cuMemGetInfo())[0])

    def new_stream(self) -> int:
        """A stream that waits for no other. It lasts as long as the process, because memory is freed in its order."""
        with self.current():
            return int(ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)))


class Event:
    """A point in a stream's work, which outlives the stream."""

    def __init__(self, owner: CudaDevice) -> None:
        with owner.current():
            self.handle = ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        owner.release_with(self, cu.cuEventDestroy, self.handle)
