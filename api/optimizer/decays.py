"""Schedulers whose rate falls, or moves steadily from one value to another."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from oarlock.arguments import as_number
from oarlock.optimizer.scheduler import LRScheduler
from oarlock.optimizer.settings import choice, count, function, non_negative, positive


def _ascending(values: Sequence[float], what: str) -> list[float]:
    numbers = [as_number(value, f"each of the {what}") for value in values]
    if any(first > second for first, second in itertools.pairwise(numbers)):
        raise ValueError(f"the {what} must be in ascending order, but they are {numbers}")
    return numbers


class NoamDecay(LRScheduler):
    """Rises in a line for `warmup_steps`, then falls as the inverse root of the epoch."""

    def __init__(
        self,
        d_model: int,
        warmup_steps: int,
        learning_rate: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.d_model, self.warmup_steps = positive(d_model, "d_model"), positive(warmup_steps, "warmup_steps")
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        later = max(self.last_epoch, self.warmup_steps)
        return float(self.base_lr * self.last_epoch / (later * math.sqrt(later * self.d_model)))


class PiecewiseDecay(LRScheduler):
    """`values[i]` until epoch `boundaries[i]`, and the last value after the last boundary."""

    def __init__(
        self, boundaries: Sequence[int], values: Sequence[float], last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.boundaries = _ascending(boundaries, "boundaries")
        self.values = [non_negative(value, "each of the values") for value in values]
        if len(self.values) <= len(self.boundaries):
            raise ValueError(
                f"there must be one more value than boundaries, but there are {len(self.values)} and "
                f"{len(self.boundaries)}"
            )
        super().__init__(self.values[0], last_epoch, verbose)

    def get_lr(self) -> float:
        passed = bisect.bisect_right(self.boundaries, self.last_epoch)
        return self.values[passed if passed < len(self.boundaries) else -1]


class _WithGamma(LRScheduler):
    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = non_negative(gamma, "gamma")
        super().__init__(learning_rate, last_epoch, verbose)


class NaturalExpDecay(_WithGamma):
    def get_lr(self) -> float:
        return self.base_lr * math.exp(-self.gamma * self.last_epoch)


class InverseTimeDecay(_WithGamma):
    def get_lr(self) -> float:
        return float(self.base_lr / (1 + self.gamma * self.last_epoch))


class ExponentialDecay(_WithGamma):
    def get_lr(self) -> float:
        return self.base_lr * math.pow(self.gamma, self.last_epoch)


class MultiStepDecay(_WithGamma):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self,
        learning_rate: float,
        milestones: Sequence[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.milestones = _ascending(milestones, "milestones")
        super().__init__(learning_rate, gamma, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** bisect.bisect_right(self.milestones, self.last_epoch)


class StepDecay(_WithGamma):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(
        self,
        learning_rate: float,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.step_size = count(step_size, "step_size")
        super().__init__(learning_rate, gamma, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * math.pow(self.gamma, self.last_epoch // self.step_size)


class PolynomialDecay(LRScheduler):
    """Reaches `end_lr` after `decay_steps`. With `cycle` it then aims for the next multiple of that."""

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.decay_steps, self.end_lr = count(decay_steps, "decay_steps"), non_negative(end_lr, "end_lr")
        self.power, self.cycle = positive(power, "power"), bool(cycle)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        cycles = max(math.ceil(self.last_epoch / self.decay_steps), 1) if self.cycle else 1
        left = max(1 - self.last_epoch / (cycles * self.decay_steps), 0)
        return self.end_lr + (self.base_lr - self.end_lr) * math.pow(left, self.power)


class LinearLR(LRScheduler):
    """The rate times a factor that goes from `start_factor` to `end_factor` in `total_steps`."""

    def __init__(
        self,
        learning_rate: float,
        total_steps: int,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.total_steps = positive(total_steps, "total_steps")
        self.start_factor = non_negative(start_factor, "start_factor")
        self.end_factor = non_negative(end_factor, "end_factor")
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        done: float = min(self.last_epoch / self.total_steps, 1)
        return self.base_lr * (self.start_factor * (1 - done) + self.end_factor * done)


class LinearWarmup(LRScheduler):
    """Goes from `start_lr` towards `end_lr` for `warmup_steps`. Then `learning_rate` takes over."""

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if isinstance(learning_rate, ReduceOnPlateau):
            raise TypeError("LinearWarmup cannot step ReduceOnPlateau, which needs a metric")
        is_nested = isinstance(learning_rate, LRScheduler)
        self.learning_rate = learning_rate if is_nested else non_negative(learning_rate, "learning_rate")
        self.warmup_steps = count(warmup_steps, "warmup_steps")
        self.start_lr, self.end_lr = non_negative(start_lr, "start_lr"), non_negative(end_lr, "end_lr")
        super().__init__(start_lr, last_epoch, verbose)

    def get_lr(self) -> float:
        if self.last_epoch < self.warmup_steps:
            return float(self.start_lr + (self.end_lr - self.start_lr) * self.last_epoch / self.warmup_steps)
        if not isinstance(self.learning_rate, LRScheduler):
            return self.learning_rate
        self.learning_rate.step(self.last_epoch - self.warmup_steps)
        return self.learning_rate()


class LambdaDecay(LRScheduler):
    """The rate times `lr_lambda(epoch)`."""

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.lr_lambda = function(lr_lambda, "lr_lambda")
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * float(self.lr_lambda(self.last_epoch))


class MultiplicativeDecay(LambdaDecay):
    """Each epoch's rate is the one before it times `lr_lambda(epoch)`."""

    # The product of the factors so far, and how many it has. Without it a run of n steps would cost n².
    _product, _factors = 1.0, 0

    def get_lr(self) -> float:
        if self._factors > self.last_epoch or not self._factors:
            self._product, self._factors = 1.0, 0
        while self._factors + 1 <= self.last_epoch:
            self._product *= float(self.lr_lambda(self._factors + 1))
            self._factors += 1
        return self.base_lr * self._product


class ReduceOnPlateau(LRScheduler):
    """Multiplies the rate by `factor` when the metric has not improved for more than `patience` epochs."""

    def __init__(
        self,
        learning_rate: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        epsilon: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        self.mode = choice(str(mode).lower(), "mode", "min", "max")
        self.threshold_mode = choice(str(threshold_mode).lower(), "threshold_mode", "rel", "abs")
        self.factor = non_negative(factor, "factor", below=1)
        self.patience, self.cooldown = count(patience, "patience", 0), count(cooldown, "cooldown", 0)
        self.threshold = non_negative(threshold, "threshold")
        self.min_lr, self.epsilon = non_negative(min_lr, "min_lr"), non_negative(epsilon, "epsilon")
        self.best: float | None = None
        self.cooldown_counter = self.num_bad_epochs = 0
        super().__init__(learning_rate, 0, verbose)

    def _begin(self) -> None:
        """There is no metric yet."""

    def get_lr(self) -> float:
        return self.last_lr

    def state_keys(self) -> None:
        self.keys = ["cooldown_counter", "best", "num_bad_epochs", "last_epoch", "last_lr"]

    def step(self, metrics: Any, epoch: float | None = None) -> None:  # type: ignore[override]
        """`metrics` is a number or a fetched array of one. One that is not finite is never an improvement."""
        metric = float(as_number(metrics, "the metric"))
        self.last_epoch = self.last_epoch + 1 if epoch is None else as_number(epoch, "epoch")
        if self.cooldown_counter:
            self.cooldown_counter -= 1
        elif self._improves(metric):
            self.best, self.num_bad_epochs = metric, 0
        elif self.num_bad_epochs < self.patience:
            self.num_bad_epochs += 1
        else:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            lower = max(self.last_lr * self.factor, self.min_lr)
            if self.last_lr - lower > self.epsilon:
                self._set_rate(lower)

    def _improves(self, metric: float) -> bool:
        if self.best is None or not math.isfinite(metric):
            return math.isfinite(metric)
        margin = self.threshold * (abs(self.best) if self.threshold_mode == "rel" else 1)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin
