"""The release of Paddle whose API Oarlock follows, for scripts that choose their code by it."""

__all__ = ["full_version", "major", "minor", "patch", "rc", "show"]

full_version = "3.3.1"
major, minor, patch = full_version.split(".")
rc = "0"


def show() -> None:
    print(f"Oarlock, with the static-graph API of Paddle {full_version}")
