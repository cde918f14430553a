"""Paddle prints for the sample scripts what tests/test_paddle_scripts.py requires of Oarlock."""

import importlib.util

import pytest

from script_outputs import PADDLE_PRINTS, assert_same_report, printed_by

pytestmark = pytest.mark.skipif(importlib.util.find_spec("paddle") is None, reason="needs Paddle")


# Two of the others run the net of pretrain.py, from the file that it wrote under Paddle.
@pytest.mark.parametrize("name", sorted(PADDLE_PRINTS.keys() - {"pretrain"}))
def test_paddle_prints_what_is_recorded(name, tmp_path):
    mode, recorded = PADDLE_PRINTS[name]
    assert_same_report(printed_by(name, tmp_path, FLAGS_enable_pir_api=mode), recorded)
