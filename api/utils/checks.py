"""What a script checks before it starts: the installation, the version, and optional modules."""

import importlib
import re
from types import ModuleType

import numpy as np

from oarlock import static, version
from oarlock.graph import unique_name
from oarlock.graph.places import CPUPlace, Place
from oarlock.nn.initializer import Constant
from oarlock.optimizer import SGD

__all__ = ["require_version", "run_check", "try_import"]


def run_check() -> None:
    """Compiles and runs a training step on the CPU and on each usable GPU, and checks its result."""
    places: list[Place] = [CPUPlace(), *static.cuda_places()]
    for place in places:
        # The gradient of a sum of squares is twice the weight, so this rate halves it.
        if not np.array_equal(weight := _after_one_step(place, start=3.0, rate=0.25), [1.5] * 4):
            raise RuntimeError(f"a training step on {place} gave {weight}, where each value should be 1.5")
        print(f"Oarlock works on {place}.")


def _after_one_step(place: Place, start: float, rate: float) -> list[float]:
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), static.scope_guard(static.Scope()), unique_name.guard():
        weight = static.create_parameter([4], "float32", default_initializer=Constant(start))
        SGD(rate).minimize((weight * weight).sum())
        executor = static.Executor(place)
        executor.run(startup)
        return list(executor.run(main, fetch_list=[weight])[0])


def _numbers(text: str) -> list[int]:
    if not isinstance(text, str):
        raise TypeError(f"a version must be a string such as '2.4.0', not {text!r}")
    if not re.fullmatch(r"\d+(\.\d+){0,3}", text):
        raise ValueError(f"a version must be up to four numbers, as in '2.4.0', not {text!r}")
    return [*map(int, text.split(".")), 0, 0, 0][:4]


def require_version(min_version: str, max_version: str | None = None) -> None:
    """Raises unless the release of Paddle that Oarlock follows is within the bounds."""
    ours = _numbers(version.full_version)
    if ours < _numbers(min_version) or (max_version is not None and ours > _numbers(max_version)):
        wanted = f"{min_version} or later" if max_version is None else f"{min_version} to {max_version}"
        raise RuntimeError(f"Paddle {wanted} is required, but Oarlock follows {version.full_version}")


def try_import(module_name: str, err_msg: str | None = None) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ImportError(err_msg or f"{module_name} is needed; install it with pip") from error
