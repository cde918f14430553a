"""Schedulers in a checkpoint: their state, and their class and settings, which say what that state fits."""

from collections.abc import Container, Mapping
from typing import Any

from oarlock.arguments import Array
from oarlock.compat import mode
from oarlock.graph.files.values import encode, expect
from oarlock.graph.program import Program
from oarlock.saving.saved_state import restore_schedules, schedulers_of

_FIELD = "schedulers"


def _description(scheduler: object) -> dict[str, Any]:
    """The scheduler's class and settings, with those of any scheduler that it wraps, as a warm-up does."""
    built = getattr(scheduler, "_as_built", {})
    members = {name: getattr(scheduler, name, None) for name in built}
    inner = {name: _description(each) for name, each in members.items() if hasattr(each, "get_lr")}
    # The first rate follows from the settings, and may round differently on another machine.
    settings = {name: encode(each, {}) for name, each in built.items() if name != "last_lr"}
    return {
        "type": type(scheduler).__name__ + "".join(f"({each['type']})" for each in inner.values()),
        "settings": settings | {name: each["settings"] for name, each in inner.items()},
    }


def as_fields(program: Program, tensors: dict[str, Array]) -> dict[str, Any]:
    """What to add to the document of a checkpoint."""
    states, descriptions = {}, {}
    for name, scheduler in schedulers_of(program).items():
        try:
            states[name] = encode(dict(scheduler.state_dict()), tensors)
            descriptions[name] = _description(scheduler) | {"is_used": scheduler._is_used}
        except TypeError as error:
            raise TypeError(f"cannot save the state_dict of {type(scheduler).__name__}: {error}") from None
    return {"schedules": states, _FIELD: descriptions}


def descriptions_in(document: Mapping[str, Any]) -> dict[str, Any]:
    """The schedulers' descriptions in a checkpoint. Those of release 0.1.0 have none."""
    listed = expect(document.get(_FIELD, {}), dict, f"{_FIELD!r}")
    return {
        name: {field: each[field] for field in ("type", "settings", "is_used")}
        for name, each in listed.items()
    }


def differences(program: Program, descriptions: Mapping[str, Any]) -> dict[str, str]:
    """For each scheduler that the saved state does not fit, the reason.

    Paddle restores no scheduler, so a script that builds one with other settings expects those to be used.
    """
    found = {}
    for name, scheduler in schedulers_of(program).items():
        own = _description(scheduler)
        saved = descriptions.get(name, own)
        if saved["type"] != own["type"]:
            found[name] = f"{own['type']} is left as it is, since the checkpoint has {saved['type']}"
        elif mode.is_script and saved["settings"] != own["settings"]:
            found[name] = f"{own['type']} is left as it is, since the checkpoint's has other settings"
    return found


def restore(
    program: Program, states: Mapping[str, Any], descriptions: Mapping[str, Any], left_alone: Container[str]
) -> None:
    schedulers = {name: each for name, each in schedulers_of(program).items() if name not in left_alone}
    before = {name: each.state_dict() for name, each in schedulers.items()}
    restore_schedules(program, states, left_alone)
    for name, scheduler in schedulers.items():
        scheduler._is_used = descriptions.get(name, {}).get("is_used", True)
        if mode.is_script:
            scheduler._allow_catching_up(before[name])
