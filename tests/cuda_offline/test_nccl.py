"""Two MPI ranks on emulated GPUs, and the emulation's NCCL against CuPy's."""

import inspect
import json
import pickle
import re
import subprocess
import sys

from support.emulated_gpu import emulated_nccl
from support.ranks import cases, healthy
from support.ranks.launching import launch

# CuPy's binding loads with an empty library in NCCL's place, which saves a download of 200 MB.
DESCRIBE_BINDING = """
import ctypes, importlib, json, os, sys
import cupy
ctypes.CDLL(sys.argv[1])
sys.setdlopenflags(os.RTLD_LAZY)
spec = importlib.util.find_spec("cupy_backends.cuda.libs.nccl")
spec.loader.exec_module(binding := importlib.util.module_from_spec(spec))
members = vars(binding) | vars(binding.NcclCommunicator)
print(json.dumps({name: each if type(each) is int else each.__doc__ for name, each in members.items()}))
"""


def test_two_ranks_give_the_weights_of_one_process_and_name_a_stuck_one(tmp_path):
    job = launch(2, "-m", emulated_nccl.__name__, tmp_path)
    assert job.returncode != 0, job.stdout
    raised, _, fatal = job.stdout.partition("ends the job: ")
    assert raised.count("on gpu for rank 1:\n  rank 1: not there yet; the script is at") == 2, job.stdout
    assert "on gpu for rank 1:\n  rank 1: not there yet; the device is busy" in fatal, job.stdout
    found = [pickle.loads((tmp_path / f"rank-{rank}").read_bytes()) for rank in range(2)]
    for name in emulated_nccl.TRAINED:
        cases.assert_as_on_the_whole_batch(name, [each[name] for each in found])
    for each in found:
        healthy.assert_collectives(each["collectives"], 2)


def test_the_emulation_has_cupys_names_constants_and_parameters(tmp_path):
    library = tmp_path / "libnccl.so.2"
    command = ["c++", "-shared", f"-Wl,-soname,{library.name}", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=b"", check=True)
    real = json.loads(subprocess.check_output([sys.executable, "-c", DESCRIBE_BINDING, library]))
    assert emulated_nccl.CONSTANTS.items() <= real.items()
    assert {"NcclError", "get_unique_id", "groupStart", "groupEnd"} <= real.keys()
    ours = emulated_nccl.NcclCommunicator
    for function in (ours, ours.abort, ours.allReduce, ours.broadcast):
        declared = re.search(r"\((.*?)\)", real[function.__name__])[1].split(", ")
        required = [each.split()[-1] for each in declared if each and "=" not in each]
        assert required == [*inspect.signature(function).parameters]
