"""Building the program that a file describes. Each op is appended anew, so its shape rule checks the file."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from oarlock.graph import builder
from oarlock.graph.definition import DEFINITIONS, OpDefinition
from oarlock.graph.dtypes import FLOAT32, HALVES
from oarlock.graph.errors import RULE_ERRORS, SourceLine
from oarlock.graph.files.container import Array
from oarlock.graph.files.to_json import MOST_NESTED_BLOCKS, Json
from oarlock.graph.files.values import decode, expect, named_dtype
from oarlock.graph.layer_paths import TOP_LEVEL, Nesting
from oarlock.graph.meta import TensorMeta
from oarlock.graph.ops.control_flow import BranchOp
from oarlock.graph.places import as_place
from oarlock.graph.precision import WantedPrecision
from oarlock.graph.program import Block, CallSite, Parameter, Program, Variable
from oarlock.graph.sizes import Size, is_size_name, unknown_size

# NumPy's limit on axes. It bounds the levels of a LoD too.
_MOST_AXES = 64


class Model(NamedTuple):
    program: Program
    feed_names: list[str]
    fetches: list[Variable]


def program_from_json(described: Any, tensors: Mapping[str, Array], file_name: str) -> Model:
    """An op's source line is `<file_name>:n`, where n counts the file's ops from 1."""
    return _Reader(tensors, file_name).model(expect(described, dict, "the program"))


def _objects(owner: Json, field: str) -> list[Json]:
    return [expect(each, dict, f"each of {field!r}") for each in expect(owner.get(field), list, repr(field))]


def _variables(block: Block, names: Any, what: str) -> list[Variable]:
    for name in expect(names, list, what):
        if expect(name, str, f"each of {what}") not in block.vars:
            raise ValueError(f"{name!r} is among {what}, but nothing before that defines it")
    return [block.vars[name] for name in names]


def _check_arguments(owner: OpDefinition, passed: int, block: Block) -> None:
    if (positions := block.positions) is not None:
        if not isinstance(owner, BranchOp) or not all(0 <= each < passed for each in positions):
            raise ValueError(f"a block of op {owner.name} cannot take inputs {list(positions)} of {passed}")
        passed = len(positions)
    if (count := len(block.arguments)) != passed:
        raise ValueError(f"op {owner.name} passes {passed} inputs to a block of {count} arguments")


class _Reader:
    def __init__(self, tensors: Mapping[str, Array], file_name: str) -> None:
        self._tensors = tensors
        self._sources = (SourceLine(f"<{file_name}>", number) for number in itertools.count(1))
        self._call_sites: dict[int, CallSite] = {}
        self._symbols: dict[str, Size] = {}

    def model(self, described: Json) -> Model:
        block = Program().global_block()
        feeds = [self._declare(block, each, is_data=True) for each in _objects(described, "feeds")]
        for each in _objects(described, "state"):
            self._declare(block, each, persistable=True)
        for op in _objects(described, "ops"):
            self._append(block, op, depth=0)
        fetches = _variables(block, described.get("fetches"), "the fetches")
        built_in = _variables(block, described.get("built_in", []), "the built-in values")
        block.program.built_in_names = frozenset(each.name for each in built_in)
        return Model(block.program, [each.name for each in feeds], fetches)

    def _block(self, parent: Block, described: Json, depth: int) -> Block:
        if depth > MOST_NESTED_BLOCKS:
            raise ValueError(f"its blocks nest more than {MOST_NESTED_BLOCKS} deep")
        block = Block(parent.program, parent)
        block.arguments = [self._declare(block, each) for each in _objects(described, "arguments")]
        if "positions" in described:
            listed = expect(described["positions"], list, "a block's positions")
            block.positions = tuple(expect(each, int, "each of a block's positions") for each in listed)
        for op in _objects(described, "ops"):
            self._append(block, op, depth)
        block.results = _variables(block, described.get("results"), "a block's results")
        return block

    def _append(self, block: Block, described: Json, depth: int) -> None:
        source, op_type = next(self._sources), expect(described.get("type"), str, "an op's type")
        if op_type not in DEFINITIONS:
            raise ValueError(
                f"it uses op {op_type!r}, which is not defined. If that is a custom op, import the module "
                "that defines it before loading; otherwise upgrade Oarlock"
            )
        definition = DEFINITIONS[op_type]
        inputs = _inputs(block, definition, expect(described.get("inputs"), dict, "an op's inputs"))
        encoded = expect(described.get("attributes", {}), dict, "an op's attributes")
        attributes = {name: decode(value, self._tensors) for name, value in encoded.items()}
        passed = sum(len(inputs.get(slot.name, ())) for slot in definition.inputs if slot.many)
        for name, owned in expect(described.get("blocks", {}), dict, "an op's blocks").items():
            attributes[name] = self._block(block, expect(owned, dict, "a block"), depth + 1)
            _check_arguments(definition, passed, attributes[name])

        outputs, declared = [], []
        for each in _objects(described, "outputs"):
            name, meta = expect(each.get("name"), str, "a variable's name"), self._meta(each)
            # Only the outermost block writes a variable twice.
            output = block.vars[name] if depth == 0 and name in block.vars else self._declare(block, each)
            if not (output.persistable or output.is_data):
                output.meta = meta
            outputs.append(output)
            declared.append(output.meta)
        device = described.get("device")
        site = expect(described.get("call_site", 0), int, "a call site")
        marks = builder.building(
            call_site=self._call_sites.setdefault(site, CallSite(is_replayed=True)) if site else None,
            block=block,
            role="forward",
            source=source,
            device=None if device is None else as_place(device).backend,
            nesting=_nesting(described),
            wanted_precision=_wanted_precision(described.get("precision")),
        )
        with marks, _zeros_hidden(inputs if described.get("blocks") else {}):
            given = builder.given_attributes(definition, inputs, attributes)
            try:
                operator = builder.append_op(op_type, definition.arguments(inputs), given, outputs)
            except RULE_ERRORS as error:
                raise ValueError(f"an op breaks its shape rule. {error}") from None
        for output, meta in zip(outputs, declared, strict=True):
            output.meta = _merged_meta(meta, output.meta)
        operator.output_metas = [output.meta for output in outputs]

    def _declare(self, block: Block, described: Json, **flags: bool) -> Variable:
        name, meta = expect(described.get("name"), str, "a variable's name"), self._meta(described)
        variable = Variable(block, name, meta, **flags)
        if variable.persistable and "parameter" in described:
            training = expect(described["parameter"], dict, "'parameter'")
            variable = Parameter(block, name, meta)
            variable.optimize_attr = {"learning_rate": expect(training["learning_rate"], float, "a rate")}
            variable.need_clip = not expect(training.get("is_unclipped", False), bool, "is_unclipped")
        variable.stop_gradient = expect(described.get("stop_gradient", False), bool, "stop_gradient")
        block.add_variable(variable)
        return variable

    def _meta(self, described: Json) -> TensorMeta:
        name, shape = described["name"], expect(described.get("shape"), list, "a shape")
        levels = expect(described.get("lod_level", 0), int, "lod_level")
        if len(shape) > _MOST_AXES or not 0 <= levels <= _MOST_AXES:
            raise ValueError(f"{name!r} has {len(shape)} axes and {levels} levels of LoD")
        if levels and not (shape and isinstance(shape[0], str)):
            raise ValueError(f"{name!r} has a LoD, so its first size must be unknown")
        return TensorMeta(
            tuple(self._size(size, f"{name}.{axis}") for axis, size in enumerate(shape)),
            named_dtype(described.get("dtype")),
            lod_level=levels,
            is_sparse=expect(described.get("is_sparse", False), bool, "is_sparse"),
        )

    def _size(self, size: Any, name: str) -> Size:
        if isinstance(size, str):
            given = size.partition(":")[2]
            return self._symbols.setdefault(size, unknown_size(given if is_size_name(given) else name))
        if not 0 <= expect(size, int, f"size {name}") < 2**63:
            raise ValueError(f"size {name} is out of range")
        return int(size)


def _nesting(described: Json) -> Nesting:
    """An op that lists no layer path has that of its name scope."""
    name_scope = expect(described.get("name_scope", ""), str, "a name scope")
    path = described.get("layer_path", list(TOP_LEVEL.in_name_scope(name_scope).path))
    names = tuple(expect(each, str, "a name in a layer path") for each in expect(path, list, "a layer path"))
    return Nesting(name_scope, expect(described.get("layer", ""), str, "a layer"), names)


def _wanted_precision(described: Any) -> WantedPrecision | None:
    if described is None:
        return None
    dtype = named_dtype(expect(described, dict, "an op's precision").get("dtype"))
    if dtype not in (FLOAT32, *HALVES):
        raise ValueError(f"an op cannot have the precision {dtype}")
    return WantedPrecision(dtype, expect(described.get("reason"), str, "the reason for a precision"))


def _inputs(block: Block, definition: OpDefinition, described: Json) -> dict[str, list[Variable]]:
    takes_many = {slot.name: slot.many for slot in definition.inputs}
    inputs = {
        slot: _variables(block, names, f"the inputs of op {definition.name}")
        for slot, names in described.items()
    }
    for slot, variables in inputs.items():
        if slot not in takes_many or not (takes_many[slot] or len(variables) == 1):
            raise ValueError(f"op {definition.name} does not take {len(variables)} inputs as {slot!r}")
    return inputs


@contextmanager
def _zeros_hidden(inputs: Mapping[str, list[Variable]]) -> Iterator[None]:
    """Makes sizes of 0 unknown inside the `with` block.

    For zero iterations a loop's shape rule infers its body again, without the bound that `_merged_meta` puts
    on that work, so a crafted file could make loading very slow.
    """
    metas = {each: each.meta for variables in inputs.values() for each in variables if 0 in each.meta.shape}
    for variable, meta in metas.items():
        shape = tuple(unknown_size() if size == 0 else size for size in meta.shape)
        variable.meta = replace(meta, shape=shape, contents=None)
    yield
    for variable, meta in metas.items():
        variable.meta = meta


def _merged_meta(declared: TensorMeta, inferred: TensorMeta) -> TensorMeta:
    """The file's sizes, which the rule has accepted, with the rule's contents if those are simple.

    The file can know more than the rule, as the contents of a block's arguments are not saved. Taking its
    sizes also means that no chain of ops can grow a polynomial, so loading time is linear in the file's size.
    """
    contents = inferred.contents
    is_simple = contents is not None and all(isinstance(each, int) or each.symbol for each in contents)
    return replace(declared, contents=contents) if is_simple and declared.can_hold_sizes else declared
