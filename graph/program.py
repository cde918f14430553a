"""The graph that a user builds: a `Program` of `Block`s, which hold `Operator`s and `Variable`s.

The four classes refer to each other, so they share a module. `graph/builder.py` adds ops to them, and
`graph/printing.py` gives their text.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NoReturn, Protocol, TypeVar

import numpy as np

from oarlock.graph.definition import OpDefinition
from oarlock.graph.dtypes import DType, as_dtype
from oarlock.graph.errors import SourceLine, suggest
from oarlock.graph.hooks import HOOK
from oarlock.graph.initialization import Initialization
from oarlock.graph.layer_paths import TOP_LEVEL, Nesting
from oarlock.graph.loaded import Defaults, WeightName, first_free, renamed, state_key
from oarlock.graph.meta import TensorMeta
from oarlock.graph.precision import WantedPrecision
from oarlock.graph.sizes import unknown_size

Role = Literal["forward", "backward", "optimize"]
_Item = TypeVar("_Item")

_UNARY_HOOK: Callable[["Variable"], "Variable"] = HOOK
_BINARY_HOOK: Callable[["Variable", Any], "Variable"] = HOOK


class Variable:
    """A tensor that a program computes, is fed, or keeps in the scope (`persistable`)."""

    # The members that append ops. `graph/overloads.py` fills these hooks.
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _BINARY_HOOK
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _BINARY_HOOK
    __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __lshift__ = __rshift__ = _BINARY_HOOK
    __lt__ = __le__ = __gt__ = __ge__ = __matmul__ = __rmatmul__ = __getitem__ = astype = _BINARY_HOOK
    __eq__ = __ne__ = _BINARY_HOOK  # type: ignore[assignment]
    __pos__ = __neg__ = __abs__ = __invert__ = clone = detach = _UNARY_HOOK
    __setitem__: ClassVar[Callable[["Variable", Any, Any], None]] = HOOK
    size: ClassVar["Variable"] = HOOK
    T: ClassVar["Variable"] = HOOK

    # The API layer fills these: the tensor functions that can be called as methods, by name; the look-up of
    # any other name; access to the variable's value in a scope; and the value of a constant.
    methods: ClassVar[Mapping[str, Callable[..., Any]]] = HOOK
    _other_attribute: ClassVar[Callable[["Variable", str], Any]] = HOOK
    get_value: ClassVar[Callable[..., Any]] = HOOK
    set_value: ClassVar[Callable[..., None]] = HOOK
    numpy: ClassVar[Callable[["Variable"], np.ndarray[Any, Any]]] = HOOK

    # `==` builds an op, but a variable is still a dictionary key by its identity.
    __hash__ = object.__hash__
    # Makes `array * variable` call our reflected operator instead of NumPy's loop.
    __array_ufunc__ = None
    # In a startup program: whether it is a layer's buffer, which is saved with the layer but not trained.
    is_buffer = False

    def __init__(
        self, block: "Block", name: str, meta: TensorMeta, *, persistable: bool = False, is_data: bool = False
    ) -> None:
        self.block = block
        self._set_name(name)
        self.meta = meta
        self._persistable = persistable
        self.is_data = is_data
        self.stop_gradient = is_data
        self.op: Operator | None = None
        # Copies of this variable in clones share it, so a clone can be fed and fetched by the original's.
        self.identity = object()

    @property
    def name(self) -> str:
        return self._name

    def _set_name(self, name: str) -> None:
        self._name = name
        # A loaded model's weights stay in their scope for as long as some variable refers to the model.
        self._model = name.model() if isinstance(name, WeightName) else None

    @property
    def is_loaded_weight(self) -> bool:
        return isinstance(self._name, WeightName)

    def is_same_as(self, other: "Variable") -> bool:
        """Whether one is a copy of the other, as in a clone, or both stand for the same state."""
        return self.identity is other.identity or (
            self.persistable and other.persistable and state_key(self.name) == state_key(other.name)
        )

    @property
    def persistable(self) -> bool:
        return self._persistable

    @persistable.setter
    def persistable(self, persistable: bool) -> None:
        self._persistable = persistable
        self.block.program.changed()

    @property
    def shape(self) -> list[int]:
        """The sizes, with -1 for each that is known only at run time."""
        return [size if isinstance(size, int) else -1 for size in self.meta.shape]

    @property
    def dtype(self) -> DType:
        return self.meta.dtype

    @property
    def ndim(self) -> int:
        return self.meta.rank

    @property
    def kind(self) -> str:
        """One of "dense", "lod" and "selected_rows"."""
        return self.meta.kind

    @property
    def lod_level(self) -> int:
        return self.meta.lod_level

    @property
    def is_parameter(self) -> bool:
        return isinstance(self, Parameter)

    def is_selected_rows(self) -> bool:
        return self.meta.is_sparse

    def dim(self) -> int:
        return self.ndim

    def cpu(self) -> "Variable":
        """The variable itself, since the planner copies a value to wherever it is read."""
        return self

    def cuda(self, device_id: int | None = None, blocking: bool = True) -> "Variable":
        """The variable itself, as for `cpu`."""
        return self

    def __iter__(self) -> Any:
        if not self.shape or self.shape[0] < 0:
            raise TypeError(f"cannot iterate over {self!r}: the size of its first axis is not known")
        return (self[index] for index in range(self.shape[0]))

    def _has_no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"variable {self.name!r} has no value while the program is being built; fetch it with "
            "Executor.run, or choose by its value with where() or static.nn.cond()"
        )

    # NumPy would otherwise turn a variable into an array silently, which cuts its gradient off.
    __array__ = _has_no_value

    def item(self, *index: int) -> Any:
        return self.numpy().item(*index)

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __getattr__(self, name: str) -> Any:
        if name in Variable.methods:
            return Variable.methods[name].__get__(self)
        if name == "__setstate__":  # Unpickling asks each variable for this, and reads no message.
            raise AttributeError(name)
        return self._other_attribute(name)

    def __repr__(self) -> str:
        return f"{self.name}: {self.meta}"


class Parameter(Variable):
    """A persistable variable that optimizers update."""

    def __init__(self, block: "Block", name: str, meta: TensorMeta) -> None:
        super().__init__(block, name, meta, persistable=True)
        self.optimize_attr = {"learning_rate": 1.0}
        self.regularizer: Any = None
        self.need_clip = True
        self.do_model_average = True
        # Paddle's recurrent layers also join their weights into one: its name, and its parts' names.
        self.flat_weight: tuple[str, tuple[str, ...]] | None = None

    @property
    def trainable(self) -> bool:
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable


@dataclass(eq=False)
class CallSite:
    """The identity that an op with side effects shares with its copies in gradients.

    If it `is_replayed`, a run records its results and the copies reuse them
    (`executor/runtime/side_effects.py`).
    """

    is_replayed: bool = False


@dataclass(eq=False, repr=False)
class Operator:
    """One use of an op. An attribute that is a `Block` is a block that this op owns."""

    block: "Block"
    definition: OpDefinition
    inputs: Mapping[str, Sequence[Variable]]
    outputs: Sequence[Variable]
    attributes: Mapping[str, Any]
    source: SourceLine
    role: Role = "forward"
    device: str | None = None
    nesting: Nesting = TOP_LEVEL
    call_site: CallSite | None = None
    wanted_precision: WantedPrecision | None = None
    # What this op wrote. A variable's own `meta` is that of its last write.
    output_metas: Sequence[TensorMeta] = ()

    # `graph/printing.py` fills this hook.
    __repr__ = HOOK

    def __post_init__(self) -> None:
        # Read-only, so that every change goes through a method that calls `Program.changed`.
        self.inputs = MappingProxyType({slot: tuple(each) for slot, each in self.inputs.items()})
        self.outputs = tuple(self.outputs)
        self.output_metas = self.output_metas or [output.meta for output in self.outputs]
        self.attributes = MappingProxyType(dict(self.attributes))

    @property
    def type(self) -> str:
        return self.definition.name

    @property
    def name_scope(self) -> str:
        return self.nesting.name_scope

    @property
    def layer(self) -> str:
        """The attribute path of the layer that made it, or its node's name in a model's file, or ""."""
        return self.nesting.layer

    @property
    def input_variables(self) -> list[Variable]:
        return [variable for variables in self.inputs.values() for variable in variables]

    @property
    def input_arg_names(self) -> list[str]:
        return [variable.name for variable in self.input_variables]

    @property
    def output_arg_names(self) -> list[str]:
        return [variable.name for variable in self.outputs]

    @property
    def input_names(self) -> list[str]:
        """The slots that have variables."""
        return list(self.inputs)

    @property
    def output_names(self) -> list[str]:
        return [slot.name for slot in self.definition.outputs]

    @property
    def attr_names(self) -> list[str]:
        return list(self.attributes)

    @property
    def idx(self) -> int:
        return self.block.ops.index(self)

    @property
    def blocks(self) -> dict[str, "Block"]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Block)}

    def input(self, slot: str) -> list[str]:
        return [variable.name for variable in self.inputs.get(slot, ())]

    def output(self, slot: str) -> list[str]:
        if slot not in (slots := self.output_names):
            raise ValueError(f"op {self.type} has no output {slot!r}; it has {slots}")
        position = slots.index(slot)
        return self.output_arg_names[position : None if position == len(slots) - 1 else position + 1]

    def has_attr(self, name: str) -> bool:
        return name in self.attributes

    def attr(self, name: str) -> Any:
        if name not in self.attributes:
            raise ValueError(f"op {self.type} has no attribute {name!r}; it has {sorted(self.attributes)}")
        return self.attributes[name]

    def all_attrs(self) -> dict[str, Any]:
        return dict(self.attributes)

    def _set_attr(self, name: str, value: Any) -> None:
        """Paddle's name for changing an attribute."""
        self.attr(name)
        self.attributes = MappingProxyType({**self.attributes, name: value})
        self.block.program.changed()


class Block:
    """Ops in running order, and the variables they define.

    A block that an op owns is a function: it reads `arguments`, which the owner passes from its own
    inputs, and yields `results`. Once it is closed (`graph/blocks.py`), all its variables are its own.
    """

    # `graph/printing.py` fills this hook.
    __str__ = HOOK

    def __init__(self, program: "Program", parent: "Block | None" = None) -> None:
        self.program = program
        self.parent = parent
        self.idx = len(program.blocks)
        self.vars: dict[str, Variable] = {}
        self._ops: list[Operator] = []
        self.arguments: list[Variable] = []
        self.results: list[Variable] = []
        # For each argument, which of the owner's inputs it is. None if it takes them all, in their order.
        self.positions: tuple[int, ...] | None = None
        # While it is traced: the outer variables that it has written, each with its earlier meta and op.
        self.overwritten: dict[Variable, tuple[TensorMeta, Operator | None]] = {}
        # Set for the block in which a loop's body is traced.
        self.is_loop_body = False
        program.blocks.append(self)

    @property
    def parent_idx(self) -> int:
        return -1 if self.parent is None else self.parent.idx

    @property
    def ops(self) -> list[Operator]:
        """A copy of the list: changing it does not change the block."""
        return list(self._ops)

    def set_ops(self, ops: Sequence[Operator]) -> None:
        self._ops = list(ops)
        self.program.changed()

    def taken(self, passed: Sequence[_Item]) -> Sequence[_Item]:
        """Given an item for each input that the owner passes on, those that are this block's arguments."""
        return passed if self.positions is None else [passed[position] for position in self.positions]

    def edited(
        self, arguments: "Sequence[Variable]", ops: Sequence[Operator], results: "Sequence[Variable]"
    ) -> "Block":
        """A changed copy of an owned block, for the planner. The program stays as it is."""
        changed = copy.copy(self)
        changed.arguments, changed._ops, changed.results = list(arguments), list(ops), list(results)
        return changed

    def append(self, operator: Operator) -> None:
        self._ops.append(operator)
        self.program.changed()

    def _remove_op(self, index: int) -> None:
        """Paddle's name for deleting an op."""
        del self._ops[index]
        self.program.changed()

    def add_variable(self, variable: Variable) -> None:
        if self.find(variable.name) is not None:
            raise ValueError(
                f"the program already has a variable named {variable.name!r}; choose another name"
            )
        self.vars[variable.name] = variable
        self.program.changed()

    def rename(self, variable: Variable, name: str) -> None:
        del self.vars[variable.name]
        variable._set_name(name)
        self.add_variable(variable)

    def free_name(self, name: str) -> str:
        """`name` with a suffix such as `@1` that neither the block nor the program's file has."""
        return first_free(name, lambda each: each in self.vars or each in self.program.file_names, start=1)

    def make_room(self, name: str) -> None:
        """Frees `name` for state of another program, if a loaded model's variable has it.

        That variable gets a suffix, and can still be fed and fetched by its name in the file.
        """
        holder, program = self.vars.get(name), self.program
        if holder is None or holder.is_data or not program.is_from_file(name):
            return
        free = self.free_name(name)
        self.rename(holder, renamed(holder.name, free))
        names = program.file_names.items()
        program.file_names = {in_file: free if own == name else own for in_file, own in names}

    def counterpart(self, variable: Variable) -> Variable | None:
        """This block's copy of a variable, if any. The variable may be a clone's or another program's."""
        found = self.find(variable.name)
        if found is not None and found.is_same_as(variable):
            return found
        # A loaded weight may have another suffix here, but only if its name was taken in either program.
        if isinstance(name := variable.name, WeightName) and (
            name != name.key or self.find(name) is not None
        ):
            return next(filter(variable.is_same_as, self.program.global_block().vars.values()), None)
        return None

    def adopt(self, variable: Variable) -> Variable:
        """Adds this block's own copy of a variable of another program."""
        copied = copy.copy(variable)
        copied.block, copied.op = self, None
        if copied.is_loaded_weight and copied.name in self.vars:
            copied._set_name(renamed(copied.name, self.free_name(copied.name)))
        self.vars[copied.name] = copied
        self.program.changed()
        return copied

    def create_var(
        self,
        name: str | None = None,
        shape: Sequence[int | None] = (),
        dtype: Any = "float32",
        persistable: bool = False,
    ) -> Variable:
        """A variable for an op to write, such as the result of `py_func`."""
        sizes = tuple(unknown_size() if size in (None, -1) else int(size or 0) for size in shape)
        meta = TensorMeta(sizes, as_dtype(dtype))
        variable = Variable(self, name or self.program.fresh_name("variable"), meta, persistable=persistable)
        self.add_variable(variable)
        return variable

    def find(self, name: str) -> Variable | None:
        """The variable that `name` means here: this block's, or an enclosing block's."""
        block: Block | None = self
        while block is not None and name not in block.vars:
            block = block.parent
        return block.vars[name] if block is not None else None

    def has_var(self, name: str) -> bool:
        return name in self.vars

    def named(self, name: str) -> Variable | None:
        """The variable that a user means by `name`. A name in a model's file means the file's value."""
        own, in_file = self.vars.get(name), self.vars.get(self.program.file_names.get(name, name))
        if isinstance(name, WeightName) and (own is None or state_key(own.name) != state_key(name)):
            return next(
                (each for each in self.vars.values() if state_key(each.name) == state_key(name)), in_file
            )
        if own is not None and in_file is not own and not isinstance(name, WeightName):
            raise ValueError(
                f"{name!r} could mean the loaded model's {in_file!r} or {own!r}; pass the variable itself"
            )
        return in_file if own is None else own

    def var(self, name: str) -> Variable:
        if (variable := self.named(name)) is None:
            raise ValueError(f"the block has no variable named {name!r}{suggest(name, self.vars)}")
        return variable

    def all_parameters(self) -> list[Parameter]:
        return [variable for variable in self.vars.values() if isinstance(variable, Parameter)]

    def iter_parameters(self) -> Iterator[Parameter]:
        return iter(self.all_parameters())


class Schedule(Protocol):
    """A learning-rate scheduler. Both methods give the current rate; the second notes that a run uses it."""

    def __call__(self) -> float: ...

    def _rate_for_run(self) -> float: ...


class Program:
    """A graph of variables and ops. Build it under `program_guard` and run it with an `Executor`."""

    # `graph/builder.py` fills these hooks, which depend on where ops are being added.
    current_block: ClassVar[Callable[["Program"], Block]] = HOOK
    _optimized_guard: ClassVar[Callable[..., AbstractContextManager[None]]] = HOOK
    # `graph/cloning.py` fills this.
    clone: ClassVar[Callable[..., "Program"]] = HOOK
    # `graph/dump/of_program.py` fills these, which give the graph to users and to notebooks.
    to_networkx: ClassVar[Callable[["Program"], Any]] = HOOK
    _repr_mimebundle_: ClassVar[Callable[..., dict[str, str]]] = HOOK
    # The API layer fills these, which seed the random generator, and read and write a scope.
    _seed_all: ClassVar[Callable[[int], object]] = HOOK
    state_dict: ClassVar[Callable[..., dict[str, Any]]] = HOOK
    set_state_dict: ClassVar[Callable[..., None]] = HOOK

    def __init__(self) -> None:
        self._random_seed = 0
        # The executors' caches for this program, such as its plans. `changed` discards them.
        self.derived: dict[Any, Any] = {}
        # State that each run sets afresh, by name: a learning rate, and the scheduler that gives its value.
        self.schedules: dict[str, Schedule] = {}
        self.blocks: list[Block] = []
        self._name_counts: dict[str, int] = {}
        # Of a startup program: the state that it gives first values to, by name.
        self.initializations: dict[str, Initialization] = {}
        # Of a loaded model: for each name in its file, the name of the variable that has that value.
        self.file_names: dict[str, str] = {}
        # The names in the file that cannot be fed: the import has relied on their values, or they are second
        # names of a variable, as the result of an ONNX `Identity` is.
        self.built_in_names: frozenset[str] = frozenset()
        self.defaults: Defaults[Program] | None = None
        # The full names of the outermost layers with sublayers that it has called (`api/nn/calls.py`).
        self.models: set[str] = set()
        Block(self)

    def changed(self) -> None:
        # A new dictionary, so that a plan still being made in another thread lands in the old one.
        self.derived = {}
        if self.defaults is not None:
            self.defaults = self.defaults._replace(import_with=None, specialize=None)

    def is_from_file(self, name: str) -> bool:
        """Whether a loaded model has this name, so that nothing that is built may be given it by chance."""
        variable = self.global_block().vars.get(name)
        return name in self.file_names or (variable is not None and variable.is_loaded_weight)

    def fresh_name(self, stem: str) -> str:
        """A name for a temporary. Temporaries are counted per program, since no scope ever holds them."""
        while True:
            count = self._name_counts[stem] = self._name_counts.get(stem, -1) + 1
            name = f"{stem}_{count}.tmp_0"
            if not self.global_block().has_var(name) and name not in self.file_names:
                return name

    @property
    def random_seed(self) -> int:
        """Paddle 2's way to seed. Setting it to anything but 0 calls `oarlock.seed`."""
        return self._random_seed

    @random_seed.setter
    def random_seed(self, seed: int) -> None:
        if seed:
            Program._seed_all(seed)
        self._random_seed = seed

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    def global_block(self) -> Block:
        return self.blocks[0]

    def _lr_schedule_guard(self, is_with_opt: bool = False) -> AbstractContextManager[None]:
        return self._optimized_guard()

    def block(self, index: int) -> Block:
        return self.blocks[index]

    def list_vars(self) -> Iterator[Variable]:
        return (variable for block in self.blocks for variable in block.vars.values())

    def all_parameters(self) -> list[Parameter]:
        return self.global_block().all_parameters()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self.clone()

    def __str__(self) -> str:
        return "\n".join(map(str, self.blocks))

    __repr__ = __str__

    def to_string(self, throw_on_error: bool = False, with_details: bool = False) -> str:
        """A program is always complete, and its text has every detail."""
        return str(self)
