"""The state that a bundle's calls pass on to each other, kept on the device."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int64, c_size_t, c_void_p
from dataclasses import replace
from typing import Any

import numpy as np

from truefuse.engine.engine import Engine, Inputs
from truefuse.engine.execution.executor import EntryPoint, Executor
from truefuse.engine.execution.native import NativeEngine, OneContext, check, library
from truefuse.engine.format.plan import Program, TensorSpec
from truefuse.errors import InputError


class Context:
    """One conversation, audio stream or the like. One thread may use it at a time.

    State that was never written is zeros. Its sizes follow from the other inputs where they can, and otherwise are the
    largest that the engine takes, or the smallest if there is no limit.
    """

    def __init__(self, native: NativeEngine, entries: Mapping[str, Sequence[Engine]], state: Mapping[str, str]) -> None:
        engines = [engine for variants in entries.values() for engine in variants]
        self._specs = {x.name: x for engine in engines for x in engine.plan.program.inputs if x.name in state}
        own = OneContext(native.handle)
        self._handle, self._stream = own.current.handle, 0
        self._fronts = {
            name: _front_of(variants, state, EntryPoint(native, own, position, has_state=bool(state)))
            for position, (name, variants) in enumerate(entries.items())
        }

    def run(
        self,
        entry: str,
        inputs: Inputs,
        outputs: Mapping[str, Any] | None = None,
        *,
        stream: Any = None,
        seed: Any = None,
    ) -> dict[str, Any]:
        """As `Engine.run`. If a call fails once it has started, the state that it writes must be set or reset."""
        front = self._front(entry)
        self._stream = 0 if stream is None else front.stream_handle(stream)
        return front.run(inputs, outputs, stream=stream, seed=seed)

    def queue(self, entry: str, inputs: Mapping[str, np.ndarray]) -> None:
        """A quicker `run` on the default stream, for host arrays and an entry point that writes only state.

        A GPU's copies of the inputs keep their addresses, so the entry point keeps its graph.
        """
        front, calls = self._front(entry), library()
        check(calls.truefuse_context_select(self._handle, entry.encode()))
        for spec in front.inputs:
            given = inputs.get(spec.name)
            if not (isinstance(given, np.ndarray) and given.dtype == spec.dtype.numpy and given.flags.c_contiguous):
                raise InputError(f"input {spec.name!r} must be a contiguous NumPy array of {spec.dtype.value}")
            data, shape = c_void_p(given.ctypes.data), (c_int64 * given.ndim)(*given.shape)
            check(calls.truefuse_context_set_input(self._handle, spec.name.encode(), data, shape, given.ndim))
        if front.target.on_host:
            check(calls.truefuse_context_set_threads(self._handle, front.executor.runtime.threads()))
        self._stream = 0
        check(calls.truefuse_context_run(self._handle, None))

    def synchronize(self) -> None:
        """Waits for the calls that were queued, and raises their errors."""
        check(library().truefuse_context_synchronize(self._handle, c_void_p(self._stream)))

    def reset(self) -> None:
        """Makes the state as it was at first. On a GPU the context keeps the memory for the calls to come."""
        check(library().truefuse_context_reset(self._handle))

    def state(self, name: str) -> np.ndarray:
        """A copy of one tensor of the state."""
        spec, get, shape = self._spec(name), library().truefuse_context_get_state, ctypes.POINTER(c_int64)()
        check(get(self._handle, name.encode(), None, c_size_t(), byref(shape), None))
        array = np.empty(shape[: len(spec.shape)], spec.dtype.numpy)
        check(get(self._handle, name.encode(), c_void_p(array.ctypes.data), c_size_t(array.nbytes), None, None))
        return array

    def set_state(self, name: str, value: np.ndarray) -> None:
        spec, value = self._spec(name), np.asarray(value, order="C")
        if value.dtype != spec.dtype.numpy or value.ndim != len(spec.shape):
            wanted = f"{spec.dtype.value} with {len(spec.shape)} axes"
            raise InputError(f"the state {name!r} is {wanted}, not {value.dtype} with {value.ndim}")
        data, shape = c_void_p(value.ctypes.data), (c_int64 * value.ndim)(*value.shape)
        check(library().truefuse_context_set_state(self._handle, name.encode(), data, shape, value.ndim))

    def _front(self, entry: str) -> Engine:
        if entry not in self._fronts:
            raise InputError(f"there is no entry point {entry!r}; the entry points are {list(self._fronts)}")
        return self._fronts[entry]

    def _spec(self, name: str) -> TensorSpec:
        if name not in self._specs:
            raise InputError(f"there is no state {name!r}; the state is {list(self._specs)}")
        return self._specs[name]


def _front_of(variants: Sequence[Engine], state: Mapping[str, str], entry: EntryPoint) -> Engine:
    """An engine that takes and gives arrays as any does, and has no state among its inputs and outputs."""
    first = variants[0]
    inputs = tuple(spec for spec in first.plan.program.inputs if spec.name not in state)
    outputs = tuple(spec for spec in first.plan.program.outputs if spec.name not in state.values())
    checks = tuple(message for engine in variants for message in engine.plan.checks)
    plan = replace(first.plan, program=Program(inputs, (), (), outputs), checks=checks)
    front = Engine(plan, (), first.device_index)
    front.executor = Executor(plan, first.executor.runtime, entry)
    return front
