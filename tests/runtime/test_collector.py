import gc

from xpujax.runtime.collector import collector_paused


def test_what_a_compile_makes_is_not_walked_as_young():
    collections = []

    def note(phase, info):
        collections.append(info["generation"])

    with collector_paused():
        kept = [[] for _ in range(50_000)]
        gc.callbacks.append(note)
    try:
        kept.append([])
    finally:
        gc.callbacks.remove(note)
    assert gc.isenabled()
    assert collections == []


def test_what_the_user_has_frozen_stays_frozen():
    gc.freeze()
    try:
        with collector_paused():
            kept = [[] for _ in range(50_000)]
        assert gc.get_freeze_count() > 10_000
        assert any(x is kept for x in gc.get_objects())
    finally:
        gc.unfreeze()
