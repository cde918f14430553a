"""Parameters and other state: declared in the main program, and filled by the startup program."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, TypeAlias

from oarlock.arguments import Shape, as_integers, as_number
from oarlock.framework import dtype_or_default
from oarlock.graph import builder, unique_name
from oarlock.graph.dtypes import FLOATS
from oarlock.graph.initialization import Initialization
from oarlock.graph.layer_paths import Nesting
from oarlock.graph.meta import TensorMeta
from oarlock.graph.program import Block, Parameter, Variable
from oarlock.nn.initializer import Constant, Initializer, XavierUniform, global_initializer
from oarlock.regularizer import WeightDecayRegularizer
from oarlock.tensor.creation import assign, full, on_host


@dataclass
class ParamAttr:
    """Parameters that have the same `name` are one parameter.

    `learning_rate` multiplies the optimizer's, and `regularizer` replaces its `weight_decay`.
    """

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0
    regularizer: WeightDecayRegularizer | None = None
    trainable: bool = True
    # Whether `static.ExponentialMovingAverage` follows it.
    do_model_average: bool = True
    need_clip: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.regularizer, WeightDecayRegularizer | None):
            raise TypeError(f"regularizer must be regularizer.L1Decay or L2Decay, not {self.regularizer!r}")
        self.learning_rate = as_number(self.learning_rate, "learning_rate")


Attribute: TypeAlias = ParamAttr | Initializer | str | bool | None


def _as_attribute(attr: Attribute) -> ParamAttr:
    if isinstance(attr, ParamAttr):
        return attr
    if isinstance(attr, Initializer):
        return ParamAttr(initializer=attr)
    if isinstance(attr, str):
        return ParamAttr(name=attr)
    if attr is None or attr is True:
        return ParamAttr()
    raise TypeError(f"a parameter's attribute must be a ParamAttr, an initializer or a name, not {attr!r}")


def _fixed_shape(shape: Shape) -> tuple[int, ...]:
    sizes = as_integers(shape, "each size of a parameter or global variable")
    if any(size < 0 for size in sizes):
        raise ValueError(f"every size of a parameter or global variable must be known, but got {list(sizes)}")
    return sizes


def _declare(variable: Variable, initializer: Initializer) -> Variable:
    """Adds state to the main and startup programs, or to whichever does not have it yet."""
    name, block, startup = variable.name, variable.block, builder.default_startup_program()
    # A loaded weight that is asked for by its name is shared, and keeps the value that it has.
    if variable.is_loaded_weight:
        shared = builder.resolve(variable, block) if isinstance(variable, Parameter) else None
    else:
        shared = block.named(name) if block.program.is_from_file(name) else None
        startup.global_block().make_room(name)
    if shared is not None and shared.is_loaded_weight:
        _require_alike(variable, shared)
        return shared
    own, first = (
        each.counterpart(variable) if variable.is_loaded_weight else each.find(name)
        for each in (block, startup.global_block())
    )
    for known in (own, first):
        if known is not None:
            _require_alike(variable, known)
    if first is None:
        if not isinstance(initializer, Initializer):
            raise TypeError(f"an initializer must be an instance from nn.initializer, not {initializer!r}")
        with builder.program_guard(startup):
            first = assign(initializer.values(tuple(variable.shape), variable.dtype), variable)
        startup.initializations[first.name] = Initialization(first.name)
        if startup is not block.program:
            first._model = None  # A startup program must not keep a dropped model's weights.
    if own is None and not block.has_var(name):
        block.add_variable(variable)
    declared = block.vars[name] if own is None else own
    if first.name in startup.initializations:
        startup.initializations[first.name].begin_build(declared.identity)
    return declared


def _require_alike(variable: Variable, known: Variable) -> None:
    if (type(known), known.meta) != (type(variable), variable.meta):
        raise ValueError(f"cannot create {variable!r}, since {known!r} exists; choose another name")


def new_parameter(
    owner: str,
    shape: Shape,
    dtype: Any,
    attr: Attribute,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter:
    """A parameter named `<owner>.w_0`, `<owner>.b_0` and so on, unless `attr` names it."""
    attr, meta = _as_attribute(attr), TensorMeta(_fixed_shape(shape), dtype_or_default(dtype))
    name = attr.name or unique_name.generate(f"{owner}.{'b' if is_bias else 'w'}")
    parameter = Parameter(builder.default_main_program().global_block(), name, meta)
    parameter.trainable = attr.trainable
    parameter.optimize_attr = {"learning_rate": attr.learning_rate}
    parameter.regularizer, parameter.need_clip = attr.regularizer, attr.need_clip
    parameter.do_model_average = attr.do_model_average
    usual = Constant() if is_bias or meta.dtype not in FLOATS else XavierUniform()
    chosen = attr.initializer or global_initializer(is_bias, meta.dtype) or default_initializer or usual
    declared = _declare(parameter, chosen)
    assert isinstance(declared, Parameter)
    return declared


def create_parameter(
    shape: Shape,
    dtype: Any,
    name: str | None = None,
    attr: Attribute = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter:
    owner = name or unique_name.generate("create_parameter")
    return new_parameter(owner, shape, dtype, name if attr is None else attr, is_bias, default_initializer)


def create_global_var(
    shape: Shape,
    value: float,
    dtype: Any,
    persistable: bool = False,
    force_cpu: bool = False,
    name: str | None = None,
) -> Variable:
    """If `persistable`, it keeps what a run writes to it. Otherwise each run starts from `value`."""
    block = builder.default_main_program().global_block()
    meta = TensorMeta(_fixed_shape(shape), dtype_or_default(dtype))
    variable = Variable(block, name or unique_name.generate("global_var"), meta, persistable=persistable)
    variable.stop_gradient = True
    with on_host(force_cpu), builder.building(block=block):
        if persistable:
            return _declare(variable, Constant(value))
        block.add_variable(variable)
        return assign(full(shape, value, dtype), variable)


def update_devices() -> dict[str, str | None]:
    """By name, the device for the ops that update a parameter.

    One that is read only under `device_guard("cpu")` is updated there too, and so lives there.
    """
    devices: dict[str, set[str | None]] = {}
    for operator in builder.current_block().ops:
        for name in operator.input_arg_names if operator.role == "forward" else ():
            devices.setdefault(name, set()).add(operator.device)
    own = builder.current_device()
    return defaultdict(lambda: own, {name: "cpu" for name, found in devices.items() if found == {"cpu"}})


def update_nestings() -> dict[str, Nesting]:
    """By name, the layer of the ops that update a parameter, which is the first layer that reads it.

    Their name scope stays the one that is open.
    """
    own = builder.current_nesting()
    first = _first_readers(builder.default_main_program().global_block())
    return defaultdict(
        lambda: own, {name: each._replace(name_scope=own.name_scope) for name, each in first.items()}
    )


def _first_readers(block: Block) -> dict[str, Nesting]:
    first: dict[str, Nesting] = {}
    for operator in (each for each in block.ops if each.role == "forward"):
        for owned in operator.blocks.values():
            inner, captured = _first_readers(owned), owned.taken(operator.input("Input"))
            for name, argument in zip(reversed(captured), reversed(owned.arguments), strict=False):
                if argument.name in inner:
                    first.setdefault(name, inner[argument.name])
        for name in operator.input_arg_names if operator.layer or operator.nesting.path else ():
            first.setdefault(name, operator.nesting)
    return first
