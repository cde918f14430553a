"""Packages that call ONNX Runtime run unedited on Oarlock, and give the same answers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import downloads

APP = Path(__file__).with_name("onnxruntime_app.py")
LABELS = {
    "rapidocr": ["The tide turns at noon", "Berth 42, north quay"],
    "magika": ["python", "csv", "json"],
    "silero-vad": [],
}


def answers(package, *runner):
    folders = [os.environ.get("PYTHONPATH"), str(downloads.onnxruntime_packages())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
    command = [sys.executable, *runner, APP, package]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("package", LABELS)
def test_a_package_gives_onnx_runtimes_answers(package):
    theirs, ours = answers(package), answers(package, "-m", "oarlock", "script", "--replace", "onnxruntime")
    assert (theirs["engine"], ours["engine"]) == ("onnxruntime", "oarlock.onnxruntime")
    assert ours["labels"] == theirs["labels"] == LABELS[package]
    assert max(theirs["scores"]) > 0.9
    np.testing.assert_allclose(ours["scores"], theirs["scores"], atol=2e-4)
    assert ours.get("positions") == theirs.get("positions") != []
