"""Reading a .pdmodel file, the format of Paddle 1 and 2."""

from typing import Any

from oarlock.importing.paddle.messages import dtype_name, parse, tensor_type
from oarlock.importing.paddle.nodes import Contents, Key, Node, Reference, Source
from oarlock.importing.paddle.slots import Form, forms_for
from oarlock.importing.problems import MOST_NODES, ModelError, blaming

_DENSE = 7
# The holders of feeds and fetches, readers and raw variables: persistable, but not among the parameters.
_NOT_SAVED = (9, 10, 15, 17)
# The field that holds an attribute, by the number of its type.
_FIELDS = dict(
    enumerate(
        (
            *("int", "float", "string", "ints", "floats", "strings", "bool", "bools", "block", "long"),
            *("blocks", "longs", "doubles", "variable", "variables", "double", "scalar", "scalars"),
        )
    )
)
_SCALAR_FIELDS = {1: "bool", 2: "long", 3: "double"}


def read_pdmodel(data: bytes) -> Contents:
    program = parse("Program", data)
    blocks, forms = program.blocks, forms_for(program.version.number)
    if not blocks:
        raise ValueError("it has no program, so it is empty or not Paddle's")
    if sum(len(block.ops) for block in blocks) > MOST_NODES:
        raise ValueError(f"it has more than {MOST_NODES:,} ops")
    contents, variables = Contents(is_pdmodel=True), {each.name.decode(): each for each in blocks[0].vars}
    for name, variable in variables.items():
        if variable.persistable and variable.type.kind not in _NOT_SAVED:
            contents.weights.append(_source(name, variable, contents))
    nodes, ends = [], {"feed": dict[int, str](), "fetch": dict[int, str]()}
    for number, op in enumerate(blocks[0].ops):
        with blaming(f"op {number} ({(label := op.type.decode())})"):
            if label not in ends:
                nodes.append(_node(op, variables, forms))
                continue
            (name,) = _slots(op.outputs)["Out"] if label == "feed" else _slots(op.inputs)["X"]
            column = next((each.int for each in op.attrs if each.name == b"col"), None)
            if column is None or column in ends[label] or name not in variables:
                raise ValueError("it needs a column of its own, and a declared variable")
            ends[label][column] = name
    contents.nodes = nodes
    contents.feeds = [_source(name, variables[name], contents) for _, name in sorted(ends["feed"].items())]
    contents.fetches = [(name, name) for _, name in sorted(ends["fetch"].items())]
    # The ops that own these blocks are refused, but the message should list what is inside them too.
    inner = (op.type.decode() for block in blocks[1:] for op in block.ops)
    contents.missing.update(f"op {label}" for label in inner if label not in forms)
    return contents


def _source(name: str, variable: Any, contents: Contents) -> Source:
    if variable.type.kind != _DENSE or variable.type.dense.lod_level > 0:
        contents.missing["inputs or parameters that are not plain dense tensors"] += 1
    elif not variable.type.dense.HasField("tensor"):
        raise ModelError(f"variable {name!r} has no shape or dtype")
    return Source(name, name, tensor_type(variable.type.dense.tensor), trainable=True)


def _slots(slots: Any) -> dict[str, tuple[str, ...]]:
    """The slots that are not empty."""
    filled = [
        (slot.name.decode(), tuple(map(bytes.decode, slot.variables))) for slot in slots if slot.variables
    ]
    return _by_name(filled)


def _by_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(named := dict(pairs)) < len(pairs):
        raise ValueError("it has two slots or attributes of one name")
    return named


def _attribute(attribute: Any) -> Any:
    if (field := _FIELDS.get(attribute.type)) is None:
        raise ValueError(f"attribute {attribute.name.decode()} has the unknown type {attribute.type}")
    held, is_list = getattr(attribute, field), field.endswith("s")
    values = tuple(held) if is_list else (held,)
    if field.startswith(("string", "variable")):
        values = tuple(each.decode(errors="replace") for each in values)
    if field.startswith("variable"):
        return Reference(values, is_list)
    if field.startswith("scalar"):
        values = tuple(
            getattr(each, _SCALAR_FIELDS.get(each.type, ""), "a complex number") for each in values
        )
    if field == "int" and attribute.name.endswith(b"dtype"):
        return None if held == -1 else dtype_name(held)
    return values if is_list else values[0]


def _operand(choices: str, slots: dict[str, tuple[str, ...]], attributes: dict[str, Any]) -> Any:
    """The first of the choices that is given. Takes them all out of `slots` and `attributes`."""
    given = []
    for choice in choices.split("|"):
        if choice.startswith("."):
            given.append(attributes.pop(choice[1:], None))
        elif names := slots.pop(choice.removesuffix("*"), ()):
            given.append(_value(choice, names))
    given = [each for each in given if each is not None]
    return next((each for each in given if each not in ((), "")), given[-1] if given else None)


def _value(slot: str, names: tuple[Key, ...]) -> Reference:
    if len(names) > 1 and not slot.endswith("*"):
        raise ValueError(f"its slot {slot} takes one variable, but has {len(names)}")
    return Reference(names, is_list=slot.endswith("*"))


def _node(op: Any, variables: dict[str, Any], forms: dict[str, Form]) -> Node:
    label, read, written = op.type.decode(), _slots(op.inputs), _slots(op.outputs)
    if (form := forms.get(label)) is None:
        return Node("", label, (), [Reference(names, is_list=True) for names in written.values()], {})
    attributes = _by_name([(each.name.decode(), _attribute(each)) for each in op.attrs])
    read_names = {name for names in read.values() for name in names}
    inputs = [_operand(choices, read, attributes) for choices in form.inputs]
    outputs = [_value(slot, written.pop(slot.removesuffix("*"), ())) for slot in form.outputs]
    # Other outputs serve training. Those that are inputs too are statistics, which inference leaves alone.
    outputs += [Reference(names, is_list=True) for names in written.values() if read_names.isdisjoint(names)]
    first = (variables[name].type.dense.tensor for name in map(str, outputs[0].keys) if name in variables)
    return Node(
        form.op,
        label,
        inputs,
        outputs,
        _by_name([(form.renamed.get(name, name), value) for name, value in attributes.items()]),
        types=list(map(tensor_type, first)),
        name_scope=str(attributes.get("op_namescope", "")).strip("/"),
        unsupported=[f"input {slot}" for slot in read],
    )
