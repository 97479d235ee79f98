"""Runs the C compiler, and keeps what it makes by content."""

from __future__ import annotations

import functools
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from truefuse.cache.store import DiskStore, content_key
from truefuse.engine.cpu.cores import unbound, usable_cores
from truefuse.engine.cpu.isa import Isa
from truefuse.errors import BuildError

SOURCES = Path(__file__).parent / "c"

# Contraction is off because a fused x * s - max(x * s) is not zero at the maximum, which can overflow a softmax.
_FLAGS = (
    *("-std=gnu11", "-fPIC", "-pipe", "-w", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-stack-protector", "-fno-asynchronous-unwind-tables", "-U_FORTIFY_SOURCE", "-falign-loops=32"),
)
_LINK_FLAGS = ("-shared", "-nostdlib", "-s", "-Wl,-Bsymbolic", "-Wl,-z,noexecstack")


@dataclass(frozen=True)
class Unit:
    """C source that becomes a shared library, with the object files `objects` linked in, or else an object file."""

    source: str
    flags: tuple[str, ...]
    library: bool = True
    objects: tuple[bytes, ...] = ()


class Toolchain:
    def __init__(self, isa: Isa) -> None:
        self.command = _find_compiler(isa.machine)
        machine = [f"-m{feature}" for feature in isa.features] if isa.machine == "x86_64" else ["-mno-outline-atomics"]
        self.flags: tuple[str, ...] = (*_FLAGS, *machine)
        self.store = DiskStore("cpu-kernels")
        # From release 12, GCC can be told not to copy a vector of float64 in 16-byte parts, which stalls its next load.
        whole_moves = f"-mmove-max={32 * isa.lanes}", f"-mstore-max={32 * isa.lanes}"
        if isa.lanes > 4 and self._accepts(whole_moves):
            self.flags = (*self.flags, *whole_moves)

    def build(self, units: Sequence[Unit], progress: Callable[[int], None] = lambda done: None) -> list[bytes]:
        """Compiles, side by side, the units that the cache lacks."""
        keys = [self._key(unit) for unit in units]
        made = {key: self.store.get(key) for key in keys}
        waiting = [(key, unit) for key, unit in dict(zip(keys, units)).items() if made[key] is None]
        running: list[tuple[str, _CompilerProcess]] = []
        with ExitStack() as stack:
            while waiting or running:
                while waiting and len(running) < jobs():
                    key, unit = waiting.pop(0)
                    running.append((key, _CompilerProcess([*self.command, *self.flags], unit, stack)))
                key, compilation = running.pop(0)
                made[key] = code = compilation.result()
                self.store.put(key, code)
                progress(len(units) - len(waiting) - len(running))
        return [made[key] or b"" for key in keys]

    def _accepts(self, flags: tuple[str, ...]) -> bool:
        empty = Unit("", flags, library=False)
        if self.store.get(refusal := content_key(self._key(empty), "refused")):
            return False
        try:
            return bool(self.build([empty]))
        except BuildError:
            self.store.put(refusal, b"1")
            return False

    def _key(self, unit: Unit) -> str:
        described = (_identity(self.command), self.flags, _LINK_FLAGS, unit.flags, unit.library, unit.source)
        return content_key(repr(described), _headers(), *unit.objects)


def jobs() -> int:
    return usable_cores()


class _CompilerProcess:
    """A running compiler. Leaving `stack` ends it and its children, and removes its files."""

    def __init__(self, command: list[str], unit: Unit, stack: ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="truefuse-")))
        (self.folder / "unit.c").write_text(unit.source)
        objects = [f"linked{position}.o" for position in range(len(unit.objects))]
        for name, code in zip(objects, unit.objects):
            (self.folder / name).write_bytes(code)
        mode = _LINK_FLAGS if unit.library else ["-c"]
        with (self.folder / "log").open("wb") as log, _holding_ctrl_c(), unbound():
            self.process = subprocess.Popen(
                [*command, *unit.flags, *mode, f"-I{SOURCES}", "unit.c", *objects, "-o", "out"],
                cwd=self.folder,
                env={**os.environ, "TMPDIR": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            stack.callback(self._end)

    def result(self) -> bytes:
        if self.process.wait():
            log = (self.folder / "log").read_text(errors="replace")
            raise BuildError(f"the C compiler failed with status {self.process.returncode}:\n{log[:4000]}")
        return (self.folder / "out").read_bytes()

    def _end(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """An interrupt while a process is being started would lose its number, and so leave it running."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


def _find_compiler(machine: str) -> tuple[str, ...]:
    if machine != platform.machine():
        names, advice = [f"{machine}-linux-gnu-gcc"], f"`apt install gcc-{machine.replace('_', '-')}-linux-gnu`"
    elif chosen := os.environ.get("CC", "").strip():
        names, advice = [chosen], "gcc or clang, and unset CC or point it there"
    else:
        names, advice = ["gcc", "clang", "cc"], "one with `apt install gcc` or `dnf install gcc`, or name it in CC"
    for name in names:
        program, *options = shlex.split(name)
        if path := shutil.which(program):
            return (os.path.abspath(path), *options)
    raise BuildError(
        f"building for an {machine} CPU needs a C compiler, and none was found (tried {', '.join(names)})\n"
        f"  fix: install {advice}"
    )


@functools.cache
def _identity(command: tuple[str, ...]) -> tuple[object, ...]:
    """What changes when the compiler does. Asking for its version would cost a process."""
    path = Path(command[0]).resolve()
    return (*command, str(path), path.stat().st_size, path.stat().st_mtime_ns)


@functools.cache
def _headers() -> str:
    return content_key(*(path.read_bytes() for path in sorted(SOURCES.glob("*.h"))))
