"""Recurrent networks: a cell in a loop, which is built once however long the sequence is."""

from collections.abc import Callable
from typing import Any

from oarlock import tensor
from oarlock.arguments import Tensor, as_integer, as_number, as_variable
from oarlock.graph.builder import size_of
from oarlock.graph.dtypes import INTEGERS
from oarlock.graph.ops.loops import append_scan
from oarlock.graph.ops.views import with_shape_of
from oarlock.graph.program import Variable
from oarlock.graph.sizes import same_size
from oarlock.nests import arranged, leaves, map_leaves
from oarlock.nn import calls, functional
from oarlock.nn.layer import Layer
from oarlock.nn.layers.cells import GatedCell, GRUCell, LSTMCell, RNNCellBase, SimpleRNNCell
from oarlock.nn.layers.containers import LayerList
from oarlock.nn.parameters import Attribute

__all__ = ["GRU", "LSTM", "RNN", "BiRNN", "GRUCell", "LSTMCell", "RNNCellBase", "SimpleRNN", "SimpleRNNCell"]


def _swapped(sequences: Any, time_major: bool) -> Any:
    """Between the user's order of the batch and time axes, and time first."""

    def swap(sequence: Tensor) -> Variable:
        x = as_variable(sequence, "a sequence")
        if x.ndim < 2:
            raise ValueError(f"a sequence needs axes for the batch and for time, but got {x!r}")
        return x if time_major else tensor.transpose(x, [1, 0, *range(2, x.ndim)])

    return map_leaves(swap, sequences)


def _within(sequence_length: Tensor | None, inputs: Variable) -> Variable | None:
    """[time, batch], true at the steps that are not padding."""
    if sequence_length is None:
        return None
    lengths = as_variable(sequence_length, "sequence_length")
    if lengths.dtype not in INTEGERS or lengths.ndim != 1:
        raise TypeError(f"sequence_length must be a vector of integers, but it is {lengths!r}")
    rule = "sequence_length needs one entry for each sequence of the batch"
    if not same_size(lengths.meta.shape[0], inputs.meta.shape[1]):
        raise ValueError(f"{rule}, of which there are {inputs.shape[1]}, but it is {lengths!r}")
    lengths = with_shape_of(lengths, tensor.zeros([size_of(inputs, 1)]), rule)
    return tensor.unsqueeze(tensor.arange(size_of(inputs, 0)), 1) < lengths


def _where(mask: Variable, x: Variable, otherwise: Variable | int) -> Variable:
    return tensor.where(tensor.unsqueeze(mask, [-1] * (x.ndim - mask.ndim)), x, otherwise)


def _run_cell(
    cell: Layer, inputs: Any, states: Any, mask: Variable | None, reverse: bool, **options: Any
) -> tuple[Any, Any]:
    """Time comes first in the inputs and the outputs. The state stands still where `mask` is false."""
    if states is None:
        if not isinstance(cell, RNNCellBase):
            raise TypeError(f"pass initial_states, or derive {type(cell).__name__} from nn.RNNCellBase")
        states = cell.get_initial_states(inputs, batch_dim_idx=1)
    advance: Callable[..., Any] = cell
    is_plain = type(cell).forward is GatedCell.forward and not (
        options or cell._pre_hooks or cell._post_hooks
    )
    if is_plain and isinstance(cell, GatedCell):
        if as_variable(inputs).ndim != 3:
            raise ValueError(f"the input needs axes for the batch, time and features, but it is {inputs!r}")
        with calls.calling(cell):
            states, inputs, advance = cell.checked_states(states, inputs), cell.project(inputs), cell.advance
    returned: list[Any] = []

    def step(carried: list[Variable], slices: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        made = advance(arranged(slices, inputs), arranged(carried, states), **options)
        if not isinstance(made, list | tuple) or len(made) != 2 or len(leaves(made[1])) != len(carried):
            raise ValueError(f"a cell must return its outputs and {len(carried)} next states, not {made!r}")
        returned[:], following = made, leaves(made[1])
        if mask is not None:
            following = [_where(slices[-1], new, old) for new, old in zip(following, carried, strict=True)]
        return following, leaves(made[0])

    first = [as_variable(each, "a state") for each in leaves(states)]
    with calls.calling(cell):
        last, outputs = append_scan(step, first, leaves([inputs, mask]), reverse)
    return arranged(outputs, returned[0]), arranged(last, returned[1])


def _as_cell(cell: Layer) -> Layer:
    if not isinstance(cell, Layer):
        raise TypeError(f"a cell must be an instance of nn.RNNCellBase, but it is {cell!r}")
    return cell


class RNN(Layer):
    """Runs a cell along a sequence, and returns (outputs, final states).

    Beyond a `sequence_length` the state stands still, but as in Paddle the outputs there are not zeroed.
    """

    def __init__(self, cell: Layer, is_reverse: bool = False, time_major: bool = False) -> None:
        super().__init__()
        self.cell, self.is_reverse, self.time_major = _as_cell(cell), is_reverse, time_major

    def forward(
        self, inputs: Any, initial_states: Any = None, sequence_length: Tensor | None = None, **kwargs: Any
    ) -> tuple[Any, Any]:
        inputs = _swapped(inputs, self.time_major)
        mask = _within(sequence_length, leaves(inputs)[0])
        outputs, states = _run_cell(self.cell, inputs, initial_states, mask, self.is_reverse, **kwargs)
        return _swapped(outputs, self.time_major), states


class BiRNN(Layer):
    """A cell in each direction. The outputs are joined on the last axis, and the states are a pair."""

    def __init__(self, cell_fw: Layer, cell_bw: Layer, time_major: bool = False) -> None:
        super().__init__()
        self.cell_fw, self.cell_bw, self.time_major = _as_cell(cell_fw), _as_cell(cell_bw), time_major

    def forward(
        self, inputs: Any, initial_states: Any = None, sequence_length: Tensor | None = None, **kwargs: Any
    ) -> tuple[Any, tuple[Any, Any]]:
        given = (None, None) if initial_states is None else initial_states
        if not isinstance(given, list | tuple) or len(given) != 2:
            raise ValueError(f"initial_states must be a pair, for the two directions, but it is {given!r}")
        inputs = _swapped(inputs, self.time_major)
        mask = _within(sequence_length, leaves(inputs)[0])
        forward, forward_states = _run_cell(self.cell_fw, inputs, given[0], mask, False, **kwargs)
        backward, backward_states = _run_cell(self.cell_bw, inputs, given[1], mask, True, **kwargs)
        pairs = zip(*(leaves(_swapped(each, self.time_major)) for each in (forward, backward)), strict=True)
        return arranged([tensor.concat(pair, -1) for pair in pairs], forward), (
            forward_states,
            backward_states,
        )


class _Stacked(LayerList):
    """Layers of cells. A state is [layers * directions, batch, size], and outputs for padding are 0."""

    def __init__(
        self,
        new_cell: Callable[[int], GatedCell],
        input_size: int,
        hidden_size: int,
        num_layers: int,
        direction: str,
        time_major: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        if direction not in ("forward", "bidirect", "bidirectional"):
            raise ValueError(f"direction must be 'forward', 'bidirect' or 'bidirectional', not {direction!r}")
        if as_integer(num_layers, "num_layers") < 1:
            raise ValueError(f"num_layers must be at least 1, but it is {num_layers}")
        if not 0 <= as_number(dropout, "dropout") <= 1:
            raise ValueError(f"dropout is a probability, so it must be from 0 to 1, but it is {dropout}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.num_directions = 1 if direction == "forward" else 2
        self.time_major, self.dropout = time_major, dropout
        for level in range(num_layers):
            cells = [new_cell(input_size) for _ in range(self.num_directions)]
            self.append(
                BiRNN(cells[0], cells[1], time_major) if cells[1:] else RNN(cells[0], False, time_major)
            )
            input_size = cells[0].weight_hh.shape[1] * len(cells)
            # Paddle's second name for each parameter, such as weight_ih_l0_reverse.
            for cell, suffix in zip(cells, ("", "_reverse"), strict=False):
                for name, parameter in cell.named_parameters():
                    if name != "weight_ho":
                        self.add_parameter(f"{name}_l{level}{suffix}", parameter)
        self.flatten_parameters()

    def flatten_parameters(self) -> None:
        """Paddle joins the weights and then the biases into one parameter, which its checkpoints need."""
        named = list(self.named_parameters(include_sublayers=False))
        parts = [each for kind in ("weight", "bias") for name, each in named if name.startswith(kind)]
        # Paddle has no such parameter for a layer with projections.
        if len(parts) == len(self.parameters()):
            for each in parts:
                each.flat_weight = f"{self.full_name()}.w_0", tuple(part.name for part in parts)

    def _first_states(self, initial_states: Any) -> list[Any]:
        """A state for each cell."""
        count = self.num_layers * self.num_directions
        if initial_states is None:
            return [None] * count
        stacks = [as_variable(each, "a state") for each in leaves(initial_states)]
        if not all(each.ndim == 3 and same_size(each.meta.shape[0], count) for each in stacks):
            raise ValueError(f"each of initial_states must be [{count}, batch, size], but they are {stacks}")
        rows = [tensor.split(each, [1] * count) for each in stacks]
        return [[tensor.squeeze(each, 0) for each in state] for state in zip(*rows, strict=True)]

    def forward(
        self, inputs: Tensor, initial_states: Any = None, sequence_length: Tensor | None = None
    ) -> tuple[Variable, Any]:
        x = _swapped(as_variable(inputs), self.time_major)
        mask, first, last = _within(sequence_length, x), iter(self._first_states(initial_states)), []
        # Padding may hold anything, and a NaN there would reach the gradients of the weights.
        x = x if mask is None else _where(mask, x, 0)
        for level, layer in enumerate(self):
            x = functional.dropout(x, self.dropout, training=self.training) if level else x
            cells = zip(layer._sub_layers.values(), (False, True), strict=False)
            runs = [_run_cell(cell, x, next(first), mask, reverse) for cell, reverse in cells]
            x = tensor.concat([outputs for outputs, _ in runs], -1) if runs[1:] else runs[0][0]
            last += [leaves(states) for _, states in runs]
        states = tuple(tensor.stack(each) for each in zip(*last, strict=True))
        outputs = _swapped(x if mask is None else _where(mask, x, 0), self.time_major)
        return outputs, states if states[1:] else states[0]

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class SimpleRNN(_Stacked):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        activation: str = "tanh",
        weight_ih_attr: Attribute = None,
        weight_hh_attr: Attribute = None,
        bias_ih_attr: Attribute = None,
        bias_hh_attr: Attribute = None,
        name: str | None = None,
    ) -> None:
        def new_cell(width: int) -> GatedCell:
            attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
            return SimpleRNNCell(width, hidden_size, activation, *attrs)

        super().__init__(new_cell, input_size, hidden_size, num_layers, direction, time_major, dropout)


class LSTM(_Stacked):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: Attribute = None,
        weight_hh_attr: Attribute = None,
        bias_ih_attr: Attribute = None,
        bias_hh_attr: Attribute = None,
        proj_size: int = 0,
        name: str | None = None,
    ) -> None:
        def new_cell(width: int) -> GatedCell:
            attrs = weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr
            return LSTMCell(width, hidden_size, *attrs, proj_size)

        super().__init__(new_cell, input_size, hidden_size, num_layers, direction, time_major, dropout)


class GRU(_Stacked):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        direction: str = "forward",
        time_major: bool = False,
        dropout: float = 0.0,
        weight_ih_attr: Attribute = None,
        weight_hh_attr: Attribute = None,
        bias_ih_attr: Attribute = None,
        bias_hh_attr: Attribute = None,
        name: str | None = None,
    ) -> None:
        def new_cell(width: int) -> GatedCell:
            return GRUCell(width, hidden_size, weight_ih_attr, weight_hh_attr, bias_ih_attr, bias_hh_attr)

        super().__init__(new_cell, input_size, hidden_size, num_layers, direction, time_major, dropout)
