"""Check that Oarlock works as users get it: from a built wheel and from a git URL, away from the checkout."""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from layout import ROOT, source_files


def run(*command: str | Path, folder: Path) -> None:
    # These would let the checkout stand in for the installed package, or for the scratch repository.
    leaks = {"PYTHONPATH", "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}
    environment = {name: value for name, value in os.environ.items() if name not in leaks}
    subprocess.run(command, cwd=folder, env=environment, check=True)


def snapshot(repository: Path) -> None:
    """Commit the working tree to a new repository: with uncommitted work, without a stale build/."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    settings = [
        "-c",
        "user.name=check",
        "-c",
        "user.email=check@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    run("git", "init", "--quiet", folder=repository)
    run("git", "add", "--all", folder=repository)
    run("git", *settings, "commit", "--quiet", "--no-verify", "--message=Snapshot", folder=repository)


def check_contents(wheel: Path) -> None:
    if not wheel.name.endswith("-py3-none-any.whl"):
        sys.exit(f"{wheel.name} is not a pure-Python wheel")
    with zipfile.ZipFile(wheel) as archive:
        paths = {Path(name) for name in archive.namelist()}
    top_level = {path.parts[0] for path in paths if not path.parts[0].endswith(".dist-info")}
    if top_level != {"oarlock"}:
        sys.exit(f"{wheel.name} must install oarlock alone, but installs {sorted(top_level)}")
    data = [*(ROOT / "graph/dump/page").iterdir(), *(ROOT / "kernels/gpu").glob("*.cuh")]
    installed = {Path("oarlock", file.relative_to(ROOT)) for file in data}
    if (
        missing := {
            *source_files(),
            *installed,
            Path("oarlock/py.typed"),
            Path("oarlock/compat/paddle_names.txt"),
        }
        - paths
    ):
        sys.exit(f"{wheel.name} lacks {sorted(map(str, missing))}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        repository = scratch / "repository"
        snapshot(repository)
        sample = shutil.copy(ROOT / "samples" / "train_digits.py", scratch)
        venv.create(scratch / "environment", with_pip=True)
        python = scratch / "environment" / "bin" / "python"

        def pip(*arguments: str | Path) -> None:
            run(python, "-m", "pip", "--quiet", *arguments, folder=scratch)

        pip("wheel", "--no-deps", "--wheel-dir=wheels", repository)
        (wheel,) = (scratch / "wheels").glob("*.whl")
        check_contents(wheel)

        # The sample's own dependencies stay from the first install: older pips take no extras on a
        # git+file URL.
        for source in (f"{wheel}[samples]", f"git+{repository.as_uri()}"):
            print(f"Installing from {source}", flush=True)
            pip("install", "--no-compile", source)
            run(python, sample, folder=scratch)
            pip("uninstall", "--yes", "oarlock")


if __name__ == "__main__":
    main()
