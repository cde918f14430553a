"""What Paddle 3.3.1 prints for each script in samples/paddle_scripts, and how to compare it."""

import os
import re
import subprocess
import sys

import numpy as np

from support import ROOT

SCRIPTS = ROOT / "samples" / "paddle_scripts"
# Each with the value of FLAGS_enable_pir_api under which Paddle runs it.
PADDLE_PRINTS = {
    "click_through": (
        "0",
        """
        epoch 0: cost 0.558706, auc 0.686608
        epoch 1: cost 0.426333, auc 0.840127
        epoch 2: cost 0.380608, auc 0.885481
        """,
    ),
    "digits_classifier": (
        "0",
        """
        epoch 0: loss 1.532801, test loss 1.007047, accuracy 0.7576
        epoch 1: loss 0.383251, test loss 0.697807, accuracy 0.7980
        epoch 2: loss 0.276056, test loss 0.496386, accuracy 0.8384
        """,
    ),
    "fine_tune": (
        "1",
        """
        loaded backbone_bias backbone_weight
        step 10: loss 0.875743, accuracy 0.4377
        step 20: loss 0.270696, accuracy 0.8850
        step 30: loss 0.110613, accuracy 0.9565
        step 40: loss 0.066597, accuracy 0.9734
        """,
    ),
    "physics_informed": (
        "1",
        """
        step 0: residual 56.986952, largest error 1.092484
        step 100: residual 0.052025, largest error 0.005489
        step 200: residual 0.004301, largest error 0.000991
        step 300: residual 0.000328, largest error 0.000150
        step 400: residual 0.000234, largest error 0.000109
        """,
    ),
    "predictor": (
        "1",
        """
        digit 0, with probability 0.999992
        digit 1, with probability 0.999307
        digit 2, with probability 0.982731
        digit 3, with probability 0.999890
        digit 4, with probability 0.999634
        """,
    ),
    "pretrain": (
        "1",
        """
        loss 0.021501
        """,
    ),
}
_NUMBER = r"-?\d+\.\d+"


def printed_by(name, folder, runner=(), **environment):
    command = [sys.executable, *runner, SCRIPTS / f"{name}.py"]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_same_report(printed, expected):
    """The words are the same, and the numbers as near as float32 training leaves them."""
    assert re.sub(_NUMBER, "#", printed).split() == re.sub(_NUMBER, "#", expected).split()
    ours, theirs = (np.array(re.findall(_NUMBER, text), float) for text in (printed, expected))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
