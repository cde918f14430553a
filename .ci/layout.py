"""Which folder of the checkout holds which package."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def package_folders() -> dict[str, Path]:
    """The mapping that the wheel is built from, such as "oarlock.graph" to graph/."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    return {
        package: ROOT / folder for package, folder in project["tool"]["setuptools"]["package-dir"].items()
    }


def source_files() -> dict[Path, Path]:
    """Each source file in the checkout, by the relative path it has once installed."""
    return {
        Path(*package.split("."), file.relative_to(folder)): file
        for package, folder in package_folders().items()
        for file in sorted(folder.rglob("*.py"))
    }
