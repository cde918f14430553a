"""What a session tells of its model: the inputs, the outputs and the metadata."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from oarlock.graph.sizes import Size
from oarlock.onnx.reading import onnx

__all__ = ["ModelMetadata", "NodeArg"]

# What ONNX Runtime reports for a model that has no version.
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    """A size is a number, a name or None. The shape is empty for a scalar, and if the rank is unknown."""

    name: str
    type: str
    _sizes: tuple[int | str | None, ...] | None

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._sizes or ())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.graph.doc_string,
        model.domain,
        model.doc_string,
        model.model_version if model.HasField("model_version") else _NO_VERSION,
        {each.key: each.value for each in model.metadata_props},
    )


def tensor_type_name(element_type: int) -> str:
    return f"tensor({onnx.TensorProto.DataType.Name(element_type).lower()})"


def _type_name(declared: onnx.TypeProto) -> str:
    if declared.HasField("sequence_type"):
        return f"seq({_type_name(declared.sequence_type.elem_type)})"
    if declared.HasField("optional_type"):
        return f"optional({_type_name(declared.optional_type.elem_type)})"
    return tensor_type_name(declared.tensor_type.elem_type)


def tensor_type_in(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The type itself, or that of the tensors that a sequence or an optional holds."""
    if (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        return tensor_type_in(getattr(declared, kind).elem_type)
    return declared.tensor_type


def described(value: onnx.ValueInfoProto) -> NodeArg:
    tensor = (
        value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    ).tensor_type
    sizes = tuple(
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else each.dim_param or None
        for each in tensor.shape.dim
    )
    return NodeArg(value.name, _type_name(value.type), sizes if tensor.HasField("shape") else None)


def with_inferred(output: NodeArg, inferred: Sequence[Size], input_sizes: Collection[object]) -> NodeArg:
    """An inferred number replaces what is declared, and the name of an input's size fills a gap."""
    declared = output._sizes if output._sizes is not None and len(output._sizes) == len(inferred) else None
    sizes = (
        size
        if isinstance(size, int)
        else known
        if known is not None or str(size) not in input_sizes
        else str(size)
        for known, size in zip(declared or [None] * len(inferred), inferred, strict=True)
    )
    return replace(output, _sizes=tuple(sizes))
