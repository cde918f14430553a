"""Run pytest at both ends of the versions that pyproject.toml allows, each in an environment of its own.

`newest` takes the newest CPython on conda-forge that the dependencies have wheels for, and the newest release
of each. `lowest` takes the oldest Python, and the release that each requirement names as its lower bound.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from layout import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PROJECT = SETTINGS["project"]
EXTRAS = ("onnx", "paddle-files", "mpi")
REQUIREMENTS = [
    *SETTINGS["build-system"]["requires"],
    *PROJECT["dependencies"],
    *(each for extra in EXTRAS for each in PROJECT["optional-dependencies"][extra]),
]
# Setuptools before 70.1 needs `wheel` to install the project.
TOOLS = ["wheel", "pytest", "mpich"]
OLDEST_MINOR = int(PROJECT["requires-python"].removeprefix(">=3."))


def at_lower_bound(requirement: str) -> str:
    if not (match := re.fullmatch(r"([\w.-]+)>=([\d.]+)(,[^;]*)?", requirement)):
        sys.exit(f"pyproject.toml must give {requirement!r} a lower bound, as in name>=1.2")
    return f"{match[1]}=={match[2]}"


def python_in(folder: Path) -> Path:
    return folder / "bin" / "python"


def make_venv(folder: Path, python: str) -> None:
    subprocess.run([python, "-m", "venv", "--clear", folder], check=True)


def make_conda_environment(folder: Path, python: str) -> None:
    if not shutil.which("micromamba"):
        sys.exit("install micromamba, or name an interpreter with make NEWEST_PYTHON=... LOWEST_PYTHON=...")
    shutil.rmtree(folder, ignore_errors=True)
    options = ["--yes", "--quiet", "--no-pyc", "--override-channels", "--channel=conda-forge"]
    subprocess.run(["micromamba", "create", *options, f"--prefix={folder}", python, "pip"], check=True)


def pip_install(folder: Path, *arguments: str) -> bool:
    options = ["--quiet", "--disable-pip-version-check", "--root-user-action=ignore", "--no-compile"]
    command = [python_in(folder), "-m", "pip", "install", *options, "--only-binary=:all:", *arguments]
    return subprocess.run(command, cwd=ROOT).returncode == 0


def set_up_newest(folder: Path, python: str) -> bool:
    packages = ["--upgrade", *REQUIREMENTS, *TOOLS]
    if python:
        make_venv(folder, python)
        return pip_install(folder, *packages)
    make_conda_environment(folder, "python")
    if pip_install(folder, *packages):
        return True
    # Wheels trail a release of Python by months. If the release before it fails too, something else is wrong.
    minor = int(subprocess.check_output([python_in(folder), "-c", "import sys; print(sys.version_info[1])"]))
    print(f"The dependencies cannot be installed on Python 3.{minor}. Trying 3.{minor - 1}.", flush=True)
    make_conda_environment(folder, f"python=3.{minor - 1}")
    return pip_install(folder, *packages)


def set_up_lowest(folder: Path, python: str) -> bool:
    if python or sys.version_info.minor == OLDEST_MINOR:
        make_venv(folder, python or sys.executable)
    else:
        make_conda_environment(folder, f"python=3.{OLDEST_MINOR}")
    return pip_install(folder, *map(at_lower_bound, REQUIREMENTS), *TOOLS)


def print_versions(folder: Path) -> None:
    names = [re.split(r"[^\w.-]", each)[0] for each in REQUIREMENTS]
    script = (
        "import importlib.metadata as m, platform, sys; "
        "print('Python', platform.python_version(), *(f'{n}=={m.version(n)}' for n in sys.argv[1:]))"
    )
    subprocess.run([python_in(folder), "-c", script, *names], check=True)


def check(end: str, python: str, for_pytest: list[str]) -> int:
    folder = ROOT / f".venv-{end}"
    # An environment is kept for as long as what it was made from stays the same.
    stamp, recipe = folder / ".made-from", f"{python} {OLDEST_MINOR} {REQUIREMENTS} {TOOLS}"
    if not stamp.exists() or stamp.read_text("utf-8") != recipe:
        set_up = set_up_newest if end == "newest" else set_up_lowest
        if not (set_up(folder, python) and pip_install(folder, "--no-build-isolation", "--editable=.")):
            sys.exit(f"cannot install the {end} versions")
        stamp.write_text(recipe, "utf-8")
    print_versions(folder)
    own_cache = f"--override-ini=cache_dir={folder / 'pytest-cache'}"
    return subprocess.run([python_in(folder), "-m", "pytest", own_cache, *for_pytest], cwd=ROOT).returncode


def check_both() -> int:
    """Side by side, with one process each. Workers of one suite would each collect all of its tests."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, __file__, *sys.argv[1:], "--only"]
        with subprocess.Popen([*command, "lowest"], stdout=output, stderr=output) as lowest:
            newest = subprocess.run([*command, "newest"])
        output.seek(0)
        sys.stdout.buffer.write(output.read())
    return newest.returncode or lowest.returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False
    )
    parser.add_argument("--only", choices=["newest", "lowest"])
    parser.add_argument("--newest-python", default="", help="an interpreter to use in place of conda-forge's")
    parser.add_argument("--lowest-python", default="", help="likewise, for the lowest versions")
    options, for_pytest = parser.parse_known_args()
    if options.only is None:
        return check_both()
    return check(options.only, vars(options)[f"{options.only}_python"], for_pytest)


if __name__ == "__main__":
    sys.exit(main())
