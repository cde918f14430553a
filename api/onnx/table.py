"""The table of ONNX importers, and the types of the attributes that they take.

An op of another domain is named "domain.Op". Besides attributes, an importer may take `opset`, the version of
its domain, and `outputs`, how many outputs the node has. Lists arrive as tuples and tensors as arrays.
"""

from collections.abc import Sequence
from typing import TypeAlias

from oarlock.graph.variable import Variable
from oarlock.importing.table import Table

imports = Table("opset", "outputs")

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]


class Subgraph:
    """A graph that is an attribute. Calling it appends its ops to the current block."""

    input_count: int
    output_count: int

    def __call__(self, inputs: Sequence[Variable]) -> list[Variable]:
        raise NotImplementedError
