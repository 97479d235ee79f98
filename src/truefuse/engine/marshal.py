"""Turns the arrays of one call into the dense, aligned memory that the executor takes, and its results back."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truefuse.engine import dlpack
from truefuse.engine.dlpack import DeviceArray, Strided
from truefuse.engine.executor import CACHED_SHAPES, Direct, Drive, Executor
from truefuse.engine.plan import ALIGNMENT, TensorSpec
from truefuse.engine.shapes import Dense, wrong_shape
from truefuse.errors import InputError

_CACHE_LINE = 64


def aligned_empty(dense: Dense) -> tuple[np.ndarray, int]:
    """A new array that starts on a cache line, and its address."""
    raw, size = np.empty(dense.nbytes + _CACHE_LINE, np.uint8), dense.dtype.itemsize
    start = _address(raw)
    skip = -start % _CACHE_LINE
    return np.ndarray(dense.shape, dense.dtype.numpy, raw, skip, [step * size for step in dense.strides]), start + skip


class Shortcut:
    """The usual call of a CPU engine: NumPy arrays that it can read in place, in layouts that it has met before."""

    def __init__(self, executor: Executor) -> None:
        self._direct = functools.lru_cache(CACHED_SHAPES)(functools.partial(_direct_for, executor))

    def run(self, arrays: Sequence[Any]) -> list[np.ndarray] | None:
        """The outputs, or None if the call needs a `Marshaller`."""
        layouts, pointers = [], []
        for array in arrays:
            if type(array) is not np.ndarray or (pointer := _address(array)) % ALIGNMENT:
                return None
            layouts.append((array.shape, array.strides, array.dtype))
            pointers.append(pointer)
        if (direct := self._direct(*layouts)) is None:
            return None
        outputs = []
        for dense in direct.outputs:
            output, pointer = aligned_empty(dense)
            outputs.append(output)
            pointers.append(pointer)
        direct.call(tuple(pointers), 0)
        return outputs


class Marshaller:
    """One call. It keeps alive all memory whose address it handed out."""

    def __init__(self, executor: Executor, device_index: int, stream: int | None, buffers: Mapping[str, Any]) -> None:
        self.executor, self.runtime, self.device_index = executor, executor.runtime, device_index
        self.on_gpu, self.stream, self.waits = executor.plan.target.kind == "cuda", stream or 0, stream is None
        self.buffers, self.stays_on_device = buffers, stream is not None
        self._kept: list[object] = []
        self._spans: list[tuple[int, int, str]] = []

    def run(self, arrays: Sequence[Any], drive: Drive | None) -> list[Any]:
        specs = self.executor.plan.program.inputs
        views = [self._view(array, spec, "input") for array, spec in zip(arrays, specs)]
        self.stays_on_device |= any(isinstance(view, Strided) for view in views)
        pointers = [self._place(view, Dense.of(spec, view.shape)) for view, spec in zip(views, specs)]
        results = self.executor.run(pointers, tuple(view.shape for view in views), self.stream, self._allocate, drive)
        if self.waits:
            self.executor.finish(self.stream)
        return [self._deliver(*result) for result in results]

    def _view(self, array: Any, spec: TensorSpec, role: str) -> np.ndarray | Strided:
        """A NumPy array for host memory, and `Strided` for memory on the engine's GPU."""
        view: np.ndarray | Strided
        if isinstance(array, np.ndarray | np.generic):
            view = np.asarray(array)
        elif hasattr(array, "__dlpack__"):
            kind, index = array.__dlpack_device__()
            on_host = kind in (dlpack.CPU, dlpack.CUDA_HOST)
            on_gpu = kind in (dlpack.CUDA, dlpack.CUDA_MANAGED)
            if not on_host and not (on_gpu and self.on_gpu and index == self.device_index):
                here = f"cuda:{self.device_index}" if self.on_gpu else "the CPU"
                there = f"cuda:{index}" if on_gpu else f"a device of DLPack type {int(kind)}"
                raise InputError(f"{role} {spec.name!r} is on {there}, but the engine runs on {here}")
            try:
                view = dlpack.borrow(array, None if on_host else self.stream, writes=role == "output")
            except (BufferError, RuntimeError) as error:
                raise InputError(f"{role} {spec.name!r} cannot be shared through DLPack: {error}") from error
            view = view.as_numpy() if on_host else view
        else:
            kind = type(array).__name__
            raise InputError(f"{role} {spec.name!r} is a {kind}, but the engine takes NumPy or DLPack arrays")
        dtype = view.dtype.numpy if isinstance(view, Strided) else view.dtype
        if dtype != spec.dtype.numpy:
            raise InputError(f"{role} {spec.name!r} has dtype {dtype}, but the engine takes {spec.dtype.value}")
        if len(view.shape) != len(spec.shape) and role == "input":
            raise wrong_shape(spec, view.shape)
        return view

    def _place(self, view: np.ndarray | Strided, dense: Dense) -> int:
        """The address of an input, or of a copy of it that the kernels can read."""
        pointer = _address_if_dense(view, dense)
        if pointer is not None and pointer % ALIGNMENT == 0 and isinstance(view, Strided) == self.on_gpu:
            self._kept.append(view)
            self._spans.append((pointer, pointer + dense.nbytes, f"input {dense.name!r}"))
            return pointer
        if not self.on_gpu or pointer is None:
            host, pointer = aligned_empty(dense)
            host[...] = self._download(view) if isinstance(view, Strided) else view
            self._kept.append(view := host)
            if not self.on_gpu:
                return pointer
        self._kept += (view, memory := self.runtime.allocate(max(dense.nbytes, 1), self.stream))
        if dense.nbytes and isinstance(view, Strided):
            self.runtime.copy(memory.pointer, view.pointer, dense.nbytes, self.stream)
        elif dense.nbytes and isinstance(view, np.ndarray):
            self.runtime.upload(memory.pointer, view.ravel("K"), self.stream)
        return memory.pointer

    def _download(self, view: Strided) -> np.ndarray:
        reaches = [(size - 1) * step * view.dtype.itemsize for size, step in zip(view.shape, view.strides)]
        before = -sum(reach for reach in reaches if reach < 0)
        size = sum(map(abs, reaches)) + view.dtype.itemsize
        data = self.runtime.download(view.pointer - before, size, self.stream)
        return view._replace(owner=data, pointer=data.ctypes.data + before).as_numpy()

    def _allocate(self, position: int, dense: Dense) -> tuple[tuple[Any, np.ndarray | None], int]:
        """What the kernels write, and the caller's host array to copy it to if they cannot write there."""
        destination = None
        if dense.name in self.buffers:
            view = self._view(self.buffers[dense.name], self.executor.plan.program.outputs[position], "output")
            if (pointer := self._claim(view, dense)) is not None:
                return (self.buffers[dense.name], None), pointer
            assert isinstance(view, np.ndarray)
            destination = view
        if not self.on_gpu:
            array, pointer = aligned_empty(dense)
            return (array, destination), pointer
        memory = self.runtime.allocate(max(dense.nbytes, 1), self.stream)
        return (DeviceArray(self.runtime, self.device_index, memory, dense, self.stream), destination), memory.pointer

    def _claim(self, view: np.ndarray | Strided, dense: Dense) -> int | None:
        """The address of a caller's output buffer, if the kernels can write it in place."""
        name = f"output {dense.name!r}"
        if view.shape != dense.shape:
            raise InputError(f"the buffer for {name} has shape {list(view.shape)}, but needs {list(dense.shape)}")
        if isinstance(view, np.ndarray) and not view.flags.writeable:
            raise InputError(f"the buffer for {name} is read-only")
        pointer = _address_if_dense(view, dense)
        if pointer is None or pointer % ALIGNMENT or isinstance(view, Strided) != self.on_gpu:
            if isinstance(view, np.ndarray):
                return None
            needs = f"strides {list(dense.strides)} and an address that is a multiple of {ALIGNMENT}"
            raise InputError(f"the buffer for {name} needs {needs}; it has {list(view.strides)} at {view.pointer:#x}")
        for start, stop, other in self._spans:
            if max(start, pointer) < min(stop, pointer + dense.nbytes):
                raise InputError(f"the buffer for {name} overlaps {other}; give it memory of its own")
        self._kept.append(view)
        self._spans.append((pointer, pointer + dense.nbytes, name))
        return pointer

    def _deliver(self, written: Any, destination: np.ndarray | None) -> Any:
        mine = isinstance(written, DeviceArray) and all(written is not buffer for buffer in self.buffers.values())
        if mine and (destination is not None or not self.stays_on_device):
            written = written.numpy()
        if destination is not None:
            destination[...] = written
        return written


def _direct_for(executor: Executor, *layouts: tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]) -> Direct | None:
    for spec, (shape, strides, dtype) in zip(executor.plan.program.inputs, layouts):
        fits = dtype == spec.dtype.numpy and len(shape) == len(spec.shape)
        if not (fits and _is_dense(strides, dtype.itemsize, Dense.of(spec, shape))):
            return None
    return executor.direct(tuple(shape for shape, _, _ in layouts))


def _address_if_dense(view: np.ndarray | Strided, dense: Dense) -> int | None:
    pointer, unit = (view.pointer, 1) if isinstance(view, Strided) else (_address(view), view.itemsize)
    return pointer if _is_dense(view.strides, unit, dense) else None


def _is_dense(strides: tuple[int, ...], unit: int, dense: Dense) -> bool:
    axes = zip(dense.shape, strides, dense.strides)
    return not dense.nbytes or all(size == 1 or given == step * unit for size, given, step in axes)


def _address(array: np.ndarray) -> int:
    # Several times faster than NumPy's own way, but only for a writable, row-major array of a built-in dtype.
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data
