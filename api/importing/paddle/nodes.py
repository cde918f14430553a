"""A Paddle model in the terms that its two formats share. Ops have their names and operands from Paddle 3."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from oarlock.importing.problems import MOST_RANK

# A value's name in a .pdmodel, and its number in a .json.
Key: TypeAlias = str | int
# The numbers that Paddle's protocol buffers have for dtypes.
DTYPE_NAMES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
    23: "complex64",
    24: "complex128",
}


class Declared(NamedTuple):
    """What a file says of a tensor. -1 is an unknown size."""

    dtype: str
    shape: tuple[int, ...]


def declared(dtype: str, shape: Sequence[int]) -> Declared:
    if len(shape) > MOST_RANK or not all(type(size) is int and size < 2**63 for size in shape):
        raise ValueError(f"a shape must be at most {MOST_RANK} integers, but one is {list(shape)!r:.80}")
    return Declared(dtype, tuple(shape))


@dataclass(frozen=True)
class Reference:
    """An op's operand or result: the key of one value, or those of a list if `is_list`."""

    keys: tuple[Key, ...]
    is_list: bool = False


class Block(NamedTuple):
    arguments: Sequence[Key]
    nodes: Sequence["Node"]
    results: Sequence[Key]


class Node(NamedTuple):
    """`op` names the importer, and `label` is what the file calls it.

    An input is a `Reference`, None if it is left out, or a number or a tuple that the file has as an
    attribute. `types` describes the first output, or each of its members.
    """

    op: str
    label: str
    inputs: Sequence[Any]
    outputs: Sequence[Reference]
    attributes: Mapping[str, Any]
    types: Sequence[Declared] = ()
    name_scope: str = ""
    blocks: Sequence[Block] = ()
    unsupported: Sequence[str] = ()


class Source(NamedTuple):
    """A feed or a weight."""

    key: Key
    name: str
    type: Declared
    trainable: bool = False


@dataclass
class Contents:
    """A whole model.

    `missing` counts the unsupported things that the reader met, other than ops and attributes.
    """

    # A .pdmodel names its values, and the dtypes that it declares are unreliable.
    is_pdmodel: bool
    feeds: list[Source] = field(default_factory=list)
    weights: list[Source] = field(default_factory=list)
    nodes: Sequence[Node] = ()
    fetches: list[tuple[Key, str]] = field(default_factory=list)
    missing: Counter[str] = field(default_factory=Counter)
