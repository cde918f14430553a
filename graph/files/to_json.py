"""A pruned program as JSON. `from_json` is the reverse."""

import itertools
from typing import Any

from oarlock.graph.errors import op_error
from oarlock.graph.files.container import Array
from oarlock.graph.files.pruning import Pruned
from oarlock.graph.files.values import encode
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Block, Operator, Parameter, Variable
from oarlock.graph.sizes import SymbolicSize, is_size_name

MOST_NESTED_BLOCKS = 100
Json = dict[str, Any]


def program_to_json(pruned: Pruned, tensors: dict[str, Array]) -> Json:
    """Arrays in attributes are added to `tensors`."""
    return _Writer(pruned, tensors).program()


class _Writer:
    def __init__(self, pruned: Pruned, tensors: dict[str, Array]) -> None:
        self._pruned, self._tensors = pruned, tensors
        variables = (*pruned.feeds, *pruned.state, *(each for op in pruned.ops for each in op.outputs))
        self._outermost_names = {each.name for each in variables}
        self._serials = itertools.count()
        self._call_sites: dict[object, int] = {}
        self._labels: dict[SymbolicSize, str] = {}

    def program(self) -> Json:
        pruned = self._pruned
        feeds = [self._variable(each, each.name, each.meta) for each in pruned.feeds]
        state = [self._variable(each, each.name, each.meta) | _training(each) for each in pruned.state]
        ops = []
        for op in pruned.ops:
            outputs = [
                self._new_name(name) if name in pruned.replaced else name for name in op.output_arg_names
            ]
            ops.append(self._op(op, {slot: op.input(slot) for slot in op.inputs}, outputs, depth=0))
        required = {
            "feeds": feeds,
            "state": state,
            "ops": ops,
            "fetches": [each.name for each in pruned.fetches],
        }
        built_in = pruned.fetches[0].block.program.built_in_names
        return required | _if_set(built_in=sorted(built_in & self._outermost_names))

    def _block(self, block: Block, depth: int) -> Json:
        """The block in single-assignment form: each write gets a new name, and only arguments come in."""
        arguments = [self._variable(each, self._new_name(each.name), each.meta) for each in block.arguments]
        current = {old.name: new["name"] for old, new in zip(block.arguments, arguments, strict=True)}
        ops = []
        for op in block.ops:
            inputs = {slot: [current[name] for name in op.input(slot)] for slot in op.inputs}
            outputs = [self._new_name(name) for name in op.output_arg_names]
            ops.append(self._op(op, inputs, outputs, depth))
            current.update(zip(op.output_arg_names, outputs, strict=True))
        results = [current[each.name] for each in block.results]
        positions = {} if block.positions is None else {"positions": list(block.positions)}
        return {"arguments": arguments, **positions, "ops": ops, "results": results}

    def _op(self, op: Operator, inputs: dict[str, list[str]], outputs: list[str], depth: int) -> Json:
        attributes = {}
        for name, value in op.attributes.items():
            try:
                if not isinstance(value, Block):
                    attributes[name] = encode(value, self._tensors)
                elif depth == MOST_NESTED_BLOCKS:
                    raise ValueError(f"a file cannot hold blocks that nest more than {depth} deep")
            except (TypeError, ValueError) as error:
                explained = type(error)(f"its attribute {name!r} cannot be saved: {error}")
                raise op_error(explained, op.type, (), op.source, op.nesting) from None
        is_shared = (site := op.call_site) is not None and site.is_replayed
        wanted = op.wanted_precision
        written = zip(op.outputs, outputs, op.output_metas, strict=True)
        required = {"type": op.type, "inputs": inputs, "outputs": [self._variable(*each) for each in written]}
        return required | _if_set(
            attributes=attributes,
            blocks={name: self._block(block, depth + 1) for name, block in op.blocks.items()},
            device=op.device,
            precision=wanted and {"dtype": wanted.dtype.name, "reason": wanted.reason},
            name_scope=op.name_scope,
            layer=op.layer,
            layer_path=list(op.nesting.path),
            call_site=self._call_sites.setdefault(site, len(self._call_sites) + 1) if is_shared else 0,
        )

    def _variable(self, variable: Variable, name: str, meta: TensorMeta) -> Json:
        shape = [
            self._labels.setdefault(size, f"n{len(self._labels)}" + _name_of(size, variable))
            if isinstance(size, SymbolicSize)
            else int(size)
            for size in meta.shape
        ]
        return {"name": name, "dtype": meta.dtype.name, "shape": shape} | _if_set(
            lod_level=meta.lod_level, is_sparse=meta.is_sparse, stop_gradient=bool(variable.stop_gradient)
        )

    def _new_name(self, name: str) -> str:
        """A name that no variable has, and that none will get when ops are added to the loaded program."""
        names = (f"{name.partition('@')[0]}@{serial}" for serial in self._serials)
        return next(each for each in names if each not in self._outermost_names)


def _training(variable: Variable) -> Json:
    if not isinstance(variable, Parameter):
        return {}
    rate = float(variable.optimize_attr["learning_rate"])
    return {"parameter": {"learning_rate": rate} | _if_set(is_unclipped=not variable.need_clip)}


def _if_set(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _name_of(size: SymbolicSize, variable: Variable) -> str:
    """The end of a size's label, such as `:batch`, if an imported model had named it."""
    return f":{size}" if variable.is_data and is_size_name(str(size)) else ""
