"""A bar for each workload, in titled groups: the fastest peer's time over ours."""

from pathlib import Path

from report import PEERS, Result, ServiceResult
from tables import TITLES

LEFT, UNIT, ROW, MOST = 150, 160, 22, 3
WIN, LOSS = "#2b6a9b", "#c0572b"


def write_chart(path: str, groups: dict[str, list[Result | ServiceResult]]) -> None:
    parts, y = [], 32
    for title, results in groups.items():
        shown = [(result, speedup) for result in results if (speedup := result.speedup()) is not None]
        if shown:
            parts.append(f'<text x="8" y="{y + 15}" font-weight="bold">{title}</text>')
            y += ROW
        for result, speedup in shown:
            width, colour = round(UNIT * min(speedup, MOST)), WIN if speedup >= 1 else LOSS
            peer = TITLES[min((each for each in PEERS if each in result.steps), key=result.steps.__getitem__)]
            parts.append(f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{result.name}</text>')
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="16" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + max(width, UNIT) + 6}" y="{y + 13}">{speedup:.2f}x {peer}</text>')
            y += ROW
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + UNIT * MOST + 150}" height="{y + 26}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20">Speed over that of the fastest peer on each workload</text>',
    ]
    for times in range(1, MOST + 1):
        x, colour = LEFT + UNIT * times, "#333" if times == 1 else "#ddd"
        frame.append(f'<path d="M{x} 30V{y}" stroke="{colour}"/>')
        frame.append(f'<text x="{x}" y="{y + 16}" text-anchor="middle">{times}x</text>')
    Path(path).write_text("\n".join([*frame, *parts, "</svg>\n"]), encoding="utf-8")
