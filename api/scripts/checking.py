"""Finds the names of Paddle's that a script and its local modules use and Oarlock lacks. Nothing is run.

Statements are read in order and every branch is taken. A function's body is read once the scope around it
is complete, since that is when it runs.
"""

import ast
import warnings
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeAlias

from oarlock.scripts import lookups
from oarlock.scripts.aliasing import module_at
from oarlock.scripts.lookups import Instance, Known, LackingError
from oarlock.scripts.stubs import Stub, reason_for


class Finding(NamedTuple):
    file: Path
    line: int
    message: str
    # An out-of-scope name that is only imported stops no script.
    is_harmless: bool = False


@dataclass
class LocalModule:
    """A file, or a package's folder."""

    path: Path
    names: "dict[str, Meaning]" = field(default_factory=dict)


# None is anything that is unrelated to Paddle, or that cannot be determined.
Meaning: TypeAlias = Known | Instance | LocalModule | None
_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Checker:
    """`folders` are where local modules are looked for."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = folders
        self.findings: set[Finding] = set()
        self.files: list[Path] = []
        self._modules: dict[Path, LocalModule] = {}

    def read(self, path: Path) -> LocalModule:
        path = path.resolve()
        if path not in self._modules:
            module = self._modules[path] = LocalModule(path)
            file = path / "__init__.py" if path.is_dir() else path
            if file.exists():
                self._read_file(file, module)
        return self._modules[path]

    def _read_file(self, file: Path, module: LocalModule) -> None:
        self.files.append(file)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read_bytes(), file)
        except (SyntaxError, ValueError) as error:
            line, reason = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
            self.findings.add(Finding(file, line, f"Python cannot read this file: {reason}"))
        else:
            _Reader(self, file, ChainMap(module.names)).read_scope(tree.body)

    def local(self, name: str, folders: Sequence[Path]) -> LocalModule | None:
        """The module of a dotted name, once it and the packages above it have been read."""
        module = None
        for part in name.split("."):
            files = (path for each in folders for path in (each / part / "__init__.py", each / f"{part}.py"))
            found = [path.parent if path.stem == "__init__" else path for path in files if path.is_file()]
            found += [each / part for each in folders if (each / part).is_dir()]
            if not found:
                return None
            above, module = module, self.read(found[0])
            if above is not None:
                above.names.setdefault(part, module)
            folders = [module.path]
        return module


class _Reader(ast.NodeVisitor):
    """Reads one scope. Visiting an expression returns its meaning."""

    def __init__(self, checker: Checker, file: Path, names: ChainMap[str, Meaning]) -> None:
        self._checker, self._file, self._names = checker, file, names
        self._functions: list[_Function] = []

    def read_scope(self, body: Sequence[ast.AST]) -> None:
        for node in body:
            self.visit(node)
        for function in self._functions:
            parameters = (node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))
            inner = _Reader(self._checker, self._file, self._names.new_child(dict.fromkeys(parameters)))
            inner.read_scope(function.body if isinstance(function.body, list) else [function.body])

    def _report(self, line: int, message: str, is_harmless: bool = False) -> None:
        self._checker.findings.add(Finding(self._file, line, message, is_harmless))

    def _import(self, name: str, line: int, level: int = 0) -> Meaning:
        if level:
            package = self._file.parents[min(level, len(self._file.parents)) - 1]
            return self._checker.local(name, [package]) if name else self._checker.read(package)
        if name.partition(".")[0] != "paddle":
            return self._checker.local(name, self._checker.folders)
        try:
            return Known(name, module_at(name))
        except ImportError as error:
            self._report(line, lookups.in_paddles_words(error))
            return None

    def _note_import(self, meaning: Meaning, line: int) -> None:
        if isinstance(meaning, Known) and isinstance(meaning.value, Stub):
            self._report(line, reason_for(meaning.value), is_harmless=True)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            meaning, top = self._import(alias.name, alias.lineno), alias.name.partition(".")[0]
            self._note_import(meaning, alias.lineno)
            self._names[alias.asname or top] = meaning if alias.asname else self._import(top, alias.lineno)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = self._import(node.module or "", node.lineno, node.level)
        for alias in node.names:
            if alias.name == "*":
                self._note_import(module, alias.lineno)
                self._names.update(_everything_in(module))
                continue
            if isinstance(module, LocalModule) and alias.name not in module.names:
                meaning: Meaning = self._checker.local(alias.name, [module.path])
            else:
                meaning = self._member(module, alias.name, alias.lineno)
            self._note_import(meaning, alias.lineno)
            self._names[alias.asname or alias.name] = meaning

    def _member(self, owner: Meaning, name: str, line: int) -> Meaning:
        if isinstance(owner, LocalModule):
            return owner.names.get(name)
        try:
            return lookups.member(owner, name) if isinstance(owner, Known) else None
        except LackingError as error:
            self._report(line, str(error))
            return None

    def _meaning(self, node: ast.expr) -> Meaning:
        """What an expression refers to.

        A stub is not reported here, so that a dotted path is reported once.
        """
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if isinstance(node, ast.Attribute):
            return self._member(self._meaning(node.value), node.attr, node.end_lineno or node.lineno)
        meaning: Meaning = self.visit(node)
        return meaning

    def _used(self, meaning: Meaning, line: int) -> Meaning:
        if isinstance(meaning, Known) and isinstance(meaning.value, Stub):
            self._report(line, reason_for(meaning.value))
            return None
        return meaning

    def visit_Name(self, node: ast.Name) -> Meaning:
        if isinstance(node.ctx, ast.Load):
            return self._used(self._meaning(node), node.lineno)
        self._names[node.id] = None
        return None

    def visit_Attribute(self, node: ast.Attribute) -> Meaning:
        return self._used(self._meaning(node if isinstance(node.ctx, ast.Load) else node.value), node.lineno)

    def visit_Call(self, node: ast.Call) -> Meaning:
        function = self._used(self._callee(node), node.lineno)
        for argument in [*node.args, *node.keywords]:
            self.visit(argument)
        if not isinstance(function, Known):
            return None
        lines = {keyword.arg: keyword.lineno for keyword in node.keywords if keyword.arg}
        for keyword, message in lookups.unknown_keywords(function, list(lines)):
            self._report(lines[keyword], message)
        return lookups.result_of(function)

    def _callee(self, call: ast.Call) -> Meaning:
        if not isinstance(call.func, ast.Attribute):
            return self._meaning(call.func)
        owner, name = self._meaning(call.func.value), call.func.attr
        line = call.func.end_lineno or call.lineno
        if isinstance(owner, Instance):
            try:
                return lookups.method(owner, name)
            except LackingError as error:
                self._report(line, str(error))
        elif owner is None and (message := lookups.refused_method(name, bool(call.args or call.keywords))):
            self._report(line, message)
        return self._member(owner, name, line)

    def _assign(self, targets: Sequence[ast.expr], value: ast.expr) -> None:
        meaning = self.visit(value)
        for target in targets:
            self.visit(target)
            if isinstance(target, ast.Name):
                self._names[target.id] = meaning

    def visit_Assign(self, node: ast.Assign) -> None:
        self._assign(node.targets, node.value)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self.visit(node.annotation)
        if node.value is not None:
            self._assign([node.target], node.value)

    def visit_Try(self, node: ast.Try) -> None:
        """A handler's `paddle = None` does not undo the import that it guards."""
        for statement in node.body:
            self.visit(statement)
        tried = {name: meaning for name, meaning in self._names.maps[0].items() if meaning is not None}
        for handler in node.handlers:
            self.visit(handler)
        self._names.update(tried)
        for statement in [*node.orelse, *node.finalbody]:
            self.visit(statement)

    def _define(self, node: _Function) -> None:
        self.visit(node.args)
        if not isinstance(node, ast.Lambda):
            for expression in filter(None, [*node.decorator_list, node.returns]):
                self.visit(expression)
            self._names[node.name] = None
        self._functions.append(node)

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = _define

    def _read_apart(self, nodes: Sequence[ast.AST]) -> None:
        """Reads nodes in a child scope, whose names are visible neither afterwards nor in methods."""
        self._names = self._names.new_child()
        for node in nodes:
            self.visit(node)
        self._names = self._names.parents

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._read_apart([*node.decorator_list, *node.bases, *node.keywords, *node.body])
        self._names[node.name] = None

    def _comprehend(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        clauses = [part for each in node.generators for part in (each.iter, each.target, *each.ifs)]
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._read_apart([*clauses, *results])

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehend


def _everything_in(module: Meaning) -> dict[str, Meaning]:
    """What `import *` binds. It includes Paddle's names that Oarlock lacks, so that their uses are found."""
    if isinstance(module, LocalModule):
        return {name: meaning for name, meaning in module.names.items() if not name.startswith("_")}
    return dict(lookups.everything_in(module)) if isinstance(module, Known) else {}
