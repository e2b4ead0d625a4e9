"""Writing a file so that a failure or a kill leaves the old one whole."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` once it is complete and on disk."""
    target = Path(os.path.realpath(path))  # a symbolic link stays one
    if target.exists():
        if not target.is_file():
            raise OSError(errno.EINVAL, "Not a regular file", str(path))
        if not overwrite:
            raise FileExistsError(errno.EEXIST, "File exists and overwrite is False", str(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".xpujax-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        # Unlike a rename, a link fails if the file has appeared in the meantime.
        (os.replace if overwrite else os.link)(draft, target)
    finally:
        draft.unlink(missing_ok=True)
