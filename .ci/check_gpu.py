"""Run the tests and then the benchmarks on CUDAPlace(0), straight from the checkout.

It needs no network and installs nothing: only the dependencies, CuPy, PyTorch and the `test` extra's
packages. Other arguments go to each part's command, which is pytest or `benchmarks/run.py`.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from layout import ROOT, package_folders

# A part is interrupted this long before its limit, so that pytest can still list its failures.
SECONDS_TO_STOP = 15
# After the first steps, a part of the benchmarks needs about this long to time its rows.
SECONDS_TO_TIME = 60
# Most of the time goes to compiling, so the tests take a process for each core.
PYTEST = ["-m", "pytest", "-q", "--places=gpu", "-k", "gpu", "--numprocesses=auto", "--maxprocesses=16"]
OTHER_FOLDERS = ["peers", "cuda_offline", "browser", "soak", "graph", "api"]
TESTS = {
    "engine-tests": [f"--ignore=tests/{folder}" for folder in OTHER_FOLDERS],
    "op-tests": ["tests/graph"],
    "api-tests": ["tests/api"],
}
BENCHMARKS = {
    "training": ["--workloads", "training"],
    "bfloat16-training": ["--workloads", "bfloat16_training"],
    "inference": ["--workloads", "random_generation", "random_bfloat16"],
    "small-steps": ["--workloads", "steps", "--engines", "oarlock", "jax", "torch"],
}
PARTS = [*TESTS, *BENCHMARKS, "new-shapes"]


def command_of(part: str, place: str, limit: float) -> list[str]:
    if part in TESTS:
        return PYTEST + TESTS[part]
    if part in BENCHMARKS:
        start_limit = max(limit - SECONDS_TO_STOP - SECONDS_TO_TIME, limit / 2)
        return ["benchmarks/run.py", f"--place={place}", f"--start-limit={start_limit}", *BENCHMARKS[part]]
    return ["benchmarks/gpu_shapes.py"]


def link_package(folder: Path) -> None:
    """Lays the source out under its installed names."""
    for package, source in package_folders().items():
        target = folder.joinpath(*package.split("."))
        target.mkdir(parents=True)
        for entry in source.iterdir():
            if entry.name != "__pycache__":
                (target / entry.name).symlink_to(entry)


def passes(arguments: list[str], environment: dict[str, str], limit: float) -> bool:
    """Whether Python ran them without an error within the limit. No process that it started outlives it."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0)
    try:
        return process.wait(max(limit - SECONDS_TO_STOP, limit / 2)) == 0
    except subprocess.TimeoutExpired:
        print(f"\nStopping this part, whose limit is {limit:g} s.", flush=True)
        return False
    finally:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(min(SECONDS_TO_STOP, limit / 2))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="default: all, in this order")
    parser.add_argument("--limit", type=float, default=470, help="seconds for each part (default: 470)")
    parser.add_argument(
        "--emulated", action="store_true", help="try the benchmarks with no GPU, at tiny sizes"
    )
    options, passed_on = parser.parse_known_args()
    parts = options.only or (list(BENCHMARKS) if options.emulated else PARTS)
    if options.emulated and not BENCHMARKS.keys() >= set(parts):
        parser.error(f"--emulated runs only {', '.join(BENCHMARKS)}")
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        link_package(Path(folder))
        paths = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
        # Without a GPU every test would skip, which must not look like success here.
        opens_gpu = ["-c", "import oarlock; oarlock.static.Executor('gpu')"]
        if not options.emulated and not passes(opens_gpu, environment, options.limit):
            sys.exit(1)
        for part in parts:
            started = time.monotonic()
            command = command_of(part, "emulated_gpu" if options.emulated else "gpu", options.limit)
            if not passes(command + passed_on, environment, options.limit):
                failed.append(part)
            print(f"The part {part} took {time.monotonic() - started:.0f} s.\n", flush=True)
    sys.exit(f"Failed parts: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
