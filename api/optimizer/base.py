"""What all optimizers share: gradients, then clipping, then decay, then an update op for each parameter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from oarlock.compat.out_of_scope import refusing
from oarlock.executor.runtime.scope import global_scope
from oarlock.graph import builder, unique_name
from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES
from oarlock.graph.loaded import beside
from oarlock.graph.program import Operator, Parameter, Program, Variable
from oarlock.importing.paddle.optimizer_state import unused_means
from oarlock.kernels.tensor import Tensor
from oarlock.nn.clip import Pairs
from oarlock.nn.parameters import create_global_var, update_devices, update_nestings
from oarlock.optimizer.scheduler import LRScheduler
from oarlock.optimizer.settings import (
    CHECKS,
    Check,
    Decay,
    Parameters,
    Settings,
    as_groups,
    checked,
    non_negative,
)
from oarlock.saving.saved_state import LOSS_SCALING
from oarlock.saving.state_dicts import SCHEDULER, copies_for, with_suffixes_of
from oarlock.static.backward import Variables, append_backward, as_pair, minimized, program_of
from oarlock.tensor.creation import assign

__all__ = ["Optimizer"]

Rate: TypeAlias = float | LRScheduler | Variable
Clip: TypeAlias = Callable[[Pairs], Pairs] | None


class Update(NamedTuple):
    """An op of `graph.ops.optimizers`, less its parameter, gradient and rate."""

    op_type: str
    state: Sequence[Variable]
    attributes: dict[str, Any]


class Optimizer:
    """A subclass passes its own settings by keyword, and describes one parameter's update in `_update`."""

    _checks: ClassVar[Mapping[str, Check]] = CHECKS
    step = refusing("Optimizer.step")
    clear_grad = refusing("Optimizer.clear_grad")

    def __init__(
        self,
        learning_rate: Rate,
        parameters: Parameters | None = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        self._learning_rate = _as_rate(learning_rate)
        # As a setting, `learning_rate` is a group's factor on the optimizer's rate.
        common = {"learning_rate": 1.0, "weight_decay": weight_decay, "grad_clip": grad_clip}
        self._defaults = checked(common | settings, self._checks)
        self._groups = as_groups(parameters, self._defaults, self._checks)
        # The programs that this optimizer trains share its state, by name.
        self._states: dict[str, Variable] = {}
        self._programs: set[Program] = set()
        self._rate_fills: dict[Program, Operator] = {}

    def get_lr(self) -> float:
        """The rate of the next run in the current global scope."""
        rate = self._learning_rate
        if isinstance(rate, LRScheduler):
            return rate()
        held = _held(rate if isinstance(rate, Variable) else self._states.get("learning_rate"))
        if held is not None:
            return float(held.numpy().item())
        if isinstance(rate, Variable):
            raise RuntimeError(f"the learning rate is {rate!r}, which the scope does not hold; fetch it")
        return rate

    def set_lr(self, value: float) -> None:
        """Sets the rate in the current global scope, and for later runs of the startup program."""
        if not isinstance(self._learning_rate, float):
            source = "a variable" if isinstance(self._learning_rate, Variable) else "a scheduler"
            raise RuntimeError(f"set_lr cannot be used, since the learning rate comes from {source}")
        self._learning_rate = rate = non_negative(value, "the learning rate")
        for fill in self._rate_fills.values():
            fill._set_attr("value", rate)
        if (held := _held(self._states.get("learning_rate"))) is not None:
            held.set(np.array(rate, FLOAT64))

    def set_lr_scheduler(self, scheduler: LRScheduler) -> None:
        """From now on the programs that this optimizer was applied to follow `scheduler`."""
        if not isinstance(scheduler, LRScheduler):
            raise TypeError(f"the scheduler must be an optimizer.lr.LRScheduler, not {scheduler!r}")
        if isinstance(self._learning_rate, Variable):
            raise RuntimeError("a scheduler cannot be set, since the learning rate comes from a variable")
        self._learning_rate = scheduler
        for program in self._programs:
            program.schedules[self._states["learning_rate"].name] = scheduler
            program.changed()

    def state_dict(self) -> dict[str, Any]:
        """Copies of this optimizer's state in the current global scope, and its scheduler's state."""
        with global_scope().lock.reading():
            state: dict[str, Any] = {name: tensor.numpy() for name, tensor in self._tensors().items()}
        if isinstance(self._learning_rate, LRScheduler):
            state[SCHEDULER] = self._learning_rate.state_dict()
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The reverse of `state_dict`, which also takes Paddle's. A mismatch changes nothing."""
        tensors, scheduler = self._tensors(), self._learning_rate
        state_dict = with_suffixes_of(list(self._states.values()), state_dict)
        # A dynamic-graph optimizer saves no rate.
        if (rate := self._states.get("learning_rate")) is not None and rate.name not in state_dict:
            del tensors[rate.name]
        for name in tensors.keys() - state_dict.keys():
            if LOSS_SCALING.fullmatch(name):
                del tensors[name]
        expected = {*tensors, *([SCHEDULER] if isinstance(scheduler, LRScheduler) else [])}
        given = set(state_dict).difference(unused_means(tensors).values())
        given = {name for name in given if name in expected or not LOSS_SCALING.fullmatch(name)}
        if expected != given:
            raise ValueError(
                f"the state does not fit this optimizer: it lacks {sorted(expected - given)} and "
                f"has the unknown {sorted(given - expected)}. Call minimize first, under "
                "unique_name.guard() if this process has built a model before"
            )
        copies = copies_for(self._states.values(), state_dict)
        arrays = {name: np.asarray(copies[name], tensor.dtype) for name, tensor in tensors.items()}
        for name, array in arrays.items():
            if list(array.shape) != tensors[name].shape():
                raise ValueError(f"{name!r} must have shape {tensors[name].shape()}, not {list(array.shape)}")

        def write() -> None:
            if isinstance(scheduler, LRScheduler):
                scheduler.set_state_dict(state_dict[SCHEDULER])
            for name, array in arrays.items():
                tensors[name].set(array)

        global_scope().write_whole(arrays, write)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {}
        for variable in self._states.values():
            if (held := _held(variable)) is None:
                raise RuntimeError(f"the scope has no value for {variable.name!r}; run the startup program")
            tensors[variable.name] = held
        return tensors

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameters: Variables | None = None,
        no_grad_set: Variables | None = None,
    ) -> tuple[list[Operator], list[tuple[Variable, Variable]]]:
        """Returns the update ops, and each updated parameter with its gradient."""
        return minimized(self, loss, startup_program, parameters, no_grad_set)

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameters: Variables | None = None,
        no_grad_set: Variables | None = None,
        callbacks: None = None,
    ) -> list[tuple[Variable, Variable]]:
        """The first half of `minimize`: each of this optimizer's parameters with its gradient."""
        with builder.program_guard(program_of(loss), startup_program):
            chosen = self._groups.parameters if parameters is None else parameters
            return append_backward(loss, chosen, no_grad_set, callbacks)

    def apply_optimize(
        self, loss: Variable, startup_program: Program | None, params_grads: Pairs
    ) -> list[Operator]:
        """The second half of `minimize`: `apply_gradients` in the loss's program."""
        with builder.program_guard(program_of(loss), startup_program):
            return self.apply_gradients(params_grads)

    def apply_gradients(self, params_grads: Pairs) -> list[Operator]:
        """Appends the updates. A pair whose gradient is None, or whose parameter is frozen, is skipped."""
        pairs = [pair for pair in map(as_pair, params_grads) if pair is not None]
        with builder.building(role="optimize"):
            rate, devices, nestings = self._rate_variable(), update_devices(), update_nestings()
            # Every gradient is final before any parameter changes.
            directions, updates = [], []
            for parameter, gradient in self._clipped(pairs):
                with builder.building(device=devices[parameter.name], nesting=nestings[parameter.name]):
                    directions.append((parameter, self._direction(parameter, gradient)))
            for parameter, direction in directions:
                factor = self._rate_factor(parameter, self._settings(parameter))
                with builder.building(device=None if isinstance(self._learning_rate, Variable) else "cpu"):
                    own_rate = rate if factor == 1 else rate * factor
                with builder.building(device=devices[parameter.name], nesting=nestings[parameter.name]):
                    updates.append(self._append_update(parameter, direction, own_rate))
            return updates

    def _settings(self, parameter: Variable) -> Settings:
        return self._groups.settings.get(parameter.name, self._defaults)

    def _clipped(self, pairs: Pairs) -> Pairs:
        """Each group is clipped on its own."""
        groups: dict[int, list[tuple[Variable, Variable]]] = {}
        for pair in pairs:
            groups.setdefault(id(self._settings(pair[0])), []).append(pair)
        clipped: list[tuple[Variable, Variable]] = []
        for members in groups.values():
            clip = self._settings(members[0][0])["grad_clip"]
            clipped += members if clip is None else clip(members)
        return clipped

    def _direction(self, parameter: Variable, gradient: Variable) -> Variable:
        settings = self._settings(parameter)
        if (scale := settings.get("rescale_grad", 1)) != 1:
            gradient = gradient * scale
        regularizer = getattr(parameter, "regularizer", None) or self._regularizer(settings)
        term = None if regularizer is None else regularizer(parameter, gradient, builder.current_block())
        return gradient if term is None else gradient + term

    def _regularizer(self, settings: Settings) -> Any:
        return settings["weight_decay"]

    def _rate_factor(self, parameter: Variable, settings: Settings) -> float:
        own = parameter.optimize_attr["learning_rate"] if isinstance(parameter, Parameter) else 1
        return float(own * settings["learning_rate"])

    def _update(self, parameter: Variable, settings: Settings) -> Update:
        raise NotImplementedError(f"{type(self).__name__} defines no update; use one such as SGD or Adam")

    def _append_update(self, parameter: Variable, gradient: Variable, rate: Variable) -> Operator:
        settings = self._settings(parameter)
        op_type, state, attributes = self._update(parameter, settings)
        if not (settings.get("multi_precision") and parameter.dtype in HALVES):
            return builder.append_op(
                op_type, [parameter, gradient, rate, *state], attributes, [parameter, *state]
            )
        # The rounding error is kept instead of a float32 master weight, which would go stale when the
        # parameter is loaded or set.
        remainder = self._accumulator(parameter, "remainder")
        exact = parameter.astype(FLOAT32) + remainder
        inputs = [exact, gradient.astype(FLOAT32), rate, *state]
        update = builder.append_op(op_type, inputs, attributes, [exact, *state])
        assign(exact.astype(parameter.dtype), parameter)
        assign(exact - parameter.astype(FLOAT32), remainder)
        return update

    def _state(
        self, stem: str, shape: Sequence[int], value: float, dtype: Any, on_host: bool = False, of: str = ""
    ) -> Variable:
        """`of` names the parameter that it serves."""
        name = self._states[stem].name if stem in self._states else beside(of, unique_name.generate(stem))
        self._states[stem] = create_global_var(shape, value, dtype, True, on_host, name)
        return self._states[stem]

    def _accumulator(self, parameter: Variable, name: str, value: float = 0.0) -> Variable:
        # In 16 bits a small gradient's square rounds to 0, and a moment times 0.999 rounds back to itself.
        dtype = FLOAT32 if parameter.dtype in HALVES else parameter.dtype
        return self._state(f"{parameter.name}_{name}", parameter.shape, value, dtype, of=parameter.name)

    def _power(self, parameter: Variable, beta: str, settings: Settings) -> Variable:
        # In float32, 1 - 0.999 would be off by 1 part in 80,000.
        return self._state(f"{parameter.name}_{beta}_pow_acc", [], settings[beta], FLOAT64, of=parameter.name)

    def _rate_variable(self) -> Variable:
        """Unless the program computes it, it stays on the host, from where a kernel takes it by value."""
        given = self._learning_rate
        if isinstance(given, Variable):
            return builder.apply("reshape", given, shape=()).astype(FLOAT64)
        first = given() if isinstance(given, LRScheduler) else given
        rate = self._state("learning_rate", [], first, FLOAT64, on_host=True)
        program, startup = builder.default_main_program(), builder.default_startup_program()
        self._programs.add(program)
        if isinstance(given, LRScheduler):
            program.schedules[rate.name] = given
        write = startup.global_block().var(rate.name).op
        assert write is not None
        fill = write.input_variables[0].op
        assert fill is not None
        self._rate_fills[startup] = fill
        return rate


def _as_rate(rate: Any) -> Rate:
    if isinstance(rate, Variable) and (rate.dtype not in FLOATS or rate.meta.size != 1):
        raise ValueError(f"learning_rate must be a float tensor with one element, but it is {rate!r}")
    if isinstance(rate, LRScheduler | Variable):
        return rate
    if callable(rate):
        raise TypeError(
            "learning_rate must be a number, a variable or an optimizer.lr.LRScheduler; to follow a "
            "function of the step, use optimizer.lr.LambdaDecay"
        )
    return non_negative(rate, "learning_rate")


def _held(variable: Variable | None) -> Tensor | None:
    return None if variable is None else global_scope().held(variable.name)
