"""The protocol buffers in Paddle's files, described by their field numbers. Other fields are skipped."""

from typing import Any

from oarlock.importing.paddle.nodes import DTYPE_NAMES, Declared, declared

try:
    from google.protobuf import (  # type: ignore[import-untyped, unused-ignore]
        descriptor_pb2,
        descriptor_pool,
        message,
        message_factory,
    )
except ImportError as error:
    raise ImportError(
        "Paddle's files need the protobuf package; install Oarlock with its `paddle-files` extra"
    ) from error

# Each field is (number, type), with a * for one that repeats. Enumerations are read as integers, and text as
# bytes, since the package's implementations disagree about invalid UTF-8.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Program": {"blocks": (1, "Block*"), "version": (4, "Version")},
    "Version": {"number": (1, "int64")},
    "Block": {"vars": (3, "Var*"), "ops": (4, "Op*")},
    "Op": {"inputs": (1, "Slot*"), "outputs": (2, "Slot*"), "type": (3, "bytes"), "attrs": (4, "Attr*")},
    "Slot": {"name": (1, "bytes"), "variables": (2, "bytes*")},
    "Attr": {
        "name": (1, "bytes"),
        "type": (2, "int32"),
        "int": (3, "int32"),
        "float": (4, "float"),
        "string": (5, "bytes"),
        "ints": (6, "int32*"),
        "floats": (7, "float*"),
        "strings": (8, "bytes*"),
        "bool": (10, "bool"),
        "bools": (11, "bool*"),
        "block": (12, "int32"),
        "long": (13, "int64"),
        "blocks": (14, "int32*"),
        "longs": (15, "int64*"),
        "doubles": (16, "double*"),
        "variable": (17, "bytes"),
        "variables": (18, "bytes*"),
        "double": (19, "double"),
        "scalar": (20, "Scalar"),
        "scalars": (21, "Scalar*"),
    },
    "Scalar": {"type": (1, "int32"), "bool": (2, "bool"), "long": (3, "int64"), "double": (4, "double")},
    "Var": {"name": (1, "bytes"), "type": (2, "VarType"), "persistable": (3, "bool")},
    "VarType": {"kind": (1, "int32"), "dense": (3, "Dense")},
    "Dense": {"tensor": (1, "Tensor"), "lod_level": (2, "int32")},
    "Tensor": {"dtype": (1, "int32"), "shape": (2, "int64*")},
}


def _classes() -> dict[str, Any]:
    """In a pool of their own, so that they cannot clash with those of Paddle itself."""
    field_class = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field_name, (number, spelling) in fields.items():
            kind = spelling.removesuffix("*")
            label = field_class.LABEL_OPTIONAL if kind == spelling else field_class.LABEL_REPEATED
            field = described.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = field_class.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_class, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


CLASSES = _classes()


def parse(name: str, data: bytes) -> Any:
    try:
        return CLASSES[name].FromString(data)
    except message.DecodeError:
        raise ValueError("it is cut short, damaged, or not Paddle's") from None


def dtype_name(number: int) -> str:
    return DTYPE_NAMES.get(number, f"number {number}")


def tensor_type(tensor: Any) -> Declared:
    return declared(dtype_name(tensor.dtype), tensor.shape)
