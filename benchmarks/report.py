"""The table of results, printed a workload at a time."""

from timing import format_seconds
from worker import Start

ROW = "{:<11}{:<20}{:<18}{:>9}{:>9}{:>12}{:>9}{:>10}  {}"


def print_heading(versions: list[str], place: str, copy_bandwidth: float | None) -> None:
    print(f"On the {place.upper()}: {'; '.join(dict.fromkeys(versions))}")
    print("A ratio is that engine's time over the first engine's: above 1, the first engine is faster.")
    print("The first step has cold disk caches; set-up is building the model and its state before it.")
    if place == "gpu":
        print("An engine runs all its workloads in one process, so only the first starts its compiler.")
    if copy_bandwidth:
        print(f"A device-to-device copy reads and writes {copy_bandwidth / 1e9:.0f} GB/s.")
    print()
    print(ROW.format("workload", "sizes", "engine", "step", "ratio", "first step", "ratio", "set-up", ""))


def print_workload(
    name: str,
    sizes: tuple[int, ...],
    starts: dict[str, Start],
    steps: dict[str, float],
    copy_bandwidth: float | None,
) -> None:
    baseline = next(iter(steps), None)
    for engine, step in steps.items():
        start = starts[engine]
        labels = [name, ",".join(map(str, sizes))] if engine == baseline else ["", ""]
        bandwidth = start.bytes_moved / step
        row = ROW.format(
            *labels,
            engine,
            format_seconds(step),
            f"{step / steps[baseline]:.2f}",
            format_seconds(start.first_step),
            f"{start.first_step / starts[baseline].first_step:.2f}",
            format_seconds(start.set_up),
            f"{bandwidth / 1e9:.0f} GB/s, {bandwidth / copy_bandwidth:.0%} of a copy"
            if copy_bandwidth
            else "",
        )
        print(row.rstrip(), flush=True)
