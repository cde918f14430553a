"""A bar for each workload: the fastest peer's time over ours."""

from pathlib import Path

from report import PEERS, Result, ServiceResult

LEFT, UNIT, ROW, MOST = 130, 110, 24, 5


def write_chart(path: str, results: list[Result | ServiceResult]) -> None:
    shown = [(result, speedup) for result in results if (speedup := result.speedup()) is not None]
    bottom = 36 + ROW * len(shown)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + UNIT * MOST + 150}" height="{bottom + 26}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20">Speed over that of the fastest peer on each workload</text>',
    ]
    for times in range(1, MOST + 1):
        x, colour = LEFT + UNIT * times, "#333" if times == 1 else "#ddd"
        parts.append(f'<path d="M{x} 30V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{times}x</text>')
    for number, (result, speedup) in enumerate(shown):
        y, width = 36 + ROW * number, round(UNIT * min(speedup, MOST))
        peer = min((each for each in PEERS if each in result.steps), key=result.steps.__getitem__)
        parts.append(f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{result.name}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="17" fill="#2b6a9b"/>')
        parts.append(f'<text x="{LEFT + max(width, UNIT) + 6}" y="{y + 13}">{speedup:.2f}x {peer}</text>')
    Path(path).write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")
