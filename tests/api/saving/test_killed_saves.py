"""A save of several files leaves a whole checkpoint, wherever it is killed and whoever else saves."""

import errno
import itertools
import os
import pickle
import shutil
import signal
import sys
import threading

import numpy as np
import pytest

import oarlock
from oarlock import fluid, static

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="it forks, and makes links"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
# Python raises these audit events just before it touches the disk.
STEPS = {"open", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir", "os.truncate"}
NAMES = ("w", "scope/b", "moment")


@pytest.fixture(autouse=True)
def program():
    for name in NAMES[:2]:
        static.create_parameter([3], "float32", name)
    static.create_global_var([3], 0.0, "float32", persistable=True, name=NAMES[2])
    return static.default_main_program()


@pytest.fixture(autouse=True)
def no_waits_for_the_disk(monkeypatch):
    """What a killed process has written is kept without them, and these tests save hundreds of times."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def fill(value):
    static.set_program_state(static.default_main_program(), {each: np.full(3, value, "f4") for each in NAMES})


def save(kind, folder, value):
    with static.scope_guard(static.Scope()):
        fill(value)
        if kind == "pair":
            static.save(static.default_main_program(), folder / "m.pdparams")
        else:
            fluid.io.save_persistables(static.Executor(), folder)


def only_value(arrays):
    assert sorted(arrays) == sorted(NAMES)
    (value,) = {each for array in arrays.values() for each in array.tolist()}
    return value


def loaded(kind, folder):
    return only_value(static.load_program_state(folder / "m" if kind == "pair" else folder))


def read_by_others(kind, folder):
    """As Paddle reads the files, or a script that copies them: with no knowledge of the journal."""
    if kind == "pair":
        weights, state = (pickle.loads((folder / name).read_bytes()) for name in ("m.pdparams", "m.pdopt"))
        arrays = weights | state
    else:
        arrays = {name: np.frombuffer((folder / name).read_bytes()[-12:], "f4") for name in NAMES}
    return only_value(arrays) if len({each.tobytes() for each in arrays.values()}) == 1 else "mixed"


def in_child(work):
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = work() or 0
        finally:
            os._exit(status)
    return child


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def is_stopped_at(step, work, how="killed"):
    """Runs `work` in a child, which is killed at that step or gets an error from it, if it has so many."""

    def run():
        steps = itertools.count()

        def stop(event, _):
            if event in STEPS and next(steps) == step:
                if how == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, "No space left on device")

        sys.addaudithook(stop)
        try:
            work()
        except OSError as error:
            assert error.errno == errno.ENOSPC
        return 2 if next(steps) > step else 0

    status = status_of(in_child(run))
    assert status in (0, 2, -signal.SIGKILL)
    return status != 0


@pytest.fixture(params=[True, False], ids=["links", "no links"])
def has_links(request, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not request.param:
        monkeypatch.setattr(os, "link", refuse)
    return request.param


def assert_tidy(folder):
    assert not [each for each in folder.rglob("*") if each.name.startswith(".") or each.is_symlink()]


@pytest.mark.parametrize("how", ["killed", "failed"])
@pytest.mark.parametrize("kind", ["pair", "folder"])
def test_a_save_may_stop_at_any_step(tmp_path, kind, how, has_links):
    found, seen = [], []
    for step in itertools.count():
        save(kind, folder := tmp_path / str(step), 1)
        if not is_stopped_at(step, lambda: save(kind, folder, 2), how):
            break
        assert not any(each.is_symlink() for each in folder.rglob("*"))
        seen.append(read_by_others(kind, folder))
        # This copy has new dates and inodes.
        copy = shutil.copytree(folder, tmp_path / f"copy {step}", copy_function=shutil.copy)
        found.append(loaded(kind, copy))
        assert read_by_others(kind, copy) == found[-1]
        # A save need not be preceded by a load.
        save(kind, folder, 3)
        assert loaded(kind, folder) == read_by_others(kind, folder) == 3
        assert_tidy(folder)
    assert set(found) == {1, 2} and (how == "failed" or found == sorted(found))
    # Only a stop between two of the renames leaves a mix.
    assert seen.count("mixed") == (1 if kind == "pair" else len(NAMES) - 1)
    assert_tidy(folder)


@pytest.mark.parametrize("is_paddles", [False, True], ids=["over ours", "over Paddle's"])
def test_the_two_files_may_be_moved_away_after_a_kill_at_any_step(tmp_path, is_paddles):
    found = []
    for step in itertools.count():
        save("pair", folder := tmp_path / str(step), 1)
        if is_paddles:
            for file in folder.iterdir():
                file.write_bytes(pickle.dumps(pickle.loads(file.read_bytes())))
        if not is_stopped_at(step, lambda: save("pair", folder, 2)):
            break
        (archive := tmp_path / f"archive {step}").mkdir()
        for suffix in (".pdparams", ".pdopt"):
            shutil.move(folder / f"m{suffix}", archive / f"best{suffix}")
        save("pair", folder, 3)
        assert_tidy(folder)
        found.append(only_value(static.load_program_state(archive / "best")))
    assert set(found) == {1, 2} and found == sorted(found)


def test_a_save_over_another_ends_as_the_same_files_as_a_first_save(tmp_path):
    for name, value in [("first", 2), ("second", 1), ("second", 2)]:
        save("pair", tmp_path / name, value)
    for name in ("m.pdparams", "m.pdopt"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()


@pytest.mark.parametrize("kind", ["pair", "folder"])
def test_a_killed_first_save_leaves_all_or_nothing(tmp_path, kind, has_links):
    save(kind, tmp_path / "to import what a save needs", 0)
    outcomes = set()
    for step in itertools.count():
        folder = tmp_path / str(step)
        if not is_stopped_at(step, lambda: save(kind, folder, 1)):  # noqa: B023
            break
        if os.path.lexists(folder / "m.pdparams"):
            assert read_by_others(kind, folder) == 1
        try:
            outcomes.add(loaded(kind, folder))
        except FileNotFoundError:
            outcomes.add(None)
    assert outcomes == {None, 1}


def kill_between_the_files(folder, kind="pair"):
    """Saves 1, and kills a save of 2 when only its first file is in place."""
    save(kind, folder, 1)

    def run():
        def stop(event, arguments):
            if event == "os.rename" and str(arguments[0]).endswith("/new/1"):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(stop)
        save(kind, folder, 2)

    assert status_of(in_child(run)) == -signal.SIGKILL


def test_the_load_that_finishes_a_killed_save_may_be_killed_too(tmp_path, has_links):
    for step in itertools.count():
        kill_between_the_files(folder := tmp_path / str(step))
        if not is_stopped_at(step, lambda: loaded("pair", folder)):
            break
        assert loaded("pair", folder) == 2
    assert step > 3


def test_files_that_are_written_after_a_kill_are_not_replaced_by_its_leftovers(tmp_path, has_links):
    kill_between_the_files(tmp_path)
    theirs = {name: np.full(3, 7, "f4") for name in NAMES}
    (tmp_path / "m.pdparams").write_bytes(pickle.dumps(theirs))
    (tmp_path / "m.pdopt").write_bytes(pickle.dumps({}))
    assert loaded("pair", tmp_path) == 7
    assert_tidy(tmp_path)


def test_files_may_be_renamed_after_a_kill(tmp_path):
    kill_between_the_files(tmp_path)
    for suffix in (".pdparams", ".pdopt"):
        (tmp_path / f"m{suffix}").rename(tmp_path / f"best{suffix}")
    save("pair", tmp_path, 3)
    assert only_value(static.load_program_state(tmp_path / "best")) == 2
    assert_tidy(tmp_path)


def test_a_folder_whose_mixed_files_are_taken_away_keeps_the_earlier_save(tmp_path):
    kill_between_the_files(folder := tmp_path / "d", "folder")
    for name in ("w", "scope", "moment"):
        shutil.move(folder / name, tmp_path)
    with pytest.warns(UserWarning, match="are kept in"):
        save("folder", folder, 3)
    save("folder", folder, 4)
    (kept,) = folder.glob(".*")
    assert (loaded("folder", kept), loaded("folder", folder)) == (1, 4)


def test_a_killed_save_in_a_folder_that_cannot_be_written_gives_no_mix(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    for kind in ("pair", "folder"):
        kill_between_the_files(tmp_path / kind, kind)
    monkeypatch.setattr(os, "replace", refuse)
    assert loaded("pair", tmp_path / "pair") == 2
    with pytest.raises(ValueError, match="killed halfway"):
        loaded("folder", tmp_path / "folder")


def test_the_users_links_and_permissions_are_kept(tmp_path):
    save("pair", store := tmp_path / "store", 0)
    (latest := tmp_path / "latest").mkdir()
    for name in ("m.pdparams", "m.pdopt"):
        (store / name).chmod(0o600)
        (latest / name).symlink_to(f"../store/{name}")
    kill_between_the_files(latest)
    assert loaded("pair", latest) == 2
    save("pair", latest, 3)
    assert read_by_others("pair", store) == 3
    assert [(each.is_symlink(), each.stat().st_mode & 0o777) for each in latest.iterdir()] == [
        (True, 0o600)
    ] * 2
    assert_tidy(store)


def test_a_save_that_cannot_replace_one_file_replaces_none(tmp_path):
    save("pair", tmp_path, 1)
    before = (tmp_path / "m.pdparams").read_bytes()
    (tmp_path / "m.pdopt").unlink()
    (tmp_path / "m.pdopt").symlink_to("m.pdparams")
    with pytest.raises(ValueError, match="they are one file"):
        save("pair", tmp_path, 2)
    (tmp_path / "m.pdopt").unlink()
    (tmp_path / "m.pdopt").mkdir()
    with pytest.raises(FileExistsError, match=r"m\.pdopt"):
        save("pair", tmp_path, 2)
    assert (tmp_path / "m.pdparams").read_bytes() == before


def test_a_journal_from_elsewhere_writes_nothing_outside_its_folder(tmp_path):
    save("pair", folder := tmp_path / "download", 1)
    (journal := folder / ".oarlock-0.saving").joinpath("new").mkdir(parents=True)
    (journal / "new" / "0").write_text("planted")
    (folder / ".oarlock-lock").touch()
    (folder / "up").symlink_to("..")
    (folder / "link").symlink_to("../outside")
    for name in ("../outside", "up/outside", "link"):
        (journal / "targets").write_text(f'[["{name}", "", "", null]]')
        assert loaded("pair", folder) == 1
        save("pair", folder, 1)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("kind", ["pair", "folder"])
@pytest.mark.filterwarnings("error:only .* is loaded")
def test_ranks_may_save_to_one_path_while_another_loads(tmp_path, kind, has_links):
    save(kind, tmp_path, 0)

    def saves(rank):
        for step in range(15):
            save(kind, tmp_path, 100 * rank + step)

    children = [in_child(lambda rank=rank: saves(rank)) for rank in range(3)]
    try:
        assert all(loaded(kind, tmp_path) % 100 < 15 for _ in range(60))
    finally:
        statuses = [status_of(child) for child in children]
    assert statuses == [0, 0, 0]
    assert loaded(kind, tmp_path) in (14, 114, 214)
    assert_tidy(tmp_path)


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "stream.pdparams")
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    oarlock.save({"epoch": 3}, pipe)
    reader.join(60)
    assert pipe.is_fifo() and pickle.loads(received[0]) == {"epoch": 3}
