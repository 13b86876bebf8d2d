"""The commissioning report: one HTML file, which needs nothing else and runs no script."""

import base64
import math
import os
import platform
from collections import Counter
from datetime import datetime
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
from jinja2 import Environment, PackageLoader, StrictUndefined

from dicomnode.qa import ALL_ORGANS
from dicomnode.qa.commissioning import pictures, positions
from dicomnode.qa.commissioning.replans import ReplanResults
from dicomnode.qa.commissioning.run import CaseResults, CommissioningResult
from dicomnode.qa.evaluation.metrics import MISS_MM
from dicomnode.qa.evaluation.paired_tests import FEWEST_PATIENTS, paired_rows
from dicomnode.qa.evaluation.plots import box_plot
from dicomnode.qa.evaluation.scoring import Score, title_of
from dicomnode.qa.evaluation.summary import organ_rows
from dicomnode.rules.apply_template import describe_recipe
from dicomnode.store.candidates import Candidate
from inference.anatomy.findings import Problem
from inference.anatomy.organs import BODY
from inference.errors import Code, Refusal
from inference.image.parallel import available_cores

# With fewer patients, a mean says little about the next one.
PATIENTS_ADVISED = 10
# What fits across a sheet of A4 or Letter, in a table and in a plot.
_ORGANS_ACROSS = 8
_BOXES_ACROSS = 24


def check_writable(path: Path) -> None:
    """Refuse a path to which the report could not be written."""
    if path.suffix.lower() not in (".html", ".htm") or not os.access(path.parent, os.W_OK):
        reason = f"Cannot write a report to {path}. Give an .html file in a writable folder."
        raise Refusal(Code.INVALID_INPUT, reason)


def write(result: CommissioningResult, path: Path, candidate: Candidate | None = None) -> None:
    """Write the report, readable only by this user. `candidate` is given if the node trained it."""
    templates = Environment(
        loader=PackageLoader("dicomnode.qa.commissioning", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = templates.get_template("report.html").render(_contents(result), candidate=candidate)
    path.touch(mode=0o600)
    # A folder's name need not be valid text.
    path.write_text(page, encoding="utf-8", errors="replace")


def _contents(result: CommissioningResult) -> dict[str, Any]:
    """Return the values of `report.html`."""
    cases = result.case_results
    # The body's Dice is near 1, and would flatter the mean.
    organs = [score for score in cases.scores if score.organ != BODY]
    body = [score for score in cases.scores if score.organ == BODY]
    rows = organ_rows(organs)
    sent = result.request.organs_sent(result.models)
    return {
        **vars(result),
        **_replan_contents(result.replans),
        "config_line": result.config_line,
        "made": f"{datetime.now():%Y-%m-%d %H:%M}",
        "overall": rows[-1],
        "organs": rows + organ_rows(body)[:1],
        "untested": sorted(sent - {score.organ for score in organs} - {BODY}),
        "structures": _template_rows(result),
        "tolerances_mm": {score.organ: score.tolerance_mm for score in cases.scores},
        "plots": _plots(organs, "dice", "surface_dice", "hd95_mm", "added_path_length_mm"),
        "worst": sorted(cases.worst.values(), key=lambda pair: pair[0].figures["dice"]),
        "cases": _cases(organs),
        "findings": {title_of(case): findings for case, findings in cases.findings.items()},
        "problems": _count_scans_by_problem(cases),
        "timings": _timings(cases.seconds | result.replans.seconds),
        "manifests": [model.manifest for model in result.models.models],
        "software": f"dicomnode {version('dicomnode')}, ONNX Runtime {onnxruntime.__version__}, "
        f"Python {platform.python_version()}",
        "machine": f"{platform.machine()}, {available_cores()} cores",
        "colours": {"clinic": pictures.CLINIC_COLOUR, "model": pictures.MODEL_COLOUR},
        "ALL": ALL_ORGANS,
        "DICE_NEEDED": positions.DICE_NEEDED,
        "FEWEST_PATIENTS": FEWEST_PATIENTS,
        "MISS_MM": MISS_MM,
        "ORGANS_ACROSS": _ORGANS_ACROSS,
        "PATIENTS_ADVISED": PATIENTS_ADVISED,
    }


def _template_rows(result: CommissioningResult) -> list[dict[str, Any]]:
    """Return each structure of the template, and for a derived one its volume on each scan."""
    rows = []
    for structure in result.request.template.sent:
        row: dict[str, Any] = {"name": structure.name, "recipe": describe_recipe(structure)}
        if structure.is_derived:
            row["volumes_ml"] = result.case_results.derived_ml.get(structure.name, [])
        rows.append(row)
    return rows


def _replan_contents(replans: ReplanResults) -> dict[str, Any]:
    tests = paired_rows(replans.scores)
    return {
        "replan_rows": organ_rows(replans.scores),
        "replan_tests": [
            test for test in tests if test["organ"] == ALL_ORGANS and test["metric"] == "dice"
        ],
        "replan_plots": _plots(replans.scores, "dice", "hd95_mm"),
    }


def _count_scans_by_problem(cases: CaseResults) -> list[tuple[Problem, int]]:
    counts: Counter[Problem] = Counter()
    for findings in cases.findings.values():
        counts.update(sorted({finding.problem for finding in findings}))
    return counts.most_common()


def _timings(seconds: dict[str, list[float]]) -> list[tuple[str, int, float, float]]:
    return [(stage, len(runs), median(runs), max(runs)) for stage, runs in seconds.items()]


def _plots(scores: list[Score], *metrics: str) -> list[tuple[str, bytes]]:
    """Plot each metric, in as many parts as keep the names legible on paper."""
    if not scores:
        return []
    organs = sorted({score.organ for score in scores})
    boxes = len(organs) * len({score.method for score in scores})
    parts = np.array_split(organs, math.ceil(boxes / _BOXES_ACROSS))
    plots = []
    for metric, part in product(metrics, parts):
        plots.append(
            (metric, box_plot([one for one in scores if one.organ in part], metric, "svg"))
        )
    return plots


def _cases(scores: list[Score]) -> dict[str, dict[str, Score]]:
    table: dict[str, dict[str, Score]] = {}
    for score in scores:
        table.setdefault(score.case, {})[score.organ] = score
    return table
