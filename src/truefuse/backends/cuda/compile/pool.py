"""The processes that run Triton. They linger briefly after a build, because builds often come in runs."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from truefuse.engine.cpu.cores import unbound, usable_cores

_LINGER_SECONDS, _AHEAD_SECONDS = 10, 30
_MOST_WORKERS = 32
_JOBS_PER_WORKER = 3
"""Starting a worker costs about as much as compiling this many kernels."""

Message = dict[str, Any]


class _Worker:
    def __init__(self) -> None:
        self.folder = tempfile.TemporaryDirectory(prefix="truefuse-", ignore_cleanup_errors=True)
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), self.folder.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"},
            process_group=0,
        )

    def ask(self, job: Message) -> Message:
        assert self.process.stdin is not None and self.process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(job), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        return json.loads(line) if line else {"error": f"the Triton compiler died with status {self.process.wait()}"}

    def kill(self) -> None:
        """Also ends the assembler that it may be running."""
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.process.communicate()
        self.folder.cleanup()


class _Idle:
    """The workers that this process keeps between builds."""

    def __init__(self) -> None:
        self.owner, self.lock = os.getpid(), threading.Lock()
        self.workers: list[_Worker] = []
        self.timer: threading.Timer | None = None

    def take(self) -> list[_Worker]:
        if self.owner != os.getpid():
            return []
        with self.lock:
            taken, self.workers = self.workers, []
            if self.timer:
                self.timer.cancel()
        return taken

    def keep(self, workers: Sequence[_Worker], seconds: float = _LINGER_SECONDS) -> None:
        if self.owner != os.getpid():
            self.owner, self.lock, self.workers = os.getpid(), threading.Lock(), []
        with self.lock:
            self.workers += workers
            self.timer = threading.Timer(seconds, self.close)
            self.timer.daemon = True
            self.timer.start()

    def close(self) -> None:
        for worker in self.take():
            worker.close()


_idle = _Idle()
atexit.register(_idle.close)


def start_ahead(jobs: int) -> None:
    """Starts workers for about so many jobs to come, on the cores that the caller leaves idle."""
    workers = _idle.take()
    try:
        with unbound():
            while len(workers) < min(usable_cores() - 1, _MOST_WORKERS, jobs // _JOBS_PER_WORKER):
                workers.append(_Worker())
    finally:
        _idle.keep(workers, _AHEAD_SECONDS)


def run_all(jobs: Iterable[Message]) -> Generator[tuple[int, Message], None, None]:
    """Each job's position and reply, as they finish. Any exception, Ctrl-C included, ends every worker.

    The first jobs run while the later ones are still being made.
    """
    workers, stopped = _idle.take(), threading.Event()
    free, ready = list(workers), len(workers)
    turns = threading.Semaphore(ready)

    def run(job: Message) -> Message:
        with turns:
            try:
                worker = free.pop()
            except IndexError:
                with unbound():
                    workers.append(worker := _Worker())
            if stopped.is_set():
                worker.kill()
            reply = worker.ask(job)
            if worker.process.poll() is None:
                free.append(worker)
            return reply

    threads, positions = ThreadPoolExecutor(min(usable_cores(), _MOST_WORKERS)), {}
    try:
        for position, job in enumerate(jobs):
            if position % _JOBS_PER_WORKER == 0 and position // _JOBS_PER_WORKER >= ready:
                turns.release()
            positions[threads.submit(run, job)] = position
        yield from ((positions[done], done.result()) for done in as_completed(positions))
    except BaseException:
        stopped.set()
        for worker in list(workers):
            worker.kill()
        raise
    finally:
        threads.shutdown(cancel_futures=True)
        kept = [] if stopped.is_set() else free
        _idle.keep(kept)
        for worker in set(workers).difference(kept):
            worker.close()
