"""The disable list: one test name per line, with blank lines and `#` comments."""

from __future__ import annotations

import re
from pathlib import Path

from xpujax.ci.names import id_of
from xpujax.runtime.errors import FormatError

_COMMENT = re.compile(r"(^|\s)#.*")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(
            f"{path}: byte {error.start} is not UTF-8; save the disable list as UTF-8"
        ) from None


def parse(text: str) -> dict[str, int]:
    """The ids that a list names, each with its line number."""
    names = (_COMMENT.sub("", line).strip() for line in text.split("\n"))
    return {id_of(name): number for number, name in enumerate(names, 1) if name}
