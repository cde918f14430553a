"""Paddle prints for the sample scripts what tests/api/scripts/test_paddle_scripts.py requires of Oarlock."""

import importlib.util

import numpy as np
import pytest

import oarlock
from support.script_outputs import PADDLE_PRINTS, SCRIPTS, assert_same_report, printed_by

pytestmark = pytest.mark.skipif(importlib.util.find_spec("paddle") is None, reason="needs Paddle")


@pytest.mark.parametrize("name", sorted(PADDLE_PRINTS.keys() - {"pretrain"}))
def test_paddle_prints_what_is_recorded(name, tmp_path):
    mode, recorded = PADDLE_PRINTS[name]
    assert_same_report(printed_by(name, tmp_path, FLAGS_enable_pir_api=mode), recorded)


def test_the_samples_weights_are_what_paddle_writes_for_pretrain(tmp_path):
    mode, recorded = PADDLE_PRINTS["pretrain"]
    assert_same_report(printed_by("pretrain", tmp_path, FLAGS_enable_pir_api=mode), recorded)
    kept, fresh = (oarlock.load(folder / "pretrained.pdparams") for folder in (SCRIPTS, tmp_path / "output"))
    assert kept.keys() == fresh.keys()
    for name, weights in kept.items():
        np.testing.assert_allclose(weights, fresh[name], atol=1e-2)
