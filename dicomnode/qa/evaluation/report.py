"""The results as text, JSON and CSV."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dicomnode.qa import ALL_ORGANS
from dicomnode.qa.evaluation.metrics import METRICS, MISS_MM
from dicomnode.qa.evaluation.paired_tests import ALPHA, FEWEST_PATIENTS, paired_rows
from dicomnode.qa.evaluation.scoring import Score
from dicomnode.qa.evaluation.summary import TableRow, organ_rows, patient_rows, score_rows
from dicomnode.text import as_csv

_DECIMALS = {"hd95_mm": 1, "added_path_length_mm": 0, "volume_error_ml": 1}
_TEST_HEADINGS = {
    "first": "First",
    "second": "Second",
    "metric": "Metric",
    "mean_difference": "Difference",
    "test": "Test",
    "p_bonferroni": "p",
    "significant": f"p < {ALPHA}",
}


@dataclass(frozen=True)
class EvaluationReport:
    """Four tables, each a list of rows, and notes on what was passed over."""

    organs: list[TableRow]
    patients: list[TableRow]
    scores: list[TableRow]
    tests: list[TableRow]
    notes: list[str]

    @classmethod
    def of(cls, scores: Sequence[Score], notes: list[str]) -> Self:
        """Summarise scores."""
        return cls(
            organ_rows(scores), patient_rows(scores), score_rows(scores), paired_rows(scores), notes
        )

    def as_json(self) -> str:
        """Return all four tables and the notes as JSON."""
        return json.dumps(vars(self), indent=2, allow_nan=False)

    def as_text(self) -> str:
        """Return the tables that `evaluate` prints."""
        has_several_methods = len({row["method"] for row in self.scores}) > 1
        method = {"method": "Method"} if has_several_methods else {}
        figures = {"missed": "Missed", **METRICS}
        parts = [as_table(self.organs, {"organ": "Organ", **method, "patients": "n", **figures})]
        if len({row["patient"] for row in self.scores}) > 1:
            headings = {"patient": "Patient", **method, "organs": "n", **figures}
            parts.append(as_table(self.patients, headings))
        tests = []
        for test in self.tests:
            if test["organ"] == ALL_ORGANS:
                tests.append(test | {"metric": METRICS[test["metric"]]})
        if tests:
            title = "Paired tests of each patient's mean over organs, Bonferroni-corrected:"
            parts.append(f"{title}\n{as_table(tests, _TEST_HEADINGS)}")
        elif has_several_methods:
            parts.append(f"Paired tests need {FEWEST_PATIENTS} patients or more.")
        if any(row["missed"] for row in self.scores):
            parts.append(f"A missed organ counts with Dice 0 and distances of {MISS_MM:.0f} mm.")
        return "\n\n".join(parts)

    def write(self, folder: Path) -> None:
        """Write the JSON, and a CSV file for each table."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.json").write_text(self.as_json() + "\n", encoding="utf-8")
        for name in "organs", "patients", "scores", "tests":
            _write_csv(folder / f"{name}.csv", getattr(self, name))


def as_table(rows: Sequence[TableRow], headings: Mapping[str, str]) -> str:
    """Lay out the columns in `headings`, with text to the left and numbers to the right."""
    columns = []
    for key, heading in headings.items():
        cells = [heading, *(_format_value(key, row[key]) for row in rows)]
        align = str.ljust if isinstance(rows[0][key], str) else str.rjust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _format_value(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, float):
        return str(value)
    if key == "p_bonferroni":
        return f"{value:.2g}"
    return f"{value:z.{_DECIMALS.get(key, 2 if key.endswith('_mm') else 3)}f}"


def _write_csv(path: Path, rows: Sequence[TableRow]) -> None:
    if rows:
        path.write_bytes(as_csv(rows))
    else:
        path.unlink(missing_ok=True)
