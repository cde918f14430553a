"""Writes the pages of names in docs/reference/.

With --from-paddle it first rewrites the list of Paddle's names from the Paddle that is installed.
"""

import argparse
import functools
import inspect
import pkgutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import oarlock
from oarlock.compat.missing import NAMES_FILE, VARIABLE, PaddleNames, in_place_names, paddle_names
from oarlock.compat.out_of_scope import SUBJECTS, refusal

REFERENCE = Path(__file__).parent / "reference"
PADDLE_NAMES = """\
# Paddle's names

`python docs/generate.py` writes this page. With `--from-paddle` it first takes Paddle's names from the
installed Paddle. [Oarlock and Paddle](../paddle.md) has the differences in behaviour.

## Coverage

The table compares Oarlock with Paddle 3.3. "Lack" counts the names in a Paddle module's `__all__`, and its
public modules, that Oarlock does not have.

{coverage}

## Out of scope

These are [left out on purpose](../paddle.md#out-of-scope). A module stands for everything in it.

{out_of_scope}
"""
OWN_NAMES = """\
# Oarlock's own names

`python docs/generate.py` writes this page. These names are Oarlock's own, or come from Paddle 2.
[Tensor kinds](../tensor-kinds.md), [debugging](../debugging.md) and [custom ops](../custom-ops.md) describe
them.

{additions}
"""
# Paddle has a module of this name too, but an unrelated one.
OWN_MODULES = ("oarlock.ops", "oarlock.ops.formula")
# Paddle 3 has no such module to compare with, and fluid.md lists its names.
FLUID = "oarlock.fluid"


def public_modules(module: ModuleType = oarlock, path: str = "oarlock") -> Iterator[tuple[str, ModuleType]]:
    yield path, module
    for name in sorted(module.__all__):
        if inspect.ismodule(member := getattr(module, name)) and f"{path}.{name}" != FLUID:
            yield from public_modules(member, f"{path}.{name}")


def public(names: Iterable[str]) -> set[str]:
    return {name for name in names if not name.startswith("_")}


def our_names() -> dict[str, set[str]]:
    """A tensor function counts where users call it, which is at the top level if it is there."""
    names = {path: public(module.__all__) for path, module in public_modules()}
    names["oarlock"] = {name for name in names["oarlock"] if not refusal(f"paddle.{name}")}
    names["oarlock.tensor"] -= names["oarlock"]
    variable = oarlock.static.Variable(oarlock.static.Program().global_block(), "x", None)
    names[VARIABLE] = public([*dir(variable), *variable.methods])
    return {path: ours | in_place_names(path, ours) for path, ours in names.items()}


def names_of(module: ModuleType) -> PaddleNames:
    """Listed are a module's `__all__`, and its modules that have one. What it only imports is left out."""
    submodules = public(each.name for each in pkgutil.iter_modules(getattr(module, "__path__", [])))
    listed = public(getattr(module, "__all__", ()))
    unlisted = set(submodules)
    for name in public(vars(module)):
        member = getattr(module, name)
        if not inspect.ismodule(member):
            if str(getattr(member, "__module__", "")).startswith("paddle"):
                unlisted.add(name)
        elif name in submodules and getattr(member, "__all__", None):
            listed.add(name)
    return PaddleNames(frozenset(listed), frozenset(unlisted - listed))


def installed_paddle_names() -> dict[str, PaddleNames]:
    import paddle

    paths = [path for path, _ in public_modules() if path not in OWN_MODULES]
    names = {path: names_of(functools.reduce(getattr, path.split(".")[1:], paddle)) for path in paths}
    attributes = frozenset(public(dir(paddle.pir.Value)))
    methods = attributes.intersection(paddle.tensor.tensor_method_func)
    return names | {VARIABLE: PaddleNames(methods, attributes - methods)}


def write_paddle_names() -> None:
    lines = (
        " ".join([path, group, *sorted(members)]) + "\n"
        for path, names in installed_paddle_names().items()
        for group, members in names._asdict().items()
    )
    NAMES_FILE.write_text("".join(lines), encoding="ascii")
    paddle_names.cache_clear()


def spelled(names: Iterable[str]) -> str:
    return " ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.lower(), name)))


def coverage_table() -> list[str]:
    rows = ["| Module | Have | Lack | Names |", "|---|--:|--:|---|"]
    every = our_names()
    for path, ours in every.items():
        if path in OWN_MODULES:
            continue
        if path not in paddle_names():
            raise LookupError(f"{path} is a new module; run python docs/generate.py --from-paddle")
        theirs = paddle_names()[path]
        have, lack = ours & theirs.every, theirs.listed - ours
        if path == VARIABLE:
            # These would repeat the first row.
            shown = f"The tensor functions that take a tensor first, and {spelled(have - every['oarlock'])}"
        else:
            shown = spelled(have)
        folded = f" <details><summary>Lacking</summary>{spelled(lack)}</details>" if lack else ""
        if have or lack:
            rows.append(f"| `{path}` | {len(have)} | {len(lack)} | {shown}{folded} |")
    return rows


def additions_table() -> list[str]:
    rows = ["| Module | Names |", "|---|---|"]
    for path, ours in our_names().items():
        own = ours if path in OWN_MODULES else ours - paddle_names()[path].every
        if own and path != VARIABLE:
            rows.append(f"| `{path}` | {spelled(own)} |")
    return rows


def out_of_scope_table() -> list[str]:
    rows = ["| Left out | Instead | Names |", "|---|---|---|"]
    for title, instead, names, methods in SUBJECTS:
        rows.append(
            f"| {title} | {instead} | {spelled(names.split())} {spelled(methods.split())}".rstrip() + " |"
        )
    return rows


def fresh_pages() -> dict[Path, str]:
    """What each page should hold."""
    return {
        REFERENCE / "paddle-names.md": PADDLE_NAMES.format(
            coverage="\n".join(coverage_table()), out_of_scope="\n".join(out_of_scope_table())
        ),
        REFERENCE / "own-names.md": OWN_NAMES.format(additions="\n".join(additions_table())),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--from-paddle", action="store_true", help="needed when Oarlock gains a module")
    if parser.parse_args().from_paddle:
        write_paddle_names()
    for path, text in fresh_pages().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
