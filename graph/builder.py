"""Appending ops to the program that is being built."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph import dtypes
from oarlock.graph.definition import OpDefinition, find_definition
from oarlock.graph.errors import RULE_ERRORS, SourceLine, op_error, user_line
from oarlock.graph.hooks import extend
from oarlock.graph.layer_paths import TOP_LEVEL, Nesting
from oarlock.graph.meta import TensorMeta
from oarlock.graph.places import as_place
from oarlock.graph.precision import WantedPrecision
from oarlock.graph.program import Block, CallSite, Operator, Program, Role, Variable
from oarlock.graph.sizes import is_static, same_shape, unknown_size


class BuildState(NamedTuple):
    """Where new ops go and how they are marked. Each thread has its own once it enters a guard."""

    block: Block
    startup: Program
    role: Role = "forward"
    device: str | None = None
    nesting: Nesting = TOP_LEVEL
    stops_gradient: bool = False
    # Gradient ops carry the line of the op they differentiate.
    source: SourceLine | None = None
    # While an op is being copied, its call site, which the copy shares.
    call_site: CallSite | None = None
    # What new ops ask for. A function, as `amp.auto_cast` sets, chooses for each op of the forward pass.
    wanted_precision: WantedPrecision | Callable[[Operator], WantedPrecision | None] | None = None


_default = BuildState(Program().global_block(), Program())
_state: ContextVar[BuildState] = ContextVar("build state", default=_default)


@contextmanager
def building(**changes: Any) -> Iterator[None]:
    """Changes fields of the `BuildState` inside the `with` block."""
    token = _state.set(_state.get()._replace(**changes))
    try:
        yield
    finally:
        _state.reset(token)


def marked_as(operator: Operator) -> AbstractContextManager[None]:
    """Ops made inside the `with` block have the operator's source line, device, nesting and precision."""
    return building(
        source=operator.source,
        device=operator.device,
        nesting=operator.nesting,
        wanted_precision=operator.wanted_precision,
    )


@contextmanager
def copying(operator: Operator) -> Iterator[None]:
    """Ops made inside the `with` block do the operator's work, and are marked as it is."""
    with marked_as(operator), building(call_site=operator.call_site):
        yield


def current_block() -> Block:
    return _state.get().block


def _current_block_of(program: Program) -> Block:
    """The block that this program's ops are being added to: that of an open branch or loop, if any."""
    block = current_block()
    return block if block.program.blocks is program.blocks else program.global_block()


def _optimized_guard(program: Program, param_and_grads: object = None) -> AbstractContextManager[None]:
    """Paddle's name for marking ops as the optimizer's, so that a clone for testing leaves them out."""
    return building(role="optimize")


extend(Program, current_block=_current_block_of, _optimized_guard=_optimized_guard)


def current_device() -> str | None:
    return _state.get().device


def current_nesting() -> Nesting:
    return _state.get().nesting


def current_precision() -> object:
    return _state.get().wanted_precision


def stops_gradient() -> bool:
    return _state.get().stops_gradient


def default_main_program() -> Program:
    return _state.get().block.program


def default_startup_program() -> Program:
    return _state.get().startup


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Ops go to `main_program` inside the `with` block, and initializers to `startup_program`."""
    startup = default_startup_program() if startup_program is None else startup_program
    for program in (main_program, startup):
        if not isinstance(program, Program):
            raise TypeError(f"program_guard takes Programs, but got {type(program).__name__}")
    with building(block=main_program.global_block(), startup=startup, role="forward", source=None):
        yield


@contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Labels the ops made inside the `with` block, which dumps then group. Scopes nest."""
    if not isinstance(prefix, str) or not prefix:
        raise ValueError(f"name_scope needs a name, but got {prefix!r}")
    with building(nesting=current_nesting().in_name_scope(prefix)):
        yield


@contextmanager
def device_guard(device: str | None = None) -> Iterator[None]:
    """Ops made inside the `with` block run on the host ("cpu"), or on the executor's place ("gpu", None)."""
    if device is not None and not isinstance(device, str):
        raise TypeError(f"device_guard takes 'cpu', 'gpu' or None, but got {device!r}")
    with building(device=None if device is None else as_place(device).backend):
        yield


def declare_data(
    name: str, shape: Sequence[int | str | None], dtype: dtypes.DType, lod_level: int = 0
) -> Variable:
    """A variable that each run is fed. Every None becomes a symbol of its own, and so does every name."""
    block = default_main_program().global_block()
    sizes = tuple(
        unknown_size(size or f"{name}.{axis}") if size is None or isinstance(size, str) else size
        for axis, size in enumerate(shape)
    )
    variable = Variable(block, name, TensorMeta(sizes, dtype, lod_level=lod_level), is_data=True)
    block.add_variable(variable)
    return variable


def resolve(variable: Variable, block: Block) -> Variable:
    """`block`'s own counterpart of a variable, which may be from a clone or be another program's state."""
    if (found := block.counterpart(variable)) is not None:
        return found
    if variable.persistable:
        # Programs share state by name, so a layer can be used in several.
        outermost = block.program.global_block()
        if not variable.is_loaded_weight:
            outermost.make_room(variable.name)
        if variable.is_loaded_weight or block.find(variable.name) is None:
            return outermost.adopt(variable)
    if variable.block.program is block.program:
        raise ValueError(
            f"variable {variable.name!r} was made inside a branch or a loop; return it to use it outside"
        )
    raise ValueError(
        f"variable {variable.name!r} belongs to another program; use it under the program_guard that it "
        "was made in, or make it again in this program"
    )


def apply(op_type: str, *inputs: Any, **attributes: Any) -> Variable:
    """Appends an op that has one output, and returns that output."""
    slots = find_definition(op_type).outputs
    if len(slots) != 1 or slots[0].many:
        raise TypeError(f"apply is for ops with one output; for {op_type}, use append_op(...).outputs")
    (output,) = append_op(op_type, inputs, attributes).outputs
    return output


def append_op(
    op_type: str,
    arguments: Sequence[Any],
    attributes: dict[str, Any],
    outputs: Sequence[Variable | None] | None = None,
) -> Operator:
    """Appends an op and infers its outputs. It writes those `outputs` that are given, else new variables.

    An attribute that has a slot of its own may be, or contain, variables. A failure appends nothing.
    """
    state, definition = _state.get(), find_definition(op_type)
    block, source = state.block, state.source or user_line()
    inputs: dict[str, list[Variable]] = {}
    try:
        attributes = _fill_slots(definition, arguments, attributes, inputs)
        inputs = {slot: [resolve(each, block) for each in variables] for slot, variables in inputs.items()}
        metas, _ = definition.infer(
            {slot: [each.meta for each in inputs[slot]] for slot in inputs}, attributes
        )
        given = zip([None] * len(metas) if outputs is None else outputs, metas, strict=True)
        targets = [None if each is None else _writable(each, meta, block) for each, meta in given]
    except RULE_ERRORS as error:
        described = (f"{slot} = {each!r}" for slot, variables in inputs.items() for each in variables)
        raise op_error(error, op_type, described, source, state.nesting) from None
    written = []
    for output, meta in zip(targets, metas, strict=True):
        if output is None:
            output = Variable(block, block.program.fresh_name(op_type), meta)
            output.stop_gradient = state.stops_gradient
            block.add_variable(output)
        elif output.block is not block:
            block.overwritten.setdefault(output, (output.meta, output.op))
        if not output.persistable and not output.is_data:
            output.meta = meta
        written.append(output)
    operator = Operator(
        block, definition, inputs, written, attributes, source, state.role, state.device, state.nesting
    )
    if definition.has_side_effects:
        operator.call_site = state.call_site or CallSite()
    if not callable(state.wanted_precision):
        operator.wanted_precision = state.wanted_precision
    elif state.role == "forward" and block.program is not state.startup:
        operator.wanted_precision = state.wanted_precision(operator)
    block.append(operator)
    for output in written:
        output.op = operator
    return operator


def _writable(output: Variable, meta: TensorMeta, block: Block) -> Variable:
    output = resolve(output, block)
    if output.dtype != meta.dtype:
        raise TypeError(f"cannot write {meta} to {output!r}: the dtypes differ")
    if not same_shape(output.meta.shape, meta.shape):
        raise ValueError(f"cannot write {meta} to {output!r}: the shapes differ")
    if (output.lod_level, output.meta.is_sparse) != (meta.lod_level, meta.is_sparse):
        advice = "; write to_dense(x) instead" if output.meta.is_dense else ""
        raise TypeError(f"cannot write {meta} to {output!r}: the kinds differ{advice}")
    return output


def _fill_slots(
    definition: OpDefinition,
    arguments: Sequence[Any],
    attributes: dict[str, Any],
    inputs: dict[str, list[Variable]],
) -> dict[str, Any]:
    """Sorts the variables into `inputs` by slot, and returns the attributes that remain."""
    slots = [slot for slot in definition.inputs if not slot.attribute]
    if len(arguments) > len(slots):
        raise TypeError(f"it takes {len(slots)} inputs, but got {len(arguments)}")
    for index, slot in enumerate(slots):
        argument: Any = arguments[index] if index < len(arguments) else None
        if argument is None and slot.optional:
            continue
        if slot.many and not isinstance(argument, list | tuple):
            raise TypeError(f"input {slot.name} must be a list of variables, not {type(argument).__name__}")
        inputs[slot.name] = [
            _as_variable(each, slot.name) for each in (argument if slot.many else [argument])
        ]
    remaining = {
        name: tuple(value) if isinstance(value, list) else value for name, value in attributes.items()
    }
    for slot in definition.inputs:
        value = remaining.get(slot.attribute)
        if isinstance(value, Variable) and not slot.many:
            inputs[slot.name] = [value]
            del remaining[slot.attribute]
        elif slot.many and isinstance(value, tuple) and any(isinstance(each, Variable) for each in value):
            inputs[slot.name] = [each for each in value if isinstance(each, Variable)]
            remaining[slot.attribute] = tuple(... if isinstance(each, Variable) else each for each in value)
    return remaining


def given_attributes(definition: OpDefinition, inputs: Any, attributes: Any) -> dict[str, Any]:
    """The attributes as they were passed to `append_op`, variables included."""
    given: dict[str, Any] = definition.fill_attributes(inputs, attributes, lambda variable: [variable])
    for slot in definition.inputs:
        if slot.use == "sizes" and not slot.many and inputs.get(slot.name):
            (given[slot.attribute],) = inputs[slot.name]
    return given


def _as_variable(value: Any, slot: str) -> Variable:
    if isinstance(value, Variable):
        return value
    if isinstance(value, np.ndarray):
        return literal(value)
    raise TypeError(f"input {slot} must be a variable, not {type(value).__name__}")


def literal(array: np.ndarray[Any, Any]) -> Variable:
    """A constant that holds a copy of `array`."""
    values = np.array(array, dtypes.as_dtype(array.dtype), order="C")
    values.flags.writeable = False
    return apply("assign_value", values=values)


def full(shape: Any, value: Any, dtype: dtypes.DType) -> Variable:
    if isinstance(value, Variable):
        return apply("fill_constant", value, shape=shape, value=0, dtype=dtype)
    return apply("fill_constant", shape=shape, value=value, dtype=dtype)


def cast_to(x: Variable, dtype: dtypes.DType) -> Variable:
    """`x` as an operand or a result of that dtype, for Oarlock's own functions and gradients.

    Unlike a user's `astype`, it does not round for the ops that read it: like any 16-bit value that is
    computed in float32, it is rounded only where it is fetched or stored.
    """
    if x.dtype == dtype:
        return x
    return apply("cast", x, dtype=dtype, is_implicit=True) if dtype in dtypes.HALVES else x.astype(dtype)


def as_index(x: Variable) -> Variable:
    """`x` as int64. A uint64 saturates, since it would otherwise wrap round to a valid index."""
    fitting = elementwise("minimum", x, dtypes.LARGEST_INT64) if x.dtype == dtypes.UINT64 else x
    return fitting.astype(dtypes.INT64)


def shape_of(variable: Variable) -> Any:
    """A value for a `shape` attribute: the sizes if they are known, otherwise a tensor of them."""
    return variable.meta.shape if is_static(variable.meta.shape) else apply("shape", variable)


def size_of(variable: Variable, axis: int) -> Any:
    """One size: an int if it is known, otherwise a 0-d tensor."""
    size = variable.meta.shape[axis]
    return size if isinstance(size, int) else apply("select", apply("shape", variable), axis=0, index=axis)


def is_operand(value: Any) -> bool:
    return isinstance(value, Variable | np.ndarray | np.generic | int | float)


# These give the same low bits whether an integer is narrowed before or after.
_MODULAR = ("add", "subtract", "multiply", "bitwise_and", "bitwise_or", "bitwise_xor")


def elementwise(op_type: str, *operands: Any) -> Variable:
    """Appends an op whose operands may be numbers too.

    If promotion would wrap an integer operand, the op computes in a wider dtype and only its result is cast.
    """
    values = as_operands(*operands, are_factors=op_type in ("multiply", "divide"))
    if op_type in _MODULAR or not all(isinstance(each, Variable | np.ndarray) for each in values):
        return apply(op_type, *values)
    wide = dtype = dtypes.result_dtype((each.dtype, each.ndim) for each in values)
    if any(dtypes.may_wrap(each.dtype, dtype) for each in values):
        wide = dtypes.promote_all(each.dtype for each in values)
    elif op_type == "pow" and dtype in dtypes.FLOATS and values[1].dtype in dtypes.LONG_INTEGERS:
        wide = dtypes.FLOAT64  # float32 would make an odd exponent above 2**24 even, and so lose a sign.
    if wide == dtype:
        return apply(op_type, *values)
    result = apply(op_type, *(cast_to(_as_variable(each, "X"), wide) for each in values))
    return cast_to(result, dtype) if result.dtype == wide else result


def as_operands(*operands: Any, are_factors: bool = False) -> list[Any]:
    """The operands, with each number made a constant of the dtype that it takes beside the tensors."""
    values = [each.item() if isinstance(each, np.generic) else each for each in operands]
    tensors = [each.dtype for each in values if isinstance(each, Variable | np.ndarray)]
    numbers = [each for each in values if isinstance(each, int | float)]
    dtype = functools.reduce(dtypes.promote, tensors, dtypes.BOOL)
    dtype = functools.reduce(dtypes.promote_with_number, numbers, dtype)
    return [_number(each, dtype, are_factors) if isinstance(each, int | float) else each for each in values]


def _number(number: float, dtype: dtypes.DType, is_factor: bool) -> Variable:
    """A constant. 16-bit ops compute in float32, so a factor or an out-of-range number stays unrounded."""
    is_out_of_range = dtype == dtypes.FLOAT16 and (
        0 < abs(number) <= 2**-25 or 65520 <= abs(number) < math.inf
    )
    if is_out_of_range or (is_factor and dtype in dtypes.HALVES):
        return cast_to(full((), number, dtypes.FLOAT32), dtype)
    return full((), number, dtype)
