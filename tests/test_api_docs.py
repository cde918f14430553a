"""docs/api.md tells the truth about the public names, and its example and the README's run."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import oarlock

PAGE = (Path(__file__).parent.parent / "docs" / "api.md").read_text(encoding="utf-8")


def exported(module, path="oarlock"):
    names = {path: set(module.__all__)}
    for name in module.__all__:
        if inspect.ismodule(member := getattr(module, name)):
            names |= exported(member, f"{path}.{name}")
    return names


def test_the_table_lists_exactly_the_exported_names():
    documented = defaultdict(set)
    for modules, names in re.findall(r"^\| (`oarlock.*?) \|.*?\| (.*) \|$", PAGE, re.MULTILINE):
        for module in modules.replace("`", "").split():
            documented[module].update(names.replace("`", "").split())
    assert dict(documented) == exported(oarlock)


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    results = {}
    exec(example, results)
    assert results["value"] > 0
    assert results["gradient"].shape == (8, 16)


def test_the_readme_example_learns_and_prints_its_plan(capsys):
    readme = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    results = {}
    exec(example, results)
    assert results["value"] < 0.1
    assert "segment on gpu:0" in capsys.readouterr().out
