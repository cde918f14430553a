"""The disk cache saves compiling, and whatever state it is in, results are right."""

import os
import subprocess
import sys

import numpy as np
import pytest

from oarlock import static
from oarlock.kernels.cpu import disk_cache, jit


@pytest.fixture
def compiled_by_a_run(monkeypatch, tmp_path):
    """Runs a program as a new process would, and returns how many kernels that compiled."""
    real, compiled = jit.object_code, []
    monkeypatch.setattr(jit, "object_code", lambda *given: compiled.append(given) or real(*given))
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "cache"))

    def run(factor=3.0):
        monkeypatch.setattr(jit, "_cache", {})
        compiled.clear()
        with static.program_guard(program := static.Program()):
            x = static.data("x", [None])
            results = [(x * factor).sin(), x.max()]
        values = static.Executor("cpu").run(program, {"x": [1, 2]}, results)
        np.testing.assert_allclose(np.hstack(values), [np.sin(factor), np.sin(2 * factor), 2], rtol=1e-6)
        return len(compiled)

    return run


def test_a_second_run_compiles_nothing_even_with_another_constant(compiled_by_a_run):
    assert compiled_by_a_run() >= 2
    assert compiled_by_a_run() == compiled_by_a_run(0.25) == 0


def test_a_python_with_other_objects_shares_nothing(compiled_by_a_run, monkeypatch):
    compiled_by_a_run()
    monkeypatch.setattr(jit, "_OBJECT_HEADER", jit._OBJECT_HEADER + 16)
    assert compiled_by_a_run() >= 2


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped", "swapped"])
def test_a_damaged_entry_is_compiled_again(compiled_by_a_run, tmp_path, damage):
    compiled_by_a_run()
    entries = sorted((tmp_path / "cache").iterdir())
    contents = [entry.read_bytes() for entry in entries]
    for number, (entry, content) in enumerate(zip(entries, contents, strict=True)):
        flipped = content[:99] + bytes([content[99] ^ 1]) + content[100:]
        entry.write_bytes(
            {"cut": content[:-40], "empty": b"", "flipped": flipped, "swapped": contents[number - 1]}[damage]
        )
    assert compiled_by_a_run() == 2
    assert compiled_by_a_run() == 0


@pytest.mark.parametrize("folder", ["", "file/below", "open"])
def test_without_a_usable_folder_nothing_is_kept(compiled_by_a_run, monkeypatch, tmp_path, folder):
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    monkeypatch.setenv("OARLOCK_CACHE_DIR", folder and str(tmp_path / folder))
    compiled_by_a_run()
    assert compiled_by_a_run() == 2
    assert not list(tmp_path.rglob("*.kernel"))


def test_the_oldest_entries_go_first(monkeypatch, tmp_path):
    monkeypatch.setattr(disk_cache, "_MOST_ENTRIES", 4)
    for age, name in enumerate("abcde"):
        disk_cache.write(entry := tmp_path / f"{name}.kernel", b"code")
        os.utime(entry, (age, age))
    disk_cache.write(tmp_path / "00.kernel", b"code")
    assert sorted(each.stem for each in tmp_path.iterdir()) == ["00", "d", "e"]


SHARING = """
import numpy as np
from oarlock import static
x = static.data("x", [3, 3])
assert static.Executor().run(feed={"x": np.ones((3, 3), "float32")}, fetch_list=[(x @ x).sum()]) == [27]
"""


def test_processes_can_fill_one_cache_at_once(tmp_path):
    environment = os.environ | {"OARLOCK_CACHE_DIR": str(tmp_path)}
    for count in (3, 1):
        children = [subprocess.Popen([sys.executable, "-c", SHARING], env=environment) for _ in range(count)]
        assert [child.wait() for child in children] == [0] * count
    assert all(disk_cache.read(entry) for entry in tmp_path.iterdir())
