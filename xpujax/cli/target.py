"""The TARGET of `lower` and `view`: a StableHLO file, or a Python function with its arguments' shapes."""

from __future__ import annotations

import argparse
import ast
import contextlib
import functools
import os
import re
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from xpujax.frontend.jitted import Jitted, jit
from xpujax.frontend.stages import Lowered, from_stablehlo
from xpujax.runtime.errors import OptionError, XpuError
from xpujax.runtime.ir.dtypes import BY_NAME, INDEX, TOKEN
from xpujax.runtime.ir.source import error_text
from xpujax.settings import options

_DTYPES = {
    name: dtype.numpy
    for dtype in BY_NAME.values()
    if dtype not in (INDEX, TOKEN)
    for name in (
        dtype.name,
        dtype.numpy.name,
        re.sub(r"^i", "s", dtype.name),
        dtype.name.replace("bool", "pred"),
    )
}
_PYTHON_TARGET = re.compile(
    r"(?P<file>.+?\.py)(?::+\s*(?P<name>[\w.]*)(?:\((?P<call>.*)\)|[\s:](?P<rest>.*))?)?", re.IGNORECASE
)
_HOW = "write a shape like f32[8,128], a tree like {w: bf16[4,4], b: bf16[4]}, or a Python literal"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="TARGET", nargs="?", help="file.py:function, a StableHLO file, or - for stdin"
    )
    parser.add_argument("arguments", metavar="ARGUMENT", nargs="*", help=_HOW)
    parser.add_argument("--chip", help="a chip's name or a TOML file")
    parser.add_argument("--present-as", metavar="tpu", help="have libraries take their TPU path")
    parser.add_argument("--matmul", metavar="MODE", help="exact, tf32, int16 or chip")
    parser.add_argument(
        "--donate", metavar="N", type=int, action="append", help="donate argument N (from 0); may be repeated"
    )


def is_target(word: str | None) -> bool:
    text = (word or "").strip()
    is_function = text.rpartition(":")[0].strip().lower().endswith(".py")
    return text == "-" or is_function or os.path.exists(text) or text.lower().endswith(".mlir")


def load(arguments: argparse.Namespace) -> Lowered:
    if arguments.target is None:
        raise OptionError("name a TARGET: file.py:function, a StableHLO file, or - for stdin")
    names = ("chip", "present_as", "matmul", "passes")
    chosen = {name: value for name in names if (value := getattr(arguments, name))}
    target = arguments.target.strip()
    with options(**chosen):
        if target == "-" and not (arguments.arguments or arguments.donate):
            return from_stablehlo(sys.stdin.buffer.read())
        return lower(target, Path(), arguments.arguments, arguments.donate)


def lower(
    target: str, folder: Path, words: Sequence[str] = (), donate: Sequence[int] | None = None
) -> Lowered:
    """A relative path starts from `folder`."""
    if match := _PYTHON_TARGET.fullmatch(target):
        words = [match["call"] or match["rest"] or "", *words]
        return _from_python(folder / match["file"], match["name"], words, donate)
    if words or donate:
        raise OptionError(f"{target} is read as StableHLO, which states its own arguments")
    return from_stablehlo((folder / target).read_bytes())


def _from_python(file: Path, name: str | None, words: Sequence[str], donate: Sequence[int] | None) -> Lowered:
    if not name:
        raise OptionError(f"say which function to compile, as in {file}:main")
    args, kwargs = _parse_arguments(words)
    shapes = _shapes_in((args, kwargs))
    is_wide = any(jax.dtypes.canonicalize_dtype(x.dtype, True) != x.dtype for x in shapes)
    with naming_the_users_line(), jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        function = find_function(file, name)
        if not shapes:
            match function(*args, **kwargs):
                case Lowered() as lowered:
                    return lowered
                case (built, tuple() | list() as built_args) if callable(built):
                    return jit(built, donate_argnums=donate).lower(*built_args)  # type: ignore[no-any-return]
        if isinstance(function, jax.stages.Wrapped) and not donate:
            donate = _donated_by_jax(function, args, kwargs)
        if not isinstance(function, Jitted) or donate:
            function = jit(
                function,
                static_argnums=[k for k, x in enumerate(args) if not _shapes_in(x)],
                static_argnames=[key for key, x in kwargs.items() if not _shapes_in(x)],
                donate_argnums=donate,
            )
        return function.lower(*args, **kwargs)  # type: ignore[no-any-return]


def _donated_by_jax(jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """`jax.jit` forgets its donations when it is called inside another function."""
    infos = [jax.tree.leaves(info) for info in jitted.trace(*args, **kwargs).args_info[0]]
    traced = [k for k, x in enumerate(args) if len(infos) == len(args) or _shapes_in(x)]
    return [k for k, leaves in zip(traced, infos, strict=False) if any(leaf.donated for leaf in leaves)]


def find_function(file: Path, name: str) -> Any:
    path = file.resolve(strict=True)
    sys.path.insert(0, str(path.parent))
    with contextlib.redirect_stdout(sys.stderr):  # the file's own prints stay out of a pipe
        names = runpy.run_path(str(path), run_name=path.stem)
    first, *attributes = name.split(".")
    if first not in names:
        own = [key for key, x in names.items() if callable(x) and getattr(x, "__module__", "") == path.stem]
        raise OptionError(f"{file} has no function {first!r}; it defines {', '.join(own) or 'none'}")
    return functools.reduce(getattr, attributes, names[first])


@contextlib.contextmanager
def naming_the_users_line() -> Iterator[None]:
    try:
        yield
    except (XpuError, OSError):
        raise
    except Exception as error:
        raise XpuError(error_text(error)) from None


def _shapes_in(tree: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.ShapeDtypeStruct)]


def _split(text: str) -> Iterator[str]:
    """At the spaces and commas that are outside brackets and quotes, wherever the shell has split."""
    depth, piece = 0, ""
    for token in re.findall(r"""'[^']*'|"[^"]*"|\s*=\s*|.""", text):
        depth += (token in "([{") - (token in ")]}")
        if depth > 0 or token.strip(", \t"):
            piece += token
        elif piece:
            yield piece
            piece = ""
    yield from filter(None, [piece])


def _parse_arguments(words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """Shapes become `ShapeDtypeStruct`s."""
    args, kwargs = [], {}
    for text in _split(" ".join(words)):
        if keyword := re.fullmatch(r"(\w+)\s*=\s*(.*)", text):
            kwargs[keyword[1]] = _parse(keyword[2])
        else:
            args.append(_parse(text))
    return args, kwargs


def _parse(text: str) -> Any:
    python = re.sub(r"(?<=\w)\s*\[\s*\]", "[()]", re.sub(r"(?<=\d)x(?=\d[\dx]*\])", ",", text))
    try:
        return _value(ast.parse(python, mode="eval").body)
    except (SyntaxError, ValueError, TypeError) as error:
        cause = f"{error}; " if isinstance(error, OptionError) else ""
        raise OptionError(f"cannot read the argument {text!r}: {cause}{_HOW}") from None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):
            return _shape(name, ())
        case ast.Subscript(ast.Name(name), extents):
            shape = ast.literal_eval(extents)
            return _shape(name, shape if isinstance(shape, tuple) else (shape,))
        case ast.Tuple(items) | ast.List(items):
            values = tuple(map(_value, items))
            return list(values) if isinstance(node, ast.List) and _shapes_in(values) else values
        case ast.Dict(keys, items):
            names = [key.id if isinstance(key, ast.Name) else ast.literal_eval(key or "") for key in keys]
            return dict(zip(names, map(_value, items), strict=True))
    return ast.literal_eval(node)


def _shape(name: str, shape: tuple[Any, ...]) -> Any:
    if not all(type(extent) is int and extent >= 0 for extent in shape):
        raise OptionError("sizes are whole numbers from 0 up")
    if name.lower() == "key":
        return jax.ShapeDtypeStruct(shape, jax.eval_shape(jax.random.key, 0).dtype)
    if name.lower() not in _DTYPES:
        raise OptionError(f"{name} is no element type (f32, bf16, f16, i32, u8, bool, key and so on)")
    return jax.ShapeDtypeStruct(shape, _DTYPES[name.lower()])
