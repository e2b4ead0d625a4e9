import random
import types

import pytest

import xpujax
from xpujax.planning import driver, worker


@pytest.fixture
def in_process(monkeypatch):
    """Stands in for the pool, whose workers are slow to start. `cores` tasks finish in a seeded order."""
    pool = types.SimpleNamespace(cores=1, seed=0)
    no_files = types.SimpleNamespace(stamps=dict)

    def replies(job, _, draw):
        busy, free, order = [], [None] * pool.cores, random.Random(pool.seed)
        while True:
            while free and (task := draw(free[-1])):
                busy.append(task)
                free.pop()
            if not busy:
                return
            task = busy.pop(order.randrange(len(busy)))
            free.append(task.number)
            yield task.number, worker._answer(job, task.order, no_files)

    monkeypatch.setattr(driver, "replies", replies)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    with xpujax.options(cache_dir="off"):
        yield pool
