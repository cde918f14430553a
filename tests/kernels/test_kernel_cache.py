"""The disk cache saves compiling, and whatever state it is in, results are right."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.kernels import disk_cache
from oarlock.kernels.cpu.codegen import jit
from oarlock.kernels.cpu.codegen.builder import Module
from oarlock.kernels.cpu.codegen.target import runnable_targets, using_target


@pytest.fixture
def compiled_by_a_run(monkeypatch, tmp_path):
    """Runs a program as a new process would, and returns how many kernels that compiled."""
    real, compiled = Module.include, []
    monkeypatch.setattr(Module, "include", lambda *given: compiled.append(given) or real(*given))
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


def test_kernels_that_were_compiled_together_are_found_alone(compiled_by_a_run, monkeypatch):
    names, values = (
        ["sin", "cos", "exp", "tanh", "sqrt", "log", "floor", "abs", "square"],
        np.float32([1, 2.5]),
    )
    for chosen in (names, *([name] for name in reversed(names))):
        monkeypatch.setattr(jit, "_cache", {})
        with static.program_guard(program := static.Program()):
            results = [getattr(oarlock, name)(static.data(name, [None])) for name in chosen]
        computed = static.Executor("cpu").run(program, dict.fromkeys(chosen, values), results)
        np.testing.assert_allclose(computed, [getattr(np, name)(values) for name in chosen], rtol=1e-6)
        monkeypatch.setattr(jit, "object_code", None)


def test_nothing_is_shared_once_a_late_import_may_have_met_other_source(
    compiled_by_a_run, monkeypatch, tmp_path
):
    monkeypatch.setattr(disk_cache, "_SOURCE", source := disk_cache._Source())
    (file := tmp_path / "generator.py").write_text("old")
    source._stamps[str(file)] = disk_cache._stamp(str(file))
    compiled_by_a_run()
    file.write_text("newer")
    assert compiled_by_a_run() == 0
    monkeypatch.setitem(sys.modules, "generator", sys)
    assert compiled_by_a_run() == compiled_by_a_run() == 2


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


@pytest.mark.skipif(os.name != "posix", reason="needs pipes, links and modes")
@pytest.mark.parametrize("kind", ["folder", "pipe", "huge", "endless", "dangling", "writable by a group"])
def test_an_entry_that_is_not_a_file_of_our_own_is_not_read(compiled_by_a_run, tmp_path, kind):
    compiled_by_a_run()
    for entry in list((tmp_path / "cache").iterdir()):
        if kind == "huge":
            os.truncate(entry, 2**40)
        elif kind == "writable by a group":
            entry.chmod(0o664)
        else:
            entry.unlink()
            if kind in ("folder", "pipe"):
                (os.mkdir if kind == "folder" else os.mkfifo)(entry)
            else:
                entry.symlink_to("/dev/zero" if kind == "endless" else "nowhere")
    assert compiled_by_a_run() == 2
    assert compiled_by_a_run() == (2 if kind == "folder" else 0)


@pytest.mark.skipif(os.name != "posix", reason="needs owners")
def test_in_a_groups_folder_only_our_own_entries_count(compiled_by_a_run, monkeypatch, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o775)
    compiled_by_a_run()
    assert compiled_by_a_run() == 0
    real = os.fstat
    monkeypatch.setattr(
        os, "fstat", lambda file: os.stat_result((*real(file)[:4], os.geteuid() + 1, *real(file)[5:]))
    )
    assert compiled_by_a_run() == 2


def test_a_folder_that_is_deleted_comes_back(compiled_by_a_run, tmp_path):
    compiled_by_a_run()
    shutil.rmtree(tmp_path / "cache")
    assert [compiled_by_a_run(), compiled_by_a_run()] == [2, 0]


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.ENOSPC])
@pytest.mark.parametrize("failing", ["open", "replace"])
def test_a_folder_that_refuses_a_write_is_left_clean(
    compiled_by_a_run, monkeypatch, tmp_path, failing, number
):
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr(os, failing, refuse)
        compiled_by_a_run()
        assert compiled_by_a_run() == 2
    assert not list((tmp_path / "cache").iterdir())


def test_each_cpu_target_has_entries_of_its_own(compiled_by_a_run):
    for expected in (True, False):
        for name in runnable_targets():
            with using_target(name):
                assert (compiled_by_a_run() >= 2) is expected


@pytest.mark.parametrize("folder", ["", "file/below", "open"])
def test_without_a_usable_folder_nothing_is_kept(compiled_by_a_run, monkeypatch, tmp_path, folder):
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    monkeypatch.setenv("OARLOCK_CACHE_DIR", folder and str(tmp_path / folder))
    compiled_by_a_run()
    assert compiled_by_a_run() == 2
    assert not list(tmp_path.rglob("*.kernel"))


def test_the_oldest_entries_go_first(tmp_path):
    shelf = disk_cache.KERNELS._replace(most=4)
    for age, name in enumerate("abcde"):
        disk_cache.write(shelf, entry := tmp_path / f"{name}.kernel", b"code")
        os.utime(entry, (age, age))
    (tmp_path / "folder.kernel").mkdir()
    os.utime(tmp_path / "folder.kernel", (0, 0))
    disk_cache.write(shelf, tmp_path / "00.kernel", b"code")
    assert sorted(each.stem for each in tmp_path.iterdir()) == ["00", "d", "e", "folder"]


SHARING = """
import numpy as np
from oarlock import static
x = static.data("x", [3, 3])
assert static.Executor().run(feed={"x": np.ones((3, 3), "float32")}, fetch_list=[(x @ x).sum()]) == [27]
"""


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_write_that_stops_halfway_leaves_nothing(tmp_path):
    limited = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)){SHARING}"
    subprocess.run(
        [sys.executable, "-Bc", limited], env=os.environ | {"OARLOCK_CACHE_DIR": str(tmp_path)}, check=True
    )
    assert not list(tmp_path.iterdir())


def test_processes_can_fill_one_cache_at_once(tmp_path):
    environment = os.environ | {"OARLOCK_CACHE_DIR": str(tmp_path)}
    for count in (3, 1):
        children = [subprocess.Popen([sys.executable, "-c", SHARING], env=environment) for _ in range(count)]
        assert [child.wait() for child in children] == [0] * count
    assert all(disk_cache.read(entry) for entry in tmp_path.iterdir())
