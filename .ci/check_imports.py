"""Check that imports are absolute and go one way: api -> executor -> kernels -> graph."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from layout import ROOT, source_files

LAYERS = ["graph", "kernels", "executor", "api"]  # Each may import itself and those before it.


def layer_of(module: str) -> str | None:
    """The layer that a dotted name belongs to; all of `oarlock` outside the lower layers is the api."""
    top, _, rest = module.partition(".")
    if top != "oarlock":
        return None
    second = rest.partition(".")[0]
    return second if second in LAYERS else "api"


def imported_names(node: ast.AST) -> list[str]:
    """The dotted names that a statement, or a call of `import_module` on a literal, imports."""
    match node:
        case ast.Import(names=names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module=module, level=level):
            # `from oarlock import graph` counts as `oarlock`: it reads a name off the api's package.
            return ["." * level + (module or "")]
        case ast.Call(
            func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            return [name]
    return []


def broken_rule(layer: str, name: str) -> str | None:
    if name.startswith("."):
        return f"the import of {name} is relative; spell it from oarlock"
    if name.partition(".")[0] in LAYERS:
        return f"{name} is a folder of the checkout and not an installed package; spell it from oarlock"
    target = layer_of(name)
    if target and LAYERS.index(target) > LAYERS.index(layer):
        return f"{layer} imports {name}, which belongs to {target}, a layer above it"
    return None


def violations(file: Path) -> Iterator[str]:
    path = file.relative_to(ROOT)
    for node in ast.walk(ast.parse(file.read_bytes(), path)):
        for name in imported_names(node):
            if rule := broken_rule(path.parts[0], name):
                yield f"{path}:{node.lineno}: {rule}"


def main() -> None:
    files = source_files().values()
    if found := [violation for file in files for violation in violations(file)]:
        sys.exit("\n".join(found))
    print(f"Imports go one way in {len(files)} source files")


if __name__ == "__main__":
    main()
