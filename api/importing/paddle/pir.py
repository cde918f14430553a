"""Reading a .json model, the format of Paddle 3."""

import json
import math
from typing import Any

from oarlock.graph.files.values import expect
from oarlock.importing.paddle.nodes import Block, Contents, Declared, Key, Node, Reference, Source, declared
from oarlock.importing.paddle.table import imports
from oarlock.importing.problems import MOST_NESTING, MOST_NODES, ModelError, blaming

_NEWEST_VERSION = 4
_DIALECTS = {"0": "builtin.", "1": "", "2": "cf.", "3": "custom_op.", "4": "pd_dist."}
_DTYPES = {
    "0.t_bool": "bool",
    "0.t_ui8": "uint8",
    "0.t_i8": "int8",
    "0.t_i16": "int16",
    "0.t_i32": "int32",
    "0.t_i64": "int64",
    "0.t_f16": "float16",
    "0.t_bf16": "bfloat16",
    "0.t_f32": "float32",
    "0.t_f64": "float64",
    "0.t_c64": "complex64",
    "0.t_c128": "complex128",
}
_NOT_FINITE = {"NaN": math.nan, "INF": math.inf, "-INF": -math.inf}


def read_json(data: bytes) -> Contents:
    try:
        document = json.loads(data)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is cut short, damaged, or not JSON ({error})") from None
    header = document.get("base_code") if isinstance(document, dict) else None
    if not isinstance(header, dict) or header.get("magic") != "pir":
        raise ValueError("it is JSON, but not a model that Paddle saved")
    reader = _Reader()
    if expect(header.get("version"), int, "the version") > _NEWEST_VERSION:
        reader.contents.missing[f"version {header['version']} of the format ({_NEWEST_VERSION} is read)"] += 1
    regions = _field(_field(document, "program", dict), "regions", list)
    if len(regions) != 1:
        raise ValueError(f"its program must have one region, but has {len(regions)}")
    reader.contents.nodes = reader.block(regions[0], depth=0).nodes
    reader.contents.fetches = [fetch for _, fetch in sorted(reader.fetches.items())]
    return reader.contents


def _field(holder: Any, key: str, kind: type) -> Any:
    return expect(expect(holder, dict, f"what holds {key!r}").get(key), kind, f"the field {key!r}")


def _attribute(encoded: Any, depth: int = 0) -> Any:
    kind, value = _field(encoded, "#", str), encoded.get("D")
    if "VD" in encoded:
        return _NOT_FINITE[encoded["VD"]]
    if kind == "0.a_array" and depth < MOST_NESTING:
        return tuple(_attribute(each, depth + 1) for each in expect(value, list, "an array"))
    if kind == "1.a_dtype" and str(value).startswith("Undefined"):
        return None
    if kind == "1.a_scalar":
        # The dtype comes before the number.
        return value[1] if len(expect(value, list, "a scalar")) == 2 else tuple(value)
    return tuple(value) if isinstance(value, list) else value


def _attributes(listed: Any) -> dict[str, Any]:
    named = {
        _field(each, "N", str): _attribute(each.get("AT")) for each in expect(listed, list, "attributes")
    }
    if len(named) < len(listed):
        raise ValueError("it has two attributes of one name")
    return named


def _types(result: Any) -> list[Declared]:
    """The type of a dense tensor, or those of a list's members."""
    whole = _field(result, "TT", dict)
    members = _field(whole, "D", list) if whole.get("#") == "0.t_vec" else [whole]
    payloads = (_field(each, "D", list) for each in members if _field(each, "#", str) == "0.t_dtensor")
    return [
        declared(_DTYPES.get(name := _field(element, "#", str), name), expect(shape, list, "a shape"))
        for element, shape, *_ in payloads
    ]


class _Reader:
    def __init__(self) -> None:
        self.contents = Contents(is_pdmodel=False)
        self.fetches: dict[int, tuple[Key, str]] = {}
        # The key of each value so far. The result of an op that works in place has its operand's key.
        self._keys: dict[int, Key | None] = {0: None}
        self._count = 0

    def _define(self, number: int, key: Key | None) -> None:
        if number in self._keys:
            raise ValueError(f"value {number} is made twice")
        self._keys[number] = key

    def _new(self, holder: Any, field: str = "%") -> int:
        self._define(number := _field(holder, field, int), number)
        return int(number)

    def _operands(self, op: Any) -> list[Key | None]:
        numbers = [_field(each, "%", int) for each in _field(op, "I", list)]
        if early := [number for number in numbers if number not in self._keys]:
            raise ValueError(f"it reads value {early[0]}, which nothing before it makes")
        return [self._keys[number] for number in numbers]

    def _given_operands(self, op: Any) -> list[Key]:
        operands = self._operands(op)
        if None in operands:
            raise ValueError("an operand is missing")
        return [each for each in operands if each is not None]

    def block(self, region: Any, depth: int) -> Block:
        if depth > MOST_NESTING:
            raise ModelError(f"its branches and loops are nested more than {MOST_NESTING} deep")
        blocks = _field(region, "blocks", list) or [{"args": [], "ops": []}]
        if len(blocks) > 1:
            raise ValueError(f"a region must have one block, but has {len(blocks)}")
        arguments = [self._new(each, "#") for each in _field(blocks[0], "args", list)]
        nodes, results = [], list[Key]()
        for op in _field(blocks[0], "ops", list):
            if (number := self._count) == MOST_NODES:
                raise ModelError(f"it has more than {MOST_NODES:,} ops")
            self._count += 1
            dialect, dot, name = (spelling := _field(op, "#", str)).partition(".")
            label = _DIALECTS[dialect] + name if dot and dialect in _DIALECTS else spelling
            with blaming(f"op {number} ({label})"):
                if label == "p":
                    self._parameter(op)
                elif label in ("data", "feed") and not depth:
                    self._feed(op)
                elif label == "fetch" and not depth:
                    self._fetch(op)
                elif label == "cf.yield":
                    results = self._given_operands(op)
                else:
                    nodes.append(self._node(op, label, depth))
        return Block(arguments, nodes, results)

    def _source(self, result: Any, name: Any, trainable: bool = False) -> Source:
        if _field(_field(result, "TT", dict), "#", str) == "0.t_dtensor":
            (type_,) = _types(result)
        else:
            self.contents.missing["inputs or parameters that are not plain dense tensors"] += 1
            type_ = Declared("float32", ())
        return Source(self._new(result), expect(name, str, "a name"), type_, trainable)

    def _parameter(self, op: Any) -> None:
        is_distributed, _, _, name = _field(op, "A", list)
        # A file that was saved as not trainable has no flags.
        is_saved, _, trainable = op.get("OA") or (not str(name).endswith("__non_persistable"), False, True)
        if is_distributed or op.get("DA") or op.get("QA"):
            self.contents.missing["distributed or quantised parameters"] += 1
        if is_saved:
            self.contents.weights.append(self._source(op.get("O"), name, bool(trainable)))
        else:
            # Workspace of an op, such as the state of a recurrent network's dropout.
            self._define(_field(op.get("O"), "%", int), None)

    def _feed(self, op: Any) -> None:
        attributes, (result,) = _attributes(op.get("A")), _field(op, "O", list)
        source = self._source(result, attributes.get("name"))
        is_saved = _attributes(op.get("OA", [])).get("persistable") == (True,)
        (self.contents.weights if is_saved else self.contents.feeds).append(source)

    def _fetch(self, op: Any) -> None:
        attributes, (key,) = _attributes(op.get("A")), self._given_operands(op)
        if (column := _field(attributes, "col", int)) in self.fetches:
            raise ValueError("it needs a column of its own")
        self.fetches[column] = key, _field(attributes, "name", str)

    def _node(self, op: Any, label: str, depth: int) -> Node:
        operands, attributes, results = self._operands(op), _attributes(op.get("A")), _field(op, "O", list)
        blocks = [self.block(each, depth + 1) for each in expect(op.get("regions", []), list, "'regions'")]
        # A final underscore marks the version of an op that overwrites its first operand.
        name = label if imports.find(label) else label.removesuffix("_")
        keys: list[Key] = []
        if name != label and results and operands and operands[0] is not None:
            self._define(_field(results[0], "%", int), operands[0])
            keys.append(operands[0])
        keys += [self._new(each) for each in results[len(keys) :]]
        return Node(
            name,
            label,
            [None if key is None else Reference((key,)) for key in operands],
            [Reference((key,)) for key in keys],
            attributes,
            types=_types(results[0]) if results else (),
            name_scope=str(attributes.get("struct_name", "")).strip("/"),
            blocks=blocks,
        )
