"""The long tests of a long-lived process. `make soak` runs them, and prints their figures."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest


@pytest.fixture
def report(capsys):
    def show(text):
        with capsys.disabled():
            print(f"\n  {text}", end=" ")

    return show


@pytest.fixture
def in_new_process():
    """Memory that earlier tests have freed would hide growth."""

    def call(function, *arguments):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()

    return call
