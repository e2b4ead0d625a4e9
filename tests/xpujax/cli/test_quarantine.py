import pytest

from xpujax.cli import main

# As Paddle's CI prints it: CTest's own list comes first, and holds tests that later passed.
PADDLE_LOG = """\
The following tests FAILED:
\t  7 - test_flaky (Failed)
========================================
There are failed tests, which have been executed re-run,but success rate is less than 50%:
+ echo 'Summary Failed Tests... '
Summary Failed Tests... 
========================================
The following tests FAILED: 
+ sort -u

\t 12 - test_conv (Failed)
\t 12 - test_conv (Timeout)
\t1345 - test_pool (Subprocess aborted)                  RUN_TYPE
+ EXCODE=8
\t  9 - after_the_end (Failed)
"""  # noqa: W291


def log_of(*names):
    entries = "".join(f"\t  1 - {name} (Failed)\n" for name in names)
    return f"Summary Failed Tests... \n{'=' * 40}\nThe following tests FAILED: \n{entries}"


@pytest.fixture
def quarantine(tmp_path, capsys):
    def run(logs, *arguments):
        for number, log in enumerate(logs):
            (tmp_path / f"{number}.log").write_bytes(log if isinstance(log, bytes) else log.encode())
        assert main(["quarantine", *(str(tmp_path / f"{n}.log") for n in range(len(logs))), *arguments]) == 0
        out, err = capsys.readouterr()
        return [line for line in out.splitlines() if not line.startswith("#")], err

    return run


@pytest.mark.parametrize(
    "line",
    [
        "{}\n",
        "{}\r\n",
        "2026-01-02 03:04:05 {}\n",
        "2026-01-02 03:04:05{}\n",
        "test\tRun pytest\t2026-01-02T03:04:05.1234567Z {}\n",
        "[03:04:05]\x1b[0;31m{}\x1b[0m\x1b[K\n",
        "2026-01-02 03:04:05,123 - INFO (Main) - {}\n",
    ],
)
def test_logs_with_timestamps_and_colours(quarantine, line):
    log = "".join(map(line.format, PADDLE_LOG.splitlines()))
    for data in log.encode(), log.encode("utf-8-sig"), log.encode("utf-16"), b"\xff\xc3\n" + log.encode():
        assert quarantine([data], "-n", "1")[0] == ["test_conv", "test_pool"]


def test_tests_must_fail_in_enough_ordinary_runs(quarantine):
    twenty = [f"t{number}" for number in range(19)] + ["a%2Db"]
    logs = [log_of("a%2Db", "c", "pytest.session") * 2, log_of(*twenty), log_of(*twenty, "c"), "3 passed"]
    names, notes = quarantine([*logs, log_of("pytest.session"), log_of()])
    assert names == ["a%2Db"]
    assert "2.log: ignoring a run with 21 failures" in notes
    assert "3.log: no failure summary" in notes
    assert "5.log: ignoring a summary that lists no tests" in notes
    assert quarantine(logs, "--max-failures", "21")[0] == ["a%2Db", "c"]
    assert quarantine(logs, "--min-runs", "4")[0] == []


def test_an_existing_list_is_added_to(quarantine, tmp_path):
    (tmp_path / "list.txt").write_text("old  # since May\na-b")
    for _ in range(2):
        assert quarantine([log_of("new", "a%2Db")], "-n1", "-o", str(tmp_path / "list.txt"))[0] == []
        assert (tmp_path / "list.txt").read_text() == "old  # since May\na-b\nnew\n"


def test_a_log_named_twice_counts_once(tmp_path, capsys):
    (tmp_path / "a.log").write_text(log_of("test_a"))
    assert main(["quarantine", "-n2", str(tmp_path / "a.log"), f"{tmp_path}/../{tmp_path.name}/a.log"]) == 0
    assert "test_a" not in capsys.readouterr().out


def test_bad_arguments(tmp_path, capsys):
    assert main(["quarantine", str(tmp_path / "missing.log")]) == 1
    assert "missing.log" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["quarantine", "a.log", "-n0"])
    assert "from 1 up" in capsys.readouterr().err
