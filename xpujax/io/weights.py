"""The mapping that every reader returns."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax

Name = str | int
Lod = list[list[int]]
_Layout = tuple[tuple[Name, tuple[tuple[int, ...], ...]], ...]


@jax.tree_util.register_pytree_with_keys_class
class Weights(dict[Name, Any]):
    """A dict of tensors in file order. `lod[name]` is a tensor's LoD: one list of offsets per level.

    It is a pytree that keeps both, so what comes out of `jit` or `grad` can be saved as it was loaded.
    """

    def __init__(
        self,
        tensors: Mapping[Any, Any] | Iterable[tuple[Name, Any]] = (),
        lod: Mapping[Any, Iterable[Iterable[int]]] | None = None,
    ) -> None:
        super().__init__(tensors)
        self.lod: dict[Name, Lod] = {name: [] for name in self}
        if lod is None and isinstance(tensors, Weights):
            lod = {name: tensors.lod.get(name, []) for name in self}
        for name, levels in (lod or {}).items():
            if name not in self:
                raise ValueError(f"there is a LoD for {name!r}, but no such tensor")
            self.lod[name] = [list(map(operator.index, level)) for level in levels]

    def copy(self) -> Self:
        return type(self)(self)

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        merged.lod.update(getattr(other, "lod", {}))
        return merged

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Layout]:
        layout = tuple((name, tuple(map(tuple, self.lod.get(name, ())))) for name in self)
        return [(jax.tree_util.DictKey(name), tensor) for name, tensor in self.items()], layout

    @classmethod
    def tree_unflatten(cls, layout: _Layout, tensors: Iterable[Any]) -> Self:
        lod = dict(layout)
        return cls(zip(lod, tensors, strict=True), lod)
