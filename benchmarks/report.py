"""The table of results, printed a workload at a time, and the summary against the fastest peer."""

import statistics
from dataclasses import dataclass, field

from timing import format_seconds
from worker import Start

ROW = "{:<16}{:<20}{:<18}{:>9}{:>7}{:>9}{:>9}{:>12}{:>9}{:>11}  {}"
RIVALS = ("jax", "torch", "torch-compile", "onnxruntime")


@dataclass
class Result:
    """One workload's figures, in seconds and by engine."""

    name: str
    sizes: tuple[int, ...]
    starts: dict[str, Start]
    steps: dict[str, float]
    new_shapes: dict[str, float] = field(default_factory=dict)
    warm: dict[str, Start] = field(default_factory=dict)
    note: str = ""

    def lead(self) -> float | None:
        """The fastest rival's time over ours."""
        rivals = [self.steps[engine] for engine in RIVALS if engine in self.steps]
        return min(rivals) / self.steps["oarlock"] if rivals and "oarlock" in self.steps else None


def print_heading(place: str, copy_bandwidth: float | None) -> None:
    print(f"On the {place.upper()}. A ratio is that engine's time over the first engine's.")
    print("Set-up is building or loading the model. The first step follows it, with cold disk caches;")
    print("warm is the same in a second process. A new shape is a first step with one sample fewer.")
    if place == "gpu":
        print("An engine runs all its workloads in one process, so only the first starts its compiler.")
    if copy_bandwidth:
        print(f"A device-to-device copy reads and writes {copy_bandwidth / 1e9:.0f} GB/s.")
    print()
    times = ("set-up", "warm", "first step", "warm", "new shape")
    print(ROW.format("workload", "sizes", "engine", "step", "ratio", *times, ""))


def print_result(result: Result) -> None:
    baseline = next(iter(result.steps))
    for engine, step in result.steps.items():
        start, warm, new_shape = result.starts[engine], result.warm.get(engine), result.new_shapes.get(engine)
        labels = [result.name, ",".join(map(str, result.sizes))] if engine == baseline else ["", ""]
        times = (start.set_up, warm and warm.set_up, start.first_step, warm and warm.first_step, new_shape)
        cells = ["" if seconds is None else format_seconds(seconds) for seconds in times]
        note = result.note if engine == baseline else ""
        row = ROW.format(
            *labels, engine, format_seconds(step), f"{step / result.steps[baseline]:.2f}", *cells, note
        )
        print(row.rstrip(), flush=True)


def print_summary(title: str, results: list[Result]) -> None:
    leads = {result.name: lead for result in results if (lead := result.lead()) is not None}
    if leads:
        worst = min(leads, key=leads.__getitem__)
        mean = statistics.geometric_mean(leads.values())
        print(
            f"{title}, over the fastest peer: geometric mean {mean:.2f}, least {leads[worst]:.2f} ({worst})"
        )
