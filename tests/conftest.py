import os
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# Set in the environment, so that the processes that tests start get them too.
for name in [name for name in os.environ if name.startswith(("XPUJAX_", "XPUAPI_", "XPUSIM_", "XPU_"))]:
    if name != "XPUJAX_QUICK_START":  # every test has to pass either way
        del os.environ[name]
_cache = tempfile.TemporaryDirectory(prefix="xpujax-tests-", ignore_cleanup_errors=True)
os.environ.update(XPUJAX_VERIFY="1", XPUJAX_CACHE_DIR=_cache.name)
_state = tempfile.TemporaryDirectory(prefix="xpujax-tests-")
os.environ["XDG_STATE_HOME"] = _state.name  # where a skip-run keeps originals

# A shell starts a background job with SIGINT ignored, and Python then installs no handler. The tests of
# Ctrl-C need one, and with it the processes that they start no longer inherit the ignoring.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def chip_file(tmp_path):
    """Writes a chip that differs from xpu2 by some lines of TOML."""

    def write(*lines, name="custom"):
        path = tmp_path / f"{name}.toml"
        path.write_text("\n".join(['base = "xpu2"', *lines]))
        return path

    return write


def pytest_unconfigure():
    _cache.cleanup()
    _state.cleanup()
