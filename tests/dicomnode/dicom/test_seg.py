"""A Segmentation as highdicom reads it, and as dciodvfy judges it."""

import subprocess

import highdicom
import numpy as np
import pytest

from dicomnode.dicom.export import ResultExporter
from dicomnode.dicom.rtstruct.label import label_of
from inference.image.mask import Mask
from inference.model.author import Author
from tests.rig.archives import result_of
from tests.rig.cts import enhanced, noise, read, save, slices_of

# 15 × 13 bits are no whole number of bytes.
SHAPE = 12, 15, 13
NAME = "Müller^Jörg"


def segmentation(folder, slices, voxels):
    _, stack = read(save(slices, folder / "ct"))
    masks = dict(zip(("Brainstem", "Larynx"), map(Mask.of, voxels), strict=False))
    exporter = ResultExporter(stack, result_of(stack.geometry, masks, Author("model")))
    (folder / "seg.dcm").write_bytes(exporter.segmentation(label_of(exporter.result), {}).file)
    return highdicom.seg.segread(folder / "seg.dcm")


def speckles(count):
    voxels = np.random.default_rng(count).random((count, *SHAPE)) < 0.3
    voxels[:, [0, 5]] = False
    return voxels


@pytest.mark.parametrize("count", [1, 2])
def test_each_source_slice_has_its_own_voxels(tmp_path, tool, count):
    slices = slices_of(noise(SHAPE), SpecificCharacterSet="ISO_IR 100", PatientName=NAME)
    seg = segmentation(tmp_path, slices, voxels := speckles(count))
    found = seg.get_pixels_by_source_instance([one.SOPInstanceUID for one in slices])
    assert np.array_equal(np.moveaxis(found, -1, 0), voxels)
    assert seg.get_volume_geometry().spacing == pytest.approx((2.5, 1.0, 1.5))
    assert (seg.PatientName, seg.SegmentsOverlap) == (NAME, ["NO", "YES"][count - 1])
    verdict = subprocess.run([tool("dciodvfy"), tmp_path / "seg.dcm"], capture_output=True).stderr
    assert b"Segmentation" in verdict and b"Error" not in verdict, verdict


def test_frames_name_their_source_in_an_uneven_ct_of_several_enhanced_files(tmp_path):
    slices = slices_of(noise(SHAPE))
    slices[-1].ImagePositionPatient[2] -= 1
    files = [enhanced(slices[:6][::-1]), enhanced(slices[6:])]
    seg = segmentation(tmp_path, files, voxels := speckles(1))
    planes = {one.SOPInstanceUID: one.PerFrameFunctionalGroupsSequence for one in files}
    places = [one.ImagePositionPatient for one in slices]
    for groups, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        (source,) = groups.DerivationImageSequence[0].SourceImageSequence
        theirs = planes[source.ReferencedSOPInstanceUID][source.ReferencedFrameNumber - 1]
        place = groups.PlanePositionSequence[0].ImagePositionPatient
        assert place == theirs.PlanePositionSequence[0].ImagePositionPatient
        assert np.array_equal(pixels, voxels[0, places.index(place)])
    assert seg.NumberOfFrames == 10
    assert (
        "SpacingBetweenSlices" not in seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    )
