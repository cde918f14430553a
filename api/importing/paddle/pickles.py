"""Reading a pickle of arrays and plain containers, without unpickling it.

`pickletools` splits the file into instructions, and this module interprets those that build data. Nothing
that the file names is imported or called: `pickled_arrays` has replacements for the few that are allowed.
"""

import math
import os
import pickletools
import reprlib
from typing import Any, BinaryIO, cast

import numpy as np

from oarlock.importing.paddle.pickled_arrays import Allowance, Stub, Unbuilt, stub

PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_MOST_DEPTH = 16
_LONGEST_KEY = 4096
_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT"}
    | {"BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_PLAIN = (type(None), bool, int, float, str, bytes, np.ndarray, np.generic, np.dtype)


def read_pickle(file: BinaryIO, most_bytes: float = math.inf) -> Any:
    """Reads the rest of the file, up to `most_bytes`. Raises ValueError for all that it does not admit.

    Arrays are new, but one may be in several places.
    """
    start = file.tell()
    size = int(min(file.seek(0, os.SEEK_END) - start, most_bytes))
    file.seek(start)
    if file.read(2) not in PICKLE_STARTS:
        raise ValueError("it is not a pickle of protocol 2 to 5, as Paddle's checkpoints are")
    source, machine = _Source(file, size - 2), _Machine(Allowance(size))
    for opcode, argument, _ in pickletools.genops(cast(BinaryIO, source)):
        try:
            machine.do(opcode.name, argument)
        except (IndexError, KeyError):
            raise ValueError(f"it is damaged: its {opcode.name} lacks an operand") from None
    if source.left or machine.marks or len(machine.stack) != 1:
        raise ValueError("it is damaged: something is left over at its end")
    _require_plain(machine.stack[0], size)
    return machine.stack[0]


class _Source:
    """A file wrapper that checks each requested length against the bytes left, before allocating it."""

    def __init__(self, file: BinaryIO, left: int) -> None:
        self._file, self.left = file, left

    def read(self, count: int) -> bytes:
        if count > self.left:
            raise ValueError(
                f"it is truncated or damaged: {count:,} more bytes are due, and {self.left:,} left"
            )
        self.left -= count
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(256)
        self.left -= len(line)
        return line


class _Machine:
    def __init__(self, allowance: Allowance) -> None:
        self.stack: list[Any] = []
        # The stacks that marks have set aside.
        self.marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._allowance = allowance

    def do(self, name: str, argument: Any) -> None:
        match name:
            case "FRAME" | "STOP":
                pass
            case "MARK":
                self.marks.append(self.stack)
                self.stack = []
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "APPEND" | "APPENDS":
                members = self._taken(1) if name == "APPEND" else self._marked()
                self._top(list).extend(members)
            case "SETITEM" | "SETITEMS":
                members = self._taken(2) if name == "SETITEM" else self._marked()
                _fill(self._top(dict), members)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1] = self._top(Unbuilt).build(state)
            case _:
                made = self._made(name, argument)
                self.stack.append(made)

    def _made(self, name: str, argument: Any) -> Any:
        if name in _LITERALS:
            return bytes(argument) if isinstance(argument, bytearray) else argument
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        match name:
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE":
                return tuple(self._marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._taken(int(name[-1])))
            case "BINGET" | "LONG_BINGET":
                found = self._memo[argument]
                return found.built if isinstance(found, Unbuilt) and found.built is not None else found
            case "GLOBAL" | "INST":
                found = stub(*argument.split(" ", 1))
                if name == "GLOBAL":
                    return found
            case "STACK_GLOBAL":
                return stub(*self._taken(2))
            case "REDUCE":
                arguments = self._top(tuple)
                self.stack.pop()
                made = self._top(Stub).call(arguments, self._allowance)
                self.stack.pop()
                return made
        raise ValueError(f"it has the pickle instruction {name}, which arrays, lists and dicts do not need")

    def _taken(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        members, self.stack = self.stack, self.marks.pop()
        return members

    def _top(self, kind: type) -> Any:
        if type(top := self.stack[-1]) is not kind:
            raise ValueError(f"it is damaged: a {type(top).__name__} stands where a {kind.__name__} is due")
        return top


def _fill(target: dict[Any, Any], members: list[Any]) -> None:
    if len(members) % 2:
        raise ValueError("it is damaged: a dict has a key with no value")
    for key, value in zip(members[::2], members[1::2], strict=True):
        # Hashing a deep tuple would overflow the stack, and huge keys can be made slow to compare.
        is_name = isinstance(key, str | bytes) and len(key) <= _LONGEST_KEY
        is_number = isinstance(key, float | np.generic) or (isinstance(key, int) and key.bit_length() <= 64)
        if not (is_name or is_number or key is None):
            raise ValueError(f"a dict's keys must be short strings or numbers, not {type(key).__name__}")
        target[key] = value


def _require_plain(root: Any, size: int) -> None:
    """Raises unless `root` is a tree of plain data with at most `size` values.

    Each value takes at least one byte of the file, so more means that containers are shared or cyclic.
    """
    level, left = [root], size
    for _ in range(_MOST_DEPTH + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, dict | list | tuple):
                if (left := left - len(value)) < 0:
                    raise ValueError("its containers hold themselves, or each other many times over")
                inner += value.values() if isinstance(value, dict) else value
            elif not isinstance(value, _PLAIN):
                raise ValueError(f"it holds {reprlib.repr(value)}, which is not an array or plain data")
        if not (level := inner):
            return
    raise ValueError(f"its containers nest more than {_MOST_DEPTH} deep")
