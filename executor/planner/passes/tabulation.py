"""Replaces a long elementwise function from bytes to bytes by a look-up in a table of its 256 results.

A quantized activation such as SiLU or GELU is such a function, with a `quantize` after each of its steps. The
table is made by the same ops, applied to every byte, so it is prepacked like any other work on constants.
The pass runs in both modes, so that later rewrites cannot make the two round differently.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oarlock.executor.dataflow import Dataflow, Node, Value
from oarlock.executor.planner.passes.trace import drop_unread
from oarlock.graph.definition import find_definition
from oarlock.graph.dtypes import BYTES, DType
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.elementwise import ElementwiseOp

_ENTRIES = 256
# A look-up takes about as long as `dequantize`, one of these and `quantize`.
_CHEAP = ("dequantize", "add", "subtract", "multiply", "scale", "relu", "clip", "maximum", "minimum", "neg")


class _Function(NamedTuple):
    """A value of which each element follows from that of `root`. `table` is its result for every byte."""

    root: Value
    table: Value
    is_cheap: bool


def tabulate(flow: Dataflow) -> None:
    if not any(node.type == "quantize" for node in flow.nodes):
        return
    functions: dict[Value, _Function] = {}
    every_byte: dict[DType, Value] = {}
    nodes: list[Node] = []

    def append(origin: Node, op_type: str, attributes: dict[str, object], **inputs: Value) -> Value:
        given = {slot: [value] for slot, value in inputs.items()}
        return append_copy(replace(origin, definition=find_definition(op_type), attributes=attributes), given)

    def append_copy(origin: Node, inputs: dict[str, list[Value]]) -> Value:
        nodes.append(node := replace(origin, inputs=inputs, outputs=[]))
        node.outputs = [Value(origin.outputs[0].variable, node.infer()[0][0], "@table")]
        return node.outputs[0]

    for node in flow.nodes:
        if node.type == "dequantize" and (x := node.inputs["X"][0]) not in functions and _is_root(x):
            if (dtype := x.meta.dtype) not in every_byte:
                every_byte[dtype] = Value(f"every_{dtype}", TensorMeta((_ENTRIES,), dtype))
                flow.constants[every_byte[dtype]] = array = np.arange(_ENTRIES).astype(dtype)
                array.flags.writeable = False
            functions[x] = _Function(x, every_byte[dtype], True)
        if (sources := _sources(node, functions)) is not None:
            tables = {
                slot: [functions[each].table if each in functions else each for each in values]
                for slot, values in node.inputs.items()
            }
            root, is_cheap = sources[0].root, all(each.is_cheap for each in sources)
            table = append_copy(node, tables)
            if node.type == "quantize" and table.meta.dtype in BYTES and not is_cheap:
                vector = append(node, "reshape", {"shape": (_ENTRIES,)}, X=table)
                inputs = {"X": [root], "Table": [vector]}
                node = replace(node, definition=find_definition("look_up"), inputs=inputs)
            functions[node.outputs[0]] = _Function(root, table, is_cheap and node.type in (*_CHEAP, "assign"))
        nodes.append(node)
    flow.nodes = nodes
    drop_unread(flow)
    if count := sum(node.type == "look_up" for node in flow.nodes):
        flow.rewrites["look_up"] += count


def _is_root(value: Value) -> bool:
    """A tensor that is no larger than the table gains nothing."""
    size = value.meta.size
    return value.meta.dtype in BYTES and not (isinstance(size, int) and size <= _ENTRIES)


def _sources(node: Node, functions: dict[Value, _Function]) -> list[_Function] | None:
    """The functions that the node reads, if it is elementwise on those of one root and on single numbers."""
    if not (isinstance(node.definition, ElementwiseOp) or node.type == "assign"):
        return None
    operands = [value for _, value in node.reads()]
    sources = [functions[each] for each in operands if each in functions]
    if not sources or any(each.root is not sources[0].root for each in sources):
        return None
    rank = sources[0].root.meta.rank
    is_number = (each.meta.size == 1 and each.meta.rank <= rank for each in operands if each not in functions)
    return sources if all(is_number) and not node.definition.has_side_effects else None
