"""Runs the node tests of the installed onnx package, and writes their outcomes to reference/onnx-tests.md.

With --only it runs the cases whose names match, says what became of each, and writes nothing.
"""

import argparse
import re
import sys
from pathlib import Path

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests"))

from support.onnx_cases import PAGE, all_cases, listing, outcome  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="REGEX", help="run only the cases whose names match")
    parser.add_argument("--mode", choices=["compiled", "reference"], default="compiled")
    options = parser.parse_args()
    outcomes, failures = {}, 0
    for case in all_cases():
        if re.search(options.only or "", case.name):
            try:
                outcomes[case.name] = outcome(case, "CPU", options.mode)
            except Exception as error:
                failures += 1
                print(f"FAILED {case.name}: {type(error).__name__}: {' '.join(str(error).split()):.400}")
            else:
                if options.only:
                    print(f"{case.name}: {outcomes[case.name]}")
    if failures:
        sys.exit(f"{failures} cases failed")
    if not options.only:
        PAGE.write_text(listing(outcomes), encoding="utf-8")


if __name__ == "__main__":
    main()
