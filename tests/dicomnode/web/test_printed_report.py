"""The commissioning report on paper. It is here to share the page's Chromium."""

from pathlib import Path

import pytest

from dicomnode.qa.commissioning import positions, replans, report, run
from dicomnode.qa.evaluation.metrics import measure
from dicomnode.qa.evaluation.scoring import Score, ScoringSettings
from inference.anatomy.catalogue import CATALOGUE
from inference.model.device import Device
from inference.pipeline.model import Model
from inference.pipeline.model_set import ModelSet
from tests.dicomnode.web.visitors import check_fits
from tests.rig import archives

pytestmark = pytest.mark.xdist_group("web")

ORGANS = [name for entry in CATALOGUE[1:] for name in entry.names] + ["LongName" * 8]
# Between the report's margins of 15 mm.
PRINTED_WIDTHS_MM = {"A4": 180, "Letter": 186}


def test_every_table_fits_the_paper_and_the_headline_is_a_mean_over_organs(
    page, toy, tmp_path, monkeypatch
):
    monkeypatch.setattr(report, "box_plot", lambda *_: b"")
    figures = measure(archives.LEFT, None, archives.GRID, 2)
    scores = [
        Score(method, patient, patient * 30, organ, False, 2, figures | {"dice": 0.5})
        for method in ("General", "Patient-specific")
        for patient in ("P1", "P2")
        for organ in ORGANS
    ]
    request = run.CommissioningRequest(tmp_path, [], "cpu", ScoringSettings(), None, 1, None)
    result = run.CommissioningResult(
        request,
        ModelSet([Model(Path(toy), Device.CPU)]),
        run.CaseResults([score for score in scores if score.method == "General"]),
        positions.LeftRightTest("case", [], [], []),
        replans.ReplanResults(scores),
    )
    report.write(result, tmp_path / "report.html")
    page.set_content((tmp_path / "report.html").read_text())
    page.emulate_media(media="print")
    for width_mm in PRINTED_WIDTHS_MM.values():
        page.set_viewport_size({"width": round(width_mm * 96 / 25.4), "height": 1000})
        check_fits(page)
    assert page.locator(".cases td", has_text="0.50").count() == 2 * len(ORGANS)
    assert f"0.500\nDice, mean over {len(ORGANS)} organs" in page.locator(".cards").inner_text()
