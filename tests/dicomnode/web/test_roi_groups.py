from dicomnode.dicom.output_rois import DERIVED
from dicomnode.dicom.rtstruct.read import Roi
from dicomnode.rules.roi_matching import match_rois
from dicomnode.web.roi_groups import REGIONS, group_of
from inference.anatomy.catalogue import CATALOGUE
from inference.anatomy.names import NameMap


def test_each_organ_of_the_catalogue_has_one_region():
    listed = [kind for kinds in REGIONS.values() for kind in kinds]
    assert sorted(["Body", *listed]) == sorted(entry.kind for entry in CATALOGUE)


def test_a_clinics_names_and_a_templates_structures_find_their_groups():
    expected = {
        ("Lt Parotid", ""): "Glands",
        ("Chiasma", ""): "Eyes",
        ("Parotids", DERIVED): "Derived and planning aids",
        ("Cord+5mm", ""): "Derived and planning aids",
        ("PTV_High", DERIVED): "Targets",
        ("External", ""): "Body outline",
        ("Flap", ""): "Other organs",
    }
    rois = [Roi(1, name, "", "", None, "", (), generation=made) for name, made in expected]
    assert list(map(group_of, match_rois(rois, NameMap()))) == list(expected.values())
