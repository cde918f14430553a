"""Writing a program or a plan to a file that people and other programs can read."""

import os
from pathlib import Path

from oarlock.executor.report.as_graph import plan_graph
from oarlock.executor.report.explained import ExplainedPlan
from oarlock.graph.dump.of_program import program_graph
from oarlock.graph.program import Program

__all__ = ["dump"]


def dump(program_or_plan: Program | ExplainedPlan, path: str | os.PathLike[str]) -> None:
    """Writes the graph in the format that the suffix names: .txt, .json, .dot, .svg or .html.

    The last two need Graphviz's `dot` program. If the dump fails, a file that was there stays as it was.
    """
    from oarlock.graph.dump.files import write_graph  # It is slow to import.

    if isinstance(program_or_plan, Program):
        graph = program_graph(program_or_plan)
    elif isinstance(program_or_plan, ExplainedPlan):
        graph = plan_graph(program_or_plan.summary)
    else:
        raise TypeError(
            f"dump takes a Program, or a plan from static.plan, but got {type(program_or_plan).__name__}"
        )
    write_graph(graph, Path(path))
