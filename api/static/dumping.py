"""Writing a program or a plan to a file that people and other programs can read."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from oarlock.executor.report.as_graph import plan_graph
from oarlock.executor.report.explained import ExplainedPlan
from oarlock.graph.dump.of_program import program_graph
from oarlock.graph.program import Program

if TYPE_CHECKING:
    from oarlock.executor.profiler.tables import Profile

__all__ = ["dump"]


def dump(
    program_or_plan: Program | ExplainedPlan,
    path: str | os.PathLike[str],
    *,
    profile: "Profile | None" = None,
) -> None:
    """Writes the graph in the format that the suffix names: .txt, .json, .dot, .svg or .html.

    Given the `profile` of some runs of the program, ops and layers are coloured by time.
    Only .svg needs Graphviz's `dot` program. If the dump fails, a file that was there stays as it was.
    """
    # These are slow to import.
    from oarlock.executor.profiler.on_graph import add_times
    from oarlock.executor.profiler.tables import Profile
    from oarlock.graph.dump.files import write_graph

    if isinstance(program_or_plan, Program):
        graph = program_graph(program_or_plan)
    elif isinstance(program_or_plan, ExplainedPlan):
        graph = plan_graph(program_or_plan.summary)
    else:
        raise TypeError(
            f"dump takes a Program, or a plan from static.plan, but got {type(program_or_plan).__name__}"
        )
    if profile is not None:
        if not isinstance(profile, Profile):
            raise TypeError(
                "profile must be what `with profiler.profiler() as profile` gives, or a Profiler's "
                f"profiler_result, but got {type(profile).__name__}"
            )
        if Path(path).suffix.lower() == ".txt":
            raise ValueError("a .txt dump cannot show a profile; dump to .html, or print profile.breakdown()")
        add_times(graph, profile)
    write_graph(graph, Path(path))
