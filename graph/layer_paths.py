"""Where an op lies in its model: in which layer, and inside which name scopes.

Reports group ops by their *layer path*, a tuple of names from the outermost to the innermost.
"""

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple, Protocol

LayerPath = tuple[str, ...]

# A whole name, as in a list of layers, or the end of one, as in `block_3` and `layer.3`.
_INDEX = re.compile(r"(?:^|(?<=[._]))[0-9]+\Z")


class Nesting(NamedTuple):
    """The layers and name scopes around an op. Whatever is derived from the op shares this record."""

    name_scope: str = ""
    # An attribute path such as `encoder.layers.3.linear1`, or the name of a node in a model's file.
    layer: str = ""
    # The names of both, in the order in which they were entered.
    path: LayerPath = ()
    # A program's only model is left out of `layer` and `path`. Inside it, where in `path` its name belongs.
    model_position: int | None = None
    # The name of the region around the op that the backward pass computes again (`graph/recomputing.py`).
    recomputed: str = ""

    def in_name_scope(self, name: str) -> "Nesting":
        return self._replace(
            name_scope=f"{self.name_scope}/{name}" if self.name_scope else name,
            path=(*self.path, *filter(None, name.split("/"))),
        )

    def in_layer(self, *names: str) -> "Nesting":
        layer = format_path((self.layer, *names) if self.layer else names)
        return self._replace(layer=layer, path=self.path + names)

    def describe(self) -> str:
        """How an error says where an op lies, such as "in layer encoder.fc". At the top level it is ""."""
        if not self.layer:
            return f"in name scope {self.name_scope}" if self.name_scope else ""
        is_implied = all(name in self.layer for name in self.path)
        return f"in layer {self.layer}" + ("" if is_implied else f" ({format_path(self.path)})")

    def with_model_named(self, name: str) -> "Nesting":
        if (position := self.model_position) is None:
            return self
        path = (*self.path[:position], name, *self.path[position:])
        layer = f"{name}.{self.layer}" if self.layer else name
        return self._replace(layer=layer, path=path, model_position=None)


TOP_LEVEL = Nesting()


class Nested(Protocol):
    """An `Operator` of a program, or a `Node` of a plan."""

    @property
    def nesting(self) -> Nesting: ...


def layer_path(op: Nested) -> LayerPath:
    """The name scopes and layers around the op. An imported node's own name is not a part of it."""
    return op.nesting.path


def format_path(path: Iterable[str]) -> str:
    """The path as reports print it, such as `encoder.layers.3.linear1`. The top level is ""."""
    return ".".join(path)


@functools.lru_cache(maxsize=4096)
def without_indices(path: LayerPath) -> LayerPath:
    """The path with `*` for each index, so that repeated layers have equal paths.

    `layers.3.linear1` gives `layers.*.linear1`, and `block_3.fc` gives `block_*.fc`.
    """
    return tuple(_INDEX.sub("*", name) for name in path)


def common_path(paths: Iterable[LayerPath]) -> LayerPath:
    """The innermost path that contains all of them."""
    distinct = set(paths) or {()}
    first, last = min(distinct), max(distinct)
    return first[: next((depth for depth, name in enumerate(first) if name != last[depth]), len(first))]


def as_node_scope(path: LayerPath) -> str:
    """The path as PyTorch begins the name of an ONNX node, such as `/encoder/layers.3/linear1`."""
    return "".join(f".{name}" if depth and name.isdigit() else f"/{name}" for depth, name in enumerate(path))
