"""The table of ONNX importers, and the types of the attributes that they take.

An op of another domain is named "domain.Op". Besides attributes, an importer may take `opset`, the version of
its domain, and `outputs`, how many outputs the node has. Lists arrive as tuples and tensors as arrays.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from oarlock.graph.dtypes import DType
from oarlock.graph.program import Variable
from oarlock.importing.table import Table
from oarlock.onnx.containers import Operand, as_tensor
from oarlock.onnx.reading import DTYPES, onnx

imports = Table("opset", "outputs")

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]


class Declared(NamedTuple):
    """What a graph says of an input or an output. None stands for a dtype, a rank or a size left open."""

    dtype: DType | None
    shape: tuple[int | None, ...] | None


def _declared(value: onnx.ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    sizes = (
        each.dim_value if each.HasField("dim_value") and each.dim_value >= 0 else None
        for each in tensor.shape.dim
    )
    return Declared(DTYPES.get(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None)


class Subgraph:
    """A graph that is an attribute. Calling it appends its ops to the current block."""

    input_count: int
    output_count: int
    _graph: onnx.GraphProto

    @property
    def input_types(self) -> list[Declared]:
        return [_declared(each) for each in self._graph.input]

    @property
    def output_types(self) -> list[Declared]:
        return [_declared(each) for each in self._graph.output]

    def operands(
        self, inputs: Sequence[Operand], on_read: Callable[[Variable], Variable] | None = None
    ) -> list[Operand]:
        """Its results. `on_read` is applied to each tensor that the graph takes from outside."""
        raise NotImplementedError

    def __call__(self, inputs: Sequence[Variable]) -> list[Variable]:
        """The results of a graph that may return only tensors."""
        return [as_tensor(each) for each in self.operands(inputs)]
