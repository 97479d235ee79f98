"""Builds peers side by side, each in a process of its own, and times them one at a time.

While one is timed, every other worker is stopped with SIGSTOP, so neither compilers nor spinning thread pools take
anything from it. The time that a worker spends stopped is left out of its build time.
"""

import argparse
import ast
import contextlib
import fcntl
import json
import math
import multiprocessing.connection
import os
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import names

_CORES = len(os.sched_getaffinity(0))
# Long enough for the kernels that a stopped process had queued to end.
_SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class Task:
    workload: str
    peer: str
    device: str
    threads: int
    tf32: bool
    settings: dict
    folder: Path
    quantize: str | None = None
    quantized_error: float = 0.0
    dtype: str | None = None
    jobs: int = 1

    @staticmethod
    def of(workload, peer, options, threads, folder):
        scheme = options.quantize if peer in names.QUANTIZED_PEERS else None
        how = options.device, threads, options.tf32, dict(options.setting), folder
        error = options.quantized_error if scheme else 0.0
        return Task(workload, peer, *how, scheme, error, options.dtype, options.jobs)

    @property
    def building_threads(self):
        """PyTorch's threads spin, so builds side by side share out the cores. Inductor compiles the count in."""
        is_inductor = self.peer in ("inductor", "max-autotune", "max-autotune-quick", "torchao")
        return self.threads if is_inductor else min(self.threads, max(_CORES // self.jobs, 1))


class WorkerError(Exception):
    """Its argument is a dict for the results."""


class Process:
    """A worker, with a process group and caches of its own."""

    def __init__(self, task):
        self.peer, self.folder = task.peer, task.folder / f"{task.workload}.{task.peer}"
        self.folder.mkdir(exist_ok=True)
        caches = ("TRUEFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        environment = {
            "TORCHINDUCTOR_COMPILE_THREADS": str(min(_CORES, max(4, _CORES // task.jobs))),
            **os.environ,
            **{name: str(self.folder / name.lower()) for name in caches},
            **dict.fromkeys(("OMP_NUM_THREADS", "TRUEFUSE_NUM_THREADS"), str(task.threads)),
            "OPENBLAS_NUM_THREADS": str(task.building_threads),
            "TRUEFUSE_GPU_LOCK": str(task.folder / "gpu.lock"),
        }
        self.connection, theirs = multiprocessing.Pipe()
        with theirs, open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-m", "benchmarks.worker", str(theirs.fileno())],
                cwd=Path(__file__).parent.parent,
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def ask(self, *request, timeout):
        with contextlib.suppress(BrokenPipeError):
            self.connection.send(request)
        return self.answer(timeout)

    def answer(self, timeout=0):
        try:
            if not self.connection.poll(timeout):
                raise WorkerError({"failure": f"no answer within {timeout:.0f} s"})
            reply, failure = self.connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError({"failure": "the worker died"}) from None
        if failure:
            raise WorkerError(failure)
        return reply

    def log(self):
        return (self.folder / "log").read_text(errors="replace")[-3000:]

    def end(self):
        _signal([self], signal.SIGKILL)
        self.process.wait()
        self.connection.close()


class Session:
    """One run. With `reuse`, a worker goes on to its peer's next workload, which suits many small ones."""

    def __init__(self, options, folder, reuse=False):
        self.options, self.folder, self.reuse = options, folder, reuse
        self.results = {"command": shlex.join(["python", *sys.orig_argv[1:]]), "device": options.device, "rows": []}
        self.waiting, self.building, self.built, self.idle, self.pauses = [], {}, {}, [], []
        self.deadline = time.monotonic() + (options.deadline or math.inf)

    def run(self, workloads, peers):
        options = self.options
        threads = options.threads or (_CORES if options.device == "cpu" else max(_CORES // options.jobs, 1))
        self.waiting = [
            Task.of(workload, peer, options, threads, self.folder) for workload in workloads for peer in peers
        ]
        try:
            while (self.waiting or self.building) and time.monotonic() < self.deadline:
                self._start()
                self._collect()
                self._time_what_is_ready()
        finally:
            late = [*((task, None) for task in self.waiting), *((task, p) for p, task in self.building.items())]
            for task, process in late:
                self._record(task, {"failure": "not built before the run ended", "log": process and process.log()})
            for process in (*self.building, *self.idle):
                process.end()
            self.waiting, self.building, self.idle = [], {}, []
            try:
                if time.monotonic() >= self.deadline:
                    self._time_what_is_ready()
            finally:
                for process in (*self.built, *self.idle):
                    process.end()
        return self.results

    def _start(self):
        while self.waiting and len(self.building) < self.options.jobs:
            task = self.waiting.pop(0)
            process = next((idle for idle in self.idle if idle.peer == task.peer), None)
            if process:
                self.idle.remove(process)
            process = process or Process(task)
            self.building[process] = task
            with contextlib.suppress(BrokenPipeError):
                process.connection.send(("build", task))

    def _collect(self):
        ready = multiprocessing.connection.wait([process.connection for process in self.building], timeout=1)
        for process in [process for process in self.building if process.connection in ready]:
            task = self.building.pop(process)
            try:
                row = process.answer()
            except WorkerError as error:
                self._fail(process, task, error)
                continue
            start, end = row.pop("built")
            stopped = sum(max(min(end, until) - max(start, since), 0) for since, until in self.pauses)
            self.built[process] = task, {**row, "build_seconds": end - start - stopped}

    def _time_what_is_ready(self):
        """On a CPU a workload's peers wait for each other, and then take turns, so that drift hits them all alike."""
        unbuilt = {task.workload for task in (*self.waiting, *self.building.values())}
        on_gpu = self.options.device == "cuda"
        group = [process for process, (task, _) in self.built.items() if on_gpu or task.workload not in unbuilt]
        if not group:
            return
        with open(self.folder / "gpu.lock", "a") as lock:
            # A tuner holds this lock while it times kernels, and must not be stopped then.
            while not _try_lock(lock) and self.building:
                if time.monotonic() >= self.deadline:
                    return
                time.sleep(0.01)
            since = time.monotonic()
            try:
                self._take_turns(group, rounds=1 if on_gpu else self.options.rounds)
            finally:
                _signal([*self.building, *self.built, *self.idle], signal.SIGCONT)
                self.pauses.append((since, time.monotonic()))

    def _take_turns(self, group, rounds):
        samples = {process: [] for process in group}
        timeout, least = (20, 10) if self.options.device == "cuda" else (600, 2)
        for turn in range(rounds):
            for process in [process for process in group if process in self.built]:
                _signal({*self.building, *self.built, *self.idle} - {process}, signal.SIGSTOP)
                _signal([process], signal.SIGCONT)
                time.sleep(_SETTLE_SECONDS)
                task, row = self.built[process]
                try:
                    samples[process] += process.ask("time", self.options.seconds, least, timeout=timeout)
                except WorkerError as error:
                    del self.built[process]
                    self._fail(process, task, error, row)
                    continue
                if turn == rounds - 1:
                    self._finish(process, sorted(samples[process]), timeout)

    def _finish(self, process, samples, timeout):
        task, row = self.built[process]
        row.update(seconds=statistics.median(samples), calls=len(samples))
        row.update(p10_seconds=samples[len(samples) // 10], p90_seconds=samples[len(samples) * 9 // 10])
        reusable = self.reuse
        try:
            if "machine" not in self.results:
                self.results["machine"] = process.ask("machine", timeout=timeout)
            if self.options.profile and task.peer.startswith("truefuse"):
                row["profile"] = process.ask("profile", timeout=timeout)
        except WorkerError as error:
            row["warning"], reusable = error.args[0], False
        del self.built[process]
        self._record(task, row)
        if reusable:
            self.idle.append(process)
        else:
            process.end()

    def _fail(self, process, task, error, row=None):
        self._record(task, {**(row or {}), **error.args[0], "log": process.log()})
        process.end()

    def _record(self, task, row):
        self.results["rows"].append({"workload": task.workload, "peer": task.peer, **row})
        if "seconds" in row:
            outcome = f"{row['seconds'] * 1e3:9.3f} ms, built in {row['build_seconds']:.1f} s, error {row['error']:.1e}"
            outcome += "" if row["matches"] else f", WRONG: {row['allowed_error']:.1e} is allowed"
        else:
            outcome = row["failure"].splitlines()[0][:160]
        print(f"{task.workload:<18} {task.peer:<18} {outcome}", file=sys.stderr, flush=True)
        save(self.results, self.options.output)


def save(results, path):
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        (partial := path.with_name(f".{path.name}.partial")).write_text(json.dumps(results, indent=1))
        partial.replace(path)


def parser(description):
    """The flags that every benchmark takes."""
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if shutil.which("nvidia-smi") else "cpu")
    flags.add_argument("-o", "--output", type=Path, help="a JSON file, written again after each result")
    flags.add_argument("--jobs", type=int, default=1, help="builds at a time; build times are comparable only at 1")
    flags.add_argument("--deadline", type=float, help="seconds after which unfinished builds are given up")
    flags.add_argument("--threads", type=int, help="for every peer on the CPU (default: all cores)")
    flags.add_argument("--seconds", type=float, default=0.25, help="how long each turn of timing lasts")
    flags.add_argument("--rounds", type=int, default=5, help="turns for each peer on the CPU")
    flags.add_argument("--no-tf32", dest="tf32", action="store_false", help="true float32 for every peer on a GPU")
    flags.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], help="in place of each workload's own")
    flags.add_argument(
        "--quantize", choices=["int8", "fp8", "int8_weights", "int4_weights"], help="for truefuse and torchao"
    )
    flags.add_argument("--quantized-error", type=float, default=0.5, help="the most that a quantised peer may err")
    flags.add_argument("--profile", action="store_true", help="record the time of each of truefuse's kernels")
    flags.add_argument("--setting", type=_setting, action="append", default=[], help="KEY=VALUE for truefuse.compile")
    flags.add_argument("--caches", type=Path, help="keep caches and logs here (default: every build is cold)")
    return flags


def check_names(flags, device, workloads, peers):
    for name in workloads:
        if name not in (*names.ZOO, *names.EXTRA) and not names.GridSampleRow.parse(name):
            flags.error(f"there is no workload {name!r}; choose from {', '.join((*names.ZOO, *names.EXTRA))}")
    for name in peers:
        if name not in names.PEERS[device]:
            flags.error(f"there is no peer {name!r} on {device}; choose from {', '.join(names.PEERS[device])}")


@contextlib.contextmanager
def cache_folder(options):
    # `timeout` and job schedulers send SIGTERM, which would otherwise leave the workers behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if options.caches:
        options.caches.mkdir(parents=True, exist_ok=True)
        yield options.caches.resolve()
    else:
        with tempfile.TemporaryDirectory(prefix="truefuse-benchmark-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def exit_status(results):
    """Nonzero if truefuse failed or gave a wrong answer anywhere."""
    return int(any(row["peer"].startswith("truefuse") and not is_valid(row) for row in results["rows"]))


def is_valid(row):
    return "seconds" in row and row["matches"]


def _setting(text):
    key, _, value = text.partition("=")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value


def _signal(workers, number):
    """Signals workers and all that they started. Compilers may lead process groups of their own."""
    children = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            _, parent, group = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:3]
            children.setdefault(int(parent), []).append((int(pid), int(group)))
    family = [(worker.process.pid, worker.process.pid) for worker in workers]
    for pid, _ in family:
        family += children.pop(pid, [])
    for group in {group for _, group in family} & {pid for pid, _ in family}:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)


def _try_lock(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
