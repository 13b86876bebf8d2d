import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames

from dicomnode.dicom.ct.header import read_header
from dicomnode.dicom.ct.pixels import read_planes
from inference.errors import Refusal
from tests.rig.cts import noise, slices_of

pytestmark = pytest.mark.parametrize("syntax", [uid.JPEG2000Lossless, uid.JPEGLSLossless])
RAMP = np.arange(64 * 64).reshape(64, 64)


def compressed(stored, bits, syntax):
    one = slices_of(noise((2, *RAMP.shape)))[0]
    one.set_pixel_data(stored, "MONOCHROME2", bits)
    one.compress(syntax)
    return one


def decoded(one, folder):
    one.save_as(folder / "slice", enforce_file_format=True)
    ((_, hu),) = read_planes(read_header(folder / "slice"))
    return hu


@pytest.mark.parametrize("bits", [12, 16])
def test_signed_pixels_are_right_even_if_they_were_encoded_as_unsigned(tmp_path, syntax, bits):
    hu = RAMP // 2 - 1000
    assert np.array_equal(decoded(compressed(hu.astype("i2"), bits, syntax), tmp_path), hu)
    mislabelled = compressed((hu % 2**bits).astype("u2"), bits, syntax)
    mislabelled.PixelRepresentation = 1
    assert np.array_equal(decoded(mislabelled, tmp_path), hu)


def test_a_codestream_that_is_cut_short_is_refused_and_not_blurred(tmp_path, syntax):
    one = compressed(noise((2, *RAMP.shape)).hu[0], 16, syntax)
    (codestream,) = generate_frames(one.PixelData, number_of_frames=1)
    one.PixelData = encapsulate([codestream[:4000]])
    with pytest.raises(Refusal, match="damaged"):
        decoded(one, tmp_path)
