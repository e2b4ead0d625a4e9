"""Counter-based random bits, laid out as XLA lays them out, so that a key gives the same numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xpujax.lowering.expand.registry import BOOLEANS, FLOATS, INTEGERS, Operation, Unsupported, rule
from xpujax.lowering.ir import build
from xpujax.lowering.ir.graph import Value
from xpujax.lowering.ir.ops import axes, flat, own_offset
from xpujax.lowering.ir.rewrite import current_block
from xpujax.runtime.ir import dtypes
from xpujax.runtime.ir.dtypes import F64, U32, U64, Shape
from xpujax.runtime.ir.expr import Expr, apply, arg, const, select

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA
_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _halves(word: Expr) -> tuple[Expr, Expr]:
    return word.to(U32), (word >> 32).to(U32)


def _joined(low: Expr, high: Expr) -> Expr:
    return low.to(U64) | high.to(U64) << 32


def _threefry(key: Expr, count: Expr) -> tuple[Expr, Expr]:
    (first, second), (x, y) = _halves(key), _halves(count)
    keys = first, second, first ^ second ^ _THREEFRY_PARITY
    x, y = x + first, y + second
    for group in range(5):
        for distance in _THREEFRY_ROTATIONS[group % 2]:
            x = x + y
            y = (y << distance | y >> 32 - distance) ^ x
        x, y = x + keys[(group + 1) % 3], y + keys[(group + 2) % 3] + (group + 1)
    return x, y


def _philox(key: Expr, low: Expr, high: Expr) -> Sequence[Expr]:
    keys, words = _halves(key), (*_halves(low), *_halves(high))
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(word.to(U64) * factor)
            for word, factor in zip(words[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        words = high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0
        keys = keys[0] + _PHILOX_KEY_STEPS[0], keys[1] + _PHILOX_KEY_STEPS[1]
    return words


def _advanced(low: Expr, high: Expr, steps: Expr | int) -> tuple[Expr, Expr]:
    return low + steps, high + (low + steps < low).to(U64)


def _by_threefry(shape: Shape, is_wide: bool) -> tuple[Expr, int]:
    """The bits at each position, from the state's words as `arg`s, and how many counts they use up."""
    key, start, position = arg(0, U64), arg(1, U64), list(axes(shape))
    if is_wide:
        return _joined(*_threefry(key, start + flat(position, shape).to(U64))), math.prod(shape)
    if not shape:
        return _threefry(key, start)[0], 1
    # Neighbours along one dimension share a count.
    paired = next((d for d, extent in enumerate(shape) if extent % 2 == 0), shape.index(max(shape)))
    halved, is_second = build.resized(shape, paired, -(-shape[paired] // 2)), (position[paired] % 2).eq(1)
    position[paired] //= 2
    first, second = _threefry(key, start + flat(position, halved).to(U64))
    return select(is_second, second, first), math.prod(halved)


def _by_philox(shape: Shape, is_wide: bool, high: Expr) -> tuple[Expr, int]:
    share, offset = 2 if is_wide else 4, own_offset(shape)
    words = _philox(arg(0, U64), *_advanced(arg(1, U64), high, (offset // share).to(U64)))
    *others, bits = [_joined(*words[:2]), _joined(*words[2:])] if is_wide else words
    for number, word in enumerate(others):
        bits = select((offset % share).eq(number), word, bits)
    return bits, -(-math.prod(shape) // share)


@rule("rng_bit_generator", on=INTEGERS | FLOATS)
def _rng_bit_generator(op: Operation) -> Sequence[Value]:
    state, (dtype, shape) = op.inputs[0], op.types[1]
    is_threefry = op["rng_algorithm"] == "THREE_FRY"
    if state.type not in ((U64, (2,)), (U64, (3,))) or dtype.bits < 8 or dtype.kind == "complex":
        raise Unsupported("it needs a state of two or three uint64, and gives reals of at least 8 bits")
    words = build.columns(state)
    high = arg(2 if len(words) == 3 else 0, U64)  # a short state's key is also the top of its count
    bits, used = (
        _by_threefry(shape, dtype.bits == 64) if is_threefry else _by_philox(shape, dtype.bits == 64, high)
    )
    spread = [build.broadcast(word, shape) for word in words]
    output = build.generate(shape, bits.to(dtypes.unsigned(dtype.bits)).bitcast(dtype), spread)
    low, carried = _advanced(arg(1, U64), high, used)
    position = axes(state.shape)[0]
    after = select(position.eq(0), arg(0, U64), select(position.eq(1), low, high if is_threefry else carried))
    return [
        build.generate(state.shape, after, [build.broadcast(word, state.shape) for word in words]),
        output,
    ]


@rule("rng", on=BOOLEANS | INTEGERS | FLOATS)
def _rng(op: Operation) -> Value:
    """The op takes no key, and runs must be repeatable, so its position in the program is the key."""
    key, count = const(len(current_block().nodes), U64), own_offset(op.shape).to(U64)
    bits, other_bits = (_joined(*_threefry(key, 2 * count + draw)) for draw in range(2))
    fraction, other_fraction = ((x >> 11).to(F64) * 2.0**-53 for x in (bits, other_bits))
    a, b = arg(0, op.dtype), arg(1, op.dtype)
    if op["rng_distribution"] == "NORMAL":
        radius = apply("sqrt", -2 * apply("log", 1 - fraction))
        value = (a.to(F64) + b.to(F64) * radius * apply("cos", math.tau * other_fraction)).to(op.dtype)
    elif op.dtype.is_float:
        value = (a.to(F64) + (b.to(F64) - a.to(F64)) * fraction).to(op.dtype)
        value = select(value < b, value, a)  # rounding may reach the end, which is excluded
    else:
        value = (a.to(U64) + apply("rem", bits, b.to(U64) - a.to(U64))).to(op.dtype)
    return build.generate(op.shape, value, [build.broadcast(x, op.shape) for x in op.inputs[:2]])
