"""Time Oarlock beside the installed peers, a process each, after checking that their results agree."""

import argparse
import contextlib
import os
import statistics
import sys
import traceback
from collections.abc import Iterator

import numpy as np

import report
from device_copy import copy_bandwidth
from engines import ENGINES
from worker import Session, Start, Worker
from workloads import WORKLOADS

DEFAULT_ENGINES = ["oarlock", "jax", "torch"]
ROUNDS = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="default: oarlock, jax and torch")
    parser.add_argument("--place", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--odd", action="store_true", help="use sizes that no vector or tile divides")
    parser.add_argument("--seconds", type=float, help="timing for each row (default: 1, on a GPU 0.5)")
    arguments = parser.parse_args()

    wanted = list(dict.fromkeys(arguments.engines or DEFAULT_ENGINES))
    if missing := [name for name in wanted if not ENGINES[name].is_installed]:
        message = f"not installed: {', '.join(missing)}; `make peers` installs the peers"
        if arguments.engines or "oarlock" in missing:
            parser.error(message)
        print(f"Left out because {message}.")
    arguments.engines = [name for name in wanted if name not in missing]
    if arguments.seconds is None:
        arguments.seconds = 0.5 if arguments.place == "gpu" else 1.0
    return arguments


def set_environment() -> None:
    """Settings that the workers inherit."""
    # These would hold OpenBLAS to kernels other than the best for this processor.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def check_agreement(starts: dict[str, Start]) -> None:
    (baseline, expected), *others = starts.items()
    if not np.isfinite(expected.values).all():
        raise AssertionError(f"{baseline} gives values that are not finite")
    for engine, start in others:
        message = f"{engine} and {baseline} disagree"
        np.testing.assert_equal(start.shape, expected.shape, err_msg=message)
        np.testing.assert_allclose(
            start.values, expected.values, rtol=2e-4, atol=1e-5, err_msg=message, strict=True
        )


class Comparison:
    """One run of the benchmark. What fails is reported and left out, so that the rest is still measured."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.failures: list[str] = []
        self.copy_bandwidth: float | None = None
        self.has_heading = False

    @contextlib.contextmanager
    def attempt(self, description: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            print(f"{description} failed:\n{traceback.format_exc()}", file=sys.stderr)
            self.failures.append(description)

    def run(self) -> None:
        names = self.arguments.workloads
        if self.arguments.place == "gpu":
            # Starting a process on a GPU takes many seconds, so one serves all the workloads.
            self.run_in_new_processes(names)
        else:
            for name in names:
                self.run_in_new_processes([name])

    def run_in_new_processes(self, names: list[str]) -> None:
        place = self.arguments.place
        with contextlib.ExitStack() as stack:
            workers = {
                engine: stack.enter_context(contextlib.closing(Worker(engine, place)))
                for engine in self.arguments.engines
            }
            # Nothing is timed until every engine has loaded.
            versions = {}
            for engine, worker in workers.items():
                with self.attempt(f"loading {engine}"):
                    versions[engine] = worker.version.result()
            if place == "gpu":
                with self.attempt("timing a copy"):
                    self.copy_bandwidth = copy_bandwidth()
            if not self.has_heading:
                report.print_heading(list(versions.values()), place, self.copy_bandwidth)
                self.has_heading = True
            for name in names:
                with self.attempt(name):
                    self.measure(name, {engine: workers[engine] for engine in versions})

    def measure(self, name: str, workers: dict[str, Worker]) -> None:
        workload = WORKLOADS[name]
        sizes = workload.sizes_on(self.arguments.place, self.arguments.odd)
        starts = {}
        for engine, worker in workers.items():
            with self.attempt(f"{name} on {engine}"):
                starts[engine] = worker.call(Session.start, name, sizes).result()
        if not starts:
            return
        check_agreement(starts)

        # The engines take turns, so that a noisy moment on the machine falls on all of them.
        durations = {engine: [] for engine in starts}
        for _ in range(ROUNDS):
            for engine in starts:
                turn = workers[engine].call(Session.time_round, self.arguments.seconds / ROUNDS)
                durations[engine] += turn.result()
        steps = {engine: statistics.median(values) for engine, values in durations.items()}
        report.print_workload(name, sizes, starts, steps, self.copy_bandwidth if workload.gpu_sizes else None)


def main() -> None:
    comparison = Comparison(parse_arguments())
    set_environment()
    comparison.run()
    if comparison.failures:
        sys.exit(f"Failed: {'; '.join(comparison.failures)}")


if __name__ == "__main__":
    main()
