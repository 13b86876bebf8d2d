import pytest

from dicomnode.rtstruct.read import read_structure_set
from dicomnode.rtstruct.signed import kind_of
from inference.names import Names

KINDS = {
    "organ": "Lt Parotid|opt chiasm|Hippocampus|Masseter_L|Tongue base|Optic tract"
    "|Thyroid cartilage|Soft palate|Stoma|Brachial plexus|Glande lacrymale|Lymph nodes II|BODY",
    "target": "GTV|GTVp|CTV_56|PTV 70|ptv_high|IGTV|ITV",
    "aid": "Parotid_L_PRV|Parotid-PTV|Cord+5mm|cord_3mm|zParotid_L|Parotid_L_opt|Ring1|CouchSurface"
    "|Bolus|l parotid_old|PTV70-Brainstem|PTV1_WALL|Dose 95%|avoid|SKIN",
}


@pytest.mark.parametrize("kind", KINDS)
def test_anatomy_is_told_from_targets_and_planning_aids(kind):
    assert [name for name in KINDS[kind].split("|") if kind_of(name, "", Names()) != kind] == []


def test_of_a_real_plan_only_the_organs_come_forward(data):
    rois = read_structure_set(data / "same-patient/RS.tomotherapy.dcm").rois
    organs = [
        roi.name for roi in rois if kind_of(roi.name, roi.interpreted_type, Names()) == "organ"
    ]
    assert len(organs) == 9 and all(map(Names().organ, organs))
