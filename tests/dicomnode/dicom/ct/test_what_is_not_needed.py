"""An attribute or an extra image that the node does not need never costs a series."""

import copy
import io

import numpy as np
import pytest
from pydicom import dcmread, uid

from dicomnode.dicom.ct.header import read_header
from dicomnode.dicom.ct.pixels import read_planes
from dicomnode.dicom.export import ResultExporter
from dicomnode.dicom.identity import IdentityReader
from dicomnode.dicom.rtstruct.label import StructureSetLabel
from dicomnode.dicom.rtstruct.read import read_structure_set
from inference.errors import Code, Refusal
from inference.image.mask import Mask
from inference.model.author import Author
from tests.rig.archives import result_of
from tests.rig.cts import enhanced, noise, read, save, slices_of
from tests.rig.malformed import MALFORMATIONS, with_malformed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VOLUME = noise((8, 6, 6))
NEEDED = [
    *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "Rows", "Columns"),
    *("BitsAllocated", "BitsStored", "PixelRepresentation", "RescaleSlope", "RescaleIntercept"),
]
# All that the node looks at but can do without, and some of each kind that it never reads.
OPTIONAL = [
    *("SpecificCharacterSet", "Modality", "ImageType", "SeriesDescription", "KVP", "RescaleType"),
    *("PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "StudyDescription", "AccessionNumber"),
    *("AcquisitionDate", "ManufacturerModelName", "SliceThickness", "SpacingBetweenSlices"),
    *("SamplesPerPixel", "PhotometricInterpretation", "PlanarConfiguration", "NumberOfFrames"),
    *("HighBit", "PixelPaddingRangeLimit", "PerFrameFunctionalGroupsSequence"),
    *("PatientWeight", "InstanceNumber", "WindowCenter", "OtherPatientIDsSequence"),
    *("IconImageSequence", "ExtendedOffsetTable", "DataSetTrailingPadding", "PixelPaddingValue"),
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = save(slices_of(VOLUME), tmp_path_factory.mktemp("ct"))
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def assert_is_read(folder):
    volume, stack = read(folder)
    np.testing.assert_array_equal(volume.hu, VOLUME.hu)
    return stack


def reason_for(folder):
    with pytest.raises(Refusal) as caught:
        read(folder)
    return caught.value.reason


@pytest.mark.parametrize("keyword", OPTIONAL)
def test_a_slice_is_read_whichever_way_an_optional_attribute_is_malformed(files, tmp_path, keyword):
    path = tmp_path / "slice"
    for malformation in MALFORMATIONS:
        path.write_bytes(with_malformed(files["IM0000"], malformation, keyword))
        header = read_header(path)
        assert header.refusal is None, malformation
        assert IdentityReader().read(path).uid == header.series_uid
        ((_, plane),) = read_planes(header)
        assert np.array_equal(plane, VOLUME.hu[0]), malformation


@pytest.mark.parametrize("malformation", MALFORMATIONS)
def test_results_are_written_though_every_optional_attribute_is_malformed(
    files, tmp_path, malformation
):
    for name, file in files.items():
        (tmp_path / name).write_bytes(with_malformed(file, malformation, *OPTIONAL))
    stack = assert_is_read(tmp_path)
    result = result_of(stack.geometry, {"Larynx": Mask.of(VOLUME.hu > 0)}, Author("a"))
    exporter = ResultExporter(stack, result)
    (tmp_path / "rs").write_bytes(exporter.structure_set().file)
    assert read_structure_set(tmp_path / "rs").patient == stack.header.patient
    segmentation = dcmread(io.BytesIO(exporter.segmentation(StructureSetLabel("a", "a"), {}).file))
    assert segmentation.pixel_array.sum() == (VOLUME.hu > 0).sum()


@pytest.mark.parametrize("keyword", NEEDED)
@pytest.mark.parametrize("malformation", ["empty", "as a float"])
def test_a_needed_attribute_is_refused_by_its_name_and_file(files, tmp_path, keyword, malformation):
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    (tmp_path / "IM0007").write_bytes(with_malformed(files["IM0007"], malformation, keyword))
    assert f"IM0007 is truncated or damaged ({keyword} is missing" in reason_for(tmp_path)


@pytest.mark.parametrize(
    "trailer", [bytes(33), b"</html>\r\n" * 3, b"\xfa\xff\xfa\xffSQ\0\0\xff\xff\xff\xff\xfe"]
)
def test_bytes_after_the_pixels_do_no_harm(files, tmp_path, trailer):
    for name, file in files.items():
        (tmp_path / name).write_bytes(file + trailer)
    assert_is_read(tmp_path)


def test_an_enhanced_ct_is_read_beside_a_malformed_functional_group(tmp_path):
    whole = enhanced(slices_of(VOLUME))
    whole.SharedFunctionalGroupsSequence[0].add_new("FrameAnatomySequence", "OB", b"bad!")
    path = save([whole], tmp_path) / "IM0000"
    path.write_bytes(path.read_bytes().replace(b"OB\0\0\4\0\0\0bad!", b"SQ\0\0\4\0\0\0bad!"))
    assert_is_read(tmp_path)


DERIVED = ["DERIVED", "SECONDARY"]
NO_PLACE = {"ImagePositionPatient": None, "ImageOrientationPatient": None}
EXTRAS = {
    "screen save": {"ImageType": [*DERIVED, "SCREEN SAVE"], "PixelSpacing": None},
    "protocol page": {"ImageType": [*DERIVED, "OTHER", "CT_SOM5 PROT"], "Rows": 512},
    "without a place": {"ImageType": DERIVED, **NO_PLACE},
    "in colour": {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB"},
    "sagittal, without HU": {"ImageOrientationPatient": [0, 1, 0, 0, 0, -1], "RescaleSlope": None},
    "localizer of another patient": {"ImageType": ["ORIGINAL", "LOCALIZER"], "PatientID": "2"},
    "axial MIP": {"ImageType": [*DERIVED, "MIP"]},
    "zoomed copy": {"ImageType": DERIVED, "PixelSpacing": [0.5, 0.5]},
}


def with_extra(folder, tags):
    ct = slices_of(VOLUME, ImageType=["ORIGINAL", "PRIMARY", "AXIAL"])
    extra = copy.deepcopy(ct[3])
    extra.update({"SOPInstanceUID": "1.2.3", "PixelData": ct[0].PixelData, **tags})
    return save([*ct, extra], folder)


@pytest.mark.parametrize("tags", EXTRAS.values(), ids=EXTRAS)
def test_an_extra_image_in_the_series_is_passed_over(tmp_path, tags):
    assert not assert_is_read(with_extra(tmp_path, tags)).overridable_faults


def test_an_extra_object_that_cannot_be_parsed_is_passed_over(tmp_path):
    path = with_extra(tmp_path, {"SOPClassUID": uid.SecondaryCaptureImageStorage}) / "IM0008"
    start = path.read_bytes().partition(b"\x28\x00\x02\x00US")[0]
    path.write_bytes(start + b"\x21\x00\x01\x10SQ\0\0\xff\xff\xff\xff\xfe")
    assert_is_read(tmp_path)


@pytest.mark.parametrize(
    ("tags", "words"),
    [
        ({"ImageType": DERIVED}, "share a position, but differ in PixelData"),
        ({"PixelSpacing": [0.5, 1.5]}, "differ in PixelSpacing: 0.5×1.5 mm against 1×1.5 mm"),
        ({"Rows": 3}, "differ in Rows and Columns: 3×6 against 6×6"),
        ({"ImageOrientationPatient": [-1, 0, 0, 0, 1, 0]}, "differ in ImageOrientationPatient"),
        ({"ImagePositionPatient": [0, 0, 37.5]}, "share a plane, but differ in ImagePosition"),
        ({"PatientID": "OTHER"}, "differ in PatientID."),
        ({"PatientSex": "F"}, "differ in PatientSex."),
        ({"FrameOfReferenceUID": "1.2"}, "differ in FrameOfReferenceUID."),
        (NO_PLACE, "ImageOrientationPatient is missing"),
    ],
)
def test_an_image_that_may_be_a_slice_is_refused_with_what_differs(tmp_path, tags, words):
    reason = reason_for(with_extra(tmp_path, tags))
    assert words in reason and "IM0008" in reason
    assert "SECRET" not in reason and "OTHER" not in reason


def test_a_series_of_pictures_alone_is_no_ct(tmp_path):
    with pytest.raises(Refusal, match="it has no ImagePositionPatient") as caught:
        read(save(slices_of(VOLUME, **NO_PLACE), tmp_path))
    assert caught.value.code is Code.NOT_CT
