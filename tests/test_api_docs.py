"""The generated tables of names are up to date, and the examples in the manual and the README run."""

import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
PAGE = (DOCS / "api.md").read_text(encoding="utf-8")


def test_the_tables_of_names_are_up_to_date():
    pages = runpy.run_path(str(DOCS / "generate.py"))["fresh_pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert len(pages) == 2
    assert not stale, "run python docs/generate.py"


def test_the_saving_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(
        r"```python\n(.*?)```", (DOCS / "saving.md").read_text(encoding="utf-8"), re.DOTALL
    )
    results = {}
    exec(example, results)
    assert results["predicted"].shape == (2, 1)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "model.oarlock",
        "run.oarlock-state",
    ]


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
