"""Runs build jobs in other processes, since LLVM holds one global lock and aborts on what it cannot compile.

The workers are fresh interpreters that read pickles from a pipe. `multiprocessing` would either fork a
process that has threads, or import the user's main module again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...hlo.errors import DeviceError, Error
from .jobs import Binary, Job
from .tools import last_words, triton_folder

#: Each worker loads LLVM and Triton, which takes about a second and some hundreds of megabytes.
_MAX_WORKERS = 8
_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1])"


def serve(folder: str) -> None:
    """A worker's life: it answers each job with a Binary or an Error, until its input ends."""
    tempfile.tempdir = folder
    with open(sys.stdin.fileno(), "rb") as jobs, open(os.dup(sys.stdout.fileno()), "wb") as answers:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What the compilers print goes to the log.
        while jobs.peek(1):
            job: Job = pickle.load(jobs)
            try:
                answer = job.run()
            except Error as error:
                answer = error
            except Exception as error:
                answer = DeviceError(f"{type(error).__name__}: {last_words(str(error))}")
            pickle.dump(answer, answers)
            answers.flush()


class _Worker:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._log = folder / "log"
        command = [sys.executable, "-c", _START, folder, *map(str, sys.path)]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        assert self._process.stdin and self._process.stdout
        self._jobs, self.answers = self._process.stdin, self._process.stdout

    def send(self, number: int, job: Job) -> None:
        self.number, self._job = number, job
        with contextlib.suppress(BrokenPipeError):  # `receive` reports a worker that has died.
            pickle.dump(job, self._jobs)
            self._jobs.flush()

    def receive(self) -> Binary:
        try:
            answer = pickle.load(self.answers)
        except (EOFError, pickle.UnpicklingError):
            self._process.kill()
            status, log = self._process.wait(), self._log.read_text(errors="replace")
            answer = DeviceError(f"the compiler's process ended with status {status}: {last_words(log)}")
        if isinstance(answer, Error):
            what = f"cannot build {self._job.symbol} for {self._job.platform.name}"
            raise type(answer)(f"{what}: {answer.message}", hint=answer.hint) from None
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.answers.close()
        with contextlib.suppress(BrokenPipeError):
            self._jobs.close()


def run_jobs(jobs: Sequence[Job], processes: int) -> list[Binary]:
    """Each job's binary. Jobs start in order, so the slow ones should come first."""
    triton_folder()
    waiting, binaries = list(enumerate(jobs))[::-1], dict[int, Binary]()
    try:
        with contextlib.ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory(prefix="hlofuse-", ignore_cleanup_errors=True)
            folder, busy = stack.enter_context(scratch), stack.enter_context(selectors.DefaultSelector())
            workers = [
                stack.enter_context(contextlib.closing(_Worker(Path(folder, str(k)))))
                for k in range(min(processes, len(jobs), _MAX_WORKERS))
            ]
            for worker in workers:
                worker.send(*waiting.pop())
                busy.register(worker.answers, selectors.EVENT_READ, worker)
            while busy.get_map():
                for key, _ in busy.select():
                    worker = key.data
                    binaries[worker.number] = worker.receive()
                    if waiting:
                        worker.send(*waiting.pop())
                    else:
                        busy.unregister(worker.answers)
    except OSError as error:
        raise DeviceError(f"cannot run the processes that build GPU kernels: {error}") from None
    return [binaries[number] for number in range(len(jobs))]
