"""Run the tests marked `arm` on two emulated processors at once: check_arm.py FOLDER [pytest's arguments].

FOLDER is the environment that install_arm.py has made.
"""

import compileall
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from layout import ROOT, package_folders

# The first has the dot product and LSE's atomic instructions, and the second has neither.
PROCESSORS = ("neoverse-n1", "cortex-a72")


def main() -> None:
    python, arguments = Path(sys.argv[1]).resolve() / "bin/python", sys.argv[2:]
    # Under emulation, collecting all the other tests would take longer than running these.
    files = [
        str(file.relative_to(ROOT))
        for file in sorted((ROOT / "tests").rglob("test_*.py"))
        if re.search(r"pytest\.mark\.arm\b", file.read_text(encoding="utf-8"))
    ]
    paths = os.pathsep.join(str(ROOT / each) for each in (".ci", "tests"))
    environment = os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    # Bytecode is the same on every processor, so the host compiles it, that of the test modules too.
    for folder in package_folders().values():
        compileall.compile_dir(folder, quiet=1)
    collect = [sys.executable, "-m", "pytest", "-p", "arm_sample", "--collect-only", *files]
    subprocess.run(collect, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL)

    command = [str(python), "-m", "pytest", "-p", "arm_sample", "-p", "no:cacheprovider", *files]
    command += [f"--host-python={sys.executable}", f"--parts={len(PROCESSORS)}", *arguments]
    with tempfile.TemporaryFile("w+") as later_output:
        runs = [
            subprocess.Popen(
                [*command, f"--part={part}"],
                cwd=ROOT,
                env=environment | {"QEMU_CPU": processor},
                stdout=later_output if part else None,
                stderr=subprocess.STDOUT,
            )
            for part, processor in enumerate(PROCESSORS)
        ]
        statuses = [run.wait() for run in runs]
        later_output.seek(0)
        print(later_output.read(), end="")
    # pytest's status is 5 if it had no test to run, as one part may when the arguments choose few.
    if failed := [name for name, status in zip(PROCESSORS, statuses, strict=True) if status not in (0, 5)]:
        sys.exit(f"tests failed on the emulated {' and '.join(failed)}")
    if all(statuses):
        sys.exit("no test was chosen")


if __name__ == "__main__":
    main()
