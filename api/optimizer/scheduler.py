"""What all learning-rate schedulers share: stepping, and a state that can be saved as JSON."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from oarlock.arguments import as_number
from oarlock.optimizer.settings import non_negative


@dataclass
class _CatchUp:
    """Paddle restores no scheduler, so a script that resumes may step its own up to the checkpoint's epoch.

    If it makes more steps before its first run than training would have, they count from the state that the
    scheduler had before the load, as they do under Paddle, and not on top of the restored one.
    """

    before_load: dict[str, Any]
    usual_steps: int
    steps: int = 0


class LRScheduler:
    """A subclass sets its attributes, calls `__init__`, and gives the rate for `last_epoch` in `get_lr`.

    Each run of a program takes the scheduler's current rate. Only `step` changes that.
    """

    # Whether a run has taken the rate of this epoch. If so, training would step once before its next run.
    _is_used = False
    _catch_up: _CatchUp | None = None

    def __init__(self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False) -> None:
        self.base_lr = self.last_lr = non_negative(learning_rate, "learning_rate")
        self.last_epoch: Any = as_number(last_epoch, "last_epoch")
        self.verbose = verbose
        self._begin()
        self._as_built = self._attributes()

    def _begin(self) -> None:
        self.step()

    def __call__(self) -> float:
        return self.last_lr

    def _rate_for_run(self) -> float:
        self._is_used, self._catch_up = True, None
        return self()

    def _allow_catching_up(self, before_load: dict[str, Any]) -> None:
        self._catch_up = _CatchUp(before_load, usual_steps=int(self._is_used))

    def get_lr(self) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def step(self, epoch: float | None = None) -> None:
        """Moves on by one epoch, or to `epoch`. An epoch is whatever lies between two calls."""
        self._is_used = False
        if epoch is not None:
            self._catch_up = None
        elif (catch_up := self._catch_up) is not None:
            catch_up.steps += 1
            if catch_up.steps > catch_up.usual_steps:
                self.set_state_dict(catch_up.before_load)
                for _ in range(catch_up.usual_steps):
                    LRScheduler.step(self)
        self.last_epoch = self.last_epoch + 1 if epoch is None else as_number(epoch, "epoch")
        self._set_rate(self.get_lr())

    def _set_rate(self, rate: Any) -> None:
        self.last_lr = rate if type(rate) is float else float(as_number(rate, "what get_lr returns"))
        if self.verbose:
            print(f"{type(self).__name__}: the learning rate of epoch {self.last_epoch} is {self.last_lr}")

    def state_keys(self) -> None:
        """Sets `keys` to the names of the attributes that every state has."""
        self.keys = ["last_epoch", "last_lr"]

    def state_dict(self) -> dict[str, Any]:
        """The attributes in `keys`, and any other plain data that has changed since `__init__`.

        So a subclass's counters are saved unasked, while its settings are those of the resuming script.
        """
        self.state_keys()
        as_built = getattr(self, "_as_built", {})
        changed = {
            name: value
            for name, value in self._attributes().items()
            if name not in as_built or as_built[name] != value
        }
        return {name: _plain(getattr(self, name)) for name in self.keys if hasattr(self, name)} | changed

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.state_keys()
        what = f"the state of {type(self).__name__}"
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"{what} must be a dict, not {type(state_dict).__name__}")
        if missing := [name for name in self.keys if hasattr(self, name) and name not in state_dict]:
            raise ValueError(f"{what} lacks {missing}; was it saved from another kind of scheduler?")
        for name, value in state_dict.items():
            held = getattr(self, name, None)
            if name in ("last_epoch", "last_lr"):
                as_number(value, f"{name} in {what}")
            elif callable(held) and not isinstance(held, LRScheduler):
                raise ValueError(f"{what} cannot set {name!r}, which is a function")
        self._catch_up = None
        wanted, now = {**getattr(self, "_as_built", {}), **state_dict}, self._attributes()
        vars(self).update(
            {
                name: _restored(getattr(self, name, None), value)
                for name, value in wanted.items()
                if name in state_dict or now.get(name, value) != value
            }
        )

    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.set_state_dict(state_dict)

    def _attributes(self) -> dict[str, Any]:
        found = {}
        for name, value in vars(self).items():
            if name not in ("_as_built", "keys", "verbose", "_is_used", "_catch_up"):
                with contextlib.suppress(TypeError):
                    found[name] = _plain(value)
        return found


def _plain(value: Any) -> Any:
    """A copy that JSON can hold."""
    if isinstance(value, LRScheduler):
        return value.state_dict()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, int | float | str | None):
        return value
    raise TypeError(f"a scheduler's state must be numbers, strings, lists and dicts, but it has {value!r}")


def _restored(held: Any, saved: Any) -> Any:
    """The reverse of `_plain`, with the types that `held` has."""
    if isinstance(held, LRScheduler):
        held.set_state_dict(saved)
        return held
    if isinstance(held, np.ndarray):
        return np.array(saved, held.dtype)
    if isinstance(held, np.generic) and type(saved) is type(held.item()):
        return type(held)(saved)
    if isinstance(saved, list):
        known = dict(enumerate(held)) if isinstance(held, list | tuple) else {}
        items = [_restored(known.get(index), each) for index, each in enumerate(saved)]
        return tuple(items) if isinstance(held, tuple) else items
    if isinstance(saved, dict):
        named = held if isinstance(held, dict) else {}
        return {key: _restored(named.get(key), each) for key, each in saved.items()}
    return saved
