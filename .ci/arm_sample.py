"""The pytest plugin of `make test-arm` under emulation, which runs code about ten times slower than the host.

It runs a seeded sample of the test functions that are marked `arm`. LLVM would take three quarters of the
time, so the host's build of the same LLVM generates the machine code that the emulated process loads.
"""

import functools
import itertools
import math
import os
import pickle
import random
import re
import subprocess
import sys

import pytest

from oarlock.kernels.cpu.codegen import jit

# These cases run no code for NEON, or imitate another processor.
_ELSEWHERE = re.compile(r"[\[-](reference|baseline|avx|portable_)")
emulated_object_code = jit.object_code


def pytest_addoption(parser):
    parser.addoption("--host-python", help="the interpreter whose LLVM generates the code")
    parser.addoption("--part", type=int, default=0, help="which part of the sample to run, from 0")
    parser.addoption("--parts", type=int, default=1, help="into how many parts the sample is dealt")
    parser.addoption("--sample-scale", type=float, default=1, help="multiplies the size of the sample")


def pytest_configure(config):
    if python := config.getoption("host_python"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        server = subprocess.Popen([python, "-m", __name__], start_new_session=True, **pipes)
        config.add_cleanup(server.communicate)
        jit.object_code = functools.partial(_ask, server, os.getpid())


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(obj):
    """Drops what is not marked before its cases are listed, which takes seconds."""
    return None if any(mark.name == "arm" for mark in getattr(obj, "pytestmark", ())) else []


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Each function gives as many cases as its marker says. Most are dealt out among the parts."""
    seed, scale, part, parts = map(config.getoption, ("first_seed", "sample_scale", "part", "parts"))
    relevant = [each for each in items if not _ELSEWHERE.search(each.name)]
    dealt, chosen = [], set()
    for _, group in itertools.groupby(relevant, lambda item: item.nodeid.partition("[")[0]):
        # Each case draws its own number, so a new case displaces at most one other.
        cases = sorted(group, key=lambda item: random.Random(f"{seed} {item.nodeid}").random())
        options = cases[0].get_closest_marker("arm").kwargs
        sample = cases[: math.ceil(options.get("cases", 1) * scale)]
        (chosen.update if options.get("on_each") else dealt.extend)(sample)
    chosen.update(dealt[part::parts])
    config.hook.pytest_deselected(items=[each for each in items if each not in chosen])
    items[:] = [each for each in items if each in chosen]


def _ask(server, owner, module, target):
    """The JIT holds its lock meanwhile, so threads take turns. A forked child may not share the pipes."""
    if os.getpid() != owner:
        return emulated_object_code(module, target)
    pickle.dump((str(module), target, jit.llvm.get_default_triple()), server.stdin)
    server.stdin.flush()
    return pickle.load(server.stdout)


def _serve():
    from support.cross_compiling import machine_for

    while sys.stdin.buffer.peek(1):
        text, target, triple = pickle.load(sys.stdin.buffer)
        machine = machine_for(triple, target.cpu, target.features)
        jit._generating_machine = {target: machine}.get
        pickle.dump(jit.object_code(text, target), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
