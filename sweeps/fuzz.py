"""Compiles seeded random PyTorch programs and compares each engine with eager.

    python -m sweeps.fuzz --count 5000 --jobs 2
    python -m sweeps.fuzz --device triton --seconds 600

Verification and fallback are off, so neither can hide a fault. Each failure is shrunk, and written as a script that
fails in the same way. Pin it in tests/fuzz/test_fuzz.py once it is fixed.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gc
import logging
import math
import multiprocessing
import multiprocessing.connection
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

from sweeps.fuzzing.check import DEVICES, Mismatch, Untraceable, check
from sweeps.fuzzing.draft import FLOATS
from sweeps.fuzzing.program import Program
from sweeps.fuzzing.shrink import shrink
from sweeps.fuzzing.steps import generate

_PATIENCE = 600
"""Seconds after which a worker that has said nothing is taken to hang."""
_SHRUNK_OF_A_KIND = 2

_SCRIPT = '''"""{message}"""

from sweeps.fuzzing.check import check
from sweeps.fuzzing.program import Program

PROGRAM = """
{program}
"""

if __name__ == "__main__":
    check(Program.parse(PROGRAM), "{device}", variant={seed})
'''


def program_for(seed: int, device: str) -> Program:
    if device == "triton":
        # The interpreter is slow, and its bfloat16 is wrong.
        return generate(seed, 3000, [name for name in FLOATS if name != "bfloat16"])
    return generate(seed)


def outcome(program: Program, device: str, seed: int) -> tuple[str, str]:
    """The kind of result, "passed", "skipped" or else one that equal faults share, and a message."""
    try:
        check(program, device, seed)
    except Untraceable as error:
        return "skipped", str(error)
    except Mismatch as error:
        return f"wrong {error.aspect}", str(error)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = re.sub(r"\d+", "", str(error).partition("cause: ")[2][:30])
        return f"{type(error).__name__} in {Path(frame.filename).name}:{frame.name} {cause}".strip(), str(error)[:600]
    return "passed", ""


def work(pipe: Any, device: str, may_shrink: bool) -> None:
    """Answers each seed with what came of it. It says what it is about to run, in case that ends the process."""
    seen: collections.Counter[str] = collections.Counter()

    def attempt(program: Program, seed: int) -> tuple[str, str]:
        pipe.send(("running", "", program))
        return outcome(program, device, seed)

    for seed in iter(pipe.recv, None):
        kind, message = attempt(program := program_for(seed, device), seed)
        seen[kind] += 1
        if (
            may_shrink
            and kind not in ("passed", "skipped")
            and (seen[kind] <= _SHRUNK_OF_A_KIND or kind == "wrong values")
        ):
            program = shrink(program, lambda smaller, seed=seed, kind=kind: attempt(smaller, seed)[0] == kind)
            message = attempt(program, seed)[1]
        pipe.send((kind, message, program))


class Worker:
    def __init__(self, options: argparse.Namespace) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        arguments = (theirs, options.device, not options.no_shrink)
        self.process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
        self.process.start()
        # A group of its own, so that stopping it also stops Triton's compilers or its interpreter.
        os.setpgid(self.process.pid, 0)
        theirs.close()

    def give(self, seed: int) -> None:
        self.seed, self.program, self.heard = seed, None, time.monotonic()
        self.pipe.send(seed)

    def result(self) -> tuple[str, str] | None:
        """The kind of result and its message, once there is one."""
        try:
            while self.pipe.poll():
                (kind, message, self.program), self.heard = self.pipe.recv(), time.monotonic()
                if kind != "running":
                    return kind, message
        except (EOFError, ConnectionError):
            self.process.join()
            return "crash", f"the process ended with {self.process.exitcode}"
        if time.monotonic() - self.heard > _PATIENCE:
            self.stop()
            return "hang", f"no result in {_PATIENCE} s"
        return None

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()


def sweep(options: argparse.Namespace) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    seeds, deadline = iter(range(options.seed, options.seed + options.count)), time.monotonic() + options.seconds
    workers = []
    for seed in (seed for _, seed in zip(range(options.jobs), seeds)):
        workers.append(Worker(options))
        workers[-1].give(seed)
    try:
        while workers and time.monotonic() < deadline:
            multiprocessing.connection.wait([worker.pipe for worker in workers], timeout=1)
            for worker, result in [(worker, result) for worker in workers if (result := worker.result())]:
                counts[result[0]] += 1
                if result[0] not in ("passed", "skipped"):
                    _report(worker, *result, options)
                if counts.total() % 100 == 0:
                    print(f"{counts.total()} programs: {dict(counts)}", flush=True)
                workers.remove(worker)
                seed = next(seeds, None)
                # A fault on a GPU leaves its process unable to use it.
                if seed is None or not worker.process.is_alive() or (options.device == "cuda" and "Error" in result[0]):
                    worker.stop()
                if seed is not None:
                    workers.append(worker if worker.process.is_alive() else Worker(options))
                    workers[-1].give(seed)
    except (KeyboardInterrupt, SystemExit):
        pass
    finally:
        for worker in workers:
            worker.stop()
    return counts


def _report(worker: Worker, kind: str, message: str, options: argparse.Namespace) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / f"{options.device}_{worker.seed}.py"
    message = message.replace("\\", "/").replace('"', "'")
    path.write_text(_SCRIPT.format(message=message, program=worker.program, device=options.device, seed=worker.seed))
    print(f"--- {path}: {kind}\n{message}\n{worker.program}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=DEVICES, default="cpu", help="triton and numpy are interpreters")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; the others follow on")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="the folder for failing scripts")
    parser.add_argument("--no-shrink", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    # As an exit, so that the workers are stopped and the totals are printed.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if options.device == "triton":
        # The interpreter's process imports this module, and with it Triton, before it can set this itself.
        os.environ["TRITON_INTERPRET"] = "1"
    # The collector would otherwise walk all of PyTorch again and again, in every worker.
    gc.freeze()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("TRUEFUSE_CACHE_DIR", cache)
        counts = sweep(options)
    print(f"{counts.total()} programs on {options.device} in {time.monotonic() - started:.0f} s")
    for kind, count in counts.most_common():
        print(f"{count:6} {kind}")
    return int(bool(counts.keys() - {"passed", "skipped"}))


if __name__ == "__main__":
    sys.exit(main())
