"""The rules of this folder."""

import re

from support import ROOT

MODULES = sorted((ROOT / "tests").rglob("*.py"))


def test_no_module_imports_a_test_module():
    """Shared code belongs in `support`. A pattern also finds the imports in scripts for child processes."""
    names = "|".join(path.stem for path in MODULES if path.stem.startswith("test_"))
    importing = re.compile(rf"\b(?:from|import) (?:[\w.]+\.)?(?:{names})\b")
    assert [path.name for path in MODULES if importing.search(path.read_text(encoding="utf-8"))] == []
