"""The groups of the viewer's list of structures."""

from dicomnode.dicom.output_rois import DERIVED
from dicomnode.rules.roi_kinds import RoiKind
from dicomnode.rules.roi_matching import RoiMatch
from inference.anatomy.organs import BODY, kind_of, organ_with_code

REGIONS = {
    "Brain and cord": ("Brain", "Brainstem", "Pituitary", "SpinalCanal", "SpinalCord"),
    "Eyes": ("Eye", "Glnd_Lacrimal", "Lens", "OpticChiasm", "OpticNrv"),
    "Ears and jaw": ("Bone_Mandible", "Cochlea", "Ear_Internal", "Joint_TM"),
    "Glands": ("Glnd_Submand", "Glnd_Thyroid", "Parotid"),
    "Mouth and throat": (
        *("Cavity_Oral", "Esophagus", "Larynx", "Lips", "Pharynx", "Trachea"),
        *("Musc_Constrict", "Musc_Constrict_I", "Musc_Constrict_M", "Musc_Constrict_S"),
    ),
}
_TARGETS = "Targets"
_OTHER_ORGANS = "Other organs"
_AIDS = "Derived and planning aids"
_OUTLINE = "Body outline"
# In the order of the list.
GROUPS = (_TARGETS, *REGIONS, _OTHER_ORGANS, _AIDS, _OUTLINE)


def group_of(match: RoiMatch) -> str:
    """Return the group in which an ROI is listed."""
    roi = match.roi
    organ = match.organ or organ_with_code(roi.fma_id) or ""
    if organ in (BODY, "External") or roi.interpreted_type == "EXTERNAL":
        return _OUTLINE
    if match.kind is RoiKind.TARGET:
        return _TARGETS
    if roi.generation == DERIVED or (match.kind is RoiKind.AID and not match.organ):
        return _AIDS
    for region, kinds in REGIONS.items():
        if kind_of(organ) in kinds:
            return region
    return _OTHER_ORGANS
