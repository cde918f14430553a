"""Schedulers whose rate falls and rises."""

import math
from collections.abc import Callable

from oarlock.optimizer.scheduler import LRScheduler
from oarlock.optimizer.settings import choice, count, function, non_negative, positive


def _cosine(start: float, end: float, done: float) -> float:
    """Half a wave, from `start` where `done` is 0 to `end` where it is 1."""
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


class CosineAnnealingDecay(LRScheduler):
    """Falls to `eta_min` in `T_max` epochs, and then rises again."""

    def __init__(
        self,
        learning_rate: float,
        T_max: int,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_max, self.eta_min = count(T_max, "T_max"), non_negative(eta_min, "eta_min")
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return _cosine(self.base_lr, self.eta_min, self.last_epoch / self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Falls towards `eta_min` for `T_0` epochs and starts again, each time for `T_mult` times as long."""

    def __init__(
        self,
        learning_rate: float,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_0, self.T_mult = count(T_0, "T_0"), count(T_mult, "T_mult")
        self.eta_min = non_negative(eta_min, "eta_min")
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        elapsed, period = non_negative(self.last_epoch, "the epoch"), self.T_0
        while self.T_mult > 1 and elapsed >= period:
            elapsed, period = elapsed - period, period * self.T_mult
        return _cosine(self.base_lr, self.eta_min, elapsed % period / period)


class OneCycleLR(LRScheduler):
    """Rises to `max_learning_rate` for `phase_pct` of the steps, then falls to `end_learning_rate`.

    With `three_phase` it first falls back to where it began, as quickly as it rose.
    """

    def __init__(
        self,
        max_learning_rate: float,
        total_steps: int,
        divide_factor: float = 25.0,
        end_learning_rate: float = 0.0001,
        phase_pct: float = 0.3,
        anneal_strategy: str = "cos",
        three_phase: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.total_steps = count(total_steps, "total_steps")
        self.anneal_strategy = choice(anneal_strategy, "anneal_strategy", "cos", "linear")
        peak = non_negative(max_learning_rate, "max_learning_rate")
        first = peak / positive(divide_factor, "divide_factor")
        if non_negative(phase_pct, "phase_pct", below=0.5 if three_phase else math.inf) > 1:
            raise ValueError(f"phase_pct must be at most 1, but it is {phase_pct}")
        rise = phase_pct * self.total_steps - 1
        # The step at which each phase ends, and the rate there.
        self._ends = [(rise, peak), *([(2 * rise, first)] if three_phase else [])]
        self._ends.append((self.total_steps - 1, non_negative(end_learning_rate, "end_learning_rate")))
        super().__init__(first, last_epoch, verbose)

    def get_lr(self) -> float:
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR is at step {self.last_epoch}, past its {self.total_steps} total_steps"
            )
        start, rate = 0.0, self.base_lr
        for end, target in self._ends:
            if self.last_epoch < end:
                done: float = (self.last_epoch - start) / (end - start)
                is_linear = self.anneal_strategy == "linear"
                return rate + (target - rate) * done if is_linear else _cosine(rate, target, done)
            start, rate = end, target
        return rate


class CyclicLR(LRScheduler):
    """Goes up and down in lines. `mode`, or else `scale_fn`, scales the height of each cycle or step."""

    def __init__(
        self,
        base_learning_rate: float,
        max_learning_rate: float,
        step_size_up: int,
        step_size_down: int | None = None,
        mode: str = "triangular",
        exp_gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.max_lr = non_negative(max_learning_rate, "max_learning_rate")
        self.step_size_up = count(step_size_up, "step_size_up")
        self.step_size_down = count(
            step_size_up if step_size_down is None else step_size_down, "step_size_down"
        )
        self.scale_fn = None if scale_fn is None else function(scale_fn, "scale_fn")
        self.mode = mode if scale_fn else choice(mode, "mode", "triangular", "triangular2", "exp_range")
        self.scale_mode = choice(scale_mode, "scale_mode", "cycle", "iterations")
        self.gamma = non_negative(exp_gamma, "exp_gamma")
        super().__init__(base_learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        length = self.step_size_up + self.step_size_down
        finished, elapsed = divmod(self.last_epoch, length)
        height: float = min(elapsed / self.step_size_up, (length - elapsed) / self.step_size_down)
        if self.scale_fn is not None:
            height *= float(self.scale_fn(finished + 1 if self.scale_mode == "cycle" else self.last_epoch))
        elif self.mode != "triangular":
            height *= 0.5**finished if self.mode == "triangular2" else self.gamma**self.last_epoch
        return self.base_lr + (self.max_lr - self.base_lr) * height
