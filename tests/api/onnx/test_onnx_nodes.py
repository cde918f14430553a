"""The node tests of the installed onnx package: each passes, or ends as the manual lists it.

To see what becomes of some of them: python docs/list_onnx.py --only REGEX
"""

import pytest

from support.onnx_cases import PAGE, PASSED, all_cases, listed_outcomes, listing, outcome

# A test for each case would mean computing them all whenever tests are collected.
PARTS = 16


@pytest.mark.rotated(always=lambda mode, is_expanded, **_: mode == "reference" and not is_expanded)
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("is_expanded", [False, True], ids=["plain", "expanded"])
def test_each_case_passes_or_is_refused_as_listed(mode, is_expanded, part):
    """An expanded case repeats a plain one, with the op written out as smaller ops."""
    listed, problems = listed_outcomes(), []
    cases = [case for case in all_cases() if ("_expanded" in case.name) == is_expanded]
    for case in cases[part::PARTS]:
        try:
            found = outcome(case, "CPU", mode)
        except Exception as error:
            found = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        if found != (wanted := listed.get(case.name, PASSED)):
            problems.append(f"{case.name}: {found} (listed: {wanted})")
    assert not problems, "\n".join([*problems, "if that is meant, run python docs/list_onnx.py"])


def test_the_page_counts_the_cases_of_the_installed_package():
    listed = listed_outcomes()
    outcomes = {case.name: listed.get(case.name, PASSED) for case in all_cases()}
    assert PAGE.read_text(encoding="utf-8") == listing(outcomes)
    assert list(outcomes.values()).count(PASSED) >= 1200
