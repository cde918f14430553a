"""Time Oarlock beside the installed peers, a process each, after checking that their results agree."""

import argparse
import concurrent.futures
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import limits
import oarlock
import report
import services
from cases import Case
from chart import write_chart
from device_copy import copy_bandwidth
from engines import ENGINES
from engines.static_graph import build_programs, feed_names
from services import GENERATION, MEMORY, NEW_SHAPES, QUANTIZED_GENERATION, SERVICES, Served
from tables import print_tables
from timing import compile_bytecode
from worker import Session, Start, Worker
from workloads import (
    BFLOAT16,
    BFLOAT16_TRAINING,
    CONTROL_FLOW,
    INFERENCE,
    MODELS,
    QUANTIZED,
    RANDOM_BFLOAT16,
    RANDOM_GENERATION,
    STEPS,
    TRAINING,
    WORKLOADS,
)

CPU_ENGINES = [name for name in ENGINES if name not in ("oarlock-reference", "torch-graphs")]
GPU_ENGINES = ["oarlock", "torch", "torch-graphs"]
GROUPS = {
    "steps": STEPS,
    "models": MODELS,
    "inference": INFERENCE,
    "control_flow": CONTROL_FLOW,
    "training": TRAINING,
    "new_shapes": NEW_SHAPES,
    "generation": GENERATION,
    "quantized": QUANTIZED | QUANTIZED_GENERATION,
    "bfloat16": BFLOAT16,
    "bfloat16_training": BFLOAT16_TRAINING,
    "memory": MEMORY,
    "random_bfloat16": RANDOM_BFLOAT16,
    "random_generation": RANDOM_GENERATION,
}
# On the CPU, files with real weights take the place of random ones.
CPU_GROUPS = [name for name in GROUPS if not name.startswith("random")]
# The groups that the chart shows, by its titles for them.
CHARTED = {
    "Training": "training",
    "float32 inference": "inference",
    "Quantized inference": "quantized",
    "Generation": "generation",
}
ROUNDS = 5
CHECKED_REQUESTS = 8
# ONNX Runtime and Paddle have no such setting of their own. OpenVINO obeys the one for oneDNN.
HELD_TO_AVX2 = {
    "OARLOCK_CPU_TARGET": "avx2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*GROUPS, *WORKLOADS, *SERVICES],
        help="rows or groups of rows (default: all but the random ones; on a GPU, steps)",
    )
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        help=f"default: all that are installed; on a GPU, {', '.join(GPU_ENGINES)}",
    )
    parser.add_argument(
        "--place",
        choices=["cpu", "gpu", "emulated_gpu"],
        default="cpu",
        help="emulated_gpu only tries the code, at tiny sizes and with the peers on the CPU",
    )
    parser.add_argument("--jobs", type=int, default=6, help="on a GPU, how many rows start at once")
    parser.add_argument(
        "--start-limit", type=float, metavar="SECONDS", help="give up an engine whose first steps take longer"
    )
    parser.add_argument("--profile", action="store_true", help="also print Oarlock's time by kernel")
    parser.add_argument("--odd", action="store_true", help="use sizes that no vector or tile divides")
    parser.add_argument("--avx2", action="store_true", help="hold the engines to AVX2, where they allow it")
    parser.add_argument("--seconds", type=float, help="timing for each row (default: 1, on a GPU 0.5)")
    parser.add_argument("--processes", type=int, default=3, help="for each engine on a series of requests")
    parser.add_argument("--batch-factor", type=int, default=1, help="multiply each workload's first size")
    parser.add_argument("--chart", metavar="FILE.svg", help="also draw the leads on models of real size")
    arguments = parser.parse_args()
    chosen = arguments.workloads or (CPU_GROUPS if arguments.place == "cpu" else STEPS)
    arguments.workloads = list(dict.fromkeys(name for each in chosen for name in GROUPS.get(each, [each])))
    if arguments.place != "cpu" and (served := SERVICES.keys() & arguments.workloads):
        parser.error(f"only the CPU runs {', '.join(sorted(served))}")

    wanted = list(
        dict.fromkeys(arguments.engines or (CPU_ENGINES if arguments.place == "cpu" else GPU_ENGINES))
    )
    if missing := [name for name in wanted if not ENGINES[name].is_installed]:
        message = f"not installed: {', '.join(missing)}; `make peers` installs the peers"
        if arguments.engines or "oarlock" in missing:
            parser.error(message)
        print(f"Left out because {message}.")
    arguments.engines = [name for name in wanted if name not in missing]
    if arguments.seconds is None:
        arguments.seconds = 1.0 if arguments.place == "cpu" else 0.5
    return arguments


def set_environment(avx2: bool) -> None:
    """Settings that the workers inherit."""
    # These would hold OpenBLAS to kernels other than the best for this processor.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    # In MiB, as much as Oarlock allows. PyTorch's search for algorithms could otherwise fill the shared GPU.
    os.environ["CUDNN_CONV_WSCAP_DBG"] = "1024"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ.update(HELD_TO_AVX2 if avx2 else {})


def check_near(values, expected, tolerance: float, message: str) -> None:
    """All the values together may differ from the expected ones by that fraction of their norm."""
    distance = np.linalg.norm(np.subtract(values, expected)) / np.linalg.norm(expected)
    np.testing.assert_array_less(distance, tolerance, err_msg=message)


def check_agreement(starts: dict[str, Start], tolerance: float, norm_tolerance: float | None = None) -> None:
    (baseline, expected), *others = starts.items()
    if not np.isfinite(expected.values).all():
        raise AssertionError(f"{baseline} gives values that are not finite")
    for engine, start in others:
        message = f"{engine} and {baseline} disagree"
        np.testing.assert_equal(start.shape, expected.shape, err_msg=message)
        if norm_tolerance:
            check_near(start.values.ravel(), expected.values.ravel(), norm_tolerance, message)
            continue
        np.testing.assert_allclose(
            start.values, expected.values, rtol=2e-4, atol=tolerance, err_msg=message, strict=True
        )


def check_served(served: dict[str, Served], norm_tolerance: float | None = None) -> None:
    (baseline, expected), *others = served.items()
    if not np.isfinite(expected.values).all():
        raise AssertionError(f"{baseline} gives values that are not finite")
    for engine, each in others:
        message = f"{engine} and {baseline} disagree"
        if norm_tolerance:
            check_near(each.values, expected.values, norm_tolerance, message)
            continue
        np.testing.assert_allclose(each.values, expected.values, rtol=2e-4, atol=1e-3, err_msg=message)


def serve_in_new_process(name: str, engine: str, caches: str, count: int) -> Served:
    report_file = Path(caches, "served.json")
    command = [
        sys.executable,
        services.__file__,
        name,
        engine,
        f"--requests={count}",
        f"--json={report_file}",
    ]
    # The cache of models must stay where it is, so of the caches only Oarlock's is moved. The peers use none.
    cache = {"OARLOCK_CACHE_DIR": os.path.join(caches, engine)}
    subprocess.run(command, env=os.environ | cache, check=True)
    return Served(**json.loads(report_file.read_text()))


class Comparison:
    """One run of the benchmark. What fails is reported and left out, so that the rest is still measured."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.failures: list[str] = []
        self.copy_bandwidth: float | None = None
        self.versions: dict[str, None] = {}
        self.results: list[report.Result] = []
        self.services: list[report.ServiceResult] = []

    @contextlib.contextmanager
    def attempt(self, description: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            print(f"{description} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            self.failures.append(description)

    def run(self) -> None:
        names, place = [each for each in self.arguments.workloads if each in WORKLOADS], self.arguments.place
        if skipped := [each for each in names if not has_precision(place, WORKLOADS[each].precision)]:
            print(f"Skipped, and so not measured, since this processor lacks bfloat16: {', '.join(skipped)}.")
            names = [each for each in names if each not in skipped]
        if place == "gpu" and STEPS.keys() & names:
            with self.attempt("timing a copy"):
                self.copy_bandwidth = copy_bandwidth()
        report.print_heading(place, self.copy_bandwidth)
        jobs = 1 if place == "cpu" else self.arguments.jobs
        for first in range(0, len(names), jobs):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
                self.run_in_new_processes(names[first : first + jobs], caches)
        for name in (each for each in self.arguments.workloads if each in SERVICES):
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches, self.attempt(name):
                self.measure_service(name, caches)
        print_tables(GROUPS, self.results, self.services)
        print(f"\n{'; '.join(self.versions)}")
        timed = [each for each in (*self.results, *self.services) if each.name not in MEMORY]
        for title, group in GROUPS.items():
            title = "steps other than one_op" if group is STEPS else title
            report.print_summary(
                title, [each for each in timed if each.name in group and each.name != "one_op"]
            )
        if self.arguments.chart:
            write_chart(
                self.arguments.chart,
                {
                    title: [each for each in timed if each.name in GROUPS[group]]
                    for title, group in CHARTED.items()
                },
            )

    def new_worker(self, name: str, engine: str, caches: str) -> Worker:
        return Worker(engine, self.arguments.place, os.path.join(caches, name, engine))

    def sizes(self, name: str) -> tuple[int, ...]:
        first, *others = WORKLOADS[name].sizes_on(self.arguments.place, self.arguments.odd)
        return first * self.arguments.batch_factor, *others

    def build_arguments(self, name: str) -> tuple:
        download = WORKLOADS[name].download
        return (str(download()), *self.sizes(name)) if download else self.sizes(name)

    def run_in_new_processes(self, names: list[str], caches: str) -> None:
        workers = {
            (name, engine): self.new_worker(name, engine, caches)
            for name in names
            for engine in self.arguments.engines
            if runs(engine, name)
        }
        try:
            # On the CPU a first step has the machine to itself. A GPU would stand idle while they compile.
            batches = (
                [{key: each} for key, each in workers.items()] if self.arguments.place == "cpu" else [workers]
            )
            concurrent.futures.wait([each.version for each in workers.values()], self.arguments.start_limit)
            starts = {key: start for batch in batches for key, start in self.start_together(batch).items()}
            for name in names:
                if started := {engine: start for (row, engine), start in starts.items() if row == name}:
                    with self.attempt(name):
                        self.measure(name, started, {each: workers[name, each] for each in started}, caches)
        finally:
            with concurrent.futures.ThreadPoolExecutor(len(workers) or 1) as closing:
                closing.map(Worker.close, workers.values())

    def start_together(self, workers: dict[tuple[str, str], Worker]) -> dict[tuple[str, str], Start]:
        """Takes the first steps of each row on each engine. No process is busy when this returns."""
        pending, starts, limit = {}, {}, self.arguments.start_limit
        for (name, engine), worker in workers.items():
            with self.attempt(f"loading {name} on {engine}"):
                pending[worker.call(Session.start, name, self.build_arguments(name))] = name, engine
        with contextlib.suppress(TimeoutError):
            for future in concurrent.futures.as_completed(pending, limit):
                name, engine = key = pending[future]
                with self.attempt(f"{name} on {engine}"):
                    self.versions[workers[key].version.result()] = None
                    starts[key] = future.result()
                    if len(workers) > 1:
                        report.print_start(name, engine, starts[key])
        for future, (name, engine) in pending.items():
            if not future.done():
                with self.attempt(f"{name} on {engine}"):
                    workers[name, engine].kill()
                    raise TimeoutError(f"its first steps took more than {limit:g} s")
        return {key: starts[key] for key in workers if key in starts}

    def measure(self, name: str, starts: dict[str, Start], workers: dict[str, Worker], caches: str) -> None:
        workload, on_cpu, seconds = WORKLOADS[name], self.arguments.place == "cpu", self.arguments.seconds
        sizes, given, agree = self.sizes(name), self.build_arguments(name), False
        with self.attempt(f"checking {name}"):
            check_agreement(starts, 1e-3 if workload.download else 1e-5, workload.norm_tolerance)
            agree = True

        # The engines' rounds are interleaved, so that noise on the machine affects all of them alike.
        durations, machines = {engine: [] for engine in starts}, []
        for _ in range(ROUNDS):
            for engine in starts:
                if on_cpu or sum(durations[engine]) < 2 * seconds:
                    durations[engine] += workers[engine].call(Session.time_round, seconds / ROUNDS).result()
                # The roofline counts no operation inside a branch or a loop.
                if on_cpu and engine == "oarlock" and name in STEPS | MODELS:
                    machines.append(limits.measure_machine())
        result = report.Result(
            name, sizes, starts, {engine: statistics.median(each) for engine, each in durations.items()}
        )
        if not on_cpu:
            result.targets = report.GPU_TARGETS.get(name, {})
            for engine, worker in workers.items():
                result.device_bytes[engine] = worker.call(Session.peak_device_bytes).result()
        if sizes[0] > 1 and name not in RANDOM_GENERATION and (on_cpu or name in STEPS):
            for engine in {"oarlock", "jax"}.intersection(starts):
                result.new_shapes[engine] = workers[engine].call(Session.time_new_shape).result()
        if on_cpu and "oarlock" in starts:
            with contextlib.closing(self.new_worker(name, "oarlock", caches)) as second:
                result.warm["oarlock"] = second.call(Session.start, name, given).result()
        if machines:
            machine = limits.Machine(*map(statistics.median, zip(*machines, strict=True)))
            bound = machine.roofline_time(
                *demands(workload.build(np.random.default_rng(0), *given), starts["oarlock"])
            )
            speeds = f"{machine.flops / 1e9:.0f} GFLOP/s, {machine.bandwidth / 1e9:.0f} GB/s"
            result.roofline = bound / result.steps["oarlock"]
            result.note = f"{result.roofline:.0%} of the roofline at {speeds}"
        elif self.copy_bandwidth and workload.gpu_sizes and name in STEPS:
            engine, start = next(iter(starts.items()))
            result.note = f"{start.bytes_moved / result.steps[engine] / self.copy_bandwidth:.0%} of a copy"
        if agree:
            self.results.append(result)
        else:
            result.note, result.targets = "THE RESULTS DISAGREE, so no table or summary has this row", {}
        report.print_result(result)
        if self.arguments.profile and "oarlock" in workers:
            print(f"\n{workers['oarlock'].call(Session.profile).result()}\n", flush=True)

    def measure_service(self, name: str, caches: str) -> None:
        """A first process for each engine is checked and fills the disk cache. Later ones are measured."""
        service, checked = SERVICES[name], {}
        service.download()
        for engine in (each for each in self.arguments.engines if ENGINES[each].runs_models):
            with self.attempt(f"{name} on {engine}"):
                count = service.count if name in MEMORY else CHECKED_REQUESTS
                checked[engine] = serve_in_new_process(name, engine, caches, count)
        if not checked:
            return
        check_served(checked, service.norm_tolerance)
        # A peak hardly varies, and only ours depends on a disk cache.
        rounds = {engine: [] for engine in checked if name not in MEMORY or engine == "oarlock"}
        for _ in range(1 if name in MEMORY else self.arguments.processes):
            for engine, earlier in rounds.items():
                earlier.append(serve_in_new_process(name, engine, caches, service.count))
        if rounds:
            check_served({engine: each[-1] for engine, each in rounds.items()}, service.norm_tolerance)
        self.services.append(report.ServiceResult(name, checked, rounds))
        report.print_service(self.services[-1])


def has_precision(place: str, precision: str) -> bool:
    """Whether Oarlock multiplies in that dtype there. If not, the row would time float32 instead."""
    with oarlock.static.program_guard(program := oarlock.static.Program()):
        x = oarlock.static.data("x", [64, 64])
        plan = oarlock.static.plan(program, place.removeprefix("emulated_"), [x @ x], precision=precision)
    return not any(node.float32_reason for node in plan.flow.nodes)


def runs(engine: str, name: str) -> bool:
    entry, workload = ENGINES[engine], WORKLOADS[name]
    if workload.packages and entry.package not in workload.packages:
        return False
    return entry.runs_models if workload.download else entry.runs_steps


def demands(case: Case, start: Start) -> tuple[int, int]:
    """The operations in a step's matmuls and convolutions, and the bytes that it must move."""
    with oarlock.static.scope_guard(oarlock.static.Scope()):
        if case.kind == "model":
            program, names, fetches = oarlock.onnx.load(case.path)
        else:
            (program, _, fetches, _), names = build_programs(oarlock, case), feed_names(case)
    return limits.matmul_flops(
        program, dict(zip(names, case.feeds, strict=True)), fetches
    ), start.bytes_moved + case.state_traffic


def main() -> None:
    comparison = Comparison(parse_arguments())
    set_environment(comparison.arguments.avx2)
    compile_bytecode()
    comparison.run()
    if comparison.failures:
        sys.exit(f"Failed: {'; '.join(comparison.failures)}")


if __name__ == "__main__":
    main()
