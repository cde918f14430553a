"""Run strict mypy on the source.

mypy names modules after their folders and cannot follow the mapping in pyproject.toml, so it is given a
fresh copy in the installed layout, and its messages are pointed back at the checkout.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from layout import ROOT, source_files


def main() -> None:
    files = source_files()
    with tempfile.TemporaryDirectory() as folder:
        for installed, source in files.items():
            copy = folder / installed
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, copy)
        options = [f"--config-file={ROOT / 'pyproject.toml'}", f"--cache-dir={ROOT / '.mypy_cache'}"]
        command = [sys.executable, "-m", "mypy", *options, "oarlock"]
        mypy = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)

    def in_checkout(match: re.Match[str]) -> str:
        return str(files[Path(match[0])].relative_to(ROOT))

    print(re.sub(r"(?m)^oarlock\S+\.py(?=:)", in_checkout, mypy.stdout), end="")
    sys.exit(mypy.returncode)


if __name__ == "__main__":
    main()
