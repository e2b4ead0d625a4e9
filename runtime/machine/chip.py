"""The description of a chip, read from a TOML file."""

from __future__ import annotations

import difflib
import functools
import math
import os
import tomllib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from xpujax.runtime.errors import FormatError, OptionError
from xpujax.runtime.ir.dtypes import BY_NAME
from xpujax.runtime.ir.scalar_ops import ARITHMETIC
from xpujax.runtime.machine import figures as read
from xpujax.runtime.machine.figures import Figure
from xpujax.runtime.machine.links import Link, Links, Torus
from xpujax.runtime.units import parse_frequency, parse_operation_rate

_T = TypeVar("_T")
_SHIPPED = Path(__file__).with_name("chips")
_MAX_CHIPS = 16_384
_CACHE_SPEEDUP = 1.4  # over global memory, unless the file says
# The share of a peak that is sustained, and how the keys of its peaks begin.
EFFICIENCIES = {"matrix.efficiency": "matrix.rates.", "memory.global.efficiency": "memory.global.bandwidth"}
_DATA_SHEET = (*EFFICIENCIES.values(), "memory.global.capacity")
_USUAL_EFFICIENCY = 0.9
# For the keys that a file may leave out.
_DEFAULTS = {
    "cores.costly_cycles": 8,
    "cores.index_bits": 32,
    "cores.efficiency": 1,
    "matrix.crowded_efficiency": 1,
    "overlap": 1,
    "matrix.startup_seconds": 0,
    "matrix.vector_speed": 1,
    "matrix.vector_overlap": 0,
    "matrix.efficiency": 1,
    "memory.global.efficiency": 1,
    "memory.cache.capacity": 0,
    "links.chips_per_node": 8,
    "links.meeting_seconds": 5e-6,
    "links.reduce_efficiency": 1,
    "links.torus.axes": 0,
    "links.torus.shape": "",
    "links.torus.wrap_multiple": 1,
    "links.inside.bandwidth": 1e11,
    "links.inside.latency_seconds": 2e-6,
    "links.between.bandwidth": 2.5e10,
    "links.between.latency_seconds": 5e-6,
}


@dataclass(frozen=True)
class Memory:
    capacity: int  # bytes
    bandwidth: float  # bytes a second


@dataclass(frozen=True)
class Chip:
    name: str
    generation: int
    clock_hz: float
    launch_seconds: float
    dma_latency_seconds: float
    overlap: float  # the share of time that is saved where transfers and arithmetic run side by side
    host_bandwidth: float
    clusters: int
    cores: int  # in each cluster
    vector_bits: int
    costly_cycles: int  # of a division, a root or a transcendental function; other operations take one
    cycles: tuple[tuple[str, float], ...]  # of the operations that differ from that
    index_bits: int
    core_efficiency: float  # the share of the cycles in which a core does arithmetic on vectors
    matrix_units: int
    matrix_buffer: int  # bytes in each unit
    matrix_edge: int
    matrix_startup_seconds: float  # on top of the launch
    matrix_rates: tuple[tuple[str, float], ...]  # peaks
    matrix_efficiency: float  # the share of them that is sustained
    matrix_crowded_efficiency: float  # the share of that again, with more than two totals in a unit at once
    matrix_vector_speed: float  # a unit's rate of vector work, in clusters
    matrix_vector_overlap: float  # the share of the shorter of that work and the products that is hidden
    float32_mode: str
    local: Memory
    shared: Memory
    l3: Memory
    main: Memory  # global memory
    main_efficiency: float  # the share of its bandwidth that is sustained
    cache: Memory  # in front of global memory; only time sees it
    links: Links
    # All of the above by the file's dotted keys, without units and with their origins.
    figures: Mapping[str, Figure] = field(repr=False)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Every cache of kernels asks for it. It is pickled along, so it leaves out the text."""
        return hash(tuple(sorted(x.value for x in self.figures.values() if isinstance(x.value, int | float))))

    def changed(self, values: Mapping[str, Any]) -> Chip:
        """With other values under some of the file's keys. Origins stay."""
        return _build(
            {**self.figures, **{key: self.figures[key]._replace(value=values[key]) for key in values}}
        )

    @property
    def lanes(self) -> int:
        """The 32-bit elements in one vector."""
        return self.vector_bits // 32

    @functools.cached_property
    def slowest_first(self) -> tuple[str, ...]:
        """The operand types that have a matrix rate."""
        return tuple(sorted(dict(self.matrix_rates), key=self.matrix_rate))

    def cycles_of(self, operation: str, is_costly: bool = True) -> float:
        """For one vector."""
        return dict(self.cycles).get(operation, self.costly_cycles if is_costly else 1)

    def matrix_rate(self, operand_type: str) -> float:
        rates = dict(self.matrix_rates)
        return rates.get(operand_type, rates["other"])


@functools.cache
def shipped_chips() -> tuple[str, ...]:
    """The XPUs, and then the chips to compare them with."""
    names = (path.stem for path in _SHIPPED.glob("*.toml"))
    return tuple(sorted(names, key=lambda name: (not name.startswith("xpu"), name)))


def load_chip(name_or_path: str | os.PathLike[str]) -> Chip:
    """A shipped chip by its name, or the chip in a TOML file."""
    path = _locate(name_or_path)
    return _load_shipped(path) if path.parent == _SHIPPED else _load(path)


def _locate(name_or_path: str | os.PathLike[str]) -> Path:
    text = os.fspath(name_or_path).strip()
    if text.lower() in shipped_chips():
        return _SHIPPED / f"{text.lower()}.toml"
    path = Path(text).expanduser()
    if not path.is_file():
        raise OptionError(f"no chip {text!r}: give {', '.join(shipped_chips())} or the path of a TOML file")
    return path


@functools.cache
def _load_shipped(path: Path) -> Chip:
    return _load(path)


def _load(path: Path) -> Chip:
    try:
        chip = _from_file(path)
    except (ValueError, OSError) as error:
        raise FormatError(f"chip file {path}: {error}") from None
    for key, (value, _, _) in chip.figures.items():
        is_rate = key.endswith(("bandwidth", "_hz")) or key.startswith("matrix.rates.")
        if (is_rate and value < 1e5) or (key.endswith("seconds") and value >= 1):
            taken = f"{value:g} a second" if is_rate else f"{value:g} seconds"
            warnings.warn(f"chip file {path}: {key} is read as {taken}; is its unit missing?", stacklevel=1)
    return chip


def _from_file(path: Path) -> Chip:
    """The file's figures over those of the shipped chip that it names as its `base`, and the defaults."""
    text = path.read_text(encoding="utf-8-sig")
    own, defaults = _figures(text), {key: Figure(value, "assumed") for key, value in _DEFAULTS.items()}
    if "base" not in own:
        return _build(defaults | own)
    base = _SHIPPED / f"{read.choice(*shipped_chips())(own.pop('base').value)}.toml"
    figures = defaults | _figures(base.read_text("utf-8")) | {"name": Figure(path.stem)}
    # A file with its own rate, bandwidth and capacity describes another chip by its data sheet, so it does
    # not inherit that an XPU sustains its peaks. A calibrated file's rates may be sustained ones already.
    is_data_sheet = all(any(key.startswith(x) for key in own) for x in _DATA_SHEET)
    if is_data_sheet and not text.startswith("# Calibrated by xpujax"):
        usual = Figure(_USUAL_EFFICIENCY, "assumed", "a usual share of a data sheet's peak")
        figures |= {key: usual for key in EFFICIENCIES if figures[key].value == 1}
    return _build(figures | own)


def _figures(text: str) -> dict[str, Figure]:
    figures: dict[str, Figure] = {}
    for key, entry in _flatten(tomllib.loads(text)):
        if key in figures:
            raise ValueError(f"{key} is given twice")
        figures[key] = _read(key, read.figure, entry)
    if (given := figures.get("links.torus.shape")) and given.value != "":
        shape = _read("links.torus.shape", read.lengths, given.value)
        figures.setdefault("links.chips_per_node", given._replace(value=math.prod(shape)))
        figures.setdefault("links.torus.axes", given._replace(value=len(shape)))
    return figures


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, entry in table.items():
        dotted = prefix + key.strip().lower()
        is_section = isinstance(entry, dict) and not any(
            name.strip().lower() in Figure._fields for name in entry
        )
        yield from _flatten(entry, dotted + ".") if is_section else [(dotted, entry)]


def _read(key: str, reader: Callable[[Any], _T], value: Any) -> _T:
    try:
        return reader(value)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _build(figures: Mapping[str, Figure]) -> Chip:
    known: dict[str, Figure] = {}

    def take(key: str, reader: Callable[[Any], _T], default: _T | None = None) -> _T:
        if key not in figures and default is None:
            raise ValueError(f'{key} is missing; give it, or start from a shipped chip with base = "xpu2"')
        figure = figures.get(key, Figure(default, "assumed"))
        value = _read(key, reader, figure.value)
        known[key] = figure._replace(value=value)
        return value

    def torus(chips: int) -> Torus | None:
        axes = take("links.torus.axes", lambda value: int(read.choice("0", "1", "2", "3")(value)))
        shape = take("links.torus.shape", lambda value: value and "x".join(map(str, read.lengths(value))))
        wrap_multiple = take("links.torus.wrap_multiple", read.count)
        if not shape:
            return Torus.of(chips, axes, wrap_multiple) if axes else None
        lengths = read.lengths(shape)
        if math.prod(lengths) != chips:
            raise ValueError(
                f"a torus of {shape} has {math.prod(lengths)} chips, but links.chips_per_node is {chips}"
            )
        if len(lengths) != axes:
            raise ValueError(f"a torus of {shape} has {len(lengths)} axes, but links.torus.axes is {axes}")
        return Torus(lengths, wrap_multiple)

    def memory(level: str, size: Callable[[Any], int]) -> Memory:
        return Memory(
            take(f"memory.{level}.capacity", size), take(f"memory.{level}.bandwidth", read.bandwidth)
        )

    def link(where: str) -> Link:
        return Link(
            take(f"links.{where}.bandwidth", read.bandwidth),
            take(f"links.{where}.latency_seconds", read.seconds),
        )

    rated = [name for name in (*BY_NAME, "tf32") if f"matrix.rates.{name}" in figures]
    timed = [name for name in ARITHMETIC if f"cores.cycles.{name}" in figures]
    chip = Chip(
        name=take("name", str),
        generation=take("generation", read.count),
        clock_hz=take("clock_hz", read.with_unit(parse_frequency)),
        launch_seconds=take("launch_seconds", read.seconds),
        dma_latency_seconds=take("dma_latency_seconds", read.seconds),
        overlap=take("overlap", functools.partial(read.share, zero=True)),
        host_bandwidth=take("host_bandwidth", read.bandwidth),
        clusters=take("cores.clusters", read.count),
        cores=take("cores.per_cluster", read.count),
        vector_bits=take("cores.vector_bits", read.bits(128, 256, 512, 1024, 2048)),
        costly_cycles=take("cores.costly_cycles", read.count),
        cycles=tuple((name, take(f"cores.cycles.{name}", read.cycles)) for name in timed),
        index_bits=take("cores.index_bits", read.bits(16, 32, 64)),
        matrix_units=take("matrix.units", read.count),
        matrix_buffer=take("matrix.buffer", read.scratchpad),
        matrix_edge=take("matrix.edge", read.count),
        matrix_startup_seconds=take("matrix.startup_seconds", read.seconds),
        matrix_rates=tuple(
            (name, take(f"matrix.rates.{name}", read.with_unit(parse_operation_rate)))
            for name in (*rated, "other")
        ),
        matrix_efficiency=take("matrix.efficiency", read.share),
        matrix_crowded_efficiency=take("matrix.crowded_efficiency", read.share),
        core_efficiency=take("cores.efficiency", read.share),
        matrix_vector_speed=take("matrix.vector_speed", read.number),
        matrix_vector_overlap=take("matrix.vector_overlap", functools.partial(read.share, zero=True)),
        float32_mode=take("matrix.float32_mode", read.choice("exact", "tf32", "int16")),
        local=memory("local", read.scratchpad),
        shared=memory("shared", read.scratchpad),
        l3=memory("l3", read.size),
        main=(main := memory("global", read.size)),
        main_efficiency=take("memory.global.efficiency", read.share),
        cache=Memory(
            take("memory.cache.capacity", read.size),
            take("memory.cache.bandwidth", read.bandwidth, _CACHE_SPEEDUP * main.bandwidth),
        ),
        links=Links(
            chips_per_node=(
                chips := take("links.chips_per_node", functools.partial(read.count, most=_MAX_CHIPS))
            ),
            meeting_seconds=take("links.meeting_seconds", read.seconds),
            reduce_efficiency=take("links.reduce_efficiency", read.share),
            inside=link("inside"),
            between=link("between"),
            torus=torus(chips),
        ),
        figures=known,
    )
    for key in sorted(figures.keys() - set(known)):
        close = difflib.get_close_matches(key, [*known, *(f"cores.cycles.{x}" for x in ARITHMETIC)], 1)
        raise ValueError(f"unknown key {key}" + (f"; did you mean {close[0]}?" if close else ""))
    return chip
