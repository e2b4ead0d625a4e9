import pickle
import re
import shutil
import signal
import struct
import subprocess
import sys
import tracemalloc
import warnings

import jax
import ml_dtypes
import numpy as np
import pytest

import xpujax
from tests.xpujax.io.samples import PADDLE, contents
from xpujax import FormatError, io

pytestmark = pytest.mark.filterwarnings("ignore:.*JAX will narrow")

FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
OTHERS = ["bool", "complex64", "complex128", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))]
ONE = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}


def record(descriptor=b"\x08\x05\x10\x02\x10\x03", data=bytes(24), version=0, lod=bytes(8), tensor_version=0):
    return (
        struct.pack("<I", version)
        + lod
        + struct.pack("<Ii", tensor_version, len(descriptor))
        + descriptor
        + data
    )


@pytest.mark.parametrize("dtype", FLOATS + OTHERS)
def test_random_tensors_round_trip(dtype, tmp_path):
    rng = np.random.default_rng(list(dtype.encode()))
    shapes = [(), (0,), (2, 0, 3), (300,), *(tuple(rng.integers(0, 5, rng.integers(5))) for _ in range(30))]
    tensors, lod = {}, {}
    for number, shape in enumerate(shapes):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        array = rng.integers(0, 2 if dtype == "bool" else 256, size, np.uint8).view(dtype).reshape(shape)
        tensors[f"t{number}"] = array.T if rng.random() < 0.5 else array
        lod[f"t{number}"] = [
            rng.integers(0, 2**40, rng.integers(5)).cumsum().tolist() for _ in range(rng.integers(3))
        ]
    path = tmp_path / "random.pdiparams"
    io.save_combine(path, io.Weights(tensors, lod))
    for source in path, str(path), path.read_bytes(), bytearray(path.read_bytes()):
        loaded = io.load_combine(source, list(tensors))
        assert contents(loaded) == contents(tensors)
        assert loaded.lod == lod


def test_a_record_has_paddles_layout(tmp_path):
    for tensor in ONE["w"], ONE["w"].astype(">f4"), jax.numpy.asarray(ONE["w"]):
        io.save_combine(tmp_path / "new/folder/w", [tensor])
        assert (tmp_path / "new/folder/w").read_bytes() == record(data=ONE["w"].tobytes())


def test_packed_dims_and_positions():
    weights = io.load_combine(record(b"\x08\x05\x12\x02\x02\x03") * 2)
    assert {name: array.shape for name, array in weights.items()} == {0: (2, 3), 1: (2, 3)}


def test_fp16_options_cast_floats_only(tmp_path):
    tensors = io.Weights(
        {dtype: np.array([0, 1.5]).astype(dtype) for dtype in FLOATS + OTHERS}, {"float32": [[0, 2]]}
    )
    io.save_combine(tmp_path / "full", tensors)
    io.save_combine(tmp_path / "half", tensors, save_as_fp16=True)
    expected = tensors | {dtype: np.float16([0, 1.5]) for dtype in FLOATS}
    for loaded in (
        io.load_combine(tmp_path / "half", tensors),
        io.load_combine(tmp_path / "full", tensors, True),
    ):
        assert contents(loaded) == contents(expected)
        assert loaded.lod["float32"] == [[0, 2]]


def test_overflow_to_fp16_warns_at_the_callers_line(tmp_path):
    io.save_combine(tmp_path / "w", [np.array([1, 7e4, np.inf], ml_dtypes.bfloat16)])
    with pytest.warns(UserWarning, match="'big': 1 of 3 values") as caught:
        assert io.load_combine(tmp_path / "w", ["big"], True)["big"].tolist() == [1, np.inf, np.inf]
    assert [warning.filename for warning in caught] == [__file__]


def test_64_bit_tensors_keep_their_width_and_warn_unless_x64_is_on(tmp_path):
    io.save_combine(tmp_path / "w", [np.int64([2**40]), np.float32([1])])
    with pytest.warns(UserWarning, match="narrow the 64-bit tensors 'ids' to") as caught:
        assert io.load_combine(tmp_path / "w", ["ids", "w"])["ids"].tolist() == [2**40]
    assert [warning.filename for warning in caught] == [__file__]
    with jax.enable_x64(True), warnings.catch_warnings(action="error"):
        io.load(tmp_path / "w")


def test_weights_keep_their_lod_when_copied():
    weights = io.Weights(ONE, lod={"w": [np.array([0, 2])]})
    for copy in weights.copy(), io.Weights(weights), weights | {}, pickle.loads(pickle.dumps(weights)):
        assert copy.lod == {"w": [[0, 2]]}
    with pytest.raises(ValueError, match="'v', but no such tensor"):
        io.Weights(ONE, lod={"v": [[0]]})


def test_every_cut_is_refused(tmp_path):
    data = (PADDLE / "v3/lod.pdiparams").read_bytes()
    for length in range(len(data)):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(FormatError, match=r"cut: (tensor \d \('[abc]'\), offset \d+|offset 0: .* empty)"):
            io.load_combine(tmp_path / "cut", ["a", "b", "c"])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (record(version=1), "offset 50: unknown record version 1"),
        (record(tensor_version=7), "offset 62: unknown tensor version 7"),
        (record(b"\x08\x13"), "offset 70: unknown dtype 19"),
        (record(b"\x10\x02"), "offset 70: the descriptor has no dtype"),
        (record(b"\x08\x05\x10\x80"), "offset 70: the descriptor is damaged"),
        (record(b"\x08\x05\x10" + b"\xff" * 9 + b"\x01"), "negative"),
        (record(b"\x08\x05" + b"\x10\x01" * 65), "65 dimensions"),
        (record(b"\x08\x05\x10\x00" + b"\x10\xff\xff\xff\x7f" * 3), "too large for any file"),
        (record(b"\x08\x05\x10\x80\x80\x80\x80\x04"), "needs 4294967296 bytes, but 24 remain"),
        (record(lod=struct.pack("<Q", 2**60)), "offset 54: 1152921504606846976 LoD levels"),
        (record(lod=struct.pack("<QQ", 1, 2**33)), "a LoD level needs 8589934592 bytes"),
        (record(lod=struct.pack("<QQ", 1, 3)), "offset 62: a LoD level of 3 bytes"),
        (bytes(16) + b"\xff\xff\xff\x7f", "a descriptor of 2147483647 bytes"),
        (b"", "offset 50: the file holds 1 tensors, but 2 names were given"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_names_the_tensor_and_allocates_nothing(second, message):
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=r"<bytes>: tensor 1 \('b'\), .*" + re.escape(message)):
            io.load_combine(record() + second, ["a", "b"])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("extra", [b"\0", b"\n" * 40, record()], ids=len)
def test_trailing_bytes(extra):
    with pytest.raises(FormatError, match=r"tensor 1 \(in trailing bytes.*offset 50"):
        io.load_combine(record() + extra, ["a"])


def test_unusable_names():
    with pytest.raises(ValueError, match="'a' more than once"):
        io.load_combine(record() * 2, ["a", "a"])
    with pytest.raises(TypeError, match="list of names"):
        io.load_combine(record() * 2, "ab")


def test_the_program_beside_the_file(tmp_path):
    path = shutil.copy(PADDLE / "v2/mlp.pdiparams", tmp_path / "model.v1.pdiparams")
    (tmp_path / "model.v1.json").write_text('{"hidden_size": 16}')
    assert list(io.load_combine(path)) == [0, 1, 2, 3]
    shutil.copy(PADDLE / "v2/mlp.pdmodel", tmp_path / "model.v1.pdmodel")
    weights = io.load_combine(path)
    assert list(weights) == ["linear_0.b_0", "linear_0.w_0", "linear_1.b_0", "linear_1.w_0"]

    with pytest.warns(UserWarning, match="expects the tensors sorted by name"):
        io.save_combine(path, dict(reversed(weights.items())))
    with pytest.raises(FormatError, match=r"'linear_0.b_0'.*is \[16, 4\], but .*pdmodel declares \[16\]"):
        io.load_combine(path)

    shutil.copy(PADDLE / "v3/conv.json", tmp_path / "model.v1.json")
    with pytest.raises(FormatError, match=r"holds 4 tensors, but .*model.v1.json names 8"):
        io.load_combine(path)
    (tmp_path / "model.v1.json").write_text('{"base_code": {"ma')
    with pytest.raises(FormatError, match=r"model.v1.json: cannot read the names"):
        io.load_combine(path)
    assert list(io.load_combine(path, iter("abcd"))) == list("abcd")


@pytest.mark.parametrize(
    ("tensors", "overwrite", "error", "message"),
    [
        (ONE, False, FileExistsError, "overwrite is False"),
        (ONE | {"text": np.array(["a"])}, True, TypeError, "'text' has dtype <U1"),
        (ONE | {"layer": ONE}, True, TypeError, "'layer' is a mapping"),
        (io.Weights(ONE, {"w": [[0, -1]]}), True, ValueError, "LoD of tensor 'w'"),
        (ONE["w"], True, TypeError, "a mapping or a list"),
        ({}, True, ValueError, "no tensors"),
    ],
)
def test_a_failed_save_leaves_the_old_file(tensors, overwrite, error, message, tmp_path):
    (tmp_path / "w").write_bytes(b"old")
    with pytest.raises(error, match=message):
        io.save_combine(tmp_path / "w", tensors, overwrite)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("w", b"old")]


def test_a_killed_save_leaves_the_old_file(tmp_path):
    script = """
import os, signal, sys, numpy, xpujax
class Fatal:
    def __array__(self, *args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)
xpujax.io.save_combine(sys.argv[1], [numpy.ones(100_000), Fatal()])
"""
    (tmp_path / "w").write_bytes(b"old")
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "w"]).returncode == -signal.SIGKILL
    assert (tmp_path / "w").read_bytes() == b"old"


def test_saving_over_the_mapped_file_keeps_arrays_links_and_mode(tmp_path):
    io.save_combine(tmp_path / "w", ONE, overwrite=False)
    (tmp_path / "w").chmod(0o640)
    (tmp_path / "link").symlink_to("w")
    old = io.load(tmp_path / "link")[0]
    io.save_combine(tmp_path / "link", [old + 1, old])
    assert contents(io.load(tmp_path / "w")) == contents({0: ONE["w"] + 1, 1: ONE["w"]})
    assert old.tolist() == ONE["w"].tolist()
    assert (tmp_path / "w").stat().st_mode & 0o777 == 0o640
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "w"]
    with pytest.raises(OSError, match="Not a regular file"):
        io.save_combine(tmp_path, ONE)


def test_skip_run_casts_nothing_and_never_saves_zeros_for_weights(tmp_path):
    io.save_combine(tmp_path / "w", ONE)
    with xpujax.options(skip_run=True), pytest.warns(UserWarning, match="skip-run left 0 unread"):
        weights = io.load_combine(tmp_path / "w", load_as_fp16=True)
    assert (weights[0].dtype, weights[0].shape, weights[0].strides) == (np.float16, (2, 3), (0, 0))
    with pytest.raises(xpujax.XpuError, match="no values to save"):
        io.save_combine(tmp_path / "w", weights)
    assert io.load(tmp_path / "w")[0].tolist() == ONE["w"].tolist()
