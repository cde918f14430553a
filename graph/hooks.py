"""The one way in which code higher up gives a member to a class below it.

Imports go one way, yet `x + y` needs the builder and `program.state_dict()` needs a scope. So the class
declares such a member, with its type, as `HOOK`, and the module that can implement it calls `extend`.
Importing `oarlock` fills every hook. `.ci/check_imports.py` refuses other assignments to imported classes.
"""

from typing import Any

HOOK: Any = object()


def extend(owner: type, **members: object) -> None:
    """Fills hooks that `owner` declares. Each is filled once, and is then an ordinary class attribute."""
    for name, member in members.items():
        if vars(owner).get(name) is not HOOK:
            raise TypeError(f"{owner.__name__} declares no hook {name!r}, or it has been filled already")
        setattr(owner, name, member)
