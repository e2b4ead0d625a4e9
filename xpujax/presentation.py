"""What the chip says of itself: to `pltpu.get_tpu_info` always, and under `present_as` to all who ask.

Importing this module is what makes it answer.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from xpujax.jax_private import identity
from xpujax.runtime.machine.chip import Chip
from xpujax.runtime.options import current_options

_KINDS = {"v4": "TPU v4", "v5e": "TPU v5 lite"}  # by a part of the chip's name
_OTHER_KIND = "TPU v5p"

_is_for_chip = ContextVar("xpujax_is_for_chip", default=False)
_in_cache_keys = jax.make_user_context(None)
_first_asked: Chip | None = None


def trace_key() -> Hashable:
    """What a trace may have been told. Until a second chip is asked about, all traces are alike."""
    options = current_options()
    is_told_apart = options.present_as or (_first_asked and _first_asked != options.chip)
    return (options.present_as, options.chip) if is_told_apart else None


@contextlib.contextmanager
def answering() -> Iterator[None]:
    """For code that is meant for the chip, whatever JAX's own device is."""
    token = _is_for_chip.set(True)
    try:
        with _in_cache_keys(trace_key()):
            yield
    finally:
        _is_for_chip.reset(token)
        identity.forget_tpu_info()


def _is_asked_of_chip() -> bool:
    return _is_for_chip.get() or identity.default_platform() == "xpu" or bool(current_options().present_as)


def _asked_chip() -> Chip:
    global _first_asked
    chip = current_options().chip
    _first_asked = _first_asked or chip
    return chip


def _kind(chip: Chip) -> str:
    return next((kind for part, kind in _KINDS.items() if part in chip.name.lower()), _OTHER_KIND)


def _presented_kind() -> str | None:
    options = current_options()
    return _kind(options.chip) if options.present_as else None


def _attribute(name: str, device: Any) -> Any:
    if name == "num_cores":
        return _asked_chip().matrix_units if _is_asked_of_chip() else None
    options = current_options()
    if not options.present_as:
        return None
    if name == "coords":
        count, torus = device.client.device_count(), options.chip.links.torus
        shape = torus.part(count).shape if torus else (count,)
        place = np.unravel_index(device.id % math.prod(shape), shape)
        return [*map(int, place), 0, 0][:3]
    return {"platform": "tpu", "device_kind": _kind(options.chip), "core_on_chip": 0}[name]


def _figures() -> dict[str, Any]:
    """A matrix unit is a tensor core, and JAX states each figure for one core."""
    chip = _asked_chip()
    cores, rates = chip.matrix_units, dict(chip.matrix_rates)
    types = {"bf16": "bf16", "int8": "i8", "fp8": "f8e4m3fn", "int4": "i4"}
    return {
        "kind": _kind(chip),
        "num_cores": cores,
        "mxu_column_size": chip.matrix_edge,
        "vmem_capacity_bytes": chip.matrix_buffer,
        "cmem_capacity_bytes": chip.l3.capacity // cores,
        "hbm_capacity_bytes": chip.main.capacity // cores,
        "mem_bw_bytes_per_second": int(chip.main.bandwidth // cores),
        **{f"{name}_ops_per_second": int(rates.get(own, 0) // cores) for name, own in types.items()},
        "sparse_core": None,
    }


identity.answer_for_devices(_attribute)
answer_for_kinds = identity.answer_for_pallas(_presented_kind, _is_asked_of_chip, _figures)
