"""Sequences and optionals, and how they pass as variables through branches, loops, feeds and fetches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeAlias

from oarlock.graph.builder import apply, full
from oarlock.graph.dtypes import BOOL, DType
from oarlock.graph.ops.control_flow import append_cond
from oarlock.graph.program import Variable
from oarlock.importing.problems import ModelError
from oarlock.tensor.lists import Integer, Packed, Sizes, TensorList, common_sizes


@dataclass(frozen=True, eq=False)
class Optional:
    """`element` is None if no run has one, and is a filler in a run where the 0-d `is_present` is false."""

    element: Variable | TensorList | None
    is_present: Variable


# What a name in an ONNX graph stands for.
Operand: TypeAlias = Variable | TensorList | Optional


def as_optional(operand: Operand | None) -> Optional:
    return (
        operand if isinstance(operand, Optional) else Optional(operand, full((), operand is not None, BOOL))
    )


def element_of(operand: Operand) -> Variable | TensorList:
    """The element of an optional, which fails a run that lacks it. Other operands are their own elements."""
    if not isinstance(operand, Optional):
        return operand
    if operand.element is None:
        raise ValueError("the optional has no element")
    form, is_present = form_of(operand.element), operand.is_present
    if not (variables := flattened(operand.element, form)):
        return operand.element
    checked = apply("require_elements", is_present, is_present, rule="an optional must have an element")
    # The branch makes the variables depend on the check, even those that have no elements.
    passed = append_cond(checked, lambda: variables, lambda: variables)
    element = rebuilt(form, iter(passed))
    assert not isinstance(element, Optional)
    return element


def as_list(sequence: Operand) -> TensorList:
    if not isinstance(found := element_of(sequence), TensorList):
        raise TypeError("it needs a sequence, but is given a tensor")
    return found


def as_tensor(x: Operand) -> Variable:
    if not isinstance(found := element_of(x), Variable):
        raise TypeError("it needs a tensor, but is given a sequence")
    return found


class Form(NamedTuple):
    """The type of an operand. `dtype` is None for a list or an optional that never has an element."""

    is_list: bool = False
    is_optional: bool = False
    dtype: DType | None = None
    sizes: Sizes = ()


def form_of(operand: Operand | None) -> Form:
    if isinstance(operand, Optional):
        return form_of(operand.element)._replace(is_optional=True)
    if isinstance(operand, Variable):
        # Branches and loops keep track of a tensor's sizes themselves.
        return Form(dtype=operand.dtype, sizes=(None,) * operand.ndim)
    if operand is None or not operand.parts:
        return Form(is_list=operand is not None)
    return Form(True, False, operand.parts[0].dtype, operand.sizes)


def covering(forms: Sequence[Form]) -> Form:
    """A form that suits operands of each of these."""
    typed = [each for each in forms if each.dtype is not None]
    is_list = any(each.is_list for each in forms)
    if len({each.dtype for each in typed}) > 1 or any(each.is_list != is_list for each in typed):
        raise TypeError("a value must have the same type in each branch and iteration")
    sizes = common_sizes([each.sizes for each in typed])
    return Form(is_list, any(each.is_optional for each in forms), typed[0].dtype if typed else None, sizes)


def flattened(operand: Operand, form: Form) -> list[Variable]:
    """Its values, then a list's shapes, then whether an optional is present. `form` must cover it."""
    element = operand.element if isinstance(operand, Optional) else operand
    presence = [as_optional(operand).is_present] if form.is_optional else []
    if form.dtype is None:
        return presence
    if form.is_list:
        has_parts = isinstance(element, TensorList) and element.parts
        packed = element.packed() if has_parts else Packed.empty(form.dtype, form.sizes)  # type: ignore[union-attr]
        return [packed.values, packed.shapes, *presence]
    return [
        element if isinstance(element, Variable) else full([0] * len(form.sizes), 0, form.dtype),
        *presence,
    ]


def rebuilt(form: Form, variables: Iterator[Variable]) -> Operand:
    """The inverse of `flattened`. It takes as many variables as it needs."""
    element: Variable | TensorList | None
    if form.dtype is None:
        element = TensorList() if form.is_list else None
    elif form.is_list:
        element = TensorList((Packed(next(variables), next(variables), form.sizes),))
    else:
        element = next(variables)
    if form.is_optional:
        return Optional(element, next(variables))
    assert element is not None
    return element


class EarlierElements:
    """In a loop's body, stands for what a list held before this iteration. Only its length can be read."""

    def __init__(self, length: Integer) -> None:
        self.length, self.is_needed = length, False

    def _refuse(self, *_: object) -> NoReturn:
        self.is_needed = True
        raise ModelError("the loop must carry this list")

    at = packed = _refuse

    @property
    def dtype(self) -> DType:
        self._refuse()

    @property
    def sizes(self) -> Sizes:
        self._refuse()
