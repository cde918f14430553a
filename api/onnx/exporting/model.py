"""From a program to an ONNX file."""

import contextlib
import glob
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from oarlock.arguments import Array, as_integer, as_sequence
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph.errors import origin_of
from oarlock.graph.files.pruning import Pruned
from oarlock.graph.files.replacing import replace_file
from oarlock.graph.ops.random import RANDOM_STATE
from oarlock.graph.program import Program
from oarlock.graph.sizes import Size
from oarlock.importing.problems import ModelError
from oarlock.onnx.exporting.nodes import (
    OnnxTensor,
    Writer,
    as_value,
    element_type,
    onnx,
    stored,
    writer,
    writing,
)
from oarlock.onnx.exporting.subgraphs import described, names_read, needed_nodes
from oarlock.onnx.exporting.table import NOT_DENSE, translate
from oarlock.onnx.reading import read_model
from oarlock.saving.finding import marks_for_model
from oarlock.saving.own_models import inference_part
from oarlock.saving.readers import PathName, with_suffix
from oarlock.saving.saved_state import held_arrays

# From the first in which 0 can be a size in a reshape.
OPSETS = range(14, 24)
# A protocol buffer is shorter than 2 GiB.
MOST_BYTES = 2**31 - 2**20
_LEAST_EXTERNAL_BYTES = 1024
# Tensors in the data file start at multiples of this, so that a runtime can map them into memory.
_ALIGNMENT = 4096
_DIGEST_LENGTH = 12
_MOST_LINES = 3


def export_model(
    prefix: PathName, feed_vars: Any, fetch_vars: Any, program: Program | None, opset: int
) -> None:
    if as_integer(opset, "opset_version") not in OPSETS:
        raise ValueError(f"opset_version must be from {OPSETS[0]} to {OPSETS[-1]}, but it is {opset}")
    feeds, fetches = (
        [each] if isinstance(each, str) else as_sequence(each) for each in (feed_vars, fetch_vars)
    )
    path, pruned = with_suffix(prefix, ".onnx"), inference_part(program, feeds, fetches)
    target = Writer(opset, {each.name for each in (*pruned.feeds, *pruned.fetches)})
    with writing(target):
        graph = _graph(pruned, path.stem)
    if target.problems:
        lines = [_problem(*each) for each in target.problems.items()]
        raise NotImplementedError("\n  ".join([f"cannot export {path.name}, because of", *lines]))
    opsets = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=onnx.helper.find_min_ir_version_for(opsets),
        producer_name="oarlock",
        producer_version=version("oarlock"),
    )
    for index, mark in enumerate(marks_for_model(prefix, path)):
        model.metadata_props.add(key=f"oarlock.supersedes.{index}", value=mark)
    read = {name for node in graph.node for name in names_read(node)}
    _write(path, model, {name: array for name, array in target.arrays.items() if name in read})


def _problem(problem: str, sources: dict[str, None]) -> str:
    rest = f" and {len(sources) - _MOST_LINES} more" if len(sources) > _MOST_LINES else ""
    return f"{problem} ({', '.join(list(sources)[:_MOST_LINES])}{rest})"


def _graph(pruned: Pruned, title: str) -> onnx.GraphProto:
    target = writer()
    inputs = [OnnxTensor(each.name, each.dtype, replace(each.meta, contents=None)) for each in pruned.feeds]
    for each in pruned.feeds:
        if not each.meta.is_dense:
            target.refuse(f"a feed: {NOT_DENSE}", each.name)
    names = [each.name for each in pruned.state if each.name != RANDOM_STATE]
    with global_scope().lock.reading():
        # Copies, since a training step in another thread updates the scope's arrays in place.
        arrays = {name: array.copy() for name, array in held_arrays(pruned.state, names).items()}
    state = {name: stored(name, array) for name, array in arrays.items()}
    # A branch or a loop passes the random state along even if, in a clone for testing, nothing draws.
    values = {RANDOM_STATE: as_value(0), **state, **{each.name: each for each in inputs}}
    translate(pruned.ops, values, [*names, *(each.name for each in pruned.fetches)], pruned.replaced)
    for each in pruned.state:
        if each.name in state and values[each.name].name != state[each.name].name:
            problem = (
                f"the write to {each.name!r}: an ONNX model keeps no state from run to run; feed and fetch it"
            )
            target.refuse(problem, origin_of(each.op) if each.op else each.name)

    outputs: list[OnnxTensor] = []
    taken = {each.name for each in inputs}
    for each in pruned.fetches:
        value = values[each.name]
        if value.name != each.name or each.name in (output.name for output in outputs):
            # In ONNX a name has one value, and is one output.
            name = target.fresh_name(each.name) if each.name in taken else each.name
            target.nodes.append(onnx.helper.make_node("Identity", [value.name], [name], name))
            value = replace(value, name=name)
            taken.add(name)
        outputs.append(value)
    return onnx.helper.make_graph(needed_nodes(target.nodes, outputs), title, *_interface(inputs, outputs))


def _interface(*sides: Sequence[OnnxTensor]) -> tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]]:
    """The graph's inputs and outputs. An unknown size is named after the first axis that has it."""
    labels: dict[Size, str] = {}
    for value in (each for side in sides for each in side):
        for axis, size in enumerate(value.shape):
            labels.setdefault(size, f"{value.name}_{axis}")
    inputs, outputs = ([described(each, labels.get) for each in side] for side in sides)
    return inputs, outputs


def _write(path: Path, model: onnx.ModelProto, arrays: dict[str, Array]) -> None:
    """Writes the model, with its tensors in a data file if it would be too large.

    The data file is named by its hash, so the old model stays whole until the new one replaces it.
    """
    contents = {
        name: np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for name, array in arrays.items()
    }
    is_large = (
        model.ByteSize() + sum(len(name) + 64 + len(each) for name, each in contents.items()) > MOST_BYTES
    )
    external = {
        name: each for name, each in contents.items() if is_large and len(each) >= _LEAST_EXTERNAL_BYTES
    }
    pieces: list[bytes | memoryview] = []
    offsets, end, digest = {}, 0, hashlib.sha256()
    for name, data in external.items():
        offsets[name] = end + -end % _ALIGNMENT
        pieces += [bytes(offsets[name] - end), data]
        end = offsets[name] + len(data)
    for piece in pieces:
        digest.update(piece)
    data_path = path.with_name(f"{path.name}.{digest.hexdigest()[:_DIGEST_LENGTH]}.data")

    for name, array in arrays.items():
        tensor = model.graph.initializer.add(name=name, data_type=element_type(array.dtype), dims=array.shape)
        if name in external:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            entries = {"location": data_path.name, "offset": offsets[name], "length": array.nbytes}
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
        else:
            tensor.raw_data = bytes(contents[name])

    unused, was_there = _data_files(path), data_path.exists()
    try:
        if external:
            replace_file(data_path, pieces)
        replace_file(path, [model.SerializeToString()])
    except OSError:
        if not was_there and data_path.is_file():
            data_path.unlink()
        raise
    for each in unused - {data_path}:
        with contextlib.suppress(OSError):
            each.unlink()


def _data_files(path: Path) -> set[Path]:
    """The data files that an earlier export wrote for the model that is at `path`."""
    found = set(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * _DIGEST_LENGTH}.data"))
    if not found or not path.is_file():
        return set()
    try:
        initializers = read_model(path).proto.graph.initializer
    except ModelError:
        return set()
    named = {
        entry.value for tensor in initializers for entry in tensor.external_data if entry.key == "location"
    }
    return {each for each in found if each.name in named}
