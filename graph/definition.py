"""What an op is: its slots, shape rule, gradient, transform rule and lowering."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar

from oarlock.graph.dtypes import FLOAT32, DType, names
from oarlock.graph.errors import suggest
from oarlock.graph.ir.calls import Call
from oarlock.graph.layouts import ANY_LAYOUT
from oarlock.graph.meta import KernelKey, TensorMeta
from oarlock.graph.sizes import Size, at_least
from oarlock.graph.support.locks import cached_property

Item = TypeVar("Item")
DENSIFY = "use to_dense(x) for the whole tensor, or get_tensor_from_selected_rows(x) for the stored values"


class Slot(NamedTuple):
    """An input or output of an op. `use` says what the op needs of an input:

    - "data": its elements, where the kernel runs.
    - "metadata": only its shape and dtype.
    - "scalar": its one element, which is passed by value if it is on the host.
    - "host": its elements, on the host.
    - "sizes", "size": its elements (or its one element) on the host, as the attribute `attribute`.
      Rules and kernels see the attribute, never the slot. With `many`, each tensor replaces one `...`.
    """

    name: str
    use: Literal["data", "metadata", "scalar", "host", "sizes", "size"] = "data"
    many: bool = False
    optional: bool = False
    attribute: str = ""

    @property
    def is_read_on_host(self) -> bool:
        return self.use in ("host", "sizes", "size")


def sizes_slots(attribute: str, name: str) -> tuple[Slot, Slot]:
    """The slots that let a list of integers be one tensor, or a list with tensors in it."""
    return (
        Slot(name, "sizes", optional=True, attribute=attribute),
        Slot(f"{name}List", "sizes", many=True, optional=True, attribute=attribute),
    )


def size_slot(attribute: str, name: str) -> Slot:
    """The slot that lets an integer be a tensor."""
    return Slot(name, "size", optional=True, attribute=attribute)


class SparseRule(NamedTuple):
    """How an op that is defined on dense tensors accepts SelectedRows.

    `stays_sparse(*inputs' metas, **attributes)` says whether the result is SelectedRows, or raises for a use
    that the rule does not cover. `take_apart` decomposes the op in place of `OpDefinition.take_apart`.
    """

    stays_sparse: Callable[..., bool]
    take_apart: Callable[..., Any]


class OpDefinition:
    """One op. Rules and kernels take the inputs by position, in slot order, and attributes by keyword.

    A `many` slot arrives as a list and an absent optional one as None. An op with several outputs
    returns them as a flat sequence.
    """

    name: str
    inputs: tuple[Slot, ...] = (Slot("X"),)
    outputs: tuple[Slot, ...] = (Slot("Out"),)
    # An op with side effects runs even if nothing reads its outputs, and is never merged with an identical
    # op.
    has_side_effects = False
    # Optional slots that a clone for testing leaves out, along with the op that made their value.
    training_inputs: tuple[str, ...] = ()

    def infer_meta(self, *inputs: Any, **attributes: Any) -> Any:
        """The outputs' `TensorMeta`. Sizes may be symbols, so compare them with `same_size`.

        Raise ValueError, TypeError or IndexError with the rule that is broken; the caller adds the rest.
        """
        raise NotImplementedError(f"op {self.name} defines no infer_meta")

    def infer_contents(self, *inputs: Any, **attributes: Any) -> Sequence[Size] | None:
        """The elements of a small integer result, if they follow from the inputs' sizes and contents."""
        return None

    def gradient(self, *gradient_output_inputs: Any, **attributes: Any) -> Any:
        """Given (gradient of the output, output, *inputs), appends ops and returns each input's gradient.

        A gradient may have the output's broadcast shape and dtype if the definition `broadcasts`.
        None means that no gradient flows to that input.
        """
        raise NotImplementedError(f"op {self.name} has no gradient; set stop_gradient on its output")

    broadcasts = False

    def without_effects(self, attributes: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Attributes with which an op that has side effects gives the same results and has none, if any do.

        The gradient of a branch or a loop computes those results again. If this returns None, the forward run
        records them instead.
        """
        return None

    def get_expected_kernel_type(
        self, backend: str, inputs: Mapping[str, Sequence[TensorMeta]], outputs: Sequence[TensorMeta]
    ) -> KernelKey:
        """By default the kernel has the dtype of the first data input, else of the output, else float32."""
        data = [meta for slot in self.inputs if slot.use == "data" for meta in inputs.get(slot.name, ())]
        return KernelKey(backend, ANY_LAYOUT, next((meta.dtype for meta in (*data, *outputs)), FLOAT32))

    def get_kernel_type_for_var(self, slot: str, meta: TensorMeta, expected: KernelKey) -> KernelKey:
        """The key that describes an input. The planner transforms each field that differs from `expected`.

        By default data is moved and never cast, and what is not read as data is left where it is.
        """
        assert meta.place is not None
        use = self.slot(slot).use
        if use == "data" or (use == "scalar" and not meta.place.is_host):
            return KernelKey(meta.place.backend, meta.layout, expected.dtype)
        return expected

    # Whether the op sums products, and has 16-bit kernels for that. Under an executor's 16-bit precision,
    # `get_expected_kernel_type` is then asked as if its float inputs had that dtype, and the inputs that
    # `get_kernel_type_for_var` tells apart from the answer are cast. The results stay float32.
    takes_reduced_precision = False

    def reduced_call(self, /, *dtype_inputs: Any, **attributes: Any) -> Call | None:
        """Given (a 16-bit float, *inputs' metas), an example of the call that multiplies in that dtype.

        The op stays in float32 if the back end has a reason against that call.
        """
        return None

    def reads_rounded(self, are_unrounded: Sequence[bool]) -> bool:
        """Whether its 16-bit inputs must really be rounded, given which of them were computed in float32."""
        return False

    def only_rounds(self, attributes: Mapping[str, Any]) -> bool:
        """Whether the op only rounds its input to 16 bits, so that a reader may take the input instead."""
        return False

    def shares_layout_with(self, slot: str) -> bool:
        """Whether the op runs equally well in any layout, as long as that data input has the same one.

        If any does, and the kernel's layout is "any", the planner chooses the layout in which the op runs.
        """
        return False

    def infer_layout(self, *kernel_layout_inputs: Any, **attributes: Any) -> str:
        """Given (the layout it runs in, *inputs' metas), names the outputs' layout. "any" is row-major."""
        return str(kernel_layout_inputs[0])

    def lower(self, *loops_output_inputs: Any, **attributes: Any) -> Any:
        """Given (`Loops`, the output's meta, *inputs as `Strided`), describes the op to the compilers.

        An op that does not override this runs on its reference kernel in compiled mode too.
        """
        raise NotImplementedError

    def multiply_adds(self, /, *output_inputs: Any, **attributes: Any) -> Size:
        """Given (the output's meta, *inputs' metas), the multiply-adds of its matmuls or convolutions.

        The profiler reports twice as many FLOPs.
        """
        return 0

    def why_not_compiled(self, attributes: Mapping[str, Any]) -> str | None:
        """A reason to use the reference kernel in compiled mode, which the plan shows."""
        return "it has only a reference kernel" if type(self).lower is OpDefinition.lower else None

    def required_call(self, dtype: DType) -> Call | None:
        """If `lower` cannot fall back to plain loops, an example of the call that it makes for this dtype.

        On a back end that does not support that call, the op uses its reference kernel.
        """
        return None

    def constant(self, **attributes: Any) -> Any:
        """The NumPy array that the op always yields, if it is a literal. The plan then holds it."""
        return None

    # Whether `infer_meta` itself checks the inputs' kinds and gives the outputs'. If not, an output has the
    # LoD of the first input whose rows it keeps, and SelectedRows is refused unless there is a `sparse_rule`.
    infers_kinds = False
    sparse_rule: SparseRule | None = None

    def keeps_rows(self, out: TensorMeta, x: TensorMeta) -> bool:
        """Whether the rows of an output are those of the LoD input `x`.

        A LoD tensor's first size is a symbol, so no size equals it by chance.
        """
        return out.shape[:1] == x.shape[:1]

    def take_apart(self, *whole_inputs: Any, **attributes: Any) -> Any:
        """Given (`kinds.WholeOp`, *inputs as `kinds.Parts`), appends dense ops and returns each output's.

        A LoD output that is returned as a plain variable shares the LoD of the input whose rows it keeps.
        """
        whole, *inputs = whole_inputs
        return whole.dense(*inputs)

    def slot(self, name: str) -> Slot:
        return self._slots[name]

    @cached_property
    def _slots(self) -> dict[str, Slot]:
        return {slot.name: slot for slot in self.inputs}

    def arguments(self, inputs: Mapping[str, Sequence[Item]]) -> list[Any]:
        """The positional arguments of a rule or kernel."""
        return [
            list(inputs.get(slot.name, ())) if slot.many else (inputs.get(slot.name) or (None,))[0]
            for slot in self.inputs
            if not slot.attribute
        ]

    def as_argument(self, outputs: list[Item]) -> Any:
        """The outputs as a rule or kernel takes them: a list, unless the op always has exactly one."""
        return outputs[0] if len(self.outputs) == 1 and not self.outputs[0].many else outputs

    def fill_attributes(
        self,
        inputs: Mapping[str, Sequence[Item]],
        attributes: Mapping[str, Any],
        read: Callable[[Item], Sequence[Any]],
    ) -> dict[str, Any]:
        """The attributes, with those that were given as tensors replaced by what `read` finds in them."""
        filled = dict(attributes)
        for slot in self.inputs:
            if not slot.attribute or not (tensors := inputs.get(slot.name)):
                continue
            contents = [tuple(read(tensor)) for tensor in tensors]
            if (slot.many or slot.use == "size") and any(len(each) != 1 for each in contents):
                raise ValueError(f"a tensor in {slot.name} must have exactly one element")
            if slot.many:
                given = iter(contents)
                filled[slot.attribute] = tuple(
                    next(given)[0] if entry is ... else entry for entry in attributes[slot.attribute]
                )
            else:
                filled[slot.attribute] = contents[0][0] if slot.use == "size" else contents[0]
        return filled

    def infer(
        self, inputs: Mapping[str, Sequence[TensorMeta]], attributes: Mapping[str, Any]
    ) -> tuple[list[TensorMeta], dict[str, Any]]:
        """Runs the shape rule. Returns the outputs' metas and the attributes as the rule saw them."""
        filled = self.fill_attributes(inputs, attributes, read_contents)
        arguments = self.arguments(inputs)
        inferred = as_list(self.infer_meta(*arguments, **filled))
        metas = [TensorMeta(tuple(meta.shape), meta.dtype) for meta in inferred]
        if self.infers_kinds:
            metas = [
                meta
                if given.is_dense
                else replace(meta, lod_level=given.lod_level, is_sparse=given.is_sparse)
                for meta, given in zip(metas, inferred, strict=True)
            ]
        elif not all(meta.is_dense for given in inputs.values() for meta in given):
            metas = self._with_kinds(metas, inputs, filled)
        if len(metas) == 1 and metas[0].can_hold_sizes:
            contents = self.infer_contents(*arguments, **filled)
            if contents is not None:
                metas[0] = replace(metas[0], contents=tuple(_wrap(each, metas[0].dtype) for each in contents))
        return metas, filled

    def _with_kinds(
        self,
        outputs: list[TensorMeta],
        inputs: Mapping[str, Sequence[TensorMeta]],
        attributes: Mapping[str, Any],
    ) -> list[TensorMeta]:
        every = [meta for given in inputs.values() for meta in given]
        if self.sparse_rule is None:
            refuse_sparse(*every)
        elif any(meta.is_sparse for meta in every):
            is_sparse = self.sparse_rule.stays_sparse(*self.arguments(inputs), **attributes)
            return [replace(out, is_sparse=is_sparse) for out in outputs]
        data = [meta for slot in self.inputs if slot.use == "data" for meta in inputs.get(slot.name, ())]
        return [
            share_lod(out, next((x for x in data if x.lod_level and self.keeps_rows(out, x)), None))
            for out in outputs
        ]


class LayoutKeepingOp(OpDefinition):
    """An op whose first input and results have one layout, which the planner chooses."""

    def shares_layout_with(self, slot: str) -> bool:
        return slot == self.inputs[0].name


def share_lod(out: TensorMeta, source: TensorMeta | None) -> TensorMeta:
    """`out` with the rows and the LoD of `source`, if there is one."""
    if source is None:
        return out
    return TensorMeta((source.shape[0], *out.shape[1:]), out.dtype, lod_level=source.lod_level)


def refuse_sparse(*metas: TensorMeta) -> None:
    if any(meta.is_sparse for meta in metas):
        raise TypeError(f"it does not take SelectedRows; {DENSIFY}")


def read_contents(meta: TensorMeta) -> Sequence[Size]:
    if meta.dtype.kind not in "iu" or meta.rank > 1:
        raise TypeError(f"a size, axis or bound must be an integer tensor of rank 0 or 1, not {meta}")
    return meta.unknown_contents("?") if meta.contents is None else meta.contents


def _wrap(size: Size, dtype: DType) -> Size:
    """Wraps a number into the dtype's range, as a kernel would. A symbolic size is guarded to be in range."""
    half = 1 << (8 * dtype.itemsize - 1)
    if isinstance(size, int):
        return (size + half) % (2 * half) - half
    at_least(size, -half)
    at_least(half - 1, size)
    return size


def as_list(results: Any) -> list[Any]:
    """What a rule or kernel returned, as a list with one entry for each output."""
    return list(results) if isinstance(results, list | tuple) else [results]


def require_dtype(meta: TensorMeta, allowed: Sequence[DType], what: str = "the input") -> None:
    if meta.dtype not in allowed:
        raise TypeError(f"{what} must be one of {names(allowed)}, but it is {meta.dtype}; cast it first")


DEFINITIONS: dict[str, OpDefinition] = {}
Definition = TypeVar("Definition", bound=type[OpDefinition])


def register(definition: OpDefinition) -> None:
    if not isinstance(getattr(definition, "name", None), str):
        raise TypeError(f"op definition {type(definition).__name__} needs a `name`")
    if DEFINITIONS.setdefault(definition.name, definition) is not definition:
        raise ValueError(f"an op named {definition.name!r} is already defined")


def define_op(definition: Definition) -> Definition:
    """Class decorator that makes the op available under its `name`."""
    register(definition())
    return definition


def is_built_in(definition: OpDefinition) -> bool:
    return type(definition).__module__.startswith("oarlock.")


def find_definition(name: str) -> OpDefinition:
    if name not in DEFINITIONS:
        raise ValueError(f"there is no op named {name!r}{suggest(name, DEFINITIONS)}")
    return DEFINITIONS[name]
