"""The endings of saved files' names, ours and Paddle's."""

import os
from pathlib import Path

MODEL_SUFFIX, CHECKPOINT_SUFFIX, ONNX_SUFFIX = ".oarlock", ".oarlock-state", ".onnx"
OWN_SUFFIXES = (MODEL_SUFFIX, CHECKPOINT_SUFFIX)
# Paddle's inference model is a program and a file of parameters.
PROGRAM_SUFFIXES, PARAMETERS_SUFFIX = (".pdmodel", ".json"), ".pdiparams"
MODEL_SUFFIXES = (MODEL_SUFFIX, ONNX_SUFFIX, *PROGRAM_SUFFIXES)
# Paddle's checkpoint is a pair of pickles.
PAIR_SUFFIXES = WEIGHTS_SUFFIX, OPTIMIZER_SUFFIX = (".pdparams", ".pdopt")
# What Paddle and its model suites call their other pickles.
_OTHER_PICKLES = (".pdparam", ".pdtensor", ".pdscaler", ".pdattr", ".pdema", ".pdstate", ".pdstates")
_PADDLES_SUFFIXES = (*PAIR_SUFFIXES, *_OTHER_PICKLES, ".pdmodel", PARAMETERS_SUFFIX)


def has_paddles_suffix(path: Path) -> bool:
    """Also before another suffix, as in `net.pdparams.tmp`, and at the other end of a link."""
    suffixes = (*path.suffixes, *Path(os.path.realpath(path)).suffixes)
    return path.suffix not in OWN_SUFFIXES and any(each.lower() in _PADDLES_SUFFIXES for each in suffixes)
