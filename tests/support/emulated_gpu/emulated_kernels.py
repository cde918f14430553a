"""CuPy's modules without a GPU: NVRTC compiles for sm_90, and the host's C++ compiler for the CPU."""

import ctypes
import functools
import json
import math
import re
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import NamedTuple

from cupy.cuda import driver, nvrtc

SHIM = Path(__file__).with_name("shim.h")
# A misaligned wide access would fault on the device, so it does here.
COMPILER = [
    "c++",
    "-std=c++17",
    "-w",
    "-fPIC",
    "-pipe",
    "-fno-exceptions",
    "-ffp-contract=off",
    "-U_FORTIFY_SOURCE",
    # This leaves out the special functions of <cmath>, whose templates would take a third of each compile.
    "-D_GLIBCXX_BITS_SPECFUN_H",
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
]


@functools.cache
def precompiled_shim():
    """Its folder. Reading the system's headers would otherwise be most of each compile."""
    folder = tempfile.TemporaryDirectory()
    subprocess.run([*COMPILER, "-x", "c++-header", shutil.copy(SHIM, folder.name)], check=True)
    return folder


class Entry(NamedTuple):
    """What NVRTC's PTX says of a kernel."""

    types: list[str]
    most_threads: int
    has_barriers: bool


def entries(code, options):
    program = nvrtc.createProgram(code, "kernels.cu", [], [])
    try:
        # `--minimal` spares NVRTC the declarations for textures and for CUDA's runtime, which no kernel uses.
        nvrtc.compileProgram(program, [f"-arch={Module.architecture}", "--minimal", *options])
        assert nvrtc.getCUBIN(program)
        ptx = nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError:
        raise AssertionError(f"{nvrtc.getProgramLog(program)}\n{code}") from None
    finally:
        nvrtc.destroyProgram(program)
    found = re.findall(r"\.entry (\w+)\((.*?)\)(.*?)(?=\.entry |\Z)", ptx, re.DOTALL)
    return {
        name: Entry(
            re.findall(r"\.param \.(\w+)", parameters),
            int(bound[1]) if (bound := re.search(r"\.maxntid (\d+)", body)) else 1024,
            bool(re.search(r"\bbar(rier)?\.|\.sync\b", body)),
        )
        for name, parameters, body in found
    }


def compile_using_nvrtc(source, options):
    """The work is left to `Module.load`, so this binary is the source."""
    return json.dumps([source, options]).encode(), None


class Module:
    # A GPU runs threads in no fixed order. Ranks set this differently, so that they do not agree by luck.
    is_mirrored = False
    architecture = "sm_90"

    def load(self, cubin):
        code, options = json.loads(cubin)
        self.entries = entries(code, options)
        launchers = [
            f'extern "C" bool launch_{name}(const unsigned* shape, const long long* words) {{ return launch('
            f"[] {{ {name}({', '.join(f'arguments[{index}]' for index in range(len(types)))}); }}, "
            f"{int(has_barriers)}, shape, words); }}"
            for name, (types, _, has_barriers) in self.entries.items()
        ]
        with tempfile.TemporaryDirectory() as folder:
            command = [
                *COMPILER,
                "-include",
                f"{precompiled_shim().name}/shim.h",
                "-shared",
                "-nostdlib",
                "-x",
                "c++",
                "-",
            ]
            source = "\n".join([code, *launchers])
            subprocess.run(
                [*command, "-lm", "-lc", "-lgcc", "-o", f"{folder}/kernels.so"],
                input=source,
                text=True,
                check=True,
            )
            self.library = ctypes.CDLL(f"{folder}/kernels.so")

    def get_function(self, name):
        return Function(self, name)


class Function:
    def __init__(self, module, name):
        self.module, self.entry, self.run = module, module.entries[name], module.library[f"launch_{name}"]
        self.run.restype = ctypes.c_bool
        self.most_shared_bytes = 48 * 1024

    @property
    def ptr(self):
        return self

    def set_attribute(self, attribute, value):
        # A GPU of compute capability 7.5 has the least shared memory.
        assert attribute == driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES and value <= 64 * 1024
        self.most_shared_bytes = value

    def __call__(self, grid, block, arguments, shared_mem=0, stream=None):
        # CuPy passes a Python int as 64 bits, and checks nothing.
        assert all(type(argument) is int for argument in arguments), arguments
        assert len(arguments) == len(self.entry.types) and set(self.entry.types) <= {"u64", "b64"}
        assert type(grid) is type(block) is tuple and min(*grid, *block) >= 1 and len(block) <= 2
        assert grid[0] < 2**31 and max(grid[1:], default=1) < 2**16, grid
        assert math.prod(block) <= self.entry.most_threads and shared_mem <= self.most_shared_bytes
        words = (ctypes.c_int64 * len(arguments))(*arguments)
        run, shape = self.run, (*(*grid, 1, 1)[:3], *(*block, 1)[:2], shared_mem, self.module.is_mirrored)
        if stream.graph is not None:
            stream.graph.modules.add(weakref.ref(self.module))

        def work():
            assert run((ctypes.c_uint * 7)(*shape), words), (
                "threads disagree about a barrier, or write past their shared memory"
            )

        stream.issue(work)
