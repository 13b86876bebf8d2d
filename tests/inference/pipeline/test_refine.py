import numpy as np
import pytest

from inference.image.geometry import Geometry, Volume
from inference.image.gridded_masks import GriddedMasks
from inference.image.mask import Mask
from inference.model.manifest import NetworkDesign
from inference.onnx.networks import FunctionNetwork
from inference.pipeline.refine import refine
from inference.pipeline.stage import StageRunner

GRID = Geometry.upright(np.array([[-60.0] * 3, [60.0] * 3]), [4] * 3)
DESIGN = NetworkDesign(
    network="unet",
    widths=(),
    channels=[["Pituitary"]],
    spacing_zyx_mm=(1, 1, 1),
    window_zyx=(24, 24, 24),
    regions=[["Pituitary"]],
)


@pytest.mark.parametrize(("drawn", "expected_mm"), [(slice(9, 12), -20), (slice(1, 30), 30)])
def test_one_window_follows_the_segmenter_unless_that_drew_far_too_much(drawn, expected_mm):
    voxels = np.zeros(GRID.shape_zyx, bool)
    voxels[drawn, drawn, drawn] = True
    network = FunctionNetwork(lambda hu: np.ones((1, *hu.shape), np.float32))
    refiner = StageRunner([network], DESIGN, (1, 1, 1))
    volume = Volume(np.zeros(GRID.shape_zyx), GRID)
    rough = GriddedMasks(GRID, {"Pituitary": Mask.of(voxels)})
    (refined,) = refine(refiner, volume, rough, {"Pituitary": np.full(3, 30.0)})
    assert refined.grid.shape_zyx == DESIGN.window_zyx
    assert refined.grid.bounds_mm().mean(0) == pytest.approx([expected_mm] * 3)
