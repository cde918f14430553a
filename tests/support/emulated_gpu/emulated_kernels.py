"""CuPy's modules without a GPU: NVRTC compiles for sm_90, and the host's C++ compiler for the CPU."""

import ctypes
import functools
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from cupy.cuda import nvrtc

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
    "-fsanitize=alignment",
    "-fsanitize-undefined-trap-on-error",
]


@functools.cache
def precompiled_shim():
    """Its folder. Reading the system's headers would otherwise be most of each compile."""
    folder = tempfile.TemporaryDirectory()
    subprocess.run([*COMPILER, "-x", "c++-header", shutil.copy(SHIM, folder.name)], check=True)
    return folder


def parameter_types(code, options):
    """Each kernel's parameters, as NVRTC's PTX declares them."""
    program = nvrtc.createProgram(code, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["-arch=sm_90", *options])
        assert nvrtc.getCUBIN(program)
        ptx = nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError:
        raise AssertionError(f"{nvrtc.getProgramLog(program)}\n{code}") from None
    finally:
        nvrtc.destroyProgram(program)
    entries = re.findall(r"\.entry (\w+)\((.*?)\)", ptx, re.DOTALL)
    return {name: re.findall(r"\.param \.(\w+)", parameters) for name, parameters in entries}


def compile_using_nvrtc(source, options):
    """The work is left to `Module.load`, so this binary is the source."""
    return json.dumps([source, options]).encode(), None


class Module:
    # A GPU runs threads in no fixed order. Ranks set this differently, so that they do not agree by luck.
    is_mirrored = False

    def load(self, cubin):
        code, options = json.loads(cubin)
        self.types = parameter_types(code, options)
        bodies = dict(re.findall(r"(kernel_\w+)\((.*?)\n}", code, re.DOTALL))
        launchers = [
            f'extern "C" bool launch_{name}(const unsigned* shape, const long long* words) {{ return launch('
            f"[] {{ {name}({', '.join(f'arguments[{index}]' for index in range(len(types)))}); }}, "
            f"{int('__shared__' in bodies[name])}, shape, words); }}"
            for name, types in self.types.items()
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
        run = getattr(self.library, f"launch_{name}")
        run.restype = ctypes.c_bool

        def launch(grid, block, arguments, stream):
            # CuPy passes a Python int as 64 bits, and checks nothing.
            assert all(type(argument) is int for argument in arguments), arguments
            assert len(arguments) == len(self.types[name]) and set(self.types[name]) <= {"u64", "b64"}
            shape = (*grid, 1)[:2] + (*block, 1)[:2]
            assert min(shape) >= 1 and shape[0] < 2**31 and shape[1] < 2**16 and shape[2] * shape[3] <= 256, (
                shape
            )
            words = (ctypes.c_int64 * len(arguments))(*arguments)

            def work():
                geometry = (ctypes.c_uint * 5)(*shape, self.is_mirrored)
                assert run(geometry, words), "threads disagree about a barrier"

            stream.issue(work)

        return launch
