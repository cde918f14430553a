"""Which tests run under `--short`, as in `make test-versions`, on other versions of Python and its packages.

Every test function of the files in `_WHOLE` runs. Of the other functions one in six runs, and at least one
of each file. A function runs for one of its instances, and for one more in every hundred. A hash of their
names picks them, so every run picks the same.
"""

import zlib
from collections import defaultdict

_FUNCTION_SHARE, _INSTANCE_SHARE = 6, 100
_WHOLE = (
    # These depend on CPython's and NumPy's C structures, signal handling, reference counts or bytecode.
    "executor/runtime/test_repeated_runs.py",
    "executor/runtime/test_interrupts.py",
    "executor/runtime/test_fork.py",
    "kernels/cpu/test_large_results.py",
    "kernels/cpu/test_platforms.py",
    "graph/support/test_reader_writer_lock.py",
    "api/compat/test_missing_names.py",
    # These depend on `multiprocessing`, and on the private parts of `numpy.random`.
    "api/io/test_start_methods.py",
    "api/io/test_process_seeds.py",
    # This has the op table, whose reference kernels call most of the NumPy that Oarlock uses.
    "graph/ops/test_ops.py",
    # These are the main users of networkx, safetensors and pickle.
    "graph/test_networkx.py",
    "executor/planner/test_minimum_cut.py",
    "api/saving/test_saved_files.py",
)
# Of these files only the function named runs, since the others take long. It stands for mpi4py.
_ONLY = {"api/test_distributed.py": "test_a_failing_rank_ends_the_job_with_its_error"}


def _hash(name):
    return zlib.crc32(name.encode())


def left_out(items, tests_folder):
    whole = {tests_folder / name for name in _WHOLE}
    only = {tests_folder / name: function for name, function in _ONLY.items()}
    assert all(path.exists() for path in (*whole, *only)), "a file of the short suite has moved"
    files = defaultdict(lambda: defaultdict(list))
    for item in items:
        files[item.path][item.originalname].append(item)
    for path, functions in files.items():
        if path in only:
            assert only[path] in functions, f"{path} has no {only[path]}"
            chosen = {only[path]}
        else:
            chosen = {name for name in functions if path in whole or not _hash(name) % _FUNCTION_SHARE}
        for name, instances in functions.items():
            is_run = name in (chosen or {min(functions, key=_hash)})
            # Reference mode has none of the native code that the suite is for, so it comes last.
            instances.sort(key=lambda item: ("reference" in item.name, _hash(item.name)))
            yield from instances[1 + len(instances) // _INSTANCE_SHARE if is_run else 0 :]
