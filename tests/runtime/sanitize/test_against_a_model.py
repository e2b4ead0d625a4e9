"""On random kernels, the sanitizers complain exactly when a plain model of their rules does."""

import collections
import contextlib
import itertools
import random

import numpy as np
import pytest

import xpujax
from xpujax import kps

pytestmark = pytest.mark.sweep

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
            return pick.choice([("mfence", None, None), ("sync_all",)])
        source, target = map(place, pick.choice(ROUTES))
        only = pick.choice([None, None, None, 0, 2])
        return "copy", source, target, pick.choice([4, 4, 4, 2, 1]), pick.random() < 0.25, only, 0

    own = lambda name: (name, 0, *((4, 12) if SPACES[name] == "gm" else (0, 0)), 0)  # noqa: E731
    first = [("copy", own("x"), own(name), 4, False, None, 0) for name in "ab"]
    last = [("copy", own("b"), own("out"), 4, False, None, 0)]
    middle = [step() for _ in range(pick.randint(1, 5))]
    return [(1, first[: pick.choice([1, 2, 2])]), (pick.choice([1, 2]), middle), (pick.random() < 0.9, last)]


def asynchronous_steps(seed):
    """All memory is written first. Then single cores start transfers, and wait for some of them."""
    pick = random.Random(seed)
    core = lambda: pick.randrange(CORES)  # noqa: E731
    tag = lambda: pick.choice([0, 1, "trip"])  # noqa: E731

    def place(name):
        return name, pick.choice([0, 0, 0, 2, 4]), 0, 12 * (SPACES[name] == "gm"), False

    routes = pick.choice([[("board", "b"), ("a", "board")], [("out", "a"), ("b", "out")], ROUTES])
    middle = []
    for _ in range(pick.randint(2, 3)):
        middle.append(("copy", *map(place, pick.choice(routes)), 4, True, only := core(), tag()))
        waits = [("mfence", only, pick.choice([None, tag()])), ("sync_all",)]
        middle += pick.choice([waits, waits, waits[::-1], waits[1:], waits[:1]])
    whole = lambda name, step: (name, 0, step, 12 * (SPACES[name] == "gm"), False)  # noqa: E731
    first = [("copy", whole("x", 2), whole(name, 0), 8, False, None, 0) for name in "ab"]
    first += [("copy", whole("a", 0), whole(name, 4), 4, False, None, 0) for name in ("board", "out")]
    last = [
        ("copy", whole("x", 4), whole("a", 0), 4, True, core(), 1),
        ("mfence", None, pick.choice([None, 0, 1])),
    ]
    return [(1, [*first, ("sync_all",)]), (pick.choice([1, 2]), middle), (1, last)]


def offset(place, cluster, core, trip):
    return place[1] + place[2] * core + place[3] * cluster + int(place[4]) * trip


def as_kernel(loops):
    def kernel(x, out):
        board, a, b = kps.shared(SIZES["board"]), kps.local(SIZES["a"]), kps.local(SIZES["b"])
        refs = {"x": x, "out": out, "board": board, "a": a, "b": b}

        def on(core):
            return contextlib.nullcontext() if core is None else kps.when(kps.core_id() == core)

        def mfence(trip, only, tag):
            with on(only):
                kps.mfence(trip if tag == "trip" else tag)

        def copy(trip, source, target, count, is_async, only, tag):
            ends = [
                refs[p[0]][(at := offset(p, kps.cluster_id(), kps.core_id(), trip)) : at + count]
                for p in (source, target)
            ]
            route = f"{SPACES[source[0]]}2{SPACES[target[0]]}"
            with on(only):
                if SPACES[source[0]] == SPACES[target[0]]:
                    kps.init(*ends[::-1])
                elif is_async:
                    getattr(kps, f"{route}_async")(*ends, tag=trip if tag == "trip" else tag)
                else:
                    getattr(kps, route)(*ends)

        for trips, steps in loops:
            for trip in [0] if trips == 1 else kps.range(int(trips)):
                for kind, *details in steps:
                    {"copy": copy, "mfence": mfence, "sync_all": lambda _: kps.sync_all()}[kind](
                        trip, *details
                    )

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
                self.at_barrier = {core: list(own) for core, own in self.in_flight.items()}
                for core in range(CORES):
                    self.now = cluster, number, core
                    for trip, (kind, *details) in steps:
                        getattr(self, kind)(trip, *details)
            if any(self.in_flight.values()):
                self.problems.add("ends while")
        if any(("out", i) not in self.values for i in range(SIZE)):
            self.problems.add("never written")

    def mfence(self, trip, only, tag):
        core, tag = self.now[2], trip if tag == "trip" else tag
        if only in (None, core):
            self.in_flight[core] = [x for x in self.in_flight[core] if tag not in (None, x[2])]

    def copy(self, trip, source, target, count, is_async, only, tag):
        (cluster, _, core), tag = self.now, trip if tag == "trip" else tag
        is_async &= SPACES[source[0]] != SPACES[target[0]]
        for i in range(count if only in (None, core) else 0):
            cells = [
                self.touch(p[0], offset(p, cluster, core, trip) + i, p is target) for p in (source, target)
            ]
            self.values[cells[1]] = cells[0][1] if source[0] == "x" else self.values.get(cells[0])
            if target[0] == "out" and self.values[cells[1]] is None:
                self.problems.add("uninitialised")
            self.in_flight[core] += [(cells[0], False, tag), (cells[1], True, tag)] * is_async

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
        known = self.at_barrier | {core: self.in_flight[core]}  # another core's fence may come at any time
        if any(other == cell and (writes or wrote) for own in known.values() for other, wrote, _ in own):
            self.problems.add("its DMA is in flight")
        self.history[cell].append((self.now, writes))
        return cell


def check(loops):
    x = np.arange(SIZE, dtype=np.float32)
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
@pytest.mark.parametrize("steps", [random_steps, asynchronous_steps])
def test_verdict_is_the_models(steps, seed):
    check(steps(seed))


@pytest.mark.parametrize("late, writer", list(itertools.permutations(range(CORES), 2)))
@pytest.mark.parametrize("when", ["before the barrier", "after it"])
def test_every_reader_has_to_fence_whichever_core_it_is(late, writer, when):
    def copy(source, target, is_async, only):
        return "copy", (source, 0, 0, 0, False), (target, 0, 0, 0, False), 4, is_async, only, 0

    fence, barrier = ("mfence", late, None), ("sync_all",)
    steps = [copy("board", "b", True, None), *(("mfence", x, None) for x in range(CORES) if x != late)]
    steps += [fence, barrier] if when == "before the barrier" else [barrier, fence]
    loops = [asynchronous_steps(0)[0], (1, [*steps, copy("a", "board", False, writer)])]
    assert Model(loops).problems == (set() if when == "before the barrier" else {"its DMA is in flight"})
    check(loops)


def test_the_seeds_have_every_verdict():
    verdicts = {frozenset(Model(random_steps(seed)).problems) for seed in SEEDS}
    assert frozenset() in verdicts and len(frozenset().union(*verdicts)) == 6
    alone = collections.Counter(tuple(Model(asynchronous_steps(seed)).problems) for seed in SEEDS)
    assert min(alone[()], alone["its DMA is in flight",], alone["ends while",]) >= 2, alone
