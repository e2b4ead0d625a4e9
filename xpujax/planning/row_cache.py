"""Keeps each candidate's outcome for as long as nothing that went into it has changed.

The key covers the pickled job and choice, the environment and the working folder. The entry lists every file
that the worker had imported or read, xpujax's and JAX's among them, and is a miss once one of them differs.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import pickle
import site
import sys
import zlib
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from xpujax.planning.outcome import CandidateError, Outcome
from xpujax.runtime.native import cache

Stamps: TypeAlias = dict[str, Hashable]

_SHELL_VARIABLES = ("_", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST", "XPUJAX_THREADS")
_NOT_FILES = ("/proc/", "/sys/", "/dev/")


def _stamp(path: str) -> Hashable:
    """No edit leaves a file's change time as it was, even one that puts back its modification time."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class FilesRead:
    """Watches what this process reads. A file is stamped as it is opened, so a later edit shows."""

    def __init__(self) -> None:
        self._stamps: Stamps = {}
        self._written: set[str] = set()
        for folder in site.getsitepackages():  # installing a package changes it
            self._note(folder)
        self._note_modules()
        sys.addaudithook(self._audit)

    def stamps(self) -> Stamps:
        self._note_modules()
        # What was there and is gone again was a temporary file of native code's.
        return {path: x for path, x in list(self._stamps.items()) if x is None or os.path.exists(path)}

    def _note_modules(self) -> None:
        for module in list(sys.modules.values()):
            with contextlib.suppress(AttributeError, TypeError):  # going by `getattr` would load lazy modules
                self._note(object.__getattribute__(module, "__dict__").get("__file__"))

    def _note(self, name: str) -> None:
        path = os.path.abspath(name)
        if path not in self._stamps and path not in self._written and not path.startswith(_NOT_FILES):
            self._stamps[path] = _stamp(path)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or isinstance(arguments[0], int):
            return
        path, caller = os.fsdecode(arguments[0] or "."), sys._getframe().f_back
        reader = caller.f_globals.get("__name__", "") if caller else ""
        if reader == cache.__name__ or path.endswith(cache.SUFFIX):
            return
        if event != "open":
            # Imports list every folder on the path, including the one that the results are written to.
            if "importlib" not in reader and not path.endswith("__pycache__"):
                self._note(path)
        elif arguments[2] & os.O_TRUNC or arguments[2] & os.O_EXCL or arguments[2] & os.O_WRONLY:
            self._written.add(os.path.abspath(path))
        elif path.endswith(".pyc"):
            with contextlib.suppress(ValueError):
                path = importlib.util.source_from_cache(path)
            self._note(path)
        elif reader != "tokenize":  # source that is only shown
            self._note(path)


class RowCache:
    def __init__(self, job_digest: str) -> None:
        self._job_digest = job_digest
        self._stamp = functools.cache(_stamp)  # rows share nearly all their files

    def key(self, choice_digest: str, variables: Mapping[str, str]) -> str:
        environment = sorted(x for x in {**os.environ, **variables}.items() if x[0] not in _SHELL_VARIABLES)
        parts = self._job_digest, choice_digest, environment, os.getcwd(), sys.executable, sys.path
        return f"row {hashlib.sha256(ascii(parts).encode()).hexdigest()}"

    def load(self, key: str) -> Outcome | None:
        if (entry := cache.load(key)) is None:
            return None
        # The outcome is unpickled last, since the xpujax that wrote it may have had other classes.
        stamps, outcome = pickle.loads(zlib.decompress(entry))
        is_current = all(self._stamp(path) == stamp for path, stamp in stamps.items())
        return pickle.loads(outcome) if is_current else None

    def save(self, key: str, outcome: Outcome, stamps: Stamps) -> None:
        if not isinstance(outcome.error, CandidateError):
            cache.save(key, zlib.compress(pickle.dumps((stamps, pickle.dumps(outcome))), 1))
