"""A small typed builder for loops and vectors, which writes LLVM IR text.

A `Register` has a NumPy dtype and a number of lanes. Operators take other values and Python numbers, and
splat a scalar over the lanes of a vector. An address is an int64, counted in bytes.

Where the target has no masked loads and stores, LLVM would test and branch for each lane. So the builder
moves the first lanes of a vector in pieces of a power of two, and under any other mask it points the unused
lanes at a spare word of the stack.
"""

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from oarlock.graph.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    UINT8,
    WIDE_FLOATS,
    DType,
)
from oarlock.kernels.cpu.codegen.target import current_target

Operand: TypeAlias = "Register | int | float"


def _type(dtype: DType, lanes: int = 1) -> str:
    """The LLVM type. A 16-bit float is held as an integer, since no arithmetic is done on it."""
    scalar = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}.get(dtype) or f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _suffix(dtype: DType, lanes: int) -> str:
    scalar = f"f{8 * dtype.itemsize}" if dtype in WIDE_FLOATS else _type(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def _literal(number: float, dtype: DType) -> str:
    if dtype in WIDE_FLOATS:
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    return str(int(np.array(number, dtype).view(np.int16) if dtype in HALVES else number))


def _pieces(total: int) -> list[tuple[int, int]]:
    """(start, length) for the powers of two that add up to `total`, the largest first."""
    return [
        (total & -(2 << bit), 1 << bit) for bit in reversed(range(total.bit_length())) if total >> bit & 1
    ]


def _powers_of_two_below(limit: int) -> list[int]:
    return [1 << bit for bit in range((limit - 1).bit_length())]


class Register:
    __slots__ = ("dtype", "function", "lanes", "text")

    def __init__(self, function: "Function", text: str, dtype: DType, lanes: int = 1) -> None:
        self.function, self.text, self.dtype, self.lanes = function, text, dtype, lanes

    def __str__(self) -> str:
        return f"{_type(self.dtype, self.lanes)} {self.text}"

    def _choose(self, for_float: str, for_signed: str, for_unsigned: str = "") -> str:
        return (
            for_float
            if self.dtype in WIDE_FLOATS
            else for_unsigned
            if self.dtype.kind in "ub" and for_unsigned
            else for_signed
        )

    def _binary(self, opcode: str, other: Operand, dtype: DType | None = None) -> "Register":
        left, right = self.function.unify(self, other)
        return self.function.emit(
            f"{opcode} {left}, {right.text}", left.dtype if dtype is None else dtype, left.lanes
        )

    def __add__(self, other: Operand) -> "Register":
        return self._binary(self._choose("fadd", "add"), other)

    def __sub__(self, other: Operand) -> "Register":
        return self._binary(self._choose("fsub", "sub"), other)

    def __rsub__(self, other: float) -> "Register":
        return self.function.constant(other, self.dtype) - self

    def __mul__(self, other: Operand) -> "Register":
        return self._binary(self._choose("fmul", "mul"), other)

    def __truediv__(self, other: Operand) -> "Register":
        """Integer division truncates towards zero."""
        return self._binary(self._choose("fdiv", "sdiv", "udiv"), other)

    def __rtruediv__(self, other: float) -> "Register":
        return self.function.constant(other, self.dtype) / self

    def __mod__(self, other: Operand) -> "Register":
        """The remainder has the dividend's sign."""
        return self._binary(self._choose("frem", "srem", "urem"), other)

    def __and__(self, other: Operand) -> "Register":
        return self._binary("and", other)

    def __or__(self, other: Operand) -> "Register":
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> "Register":
        return self._binary("xor", other)

    def __lshift__(self, other: Operand) -> "Register":
        return self._binary("shl", other)

    def __rshift__(self, other: Operand) -> "Register":
        """An arithmetic shift, which keeps the sign."""
        return self._binary(self._choose("", "ashr", "lshr"), other)

    def shift_zeros_in(self, bits: Operand) -> "Register":
        return self._binary("lshr", bits)

    def __neg__(self) -> "Register":
        return (
            self.function.emit(f"fneg {self}", self.dtype, self.lanes)
            if self.dtype in WIDE_FLOATS
            else 0 - self
        )

    def __invert__(self) -> "Register":
        return self ^ -1

    def __lt__(self, other: Operand) -> "Register":
        return self._binary(self._choose("fcmp olt", "icmp slt", "icmp ult"), other, BOOL)

    def __le__(self, other: Operand) -> "Register":
        return self._binary(self._choose("fcmp ole", "icmp sle", "icmp ule"), other, BOOL)

    def __gt__(self, other: Operand) -> "Register":
        return self._binary(self._choose("fcmp ogt", "icmp sgt", "icmp ugt"), other, BOOL)

    def __ge__(self, other: Operand) -> "Register":
        return self._binary(self._choose("fcmp oge", "icmp sge", "icmp uge"), other, BOOL)

    def equals(self, other: Operand) -> "Register":
        return self._binary(self._choose("fcmp oeq", "icmp eq"), other, BOOL)

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError("generated code branches with `when`")

    def select(self, if_true: Operand, if_false: Operand) -> "Register":
        first, second = self.function.unify(if_true, if_false, lanes=self.lanes)
        return self.function.emit(f"select {self}, {first}, {second}", first.dtype, first.lanes)

    def at_most(self, limit: Operand) -> "Register":
        """The smaller of this and `limit`. A NaN in this register stays NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: Operand) -> "Register":
        return (self < limit).select(limit, self)

    def intrinsic(self, name: str, *others: Operand) -> "Register":
        operands = self.function.unify(self, *others)
        dtype, lanes = operands[0].dtype, operands[0].lanes
        return self.function.call(f"llvm.{name}.{_suffix(dtype, lanes)}", operands, dtype, lanes)

    def fma(self, factor: Operand, addend: Operand) -> "Register":
        """`self * factor + addend`, rounded once if the machine can. Nothing else is ever contracted."""
        return (
            self.intrinsic("fmuladd", factor, addend) if self.dtype in WIDE_FLOATS else self * factor + addend
        )

    def view(self, dtype: DType) -> "Register":
        return self._convert("bitcast", dtype)

    def reinterpret(self, dtype: DType) -> "Register":
        """The same bytes as a vector of another item size."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.function.emit(f"bitcast {self} to {_type(dtype, lanes)}", dtype, lanes)

    def as_bfloat_argument(self) -> str:
        """A vector of bfloat16 in LLVM's own type, which only intrinsics take."""
        vector = f"<{self.lanes} x bfloat>"
        return f"{vector} {self.function.emit(f'bitcast {self} to {vector}', self.dtype, self.lanes).text}"

    def convert_float16(self) -> "Register":
        """From float16 to float32, or the reverse. The target must have instructions for that."""
        half = "half" if self.lanes == 1 else f"<{self.lanes} x half>"
        first, second, dtype = (
            ("bitcast", "fpext", FLOAT32) if self.dtype in HALVES else ("fptrunc", "bitcast", FLOAT16)
        )
        halves = self.function.emit(f"{first} {self} to {half}", FLOAT16, self.lanes).text
        return self.function.emit(
            f"{second} {half} {halves} to {_type(dtype, self.lanes)}", dtype, self.lanes
        )

    def astype(self, dtype: DType) -> "Register":
        """Converts as C does. A float must fit the integer type, or that lane must go unused."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        if self.dtype in WIDE_FLOATS and dtype in WIDE_FLOATS:
            return self._convert("fpext" if dtype == FLOAT64 else "fptrunc", dtype)
        if self.dtype in WIDE_FLOATS:
            return self._convert("fptoui" if dtype.kind == "u" else "fptosi", dtype)
        if dtype in WIDE_FLOATS:
            return self._convert(self._choose("", "sitofp", "uitofp"), dtype)
        if self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize:
            return self._convert(self._choose("", "sext", "zext"), dtype)
        return self._convert("trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast", dtype)

    def _convert(self, opcode: str, dtype: DType) -> "Register":
        return self.function.emit(f"{opcode} {self} to {_type(dtype, self.lanes)}", dtype, self.lanes)

    def splat(self, lanes: int) -> "Register":
        if self.lanes >= lanes:
            return self
        vector = _type(self.dtype, lanes)
        if not self.text.startswith("%"):
            return Register(self.function, f"splat ({self})", self.dtype, lanes)
        first = self.function.emit(f"insertelement {vector} poison, {self}, i32 0", self.dtype, lanes)
        mask = f"<{lanes} x i32> zeroinitializer"
        return self.function.emit(f"shufflevector {first}, {vector} poison, {mask}", self.dtype, lanes)

    def lane(self, index: Operand) -> "Register":
        return (
            self
            if self.lanes == 1
            else self.function.emit(f"extractelement {self}, {self.function.word(index)}", self.dtype)
        )

    def with_lane(self, index: "Register", element: "Register") -> "Register":
        return self.function.emit(f"insertelement {self}, {element}, {index}", self.dtype, self.lanes)

    def shuffle(self, lanes: Sequence[int], other: "Register | None" = None) -> "Register":
        """The listed lanes of this vector followed by `other`."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.function.emit(
            f"shufflevector {self}, {self if other is None else other}, {mask}", self.dtype, len(lanes)
        )

    def followed_by(self, other: "Register") -> "Register":
        """A vector of twice as many lanes."""
        if self.lanes == 1:
            return self.splat(2).with_lane(self.function.word(1), other)
        return self.shuffle(range(2 * self.lanes), other)

    def any(self) -> "Register":
        return (
            self
            if self.lanes == 1
            else self.function.call(f"llvm.vector.reduce.or.v{self.lanes}i1", [self], BOOL)
        )


class _FirstLanes(Register):
    """A mask of the first `count` lanes. A count that is a register may be negative, or exceed the lanes."""

    def __init__(self, mask: Register, count: Register | int) -> None:
        super().__init__(mask.function, mask.text, BOOL, mask.lanes)
        self.count = count

    def __and__(self, other: Operand) -> Register:
        both = super().__and__(other)
        if isinstance(other, Register) and other.lanes == 1:
            return _FirstLanes(both, other.select(self.count, 0))
        return both


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, initial: Register) -> None:
        self._like = initial
        self._slot = initial.function.stack_slot(_type(initial.dtype, initial.lanes))
        self.value = initial

    @property
    def value(self) -> Register:
        like = self._like
        return like.function.emit(
            f"load {_type(like.dtype, like.lanes)}, ptr {self._slot}", like.dtype, like.lanes
        )

    @value.setter
    def value(self, new: Register) -> None:
        self._like.function.write(f"store {new.splat(self._like.lanes)}, ptr {self._slot}")


class Function:
    """A function under construction. Its parameters and its result are int64."""

    def __init__(self, module: "Module", name: str, parameters: int) -> None:
        self.module, self.name = module, name
        self.parameters = [Register(self, f"%p{index}", INT64) for index in range(parameters)]
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._counter = itertools.count()
        module.functions.append(self)

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Register:
        name = f"%v{next(self._counter)}"
        self._lines.append(f"{name} = {instruction}")
        return Register(self, name, dtype, lanes)

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Register:
        return Register(self, _literal(number, dtype), dtype).splat(lanes)

    def word(self, number: Operand) -> Register:
        return number if isinstance(number, Register) else self.constant(number, INT64)

    def lane_numbers(self, lanes: int, dtype: DType = INT64) -> Register:
        listed = ", ".join(f"{_type(dtype)} {lane}" for lane in range(lanes))
        return Register(self, f"<{listed}>" if lanes > 1 else "0", dtype, lanes)

    def first_lanes(self, count: Register | int, lanes: int) -> Register:
        """A mask of the first `count` lanes."""
        if isinstance(count, int):
            listed = ", ".join(f"i1 {int(lane < count)}" for lane in range(lanes))
            return _FirstLanes(Register(self, f"<{listed}>", BOOL, lanes), count)
        return _FirstLanes(self.lane_numbers(lanes, INT32) < count.at_most(lanes).astype(INT32), count)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Register]:
        values = [each for each in operands if isinstance(each, Register)]
        dtype, lanes = values[0].dtype if values else INT64, max([lanes, *(each.lanes for each in values)])
        return [
            (each if isinstance(each, Register) else self.constant(each, dtype)).splat(lanes)
            for each in operands
        ]

    def stack_slot(self, type_text: str) -> str:
        name = f"%v{next(self._counter)}"
        self._slots.append(f"{name} = alloca {type_text}, align 64")
        return name

    def stack_memory(self, size: Operand) -> Register:
        """The address of that many bytes, which last until the function returns."""
        slot = (
            self.emit(f"alloca i8, {size}, align 64", INT64).text
            if isinstance(size, Register)
            else self.stack_slot(f"[{size} x i8]")
        )
        return self.emit(f"ptrtoint ptr {slot} to i64", INT64)

    def _pointer(self, address: Register) -> str:
        pointer = "ptr" if address.lanes == 1 else f"<{address.lanes} x ptr>"
        return f"{pointer} {self.emit(f'inttoptr {address} to {pointer}', INT64).text}"

    def load(
        self, address: Register, dtype: DType = INT64, lanes: int = 1, mask: Register | None = None
    ) -> Register:
        """Adjacent elements, or one from each of a vector of addresses. Lanes outside `mask` read 0."""
        if dtype == BOOL:
            return self.load(address, UINT8, lanes, mask).astype(BOOL)
        lanes = max(lanes, address.lanes)
        if mask is None and address.lanes == 1:
            return self.emit(f"load {_type(dtype, lanes)}, {self._pointer(address)}, align 1", dtype, lanes)
        zeros = self.constant(0, dtype, lanes)
        if mask is not None and mask.lanes == 1 and (lanes == 1 or not self.module.has_masks):
            result = Variable(zeros)
            with self.when(mask):
                result.value = self.load(address, dtype, lanes)
            return result.value
        if mask is not None and not self.module.has_masks:
            if not isinstance(mask, _FirstLanes) or address.lanes > 1:
                return self.load(self._unmasked(address, dtype, mask), dtype)
            # For a known count, LLVM needs no branch.
            if isinstance(mask.count, Register):
                return self._load_first(address, zeros, mask.count)
        name, operands = self._masked(address, mask, zeros, "load", "gather")
        return self.call(name, [*operands, zeros], dtype, lanes)

    def store(self, address: Register, value: Operand, mask: Register | None = None) -> None:
        value = self.word(value).splat(address.lanes)
        if value.dtype == BOOL:
            value = value.astype(UINT8)
        if mask is None and address.lanes == 1:
            self.write(f"store {value}, {self._pointer(address)}, align 1")
        elif isinstance(mask, _FirstLanes) and isinstance(mask.count, int) and address.lanes == 1:
            # Masked stores are very slow on some processors.
            for start, count in _pieces(mask.count):
                self.store(address + start * value.dtype.itemsize, value.shuffle(range(start, start + count)))
        elif mask is not None and value.lanes == 1:
            with self.when(mask):
                self.store(address, value)
        elif mask is not None and not self.module.has_masks:
            if isinstance(mask, _FirstLanes) and address.lanes == 1:
                self._store_first(address, value, self.word(mask.count))
            else:
                self.store(self._unmasked(address, value.dtype, mask.splat(value.lanes)), value)
        else:
            name, operands = self._masked(address, mask, value, "store", "scatter")
            self.call(name, [value, *operands])

    def _load_first(self, address: Register, zeros: Register, count: Register) -> Register:
        """Loads a piece for each bit of `count`. The smallest is the last in memory, and is loaded first."""
        dtype, lanes, count = zeros.dtype, zeros.lanes, count.at_least(0)
        result = Variable(zeros)
        for is_partial in self.either(count < lanes):
            if not is_partial:
                result.value = self.load(address, dtype, lanes)
                continue
            later = self.constant(0, dtype)
            for length in _powers_of_two_below(lanes):
                both = Variable(later.followed_by(self.constant(0, dtype, length)))
                with self.when((count & length).astype(BOOL)):
                    piece = self.load(address + (count & -2 * length) * dtype.itemsize, dtype, length)
                    both.value = piece.followed_by(later)
                later = both.value
            result.value = later.shuffle(range(lanes))
        return result.value

    def _store_first(self, address: Register, value: Register, count: Register) -> None:
        """Stores a piece for each bit of `count`, the largest first."""
        count, size = count.at_least(0), value.dtype.itemsize
        for is_partial in self.either(count < value.lanes):
            if not is_partial:
                self.store(address, value)
                continue
            rest = value
            for length in reversed(_powers_of_two_below(value.lanes)):
                piece = rest.shuffle(range(length))
                later = Variable(piece)
                with self.when((count & length).astype(BOOL)):
                    self.store(address + (count & -2 * length) * size, piece)
                    later.value = rest.shuffle([min(length + lane, rest.lanes - 1) for lane in range(length)])
                rest = later.value

    def _unmasked(self, address: Register, dtype: DType, mask: Register) -> Register:
        """An address for each lane. Those outside `mask` are of a spare word, which holds 0."""
        if address.lanes == 1:
            address += self.lane_numbers(mask.lanes) * dtype.itemsize
        self.store(spare := self.stack_memory(INT64.itemsize), 0)
        return mask.select(address, spare)

    def _masked(
        self, address: Register, mask: Register | None, like: Register, adjacent: str, apart: str
    ) -> tuple[str, list[Register | str]]:
        kind, pointers = (adjacent, "p0") if address.lanes == 1 else (apart, f"v{like.lanes}p0")
        active = (self.constant(1, BOOL) if mask is None else mask).splat(like.lanes)
        name = f"llvm.masked.{kind}.{_suffix(like.dtype, like.lanes)}.{pointers}"
        return name, [self._pointer(address), "i32 1", active]

    def prefetch(self, address: Register) -> None:
        """Prefetches into the second-level cache. An invalid address is harmless."""
        self.call("llvm.prefetch.p0", [self._pointer(address), "i32 0", "i32 2", "i32 1"])

    def prefetch_for_write(self, address: Register) -> None:
        """Takes a cache line from other cores early. Plain stores would ask for their lines one at a time."""
        self.call("llvm.prefetch.p0", [self._pointer(address), "i32 1", "i32 3", "i32 1"])

    def atomic_load(self, address: Register) -> Register:
        return self.emit(f"load atomic i64, {self._pointer(address)} seq_cst, align 8", INT64)

    def exchange(self, address: Register, new: Operand) -> Register:
        """Atomically stores a word and returns the old one."""
        return self.emit(f"atomicrmw xchg {self._pointer(address)}, {self.word(new)} seq_cst", INT64)

    def fetch_add(self, address: Register) -> Register:
        """Atomically adds 1 to a word and returns the old one."""
        return self.emit(f"atomicrmw add {self._pointer(address)}, i64 1 seq_cst", INT64)

    def compare_exchange(self, address: Register, old: Operand, new: Operand) -> Register:
        """Atomically stores `new` if the word is `old`, and says whether it was."""
        pair = self.emit(
            f"cmpxchg {self._pointer(address)}, {self.word(old)}, {self.word(new)} seq_cst seq_cst", BOOL
        )
        return self.emit(f"extractvalue {{i64, i1}} {pair.text}, 1", BOOL)

    def call(
        self,
        callee: "str | Register",
        arguments: Sequence[Register | str],
        dtype: DType | None = None,
        lanes: int = 1,
    ) -> Register:
        """Calls a function by name or by address. Without a dtype, the result is not to be used."""
        result = "void" if dtype is None else _type(dtype, lanes)
        texts = list(map(str, arguments))
        if isinstance(callee, str):
            types = ", ".join(
                text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in texts
            )
            self.module.declarations[callee] = f"declare {result} @{callee}({types})"
        target = f"@{callee}" if isinstance(callee, str) else self._pointer(callee).split()[1]
        text = f"call {result} {target}({', '.join(texts)})"
        if dtype is not None:
            return self.emit(text, dtype, lanes)
        self.write(text)
        return self.word(0)

    def _label(self) -> str:
        return f"b{next(self._counter)}"

    def _jump(self, target: str, then: str) -> None:
        self.write(f"br label %{target}\n{then}:")

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.write(f"br {condition}, label %{body}, label %{after}\n{body}:")
        yield
        self._jump(after, after)

    def either(self, condition: Register) -> Iterator[bool]:
        """`for holds in either(condition):` writes its body once for each outcome. True is the usual one."""
        yes, no, after = self._label(), self._label(), self._label()
        self.write(f"br {condition}, label %{yes}, label %{no}, !prof !0\n{yes}:")
        yield True
        self._jump(after, no)
        yield False
        self._jump(after, after)

    @contextmanager
    def forever(self) -> Iterator["Exit"]:
        start, after = self._label(), self._label()
        self._jump(start, start)
        yield Exit(self, after)
        self._jump(start, after)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Register]:
        """`for index in range(start, stop, step)`, with a positive step."""
        counter = Variable(self.word(start))
        with self.when(self.word(start) < stop), self.forever() as leave:
            index = counter.value
            yield index
            counter.value = following = self.emit(f"add nsw {index}, {self.word(step).text}", INT64)
            leave.when(following >= stop)

    def finish(self, result: Operand = 0) -> None:
        """Emits a return. Code emitted after it is unreachable, unless a branch ends there."""
        self.write(f"ret {self.word(result)}\n{self._label()}:")

    def __str__(self) -> str:
        head = f"define i64 @{self.name}({', '.join(map(str, self.parameters))}) nounwind {{"
        return "\n".join([head, *self._slots, *self._lines, "unreachable", "}"])


class Exit:
    """Emits the exits of a `forever` loop."""

    def __init__(self, function: Function, label: str) -> None:
        self._function, self._label = function, label

    def when(self, condition: Register) -> None:
        onward = self._function._label()
        self._function.write(f"br {condition}, label %{self._label}, label %{onward}\n{onward}:")


class Module:
    """Functions that are written for the current target."""

    def __init__(self) -> None:
        self.has_masks = current_target().has_masks
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}

    @property
    def length(self) -> int:
        return sum(len(function._lines) for function in self.functions)

    def include(self, other: "Module", suffix: str) -> None:
        """Takes over its functions, with a suffix on their names. Calls among them keep the old names."""
        assert not suffix or len(other.functions) == 1
        for function in other.functions:
            function.name += suffix
        self.functions += other.functions
        self.declarations |= other.declarations

    def __str__(self) -> str:
        defined = {function.name for function in self.functions}
        declared = (text for name, text in self.declarations.items() if name not in defined)
        return "\n".join([*map(str, self.functions), *declared, '!0 = !{!"branch_weights", i32 30, i32 1}'])
