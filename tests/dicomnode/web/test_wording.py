from dataclasses import replace

from dicomnode.dicom.rtstruct.label import label_of
from dicomnode.web.wording import explain_labels
from inference.anatomy.findings import Finding, Problem
from inference.model.author import Author
from inference.pipeline.result import ResultSource
from tests.rig.archives import GRID, ORGANS, result_of


def test_every_word_that_a_label_can_have_is_explained():
    findings = Finding("Lips", Problem.CUT_OFF), Finding("Lips", Problem.METAL)
    worst = replace(
        result_of(GRID, ORGANS, Author("net")), findings=findings, uncommissioned=("0123",)
    )
    for source in ResultSource:
        for label in label_of(replace(worst, source=source), forced=True, version=12):
            assert list(explain_labels([label])) == label.split()
    assert explain_labels(["Auto UNCOM"])["UNCOM"].startswith("Uncommissioned")
