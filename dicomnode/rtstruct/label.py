"""The 16 characters that every planner sees."""

from inference.findings import Problem
from inference.panel import Result

_LENGTH = 16


def label_for(found: Result, *, forced: bool = False, version: int = 1) -> str:
    """`version` counts the structure sets that the destination gets for one series."""
    problems = {finding.problem for finding in found.findings}
    source = "Adapted" if found.remarks else "General" if found.notes else "Auto"
    flags = {
        f"REV{min(version, 99)}": version > 1,
        "FORCED": forced,
        "CUT": Problem.CUT_OFF in problems,
        "CHECK": bool(problems - {Problem.CUT_OFF}),
    }
    words = [word for word, applies in flags.items() if applies]
    choices = (" ".join(choice) for choice in ([source, *words], words, words[:-1]))
    return next(choice for choice in choices if len(choice) <= _LENGTH)
