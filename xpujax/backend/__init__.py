"""The JAX backend, for `JAX_PLATFORMS=xpu`.

Every JAX program imports this module and calls `initialize`, so it loads nothing unless it is asked for.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    import jax.stages

    from xpujax.frontend.stages import Lowered

__all__ = ["lowered"]

PLATFORM = "xpu"
_OLDEST_JAX, _NEWEST_JAX = (0, 10, 2), (0, 12)


def lowered(compiled: jax.stages.Compiled) -> Lowered:
    """Our stages and report for what `jax.jit(f).lower(...).compile()` gave, under the current options."""
    from xpujax.backend.executable import BY_FINGERPRINT
    from xpujax.runtime.options import current_options

    executable = BY_FINGERPRINT.get(getattr(compiled.runtime_executable(), "fingerprint", b""))
    if executable is None:
        raise ValueError("this program was not compiled for the XPU; set JAX_PLATFORMS=xpu")
    return executable.lowered(current_options())


def initialize() -> None:
    """Called by the plugin discovery of JAX, just before it starts its backends."""
    import jax

    if os.environ.get("XPUJAX_PRESENT_AS", "").strip().lower() == "tpu":  # a library may be asking right now
        from xpujax.presentation import answer_for_kinds

        answer_for_kinds(["cpu"])
    listed = [name.strip().lower() for name in (jax.config.jax_platforms or "").split(",") if name.strip()]
    if PLATFORM not in [*listed, jax.config.read("jax_platform_name")]:
        return
    from xpujax import jax_private

    jax_private.register_backend(PLATFORM, _start)
    if listed:  # JAX hands a callback its arguments as CPU arrays
        jax.config.update("jax_platforms", ",".join(dict.fromkeys([*listed, "cpu"])))


def _start() -> object:
    _check_versions()
    from xpujax.backend.client import connect

    return connect()


def _check_versions() -> None:
    """A jaxlib that needs an entry that we lack aborts the process, so untested ones are refused."""
    import jax.version
    import jaxlib.version

    oldest, newest = (".".join(map(str, version)) for version in (_OLDEST_JAX, _NEWEST_JAX))
    for name, module in (("jax", jax.version), ("jaxlib", jaxlib.version)):
        version = module.__version_info__
        if version < _OLDEST_JAX or version[:2] > _NEWEST_JAX:
            raise RuntimeError(
                f"xpujax's backend is tested with {name} {oldest} to {newest}.x, but this is "
                f"{name} {module.__version__}. Install a version in that range, or a newer xpujax."
            )
