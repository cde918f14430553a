"""The operations of `graph.ir.formula` as CUDA C expressions."""

import ast
import math
from collections.abc import Sequence

import numpy as np

from oarlock.graph import dtypes
from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, INTEGERS, WIDE_FLOATS, DType
from oarlock.graph.ir.formula import Expression

C_TYPES = {
    BOOL: "bool",
    dtypes.UINT8: "unsigned char",
    dtypes.UINT16: "unsigned short",
    dtypes.UINT32: "unsigned",
    dtypes.UINT64: "u64",
    dtypes.INT8: "signed char",
    dtypes.INT16: "short",
    dtypes.INT32: "int",
    dtypes.INT64: "i64",
    dtypes.FLOAT16: "bits16",
    dtypes.BFLOAT16: "bits16",
    FLOAT32: "float",
    FLOAT64: "double",
}
_WRAPPING = {"add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "negate": "-{}"}
_OPERATORS = {
    **_WRAPPING,
    "divide": "{} / {}",
    "quotient": "{} / {}",
    "modulus": "{} % {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "one_plus_exp": "expf({}) + 1.0f",
    "nearest_integer": "(int)rintf({})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "where": "{} ? {} : {}",
}


def literal(number: float, dtype: DType) -> str:
    if dtype in WIDE_FLOATS and math.isfinite(number):
        return f"({float(number).hex()}{'f' * (dtype == FLOAT32)})"
    if dtype in WIDE_FLOATS:
        return f"({C_TYPES[dtype]})__uint_as_float({np.float32(number).view(np.uint32):#x}u)"
    bits = int(np.array(number, dtype).view(np.uint16)) if dtype in HALVES else int(number) % 2**64
    return f"({C_TYPES[dtype]}){bits:#x}ull"


def constant(text: str, dtype: DType) -> str:
    return literal(float(text) if dtype in FLOATS else ast.literal_eval(text), dtype)


def compute(kind: str, dtype: DType, operands: Sequence[str], operand_dtype: DType) -> str:
    """The expression is assigned to a variable of `dtype`, which does any narrowing."""
    if dtype in INTEGERS and kind in _WRAPPING:
        # Signed overflow is undefined in C, and unsigned overflow is what NumPy gives.
        operands = [f"({'u64' if dtype.itemsize == 8 else 'unsigned'}){each}" for each in operands]
    if kind in _OPERATORS:
        return _OPERATORS[kind].format(*operands)
    if kind == "shift_right":
        return f"((u64){operands[0]} & {2 ** (8 * dtype.itemsize) - 1:#x}ull) >> {operands[1]}"
    if kind in ("log2", "log10"):
        return f"exact_{kind}({operands[0]})"
    if kind == "pow" and dtype in FLOATS:
        return f"exact_pow<{C_TYPES[dtype]}>({', '.join(operands)})"
    if kind == "bitcast":
        return f"same_bits<{C_TYPES[dtype]}>({operands[0]})"
    if kind == "cast":
        return _cast(operands[0], operand_dtype, dtype)
    function = (
        "integer_power" if dtype in INTEGERS else {"abs": "fabs"}.get(kind, kind) + "f" * (dtype == FLOAT32)
    )
    return f"{function}({', '.join(operands)})"


def _cast(value: str, source: DType, target: DType) -> str:
    if source in HALVES:
        value = f"from_{source.name}({value})"
    if target in HALVES:
        return f"to_{target.name}((float){value})"
    if source in FLOATS and target in INTEGERS:
        limits = np.iinfo(target)
        return f"saturate({value}, {literal(limits.min, target)}, {literal(limits.max, target)})"
    return f"({C_TYPES[target]}){value}"


def accumulator(kind: str, dtype: DType) -> tuple[str, str, str]:
    """For a reduction of `dtype` elements: the accumulator's type, the type it adds, and its start."""
    if kind in ("sum", "sum_of_squares"):
        element = "double" if dtype in FLOATS else "u64"
        return "CompensatedSum" if dtype == FLOAT64 else f"Sum<{element}>", element, "0"
    if kind == "prod":
        element = "double" if dtype in FLOATS else "u64"
        return f"Product<{element}>", element, "1"
    lowest, highest = (-math.inf, math.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    name = f"Extreme<{C_TYPES[dtype]}, {str(kind == 'max').lower()}>"
    return name, C_TYPES[dtype], literal(lowest if kind == "max" else highest, dtype)


def scatter(kind: str, dtype: DType, target: str, value: str) -> str:
    """The statement that combines `value` with what is at `target`, which other threads may write too."""
    if kind == "assign":
        return f"*({target}) = {value};"
    if kind == "sum":
        return f"add_at({target}, {value});"
    name, element, _ = accumulator(kind, dtype)
    return f"merge_at({target}, {name}{{({element}){value}}});"


def statements(formula: Expression) -> list[str]:
    """The body of a function that returns the formula. Each leaf's kind is the name of a parameter."""
    names: dict[int, str] = {}
    lines: list[str] = []

    def name_of(part: Expression) -> str:
        if part.kind == "constant":
            return literal(part.detail, part.dtype)
        if part.operands and id(part) not in names:
            value = compute(part.kind, part.dtype, [*map(name_of, part.operands)], part.operands[0].dtype)
            names[id(part)] = f"v{len(names)}"
            lines.append(f"const {C_TYPES[part.dtype]} {names[id(part)]} = {value};")
        return names.get(id(part), part.kind)

    result = name_of(formula)
    return [*lines, f"return {result};"]
