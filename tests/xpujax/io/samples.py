import json
from pathlib import Path

PADDLE = Path(__file__).parent / "paddle"
INDEX = json.loads((PADDLE / "index.json").read_text())["files"]


def contents(tensors):
    """What must survive a file: the order, and each tensor's dtype, shape and bits."""
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()]
