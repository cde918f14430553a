"""The hook by which higher code gives members to a lower class."""

import sys

import pytest

from oarlock.graph.hooks import HOOK, extend


def test_a_declared_hook_is_filled_once_and_nothing_else_is():
    class Lower:
        __neg__ = HOOK

    extend(Lower, __neg__=lambda self: "negated")
    assert -Lower() == "negated"
    for name in ("__neg__", "undeclared"):
        with pytest.raises(TypeError, match=f"Lower declares no hook '{name}'"):
            extend(Lower, **{name: print})


def test_importing_oarlock_fills_every_hook():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("oarlock.")]
    classes = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    assert "Variable" in {each.__name__ for each in classes}
    assert [(each, name) for each in classes for name, member in vars(each).items() if member is HOOK] == []
