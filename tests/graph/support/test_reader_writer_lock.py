"""The lock of a scope: who waits for whom, in what order, and that asking again never deadlocks."""

import itertools
import sys
import threading

import pytest

from oarlock.graph.support.reader_writer_lock import ReaderWriterLock
from support.concurrency import PATIENCE, held_by_another_thread, in_thread, together, wait_until, waiting


@pytest.fixture
def lock():
    return ReaderWriterLock()


@pytest.mark.parametrize("first_writes", [False, True])
@pytest.mark.parametrize("second_writes", [False, True])
def test_only_readers_go_side_by_side(lock, first_writes, second_writes):
    with held_by_another_thread(lock, first_writes):
        later = in_thread(lock.call, second_writes, abs, -1)
        wait_until(lambda: later.done() or waiting(lock))
        if first_writes or second_writes:
            assert not later.done()
        else:
            assert later.result(PATIENCE) == 1
    assert later.result(PATIENCE) == 1


def test_requests_are_granted_in_order_of_arrival(lock):
    order, futures = [], []
    with lock.reading():
        for number, is_writer in enumerate([True, False, True, True, False]):
            futures.append(in_thread(lock.call, is_writer, order.append, number))
            wait_until(lambda: waiting(lock) == len(futures))
    for future in futures:
        future.result(PATIENCE)
    assert order == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("writes", [False, True])
def test_a_holder_that_asks_again_passes_the_queue(lock, writes):
    order = []
    with lock.reading():
        queued = in_thread(lock.call, True, order.append, "queued")
        wait_until(lambda: waiting(lock))
        lock.call(writes, order.append, "inner")
    queued.result(PATIENCE)
    assert order == ["inner", "queued"]


def test_a_reader_that_asks_to_write_waits_for_the_other_readers(lock):
    with lock.reading():
        upgrade = in_thread(lock.call, False, lock.call, True, abs, -1)
        wait_until(lambda: upgrade.done() or any(each[1] for each in lock._live_requests()))
        assert not upgrade.done()
    assert upgrade.result(PATIENCE) == 1


def test_readers_that_all_ask_to_write_do_so_one_at_a_time(lock):
    all_read, count = threading.Barrier(4), [0]

    def add():
        before = count[0]
        threading.Event().wait(0.0002)
        count[0] = before + 1

    def upgrade(_):
        for _ in range(25):
            with lock.reading():
                lock.call(True, add)
        all_read.wait(PATIENCE)
        with lock.reading():
            all_read.wait(PATIENCE)
            lock.call(True, add)

    together(4, upgrade)
    assert count == [104] and not lock._live_requests()


def read_in_a_block(lock):
    with lock.reading():
        abs(-1)


@pytest.mark.parametrize("use", [lambda lock: lock.call(False, lock.call, True, abs, -1), read_in_a_block])
def test_an_interrupt_at_any_call_leaves_it_free(lock, use):
    """That holds even while the exception is kept, as a notebook keeps it."""
    for moment in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, events=events, moment=moment):
            if event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            use(lock)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            assert in_thread(lock.call, True, abs, -1).result(PATIENCE) == 1
    assert moment > 10


def test_no_writer_overlaps_anyone_however_often_threads_switch(lock):
    inside = []

    def work(is_writer):
        inside.append(is_writer)
        for _ in range(20):
            seen = inside.copy()
            assert seen == [True] or True not in seen
        inside.remove(is_writer)

    def use(number):
        for count in range(1500):
            if (number + count) % 7 == 0:
                with lock.reading():
                    work(False)
            else:
                lock.call(is_writer := (number + count) % 3 == 0, work, is_writer)

    together(4, use)
    assert not lock._live_requests()
