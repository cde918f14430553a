"""Where our optimizers hold their state in another form than Paddle's do.

| We hold | Paddle holds |
|---|---|
| the rate in float64 | the rate in the loss's dtype |
| a power of beta in float64, with no axes | that power in the dtype of its moments, with one axis |
| RMSProp's `mean_grad` only if it is centered | `mean_grad` in any case |
| what rounding took from a 16-bit parameter | a float32 master weight, after which the moments are named |
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from oarlock.arguments import Array
from oarlock.framework import get_default_dtype
from oarlock.graph.dtypes import FLOAT32, FLOAT64, FLOATS, HALVES

RATE = re.compile(r"(.*_)?learning_rate_\d+")
POWER = re.compile(r"(.*)_beta[12]_pow_acc_(\d+)")
_MEAN_SQUARE = re.compile(r"(.*)_mean_square_(\d+)")
_ACCUMULATOR = re.compile(
    r"(.*?)_(remainder|velocity|momentum|moment[12]?|moment2_max|beta[12]_pow_acc|inf_norm|mean_square"
    r"|mean_grad|_avg_squared_grad|_avg_squared_update)_(\d+)"
)
_MASTER = re.compile(r"(.*)_fp32_master_(\d+)(_.*)?")

# For each of our entries, Paddle's entries by name: first its counterpart, then any that only Paddle has.
Forms: TypeAlias = Mapping[str, Mapping[str, Array]]


def unused_means(names: Collection[str]) -> dict[str, str]:
    """For each mean square of an RMSProp that is not centered, the name of the mean that Paddle keeps too."""
    squares = filter(None, map(_MEAN_SQUARE.fullmatch, names))
    means = {each[0]: f"{each[1]}_mean_grad_{each[2]}" for each in squares}
    return {square: mean for square, mean in means.items() if mean not in names}


def as_paddle_holds(state: Mapping[Any, Any], with_masters: bool = True) -> Forms:
    """The entries of a state dict that Paddle needs in another form."""
    arrays = {name: each for name, each in state.items() if type(name) is str and type(each) is np.ndarray}
    forms = {name: {name: array} for name, array in _narrowed(arrays).items()}
    for square, mean in unused_means(arrays).items():
        forms[square] = {square: arrays[square], mean: np.zeros_like(arrays[square])}
    for name, array in arrays.items() if with_masters else ():
        found = _ACCUMULATOR.fullmatch(name)
        if found is None or f"{found[1]}_remainder_{found[3]}" not in arrays:
            continue
        parameter, master = arrays.get(found[1]), f"{found[1]}_fp32_master_{found[3]}"
        if found[2] != "remainder":
            entries = forms.get(name, {name: array})
            forms[name] = {master + key.removeprefix(found[1]): each for key, each in entries.items()}
        elif parameter is not None and parameter.dtype in HALVES and parameter.shape == array.shape:
            forms[name] = {master: np.asarray(parameter.astype(FLOAT32) + array)}
    # No entry of the user's may be overwritten.
    return {
        name: each for name, each in forms.items() if not any(key in state for key in each.keys() - {name})
    }


def _narrowed(arrays: Mapping[str, Array]) -> dict[str, Array]:
    dtypes = {each.dtype for each in arrays.values() if each.ndim and each.dtype in FLOATS}
    is_double = dtypes == {FLOAT64} if dtypes else get_default_dtype() == "float64"
    narrowed = {}
    for name, array in arrays.items():
        if array.ndim or array.dtype != FLOAT64:
            continue
        if power := POWER.fullmatch(name):
            moments = (arrays.get(f"{power[1]}_{kind}_{power[2]}") for kind in ("moment1", "moment"))
            is_wide = any(each is not None and each.dtype == FLOAT64 for each in moments)
            narrowed[name] = array.astype(FLOAT64 if is_wide else FLOAT32).reshape(1)
        elif RATE.fullmatch(name) and not is_double:
            narrowed[name] = array.astype(FLOAT32)
    return narrowed


def without_masters(state: Mapping[str, Any]) -> dict[str, Any]:
    """Paddle's master weights as remainders, and their moments under our names, where `state` has both."""
    entries = dict(state)
    # A dynamic-graph optimizer lists its master weights by their parameters' names.
    if isinstance(masters := entries.get("master_weights"), Mapping):
        del entries["master_weights"]
        entries |= {f"{name}_fp32_master_0": each for name, each in masters.items()}
    for name in list(entries):
        found = _MASTER.fullmatch(name) if isinstance(name, str) else None
        parameter = None if found is None else entries.get(found[1])
        if found is None or not isinstance(parameter, np.ndarray) or parameter.dtype not in HALVES:
            continue
        if found[3]:
            entries[found[1] + found[3]] = entries.pop(name)
        elif np.shape(entries[name]) == np.shape(parameter):
            remainder = np.asarray(entries.pop(name), FLOAT32) - np.asarray(parameter, FLOAT32)
            entries[f"{found[1]}_remainder_{found[2]}"] = np.asarray(remainder)
    return entries
