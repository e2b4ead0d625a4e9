"""The JAX backend."""


def initialize() -> None:
    """Called by the plugin discovery of JAX."""
