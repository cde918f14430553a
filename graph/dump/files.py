"""Writing a graph to a file, in the format that its suffix names."""

import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from oarlock.graph.dump.as_dot import to_dot
from oarlock.graph.dump.as_html import to_html
from oarlock.graph.dump.as_json import to_json
from oarlock.graph.dump.as_svg import to_svg
from oarlock.graph.dump.model import DumpGraph

_WRITERS: dict[str, Callable[[DumpGraph], str]] = {
    ".txt": lambda graph: graph.text + "\n",
    ".json": to_json,
    ".dot": to_dot,
    ".svg": to_svg,
    ".html": to_html,
}


def write_graph(graph: DumpGraph, path: Path) -> None:
    writer = _WRITERS.get(path.suffix.lower())
    if writer is None:
        raise ValueError(
            f"cannot tell the format of {str(path)!r}: its name must end in one of {', '.join(_WRITERS)}"
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(path)!r}: there is no folder {str(path.parent)!r}")
    _replace(path.resolve(), writer(graph).encode(errors="backslashreplace"))


def _replace(path: Path, contents: bytes) -> None:
    """The file has either its old contents or all of the new ones, whatever fails."""
    # Not `tempfile`, whose files only their owner can read.
    draft = path.with_name(f".oarlock-{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(contents)
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
