"""The layers of imported ops, worked out from the names in a model's file."""

import re
from collections.abc import Iterable

from oarlock.graph.layer_paths import LayerPath, Nesting

# Far above what real models need. Nested nodes repeat their owner's path, so its length must be bounded.
_MOST_LEVELS = 64
# What frameworks append to a layer's name to name its weights: `fc.weight`, `conv2d_3.w_0`, `conv1_weights`.
_WEIGHT_SUFFIX = re.compile(r"[._](?:weights?|bias|[wb]_[0-9]+)\Z")


def path_of_scope(scope: str) -> LayerPath:
    """The names in a scope such as `/encoder/layer.0/attention`."""
    path: list[str] = []
    for level in filter(None, scope.split("/")):
        names = [*filter(None, level.split("."))]
        # PyTorch repeats the name of a `Sequential` in those of its layers: `layer1/layer1.0`.
        repeated = names[:-1]
        path += names[-1:] if repeated and path[-len(repeated) :] == repeated else names
    return tuple(path[:_MOST_LEVELS])


def path_of_weights(inputs: Iterable[str]) -> LayerPath:
    """For a node whose name says nothing of its layer: the layer that its weights are named after, if any."""
    for name in inputs:
        if suffix := _WEIGHT_SUFFIX.search(name):
            return path_of_scope(name[: suffix.start()])
    return ()


def nested_in(owner: Nesting, name: str, path: LayerPath) -> Nesting:
    """A node in a subgraph or a function of `owner`. Its own path may be relative, or start from the top."""
    is_whole = path[: len(owner.path)] == owner.path
    return Nesting(owner.name_scope, name, path if is_whole else (owner.path + path)[:_MOST_LEVELS])
