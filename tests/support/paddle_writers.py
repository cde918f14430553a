"""Writes tiny models in Paddle's formats, and damages them. Run to load mutants: `FILE FIRST_SEED COUNT`."""

import json
import random
import resource
import shutil
import struct
import sys
import tempfile
from pathlib import Path

from oarlock import static
from oarlock.importing.paddle.messages import CLASSES
from oarlock.importing.problems import ModelError, UnsupportedModelError

CODES = {"int32": 2, "int64": 3, "float32": 5, "uint8": 20, "complex64": 23}
ELEMENTS = {"int64": "0.t_i64", "float32": "0.t_f32"}


def record(array, shape=None):
    """One tensor of a .pdiparams file. `shape` is what it claims to be."""
    shape = array.shape if shape is None else shape
    header = CLASSES["Tensor"](dtype=CODES[array.dtype.name], shape=shape).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(header)) + header + array.tobytes()


def _write(path, program, weights):
    path.write_bytes(program)
    if weights:
        path.with_suffix(".pdiparams").write_bytes(
            b"".join(record(weights[name]) for name in sorted(weights))
        )
    return path


def _proto_attribute(name, value):
    kinds = {int: (0, "int"), float: (1, "float"), str: (2, "string"), list: (3, "ints"), bool: (6, "bool")}
    are_floats = isinstance(value, list) and any(isinstance(each, float) for each in value)
    kind, field = (4, "floats") if are_floats else kinds[type(value)]
    return {"name": name.encode(), "type": kind, field: value.encode() if kind == 2 else value}


def write_pdmodel(path, feeds, weights, ops, fetches, declared=None, version=0):
    """An op is (type, inputs, outputs, attributes), with a slot's names in one string.

    `feeds` and `declared` map names to (dtype, shape).
    """

    def variable(name, dtype="float32", shape=(-1, -1)):
        dense = {"tensor": {"dtype": CODES[dtype], "shape": shape}}
        return {"name": name.encode(), "type": {"kind": 7, "dense": dense}, "persistable": name in weights}

    def slots(named):
        return [{"name": slot.encode(), "variables": names.encode().split()} for slot, names in named.items()]

    types = {name: () for op in ops for names in op[2].values() for name in names.split()} | feeds
    types |= {name: (each.dtype.name, each.shape) for name, each in weights.items()} | (declared or {})
    every = [
        *(("feed", {}, {"Out": name}, {"col": column}) for column, name in reversed(list(enumerate(feeds)))),
        *ops,
        *(("fetch", {"X": name}, {}, {"col": column}) for column, name in enumerate(fetches)),
    ]
    block = {
        "vars": [variable(name, *each) for name, each in types.items()],
        "ops": [
            {
                "type": kind.encode(),
                "inputs": slots(inputs),
                "outputs": slots(outputs),
                "attrs": [_proto_attribute(*each) for each in attributes.items()],
            }
            for kind, inputs, outputs, attributes in every
        ],
    }
    return _write(
        path, CLASSES["Program"](blocks=[block], version={"number": version}).SerializeToString(), weights
    )


def _json_attribute(value):
    if isinstance(value, list):
        return {"#": "0.a_array", "D": list(map(_json_attribute, value))}
    return {
        "#": {bool: "0.a_bool", int: "0.a_i64", float: "0.a_f64", str: "0.a_str"}[type(value)],
        "D": value,
    }


def result(number, dtype="float32", shape=(-1, -1)):
    return {
        "%": number,
        "TT": {"#": "0.t_dtensor", "D": [{"#": ELEMENTS[dtype]}, list(shape), "NCHW", [], 0]},
    }


def json_op(kind, inputs, outputs, regions=(), /, **attributes):
    """An output is a `result`, or the number of a float32 one. A region is (arguments, ops)."""
    return {
        "#": kind if "." in kind else f"1.{kind}",
        "A": [{"N": name, "AT": _json_attribute(value)} for name, value in attributes.items()],
        "I": [{"%": number} for number in inputs],
        "O": [result(each) if isinstance(each, int) else each for each in outputs],
        "regions": [
            {"blocks": [{"args": [{"#": each} for each in arguments], "ops": ops}]}
            for arguments, ops in regions
        ],
    }


def write_json(path, weights, ops, version=4):
    """The weights are the values from 101 on."""
    parameters = [
        {"#": "p", "A": [0, 1, 1, name], "O": result(number, each.dtype.name, each.shape), "OA": [1, 0, 1]}
        for number, (name, each) in enumerate(weights.items(), 101)
    ]
    program = {"regions": [{"blocks": [{"args": [], "ops": parameters + ops}]}]}
    document = {"base_code": {"magic": "pir", "version": version}, "program": program}
    return _write(path, json.dumps(document).encode(), weights)


_NUMBERS = (0, 1, -1, 2, 3, -2, 7, 100, 2**31 - 1, -(2**31))
_ODDITIES = (
    *_NUMBERS,
    2**40,
    2**63,
    10**30,
    0.5,
    float("nan"),
    float("inf"),
    None,
    True,
    "",
    "x",
    [],
    {},
    [[]],
)


def _with_damaged_bytes(data, generator):
    # Most of a large .pdiparams is elements, which may be anything.
    at = generator.randrange(len(data) if generator.random() < 0.7 else min(len(data), 64))
    span = generator.choice([1, 1, 1, 2, 8])
    replacements = [generator.randbytes(span), b"\xff" * span, bytes(span), b"", data[at : at + span] * 2]
    if generator.random() < 0.1:
        return data[:at]
    return data[:at] + generator.choice(replacements) + data[at + span :]


def _places(holder):
    """Each (container, key) in a JSON document."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)


def _with_damaged_json(data, generator):
    places = list(_places(document := json.loads(data)))
    numbers = [(holder, key) for holder, key in places if type(holder[key]) in (int, float)]
    for holder, key in generator.sample(numbers, generator.randrange(3)):
        holder[key] = generator.choice((*_NUMBERS, holder[key] + 1, holder[key] - 1))
    holder, key = generator.choice(places)
    if (roll := generator.random()) < 0.15:
        del holder[key]
    elif roll < 0.3:
        holder[key] = generator.choice(_ODDITIES)
    elif roll < 0.7:
        twins = [other[name] for other, name in places if name == key]
        holder[key] = json.loads(json.dumps(generator.choice(twins)))
    return json.dumps(document).encode()


def _fields(message):
    """Each (message, field) that holds numbers or text."""
    for field, value in message.ListFields():
        if field.message_type is None:
            yield message, field.name
        else:
            for member in [value] if hasattr(value, "ListFields") else value:
                yield from _fields(member)


def _with_damaged_messages(data, generator):
    fields = list(_fields(program := CLASSES["Program"].FromString(data)))
    for message, name in generator.sample(fields, generator.randint(1, 2)):
        value = getattr(message, name)
        twin = getattr(generator.choice([each for each, _ in fields if type(each) is type(message)]), name)
        if isinstance(value, bytes):
            setattr(message, name, twin)
        elif isinstance(value, int | float):
            setattr(message, name, type(value)(generator.choice((twin, *_NUMBERS))))
        elif value and not isinstance(value[0], bytes) and generator.random() < 0.7:
            value[generator.randrange(len(value))] = type(value[0])(generator.choice(_NUMBERS))
        else:
            value[:] = list(twin)
    return program.SerializeToString()


def load_mutants(original, seeds):
    """How many loaded, and how many were refused in each way. Any other end is an exception."""
    counts = dict.fromkeys(("loaded", "ModelError", "UnsupportedModelError"), 0)
    in_structure = _with_damaged_json if original.suffix == ".json" else _with_damaged_messages
    with tempfile.TemporaryDirectory() as folder:
        sources = (original, original.with_suffix(".pdiparams"))
        files = [Path(shutil.copy(each, folder)) for each in sources if each.exists()]
        for seed in seeds:
            generator = random.Random(seed)
            file, damage = generator.choice(
                [*[(files[0], in_structure)] * 5, *((each, _with_damaged_bytes) for each in files)]
            )
            file.write_bytes(damage(whole := file.read_bytes(), generator))
            try:
                with static.scope_guard(static.Scope()):
                    static.load_inference_model(files[0])
                counts["loaded"] += 1
            except (ModelError, UnsupportedModelError) as error:
                if isinstance(error.__cause__, MemoryError):
                    raise AssertionError(f"seed {seed} ran out of memory") from error
                counts[type(error).__name__] += 1
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise
            file.write_bytes(whole)
    return counts


if __name__ == "__main__":
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    first, count = map(int, sys.argv[2:])
    print(json.dumps(load_mutants(Path(sys.argv[1]), range(first, first + count))))
