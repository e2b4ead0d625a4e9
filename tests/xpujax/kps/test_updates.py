"""In-place outputs, scratch and atomics, alone and under `vmap`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import xpujax
from xpujax import kps

ADD = kps.AddFunctor()
CACHE = np.arange(4096 * 16, dtype=np.float32).reshape(4096, 16)


@pytest.fixture(autouse=True)
def sanitized():
    with xpujax.options(sanitize=True):
        yield


def append(cache, row, position):
    def append(_, row, position, cache):
        tile, where = kps.local(row.shape), kps.local(1, jnp.int32)
        kps.gm2lm(row, tile)
        kps.gm2lm(position, where)
        kps.lm2gm(tile, cache[where[0]])

    return kps.call(append, cache, clusters=1, cores=1, input_output_aliases={0: 0})(cache, row, position)


def launches(function, *arguments, **settings):
    return xpujax.jit(function, **settings).lower(*arguments).program.launches


def test_an_append_copies_only_if_the_cache_is_still_needed():
    cache, row = jnp.asarray(CACHE), -CACHE[0]
    np.testing.assert_array_equal(append(cache, row, 7), cache.at[7].set(row))
    np.testing.assert_array_equal(cache, CACHE)
    assert [len(launches(append, CACHE, row, 7, donate_argnums=x)) for x in ((), 0)] == [2, 1]


def test_appends_in_a_loop():
    def fill(cache):
        return jax.lax.fori_loop(0, 5, lambda i, cache: append(cache, jnp.ones(16), i), cache)

    np.testing.assert_array_equal(xpujax.jit(fill)(CACHE), jnp.asarray(CACHE).at[:5].set(1))


def test_aliases_may_cross():
    def kernel(a, b, second, first):
        kps.atomic(first, 1, ADD)

    x, y = np.zeros(3, np.float32), np.ones(2, np.int32)
    second, first = kps.call(kernel, (y, x), input_output_aliases={0: 1, 1: 0})(x, y)
    assert (first.tolist(), second.tolist()) == ([512] * 3, [1, 1])


@pytest.mark.parametrize(
    "aliases, problem",
    [
        ({2: 0}, "there are 2 inputs and 1 outputs"),
        ({1: 0}, r"input 1 is float32\[16\]"),
        ({0: 0, 1: 0}, "distinct"),
        ([0], "maps"),
    ],
)
def test_bad_aliases(aliases, problem):
    with pytest.raises(xpujax.CompileError, match=problem):
        kps.call(lambda x, y, out: None, CACHE, input_output_aliases=aliases)(CACHE, CACHE[0])


def rotate(x):
    """Cores hand rows to their neighbours through scratch, and then through shared memory."""

    def rotate(x, out, spill):
        tile, board, core, first = kps.local(16), kps.shared((4, 16)), kps.core_id(), kps.cluster_id() * 4
        kps.gm2lm(x[first + core], tile)
        kps.lm2gm(tile, spill[first + core])
        kps.sync_all()
        kps.gm2sm(spill[first + (core + 1) % 4], board[core])
        kps.sync_all()
        kps.sm2gm(board[(core + 1) % 4], out[first + core])

    return kps.call(rotate, x, clusters=len(x) // 4, cores=4, scratch_shapes=[CACHE[:40]])(x)


@pytest.mark.parametrize("shape", [(8,), (1, 4), (3, 8), (64, 12), (2, 5, 8), (0, 8)])
def test_vmap_is_one_launch(shape):
    x, function = CACHE[: np.prod(shape)].reshape(*shape, 16), rotate
    for _ in shape[1:]:
        function = jax.vmap(function)
    expected = np.roll(x.reshape(-1, 4, 16), -2, 1).reshape(x.shape)
    np.testing.assert_array_equal(xpujax.jit(function)(x), expected)
    assert len(launches(function, x)) == 1 or not x.size


def test_vmap_spreads_small_kernels_over_the_chip():
    x = CACHE[:256].reshape(64, 4, 16)
    assert launches(jax.vmap(rotate), x)[0].kernel.clusters == 8


def test_vmap_of_an_append_to_one_cache():
    cache, positions = jnp.asarray(CACHE[:4]), np.array([3, 0, 1])
    expected = [cache.at[k].set(CACHE[9]) for k in positions]
    np.testing.assert_array_equal(jax.vmap(append, (None, None, 0))(cache, CACHE[9], positions), expected)


@pytest.mark.parametrize(
    "problem, start, count",
    [
        ("outside its slice of 8 elements", [0, 1, 0], [8] * 3),
        (r"uninitialised tile\[7\]", [0] * 3, [8, 7, 8]),
    ],
)
def test_a_slice_has_its_own_bounds_and_memory(problem, start, count):
    def kernel(x, settings, out):
        tile, near = kps.local(8), kps.local(2, jnp.int32)
        kps.gm2lm(settings, near)
        with kps.when(kps.cluster_id() == 0):
            kps.gm2lm(x + near[0], tile, near[1])
            kps.lm2gm(tile, out)

    x, function = CACHE[:3, :8], jax.vmap(kps.call(kernel, CACHE[0, :8], cores=1))
    np.testing.assert_array_equal(function(x, np.array([[0, 8]] * 3)), x)
    with pytest.raises(xpujax.SanitizerError, match=problem):
        function(x, np.array([start, count]).T)


@pytest.mark.parametrize("sanitize", [False, True])
def test_atomics_go_in_the_order_of_the_cores(sanitize):
    def kernel(x, _, __, total, counter, tickets):
        tile, ticket, me = kps.local(16), kps.local(1, jnp.int32), kps.cluster_id() * 64 + kps.core_id()
        kps.gm2lm(x[me], tile)
        kps.atomic(total, tile, ADD)
        ticket[0] = kps.atomic(counter, 1, ADD)
        kps.lm2gm(ticket, tickets[me])

    x = np.random.default_rng(0).standard_normal((512, 16), np.float32)
    starts = np.zeros(16, np.float32), np.int32(0)
    function = kps.call(kernel, (*starts, np.empty(512, np.int32)), input_output_aliases={1: 0, 2: 1})
    with xpujax.options(sanitize=sanitize, threads=2):
        total, counter, tickets = function(x, *starts)
    np.testing.assert_array_equal(total, x.cumsum(0)[-1])
    assert (counter, tickets.tolist()) == (512, list(range(512)))


def test_a_batch_is_estimated_as_its_slices():
    def hashed(x, out):
        tile, table, places = kps.local(16), kps.local(16), kps.local(16, jnp.int32)
        kps.gm2lm(x, table)
        for i in kps.range(16):
            places[i] = (table[i].astype(jnp.int32) * 2654435761 + i) * 2246822519 % 16
        kps.gather(tile, table, places)
        kps.scan(tile, tile, ADD)
        kps.lm2gm(tile, out)

    def estimate(count):
        with xpujax.options(skip_run=True), xpujax.profile() as profile:
            xpujax.jit(jax.vmap(kps.call(hashed, CACHE[0], clusters=1, cores=1)))(CACHE[:count])
        (kernel,) = profile.report().kernels
        return kernel

    assert estimate(100).flops == 100 * estimate(1).flops > 0


@pytest.mark.parametrize("is_written", [False, True])
def test_scratch_need_not_be_read(is_written):
    def kernel(x, out, spill):
        tile = kps.local(16)
        kps.gm2lm(x, tile)
        for target in [out] + [spill[1]] * is_written:
            kps.lm2gm(tile, target)

    function = kps.call(kernel, CACHE[0], clusters=1, cores=1, scratch_shapes=[CACHE[:3]])
    np.testing.assert_array_equal(function(CACHE[0]), CACHE[0])


def split_sum(x, counts, parts, _, total, *, fence="all", last=7, by_cluster=False, is_late=False):
    """Each core writes its part and counts itself, and the last to do so adds them up."""
    core, tile, every = kps.cluster_id() * 4 + kps.core_id(), kps.local(8), kps.local((8, 8))
    is_last = kps.shared(1, jnp.int32)
    kps.gm2lm(x + 8 * core, tile)
    if not is_late:
        kps.lm2gm_async(tile, parts + 8 * core, tag=1) if fence != "none" else kps.lm2gm(
            tile, parts + 8 * core
        )
    if fence != "none":
        kps.mfence({"all": None, "own": 1, "other": 2}[fence])

    def add_up():
        kps.gm2lm(parts, every)
        kps.init(tile, 0)
        for row in range(8):
            kps.elementwise_binary(tile, tile, every[row], kps.AddFunctor())
        kps.lm2gm(tile, total)

    if by_cluster:
        kps.sync_all()
        with kps.when(kps.core_id() == 0):
            kps.mfence()
            is_last[0] = kps.atomic(counts, 1, kps.AddFunctor())
        kps.sync_all()
        with kps.when((is_last[0] == 1) & (kps.core_id() == 2)):
            add_up()
        return
    before = kps.atomic(counts, 1, kps.AddFunctor())
    if is_late:
        kps.lm2gm(tile, parts + 8 * core)
    kps.mfence()
    with kps.when(core == 7 if last is None else before == last):
        add_up()


def run_split_sum(**form):
    x, counts = np.arange(64, dtype=np.float32), np.zeros(1, np.int32)
    call = kps.call(
        functools.partial(split_sum, **form),
        (x, counts, x[:8]),
        clusters=2,
        cores=4,
        input_output_aliases={1: 1},
    )
    with xpujax.options(sanitize=True):
        return call(x, counts)[2]


@pytest.mark.parametrize(
    "form", [{}, {"fence": "own"}, {"by_cluster": True}, {"by_cluster": True, "fence": "none"}]
)
def test_atomics_order_what_a_fence_put_before_them(form):
    np.testing.assert_array_equal(run_split_sum(**form), np.arange(64).reshape(8, 8).sum(0))


@pytest.mark.parametrize(
    "form", [{"fence": "none"}, {"fence": "other"}, {"is_late": True}, {"last": 6}, {"last": None}]
)
def test_atomics_order_nothing_else(form):
    with pytest.raises(xpujax.SanitizerError, match=r"race on parts"):
        run_split_sum(**form)
