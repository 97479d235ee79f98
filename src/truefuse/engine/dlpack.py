"""Arrays passed by address, through the DLPack protocol."""

from __future__ import annotations

import ctypes
import types
from typing import Any, NamedTuple

import numpy as np

from truefuse.engine.runtime import Memory, Runtime
from truefuse.engine.shapes import Dense, evaluate
from truefuse.ir import DType, sym

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}
_TYPES = {(_CODES[dtype.value.rstrip("0123456789")], 8 * dtype.itemsize): dtype for dtype in DType}
_VERSIONED_OFFSET = 32
"""Where `DLManagedTensorVersioned` holds its tensor: after a version, two pointers and the flags."""


class _Tensor(ctypes.Structure):
    """`DLTensor`, which is the first member of what a "dltensor" capsule points to."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Strided(NamedTuple):
    """Memory that stays valid while `owner` lives. `strides` count elements."""

    owner: object
    pointer: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def as_numpy(self) -> np.ndarray:
        """An array over the same addresses. Its elements can be touched only if those are on the host."""
        size = self.dtype.itemsize
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.numpy)
        layout = {"shape": self.shape, "strides": tuple(size * step for step in self.strides), "typestr": f"<u{size}"}
        interface = {"version": 3, "data": (self.pointer, False), **layout}
        return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=self.owner)).view(self.dtype.numpy)


def borrow(array: Any, stream: int | None, writes: bool = False) -> Strided:
    """The memory of an object with `__dlpack__`. If it is on a GPU, its contents are ready on `stream`."""
    # The protocol spells the default stream 1. A capsule that nobody consumes releases its tensor when it dies.
    options = {} if stream is None else {"stream": stream or 1}
    try:
        capsule = array.__dlpack__(**options)
        tensor = _Tensor.from_address(_open_capsule(capsule, b"dltensor"))
    except BufferError as refusal:
        if writes:
            raise
        # Only version 1 of the protocol can share a read-only array.
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
            tensor = _Tensor.from_address(_open_capsule(capsule, b"dltensor_versioned") + _VERSIONED_OFFSET)
        except (TypeError, ValueError):
            raise refusal from None
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _TYPES:
        raise BufferError(f"its dtype, {getattr(array, 'dtype', tensor.code)}, is not one that engines take")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else evaluate(sym.dense_strides(shape), {})
    return Strided(capsule, (tensor.data or 0) + tensor.byte_offset, _TYPES[tensor.code, tensor.bits], shape, strides)


class DeviceArray:
    """An output on a GPU. Hand it to a framework's `from_dlpack` or to another engine, or copy it with `numpy()`."""

    def __init__(self, runtime: Runtime, device_index: int, memory: Memory, dense: Dense, stream: int) -> None:
        self._runtime, self._device_index, self._memory = runtime, device_index, memory
        self._dense, self._stream = dense, stream
        self.shape, self.dtype = dense.shape, dense.dtype.numpy

    def numpy(self) -> np.ndarray:
        """Waits for the call that makes this array, and copies it to the host."""
        if not self._dense.nbytes:
            return np.empty(self.shape, self.dtype)
        data = self._runtime.download(self._memory.pointer, self._dense.nbytes, self._stream)
        return self._over(data, data.ctypes.data).as_numpy()

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._device_index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("an engine's output can only be shared where it is; numpy() copies it to the host")
        if stream != -1 and (stream or 1) != (self._stream or 1):
            self._runtime.synchronize(self._stream)
        # NumPy makes the capsule, because its deleter is C code that any thread may call, even during shutdown.
        dtype = self._dense.dtype
        capsule = self._over(self._memory, self._memory.pointer).as_numpy().view(f"u{dtype.itemsize}").__dlpack__()
        tensor = _Tensor.from_address(_open_capsule(capsule, b"dltensor"))
        tensor.data, tensor.code = self._memory.pointer, next(key[0] for key in _TYPES if _TYPES[key] is dtype)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on cuda:{self._device_index})"

    def _over(self, owner: object, pointer: int) -> Strided:
        return Strided(owner, pointer, self._dense.dtype, self.shape, self._dense.strides)
