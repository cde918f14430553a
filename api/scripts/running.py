"""Hands the process over to a script, as `python` would have started it."""

import builtins
import os
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType


def run_file(path: str, source: bytes, arguments: Sequence[str]) -> None:
    """Runs a file as `__main__`.

    `runpy.run_path` would restore the old `__main__` while threads and exit handlers still need the script's.
    """
    file = os.path.abspath(path)
    with _as_main([path, *arguments], os.path.dirname(os.path.realpath(path))) as main:
        vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
        exec(compile(source, file, "exec", dont_inherit=True), vars(main))


def run_module(name: str, arguments: Sequence[str]) -> None:
    with _as_main(["-m", *arguments], os.getcwd()):
        # This is the function that `python -m` calls.
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]


@contextmanager
def _as_main(argv: list[str], folder: str) -> Iterator[ModuleType]:
    """Sets up a new `__main__`.

    Errors propagate, so that the interpreter exits as it would for the script.
    """
    sys.argv = argv
    if not sys.flags.safe_path:
        sys.path[0] = folder
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    try:
        yield main
    except BaseException:
        _hide_own_frames()
        raise


def _hide_own_frames() -> None:
    report = sys.excepthook

    def report_from_script(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        step = traceback
        while step is not None:
            if step.tb_frame.f_globals is globals():
                traceback = step.tb_next
            step = step.tb_next
        report(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = report_from_script
