"""Traversing and rewriting expressions. Only `known_factor` recurses, so elsewhere depth is no limit."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from xpujax.runtime.ir.expr import Expr, arg, postorder, remake


def with_args(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    return expr if args == expr.args else remake(expr.op, expr.dtype, args, expr.attr, expr.origin)


def transform(roots: Sequence[Expr], rule: Callable[[Expr, tuple[Expr, ...]], Expr]) -> tuple[Expr, ...]:
    """Rebuilds bottom-up: `rule` gets each expression and its rebuilt arguments."""
    done: dict[Expr, Expr] = {}
    for expr in postorder(roots):
        done[expr] = rule(expr, tuple([done[x] for x in expr.args]))
    return tuple([done[root] for root in roots])


def substitute_all(
    roots: Sequence[Expr], replacements: Mapping[Expr, Expr], origin: int | None = None
) -> tuple[Expr, ...]:
    """Makes all replacements at once. `origin`, if given, is stamped on the operations in between."""
    if origin is None:
        return _remembered(tuple(roots), tuple(replacements.items()))
    return _substituted(roots, replacements, origin)


@functools.lru_cache(2048)  # a model's layers repeat the same index maps
def _remembered(roots: tuple[Expr, ...], pairs: tuple[tuple[Expr, Expr], ...]) -> tuple[Expr, ...]:
    return _substituted(roots, dict(pairs), None)


def _substituted(
    roots: Sequence[Expr], replacements: Mapping[Expr, Expr], origin: int | None
) -> tuple[Expr, ...]:
    done = dict(replacements)
    for expr in postorder(roots, replacements):
        if expr.args and expr not in replacements:
            args = tuple(map(done.get, expr.args, expr.args))
            if origin is not None or args != expr.args:
                stamp = expr.origin if origin is None else origin
                done[expr] = remake(expr.op, expr.dtype, args, expr.attr, stamp)
    return tuple(map(done.get, roots, roots))


def substitute(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return substitute_all((root,), replacements)[0]


def call(body: Sequence[Expr], arguments: Sequence[Expr], origin: int | None = None) -> tuple[Expr, ...]:
    """`body` with each `arg(k)` replaced by `arguments[k]`."""
    return substitute_all(body, {arg(k, x.dtype): x for k, x in enumerate(arguments)}, origin)


def find(roots: Iterable[Expr], op: str, outermost: bool = False) -> list[Expr]:
    """With `outermost`, not those that are only inside others of their kind."""
    roots = tuple(roots)
    found = [expr for expr in postorder(roots) if expr.op == op]
    if outermost and len(found) > 1:
        return [expr for expr in postorder(roots, set(found)) if expr.op == op]
    return found


def known_factor(index: Expr) -> int:
    """A number that divides every value that `index` can take; 0 if it is always zero."""
    match index.op:
        case "const":
            return abs(index.raw)
        case "affine":
            parts = (c * known_factor(x) for x, c in zip(index.args, index.affine.coefficients, strict=True))
            return math.gcd(index.affine.constant, *parts)
        case "min" | "max":
            return math.gcd(*map(known_factor, index.args))
    return 1
