"""Test names as they stand in summaries and disable lists: pytest's ids, percent-encoded.

Monitors split a line at `-`, spaces and parentheses, and comments begin with `#`, so a name has none.
"""

from __future__ import annotations

from urllib.parse import quote, unquote

# Stands for a failure that belongs to no test. No test has this id.
SESSION = "pytest.session"


def name_of(test_id: str) -> str:
    return quote(test_id, safe="/:[],@", errors="surrogateescape").replace("-", "%2D")


def id_of(name: str) -> str:
    return unquote(name, errors="surrogateescape")
