"""A process that tries candidates for its parent, one at a time."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import signal
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from xpujax.planning.outcome import Attempt, CandidateError, Cutoffs, Job, Outcome, outcome_of, portable
from xpujax.planning.pickling import unpickled
from xpujax.planning.row_cache import FilesRead, Stamps
from xpujax.runtime.errors import XpuError

_YOUNG_OBJECTS = 20_000  # between collections; at Python's 700, tracing a model starts hundreds of them

is_serving = False


class Order(NamedTuple):
    choice: bytes
    cutoffs: Cutoffs = Cutoffs()
    call: tuple[str, tuple[Any, ...], dict[str, Any]] | None = None  # of a method of the candidate's report


class Reply(NamedTuple):
    outcome: Outcome
    stamps: Stamps
    returned: Any = None  # by the order's call


def serve(connection: Connection) -> None:
    """Takes the job, then orders. It answers each with a `Reply`, or with an error that ends the search."""
    global is_serving
    is_serving = True
    faulthandler.enable()
    gc.set_threshold(_YOUNG_OBJECTS)
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    files = FilesRead()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        data, order = connection.recv_bytes(), connection.recv()
        try:
            job: Job = unpickled(data)
            job.prepare()
        except (Exception, SystemExit) as error:
            connection.send(portable(error))
        else:
            while True:
                connection.send(_answer(job, order, files))
                order = connection.recv()
    os._exit(0)  # without waiting for the threads that a script has left


def _end_with_parent(parent: int) -> None:
    """A parent that was killed could not end this process, and a script might run for hours."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _answer(job: Job, order: Order, files: FilesRead) -> Reply:
    try:
        attempt = job.attempt(unpickled(order.choice), order.cutoffs)
        outcome = outcome_of(attempt)
    except (Exception, SystemExit) as error:
        outcome = outcome_of(attempt := Attempt(error=error))
    if order.call is None or attempt.report is None:
        return Reply(outcome, files.stamps())
    name, args, kwargs = order.call
    try:
        return Reply(outcome, {}, getattr(attempt.report, name)(*args, **kwargs))
    except Exception as error:
        return Reply(Outcome(error=error if isinstance(error, XpuError) else CandidateError(repr(error))), {})
