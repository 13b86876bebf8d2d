"""Margins and set operations against shapes of known volume. Volumes are those of the contours."""

from functools import cache

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from dicomnode.dicom.rtstruct.trace import trace
from inference.image import margin
from inference.image.geometry import Geometry, box_between
from inference.image.margin import apply_margin
from inference.image.mask import Mask
from inference.image.mask_algebra import difference, intersection, union

CENTRE_MM = np.array([0.3, -0.2, 0.4])


def grid_of(z_mm, pixel_mm=(1.0, 1.0), tilt=0, turn=np.eye(3)):  # noqa: B008
    """About 80 mm across. With a gantry tilt the slices lean, while the couch moves along z."""
    column, row, _ = Rotation.from_euler("x", tilt, degrees=True).apply(np.eye(3))
    origins_mm = np.outer(z_mm, (0, 0, 1)) - 40 * (row + column)
    steps_mm = row * pixel_mm[0] @ turn, column * pixel_mm[1] @ turn
    return Geometry(origins_mm @ turn, *steps_mm, *(int(80 / mm) for mm in pixel_mm))


EVEN = np.arange(-42, 43, 2.0)
UNEVEN = np.r_[np.arange(-42, -9, 3.0), np.arange(-9, 6, 1.0), np.arange(6, 43, 2.0)]
GRIDS = {
    "plain": grid_of(EVEN),
    "thick slices": grid_of(np.arange(-42, 43, 3.0), (1.17, 1.17)),
    "uneven, with oblong pixels": grid_of(UNEVEN, (0.8, 1.2)),
    "tilted": grid_of(EVEN, tilt=20),
    "tilted and uneven": grid_of(UNEVEN, tilt=-15),
    "feet first and prone": grid_of(EVEN, turn=np.diag([1, -1, -1])),
    "decubitus": grid_of(EVEN, turn=np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]])),
}
every_grid = pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)


@cache
def points_of(grid):
    return grid.to_patient(np.moveaxis(np.indices(grid.shape_zyx), 0, -1)) - CENTRE_MM


def solid(grid, depth_mm):
    """A mask with soft edges, as a network draws them."""
    return Mask.of((0.5 + depth_mm(points_of(grid)) / 5).clip(0, 1))


@cache
def ball(grid, radius_mm, at_mm=(0, 0, 0)):
    return solid(grid, lambda points_mm: radius_mm - np.linalg.norm(points_mm - at_mm, axis=-1))


def ball_ml(radius_mm):
    return 4 / 3 * np.pi * radius_mm**3 / 1000


def contoured_ml(mask, grid):
    """The area of each polygon, times the thickness of its slice."""
    thickness_mm = np.gradient(grid.axes_mm[0])
    volume_mm3 = 0
    for contour in trace(mask, grid):
        points_mm = contour.points_mm
        area_mm2 = np.cross(points_mm, np.roll(points_mm, -1, 0)).sum(0) @ grid.normal / 2
        volume_mm3 += abs(area_mm2) * thickness_mm[contour.slice_index]
    return volume_mm3 / 1000


def within_2_percent(volume_ml):
    return pytest.approx(volume_ml, rel=0.02)


@every_grid
@pytest.mark.parametrize("margin_mm", [0.4, 3, 12.5, -3])
def test_a_ball_gets_the_volume_of_its_new_radius(grid, margin_mm):
    moved = apply_margin(ball(grid, 15), grid, margin_mm)
    assert contoured_ml(moved, grid) == within_2_percent(ball_ml(15 + margin_mm))


@every_grid
@pytest.mark.parametrize(
    "margins_mm",
    [
        [[3, 4, 2], [8, 6, 10]],
        [[5, 5, 0], [5, 0, 0]],
        [[0, 0, 0], [-2.5, 0, 0]],
        [[0, -3, 0], [6, 0, 0]],
    ],
)
def test_each_direction_of_the_patient_gets_its_own_margin(grid, margins_mm):
    moved = apply_margin(ball(grid, 15), grid, margins_mm)
    points_mm = np.concatenate([contour.points_mm for contour in trace(moved, grid)]) - CENTRE_MM
    reach_mm = np.stack([-points_mm.min(0), points_mm.max(0)])
    errors_mm = np.abs(reach_mm - 15 - margins_mm)
    # Towards the head and the feet, contours can only end on a slice.
    assert errors_mm[:, :2].max() < 0.6 and errors_mm[:, 2].max() < 3


@every_grid
def test_a_ball_that_is_swept_one_way_gains_a_cylinder(grid):
    swept = apply_margin(ball(grid, 15), grid, [[0, 0, 0], [0, 7.5, 0]])
    assert contoured_ml(swept, grid) == within_2_percent(ball_ml(15) + np.pi * 15**2 * 7.5 / 1000)


@every_grid
def test_unions_shells_and_overlaps_have_their_known_volumes(grid):
    left, right = ball(grid, 15, (6, 0, 0)), ball(grid, 15, (-6, 0, 0))
    lens_ml = np.pi * (4 * 15 + 12) * (2 * 15 - 12) ** 2 / 12 / 1000
    shell = difference(apply_margin(left, grid, 5), left)
    assert contoured_ml(union([left, right]), grid) == within_2_percent(2 * ball_ml(15) - lens_ml)
    assert contoured_ml(intersection(left, right), grid) == within_2_percent(lens_ml)
    assert contoured_ml(difference(left, right), grid) == within_2_percent(ball_ml(15) - lens_ml)
    assert contoured_ml(shell, grid) == within_2_percent(ball_ml(20) - ball_ml(15))


def test_two_margins_add_up():
    grid = GRIDS["plain"]
    twice = apply_margin(apply_margin(ball(grid, 10), grid, 4), grid, 5)
    assert contoured_ml(twice, grid) == within_2_percent(ball_ml(19))


@pytest.mark.parametrize("grid", [GRIDS["plain"], GRIDS["tilted"]])
@pytest.mark.parametrize("margin_mm", [5, -3])
def test_the_end_of_the_scan_is_no_surface(grid, margin_mm):
    rod = solid(grid, lambda points_mm: 10 - np.linalg.norm(points_mm[..., :2], axis=-1))
    volume_ml = np.pi * (10 + margin_mm) ** 2 * 2 * len(EVEN) / 1000
    assert contoured_ml(apply_margin(rod, grid, margin_mm), grid) == within_2_percent(volume_ml)


@pytest.mark.parametrize("seed", range(24))
def test_a_margin_only_adds_or_only_takes_away_on_any_grid(seed):
    rng = np.random.default_rng(seed)
    z_mm = np.cumsum(rng.choice([1.0, 2.5, 5.0], rng.integers(2, 8)))
    grid = grid_of(z_mm, rng.uniform(2, 6, 2), rng.choice([0, 0, 12]))
    mask = Mask.of(rng.random(grid.shape_zyx) ** rng.choice([1, 200]))
    margins_mm = rng.choice([0, 0.01, 1, 7], (2, 3) if seed % 2 else ())
    before = mask.within(grid.whole)
    assert (apply_margin(mask, grid, margins_mm).within(grid.whole) >= before).all()
    shrunk = apply_margin(mask, grid, -margins_mm)
    assert shrunk is None or (shrunk.within(grid.whole) <= before).all()


def test_nothing_is_left_of_what_is_thinner_than_the_margin():
    grid = GRIDS["plain"]
    small, far = ball(grid, 4), ball(grid, 4, (20, 0, 0))
    assert apply_margin(small, grid, -5) is None
    assert difference(small, small) is None and intersection(small, far) is None


def test_a_part_that_is_computed_alone_equals_that_part_of_the_whole(monkeypatch):
    grid = GRIDS["uneven, with oblong pixels"]
    body, box = ball(grid, 36), box_between((14, 8, 20), (30, 30, 40))
    whole = apply_margin(body, grid, -3)
    assert (apply_margin(body, grid, -3, box).within(box) == whole.within(box)).all()
    monkeypatch.setattr(margin, "_VOXELS_AT_ONCE", 1)
    in_parts = apply_margin(body, grid, -3)
    assert (in_parts.levels_within(grid.whole) == whole.levels_within(grid.whole)).all()
