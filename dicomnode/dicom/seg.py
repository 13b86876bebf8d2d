"""Writing a DICOM Segmentation, for viewers and research tools that prefer masks to contours."""

import io
import warnings
from collections.abc import Sequence
from importlib.metadata import version

import highdicom
import numpy as np
from highdicom.color import CIELabColor
from highdicom.seg import Segmentation, SegmentDescription
from highdicom.sr import CodedConcept
from pydicom import uid

from dicomnode.dicom.ct.conformant import make_conformant
from dicomnode.dicom.ct.stack import Stack
from dicomnode.dicom.files import EncodedInstance, read_dataset, refusing_damage
from dicomnode.dicom.output_rois import OutputRoi
from dicomnode.dicom.rtstruct.label import StructureSetLabel
from dicomnode.dicom.rtstruct.naming import roi_names
from dicomnode.dicom.seg_frames import replace_frames
from inference.anatomy.organs import fma_id
from inference.errors import Code, Refusal

_ANATOMY = CodedConcept("123037004", "SCT", "Anatomical Structure")
_ARTIFICIAL_INTELLIGENCE = CodedConcept("123110", "DCM", "Artificial Intelligence")

# Its warnings quote patients' names.
warnings.filterwarnings("ignore", module=r"highdicom\.|dicomnode\.dicom\.seg")


def write_segmentation(
    stack: Stack, rois: Sequence[OutputRoi], label: StructureSetLabel
) -> EncodedInstance:
    """Encode ROIs under a new UID. Each has a frame on each slice that it is in.

    Empty ones are left out, as nobody draws into a Segmentation.
    """
    masks = {roi: roi.mask for roi in rois if roi.mask}
    if not masks:
        raise Refusal(Code.INVALID_INPUT, "Every structure is empty.")
    grid = stack.geometry
    step_mm, *pixel_mm = grid.spacing_zyx_mm.round(6).tolist()
    thickness_mm = stack.images[0].frame.thickness_mm or step_mm
    with refusing_damage(stack.header.path):
        source = read_dataset(stack.header.path)
        make_conformant(source, step_mm)
        # highdicom writes all that does not grow with the frames, around one that stands in.
        segmentation = Segmentation(
            [source],
            np.ones((1, grid.rows, grid.columns), "u1"),
            "BINARY",
            _segments(list(masks)),
            series_instance_uid=uid.generate_uid(None),
            series_number=901,
            sop_instance_uid=uid.generate_uid(None),
            instance_number=1,
            manufacturer="dicomnode",
            manufacturer_model_name="dicomnode",
            software_versions=version("dicomnode"),
            device_serial_number="0",
            series_description=f"dicomnode {label.full}",
            content_label=label.short.upper().replace(" ", "_"),
            content_description="Automatic contours: review before use",
            transfer_syntax_uid=uid.ImplicitVRLittleEndian,
            pixel_measures=highdicom.PixelMeasuresSequence(pixel_mm, thickness_mm),
            plane_orientation=highdicom.PlaneOrientationSequence(
                "PATIENT", grid.directions[:0:-1].ravel().round(9).tolist()
            ),
            plane_positions=[highdicom.PlanePositionSequence("PATIENT", [0, 0, 0])],
        )
        replace_frames(segmentation, stack, list(masks.values()))
        file = io.BytesIO()
        segmentation.save_as(file, enforce_file_format=True)
    return EncodedInstance(segmentation.SOPInstanceUID, file.getvalue())


def _segments(rois: Sequence[OutputRoi]) -> list[SegmentDescription]:
    names = roi_names(rois, lambda name: name if name.isascii() else "")
    segments = []
    for number, (roi, name) in enumerate(zip(rois, names, strict=True), 1):
        segments.append(_segment(number, roi, name))
    return segments


def _segment(number: int, roi: OutputRoi, name: str) -> SegmentDescription:
    organ = roi.organ or ""
    code = fma_id(organ)
    return SegmentDescription(
        number,
        name,
        _ANATOMY,
        CodedConcept(str(code), "FMA", organ) if code else _ANATOMY,
        "AUTOMATIC",
        highdicom.AlgorithmIdentificationSequence(
            "dicomnode", _ARTIFICIAL_INTELLIGENCE, roi.generation[-64:]
        ),
        display_color=CIELabColor.from_rgb(*roi.colour),
    )
