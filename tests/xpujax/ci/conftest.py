import os
import subprocess
import sys
import textwrap

import pytest

import xpujax


class Project:
    """A folder of tests, which pytest runs in a process of its own with only the plugins that matter."""

    def __init__(self, path):
        self.path = path

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))

    def python(self, *arguments):
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")
        } | {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "-p xpujax -p xdist -p timeout -p rerunfailures",
            "PYTHONPATH": os.path.dirname(xpujax.__path__[0]),
        }
        return subprocess.run(
            [sys.executable, *arguments], cwd=self.path, env=environment, capture_output=True, text=True
        )

    def pytest(self, *arguments):
        return self.python("-m", "pytest", *arguments)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project")
