"""The checks on the settings of optimizers and schedulers, and the groups that override an optimizer's."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from oarlock.arguments import as_integer, as_number
from oarlock.graph.errors import suggest
from oarlock.graph.program import Variable
from oarlock.regularizer import L2Decay, WeightDecayRegularizer
from oarlock.static.backward import Variables, listed

Settings: TypeAlias = Mapping[str, Any]
Parameters: TypeAlias = Variables | Iterable[Mapping[str, Any]]
Decay: TypeAlias = float | WeightDecayRegularizer | None
Check: TypeAlias = Callable[[Any, str], Any]


def non_negative(value: Any, what: str, below: float = math.inf) -> float:
    number = float(as_number(value, what))
    if not 0 <= number < below:
        limit = "finite" if below == math.inf else f"less than {below}"
        raise ValueError(f"{what} must be at least 0 and {limit}, but it is {number}")
    return number


def positive(value: Any, what: str) -> float:
    number = as_number(value, what)
    if not 0 < number < math.inf:
        raise ValueError(f"{what} must be finite and above 0, but it is {number}")
    return number


def count(value: Any, what: str, least: int = 1) -> int:
    number = as_integer(value, what)
    if number < least:
        raise ValueError(f"{what} must be at least {least}, but it is {number}")
    return number


def choice(value: str, what: str, *allowed: str) -> str:
    if value not in allowed:
        raise ValueError(f"{what} must be one of {list(allowed)}, but it is {value!r}")
    return value


def function(value: Any, what: str) -> Any:
    if not callable(value):
        example = ", such as nn.ClipGradByGlobalNorm(1.0)" if what == "grad_clip" else ""
        raise TypeError(f"{what} must be callable{example}, but it is {value!r}")
    return value


def _flag(value: Any, what: str) -> bool:
    return bool(value)


def _hook(value: Any, what: str) -> Any:
    return None if value is None else function(value, what)


def _regularizer(value: Any, what: str) -> WeightDecayRegularizer | None:
    if isinstance(value, WeightDecayRegularizer | None):
        return value
    return L2Decay(non_negative(value, what))


# Any other setting is a number that is at least 0.
CHECKS: dict[str, Check] = {
    **dict.fromkeys(("beta1", "beta2", "rho"), functools.partial(non_negative, below=1)),
    **dict.fromkeys(("use_nesterov", "centered", "lazy_mode", "amsgrad", "always_adapt"), _flag),
    **dict.fromkeys(("grad_clip", "lr_ratio", "apply_decay_param_fun"), _hook),
    "exclude_from_weight_decay_fn": _hook,
    "multi_precision": _flag,
    "weight_decay": _regularizer,
}


def checked(settings: Settings, checks: Mapping[str, Check]) -> Settings:
    return {name: checks.get(name, non_negative)(value, name) for name, value in settings.items()}


class Groups(NamedTuple):
    """`parameters` is None for all of a program's. `settings` has those of each grouped one, by name."""

    parameters: list[Variable | str] | None
    settings: dict[str, Settings]


def as_groups(parameters: Parameters | None, defaults: Settings, checks: Mapping[str, Check]) -> Groups:
    if parameters is None:
        return Groups(None, {})
    if isinstance(parameters, Mapping):
        raise TypeError("parameters must be a list of parameters, or of groups such as {'params': [...]}")
    given: list[Any] = [parameters] if isinstance(parameters, Variable | str) else list(parameters)
    if not any(isinstance(each, Mapping) for each in given):
        return Groups(given, {})
    members: list[Variable | str] = []
    settings: dict[str, Settings] = {}
    for group in given:
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError(
                f"each group must be a dict with its parameters as 'params', but one is {group!r}"
            )
        own = {name: value for name, value in group.items() if name != "params"}
        if unknown := [name for name in own if name not in defaults]:
            raise ValueError(f"this optimizer has no setting {unknown[0]!r}{suggest(unknown[0], defaults)}")
        shared: Settings = {**defaults, **checked(own, checks)}
        for member in listed(group["params"]):
            name = member.name if isinstance(member, Variable) else member
            if settings.setdefault(name, shared) is not shared:
                raise ValueError(f"parameter {name!r} is in two groups; keep it in one")
            members.append(member)
    return Groups(members, settings)
