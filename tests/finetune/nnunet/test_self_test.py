from dataclasses import replace

import pytest

from finetune.nnunet.self_test import compare
from inference.anatomy.findings import Finding, Problem
from inference.errors import Refusal


def drawn_as(starter, **organs):
    """A result whose organs are the starter's under other names."""
    return replace(starter, masks={name: starter.masks[own] for name, own in organs.items()})


def test_each_organ_is_compared_as_far_as_the_starter_allows(head_found):
    drawn = drawn_as(
        head_found,
        SpinalCanal="SpinalCord",
        Glottis="Larynx",
        Pterygoid_Lat_L="Joint_TM_L",
        BuccalMucosa="Lips",
    )
    test = compare([*drawn.masks, "Lens_L"], drawn, head_found)
    assert test.agree == ["SpinalCanal", "Glottis"]
    assert (test.side_only, test.untested) == (["Pterygoid_Lat_L"], ["BuccalMucosa"])
    assert (test.not_found, test.faults) == (["Lens_L"], [])
    test.check(must_show=[["Glottis", "Lens_L"]])
    with pytest.raises(Refusal, match="none of Lens_L, BuccalMucosa could be confirmed"):
        test.check(must_show=[["Glottis"], ["Lens_L", "BuccalMucosa"]])


@pytest.mark.parametrize(
    ("organ", "really"),
    [("Parotid_L", "Glnd_Submand_L"), ("Esophagus", "SpinalCord"), ("Bone_Hyoid", "Pituitary")],
)
def test_an_organ_under_the_label_of_another_is_refused(head_found, organ, really):
    test = compare([organ], drawn_as(head_found, **{organ: really}), head_found)
    with pytest.raises(Refusal, match=rf"{organ} is \d+ mm from the starter's"):
        test.check()


def test_an_organ_that_the_pipeline_withheld_is_a_fault_and_not_merely_absent(head_found):
    drawn = replace(head_found, masks={}, findings=(Finding("Eye_R", Problem.MISPLACED),))
    assert compare(["Eye_R"], drawn, head_found).faults == ["Eye_R is far from its place"]
