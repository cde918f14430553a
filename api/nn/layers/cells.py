"""Recurrent cells: one step, from an input and a state to an output and the next state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_variable
from oarlock.graph.builder import size_of
from oarlock.graph.program import Parameter, Variable
from oarlock.graph.sizes import same_shape, same_size
from oarlock.nests import arranged, leaves, map_leaves
from oarlock.nn.initializer import Constant, Uniform
from oarlock.nn.layer import Layer
from oarlock.nn.parameters import Attribute, ParamAttr
from oarlock.tensor.elementwise import ACTIVATIONS

__all__ = ["GRUCell", "LSTMCell", "RNNCellBase", "SimpleRNNCell"]


@dataclass
class _Shape:
    """A shape as one leaf of a nest. A plain list of sizes would be traversed."""

    sizes: Sequence[Any]


def _as_shapes(shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return {key: _as_shapes(each) for key, each in shapes.items()}
    if not isinstance(shapes, list | tuple):
        raise TypeError(f"the shape of a state must be a list of sizes, but it is {shapes!r}")
    if any(isinstance(each, list | tuple | dict) for each in shapes):
        members = [_as_shapes(each) for each in shapes]
        return type(shapes)(*members) if hasattr(shapes, "_fields") else type(shapes)(members)
    return _Shape(shapes[1:] if shapes and shapes[0] == -1 else shapes)


class RNNCellBase(Layer):
    """A cell's `forward(inputs, states)` returns (outputs, next states). Each may be a nest of tensors."""

    @property
    def state_shape(self) -> Any:
        """The shape of each state, without the batch."""
        raise NotImplementedError(f"{type(self).__name__} must define state_shape, or be given its states")

    @property
    def state_dtype(self) -> Any:
        """One dtype for all states, or one for each."""
        return self._dtype

    def get_initial_states(
        self,
        batch_ref: Any,
        shape: Any = None,
        dtype: Any = None,
        init_value: float = 0.0,
        batch_dim_idx: int = 0,
    ) -> Any:
        """States full of `init_value`, for as large a batch as `batch_ref` has."""
        batch = size_of(as_variable(leaves(batch_ref)[0], "batch_ref"), batch_dim_idx)
        nest = _as_shapes(self.state_shape if shape is None else shape)
        shapes, dtypes = leaves(nest), leaves(self.state_dtype if dtype is None else dtype)
        if len(dtypes) not in (1, len(shapes)):
            raise ValueError(f"there are {len(shapes)} states, but {len(dtypes)} dtypes")
        pairs = zip(shapes, dtypes * len(shapes), strict=False)
        return arranged([tensor.full([batch, *each.sizes], init_value, own) for each, own in pairs], nest)


class GatedCell(RNNCellBase):
    """A cell that sees its input only through a linear map, which a loop can apply to all steps at once."""

    def __init__(
        self, gates: int, input_size: int, hidden_size: int, output_size: int, *attrs: Attribute
    ) -> None:
        super().__init__()
        if as_integer(hidden_size, "hidden_size") < 1:
            raise ValueError(f"hidden_size must be at least 1, but it is {hidden_size}")
        self.input_size, self.hidden_size = input_size, hidden_size
        rows = gates * hidden_size
        shapes = [rows, input_size], [rows, output_size], [rows], [rows]
        self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh = map(self._parameter, shapes, attrs)

    def _parameter(self, shape: list[int], attr: Attribute) -> Parameter:
        """As in Paddle, False gives frozen ones for a weight, and frozen zeros for a bias."""
        is_bias, bound = len(shape) == 1, 1 / math.sqrt(self.hidden_size)
        if attr is False:
            attr = ParamAttr(initializer=Constant(0 if is_bias else 1), trainable=False)
        return self.create_parameter(shape, attr, None, is_bias, Uniform(-bound, bound))

    @property
    def state_shape(self) -> Any:
        return (self.hidden_size,)

    def project(self, inputs: Variable) -> Variable:
        """All of a step that does not depend on the state."""
        return self._from_input(inputs) + (self.bias_ih + self.bias_hh)

    def advance(self, projected: Variable, states: Any) -> tuple[Variable, Any]:
        raise NotImplementedError

    def _from_input(self, inputs: Variable) -> Variable:
        if not same_size(inputs.meta.shape[-1], self.input_size):
            raise ValueError(f"the cell's input_size is {self.input_size}, but its input is {inputs!r}")
        return tensor.matmul(inputs, self.weight_ih, transpose_y=True)

    def _from_state(self, hidden: Variable) -> Variable:
        return tensor.matmul(hidden, self.weight_hh, transpose_y=True)

    def checked_states(self, states: Any, inputs: Variable) -> Any:
        """`inputs` has the batch on its last axis but one."""
        states = map_leaves(lambda each: as_variable(each, "a state"), states)
        nest = _as_shapes(self.state_shape)
        wanted, given = [(inputs.meta.shape[-2], *each.sizes) for each in leaves(nest)], leaves(states)
        if len(given) != len(wanted) or not all(map(same_shape, (each.meta.shape for each in given), wanted)):
            listed = " and ".join(f"[batch, {shape[1]}]" for shape in wanted)
            raise ValueError(f"the state for the input {inputs!r} must be {listed}, but it is {states!r}")
        return arranged(given, nest)

    def forward(self, inputs: Tensor, states: Any = None) -> tuple[Variable, Any]:
        inputs = as_variable(inputs)
        if inputs.ndim != 2:
            raise ValueError(f"a cell takes [batch, input_size], but got {inputs!r}; nn.RNN takes sequences")
        states = self.get_initial_states(inputs) if states is None else self.checked_states(states, inputs)
        return self.advance(self.project(inputs), states)


class SimpleRNNCell(GatedCell):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        activation: str = "tanh",
        weight_ih_attr: Attribute = None,
        weight_hh_attr: Attribute = None,
        bias_ih_attr: Attribute = None,
        bias_hh_attr: Attribute = None,
        name: str | None = None,
    ) -> None:
        if activation not in ("tanh", "relu"):
            raise ValueError(f"activation must be 'tanh' or 'relu', not {activation!r}")
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        super().__init__(1, input_size, hidden_size, hidden_size, *attrs)
        self.activation = activation

    def advance(self, projected: Variable, states: Variable) -> tuple[Variable, Variable]:
        hidden = ACTIVATIONS[self.activation](projected + self._from_state(states))
        return hidden, hidden


class LSTMCell(GatedCell):
    """The state is (hidden, cell). The weights' rows are the input, forget, candidate and output gates."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: Attribute = None,
        weight_hh_attr: Attribute = None,
        bias_ih_attr: Attribute = None,
        bias_hh_attr: Attribute = None,
        proj_size: int = 0,
        name: str | None = None,
    ) -> None:
        if as_integer(proj_size, "proj_size") and not 0 < proj_size < hidden_size:
            raise ValueError(f"proj_size must be from 0 to below hidden_size, {hidden_size}, not {proj_size}")
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        super().__init__(4, input_size, hidden_size, proj_size or hidden_size, *attrs)
        self.proj_size = proj_size
        if proj_size:
            self.weight_ho = self._parameter([hidden_size, proj_size], weight_hh_attr)

    @property
    def state_shape(self) -> Any:
        return (self.proj_size or self.hidden_size,), (self.hidden_size,)

    def advance(self, projected: Variable, states: Any) -> tuple[Variable, tuple[Variable, Variable]]:
        hidden, cell = states
        admit, keep, candidate, emit = tensor.split(projected + self._from_state(hidden), 4, -1)
        cell = tensor.sigmoid(keep) * cell + tensor.sigmoid(admit) * tensor.tanh(candidate)
        hidden = tensor.sigmoid(emit) * tensor.tanh(cell)
        hidden = hidden @ self.weight_ho if self.proj_size else hidden
        return hidden, (hidden, cell)


class GRUCell(GatedCell):
    """The weights' rows are the reset, update and candidate gates."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        weight_ih_attr: Attribute = None,
        weight_hh_attr: Attribute = None,
        bias_ih_attr: Attribute = None,
        bias_hh_attr: Attribute = None,
        name: str | None = None,
    ) -> None:
        attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
        super().__init__(3, input_size, hidden_size, hidden_size, *attrs)

    def project(self, inputs: Variable) -> Variable:
        """The state's bias stays behind, since the reset gate scales part of it."""
        return self._from_input(inputs) + self.bias_ih

    def advance(self, projected: Variable, states: Variable) -> tuple[Variable, Variable]:
        new, old = (
            tensor.split(each, 3, -1) for each in (projected, self._from_state(states) + self.bias_hh)
        )
        reset, update = tensor.sigmoid(new[0] + old[0]), tensor.sigmoid(new[1] + old[1])
        candidate = tensor.tanh(new[2] + reset * old[2])
        hidden = (states - candidate) * update + candidate
        return hidden, hidden
