"""Kernels on a ring of chips, with one bug each. `bug=0` takes it out.

A finding has to show the lines that end in `# !`, and may show those with `# ?`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.xpujax.pallas.kernels import ANY, DMA, out

CHIPS = 4
X = np.arange(CHIPS * 8 * 128, dtype=np.float32).reshape(CHIPS * 8, 128)
FROM_THE_LEFT = np.roll(X, 8, 0)
BLOCK, SIGNAL = pltpu.VMEM((8, 128), jnp.float32), pltpu.SemaphoreType.REGULAR
BUGS = {}


def planted(finding, expected=FROM_THE_LEFT):
    def register(function):
        BUGS[function.__name__] = function, finding, expected
        return function

    return register


def neighbour(distance):
    return (lax.axis_index("x") + distance) % lax.axis_size("x")


def send(source, target, semaphores, distance=1, arrival=1):
    device = {"x": neighbour(distance)}
    return pltpu.make_async_remote_copy(source, target, semaphores.at[0], semaphores.at[arrival], device)


def call(body, x, *scratch, **settings):
    return pl.pallas_call(body, out(8, 128), scratch_shapes=[DMA((3,)), *scratch], **settings)(x)


@planted(r"race on inbox\[0\] of chip \d")
def read_before_the_copy_has_arrived(bug, x, **settings):
    def body(x, o, semaphores, inbox):
        copy = send(x, inbox, semaphores)
        copy.start()  # !
        copy.wait_send()
        pl.when(not bug)(copy.wait_recv)
        block = inbox[...]  # !
        pl.when(bool(bug))(copy.wait_recv)
        o[...] = block

    return call(body, x, BLOCK, **settings)


@planted(r"race on outbox\[0\] of chip 0: its DMA is in flight")
def source_overwritten_before_it_has_left(bug, x, **settings):
    def body(x, o, semaphores, outbox):
        outbox[...] = x[...]
        copy = send(outbox, o, semaphores)
        copy.start()  # !
        pl.when(not bug)(copy.wait_send)
        outbox[...] = -x[...]  # !
        pl.when(bool(bug))(copy.wait_send)
        copy.wait_recv()

    return call(body, x, BLOCK, **settings)


@planted(r"race on inbox\[0\] of chip \d")
def inbox_cleared_with_no_barrier_after_it(bug, x, **settings):
    def body(x, o, semaphores, inbox, ready):
        inbox[...] = jnp.zeros_like(x)  # !
        if not bug:
            pl.semaphore_signal(ready, device_id={"x": neighbour(-1)})
            pl.semaphore_wait(ready)
        copy = send(x, inbox, semaphores)
        copy.start()  # !
        copy.wait()
        o[...] = inbox[...]

    return call(body, x, BLOCK, SIGNAL, **settings)


@planted(r"race on inbox\[0\] of chip \d")
def ready_signal_sent_the_wrong_way(bug, x, **settings):
    def body(x, o, semaphores, inbox, ready):
        inbox[...] = jnp.zeros_like(x)  # !
        pl.semaphore_signal(ready, device_id={"x": neighbour(1 if bug else -1)})
        pl.semaphore_wait(ready)
        copy = send(x, inbox, semaphores)
        copy.start()  # !
        copy.wait()
        o[...] = inbox[...]

    return call(body, x, BLOCK, SIGNAL, **settings)


@planted(r"race on slots\[\d+\] of chip \d", np.tile(X.reshape(CHIPS, 8, 128).sum(0), (CHIPS, 1)))
def sender_runs_ahead_into_a_slot_in_use(bug, x, **settings):
    def body(x, o, semaphores, slots, room):
        slots[0] = o[...] = x[...]  # ?
        for step in range(CHIPS - 1):
            if not bug:
                pl.semaphore_signal(room, device_id={"x": neighbour(-1)})
                pl.semaphore_wait(room)
            copy = send(slots.at[step % 2], slots.at[1 - step % 2], semaphores, arrival=1 + step % 2)
            copy.start()  # !
            copy.wait()
            o[...] += slots[1 - step % 2]  # ?

    return call(body, x, pltpu.VMEM((2, 8, 128), jnp.float32), SIGNAL, **settings)


@planted(r"race on inbox\[0\] of chip \d", FROM_THE_LEFT + np.roll(X, -8, 0))
def both_neighbours_write_one_slot(bug, x, **settings):
    def body(x, o, semaphores, inbox):
        right = send(x, inbox.at[0], semaphores)
        left = send(x, inbox.at[1 - bug], semaphores, -1, arrival=2)
        right.start()  # !
        left.start()  # !
        right.wait()
        left.wait()
        o[...] = inbox[0] + inbox[1 - bug]

    return call(body, x, pltpu.VMEM((2, 8, 128), jnp.float32), **settings)


@planted(r"race on inbox\[0\] of chip \d: its DMA is in flight", 2 * FROM_THE_LEFT)
def two_arrivals_on_one_semaphore(bug, x, **settings):
    def body(x, o, semaphores, inbox):
        first, second = (send(x, inbox.at[k], semaphores, arrival=1 + k * (1 - bug)) for k in range(2))
        first.start()  # !
        second.start()
        first.wait_recv()
        o[...] = inbox[0]  # !
        second.wait_recv()
        o[...] += inbox[1]
        first.wait_send()
        second.wait_send()

    return call(body, x, pltpu.VMEM((2, 8, 128), jnp.float32), **settings)


@planted(r"use of uninitialised inbox\[1024\]")
def wrong_slot_read(bug, x, **settings):
    def body(x, o, semaphores, inbox):
        copy = send(x, inbox.at[0], semaphores)
        copy.start()
        copy.wait()
        o[...] = inbox[bug]  # !

    return call(body, x, pltpu.VMEM((2, 8, 128), jnp.float32), **settings)


@planted(r"use of uninitialised outbox\[0\]")
def sent_before_it_is_filled(bug, x, **settings):
    def body(x, o, semaphores, outbox):
        pl.when(not bug)(lambda: outbox.set(x[...]))
        copy = send(outbox, o, semaphores)
        copy.start()  # !
        copy.wait()

    return call(body, x, BLOCK, **settings)


@planted(r"output o\[512\] is never written on chip 0")
def half_of_an_output_sent(bug, x, **settings):
    def body(x, o, semaphores):  # !
        copy = send(x.at[: 8 - 4 * bug], o.at[: 8 - 4 * bug], semaphores)
        copy.start()
        copy.wait()

    return call(body, x, out_specs=ANY, **settings)


@planted(r"a wait for 1 on ready\[0\] never ends: only 0 were.*chip 0 waits on ready.*chip 1 waits on ready")
def all_wait_before_they_signal(bug, x, **settings):
    def body(x, o, semaphores, ready):
        pl.when(bool(bug))(lambda: pl.semaphore_wait(ready))  # !
        pl.semaphore_signal(ready, device_id={"x": neighbour(1)})
        pl.when(not bug)(lambda: pl.semaphore_wait(ready))
        copy = send(x, o, semaphores)
        copy.start()
        copy.wait()

    return call(body, x, SIGNAL, **settings)


@planted(r"a wait for 4,096 on semaphores\[1\] never ends.*chip 0 waits.*chip 1 has finished")
def last_chip_does_not_send(bug, x, **settings):
    def body(x, o, semaphores):
        copy = send(x, o, semaphores)

        @pl.when(lax.axis_index("x") < CHIPS - bug)
        def _():
            copy.start()
            copy.wait_send()

        copy.wait_recv()  # !

    return call(body, x, **settings)


@planted(r"a copy or a signal is never waited for: ready\[0\] ends at 1 on chip \d")
def one_signal_too_many(bug, x, **settings):
    def body(x, o, semaphores, ready):
        pl.semaphore_signal(ready, 1 + bug, device_id={"x": neighbour(1)})  # !
        pl.semaphore_wait(ready)
        copy = send(x, o, semaphores)
        copy.start()
        copy.wait()

    return call(body, x, SIGNAL, **settings)


@planted(r"device_id names no chip of the 4")
def ring_without_its_wrap(bug, x, **settings):
    def body(x, o, semaphores):
        target = (lax.axis_index("x") + 1) % (CHIPS + bug)
        copy = pltpu.make_async_remote_copy(x, o, semaphores.at[0], semaphores.at[1], (target,))
        copy.start()  # !
        copy.wait()

    return call(body, x, **settings)


def on_ring(function, mesh):
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
