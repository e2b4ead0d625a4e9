import collections
import concurrent.futures
import dataclasses
import os

import numpy as np
import pytest

import xpujax
from xpujax.runtime.native import cache, engine
from xpujax.runtime.native.host import host


@pytest.fixture
def folder(tmp_path):
    with xpujax.options(cache_dir=tmp_path / "cache"):
        yield tmp_path / "cache"


@pytest.fixture
def translations_in_a_new_process(monkeypatch):
    def run():
        translated, translate = [], engine.translate
        with monkeypatch.context() as patch:
            patch.setattr(engine, "_kernels", collections.OrderedDict())
            patch.setattr(engine, "translate", lambda *args: translated.append(args) or translate(*args))
            assert xpujax.jit(lambda x: x * 3)(np.arange(3.0)).tolist() == [0, 3, 6]
        return len(translated)

    return run


def test_a_kernel_is_translated_once(folder, translations_in_a_new_process):
    assert [translations_in_a_new_process() for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-100] + bytes([x[-100] ^ 1]) + x[-99:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_entry_is_rebuilt(folder, translations_in_a_new_process, damage):
    translations_in_a_new_process()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [translations_in_a_new_process() for _ in range(2)] == [1, 0]


def test_an_entry_under_another_name_is_not_used(folder):
    cache.cached("a", host(), lambda: b"a")
    (first,) = folder.iterdir()
    cache.cached("b", host(), lambda: b"b")
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert cache.cached("b", host(), lambda: b"b") == b"b"


def test_the_cpu_and_the_version_are_in_the_key(folder, monkeypatch):
    cache.cached("k", host(), lambda: b"first")
    assert cache.cached("k", dataclasses.replace(host(), cpu="other"), lambda: b"second") == b"second"
    monkeypatch.setattr(cache, "version", lambda: "next")
    assert cache.cached("k", host(), lambda: b"third") == b"third"


def test_the_size_is_bounded_and_other_files_are_left(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 20_000)
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    os.utime(folder / "notes.txt", (0, 0))
    for number in range(100):
        cache.cached(str(number), host(), lambda: bytes(1000))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 20_000
    assert (folder / "notes.txt").read_text() == "mine"


def test_writers_at_once_only_ever_see_whole_entries(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 200_000)

    def fetch(number):
        with xpujax.options(cache_dir=folder):
            return cache.cached(str(number), host(), lambda: bytes([number]) * 30_000)

    numbers = list(range(10)) * 30
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fetch, numbers)) == [bytes([number]) * 30_000 for number in numbers]


def test_an_unusable_folder_only_costs_time(folder, translations_in_a_new_process):
    folder.write_text("a file")
    assert [translations_in_a_new_process() for _ in range(2)] == [1, 1]


def test_it_can_be_turned_off(tmp_path, monkeypatch, translations_in_a_new_process):
    monkeypatch.chdir(tmp_path)
    with xpujax.options(cache_dir=" Off"):
        assert [translations_in_a_new_process() for _ in range(2)] == [1, 1]
    assert not list(tmp_path.iterdir())
