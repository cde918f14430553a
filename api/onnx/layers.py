"""The layer of an ONNX node."""

import re

from oarlock.graph.layer_paths import LayerPath, Nesting
from oarlock.importing.layers import nested_in, path_of_scope, path_of_weights
from oarlock.onnx.reading import onnx

# PyTorch's `dynamo` exporter gives nodes flat names, and lists their modules here, followed by the op itself:
# `['', 'encoder', 'encoder.fc', 'linear']`.
_TORCH_MODULES = "pkg.torch.onnx.name_scopes"
_QUOTED = re.compile(r"'([^']*)'")


def nesting_of(node: onnx.NodeProto, owner: Nesting | None, is_call: bool) -> Nesting:
    """`owner` is that of the node whose subgraph or function it is in. A node with no name has its output's.

    If it `is_call` of one of the model's functions, the node is itself a layer, around that function's nodes.
    """
    name = str(node.name or next(iter(node.output), ""))
    scope = name.strip("/").rpartition("/")[0]
    path = _torch_module(node) or path_of_scope(name if is_call else scope)
    if not path and "/" not in name:
        path = path_of_weights(map(str, node.input))
    return Nesting(scope, name, path) if owner is None else nested_in(owner, name, path)


def _torch_module(node: onnx.NodeProto) -> LayerPath:
    listed = next((str(each.value) for each in node.metadata_props if each.key == _TORCH_MODULES), "")
    modules = _QUOTED.findall(listed)[:-1]
    return path_of_scope(modules[-1]) if modules else ()
