"""The one op behind Paddle's LSTM, GRU and SimpleRNN layers."""

from typing import Any, Literal, TypeAlias

from oarlock import tensor
from oarlock.graph.builder import apply, size_of
from oarlock.graph.ops.loops import append_scan
from oarlock.graph.program import Variable
from oarlock.importing.paddle.table import imports
from oarlock.nn.functional import relu, sigmoid

Mode: TypeAlias = Literal["LSTM", "GRU", "RNN_TANH", "RNN_RELU"]


def _advance(
    mode: Mode, from_input: Variable, from_state: Variable, states: list[Variable]
) -> list[Variable]:
    if mode == "LSTM":
        admit, keep, new, show = tensor.split(from_input + from_state, 4, -1)
        cell = sigmoid(keep) * states[1] + sigmoid(admit) * tensor.tanh(new)
        return [sigmoid(show) * tensor.tanh(cell), cell]
    if mode == "GRU":
        (reset, keep, new), old = tensor.split(from_input, 3, -1), tensor.split(from_state, 3, -1)
        candidate = tensor.tanh(new + sigmoid(reset + old[0]) * old[2])
        return [(states[0] - candidate) * sigmoid(keep + old[1]) + candidate]
    return [(relu if mode == "RNN_RELU" else tensor.tanh)(from_input + from_state)]


def _run_direction(
    mode: Mode,
    x: Variable,
    first: list[Variable],
    weights: list[Variable],
    mask: list[Variable],
    reverse: bool,
) -> tuple[list[Variable], list[Variable]]:
    """Runs one layer in one direction. Where `mask` is false, the state is kept and the output is 0."""
    input_weight, state_weight, input_bias, state_bias = weights

    def step(states: list[Variable], slices: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        from_state = tensor.matmul(states[0], state_weight, transpose_y=True) + state_bias
        following = _advance(mode, slices[0], from_state, states)
        if not mask:
            return following, following[:1]
        kept = [apply("where", slices[1], *pair) for pair in zip(following, states, strict=True)]
        return kept, [tensor.masked_fill(following[0], ~slices[1], 0)]

    projected = tensor.matmul(x, input_weight, transpose_y=True) + input_bias
    return append_scan(step, first, [projected, *mask], reverse)


@imports("rnn", "rnn_")
def rnn(
    x: Variable,
    states: list[Variable],
    weights: list[Variable],
    lengths: Variable | None = None,
    dropout_state: Variable | None = None,
    *,
    mode: Mode,
    is_test: bool = False,
    is_bidirec: bool = False,
    num_layers: int = 1,
    input_size: int,
    hidden_size: int,
    dropout_prob: float = 0.0,
    seed: int = 0,
) -> list[Any]:
    """Time comes first. `weights` has two matrices for each layer and direction, and then all the biases."""
    if dropout_prob and not is_test:
        raise NotImplementedError("dropout, as in training")
    directions = 1 + is_bidirec
    if num_layers < 1 or len(weights) != 4 * num_layers * directions or len(states) != 1 + (mode == "LSTM"):
        raise ValueError(f"{len(weights)} weights and {len(states)} states do not suit its layers")
    if x.ndim != 3 or (weights[0].shape[1], weights[1].shape[1]) != (input_size, hidden_size):
        raise ValueError("its input or its weights do not have the sizes that it declares")
    matrices, biases = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    mask = []
    if lengths is not None:
        mask = [tensor.unsqueeze(tensor.unsqueeze(tensor.arange(size_of(x, 0)), 1) < lengths, 2)]
    finals = []
    for layer in range(num_layers):
        outputs = []
        for cell in range(layer * directions, (layer + 1) * directions):
            own = [*matrices[2 * cell : 2 * cell + 2], *biases[2 * cell : 2 * cell + 2]]
            last, stacked = _run_direction(
                mode, x, [each[cell] for each in states], own, mask, bool(cell % directions)
            )
            finals.append(last)
            outputs += stacked
        x = tensor.concat(outputs, 2)
    return [x, None, [tensor.stack(list(each)) for each in zip(*finals, strict=True)]]
