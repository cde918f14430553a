"""The table of results, printed a workload at a time, and the summary against the fastest peer."""

import statistics
from dataclasses import dataclass, field

from services import MEMORY, SERVICES, Served
from timing import format_seconds
from worker import Start
from workloads import BFLOAT16_TRAINING, RANDOM_GENERATION, TRAINING

ROW = "{:<24}{:<30}{:<18}{:>9}{:>7}{:>9}{:>9}{:>12}{:>9}{:>11}  {}"
PEERS = ("jax", "torch", "torch-compile", "torch-graphs", "onnxruntime", "openvino")
# The least that a peer's time over ours should be on an H100, by workload and engine.
GPU_TARGETS = {
    name: {"torch": 1.5, "torch-compile": 1, "torch-graphs": 1} for name in TRAINING | BFLOAT16_TRAINING
} | {name: {"torch": 3} for name in RANDOM_GENERATION}


@dataclass
class Result:
    """One workload's figures, in seconds and by engine."""

    name: str
    sizes: tuple[int, ...]
    starts: dict[str, Start]
    steps: dict[str, float]
    new_shapes: dict[str, float] = field(default_factory=dict)
    warm: dict[str, Start] = field(default_factory=dict)
    roofline: float | None = None  # Its time over ours.
    note: str = ""
    device_bytes: dict[str, int] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)

    def verdict(self, engine: str) -> str:
        if engine not in self.targets or "oarlock" not in self.steps:
            return ""
        is_met = self.steps[engine] / self.steps["oarlock"] >= self.targets[engine]
        return f"target {self.targets[engine]:g} {'met' if is_met else 'missed'}"

    def speedup(self) -> float | None:
        return lead(self.steps)


@dataclass
class ServiceResult:
    """One service's processes by engine: the one that was checked, with cold caches, and the later ones."""

    name: str
    checked: dict[str, Served]
    rounds: dict[str, list[Served]]

    @property
    def steps(self) -> dict[str, float]:
        """The mean time of a request, in the median round."""
        untimed = SERVICES[self.name].untimed
        return {
            engine: statistics.median(statistics.fmean(each.durations[untimed:]) for each in rounds)
            for engine, rounds in self.rounds.items()
        }

    def speedup(self) -> float | None:
        return lead(self.steps)


def lead(times: dict[str, float]) -> float | None:
    """The fastest peer's time over ours."""
    peers = [times[engine] for engine in PEERS if engine in times]
    return min(peers) / times["oarlock"] if peers and "oarlock" in times else None


def print_heading(place: str, copy_bandwidth: float | None) -> None:
    print(f"On the {place.upper()}. A ratio is that engine's time over the first engine's.")
    print("Set-up is building or loading the model. The first step follows it, with cold disk caches;")
    print("warm is the same in a second process. A new shape is a first step with one sample fewer.")
    if place != "cpu":
        print("Several processes start at once, which slows their first steps. One at a time is timed.")
        print("Memory is the most that the engine's allocator held on the device while it was timed.")
    if copy_bandwidth:
        print(f"A device-to-device copy reads and writes {copy_bandwidth / 1e9:.0f} GB/s.")
    print()
    times = ("set-up", "warm", "first step", "warm", "new shape")
    print(ROW.format("workload", "sizes", "engine", "step", "ratio", *times, ""))


def print_start(name: str, engine: str, start: Start) -> None:
    """The values let a run that is cut off before its rows still show whether the engines agree."""
    values = " ".join(f"{each:.5g}" for each in start.values.ravel()[:4])
    print(f"  {name} on {engine} started in {start.set_up + start.first_step:.1f} s: {values}", flush=True)


def print_result(result: Result) -> None:
    baseline = next(iter(result.steps))
    for engine, step in result.steps.items():
        start, warm, new_shape = result.starts[engine], result.warm.get(engine), result.new_shapes.get(engine)
        labels = [result.name, ",".join(map(str, result.sizes))] if engine == baseline else ["", ""]
        times = (start.set_up, warm and warm.set_up, start.first_step, warm and warm.first_step, new_shape)
        cells = ["" if seconds is None else format_seconds(seconds) for seconds in times]
        memory = f"{size / 2**20:,.0f} MiB" if (size := result.device_bytes.get(engine)) else ""
        note = "; ".join(filter(None, [memory, result.verdict(engine), engine == baseline and result.note]))
        row = ROW.format(
            *labels, engine, format_seconds(step), f"{step / result.steps[baseline]:.2f}", *cells, note
        )
        print(row.rstrip(), flush=True)


def print_service(result: ServiceResult) -> None:
    steps, label = result.steps, result.name
    for engine, cold in result.checked.items():
        warm = result.rounds[engine][-1] if engine in result.rounds else None
        times = (cold.load, warm and warm.load, cold.durations[0], warm and warm.durations[0], None)
        cells = ["" if seconds is None else format_seconds(seconds) for seconds in times]
        if result.name in MEMORY:
            step = ratio = ""
            note = ", warm ".join(f"{each.peak_bytes / 2**20:.0f} MiB" for each in (cold, warm) if each)
        else:
            step, ratio = format_seconds(steps[engine]), f"{steps[engine] / next(iter(steps.values())):.2f}"
            note = ""
        print(ROW.format(label, "", engine, step, ratio, *cells, note).rstrip(), flush=True)
        label = ""


def print_summary(title: str, results: list[Result | ServiceResult]) -> None:
    speedups = {result.name: speedup for result in results if (speedup := result.speedup()) is not None}
    if speedups:
        worst = min(speedups, key=speedups.__getitem__)
        mean = statistics.geometric_mean(speedups.values())
        least = f"{speedups[worst]:.2f} ({worst})"
        print(f"{title}, over the fastest peer: geometric mean {mean:.2f}, least {least}")
