"""The `oarlock` command: finds the subcommands, runs one, and turns a failure into one line."""

import argparse
import contextlib
import errno
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import oarlock
from oarlock.command_line import commands
from oarlock.command_line.messages import note, one_line
from oarlock.command_line.shapes import with_whole_shapes
from oarlock.graph.errors import RULE_ERRORS

__all__ = ["main"]

_EXAMPLES = """\
examples:
  oarlock run model.onnx --input x=image.npy --output results.npz
  oarlock profile model.onnx --shape x=1,3,640,640
  oarlock plan inference.pdmodel --place gpu
  oarlock dump model.oarlock -o graph.html
  oarlock compare model.onnx --place gpu
  oarlock script train.py --epochs 3

`oarlock COMMAND --help` says more about each.
"""
# What a shell reports for a process that SIGINT or SIGPIPE ends.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        takes_shapes = self.get_default("shape") is not None
        return super().parse_known_args(with_whole_shapes(args) if takes_shapes else args, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"oarlock: error: {message}; see `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    description = "Runs and inspects ONNX, Paddle and Oarlock models, and runs Paddle scripts."
    parser = _Parser(prog="oarlock", description=description, epilog=_EXAMPLES)
    parser.add_argument("--version", action="version", version=f"oarlock {oarlock.__version__}")
    parser.set_defaults(command=lambda _: parser.print_help(), traceback=False)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        own = subparsers.add_parser(
            found.name, help=module.SUMMARY, description=module.DESCRIPTION, epilog=module.EXAMPLES
        )
        module.add_arguments(own)
        own.add_argument("--traceback", action="store_true", help="show Python's traceback for an error")
        own.set_defaults(command=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. By default the arguments are the process's own."""
    options = argparse.Namespace(traceback=False)
    try:
        try:
            _parser().parse_args(arguments, options)
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(one_line(message))
                outcome = options.command(options)
        finally:
            _flush()
    except (KeyboardInterrupt, *RULE_ERRORS, OSError, RuntimeError, ImportError) as error:
        if _is_closed_pipe(error):
            return _PIPE_CLOSED
        if options.traceback:
            raise
        if isinstance(error, KeyboardInterrupt):
            return _INTERRUPTED
        print(f"oarlock: error: {one_line(error)}", file=sys.stderr)
        return 1
    if callable(outcome):
        outcome = outcome()
    return int(outcome or 0)


def _is_closed_pipe(error: BaseException) -> bool:
    """Windows reports one as an invalid argument, which unlike that of a bad path names no file."""
    if os.name == "nt" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def _flush() -> None:
    """If that fails, what is left goes nowhere, or Python would complain of it again as it exits."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        raise
