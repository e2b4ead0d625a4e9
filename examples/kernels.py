"""Hand-written kernels. Each function is a JAX function that works at any size, unless it says otherwise.

`python examples/kernels.py` runs them all under the sanitizers and compares them with JAX.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

import xpujax
from xpujax import kps
from xpujax.kps import Ref

ADD, MAX = kps.AddFunctor(), kps.MaxFunctor()


def my_share(count: int, step: int = 1) -> Any:
    """Loops over this core's part of `range(0, count, step)`. The parts follow each other in memory."""
    worker, workers = kps.cluster_id() * kps.core_num() + kps.core_id(), kps.cluster_num() * kps.core_num()
    share = -(-count // (workers * step)) * step
    return kps.range(worker * share, kps.minimum((worker + 1) * share, count), step)


def broadcast_add(x: Array, y: Array) -> Array:
    """Paddle's elementwise launch: a cluster's tile is one buffer for each of its cores."""

    def broadcast_add(x: Ref, y: Ref, out: Ref) -> None:
        left, right = kps.local(256, x.dtype), kps.local(256, y.dtype)
        tile = kps.core_num() * left.size
        for start in kps.range(kps.cluster_id() * tile, out.size, kps.cluster_num() * tile):
            kps.read_data_bc(left, x, start, kps.BroadcastConfig(out.shape, x.shape))
            kps.read_data_bc(right, y, start, kps.BroadcastConfig(out.shape, y.shape))
            kps.elementwise_binary(left, left, right, ADD)
            kps.write_data(out + start, left, out.size - start)

    return kps.call(broadcast_add, ShapeDtypeStruct(jnp.broadcast_shapes(x.shape, y.shape), x.dtype))(x, y)


def row_sum(x: Array) -> Array:
    """A cluster takes a row. Each core sums a part of it, and a global reduction joins the parts."""

    def row_sum(x: Ref, out: Ref) -> None:
        rows, width = x.shape
        part, total = kps.local(64, x.dtype), kps.local(1, x.dtype)
        for row in kps.range(kps.cluster_id(), rows, kps.cluster_num()):
            kps.init(total, ADD.initial(x.dtype))
            for start in kps.range(0, width, kps.core_num() * part.size):
                kps.init(part, 0)
                kps.read_data(part, x[row] + start, width - start)
                kps.reduce(total, part, ADD)
            kps.reduce(total, total, ADD, "global")
            with kps.when(kps.core_id() == 0):
                kps.lm2gm(total, out + row)

    return kps.call(row_sum, ShapeDtypeStruct(x.shape[:1], x.dtype))(x)


def column_sum(x: Array) -> Array:
    """A core takes a strip of columns. It sums one block of rows while the next is on its way."""

    def column_sum(x: Ref, out: Ref) -> None:
        rows, width = x.shape
        blocks, totals = kps.local((2, 16, 32), x.dtype), kps.local(32, x.dtype)
        for column in my_share(width, 32):

            def fetch(row: Any, column: Any = column) -> None:
                block = x[row : row + 16, column : column + 32]
                kps.gm2lm_async(block, blocks[row // 16 % 2], clip=(rows - row, width - column))

            kps.init(totals, 0)
            fetch(0)
            for row in kps.range(0, rows, 16):
                kps.mfence()
                fetch(row + 16)
                kps.reduce(totals, blocks[row // 16 % 2].T, ADD, read_lens=kps.minimum(16, rows - row))
            kps.lm2gm(totals, out + column, clip=[width - column])

    return kps.call(column_sum, ShapeDtypeStruct(x.shape[1:], x.dtype))(x)


def softmax(x: Array) -> Array:
    """A core takes a row. It reads one of up to 1,024 elements once, and a longer one three times."""

    def softmax(x: Ref, out: Ref) -> None:
        rows, width = x.shape
        piece, peak, total = kps.local(min(width, 1024)), kps.local(1), kps.local(1)
        is_whole = piece.size == width

        def pieces(row: Any, is_first_pass: bool = False) -> Any:
            for start in [0] if is_whole else kps.range(0, width, piece.size):
                count = kps.minimum(piece.size, width - start)
                if is_first_pass or not is_whole:
                    kps.gm2lm(x[row] + start, piece, count)
                yield start, count

        def exponential(value: Array, peak: Array) -> Array:
            return jnp.exp(value - peak)

        for row in my_share(rows):
            kps.init(peak, -jnp.inf)
            kps.init(total, 0)
            for _, count in pieces(row, is_first_pass=True):
                kps.reduce(peak, piece, MAX, read_lens=count)
            for _, count in pieces(row):
                kps.elementwise_binary(piece, piece, peak, exponential)
                kps.reduce(total, piece, ADD, read_lens=count, ordered=False)
            for start, count in pieces(row):
                if not is_whole:
                    kps.elementwise_binary(piece, piece, peak, exponential)
                kps.elementwise_binary(piece, piece, 1 / total[0], kps.MulFunctor())
                kps.lm2gm(piece, out[row] + start, count)

    return kps.call(softmax, x)(x)


def _mean(row: Ref, total: Ref) -> Any:
    kps.init(total, 0)
    kps.reduce(total, row, ADD, ordered=False)
    return total[0] / row.size


def _normalize(row: Ref, spare: Ref, total: Ref) -> Any:
    """Brings `row` to a mean of 0 and a variance of 1, and gives the factor that it was scaled by."""
    kps.elementwise_binary(row, row, _mean(row, total), kps.SubFunctor())
    kps.elementwise_unary(spare, row, kps.SquareFunctor())
    scale = kps.apply(jax.lax.rsqrt, _mean(spare, total) + 1e-5)
    kps.elementwise_unary(row, row, lambda value: value * scale)
    return scale


@jax.custom_vjp
def layer_norm(x: Array, gain: Array, bias: Array) -> Array:
    """A core takes a row. Its gradient keeps six in local memory, so a row has at most 330 elements."""

    def layer_norm(x: Ref, gain: Ref, bias: Ref, out: Ref) -> None:
        row, spare, gains, biases = (kps.local(gain.size) for _ in range(4))
        total = kps.local(1)
        kps.gm2lm(gain, gains)
        kps.gm2lm(bias, biases)
        for number in my_share(len(x)):
            kps.gm2lm(x[number], row)
            _normalize(row, spare, total)
            kps.elementwise_ternary(row, row, gains, biases, lambda value, gain, bias: value * gain + bias)
            kps.lm2gm(row, out[number])

    return kps.call(layer_norm, x)(x, gain, bias)


def _layer_norm_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array, Array]:
    def layer_norm_grad(x: Ref, gain: Ref, dy: Ref, dx: Ref, partials: Ref) -> None:
        row, grad, spare, gains = (kps.local(gain.size) for _ in range(4))
        sums, total = kps.local((2, gain.size)), kps.local(1)
        kps.gm2lm(gain, gains)
        kps.init(sums, 0)
        for number in my_share(len(x)):
            kps.gm2lm(x[number], row)
            kps.gm2lm(dy[number], grad)
            scale = _normalize(row, spare, total)
            kps.elementwise_ternary(sums[0], sums[0], grad, row, lambda so_far, g, value: so_far + g * value)
            kps.elementwise_binary(sums[1], sums[1], grad, ADD)
            kps.elementwise_binary(grad, grad, gains, kps.MulFunctor())
            kps.elementwise_binary(spare, grad, row, kps.MulFunctor())
            operands = [grad, row, _mean(grad, total), _mean(spare, total), scale]
            kps.elementwise_any(grad, operands, lambda v: (v[0] - v[2] - v[1] * v[3]) * v[4])
            kps.lm2gm(grad, dx[number])
        kps.reduce(sums, sums, ADD, "global")
        with kps.when(kps.core_id() == 0):
            kps.lm2gm(sums, partials[kps.cluster_id()])

    x, gain = saved
    partials = ShapeDtypeStruct((4, 2, gain.size), x.dtype)
    dx, sums = kps.call(layer_norm_grad, (x, partials), clusters=4)(x, gain, dy)
    return dx, *sums.sum(0)  # nothing orders two clusters, so their sums are joined by another kernel


layer_norm.defvjp(lambda x, gain, bias: (layer_norm(x, gain, bias), (x, gain)), _layer_norm_backward)


def matmul(a: Array, b: Array, edge: int = 128) -> Array:
    """A matrix unit takes a tile of the product, and walks along the depth."""

    def matmul(a: Ref, b: Ref, out: Ref) -> None:
        (m, depth), n = a.shape, b.shape[1]
        left, right = kps.local((edge, edge), a.dtype), kps.local((edge, edge), b.dtype)
        total, across = kps.local((edge, edge)), -(-n // edge)
        for tile in my_share(-(-m // edge) * across):
            i, j = tile // across * edge, tile % across * edge
            for k in kps.range(0, depth, edge):
                kps.gm2lm_async(a[i : i + edge, k : k + edge], left, clip=(m - i, depth - k))
                kps.gm2lm_async(b[k : k + edge, j : j + edge], right, clip=(depth - k, n - j))
                kps.mfence()
                kps.mma(total, left, right, accumulate=k > 0, clip=(m - i, n - j, depth - k))
            kps.lm2gm(total, out[i : i + edge, j : j + edge], clip=(m - i, n - j))

    return kps.call(matmul, ShapeDtypeStruct((len(a), b.shape[1]), jnp.float32), unit="matrix")(a, b)


def histogram(labels: Array, bins: int) -> Array:
    """Counts the labels in `range(bins)`, for up to 1,024 bins.

    Each core counts in its own row of shared memory; after the barrier, it adds up some of the columns.
    """

    def histogram(labels: Ref, out: Ref) -> None:
        counts = kps.shared((kps.core_num(), bins), jnp.int32)
        chunk, zeros = kps.local(256, labels.dtype), kps.local(bins, jnp.int32)
        column, total = kps.local(kps.core_num(), jnp.int32), kps.local(1, jnp.int32)
        mine = counts[kps.core_id()]
        kps.init(zeros, 0)
        kps.lm2sm(zeros, mine)
        for start in my_share(labels.size, chunk.size):
            count = kps.minimum(chunk.size, labels.size - start)
            kps.gm2lm(labels + start, chunk, count)
            for i in kps.range(count):
                label = chunk[i]
                with kps.when((label >= 0) & (label < bins)):
                    mine[label] += 1
        kps.sync_all()
        for label in kps.range(kps.core_id(), bins, kps.core_num()):
            kps.sm2lm(counts[:, label], column)
            kps.init(total, 0)
            kps.reduce(total, column, ADD)
            kps.lm2gm(total, out[kps.cluster_id(), label])

    return kps.call(histogram, ShapeDtypeStruct((4, bins), jnp.int32), clusters=4)(labels).sum(0)


def main() -> None:
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 301, 203), np.float32)
    labels = rng.integers(0, 100, 50_001, np.int32)

    def plain_layer_norm(x: Array, gain: Array, bias: Array) -> Array:
        return (x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1, keepdims=True) + 1e-5) * gain + bias

    def gradient(function: Any) -> Any:
        return jax.grad(lambda x, gain, bias: (function(x, gain, bias) * y).sum())

    cases: list[tuple[str, Any, Any, tuple[Any, ...]]] = [
        ("broadcast add", broadcast_add, jnp.add, (x, y[0])),
        ("row sum", row_sum, functools.partial(jnp.sum, axis=1), (x,)),
        ("column sum", column_sum, functools.partial(jnp.sum, axis=0), (x,)),
        ("softmax", softmax, jax.nn.softmax, (x,)),
        ("layer norm", layer_norm, plain_layer_norm, (x, y[0], y[1])),
        ("its gradient", gradient(layer_norm), gradient(plain_layer_norm), (x, y[0], y[1])),
        ("matmul", matmul, jnp.matmul, (x, y.T)),
        ("histogram", lambda v: histogram(v, 100), lambda v: jnp.bincount(v, length=100), (labels,)),
    ]
    with xpujax.options(sanitize=True):
        for name, ours, theirs, arguments in cases:
            error = jnp.abs(xpujax.jit(ours)(*arguments) - theirs(*arguments)).max()
            print(f"{name:14} largest difference from JAX: {error:.1e}")


if __name__ == "__main__":
    main()
