"""What we call in CuPy, cuBLAS and cuDNN exists, with the arguments that we pass."""

import ast
import functools
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import cupy
import pytest

import oarlock
from oarlock.kernels import gpu, reference
from oarlock.kernels.gpu.cublas import CUBLAS
from oarlock.kernels.gpu.cudnn import CUDNN
from oarlock.kernels.gpu.devices import device_count
from oarlock.kernels.reference import elementwise

# The names under which the source holds CuPy's modules and objects.
ROOTS = {
    "xp": cupy,
    "cupy": cupy,
    "cuda": cupy.cuda,
    "_cuda": cupy.cuda,
    "driver": cupy.cuda.driver,
    "runtime": cupy.cuda.runtime,
    "stream": cupy.cuda.Stream,
    "_stream": cupy.cuda.Stream,
    "_outer_stream": cupy.cuda.Stream,
    "graph": cupy.cuda.Graph,
    "module": cupy.cuda.Module,
}


def uses():
    for package in (gpu, reference):
        for path in Path(package.__file__).parent.rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Attribute):
                    *owners, _ = names = ast.unparse(node).split(".")
                    first = next((index for index, name in enumerate(owners) if name in ROOTS), None)
                    if first is not None and all(name.isidentifier() for name in names[first:]):
                        yield tuple(names[first:])


def test_every_cupy_name_that_we_use_exists():
    by_table = [*elementwise._SAME_NAME.split(), *elementwise._OTHER_NAME.values()]
    # A stream's pointer is set when it is made, which takes a GPU.
    used = {*(each for each in uses() if each[-1] != "ptr"), *(("xp", name) for name in by_table)}
    assert ("runtime", "memcpyAsync") in used and len(used) > 60
    for root, *names in used:
        functools.reduce(getattr, names, ROOTS[root])


def declared_letters(declaration):
    """A parameter list from a header, in the notation of `Library`."""
    letters = ""
    for parameter in declaration.split(","):
        is_pointer = re.search(r"\*|Handle_t|Descriptor_t|Stream_t", parameter)
        letters += (
            "p" if is_pointer else "l" if "long long" in parameter else "z" if "size_t" in parameter else "i"
        )
    return letters


@pytest.mark.parametrize(("library", "package"), [(CUBLAS, "nvidia-cublas"), (CUDNN, "nvidia-cudnn-cu13")])
def test_library_functions_exist_and_match_their_headers(library, package):
    headers = [file.read_text() for file in importlib.metadata.files(package) if file.suffix == ".h"]
    code = re.sub(r"/\*.*?\*/", "", "\n".join(headers), flags=re.DOTALL)
    for name, letters in library.signatures.items():
        declaration = re.search(rf"\b{name}\(([^)]*)\);", code)
        assert declared_letters(declaration[1]) == letters, name
        assert len(getattr(library._loaded, name).argtypes) == len(letters)


def test_without_a_gpu_the_error_says_why():
    if device_count():
        pytest.skip("this machine has a GPU")
    attempt = [sys.executable, "-c", f"import {oarlock.__name__}; oarlock.static.Executor('gpu')"]
    assert re.search(
        "driver is missing|found no GPU", subprocess.run(attempt, capture_output=True, text=True).stderr
    )
