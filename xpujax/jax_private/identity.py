"""Answers the questions that libraries ask to learn what they run on.

JAX chooses its compiler, its lowering rules and its order of devices by the same attributes, so its own core
goes on getting the truth. Who is asking is told from the call stack.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from jax._src import xla_bridge
from jax._src.pallas.mosaic.tpu_info import is_tpu_device
from jaxlib import xla_client

_tpu_info: Any = sys.modules[is_tpu_device.__module__]  # it has moved
_KIND = "xpujax"  # under which JAX's table of unknown TPUs finds us
_TRUTHFUL = ("jax._src.", "jaxlib.", "xpujax.")
_MESSENGERS = ("default_backend", "get_device_kind", "is_tpu_device")  # JAX's, which pass the answer on

forget_tpu_info = _tpu_info.get_tpu_info.cache_clear


def _is_for_a_library(frame: FrameType) -> bool:
    while frame.f_code.co_name in _MESSENGERS and frame.f_back:
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith(_TRUTHFUL)


def default_platform() -> str:
    """It starts no backend."""
    return "" if xla_bridge._default_backend is None else xla_bridge._default_backend.platform


def answer_for_devices(answer: Callable[[str, Any], Any]) -> None:
    """`answer` gets an attribute's name and one of the default backend's devices. None leaves it as it is."""
    for name in ("platform", "device_kind", "num_cores", "coords", "core_on_chip"):
        _intercept(xla_client.Device, name, answer)
    _intercept(xla_client.Client, "platform", answer)


def _intercept(kind: type, name: str, answer: Callable[[str, Any], Any]) -> None:
    truth = vars(kind).get(name)

    def get(self: Any) -> Any:
        # JAX 0.10 makes a mesh of cores from `num_cores`, which only TPUs have.
        may_differ = name == "num_cores" or _is_for_a_library(sys._getframe(1))
        is_chip = may_differ and getattr(self, "client", self) is xla_bridge._default_backend
        if is_chip and (said := answer(name, self)) is not None:
            return said
        if truth is None:
            raise AttributeError(name)
        return truth.__get__(self, kind)

    setattr(kind, name, property(get))


def answer_for_pallas(
    kind: Callable[[], str | None],
    is_asked_of_chip: Callable[[], bool],
    figures: Callable[[], dict[str, Any]],
) -> Callable[[Iterable[str]], None]:
    """Has `pltpu.get_tpu_info` give these `figures`, and for the rest those of the `kind` among them.

    An abstract mesh that names a TPU still wins. Gives a way to add devices' own kinds, for a question that
    is under way as the backend starts.
    """
    truth = _tpu_info.get_device_kind

    def get_device_kind() -> str:
        found: str = truth()
        if _tpu_info.chip_version_from_device_kind(found):
            return found
        if sys._getframe(1).f_code.co_name == "get_tpu_info":
            return _KIND if is_asked_of_chip() else found
        return kind() or found

    def info() -> Any:
        own = figures()
        version = _tpu_info.chip_version_from_device_kind(own.pop("kind"))
        return dataclasses.replace(_tpu_info.get_tpu_info_for_chip(version, 1), **own)

    _tpu_info.get_device_kind, _tpu_info.registry[_KIND] = get_device_kind, info
    return lambda kinds: _tpu_info.registry.update(dict.fromkeys(kinds, info))
