"""`--xpu-summary`: gathers every kind of failure, and ends the run with one block that lists them."""

from __future__ import annotations

import faulthandler
import importlib
import os
import sys
import threading
from collections.abc import Generator
from typing import Any

import pytest

from xpujax.ci import summary
from xpujax.ci.names import SESSION


class SummaryPlugin:
    def __init__(self) -> None:
        self._failures: set[tuple[str, object]] = set()  # an id, and the pytest-xdist worker if there is one
        self._rerun: set[str] = set()
        self._awaiting_rerun: set[str] = set()
        self._crashes_outside_tests = 0
        self._was_cancelled = False
        self._timer: threading.Timer | None = None

    @property
    def _failed(self) -> set[str]:
        return {test_id for test_id, _ in self._failures} | self._awaiting_rerun

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._failures.add((SESSION if report.nodeid in ("", ".") else report.nodeid, None))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        _defuse_quoted_summaries(report)
        attempt = report.nodeid, getattr(report, "node", None)
        if str(report.outcome) == "rerun":
            self._failures.discard(attempt)  # its subtests have been reported as failed already
            self._rerun.add(report.nodeid)
            self._awaiting_rerun.add(report.nodeid)
            return
        if report.when == "setup":
            self._awaiting_rerun.discard(report.nodeid)
        if report.failed and not hasattr(report, "wasxfail"):
            self._failures.add(attempt)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self._crashes_outside_tests += error not in (None, "keyboard-interrupt")

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_handlecrashitem(self) -> None:
        self._crashes_outside_tests -= 1

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # pytest raises subclasses of it to stop at a collection error or at --maxfail.
        self._was_cancelled = excinfo.type is KeyboardInterrupt

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        yield
        if self._was_cancelled:
            return
        is_unexplained = session.exitstatus == pytest.ExitCode.TESTS_FAILED and not self._failed
        is_broken = session.exitstatus == pytest.ExitCode.INTERNAL_ERROR or self._crashes_outside_tests > 0
        if is_unexplained or is_broken:
            self._failures.add((SESSION, None))
        if self._failed:
            session.exitstatus = summary.EXIT_CODE

    @pytest.hookimpl(trylast=True)  # a monitor takes all that follows the heading for test names
    def pytest_unconfigure(self) -> None:
        failed = self._failed
        if flaky := self._rerun - failed:
            print(*summary.flaky_block(flaky), sep="\n", flush=True)
        if failed:
            print(*summary.failed_block(failed, bool(self._rerun & failed)), sep="\n", flush=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> bool | None:
        """Replaces pytest-timeout's thread method, which would end the process without a summary."""
        if settings.method != "thread":
            return None
        self._timer = threading.Timer(settings.timeout, self._end_at_timeout, (item, settings))
        self._timer.start()
        return True

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
            self._timer = None

    def _end_at_timeout(self, item: pytest.Item, settings: Any) -> None:
        if (
            not settings.disable_debugger_detection
            and importlib.import_module("pytest_timeout").is_debugging()
        ):
            return
        try:
            captured = ""
            if capture := item.config.pluginmanager.getplugin("capturemanager"):
                capture.suspend_global_capture()
                captured = _defused("".join(capture.read_global_capture()))
            print(f"\n{captured}\nTimeout (>{settings.timeout}s) in {item.nodeid}", flush=True)
            faulthandler.dump_traceback(sys.__stderr__ or 2)
            self._failures.add((item.nodeid, None))
            self.pytest_unconfigure()
        finally:
            os._exit(summary.EXIT_CODE)


def _defused(text: str) -> str:
    return text.replace(summary.HEADING, "Summary Failed Tests (quoted)")


def _defuse_quoted_summaries(report: pytest.TestReport) -> None:
    """A test that prints a summary, as one that runs pytest does, must not pass it off as this run's."""
    report.sections[:] = [(title, _defused(text)) for title, text in report.sections]
    if not report.passed and not report.skipped and summary.HEADING in report.longreprtext:
        report.longrepr = _defused(report.longreprtext)
