"""The list of Paddle's names that errors and the manual rely on is that of the installed Paddle."""

import runpy
from pathlib import Path

import pytest

from oarlock.compat.missing import paddle_names

pytest.importorskip("paddle")


def test_the_list_of_names_is_paddles():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate.py"))
    assert paddle_names() == generator["installed_paddle_names"](), (
        "run python docs/generate.py --from-paddle"
    )
