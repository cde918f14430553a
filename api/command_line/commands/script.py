"""`oarlock script`."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

from oarlock.command_line.messages import note
from oarlock.graph.errors import printable

SUMMARY = "run a Paddle or ONNX Runtime script unedited, or list what it needs that Oarlock lacks"
DESCRIPTION = """\
Runs a script as `python` does, except that `paddle` and its submodules are
Oarlock's, even where Paddle is installed. That holds for the modules that the
script imports and for its multiprocessing children, and for no other process.
With `--replace onnxruntime` it holds for `onnxruntime` instead.

Everything after the script's name belongs to the script.
"""
EXAMPLES = """\
examples:
  oarlock script train.py --epochs 3
  oarlock script -m tools.train --epochs 3
  oarlock script --replace onnxruntime app.py
  oarlock script --check train.py
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--replace PACKAGE] [--check] [-m] SCRIPT [ARGUMENT ...]"
    parser.add_argument(
        "--replace",
        action="append",
        choices=["paddle", "onnxruntime"],
        metavar="PACKAGE",
        help="the package that Oarlock stands in for: paddle (the default) or onnxruntime; may be repeated",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="run nothing, and list each name of Paddle's that the script or its local modules use and "
        "Oarlock lacks",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    # As two positionals, they would lose a `--` that follows the script's name.
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="with its arguments")
    parser.set_defaults(usage_error=parser.error)


def run(options: argparse.Namespace) -> int | Callable[[], None]:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        options.usage_error("give a script to run")
    script, *arguments = words
    replaced = options.replace or ["paddle"]
    if options.check:
        if "onnxruntime" in replaced:
            options.usage_error("--check knows only Paddle's names")
        return _check(script, options.is_module)

    from oarlock.scripts.running import run_file, run_module

    if options.is_module:
        start = functools.partial(run_module, script, arguments)
    else:
        start = functools.partial(run_file, script, Path(script).read_bytes(), arguments)
    _replace(replaced)
    return start


def _replace(packages: list[str]) -> None:
    if "paddle" in packages:
        from oarlock.scripts.aliasing import alias_paddle

        alias_paddle()
    if "onnxruntime" in packages:
        from oarlock.onnxruntime import install

        install()


def _check(script: str, is_module: bool) -> int:
    from oarlock.scripts.checking import Checker

    here = Path.cwd()
    if is_module:
        checker = Checker([here])
        if (module := checker.local(script, [here])) is None:
            raise ValueError(f"there is no module {script!r} in the current folder")
        checker.local("__main__", [module.path])
    else:
        Path(script).open("rb").close()
        # Scripts in a project's subfolder put its root on the path, and are started from there.
        checker = Checker([Path(script).resolve().parent, here])
        checker.read(Path(script))
    for file, line, message, is_harmless in sorted(
        checker.findings, key=lambda finding: (checker.files.index(finding.file), finding)
    ):
        shown = file.relative_to(here) if file.is_relative_to(here) else file
        print(printable(f"{shown}:{line}: {'note: can be imported, but ' * is_harmless}{message}"))
    count, files = sum(not finding.is_harmless for finding in checker.findings), len(checker.files)
    note(f"found {count or 'no'} problem{'s' * (count != 1)} in {files} file{'s' * (files != 1)}")
    return int(count > 0)
