"""Which folder of the checkout holds which package."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def package_folders(root: Path = ROOT) -> dict[str, Path]:
    """The mapping that the wheel is built from, such as "oarlock.graph" to graph/."""
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    return {
        package: root / folder for package, folder in project["tool"]["setuptools"]["package-dir"].items()
    }


def source_files(root: Path = ROOT) -> dict[Path, Path]:
    """Each source file in the checkout, by the relative path it has once installed."""
    return {
        Path(*package.split("."), file.relative_to(folder)): file
        for package, folder in package_folders(root).items()
        for file in sorted(folder.rglob("*.py"))
    }
