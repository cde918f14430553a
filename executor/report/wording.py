"""The phrases that a plan's text and its graph dump share."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from oarlock.executor.dataflow import Node, Transform
from oarlock.graph.errors import SourceLine
from oarlock.graph.layer_paths import format_path, layer_path
from oarlock.graph.layouts import ANY_LAYOUT
from oarlock.graph.meta import TensorMeta
from oarlock.graph.sizes import Size


class Hints(NamedTuple):
    """How a report tells its reader to ask for more. The command line has its own words for it."""

    shapes: str = "pass shapes="
    expand: str = "plan.text(expand=True)"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def counted(names: Iterable[str], separator: str = ", ") -> str:
    """Each name once, in order of first appearance, as in "2 add, relu"."""
    return separator.join(name if count == 1 else f"{count} {name}" for name, count in Counter(names).items())


def abridged(entries: Iterable[str], most: int = 3) -> str:
    listed = list(entries)
    return ", ".join(listed if len(listed) <= most else [*listed[:most], f"and {len(listed) - most:,} more"])


def layer_name(node: Node) -> str:
    """Its layer path, or the name of an imported node that lies in no layer."""
    return format_path(layer_path(node)) or node.layer


def reader_of(transform: Transform) -> str:
    return transform.op if transform.op in ("fetch", "write-back") else f"{transform.op}.{transform.slot}"


def format_bytes(size: Size) -> str:
    if isinstance(size, int):
        for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
            if size >= 1 << power:
                return f"{size / (1 << power):.1f} {unit}"
        return f"{size} B"
    terms = sorted(size.terms.items(), key=lambda term: (-len(term[0]), term[0]))
    products = (
        "*".join([str(count)] * (count != 1 or not factors) + [factor.name for factor in factors])
        for factors, count in terms
    )
    return " + ".join(products).replace("+ -", "- ") + " B"


def format_tensor_bytes(meta: TensorMeta) -> str:
    """The size as factors, since multiplying out sizes such as `x.2-2` would make a long sum."""
    known = math.prod(size for size in meta.shape if isinstance(size, int)) * meta.dtype.itemsize
    factors = [str(size) if size.symbol else f"({size})" for size in meta.shape if not isinstance(size, int)]
    return f"{'*'.join([str(known), *factors])} B" if known and factors else format_bytes(known)


def format_keys(backend: str, nodes: Iterable[Node]) -> str:
    """The backend, then the layouts and dtypes of the nodes' kernels, as in "gpu NHWC float32/int64"."""
    keys = [node.key for node in nodes if node.key]
    layouts = dict.fromkeys(key.layout for key in keys if key.layout != ANY_LAYOUT)
    dtypes = dict.fromkeys(key.dtype.name for key in keys)
    return " ".join(filter(None, [backend, "/".join(layouts), "/".join(dtypes)]))


def format_sources(sources: Iterable[SourceLine]) -> str:
    """As in "model.py:12,14". Folders are left out, since a report is often pasted in public."""
    files: dict[str, set[int]] = {}
    for source in sources:
        if source.line:
            files.setdefault(PurePath(source.filename).name, set()).add(source.line)
    return " ".join(
        f"{name}:{','.join(map(str, sorted(lines)[:4]))}{',...' * (len(lines) > 4)}"
        for name, lines in files.items()
    )
