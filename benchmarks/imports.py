"""How long `import oarlock` and `import paddle` take in a new process."""

import statistics
import subprocess
import sys

from timing import compile_bytecode

CLOCKED = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def import_time(package):
    result = subprocess.run([sys.executable, "-c", CLOCKED.format(package)], capture_output=True, check=True)
    return float(result.stdout.split()[-1])


if __name__ == "__main__":
    compile_bytecode()
    packages = ("oarlock", "paddle", "numpy")
    rounds = [[import_time(package) for package in packages] for _ in range(9)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for package, median in zip(packages, medians, strict=True):
        print(f"{package:8} {median * 1000:5.0f} ms, {median / medians[1]:.2f} of Paddle's")
