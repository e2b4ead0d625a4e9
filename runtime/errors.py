"""The base of xpujax's errors, and those that several of its parts raise."""

from typing import Never


class XpuError(Exception):
    """Base of all xpujax errors."""


class CompileError(XpuError):
    """The program cannot be compiled for the chip."""

    # In bytes, if the cause is a kernel that overflows one of the chip's scratchpads.
    needed = capacity = 0


class OutOfMemoryError(XpuError):
    """The program needs more memory than the chip has."""

    def __init__(self, message: str, needed: int = 0, capacity: int = 0) -> None:
        super().__init__(message)
        self.needed = needed
        self.capacity = capacity


class SanitizerError(XpuError):
    """A kernel did something that on hardware would hang or give a wrong number."""


class FormatError(XpuError):
    """A file is damaged or is not of the expected format."""


class OptionError(XpuError, ValueError):
    """An option or an environment variable has a value that cannot be used."""


class VerifyError(XpuError):
    """A pass produced invalid IR: a bug in xpujax, not in the user's program."""


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise VerifyError(problem)


def unknown(construct: Never) -> VerifyError:
    """Ends a match over a closed union, so that mypy names the cases that it lacks."""
    return VerifyError(f"{type(construct).__name__} is not part of the IR at this stage")
