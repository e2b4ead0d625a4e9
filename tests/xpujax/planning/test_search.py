"""What a search finds, and how it is shown. The pool has tests of its own."""

import csv
import io
import itertools
import json
import random

import pytest

import xpujax
from tests.xpujax.planning.models import layers, outer
from xpujax.planning import worker
from xpujax.planning.driver import _Stretches
from xpujax.runtime.errors import OptionError

pytestmark = pytest.mark.usefixtures("in_process")


def pruned(found):
    return [plan.choice for plan in found if str(plan.error).startswith("pruned")]


@pytest.mark.parametrize("seed", range(4))
def test_the_best_is_the_best_of_everything_in_any_order_of_finishing(seed, in_process):
    rng = random.Random(seed)
    choices = {
        "batch": rng.sample([96, 1000, 4096, 20_000], 2),
        "depth": rng.sample([1, 7, 40], 3),
        "dtype": ["float16", "float32"],
    }
    work = (lambda batch, **_: batch) if seed % 2 else None
    everything = [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]
    costs = [layers(**x).report().seconds / (work(**x) if work else 1) for x in everything]
    found = xpujax.search(layers, choices, work=work)
    assert found[0].choice == everything[costs.index(min(costs))]
    assert pruned(found)
    in_process.cores, in_process.seed = 5, seed
    assert xpujax.search(layers, choices, work=work).to_json() == found.to_json()


@pytest.mark.parametrize(("count", "cores"), [(1, 3), (7, 1), (64, 2), (100, 7)])
def test_each_core_walks_neighbouring_plans_and_each_plan_is_taken_once(count, cores):
    stretches, rng = _Stretches(range(count)), random.Random(count)
    last, taken, jumps = [None] * cores, [], 0
    while (number := stretches.take(after=last[core := rng.randrange(cores)])) is not None:
        jumps += last[core] is not None and number != last[core] + 1
        taken.append(number)
        last[core] = number
    assert sorted(taken) == list(range(count))
    assert jumps <= (cores - 1) * count.bit_length()


def test_a_new_first_plan_does_not_make_pruned_rows_run_again(in_process, monkeypatch, tmp_path):
    answer, tried = worker._answer, []
    monkeypatch.setattr(worker, "_answer", lambda *args: tried.append(args) or answer(*args))
    depths = [1, 30, 31, 32, 33]
    with xpujax.options(cache_dir=tmp_path):
        assert len(pruned(xpujax.search(layers, {"depth": depths, "batch": [4096]}))) == 4
        in_process.cores = 3
        tried.clear()
        xpujax.search(layers, {"depth": [2, *depths], "batch": [4096]})
    assert len(tried) == 1


def test_without_pruning_every_plan_is_estimated():
    choices = {"depth": [1, 50], "batch": [4096]}
    assert "its arithmetic alone takes" in str(xpujax.search(layers, choices)[1].error)
    found = xpujax.search(layers, choices, prune=False)
    assert [plan.seconds for plan in found] == [layers(4096, depth=k).report().seconds for k in (1, 50)]


def test_each_chip_keeps_its_best_plan(chip_file):
    slow = chip_file("[matrix.rates]", "f32 = 1e9", name="slow")
    found = xpujax.search(layers, {"chip": ["xpu3", slow], "depth": [1, 500], "batch": [8192]})
    assert [(plan.report.chip, plan.choice["depth"]) for plan in found[:2]] == [("xpu3", 1), ("slow", 1)]


def test_what_does_not_fit_or_build_is_a_row():
    def build(kind):
        return {"fine": layers, "arguments": lambda: layers(1 << 26), "result": lambda: outer(1 << 18)}[
            kind
        ]()

    found = xpujax.search(build, {"kind": ["arguments", "typo", "result", "fine"]})
    fine, result, arguments, typo = found
    assert (fine.choice, fine.error) == ({"kind": "fine"}, None)
    capacity = fine.report.capacity_bytes
    assert isinstance(result.error, xpujax.OutOfMemoryError)
    assert (result.error.needed, result.error.capacity) == (result.report.peak_bytes, capacity)
    assert str(arguments.error).startswith("pruned: its arguments alone need 128.00 GiB")
    assert (arguments.error.needed, arguments.error.capacity) == ((1 << 37) + (2 << 20), capacity)
    assert (str(typo.error), typo.report) == ("KeyError: 'typo'", None)
    assert __file__ in typo.error.__notes__[0]


def test_a_limit_on_time_rules_out_the_most_work_a_second():
    choices, work = {"batch": [64, 1024, 16_384]}, lambda batch: batch
    assert xpujax.search(layers, choices, work=work)[0].choice == {"batch": 16_384}
    found = xpujax.search(layers, choices, work=work, max_seconds=layers(1024).report().seconds)
    assert [plan.choice["batch"] for plan in found] == [1024, 64, 16_384]
    assert "the limit" in str(found[2].error)


def test_ties_and_the_pareto_front_are_marked():
    found = xpujax.search(
        layers, {"batch": [16_384, 16_383, 512], "dtype": ["float16"]}, work=lambda batch, **_: batch
    )
    marks = [line.split()[0] for line in str(found).splitlines()[1:4]]
    assert [mark.rstrip("*") for mark in marks] == ["1=", "1=", "3"]
    assert "too close to tell apart" in str(found)
    points = [(plan.seconds / plan.choice["batch"], plan.report.peak_bytes) for plan in found]
    beaten = [any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points) for p in points]
    assert [not mark.endswith("*") for mark in marks] == beaten


def test_a_plan_that_is_slower_and_larger_is_off_the_front():
    plans = json.loads(xpujax.search(layers, {"depth": [3, 2]}, prune=False).to_json())["plans"]
    assert [(plan["rank"], plan["pareto"]) for plan in plans] == [(1, True), (2, False)]


def test_a_plans_report_is_the_programs_own():
    report, own = xpujax.search(layers, {"depth": [3]})[0].report, layers(depth=3).report()
    assert (report.seconds, report.peak_bytes, report.fits) == (own.seconds, own.peak_bytes, True)
    assert json.loads(report.to_json()) == json.loads(own.to_json())
    assert (str(report), report.table(1), report.by("op")) == (str(own), own.table(1), own.by("op"))
    assert own.kernels[0].name in report.to_html()


def test_json_and_csv_have_the_same_rows():
    found = xpujax.search(lambda size, rank: outer(size), {"size": [1 << 18, 100], "rank": ['a,"b"']})
    best, large = json.loads(found.to_json())["plans"]
    assert best["choice"] == {"size": 100, "rank": 'a,"b"'}
    assert (best["seconds"], best["error"]) == (found[0].report.seconds, None)
    assert (large["rank"], large["needed"]) == (None, found[1].error.needed)
    rows = list(csv.DictReader(io.StringIO(found.to_csv())))
    assert [(row["choice.rank"], row["rank"]) for row in rows] == [('a,"b"', "1"), ('a,"b"', "")]
    assert [float(row["seconds"]) for row in rows] == [best["seconds"], large["seconds"]]


def test_meshes():
    assert xpujax.meshes(4, "a", "b") == [{"a": 4, "b": 1}, {"a": 2, "b": 2}, {"a": 1, "b": 4}]
    assert len(xpujax.meshes(64, "a", "b", "c")) == 28
    assert xpujax.meshes([2, 3], "a") == [{"a": 2}, {"a": 3}]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"batch": range(10**6), "depth": range(10**6)}, "1,000,000,000,000 combinations"),
        ({"batch": itertools.count()}, "past the limit"),
        ({"dtype": "float32"}, "must be a list"),
        ({"batch": []}, "batch has no choices"),
        ({"bach": [1]}, "layers cannot be called with bach"),
        ({"chip": ["xpu9"]}, "xpu9"),
        ({"devices": [0]}, "devices=0"),
    ],
)
def test_bad_choices_are_refused_before_any_work(choices, message):
    with pytest.raises(xpujax.XpuError, match=message):
        xpujax.search(layers, choices)


@pytest.mark.parametrize("arguments", [(8,), (8, "a", "a"), (0, "a"), (16_384, *"abcdefghijkl")])
def test_bad_meshes_are_refused(arguments):
    with pytest.raises(OptionError):
        xpujax.meshes(*arguments)
