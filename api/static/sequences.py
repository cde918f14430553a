"""Layers for sequences: embedding their ids, and pooling their rows."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from oarlock.arguments import Tensor, as_number, as_sequence, refuse
from oarlock.graph import unique_name
from oarlock.graph.builder import apply
from oarlock.graph.program import Variable
from oarlock.nn import calls, functional
from oarlock.nn.parameters import Attribute, new_parameter

__all__ = ["embedding", "sequence_first_step", "sequence_last_step", "sequence_pool"]


def embedding(
    input: Tensor,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: SupportsIndex | None = None,
    param_attr: Attribute = None,
    dtype: Any = "float32",
) -> Variable:
    """Makes a table of shape `size`, and looks the ids up in it."""
    refuse("embedding", is_distributed=is_distributed)
    if len(as_sequence(size)) != 2:
        raise ValueError(f"size must be [number of ids, width], but it is {size!r}")
    owner = unique_name.generate("embedding")
    weight = new_parameter(owner, size, dtype, param_attr)
    with calls.inside(owner):
        return functional.embedding(input, weight, padding_idx, sparse=is_sparse)


def sequence_pool(input: Variable, pool_type: str, is_test: bool = False, pad_value: float = 0.0) -> Variable:
    """One row for each innermost sequence: its sum, average, sqrt, max, first or last.

    "sqrt" is the sum over the root of the length. `is_test` changes nothing.
    """
    padding = float(as_number(pad_value, "pad_value"))
    return apply("sequence_pool", input, pool_type=str(pool_type).lower(), pad_value=padding)


def sequence_first_step(input: Variable) -> Variable:
    return sequence_pool(input, "first")


def sequence_last_step(input: Variable) -> Variable:
    return sequence_pool(input, "last")
