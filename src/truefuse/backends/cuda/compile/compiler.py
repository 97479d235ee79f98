"""Compiles rendered kernels to cubins, side by side in worker processes, through a cache."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from truefuse.backends.cuda.codegen.source import Rendered
from truefuse.backends.cuda.compile.pool import Message, run_all
from truefuse.backends.cuda.target import Gpu
from truefuse.cache.store import DiskStore, content_key
from truefuse.engine.format.plan import HIDDEN_PARAMETERS, KernelCode
from truefuse.errors import BuildError, UnsupportedError

_SUPPORTED_TRITON = ("3.6", "3.7", "3.8")
_REPLY_LAYOUT = "2"
"""Part of the cache's key, so that a reply with other fields is a miss."""


@dataclass(frozen=True)
class Compiled:
    rendered: Rendered
    code: KernelCode
    cubin: bytes
    before: Compiled | None = None

    @property
    def steps(self) -> tuple[Compiled, ...]:
        return (self,) if self.before is None else (self.before, self)


def triton_version() -> str:
    try:
        version = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        raise BuildError("building for a GPU needs Triton; install it with: pip install 'triton>=3.6,<3.9'") from None
    if ".".join(version.split(".")[:2]) not in _SUPPORTED_TRITON:
        raise UnsupportedError(f"Triton {version} is not supported; install one of {', '.join(_SUPPORTED_TRITON)}")
    return version


def compile_all(kernels: Iterable[Rendered], gpu: Gpu, progress: Callable[[int, int], None]) -> list[Compiled | str]:
    """For each kernel its code, or else why it cannot run on this card. Each is started as soon as it is given."""
    kernels, again = itertools.tee(kernels)
    results = _compile_each((step for kernel in kernels for step in (kernel, kernel.before) if step), gpu, progress)

    def whole(kernel: Rendered) -> Compiled | str:
        own = results[kernel]
        if isinstance(own, str) or kernel.before is None:
            return own
        before = results[kernel.before]
        return before if isinstance(before, str) else dataclasses.replace(own, before=before)

    return [whole(kernel) for kernel in again]


def _compile_each(
    kernels: Iterable[Rendered], gpu: Gpu, progress: Callable[[int, int], None]
) -> dict[Rendered, Compiled | str]:
    store, version = DiskStore("cuda-kernels"), triton_version()
    if gpu.capability == 110 and version.startswith("3.6"):
        raise UnsupportedError(f"the assembler in Triton {version} does not know sm_110; install Triton 3.8")
    keys: dict[Rendered, str] = {}
    replies: dict[str, Message] = {}
    missing: list[str] = []

    def jobs() -> Iterator[Message]:
        for kernel in kernels:
            keys[kernel] = key = content_key(kernel.source, gpu.arch, version, _REPLY_LAYOUT)
            if key not in replies:
                replies[key] = json.loads(zlib.decompress(blob)) if (blob := store.get(key)) else {}
                if not replies[key]:
                    missing.append(key)
                    yield {"source": kernel.source, "entry": kernel.entry, "capability": gpu.capability}

    with contextlib.closing(run_all(jobs())) as finished:
        for done, (position, reply) in enumerate(finished, 1):
            replies[missing[position]] = reply
            if "error" not in reply:
                store.put(missing[position], zlib.compress(json.dumps(reply).encode(), 1))
            progress(done, len(missing))
    return {kernel: _checked(kernel, replies[key], gpu) for kernel, key in keys.items()}


def _checked(kernel: Rendered, reply: Message, gpu: Gpu) -> Compiled | str:
    if "error" in reply:
        return reply["error"]
    if reply["shared"] > gpu.shared_bytes:
        return f"it needs {reply['shared']} bytes of shared memory, and {gpu.arch} has {gpu.shared_bytes}"
    if (columns := reply["tensor_memory"]) > gpu.tensor_memory_columns:
        return f"it needs {columns} columns of tensor memory, and {gpu.arch} has {gpu.tensor_memory_columns}"
    expected = kernel.parameter_count + HIDDEN_PARAMETERS
    if reply["parameters"] != expected or reply["scratch"] or len(reply["maps"]) != len(kernel.maps):
        return f"it has {reply['parameters']} parameters, not {expected}, or wants scratch memory from Triton"
    maps = (
        dataclasses.replace(x, swizzle=swizzle, block=(*x.block[:-1], box[-1]))
        for x, (swizzle, box) in zip(kernel.maps, reply["maps"])
    )
    code = KernelCode(
        entry=kernel.entry,
        module=0,
        source=kernel.source,
        scalars=kernel.scalars,
        grid=kernel.grid,
        threads=32 * reply["warps"],
        shared_bytes=reply["shared"],
        dependent_launch=gpu.has_dependent_launch,
        maps=tuple(maps),
    )
    return Compiled(kernel, code, base64.b64decode(reply["cubin"]))
