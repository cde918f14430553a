"""Reading only the weights of Paddle's or ONNX's model, whose ops then need not be supported."""

from pathlib import Path

from oarlock.arguments import Array
from oarlock.graph.files.container import refusing
from oarlock.static import variable_files
from oarlock.static.suffixes import PARAMETERS_SUFFIX


def read_paddles_weights(path: Path) -> dict[str, Array]:
    from oarlock.importing.paddle.building import read_program
    from oarlock.importing.paddle.parameters import read_parameters

    variable_files.require_undamaged(parameters := path.with_suffix(PARAMETERS_SUFFIX))
    with refusing(path):
        return read_parameters(parameters, read_program(path).weights)


def read_onnx_weights(path: Path) -> dict[str, Array]:
    """The initializers, or the `Constant` nodes of a model that has its weights in those."""
    from oarlock.onnx.reading import DTYPES, array_of, read_model

    file = read_model(path)
    tensors = [
        (each.name, each, file.detached.get(position))
        for position, each in enumerate(file.proto.graph.initializer)
    ]
    with refusing(path):
        if len({name for name, _, _ in tensors}) < len(tensors):
            raise ValueError("two of its initializers have the same name")
        tensors += [
            (node.output[0], attribute.t, None)
            for node in file.proto.graph.node
            for attribute in node.attribute
            if (node.op_type, attribute.name) == ("Constant", "value")
        ]
        return {
            name: array_of(tensor, path, detached)
            for name, tensor, detached in tensors
            if tensor.data_type in DTYPES
        }
