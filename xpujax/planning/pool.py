"""Runs orders on all cores, in processes that may crash without harm.

Workers are new interpreters. A fork of a process that has used JAX can hang on the locks of threads that it
lacks, and `multiprocessing` would run the user's script again in each.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Generator
from multiprocessing.connection import Pipe, wait
from typing import NamedTuple

from xpujax.planning import worker
from xpujax.planning.outcome import CandidateError, Job, Outcome
from xpujax.planning.worker import Order, Reply
from xpujax.runtime.errors import XpuError
from xpujax.runtime.options import current_options

_ORDERS_PER_PROCESS = 100  # a process's caches only grow
_OUTPUT_BYTES = 2000  # kept of what a process that died had printed last
_START = """
import sys
sys.path[:] = sys.argv[2:]
from multiprocessing.connection import Connection
from xpujax.planning.worker import serve
connection = Connection(int(sys.argv[1]))
del sys.argv[1:]
serve(connection)
"""


class Task(NamedTuple):
    number: int
    environment: dict[str, str]
    order: Order


class _Worker:
    def __init__(self, job: bytes, environment: dict[str, str]) -> None:
        self.environment, self.orders, self._job = environment, 0, job
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            # In a session of its own, it does not get the terminal's Ctrl-C, and its children end with it.
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env=os.environ | environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start(self, task: Task) -> None:
        self.task, self._output_start = task, os.fstat(self._output.fileno()).st_size
        with contextlib.suppress(ConnectionError):  # `reply` finds out why
            if not self.orders:
                self.connection.send_bytes(self._job)
            self.connection.send(task.order)
        self.orders += 1

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def reply(self) -> Reply:
        try:
            # A child of a worker that died may still hold the connection open.
            reply = self.connection.recv() if self.connection.poll() else None
        except (EOFError, OSError):
            reply = None
        if isinstance(reply, Exception):
            raise reply
        return reply or Reply(Outcome(error=self._cause_of_death()), {})

    def _cause_of_death(self) -> Exception:
        status = self._process.wait()
        how = f"exited with status {status}" if status >= 0 else f"died ({signal.strsignal(-status)})"
        error = CandidateError(f"its process {how}")
        self._output.seek(max(self._output_start, self._output.seek(0, os.SEEK_END) - _OUTPUT_BYTES))
        if printed := self._output.read().decode(errors="replace").strip():
            error.add_note(printed)
        return error

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.connection.close()
        self._output.close()


def replies(
    job: Job, pickled_job: bytes, draw: Callable[[int | None], Task | None]
) -> Generator[tuple[int, Reply]]:
    """Each task's number and reply, as they come.

    A task is drawn only when a core is free for it. `draw` is told the number of that core's last, if any.
    """
    if worker.is_serving:  # each worker that imported such a module would start more
        raise XpuError('a search cannot start inside another; put it under `if __name__ == "__main__":`')
    # For each core that waits: its last task, and its worker if that can go on.
    free: list[tuple[int | None, _Worker | None]] = [(None, None)] * current_options().threads
    busy: list[_Worker] = []
    try:
        while True:
            while free and (task := draw(free[-1][0])):
                own = free.pop()[1]
                if own and (own.environment != task.environment or own.has_ended()):
                    own.close()
                    own = None
                busy.append(own or _Worker(pickled_job, task.environment))
                busy[-1].start(task)
            if not busy:
                return
            ready = wait([each.connection for each in busy], timeout=1)
            for done in [each for each in busy if each.connection in ready or each.has_ended()]:
                reply = done.reply()
                busy.remove(done)
                if is_spent := job.needs_fresh_process or done.orders == _ORDERS_PER_PROCESS:
                    done.close()
                free.append((done.task.number, None if is_spent else done))
                yield done.task.number, reply
    finally:
        for each in busy + [own for _, own in free if own]:
            each.close()
