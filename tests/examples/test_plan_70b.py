import json
import math
import re

import jax
import pytest

from examples import decoder, plan_70b
from tests.xpujax.backend.worker import ROOT, python

pytestmark = pytest.mark.sweep

TINY = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "vocab_size": 1024}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def run(example, *words):
    return python(ROOT / "examples" / example, *words, JAX_PLATFORMS="cpu", XPUJAX_THREADS="1")


def test_a_plan_is_within_what_the_chips_can_do():
    report = plan_70b.plan(plan_70b.MODELS["8b"], 8, 2, 16, 1024)
    assert report.fits
    assert report.peak_bytes > 8e9 * 12 / 16  # a sixteenth of the weights and of Adam's two moments
    assert report.matrix_flops > 6 * 7.5e9 * 1024
    assert 0 < report.exposed_seconds < report.seconds


@pytest.mark.parametrize(
    ("name", "billions"),
    [("8b", 8.03), ("70b", 70.55), ("405b", 405.85), ("qwen2.5-72b", 72.71), ("mixtral-8x7b", 46.70)],
)
def test_a_config_gives_the_models_size(name, billions):
    weights = decoder.weights(plan_70b.MODELS[name], plan_70b.mesh_of(1, 1), "float32", None)
    assert round(sum(math.prod(x.shape) for x in jax.tree.leaves(weights)) / 1e9, 2) == billions


def test_from_a_config_to_both_plans(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(TINY | {"model_type": "mixtral", "num_local_experts": 4})
    )
    done = run("plan_70b.py", "--model", tmp_path, "--chips", "2", "--length", "128", "--mesh", "2 x 1")
    assert done.returncode == 0, done.stderr
    assert re.search(r"Best of 2: data=2 tensor=1 remat=\w+ microbatches=1, .* for train_step", done.stdout)
    assert re.search(r"Best of 3: tensor=1 batch=\d+, .* for decode_step", done.stdout)


def test_a_mesh_must_hold_all_the_chips():
    assert "whose product is 64" in run("plan_70b.py", "--model", "8B", "--mesh", "8x4").stderr


def test_the_tuned_kernel_is_right():
    done = run("tune_pallas.py")
    assert "The winner's values are right." in done.stdout, done.stderr
    assert "bytes of matrix buffer" in done.stdout
