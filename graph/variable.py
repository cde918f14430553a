"""Variables: named tensors of a program, with Python's operators."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from oarlock.graph.dtypes import FLOATS, INT64, DType, as_dtype, promote_with_number
from oarlock.graph.errors import suggest
from oarlock.graph.loaded import WeightName, state_key
from oarlock.graph.meta import TensorMeta

if TYPE_CHECKING:
    from oarlock.graph.program import Block, Operator


def _apply(op_type: str, *inputs: Any, **attributes: Any) -> "Variable":
    from oarlock.graph.builder import apply  # The builder imports this module.

    return apply(op_type, *inputs, **attributes)


def _operator(op_type: str, reflected: bool = False) -> Callable[["Variable", Any], "Variable"]:
    def method(self: "Variable", other: Any) -> "Variable":
        from oarlock.graph.builder import elementwise, is_operand

        if not is_operand(other):
            return NotImplemented  # type: ignore[no-any-return]
        return elementwise(op_type, other, self) if reflected else elementwise(op_type, self, other)

    return method


class Variable:
    """A tensor that a program computes, is fed, or keeps in the scope (`persistable`)."""

    # Tensor functions that can be called as methods. The API layer fills this in.
    methods: ClassVar[dict[str, Callable[..., Any]]] = {}
    # Makes `array * variable` call our reflected operator instead of NumPy's loop.
    __array_ufunc__ = None
    # In a startup program: whether it is part of a layer's state, though no parameter.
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
        # Shared by this variable's copies in clones, which is how a clone knows its original's variables.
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

    @property
    def size(self) -> "Variable":
        """The number of elements, as a tensor."""
        return _apply("count", self, axes=tuple(range(self.ndim)), dtype=INT64)

    def clone(self) -> "Variable":
        return _apply("assign", self)

    __pos__ = clone

    @property
    def T(self) -> "Variable":
        return _apply("transpose", self, perm=tuple(reversed(range(self.ndim))))

    def astype(self, dtype: Any) -> "Variable":
        return _apply("cast", self, dtype=as_dtype(dtype))

    def detach(self) -> "Variable":
        """The same values, through which no gradient flows."""
        result = _apply("assign", self)
        result.stop_gradient = True
        return result

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __rpow__ = _operator("pow", reflected=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")

    def __lshift__(self, bits: Any) -> "Variable":
        return self.bitwise_left_shift(bits)  # type: ignore[no-any-return]

    def __rshift__(self, bits: Any) -> "Variable":
        return self.bitwise_right_shift(bits)  # type: ignore[no-any-return]

    __lt__, __le__ = _operator("less_than"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater_than"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __pow__(self, exponent: Any) -> "Variable":
        if isinstance(exponent, int) and self.dtype in FLOATS and 2**24 < abs(exponent) < 2**63:
            exponent = _apply("fill_constant", shape=(), value=exponent, dtype=INT64)  # No float32 holds it.
        if isinstance(exponent, int | float):
            dtype = promote_with_number(self.dtype, exponent)
            return _apply("power", self if dtype == self.dtype else self.astype(dtype), exponent=exponent)
        return _operator("pow")(self, exponent)

    def __matmul__(self, other: Any) -> "Variable":
        return _apply("matmul", self, other, transpose_x=False, transpose_y=False)

    def __rmatmul__(self, other: Any) -> "Variable":
        return _apply("matmul", other, self, transpose_x=False, transpose_y=False)

    def __neg__(self) -> "Variable":
        return _apply("neg", self)

    def __abs__(self) -> "Variable":
        return _apply("abs", self)

    def __invert__(self) -> "Variable":
        return _apply("bitwise_not", self)

    def __getitem__(self, index: Any) -> "Variable":
        from oarlock.graph.indexing import index_variable

        return index_variable(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        from oarlock.graph.indexing import assign_item

        assign_item(self, index, value)

    def __iter__(self) -> Any:
        if not self.shape or self.shape[0] < 0:
            raise TypeError(f"cannot iterate over {self!r}: the size of its first axis is not known")
        return (self[index] for index in range(self.shape[0]))

    def _has_no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"variable {self.name!r} has no value while the program is being built; fetch it with "
            "Executor.run, or choose by its value with where() or static.nn.cond()"
        )

    __bool__ = __int__ = __float__ = __array__ = numpy = item = _has_no_value

    def __getattr__(self, name: str) -> Any:
        if name not in Variable.methods:
            raise AttributeError(f"a Variable has no attribute {name!r}{suggest(name, Variable.methods)}")
        return Variable.methods[name].__get__(self)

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
