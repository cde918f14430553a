"""The results as Markdown tables, in the form that docs/performance.md has them."""

import statistics

from report import Result, ServiceResult
from services import MEMORY, SERVICES
from timing import format_seconds

TITLES = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "jax": "JAX",
    "torch": "PyTorch",
    "torch-compile": "torch.compile",
    "torch-graphs": "torch.compile with CUDA graphs",
    "paddle": "Paddle",
    "oarlock-reference": "Reference mode",
}


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    """Each row gives its cells by column. A column with nothing in it is left out."""
    columns = list(dict.fromkeys(column for row in rows for column, cell in row.items() if cell))
    if columns:
        lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
        heading, *body = (f"| {' | '.join(line)} |" for line in lines)
        print("\n".join([f"\n### {title}\n", heading, "|---" * len(columns) + "|", *body]))


def duration(seconds: float | None) -> str:
    return "" if seconds is None else format_seconds(seconds).replace("us", "µs")


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.{2 if value < 3 else 1 if value < 20 else 0}f}x"


def peer_ratios(times: dict[str, float]) -> dict[str, str]:
    if "paddle-threaded" in times:
        times = times | {"paddle": min(time for engine, time in times.items() if engine.startswith("paddle"))}
    return {
        title: ratio(times[engine] / times["oarlock"]) for engine, title in TITLES.items() if engine in times
    }


def speed_row(result: Result) -> dict[str, str]:
    return {
        "Workload": result.name,
        "Oarlock": duration(result.steps["oarlock"]),
        "Of its roofline": "" if result.roofline is None else f"{result.roofline:.0%}",
        **peer_ratios(result.steps),
        "Lead": ratio(result.speedup()),
        "MiB on the device": ", ".join(
            f"{each / 2**20:,.0f}" for each in result.device_bytes.values() if each
        ),
    }


def start_row(result: Result) -> dict[str, str]:
    """From building or loading the model to its first result."""
    ours = {"Oarlock, cold": result.starts["oarlock"], "Warm": result.warm.get("oarlock")}
    peers = {title: result.starts.get(engine) for engine, title in TITLES.items()}
    row = {
        title: duration(start and start.set_up + start.first_step) for title, start in (ours | peers).items()
    }
    new_shapes = [
        duration(result.new_shapes[each]) for each in ("oarlock", "jax") if each in result.new_shapes
    ]
    return {"Workload": result.name, **row, "New shape: Oarlock, JAX": ", ".join(new_shapes)}


def service_row(result: ServiceResult) -> dict[str, str]:
    ours, service = result.rounds["oarlock"], SERVICES[result.name]
    return {
        "Workload": result.name,
        "Oarlock, a request": duration(result.steps["oarlock"]),
        **peer_ratios(result.steps),
        "Lead": ratio(result.speedup()),
        "Oarlock's load": duration(statistics.median(each.load for each in ours)),
        "First request": duration(statistics.median(each.durations[0] for each in ours))
        + ("" if service.untimed else ", counted"),
    }


def memory_row(result: ServiceResult) -> dict[str, str]:
    peaks = {engine: served.peak_bytes for engine, served in result.checked.items()}
    cold, warm = peaks["oarlock"], result.rounds["oarlock"][0].peak_bytes
    sizes = {"Oarlock, cold": cold, "Warm": warm}
    sizes |= {title: peaks[engine] for engine, title in TITLES.items() if engine in peaks}
    theirs = peaks.get("onnxruntime")
    return {
        "Workload": result.name,
        **{title: f"{size / 2**20:,.0f} MiB" for title, size in sizes.items()},
        "Of ONNX Runtime's: cold, warm": f"{ratio(cold / theirs)}, {ratio(warm / theirs)}" if theirs else "",
    }


def print_tables(groups: dict[str, dict], results: list[Result], services: list[ServiceResult]) -> None:
    results = [each for each in results if "oarlock" in each.steps]
    services = [each for each in services if "oarlock" in each.rounds]
    for title, names in groups.items():
        rows = [speed_row(each) for each in results if each.name in names]
        make_row = memory_row if names is MEMORY else service_row
        print_table(title, rows + [make_row(each) for each in services if each.name in names])
    print_table("start-up", [start_row(each) for each in results])
