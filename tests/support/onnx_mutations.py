"""Loads damaged ONNX files under a cap on memory and time, and prints each that ends in another way than a
program or a refusal.

    PYTHONPATH=tests python -m support.onnx_mutations FIRST_SEED COUNT
"""

import faulthandler
import random
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message

import oarlock
from oarlock import static
from oarlock.importing.problems import ModelError, UnsupportedModelError
from oarlock.onnx.table import imports
from support.onnx_models import FUNCTIONS, NESTED, SIZES, model_of

MORE_BYTES, MOST_SECONDS = 1 << 30, 30
NUMBERS = (0, 1, -1, 2, 3, 7, 9, -5, 33, 1000, 10**6, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
LAYERS = """
layers (float[N, 2, 4, 4] x, int64[N] labels) => (float loss, float[N, 2] top, uint8[N, 4] q) {
    a = Conv <pads = [1, 1, 1, 1], strides = [1, 1], group = 1> (x, filters, pair)
    b = BatchNormalization <epsilon = 0.1> (a, pair, pair, pair, pair)
    c = LRN <size = 3> (b)
    d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
    sizes = Constant <value = int64[3] {0, 2, 4}> ()
    e = Reshape (d, sizes)
    f = RotaryEmbedding <num_heads = 1> (e, turns, turns)
    g = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (f, e, e)
    h = Transpose <perm = [1, 0, 2]> (g)
    all, last = GRU <hidden_size = 4> (h, gates, gates)
    i = ReduceMean <keepdims = 0> (last, first)
    j = Einsum <equation = "nk,jk->nj"> (i, square)
    k = Gemm <transB = 1, alpha = 0.5> (j, square)
    left, right = Split <axis = 1, num_outputs = 2> (k)
    top, at = TopK (left, two)
    q = QuantizeLinear (k, step)
    loss = SoftmaxCrossEntropyLoss (k, labels)
}"""


def sound_models():
    shapes = {"filters": (2, 2, 3, 3), "pair": 2, "turns": (1, 2, 2), "gates": (1, 12, 4), "square": (4, 4)}
    weights = {name: np.ones(shape, "float32") for name, shape in shapes.items()}
    layers = model_of(LAYERS, 23, first=np.array([0]), two=np.array([2]), step=np.float32(0.1), **weights)
    return [layers, model_of(NESTED), model_of(FUNCTIONS), model_of(SIZES)]


def damage_bytes(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 3)):
        at, kind = chance.randrange(len(content)), chance.random()
        if kind < 0.8:
            content[at] = chance.randrange(256) if kind < 0.4 else content[at] ^ 1 << chance.randrange(8)
        else:
            content[at : at + chance.randrange(8)] = chance.randbytes(chance.randrange(1, 8))
    return bytes(content)


def _fields(message):
    for field, value in message.ListFields():
        yield message, field.name, value
        for each in value if hasattr(value, "append") else [value]:
            if isinstance(each, Message):
                yield from _fields(each)


def damage_field(model, chance):
    fields = list(_fields(model))
    words = [each for _, _, value in fields for each in _entries(value) if isinstance(each, str)]

    def other(name, value):
        if name == "op_type":
            return chance.choice([*imports.names(), *words])
        if isinstance(value, bytes):
            return chance.choice([value[:-1], value * 2, chance.randbytes(len(value))])
        if isinstance(value, float):
            return chance.choice([0.0, -1.0, 1e38, float("inf"), float("nan")])
        return chance.choice(["", *words] if isinstance(value, str) else NUMBERS)

    message, name, value = chance.choice(fields)
    try:
        if chance.random() < 0.1 or isinstance(value, Message):
            message.ClearField(name)
        elif not hasattr(value, "append"):
            setattr(message, name, other(name, value))
        elif (kind := chance.random()) < 0.15:
            value.append(chance.choice(value))
        elif kind < 0.3 or isinstance(value[0], Message):
            del value[chance.randrange(len(value))]
        else:
            value[chance.randrange(len(value))] = other(name, value[0])
    except ValueError:
        pass  # The field cannot hold that number.


def _entries(value):
    return value if hasattr(value, "append") else [value]


def damaged(models, seed):
    chance = random.Random(seed)
    content = chance.choice(models).SerializeToString()
    if seed % 3 == 0:
        return damage_bytes(content, chance)
    model = onnx.ModelProto.FromString(content)
    for _ in range(chance.randint(1, 2)):
        damage_field(model, chance)
    return model.SerializeToString()


def ending(path):
    try:
        with static.scope_guard(static.Scope()):
            oarlock.onnx.load(path)
    except (ModelError, UnsupportedModelError) as error:
        # A refusal for lack of memory means that the cap, and not the reader, stopped it.
        return repr(error.__cause__) if isinstance(error.__cause__, MemoryError) else "refused"
    except Exception as error:
        return repr(error)
    return "loaded"


def main(models, seeds):
    endings = Counter()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MORE_BYTES,) * 2)
        for seed in seeds:
            # If the process dies, the last line says of which seed.
            print(f"seed {seed}", file=sys.stderr, flush=True)
            faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
            path.write_bytes(damaged(models, seed))
            endings[found := ending(path)] += 1
            if found not in ("loaded", "refused"):
                print(f"seed {seed}: {found}", flush=True)
    print(f"{endings['loaded']} loaded, {endings['refused']} refused")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    main(sound_models(), range(first, first + count))
