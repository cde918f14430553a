"""Check that dependencies go one way. Imports inside functions and under `TYPE_CHECKING` count too.

- Imports are absolute, and a layer imports only itself and those below: api -> executor -> kernels -> graph.
- The files and folders inside any one folder import each other without a cycle, so no modules form one.
- Generic code imports no specific back end.
- No module assigns to an attribute of a class that it imports. `oarlock.graph.hooks.extend` does that.
- No test module is imported. What tests share belongs in tests/support/.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import networkx
from layout import ROOT, source_files

LAYERS = ["graph", "kernels", "executor", "api"]
BACK_ENDS = ["cpu", "gpu", "simulated"]
# Besides a back end's own folder, the files that may import it.
BACK_END_IMPORTERS = {
    # It imports each built-in back end on first use, which then registers itself.
    "kernels/backend.py": BACK_ENDS,
    # These publish one back end's own controls, such as `set_num_threads` and `cuda.device_count`.
    "api/__init__.py": ["cpu"],
    "api/device/__init__.py": ["gpu"],
    "api/device/cuda.py": ["gpu"],
    # The ranks on one host divide its cores, which sets the CPU back end's thread count.
    "kernels/collectives/membership.py": ["cpu"],
}


class Source(NamedTuple):
    """`path` is relative to the checkout. `installed` is the same file's path in the wheel."""

    path: Path
    installed: Path
    tree: ast.Module

    @property
    def module(self) -> str:
        return ".".join(self.installed.with_suffix("").parts).removesuffix(".__init__")


def imports(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """The line and the dotted name of all that is imported, by a statement or by `import_module("...")`.

    `from a import b` gives `a.b`, whether `b` is a module or a name in one.
    """
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((node.lineno, alias.name) for alias in names)
            case ast.ImportFrom(module=module, level=level, names=names):
                prefix = "." * level + (f"{module}." if module else "")
                yield from ((node.lineno, prefix + alias.name) for alias in names)
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                yield node.lineno, name


def imported_source(name: str, modules: dict[str, Source]) -> Source | None:
    """The file of the innermost of our modules that the dotted name starts with."""
    while name and name not in modules:
        name = name.rpartition(".")[0]
    return modules.get(name)


def back_end_of(source: Source) -> str | None:
    layer, room, *_ = source.path.parts
    return room if layer == "kernels" and room in BACK_ENDS else None


def bad_imports(source: Source, modules: dict[str, Source]) -> Iterator[str]:
    layer = source.path.parts[0]
    allowed_back_ends = [None, back_end_of(source), *BACK_END_IMPORTERS.get(source.path.as_posix(), ())]
    for line, name in imports(source.tree):
        where = f"{source.path}:{line}"
        if name.startswith("."):
            yield f"{where}: the import of {name} is relative; spell it from oarlock"
        elif name.partition(".")[0] in LAYERS:
            yield f"{where}: {name} is in a folder of the checkout, not in a package; spell it from oarlock"
        elif (target := imported_source(name, modules)) is not None:
            if LAYERS.index(other := target.path.parts[0]) > LAYERS.index(layer):
                yield f"{where}: {layer} imports {target.module}, which belongs to {other}, a layer above it"
            if (back_end := back_end_of(target)) not in allowed_back_ends:
                yield f"{where}: {target.module} belongs to the {back_end} back end; ask the place's Backend"


def cycles(modules: dict[str, Source]) -> Iterator[str]:
    """An import joins the two entries, files or folders, at which the two modules' paths part."""
    graph = networkx.DiGraph()
    for source in modules.values():
        for line, name in imports(source.tree):
            if (target := imported_source(name, modules)) is None or target is source:
                continue
            here, there = source.installed.parts, target.installed.parts
            depth = next(depth for depth in range(len(here)) if here[depth] != there[depth]) + 1
            graph.add_edge(here[:depth], there[:depth], cause=f"{source.path}:{line} imports {target.module}")
    for component in sorted(map(sorted, networkx.strongly_connected_components(graph))):
        if len(component) > 1:
            cycle = networkx.find_cycle(graph.subgraph(component), component[0])
            entries = " -> ".join(entry[-1] for entry, _ in [*cycle, cycle[0]])
            causes = "".join(f"\n  {graph.edges[edge]['cause']}" for edge in cycle)
            yield f"import cycle in {'.'.join(component[0][:-1])}: {entries}{causes}"


def assigned_objects(tree: ast.Module) -> Iterator[ast.expr]:
    """Each `x` in `x.name = ...`, `x.name[key] = ...`, `del x.name` and `setattr(x, ...)`."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(value=owner, ctx=ast.Store() | ast.Del())
                | ast.Subscript(value=ast.Attribute(value=owner), ctx=ast.Store() | ast.Del())
                | ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[owner, *_])
            ):
                yield owner


def patches(source: Source) -> Iterator[str]:
    """A class is known by its name, which is in CapWords."""
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(source.tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    for owner in assigned_objects(source.tree):
        names = ast.unparse(owner).split(".")
        last = names[-1].lstrip("_")
        if names[0] in imported and last[:1].isupper() and not last.isupper():
            yield (
                f"{source.path}:{owner.lineno}: it changes the imported class {names[-1]}; declare a HOOK in "
                "the class, and fill it with oarlock.graph.hooks.extend"
            )


def imported_tests(root: Path) -> Iterator[str]:
    files = sorted((root / "tests").rglob("*.py"))
    test_modules = {file.stem for file in files if file.stem.startswith("test_")}
    for file in files:
        for line, name in imports(ast.parse(file.read_bytes(), file)):
            for module in test_modules.intersection(name.split(".")):
                yield f"{file.relative_to(root)}:{line}: it imports {module}; move what is shared to support/"


def violations(root: Path) -> list[str]:
    sources = [
        Source(file.relative_to(root), installed, ast.parse(file.read_bytes(), file))
        for installed, file in source_files(root).items()
    ]
    modules = {source.module: source for source in sources}
    found = [each for source in sources for each in (*bad_imports(source, modules), *patches(source))]
    return list(dict.fromkeys([*found, *cycles(modules), *imported_tests(root)]))


def main() -> None:
    if found := violations(ROOT):
        sys.exit("\n".join(found))
    print(f"Imports go one way in {len(source_files())} source files")


if __name__ == "__main__":
    main()
