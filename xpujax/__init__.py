"""Compile JAX programs for a virtual XPU and simulate them at native speed.

Outside a skip-run, importing this loads nothing else: JAX and pytest import it in programs that never use it.
"""

import importlib
import os

__version__ = "0.1.0"

# In a checkout, `lowering` and `runtime` lie beside this package instead of inside it.
if not os.path.isdir(os.path.join(__path__[0], "runtime")):
    __path__.append(os.path.dirname(__path__[0]))

# A script may clear out its old checkpoints before it makes a call.
if os.environ.get("XPUSIM_SKIP_RUN"):
    importlib.import_module("xpujax.runtime.options").guard_files_if_options_are_valid()

_HOMES = {
    "jit": "xpujax.frontend.jitted",
    "from_stablehlo": "xpujax.frontend.stages",
    "assume": "xpujax.frontend.assume",
    "rewrite": "xpujax.frontend.rewrites",
    "options": "xpujax.settings",
    "set_debug_level": "xpujax.runtime.options",
    "get_debug_level": "xpujax.runtime.options",
    "profile": "xpujax.frontend.report",
    "compare": "xpujax.comparison",
    "search": "xpujax.planning.functions",
    "meshes": "xpujax.planning.choices",
    "XpuError": "xpujax.runtime.errors",
    "CompileError": "xpujax.runtime.errors",
    "OutOfMemoryError": "xpujax.runtime.errors",
    "SanitizerError": "xpujax.runtime.errors",
    "FormatError": "xpujax.runtime.errors",
}
_SUBMODULES = ("io", "kps", "ops")

__all__ = [
    "CompileError",
    "FormatError",
    "OutOfMemoryError",
    "SanitizerError",
    "XpuError",
    "assume",
    "compare",
    "from_stablehlo",
    "get_debug_level",
    "io",
    "jit",
    "kps",
    "meshes",
    "ops",
    "options",
    "profile",
    "rewrite",
    "search",
    "set_debug_level",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from xpujax import io, kps, ops
    from xpujax.comparison import compare
    from xpujax.frontend.assume import assume
    from xpujax.frontend.jitted import jit
    from xpujax.frontend.report import profile
    from xpujax.frontend.rewrites import rewrite
    from xpujax.frontend.stages import from_stablehlo
    from xpujax.planning.choices import meshes
    from xpujax.planning.functions import search
    from xpujax.runtime.errors import CompileError, FormatError, OutOfMemoryError, SanitizerError, XpuError
    from xpujax.runtime.options import get_debug_level, set_debug_level
    from xpujax.settings import options


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"xpujax.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'xpujax' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
