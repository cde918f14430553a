"""An ONNX file with its large weights lifted out, each read straight into the memory where it stays.

The parser would copy them three times, and the disk cache would have to hash them. Only the fields that lead
to them are looked at here. Whether the file is sound is for the parser to say.
"""

import os
from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from oarlock.arguments import Array
from oarlock.importing.problems import ModelError
from oarlock.kernels.cpu.runtime.memory import aligned_bytes

LEAST_LIFTED_BYTES = 16 * 1024
# Protocol buffers can be no longer.
_MOST_BYTES = 2**31
# Each field takes a step in Python, so beyond these the parser's copies are the quicker way.
_MOST_FIELDS = 500_000
# A tag is a field's number and its wire type. These are of ModelProto, GraphProto and TensorProto.
_NUMBER, _DELIMITED = 0, 2
_GRAPH, _INITIALIZER = 7 << 3 | _DELIMITED, 5 << 3 | _DELIMITED
_DATA_TYPE, _RAW_DATA = 2 << 3 | _NUMBER, 9 << 3 | _DELIMITED
_FIXED_SIZES = {1: 8, 5: 4}
# FLOAT, FLOAT16, DOUBLE and BFLOAT16. Other initializers are constants, whose values may shape the program.
_WEIGHT_TYPES = (1, 10, 11, 16)


class Outline(NamedTuple):
    """`content` is a model without the `raw_data` that `weights` has, by the initializer's position."""

    content: bytes
    weights: dict[int, Array]


class _Field(NamedTuple):
    """`number` is the field's value, or the length of its content, which then reaches to `end`."""

    tag: int
    number: int
    start: int
    end: int


class _UnusualError(Exception):
    """The file is damaged, has very many fields, or has groups, which no writer of ONNX makes."""


def read_outline(path: Path) -> Outline:
    with path.open("rb") as file:
        if (size := os.fstat(file.fileno()).st_size) >= _MOST_BYTES:
            raise ModelError(
                f"cannot load {path.name}: an ONNX file is under 2 GiB, with any more as external data"
            )
        # A pipe's size is 0.
        if size > LEAST_LIFTED_BYTES:
            try:
                return _Lifter(file).outline(size)
            except _UnusualError:
                file.seek(0)
        return Outline(file.read(), {})


class _Lifter:
    def __init__(self, file: BufferedReader) -> None:
        self._file, self._position, self._fields_left = file, -1, _MOST_FIELDS
        self._weights: dict[int, Array] = {}

    def outline(self, size: int) -> Outline:
        def graph(start: int, end: int) -> bytes:
            return self._rewritten(start, end, _INITIALIZER, self._tensor)

        return Outline(self._rewritten(0, size, _GRAPH, graph), self._weights)

    def _rewritten(self, start: int, end: int, tag: int, rewrite: Callable[[int, int], bytes]) -> bytes:
        """The message in that range, with `rewrite` of the range of each field that has the tag."""
        pieces = []
        for field in self._fields(start, end):
            if field.tag == tag:
                inner = rewrite(field.end - field.number, field.end)
                pieces += [self._read(start, field.start), _encoded(tag), _encoded(len(inner)), inner]
                start = field.end
        return b"".join([*pieces, self._read(start, end)])

    def _tensor(self, start: int, end: int) -> bytes:
        self._position += 1
        # Of a field that is given twice, the last counts.
        last = {each.tag: each for each in self._fields(start, end)}
        raw, data_type = last.get(_RAW_DATA), last.get(_DATA_TYPE)
        if not (raw and data_type and raw.number >= LEAST_LIFTED_BYTES and data_type.number in _WEIGHT_TYPES):
            return self._read(start, end)
        self._weights[self._position] = memory = aligned_bytes(raw.number)
        self._file.seek(raw.end - raw.number)
        if self._file.readinto(memory.data) != raw.number:
            raise _UnusualError
        return self._read(start, raw.start) + self._read(raw.end, end)

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)

    def _fields(self, start: int, end: int) -> Iterator[_Field]:
        while start < end:
            head = self._read(start, start + 20)
            tag, length = _decoded(head, 0)
            self._fields_left -= 1
            # No field has the number 0, which is how the zeros of an unfinished download read.
            if tag >> 3 == 0 or self._fields_left < 0:
                raise _UnusualError
            if (wire_type := tag & 7) in _FIXED_SIZES:
                number, length = 0, length + _FIXED_SIZES[wire_type]
            else:
                number, length = _decoded(head, length)
                length += number if wire_type == _DELIMITED else 0
            if wire_type not in (_NUMBER, _DELIMITED, *_FIXED_SIZES) or start + length > end:
                raise _UnusualError
            yield _Field(tag, number, start, start + length)
            start += length


def _decoded(head: bytes, start: int) -> tuple[int, int]:
    """A number of seven bits to the byte, lowest first, and where it ends."""
    number = 0
    for count, byte in enumerate(head[start : start + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, start + count + 1
    raise _UnusualError


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
