"""Keeps Python's cycle collector from walking, again and again, what a compile makes and keeps."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_WORTH_SKIPPING = 20_000  # objects; fewer are walked in a few milliseconds
_FROZEN_BY_PYTHON = 1_000  # 3.12 freezes a few hundred objects itself; more are the user's, and stay frozen
_MOST_UNSEEN = 3_000_000  # objects, or some hundreds of megabytes

_unseen = 0  # the objects that have become old without the collector knowing


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Many objects made inside go straight to the oldest generation, which saves two walks over them.

    The collector does not count those towards its next full collection, so that is started from here.
    """
    global _unseen
    if not gc.isenabled():
        yield
        return
    if _unseen > _MOST_UNSEEN:
        _unseen = 0
        gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if (made := gc.get_count()[0]) > _WORTH_SKIPPING and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            _unseen += made
            gc.freeze()
            gc.unfreeze()
        gc.enable()
