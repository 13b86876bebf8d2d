import json

import numpy as np
import pytest

from dicomnode.dicom.rtstruct.trace import trace
from dicomnode.web.scene import Plane, Scene, SceneCache, SceneStructure
from inference.errors import Refusal
from inference.image.geometry import Geometry, Volume
from inference.image.mask import Mask
from tests.rig.archives import upright_grid
from tests.rig.cts import POSITIONS, on_grid, read, save, slices_of, stored_as
from tests.rig.signing import ball

GRID = upright_grid((20, 40, 48), (3.0, 2.0, 2.0), (-47, -39, -30))
# To the patient's left, front and head.
MARKER_MM = np.array([25.0, -17, 15])


def marked():
    inside = ball(MARKER_MM, 8, GRID).within(GRID.whole)
    return Volume(np.where(inside, 1000, 0).astype(np.int16), GRID)


def scene_of(volume):
    mask = Mask.of(volume.hu > 500)
    contours_mm = [contour.points_mm for contour in trace(mask, volume.geometry)]
    return Scene(
        volume, [SceneStructure("Marker", (255, 0, 0), mask, contours_mm)], GRID.bounds_mm()
    )


def unpacked(reply):
    end = 4 + int.from_bytes(reply[:4], "little")
    facts = json.loads(reply[4:end])
    hu = np.frombuffer(reply[end:], "<i2").reshape(facts["height"], facts["width"])
    return hu, [[np.reshape(line, (-1, 2)) for line in own] for own in facts["outlines_mm"]]


def check_marker(scene):
    expected = {"axial": ("RLAP", "LA"), "coronal": ("RLSI", "LS"), "sagittal": ("APSI", "AS")}
    for name, plane in scene.describe()["planes"].items():
        across, down, through = plane["axes"]
        index = np.abs(np.array(plane["positions_mm"]) - MARKER_MM[through]).argmin()
        hu, ((outline_mm,),) = unpacked(scene.cut(name, index))
        row, column = np.argwhere(hu > 500).mean(0)
        left, right, top, bottom = plane["sides"]
        nearest = (left, right)[int(column > hu.shape[1] / 2)] + (top, bottom)[
            int(row > len(hu) / 2)
        ]
        assert (plane["sides"], nearest) == expected[name]
        pixels_mm = plane["corner_mm"] + np.multiply(plane["steps_mm"], (column, row))
        for found_mm in pixels_mm, (outline_mm.min(0) + outline_mm.max(0)) / 2:
            assert found_mm == pytest.approx(MARKER_MM[[across, down]], abs=1)


@pytest.mark.parametrize("position", POSITIONS)
def test_every_patient_position_is_shown_as_a_radiologist_reads_it(position, tmp_path):
    slices = slices_of(stored_as(marked(), position), PatientPosition=position)
    check_marker(scene_of(read(save(slices, tmp_path))[0]))


def test_a_tilted_ct_is_shown_along_the_patients_axes():
    row_step_mm = 2 * np.array([0, np.cos(0.2), np.sin(0.2)])
    grid = Geometry(GRID.slice_origins_mm - (0, 0, 4), row_step_mm, GRID.column_step_mm, 40, 48)
    check_marker(scene_of(on_grid(marked(), grid)))


def test_axial_planes_are_the_cts_own_slices_with_the_very_polygons():
    kept = [0, 1, 2, 4, 6, *range(8, 20)]
    grid = Geometry(GRID.slice_origins_mm[kept], GRID.row_step_mm, GRID.column_step_mm, 40, 48)
    volume = Volume(marked().hu[kept], grid)
    scene, contour = scene_of(volume), trace(Mask.of(volume.hu > 500), grid)[1]
    assert scene.describe()["planes"]["axial"]["positions_mm"] == [3 * z - 30 for z in kept]
    _, ((shown_mm,),) = unpacked(scene.cut(Plane.AXIAL, contour.slice_index))
    assert shown_mm == pytest.approx(contour.points_mm[:, :2], abs=0.006)
    assert unpacked(scene.cut(Plane.AXIAL, 0))[1] == [[]]
    for index in -1, len(kept):
        with pytest.raises(Refusal, match="no axial slice"):
            scene.cut(Plane.AXIAL, index)


def test_holes_are_outlined_without_the_keyholes_that_join_them_to_the_outside():
    hu = np.zeros(GRID.shape_zyx, np.int16)
    hu[5, 5:35, 5:40] = 1000
    hu[5, 15:20, 15:20] = hu[5, 15:20, 22:25] = 0
    assert len(trace(Mask.of(hu > 500), GRID)) == 1
    _, (rings_mm,) = unpacked(scene_of(Volume(hu, GRID)).cut(Plane.AXIAL, 5))
    sizes_mm = sorted(np.ptp(ring_mm, axis=0).round().tolist() for ring_mm in rings_mm)
    assert sizes_mm == [[6, 10], [10, 10], [70, 60]]
    # Each is a rectangle with its corners cut, and so has no point of another.
    assert [len(ring_mm) for ring_mm in rings_mm] == [8, 8, 8]


def test_the_scene_longest_unseen_makes_room():
    scene, reads = scene_of(marked()), []
    scenes = SceneCache(2 * scene.size_bytes)
    for key in "abacab":
        scenes.get(key, lambda key=key: reads.append(key) or scene)
    assert reads == ["a", "b", "c", "b"]
