"""The pytest plugin. Every pytest run imports it, so it only adds options until one of them is given."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("xpujax")
    group.addoption(
        "--xpu-summary",
        action="store_true",
        help="end a failing run with Paddle's 'Summary Failed Tests...' block and exit with 8",
    )
    group.addoption("--xpu-disable-list", metavar="FILE", help="skip the tests that FILE names, one per line")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("xpu_disable_list") is not None:
        from xpujax.ci.disable_plugin import DisablePlugin

        config.pluginmanager.register(DisablePlugin(config), "xpujax-disable-list")
    # pytest-xdist's workers send their reports to the controller, which alone sums up.
    if config.getoption("xpu_summary") and not hasattr(config, "workerinput"):
        from xpujax.ci.summary_plugin import SummaryPlugin

        config.pluginmanager.register(SummaryPlugin(), "xpujax-summary")
