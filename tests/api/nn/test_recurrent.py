"""Recurrent networks with sizes that are fed, against NumPy in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import oarlock
from oarlock import nn, static

RANDOM = np.random.default_rng(0)


@pytest.fixture
def float64():
    oarlock.set_default_dtype("float64")
    yield
    oarlock.set_default_dtype("float32")


def projected_lstm(weights, side, sequence):
    """The outputs, and the last cell state."""
    to_gates, from_hidden, *biases, projection = (each for path, each in weights.items() if side in path)
    hidden, cell, outputs = np.zeros(2), np.zeros(3), np.zeros((len(sequence), 2))
    for step, x in enumerate(sequence):
        gates = (to_gates @ x + from_hidden @ hidden + sum(biases)).reshape(4, 3)
        admit, keep, _, emit = 1 / (1 + np.exp(-gates))
        cell = keep * cell + admit * np.tanh(gates[2])
        outputs[step] = hidden = emit * np.tanh(cell) @ projection
    return outputs, cell


def both_directions(weights, inputs, lengths):
    outputs, cells = np.zeros((*inputs.shape[:2], 4)), np.zeros((2, len(inputs), 3))
    for row, length in enumerate(lengths):
        outputs[row, :length, :2], cells[0, row] = projected_lstm(weights, "fw", inputs[row, :length])
        backward, cells[1, row] = projected_lstm(weights, "bw", inputs[row, :length][::-1])
        outputs[row, :length, 2:] = backward[::-1]
    return outputs, cells


def test_an_lstm_on_padded_batches_of_any_size(executor, float64):
    net = nn.LSTM(2, 3, direction="bidirect", proj_size=2)
    x, length = static.data("x", [None, None, 2], "float64"), static.data("length", [None], "int64")
    outputs, (_, cells) = net(x, sequence_length=length)
    (gradient,) = static.gradients(outputs.sum() + cells.sum(), net.weight_ih_l0_reverse)
    state = {path: each for path, each in net.state_dict().items() if "cell" in path}
    executor.run(static.default_startup_program())
    weights = dict(zip(state, executor.run(fetch_list=list(state.values())), strict=True))
    direction = RANDOM.normal(size=(12, 2))

    for steps, lengths in [(4, [4, 0, 2]), (7, [6, 7]), (0, [0, 0]), (3, [])]:
        inputs, lengths = RANDOM.normal(size=(len(lengths), steps, 2)), np.array(lengths, np.int64)
        inputs[np.arange(steps) >= lengths[:, None]] = np.nan
        *found, slope = executor.run(
            feed={"x": inputs, "length": lengths}, fetch_list=[outputs, cells, gradient]
        )
        for value, expected in zip(found, both_directions(weights, inputs, lengths), strict=True):
            assert_allclose(value, expected, atol=1e-12, strict=True)
        totals = []
        for step in (1e-6, -1e-6):
            moved = weights | {"0.cell_bw.weight_ih": weights["0.cell_bw.weight_ih"] + step * direction}
            totals.append(sum(each.sum() for each in both_directions(moved, inputs, lengths)))
        assert_allclose((slope * direction).sum(), (totals[0] - totals[1]) / 2e-6, atol=1e-7)


class RunningSum(nn.RNNCellBase):
    """Its inputs, outputs and states are nests, and its states have two dtypes."""

    @property
    def state_shape(self):
        return {"total": [2], "steps": []}

    @property
    def state_dtype(self):
        return {"total": "float64", "steps": "int64"}

    def forward(self, inputs, states, decay):
        total = states["total"] * decay + inputs[0] * inputs[1]
        return [total, states["steps"]], {"total": total, "steps": states["steps"] + 1}


def test_a_cell_of_the_users_own(executor):
    x = static.data("x", [None, None, 2], "float64")
    x.stop_gradient = False
    (totals, steps), last = nn.RNN(RunningSum(), is_reverse=True, time_major=True)((x, x), decay=0.5)
    inputs = RANDOM.normal(size=(3, 2, 2))
    fetches = [totals, steps, last["steps"], *static.gradients(last["total"], x)]
    totals, steps, count, gradient = executor.run(feed={"x": inputs}, fetch_list=fetches)
    decays = np.array([1, 0.5, 0.25]).reshape(3, 1, 1)
    assert_allclose(totals[0], (inputs**2 * decays).sum(0))
    assert (steps.tolist(), count.tolist()) == ([[2, 2], [1, 1], [0, 0]], [3, 3])
    assert_allclose(gradient, 2 * inputs * decays)


def test_a_step_has_one_product_and_dropout_comes_between_layers():
    nn.GRU(2, 3, num_layers=3, dropout=0.5)(static.data("x", [None, 1000, 2]))
    ops = static.default_main_program().global_block().ops
    assert [op.type for op in ops if op.type in ("scan", "dropout")] == ["scan", "dropout"] * 2 + ["scan"]
    bodies = [[each.type for each in op.attr("body").ops] for op in ops if op.type == "scan"]
    assert [body.count("matmul") for body in bodies] == [1, 1, 1]


def test_a_subclass_with_its_own_step_is_called():
    class Halving(nn.GRUCell):
        def forward(self, inputs, states=None):
            output, states = super().forward(inputs, states)
            return output[:, :1], states

    assert nn.RNN(Halving(2, 3))(static.data("x", [4, 5, 2]))[0].shape == [4, 5, 1]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: nn.GRU(3, 3)(x), ValueError, "input_size is 3"),
        (lambda x: nn.GRU(2, 3)(x[0]), ValueError, "batch, time and features"),
        (lambda x: nn.GRUCell(2, 3)(x), ValueError, "nn.RNN takes sequences"),
        (lambda x: nn.GRU(2, 3, direction="backward"), ValueError, "'bidirect'"),
        (lambda x: nn.GRU(2, 2)(x, x), ValueError, r"must be \[1, batch, size\]"),
        (lambda x: nn.LSTM(2, 3)(x, oarlock.zeros([1, 4, 3])), ValueError, r"\[batch, 3\] and \[batch, 3\]"),
        (lambda x: nn.LSTM(2, 3, proj_size=3), ValueError, "below hidden_size"),
        (lambda x: nn.LSTM(2, 3)(x, None, np.array([5])), ValueError, "one entry for each sequence"),
        (lambda x: nn.LSTM(2, 3)(x, None, np.ones(4)), TypeError, "vector of integers"),
        (lambda x: nn.RNN(nn.RNNCellBase())(x), NotImplementedError, "state_shape"),
    ],
)
def test_bad_arguments(build, error, message):
    x = static.data("x", [4, 5, 2])
    with pytest.raises(error, match=message):
        build(x)
