"""RNN, GRU and LSTM: one `scan` for each direction, with the inputs of all steps projected beforehand."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias

from oarlock import tensor
from oarlock.graph.builder import size_of
from oarlock.graph.ops.loops import append_scan
from oarlock.graph.program import Variable
from oarlock.nn import functional
from oarlock.onnx.ops import layers
from oarlock.onnx.ops.quantization import unless_zero
from oarlock.onnx.ops.quantized_layers import dynamic_matmul
from oarlock.onnx.table import Floats, imports

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Variable], Variable]
# From the projected input and the states to the next states, of which the first is the output.
Step: TypeAlias = Callable[[Variable, list[Variable]], list[Variable]]

# Each function, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Variable], Floats]] = {
    "relu": (functional.relu, ()),
    "tanh": (functional.tanh, ()),
    "sigmoid": (functional.sigmoid, ()),
    "softsign": (functional.softsign, ()),
    "softplus": (layers.softplus, ()),
    "leakyrelu": (functional.leaky_relu, (0.01,)),
    "thresholdedrelu": (functional.thresholded_relu, (1.0,)),
    "elu": (functional.elu, (1.0,)),
    "hardsigmoid": (functional.hardsigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: tensor.tanh(x * beta) * alpha, (1.0, 1.0)),
}
_LSTM_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")


def _activations(
    names: Sequence[str], defaults: Sequence[str], alphas: Floats, betas: Floats, direction: Direction
) -> list[list[Activation]]:
    """The activations of each direction. Only one that has an alpha or a beta consumes one from the lists."""
    count, directions = len(defaults), 2 if direction == "bidirectional" else 1
    names = names or [*defaults] * directions
    if len(names) not in (count * directions, count * 2):
        raise ValueError(f"it needs {count} activations for each direction, but has {list(names)}")
    given: tuple[Iterator[float], ...] = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise NotImplementedError(f"activation {name}")
        function, usual = _ACTIVATIONS[name.lower()]
        numbers = [next(source, default) for source, default in zip(given, usual, strict=False)]
        return lambda x: function(x, *numbers)

    return [[bound(name) for name in names[side * count : (side + 1) * count]] for side in range(directions)]


def _clipped(x: Variable, limit: float | None) -> Variable:
    return x if limit is None else tensor.clip(x, -limit, limit)


def _times(x: Variable, weights: Variable) -> Variable:
    return tensor.matmul(x, weights, transpose_y=True)


def _summed_biases(b: Variable | None) -> Variable | None:
    if b is None:
        return None
    of_input, of_state = tensor.split(b, 2, axis=1)
    return of_input + of_state


def _scan(
    step: Step, projected: Variable, states: list[Variable], lengths: Variable | None, reverse: bool
) -> list[Variable]:
    """The outputs, then the last states. Beyond its length, a sequence keeps its states and puts out 0."""

    def body(held: list[Variable], slices: list[Variable]) -> tuple[list[Variable], list[Variable]]:
        following = step(slices[0], held)
        if lengths is None:
            return following, following[:1]
        kept = [tensor.where(slices[1], new, old) for new, old in zip(following, held, strict=True)]
        return kept, [tensor.where(slices[1], following[0], 0)]

    scanned = [projected]
    if lengths is not None:
        scanned.append(tensor.arange(size_of(projected, 0))[:, None, None] < lengths[:, None])
    last, outputs = append_scan(body, states, scanned, reverse)
    if lengths is not None:
        last = [tensor.where(lengths[:, None] > 0, each, 0) for each in last]
    return [*outputs, *last]


def _run(
    steps: Sequence[Step],
    x: Variable,
    weights: tuple[Variable, Variable, Variable | None],
    lengths: Variable | None,
    initial: Sequence[Variable | None],
    *,
    direction: Direction,
    hidden_size: int | None,
    layout: bool,
    project: Callable[[int], Variable] | None = None,
) -> list[Variable]:
    """`weights` are those of the input, those of the state, and a bias for the projected input.

    `project`, given a direction's number, replaces the float matmul of the input.
    """
    w, r, bias = weights
    if {x.ndim, w.ndim, r.ndim} != {3} or not {w.shape[0], r.shape[0]} <= {len(steps), -1}:
        raise ValueError(f"{x!r}, {w!r} and {r!r} must have 3 axes, and weights for {len(steps)} directions")
    if hidden_size is not None and r.shape[2] not in (hidden_size, -1):
        raise ValueError(f"hidden_size is {hidden_size}, which is not the last size of {r!r}")
    x = tensor.swapaxes(x, 0, 1) if layout else x
    zeros = tensor.zeros([size_of(x, 1), size_of(r, 2)], x.dtype)
    results = []
    for side, step in enumerate(steps):
        projected = _times(x, w[side]) if project is None else project(side)
        projected = projected if bias is None else projected + bias[side]
        states = [zeros if each is None else each[:, side] if layout else each[side] for each in initial]
        results.append(_scan(step, projected, states, lengths, direction == "reverse" or side == 1))
    outputs, *last = zip(*results, strict=True)
    y = tensor.stack(outputs, 1)
    return [tensor.moveaxis(y, 2, 0) if layout else y, *(tensor.stack(each, int(layout)) for each in last)]


@imports("RNN")
def rnn(
    x: Variable,
    w: Variable,
    r: Variable,
    b: Variable | None = None,
    lengths: Variable | None = None,
    initial_h: Variable | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
) -> list[Variable]:
    def cell(side: int, f: Activation) -> Step:
        recurrent = r[side]
        return lambda projected, states: [f(_clipped(projected + _times(states[0], recurrent), clip))]

    chosen = _activations(activations, ["Tanh"], activation_alpha, activation_beta, direction)
    steps, weights = [cell(side, *each) for side, each in enumerate(chosen)], (w, r, _summed_biases(b))
    return _run(
        steps, x, weights, lengths, [initial_h], direction=direction, hidden_size=hidden_size, layout=layout
    )


@imports("GRU")
def gru(
    x: Variable,
    w: Variable,
    r: Variable,
    b: Variable | None = None,
    lengths: Variable | None = None,
    initial_h: Variable | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: bool = False,
    linear_before_reset: bool = False,
) -> list[Variable]:
    input_bias, state_bias = (None, None) if b is None else tensor.split(b, 2, axis=1)

    def cell(side: int, f: Activation, g: Activation) -> Step:
        recurrent = r[side]
        bias = tensor.zeros([size_of(r, 1)], r.dtype) if state_bias is None else state_bias[side]
        # Without `linear_before_reset`, the candidate's matmul needs the reset gate, so it runs separately.
        count = size_of(r, 2) * (3 if linear_before_reset else 2)
        early, early_bias, late, late_bias = recurrent[:count], bias[:count], recurrent[count:], bias[count:]

        def step(projected: Variable, states: list[Variable]) -> list[Variable]:
            (h,), given = states, tensor.split(projected, 3, axis=1)
            fed_back = tensor.split(_times(h, early) + early_bias, 3 if linear_before_reset else 2, axis=1)
            update, reset = (f(_clipped(given[gate] + fed_back[gate], clip)) for gate in (0, 1))
            recalled = reset * fed_back[2] if linear_before_reset else _times(reset * h, late) + late_bias
            return [(1 - update) * g(_clipped(given[2] + recalled, clip)) + update * h]

        return step

    chosen = _activations(activations, ["Sigmoid", "Tanh"], activation_alpha, activation_beta, direction)
    steps, weights = [cell(side, *each) for side, each in enumerate(chosen)], (w, r, input_bias)
    return _run(
        steps, x, weights, lengths, [initial_h], direction=direction, hidden_size=hidden_size, layout=layout
    )


@imports("LSTM")
def lstm(
    x: Variable,
    w: Variable,
    r: Variable,
    b: Variable | None = None,
    lengths: Variable | None = None,
    initial_h: Variable | None = None,
    initial_c: Variable | None = None,
    peepholes: Variable | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
    layout: bool = False,
) -> list[Variable]:
    chosen = _activations(activations, _LSTM_ACTIVATIONS, activation_alpha, activation_beta, direction)
    steps = [
        _lstm_step(functools.partial(_times, weights=r[side]), peepholes, side, each, clip, input_forget)
        for side, each in enumerate(chosen)
    ]
    weights, initial = (w, r, _summed_biases(b)), [initial_h, initial_c]
    return _run(
        steps, x, weights, lengths, initial, direction=direction, hidden_size=hidden_size, layout=layout
    )


def _lstm_step(
    feed_back: Callable[[Variable], Variable],
    peepholes: Variable | None,
    side: int,
    activations: Sequence[Activation],
    clip: float | None,
    input_forget: bool,
) -> Step:
    """`feed_back` multiplies the last output by the recurrent weights."""
    (f, g, h), looks = activations, None if peepholes is None else tensor.split(peepholes[side], 3)

    def step(projected: Variable, states: list[Variable]) -> list[Variable]:
        # In the order input, output, forget, candidate.
        sums = tensor.split(projected + feed_back(states[0]), 4, axis=1)

        def gate(number: int, memory: Variable) -> Variable:
            total = sums[number] if looks is None else sums[number] + looks[number] * memory
            return f(_clipped(total, clip))

        admitted = gate(0, states[1])
        kept = 1 - admitted if input_forget else gate(2, states[1])
        memory = kept * states[1] + admitted * g(_clipped(sums[3], clip))
        return [gate(1, memory) * h(memory), memory]

    return step


@imports("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm(
    x: Variable,
    w: Variable,
    r: Variable,
    b: Variable | None = None,
    lengths: Variable | None = None,
    initial_h: Variable | None = None,
    initial_c: Variable | None = None,
    peepholes: Variable | None = None,
    w_scale: Variable | None = None,
    w_zero: Variable | None = None,
    r_scale: Variable | None = None,
    r_zero: Variable | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[str, ...] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: bool = False,
) -> list[Variable]:
    """The weights have 8 bits and are transposed. The input is quantized once, and the state in each step."""

    def times(side: int, weights: Variable, scale: Variable | None, zero: Variable | None) -> Activation:
        if scale is None:
            raise ValueError("the scale of its weights is missing")
        zero = unless_zero(zero)
        own = weights[side], scale[side], None if zero is None else zero[side]
        return lambda rows: dynamic_matmul(rows, *own)

    chosen = _activations(activations, _LSTM_ACTIVATIONS, activation_alpha, activation_beta, direction)
    steps = [
        _lstm_step(times(side, r, r_scale, r_zero), peepholes, side, each, clip, input_forget)
        for side, each in enumerate(chosen)
    ]
    return _run(
        steps,
        x,
        (tensor.swapaxes(w, -1, -2), tensor.swapaxes(r, -1, -2), _summed_biases(b)),
        lengths,
        [initial_h, initial_c],
        direction=direction,
        hidden_size=hidden_size,
        layout=False,
        project=lambda side: times(side, w, w_scale, w_zero)(x),
    )
