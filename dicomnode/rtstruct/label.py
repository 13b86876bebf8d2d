"""The 16 characters that every planner sees."""

from collections.abc import Sequence

from inference.findings import Finding, Problem

_LENGTH = 16


def label_for(findings: Sequence[Finding], *, forced: bool = False, version: int = 1) -> str:
    """`version` counts the structure sets that the destination gets for one series."""
    problems = {finding.problem for finding in findings}
    flags = {
        f"REV{min(version, 99)}": version > 1,
        "FORCED": forced,
        "CUT": Problem.CUT_OFF in problems,
        "CHECK": bool(problems - {Problem.CUT_OFF}),
    }
    words = [word for word, applies in flags.items() if applies]
    choices = (" ".join(choice) for choice in (["Auto", *words], words, words[:-1]))
    return next(choice for choice in choices if len(choice) <= _LENGTH)
