import numpy as np
import pytest

from inference.image.geometry import Geometry, Volume
from inference.model.manifest import NetworkDesign
from inference.onnx.networks import FunctionNetwork
from inference.pipeline.stage import StageRunner

GRID = Geometry.upright(np.array([[-60, -20, -100], [60, 20, 100]]), (2, 2, 2))
POINTS_MM = GRID.to_patient(np.moveaxis(np.indices(GRID.shape_zyx), 0, -1))
NEAR_MIDDLE_MM = np.array([[-50.0, -10, -10], [50, 10, 10]])


def bright_finder(channel):
    design = NetworkDesign(
        network="unet",
        widths=(1,),
        channels=[channel],
        spacing_zyx_mm=(2, 2, 2),
        window_zyx=(16,) * 3,
    )
    return StageRunner([FunctionNetwork(lambda hu: hu[None] / 100)], design, (1, 1, 1))


def scan(*boxes):
    """Bright boxes, each a centre and a half size."""
    inside = [(np.abs(POINTS_MM - centre) <= half).all(-1) for centre, half in boxes]
    return Volume(np.where(np.any(inside, axis=0), 500, -500), GRID)


def test_a_merged_pair_is_split_between_its_places_even_off_the_midline():
    places_mm = {"Eye_L": np.array([40, 0, 0]), "Eye_R": np.array([10, 0, 0])}
    volume = scan(((40, 0, 0), 6), ((10, 0, 0), 4))
    drawing = bright_finder(("Eye_L", "Eye_R")).draw_within(volume, NEAR_MIDDLE_MM, places_mm)
    for name, mask in drawing.on(GRID).items():
        np.testing.assert_allclose(mask.centre_mm(GRID), places_mm.pop(name), atol=1)
    assert not places_mm


def test_the_crop_grows_until_it_holds_the_organ_and_strays_are_dropped():
    volume = scan(((0, 0, 0), (4, 4, 80)), ((40, 0, 0), 2))
    drawing = bright_finder(("SpinalCord",)).draw_around(volume, NEAR_MIDDLE_MM, {})
    points_mm = drawing.on(GRID)["SpinalCord"].points_mm(GRID)
    assert np.ptp(points_mm, axis=0) == pytest.approx([8, 8, 160], abs=2)
