"""On random kernels, the sanitizers complain exactly when a plain model of their rules does."""

import collections
import contextlib
import random

import numpy as np
import pytest

import xpujax
from xpujax import kps

CLUSTERS, CORES, SIZE = 2, 3, 24
SIZES = {"x": SIZE, "out": SIZE, "board": 12, "a": 8, "b": 8}
SPACES = {"x": "gm", "out": "gm", "board": "sm", "a": "lm", "b": "lm"}
ROUTES = [("x", "a"), ("x", "b"), ("x", "board"), ("a", "board"), ("board", "b"), ("b", "out"), ("out", "a")]
ROUTES += [("board", "out"), ("a", "b"), ("b", "a")]


def random_steps(seed):
    """A sound start and end, with a few steps between that are often sound too."""
    pick = random.Random(seed)

    def place(name):
        """Its offset is `start + per_core * core + per_cluster * cluster + per_trip * trip`."""
        own = {"gm": (0, 4, 12), "sm": (0, 4, 0), "lm": (0, 0, 0)}[SPACES[name]]
        other = pick.choice([(8, -4, 0), (pick.randrange(6), *own[1:]), (0, 0, own[2]), (0, own[1], 0)])
        return name, *(own if pick.random() < 0.75 else other), pick.random() < 0.2

    def step():
        if pick.random() < 0.3:
            return (pick.choice(["mfence", "sync_all"]),)
        source, target = map(place, pick.choice(ROUTES))
        only = pick.choice([None, None, None, 0, 2])
        return "copy", source, target, pick.choice([4, 4, 4, 2, 1]), pick.random() < 0.25, only

    own = lambda name: (name, 0, *((4, 12) if SPACES[name] == "gm" else (0, 0)), 0)  # noqa: E731
    first = [("copy", own("x"), own("a"), 4, False, None), ("copy", own("x"), own("b"), 4, False, None)]
    last = [("copy", own("b"), own("out"), 4, False, None)]
    middle = [step() for _ in range(pick.randint(1, 5))]
    return [(1, first[: pick.choice([1, 2, 2])]), (pick.choice([1, 2]), middle), (pick.random() < 0.9, last)]


def offset(place, cluster, core, trip):
    return place[1] + place[2] * core + place[3] * cluster + int(place[4]) * trip


def as_kernel(loops):
    def kernel(x, out):
        board, a, b = kps.shared(SIZES["board"]), kps.local(SIZES["a"]), kps.local(SIZES["b"])
        refs = {"x": x, "out": out, "board": board, "a": a, "b": b}

        def copy(trip, source, target, count, is_async, only):
            ends = [
                refs[p[0]][(at := offset(p, kps.cluster_id(), kps.core_id(), trip)) : at + count]
                for p in (source, target)
            ]
            with contextlib.nullcontext() if only is None else kps.when(kps.core_id() == only):
                if SPACES[source[0]] == SPACES[target[0]]:
                    kps.init(*ends[::-1])
                else:
                    getattr(kps, f"{SPACES[source[0]]}2{SPACES[target[0]]}" + "_async" * is_async)(*ends)

        for trips, steps in loops:
            for trip in [0] if trips == 1 else kps.range(int(trips)):
                for kind, *details in steps:
                    copy(trip, *details) if kind == "copy" else getattr(kps, kind)()

    return kernel


class Model:
    """Keeps every access, and compares each with all the others."""

    def __init__(self, loops):
        self.problems, self.values = set(), {}
        self.history, self.in_flight = collections.defaultdict(list), collections.defaultdict(list)
        rounds = [[]]
        for trips, steps in loops:
            for trip in range(trips):
                for step in steps:
                    rounds.append([]) if step[0] == "sync_all" else rounds[-1].append((trip, step))
        for cluster in range(CLUSTERS):
            self.in_flight.clear()
            for number, steps in enumerate(rounds):
                for core in range(CORES):
                    self.now = cluster, number, core
                    for trip, (kind, *details) in steps:
                        self.copy(trip, *details) if kind == "copy" else self.in_flight.pop(core, None)
        if any(("out", i) not in self.values for i in range(SIZE)):
            self.problems.add("never written")

    def copy(self, trip, source, target, count, is_async, only):
        cluster, _, core = self.now
        is_async &= SPACES[source[0]] != SPACES[target[0]]
        for i in range(count if only in (None, core) else 0):
            cells = [
                self.touch(p[0], offset(p, cluster, core, trip) + i, p is target) for p in (source, target)
            ]
            self.values[cells[1]] = cells[0][1] if source[0] == "x" else self.values.get(cells[0])
            if target[0] == "out" and self.values[cells[1]] is None:
                self.problems.add("uninitialised")
            self.in_flight[core] += [(cells[0], False), (cells[1], True)] * is_async

    def touch(self, name, index, writes):
        cluster, number, core = self.now
        cell = (name, index, *{"gm": (), "sm": (cluster,), "lm": (cluster, core)}[SPACES[name]])
        if not 0 <= index < SIZES[name]:
            self.problems.add("out-of-bounds")
        for (other_cluster, other_round, other_core), wrote in self.history[cell]:
            if (writes or wrote) and (
                other_cluster != cluster or (other_round == number and other_core != core)
            ):
                self.problems.add("race on")
        if any(
            other == cell and (writes or wrote) for own in self.in_flight.values() for other, wrote in own
        ):
            self.problems.add("in flight")
        self.history[cell].append((self.now, writes))
        return cell


def check(seed):
    loops, x = random_steps(seed), np.arange(SIZE, dtype=np.float32)
    function, model = kps.call(as_kernel(loops), x, clusters=CLUSTERS, cores=CORES), Model(loops)
    for sanitize, problems in ((True, model.problems), (False, model.problems & {"out-of-bounds"})):
        with xpujax.options(sanitize=sanitize):
            if problems:
                with pytest.raises(xpujax.SanitizerError, match="|".join(problems)):
                    function(x)
            elif not model.problems:
                np.testing.assert_array_equal(function(x), [model.values["out", i] for i in range(SIZE)])


SEEDS = range(60)


@pytest.mark.parametrize("seed", SEEDS)
def test_verdict_is_the_models(seed):
    check(seed)


def test_the_seeds_have_every_verdict():
    verdicts = {frozenset(Model(random_steps(seed)).problems) for seed in SEEDS}
    assert frozenset() in verdicts and len(frozenset().union(*verdicts)) == 5
