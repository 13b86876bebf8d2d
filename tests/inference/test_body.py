import numpy as np

from dicomnode.rtstruct.fill import fill
from dicomnode.rtstruct.read import read_structure_set
from inference import body
from inference.geometry import Geometry, Volume
from inference.mask import Mask, dice
from tests.rig.cts import on_grid, read


def outline(volume):
    coarse = on_grid(volume, Geometry.upright(volume.geometry.bounds_mm(), [body.SPACING_MM] * 3))
    return body.outline(volume, body.find_body(coarse), coarse.geometry)


def test_the_couch_is_left_out_and_a_cavity_is_not():
    y, x = np.mgrid[-120:120, -150:150]
    patient = np.hypot(x, y) < 80
    plane = np.where(patient & (np.hypot(x - 20, y) > 25), 30, -1000)
    plane[(y >= 80) & (y < 86) & (abs(x) < 140)] = 200
    grid = Geometry.regular([0, 0, 0], np.diag([3, 1, 1])[:, ::-1], (20, *plane.shape))
    found = outline(Volume(np.stack([plane] * 20), grid))
    assert dice(found, Mask.of(np.stack([patient] * 20))) > 0.985
    assert not found.within(grid.whole)[:, (abs(x) > 55) & (y >= 80)].any()


def test_the_outline_agrees_with_a_planning_systems(data):
    volume, _ = read(data / "planning-ct/ct")
    rois = read_structure_set(data / "planning-ct/RS.eclipse.dcm").rois
    (drawn,) = (roi for roi in rois if roi.name == "BODY")
    assert dice(outline(volume), fill(drawn.contours_mm, volume.geometry)) > 0.97
