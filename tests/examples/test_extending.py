import re
from pathlib import Path

import pytest

from tests.test_docs import run

pytestmark = pytest.mark.sweep

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_kernels_go_into_an_unmodified_model(tmp_path):
    status, output = run(f"python {EXAMPLES}/fused_kernels.py", tmp_path)
    assert status == 0 and "Matches: {'rms_norm': 3, 'swiglu': 3}" in output, output
    assert re.search(r"Estimated time: .* \(-[1-9]\d?\.\d%\)", output)
    assert "fused_swiglu" in (tmp_path / "after.json").read_text()


def test_they_go_into_an_unmodified_script(tmp_path):
    plain, rewritten = (
        run(f"xpujax run {option} {EXAMPLES}/flax_mlp.py", tmp_path)[1]
        for option in ("", f"--passes {EXAMPLES}/fused_kernels.py:PASSES")
    )
    assert "swiglu: 3 matches" in rewritten and "swiglu" not in plain, rewritten
    assert abs(float(plain.split()[0]) - float(rewritten.split()[0])) < 1e-3


def test_a_vendors_attention_takes_its_stated_time(tmp_path):
    status, output = run(f"python {EXAMPLES}/vendor_attention.py", tmp_path)
    own, stated = map(float, re.findall(r"([\d.]+) ms", output))
    assert status == 0 and stated < own and "is stated, not modelled" in output
