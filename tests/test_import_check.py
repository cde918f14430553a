"""`.ci/check_imports.py`, on small made-up checkouts."""

import runpy
import shutil

import pytest

from support import ROOT


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The violations in a checkout of these files, each folder of which is made a package."""
    monkeypatch.syspath_prepend(ROOT / ".ci")
    violations = runpy.run_path(str(ROOT / ".ci" / "check_imports.py"))["violations"]
    shutil.copy(ROOT / "pyproject.toml", tmp_path)

    def run(files):
        for name, text in {"api/public.py": "", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            for folder in (tmp_path / name).relative_to(tmp_path).parents[:-1]:
                (tmp_path / folder / "__init__.py").touch()
        return [each.replace("\\", "/") for each in violations(tmp_path)]

    return run


def test_what_goes_one_way_passes(check):
    files = {
        "graph/program.py": "class Program: ...\nProgram.count = 0",
        "graph/ops/__init__.py": "from oarlock.graph.ops import add",
        "graph/ops/add.py": "import numpy\nfrom oarlock.graph.program import Program",
        "kernels/backend.py": "import importlib\nimportlib.import_module('oarlock.kernels.cpu')",
        "kernels/cpu/jit.py": "from oarlock.graph import ops",
        "kernels/cpu/loops.py": "from oarlock.kernels.cpu import jit",
        "api/flags.py": "from oarlock.graph.program import FLAGS, Program\nFLAGS.on = Program().seed = 1",
        "tests/test_a.py": "from support import test_clone",
    }
    assert check(files) == []


@pytest.mark.parametrize(
    "statement",
    [
        "import oarlock.graph.a",
        "from oarlock.graph import a",
        "def late():\n    from oarlock.graph.a import name",
        "if TYPE_CHECKING:\n    from oarlock.graph.a import Name",
        "importlib.import_module('oarlock.graph.a')",
    ],
)
def test_every_kind_of_import_closes_a_cycle(check, statement):
    assert check({"graph/a.py": "import oarlock.graph.b", "graph/b.py": statement}) == [
        "import cycle in oarlock.graph: a.py -> b.py -> a.py\n"
        "  graph/a.py:1 imports oarlock.graph.b\n"
        f"  graph/b.py:{len(statement.splitlines())} imports oarlock.graph.a"
    ]


@pytest.mark.parametrize(
    ("folder", "package"), [("api", "oarlock"), ("kernels/cpu/library", "oarlock.kernels.cpu.library")]
)
def test_folders_form_a_cycle_even_if_their_modules_do_not(check, folder, package):
    files = {
        f"{folder}/one/high.py": f"import {package}.two.low",
        f"{folder}/two/high.py": f"import {package}.one.low",
        f"{folder}/one/low.py": "",
        f"{folder}/two/low.py": "",
    }
    (found,) = check(files)
    assert found.startswith(f"import cycle in {package}: one -> two -> one\n")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("graph/a.py", "from . import b", "is relative"),
        ("executor/a.py", "import graph.program", "a folder of the checkout"),
        ("graph/a.py", "from oarlock.kernels import cpu as x", "belongs to kernels, a layer above it"),
        ("executor/a.py", "from oarlock import nn", "belongs to api, a layer above it"),
        ("executor/a.py", "from oarlock.kernels.cpu.jit import load", "belongs to the cpu back end"),
        ("kernels/gpu/a.py", "from oarlock.kernels import cpu", "belongs to the cpu back end"),
        ("api/a.py", "from x import Program\nProgram.seed = None", "the imported class Program"),
        ("api/a.py", "from x import Program\nif True: x, Program.seed = 1, 2", "the imported class Program"),
        ("api/a.py", "from x import Program as _Its\nsetattr(_Its, name, 1)", "the imported class _Its"),
        ("api/a.py", "import x.y\nx.y.CPUPlace.methods['a'] = 1", "the imported class CPUPlace"),
        ("tests/api/test_b.py", "from graph.test_a import helper", "it imports test_a"),
        ("tests/support/models.py", "import test_a", "it imports test_a"),
    ],
)
def test_a_violation_is_reported_with_its_line(check, name, text, message):
    found = check({"kernels/cpu/jit.py": "", "tests/graph/test_a.py": "", name: text})[0]
    assert found.startswith(f"{name}:{len(text.splitlines())}: ")
    assert message in found
