"""`xpujax.options`: the runtime's options, and what JAX is told while they hold."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from xpujax.runtime import options as runtime


@contextlib.contextmanager
def options(**changes: Any) -> Iterator[runtime.Options]:
    """Overrides options for the calls made inside, in this thread or task."""
    with runtime.options(**changes) as inside, contextlib.ExitStack() as stack:
        # JAX reads its variables as it is imported, so that is left to the user if it can be.
        if inside.present_as or "jax" in sys.modules:
            from xpujax.presentation import answering

            stack.enter_context(answering())
        yield inside
