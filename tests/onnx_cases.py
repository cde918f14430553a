"""Running the node tests of the installed onnx package, and the list of their outcomes in docs/models.md."""

import functools
import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx

from oarlock.importing.problems import UnsupportedModelError
from oarlock.onnx import backend

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
LISTED = re.compile(r"(?<=<!-- onnx cases -->\n).*(?=<!-- end of onnx cases -->)", re.DOTALL)
PASSED, RANDOM = "passed", "random"
# Their expected values are draws of NumPy's generator. A dropout whose ratio is 0 draws nothing.
_RANDOM_CASES = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")
_DRAWS = 200


@functools.cache
def all_cases():
    """The package computes them, which takes seconds."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def _arrays(values):
    return [
        onnx.numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else np.asarray(each)
        for each in values
    ]


def outcome(case, place, mode):
    """PASSED, RANDOM, or the reason for its refusal. Anything else raises."""
    is_random = _RANDOM_CASES.match(case.name)
    try:
        model = backend.prepare(case.model, place, mode=mode)
        for given, wanted in case.data_sets:
            results = model.run(inputs := _arrays(given))
            for result, expected in zip(results, _arrays(wanted), strict=True):
                assert (result.dtype, result.shape) == (expected.dtype, expected.shape), (
                    f"got {result.dtype}{result.shape} for {expected.dtype}{expected.shape}"
                )
                if not is_random:
                    _compare(result, expected, case)
            if is_random:
                _check_distribution(case, model, inputs)
    except UnsupportedModelError as error:
        return "; ".join(sorted(error.missing))
    return RANDOM if is_random else PASSED


def _compare(result, expected, case):
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
        return
    # The package's own runner allows bfloat16 two units in the last place.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(result.astype("float64"), expected.astype("float64"), rtol, case.atol)


def _check_distribution(case, model, inputs):
    """Each element has one of two values, and over many runs the right one as often as it should."""
    runs = [model.run(inputs) for _ in range(_DRAWS)]
    draws = np.array([each[0] for each in runs], "float64")
    chance, value = (1 - inputs[1], inputs[0] / (1 - inputs[1])) if "dropout" in case.name else (inputs[0], 1)
    np.testing.assert_allclose(draws, (draws != 0) * value, 1e-6)
    if len(runs[0]) == 2:
        np.testing.assert_array_equal([each[1] for each in runs], draws != 0)
    # Six standard deviations, at the chance that has the widest.
    assert np.abs((draws != 0).mean(0) - chance).max() < 6 * 0.5 / _DRAWS**0.5


def listing(outcomes):
    """The text for the page, from each case's name and outcome."""
    groups = defaultdict(list)
    for name, each in outcomes.items():
        groups[each].append(name.removeprefix("test_"))
    passed, random = groups.pop(PASSED), groups.pop(RANDOM)
    lines = [
        f"Of the {len(outcomes):,} node tests of onnx {onnx.__version__.rpartition('.')[0]}, "
        f"**{len(passed):,} pass** and {sum(map(len, groups.values())):,} are refused. "
        f"The other {len(random)} draw random numbers,",
        "so only their dtypes, shapes and distributions are checked.",
        "",
        "| Outcome, or what is refused | Cases | Names |",
        "|---|---|---|",
        *(
            f"| {reason} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |"
            for reason, names in [(RANDOM, random), *sorted(groups.items())]
        ),
    ]
    return "\n".join(lines) + "\n"


def with_listing(page, text):
    return LISTED.sub(lambda _: text, page)


def listed_outcomes():
    """By name, for each case that the page does not count as passed."""
    rows = re.findall(r"(?m)^\| (.*) \| \d+ \| (.*) \|$", LISTED.search(PAGE.read_text(encoding="utf-8"))[0])
    return {f"test_{name}": reason for reason, names in rows for name in re.findall(r"`(\w+)`", names)}
