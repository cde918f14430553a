"""Counts what a step costs the host on the emulated GPU."""

import collections
import contextlib

import pytest

from oarlock.kernels.gpu.binding import KernelBinder
from support.emulated_gpu.emulated_cupy import Graph, Stream


@contextlib.contextmanager
def counting():
    """Yields a counter of waits, binds, captures, replays and launches.

    The launches are the kernels, library calls and copies that Python queues outside any graph. Uploads,
    downloads and the write of a control block are among them.
    """
    counts, replaying = collections.Counter(), []
    issue, replay = Stream.issue, Graph.replay

    def counted_issue(stream, work):
        counts.update(["launches"] if stream.graph is None and not replaying else [])
        issue(stream, work)

    def counted_replay(graph, stream):
        counts["replays"] += 1
        replaying.append(graph)
        try:
            replay(graph, stream)
        finally:
            replaying.pop()

    def count(owner, method, name):
        real = getattr(owner, method)

        def counted(*arguments):
            counts[name] += 1
            return real(*arguments)

        patch.setattr(owner, method, counted)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stream, "issue", counted_issue)
        patch.setattr(Graph, "replay", counted_replay)
        count(Stream, "synchronize", "waits")
        count(Stream, "begin_capture", "captures")
        count(KernelBinder, "bind", "binds")
        yield counts
