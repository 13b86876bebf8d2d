from dataclasses import replace
from itertools import product

import pytest

from dicomnode.commission.acceptance import marked
from dicomnode.rtstruct.label import label_for
from inference.findings import Finding, Problem
from inference.panel import Panel, Result

BLANK = Result(None, {}, (), 0, {})


def found(problems, **changes):
    return replace(BLANK, findings=[Finding("Larynx", problem) for problem in problems], **changes)


def test_a_model_is_uncommissioned_until_its_hash_is_accepted(engine):
    panel, digest = Panel([engine]), engine.manifest.digest
    assert marked(BLANK, panel, ["0123456789abcdef"]).uncommissioned == (digest,)
    assert label_for(marked(BLANK, panel, [])) == "Auto UNCOM"
    assert label_for(marked(BLANK, panel, [digest])) == "Auto"


@pytest.mark.parametrize(
    ("problems", "options", "label"),
    [
        ([Problem.MISSING], {}, "Auto UNCOM CHECK"),
        ([], {"version": 2}, "Auto UNCOM REV2"),
        ([Problem.CUT_OFF], {"forced": True}, "UNCOM FORCED CUT"),
        ([], {"forced": True, "version": 2}, "UNCOM R2 FORCED"),
    ],
)
def test_the_label_keeps_what_fits(problems, options, label):
    assert label_for(found(problems, uncommissioned=("a",)), **options) == label


def test_no_label_loses_its_mark_or_its_first_warning():
    problems = [Problem.CUT_OFF], [Problem.MISSING], list(Problem)
    for own, forced, version in product(problems, (False, True), (1, 2, 500)):
        label = label_for(found(own, uncommissioned=("a",)), forced=forced, version=version)
        assert len(label) <= 16 and "UNCOM" in label
        assert {"FORCED", "CUT", "CHECK"} & set(label.split())
