"""Running the node tests of the installed onnx package, and the manual's page of their outcomes."""

import functools
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from oarlock.importing.problems import UnsupportedModelError
from oarlock.onnx import backend
from support import ROOT

PAGE = ROOT / "docs" / "reference" / "onnx-tests.md"
_INTRODUCTION = """\
# The ONNX standard's tests

`python docs/list_onnx.py` writes this page, and `tests/api/onnx/test_onnx_nodes.py` checks it. The cases run
through the [Backend interface](../models.md#onnx), and dtypes, shapes and values are compared.
"""
PASSED = "passed"
# Cases that run, but are not counted as passed, since they are judged in another way.
RANDOM = "Random: dtypes, shapes and the distribution are checked"
UNREACHABLE = (
    "The graph as written rounds the expected value away; equal to the package's own evaluator, "
    "which fails too"
)
ROUNDED = "The expected values have larger rounding errors than ours; within twice the tolerance"
# A dropout whose ratio is 0 draws nothing.
_APART = {
    r"test_(bernoulli|training_dropout(?!_zero_ratio))": RANDOM,
    r"test_logsoftmax_small_log_probability_float(32|64)_.*_expanded(_ver18)?$": UNREACHABLE,
    # A float32 transform that gives 2e-7 for 0.
    r"test_dft_inverse(_opset19)?$": ROUNDED,
}
_DRAWS = 200


@functools.cache
def all_cases():
    """The package computes them, which takes seconds."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def _arrays(values):
    """A sequence stays a list, and an empty optional None."""
    return [_array(each) for each in values]


def _array(value):
    if isinstance(value, list):
        return _arrays(value)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def _layout(value):
    if isinstance(value, list | tuple):
        return [_layout(each) for each in value]
    return None if value is None else f"{value.dtype}{value.shape}"


def outcome(case, place, mode):
    """PASSED, one of the three ways to be judged apart, or the reason for its refusal. A failure raises."""
    kind = next((kind for pattern, kind in _APART.items() if re.match(pattern, case.name)), PASSED)
    slack = 2 if kind == ROUNDED else 1
    try:
        model = backend.prepare(case.model, place, mode=mode)
        for given, wanted in case.data_sets:
            inputs, expected = _arrays(given), _arrays(wanted)
            results = model.run(inputs)
            assert _layout(results) == _layout(expected), f"{_layout(results)} is not {_layout(expected)}"
            if kind == RANDOM:
                _check_distribution(case, model, inputs)
                continue
            if kind == UNREACHABLE:
                evaluated = ReferenceEvaluator(case.model).run(None, {"x": inputs[0]})
                assert not np.allclose(evaluated[0], expected[0], case.rtol, case.atol)
                expected = evaluated
            for result, each in zip(results, expected, strict=True):
                _compare(result, each, case.rtol * slack, case.atol * slack)
    except UnsupportedModelError as error:
        return "; ".join(sorted(error.missing))
    return kind


def _compare(result, expected, rtol, atol):
    if expected is None or isinstance(expected, list):
        for pair in zip(result or (), expected or (), strict=True):
            _compare(*pair, rtol, atol)
        return
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
        return
    # The package's own runner allows bfloat16 two units in the last place.
    rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
    np.testing.assert_allclose(result.astype("float64"), expected.astype("float64"), rtol, atol)


def _check_distribution(case, model, inputs):
    """Each element has one of two values, and over many runs the right one as often as it should."""
    runs = [model.run(inputs) for _ in range(_DRAWS)]
    draws = np.array([each[0] for each in runs], "float64")
    chance, value = (1 - inputs[1], inputs[0] / (1 - inputs[1])) if "dropout" in case.name else (inputs[0], 1)
    if re.fullmatch("test_bernoulli.*_expanded", case.name):
        chance = 1 - chance  # The standard's own definition asks whether a draw is greater than the input.
    np.testing.assert_allclose(draws, (draws != 0) * value, 1e-6)
    if len(runs[0]) == 2:
        np.testing.assert_array_equal([each[1] for each in runs], draws != 0)
    # Six standard deviations, at the chance that has the widest.
    assert np.abs((draws != 0).mean(0) - chance).max() < 6 * 0.5 / _DRAWS**0.5


def listing(outcomes):
    """The page's text, from each case's name and outcome."""
    groups = defaultdict(list)
    for name, each in outcomes.items():
        groups[each].append(name.removeprefix("test_"))
    passed, apart = groups.pop(PASSED), {kind: groups.pop(kind) for kind in _APART.values()}

    def table(heading, rows):
        lines = (
            f"| {what} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |" for what, names in rows
        )
        return "\n".join([f"| {heading} | Cases | Names |", "|---|---|---|", *lines])

    return (
        f"{_INTRODUCTION}\n"
        f"Of the {len(outcomes):,} node tests of onnx {onnx.__version__.rpartition('.')[0]}, "
        f"**{len(passed):,} pass** at their own tolerances, {sum(map(len, apart.values()))} run but are "
        f"judged in another way, and {sum(map(len, groups.values())):,} are refused.\n\n"
        f"{table('Judged in another way', apart.items())}\n\n{table('Refused', sorted(groups.items()))}\n"
    )


def listed_outcomes():
    """By name, for each case that the page does not count as passed."""
    rows = re.findall(r"(?m)^\| (.*) \| \d+ \| (.*) \|$", PAGE.read_text(encoding="utf-8"))
    return {f"test_{name}": reason for reason, names in rows for name in re.findall(r"`(\S+)`", names)}
