"""Keeps object code, compiled programs and the rows of searches, on disk from one process to the next.

An entry appears whole or not at all, and carries a checksum of its key and contents, so processes need
no lock and a damaged entry is only a miss. A folder that cannot be used costs time and nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite

from xpujax.runtime.native.host import Host
from xpujax.runtime.options import current_options

MOST_BYTES = 256 << 20
_MOST_ENTRIES = 16_384  # each process that writes one looks through them all
SUFFIX = ".xpucode"
_CHECKSUM_BYTES = 32
_written: dict[Path, int] = {}  # by this process, since it last trimmed each folder


@functools.cache
def version_of(package: Path) -> str:
    """A package's own source stands for its version, so that an edited checkout never meets old entries."""
    digest = hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.ll")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def version() -> str:
    return f"{llvmlite.__version__} {version_of(Path(__file__).parents[1])}"


def is_on() -> bool:
    return _folder() is not None


def _folder() -> Path | None:
    chosen = current_options().cache_dir
    if chosen is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "xpujax")
    return None if chosen.lower() in ("off", "0", "false", "no") else Path(chosen)


def code_name(name: str, target: Host) -> str:
    return f"{version()} {target} {name}"


def cached(name: str, target: Host, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, for a `name` that says all about it."""
    full_name = code_name(name, target)
    contents = load(full_name)
    if contents is None:
        save(full_name, contents := make())
    return contents


def load(name: str) -> bytes | None:
    folder, key = _folder(), _key(name)
    if folder is None:
        return None
    path = folder / f"{key}{SUFFIX}"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        contents = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == _checksum(key, contents):
            with contextlib.suppress(OSError):
                os.utime(path)
            return contents
    return None


def save(name: str, contents: bytes) -> None:
    folder, key = _folder(), _key(name)
    if folder is not None and len(contents) <= MOST_BYTES // 4:
        with contextlib.suppress(OSError):
            _store(folder / f"{key}{SUFFIX}", _checksum(key, contents) + contents)


def _key(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _store(path: Path, entry: bytes) -> None:
    folder = path.parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # With the suffix, what a killed process leaves half written is trimmed like any other entry.
    with tempfile.NamedTemporaryFile(dir=folder, suffix=SUFFIX, delete=False) as file:
        file.write(entry)
    os.replace(file.name, path)
    _written[folder] = _written.get(folder, MOST_BYTES) + len(entry)
    if _written[folder] > MOST_BYTES // 16:
        _written[folder] = 0
        _trim(folder)


def _trim(folder: Path) -> None:
    """Drops the entries used longest ago, leaving room for what is written before the next trim."""
    entries = []
    for entry in os.scandir(folder):
        if entry.name.endswith(SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    room = MOST_BYTES * 3 // 4
    for _, size, path in sorted(entries, reverse=True):
        room -= max(size, MOST_BYTES // _MOST_ENTRIES)
        if room < 0:
            Path(path).unlink(missing_ok=True)
