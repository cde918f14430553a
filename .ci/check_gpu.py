"""Run the tests and then the benchmarks on CUDAPlace(0), straight from the checkout.

It needs no network and installs nothing: only the dependencies, CuPy, and the `test` extra's packages.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from layout import ROOT, package_folders


def link_package(folder: Path) -> None:
    """Lays the source out under its installed names."""
    for package, source in package_folders().items():
        target = folder.joinpath(*package.split("."))
        target.mkdir(parents=True)
        for entry in source.iterdir():
            if entry.name != "__pycache__":
                (target / entry.name).symlink_to(entry)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmarks", "shapes", "precisions"])
    options, passed_on = parser.parse_known_args()
    # Most of the time goes to compiling, so the tests take a process for each core.
    tests = ["-m", "pytest", "-q", "--places=gpu", "-k", "gpu", "--numprocesses=auto", "--maxprocesses=16"]
    tests += [f"--ignore=tests/{folder}" for folder in ("peers", "cuda_offline", "browser", "soak")]
    commands = {
        "tests": tests,
        "benchmarks": ["benchmarks/run.py", "--place", "gpu"],
        "shapes": ["benchmarks/gpu_shapes.py"],
        "precisions": ["benchmarks/gpu_precision.py"],
    }
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        link_package(Path(folder))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        }

        def run(*arguments: str) -> int:
            return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode

        # Without a GPU every test would skip, which must not look like success here.
        if run("-c", "import oarlock; oarlock.static.Executor('gpu')"):
            sys.exit(1)
        for name in [options.only] if options.only else commands:
            started = time.monotonic()
            failed |= bool(run(*commands[name], *passed_on))
            print(f"The {name} took {time.monotonic() - started:.0f} s.", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
