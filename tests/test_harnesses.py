"""A sample of JAX's own harnesses. They set JAX's flags as they load, so they get a process of their own."""

import subprocess
import sys
from pathlib import Path


def test_a_sample_agrees_with_the_cpu():
    command = [sys.executable, "-m", "tests.harnesses", "--every", "400"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
