"""The sella: pituitary, stalk and chiasm in their cistern, among bone, sinus and arteries."""

import numpy as np

from inference.image.geometry import Array
from inference.image.resample import AIR_HU
from make_starter.landmarks import PITUITARY_MM, TRACT_END_MM, chiasm, on_the_left
from make_starter.painting.canvas import Canvas
from make_starter.solids import ellipsoid, share_inside, tube

_CORNERS_MM = (-30, -30, 38), (30, 26, 84)
_FOSSA_RADII_MM = np.array([6.8, 5.3, 4.3])
_CAROTID_MM = [(14, 3, 44), (12, -1, 52), (12, -10, 54), (9, -9, 59), (11, -4, 62.5), (25, -6, 65)]
_ANTERIOR_ARTERY_MM = [(11, -4, 63), (6, -6, 68), (1.5, -9, 69.5), (1.5, -14, 79)]
_POSTERIOR_ARTERY_MM = [(0, 9, 42), (0, 7, 60), (9, 8, 62), (17, 18, 61)]


def paint_sella(scan: Canvas, chiasm_mm: Array) -> None:
    canvas = scan.part(*_CORNERS_MM)
    rng, left_mm = canvas.rng, on_the_left(canvas.points_mm)
    radii_mm = _FOSSA_RADII_MM * rng.lognormal(0.03, (0.14, 0.18, 0.25))
    # A deep fossa reaches further down, not further up.
    sunk_mm = np.array([0, 0, radii_mm[2] - _FOSSA_RADII_MM[2]])
    centre_mm = canvas.near(PITUITARY_MM, (0.4, 0.7, 0.7)) - sunk_mm
    fluid_hu, brain_hu = rng.uniform(2, 18), canvas.soft_tissue_hu(27, 38, 4)
    _paint_cistern(canvas, left_mm, chiasm_mm, fluid_hu, brain_hu)
    fossa_mm = _paint_fossa(canvas, left_mm, centre_mm, radii_mm)

    # The gland fills most of the fossa, and in the old often only its floor.
    top_mm = centre_mm[2] + radii_mm[2] * (rng.uniform(0.5, 1) if rng.random() < 0.8 else 0)
    above_mm = left_mm[..., 2] - top_mm
    gland_hu = canvas.soft_tissue_hu(30, 50, 65)
    canvas.paint(fossa_mm, fluid_hu)
    canvas.paint(np.maximum(fossa_mm, above_mm), gland_hu)
    canvas.label("Pituitary", np.maximum(fossa_mm, above_mm - 1.5))
    stalk_mm = [centre_mm + np.array([0, 1.5, 0]), chiasm_mm + np.array([0, 5, 0])]
    canvas.paint(tube(canvas.points_mm, stalk_mm, [0.8, 1.4]), gland_hu)

    blood_hu = canvas.soft_tissue_hu(35, 48, 190)
    for path_mm, radius_mm in (
        (_CAROTID_MM, 1.9),
        (_ANTERIOR_ARTERY_MM, 0.9),
        (_POSTERIOR_ARTERY_MM, 1.3),
    ):
        artery_mm = tube(left_mm, canvas.near(path_mm, 0.8), radius_mm * rng.uniform(0.8, 1.2))
        canvas.paint(artery_mm, blood_hu, canvas.hu < 400)
    crossing_mm = chiasm(canvas.points_mm, chiasm_mm)
    tracts_mm = tube(left_mm, chiasm_mm + np.outer([1, 2.3], TRACT_END_MM), 1.8)
    canvas.paint(np.minimum(crossing_mm + 0.5, tracts_mm), brain_hu + rng.uniform(-6, 3))
    canvas.label("OpticChiasm", crossing_mm)


def _paint_cistern(
    canvas: Canvas, left_mm: Array, chiasm_mm: Array, fluid_hu: float, brain_hu: float
) -> None:
    """It is wide in the old, and hardly there in the young."""
    rng = canvas.rng
    soft = share_inside(np.abs(canvas.hu - 30) - 90, 40)
    around_mm = ellipsoid(left_mm, (0, 0, 67), (22, 18, 12))
    canvas.paint(around_mm / 6, brain_hu + 2 * canvas.texture(4), soft * rng.uniform(0.5, 1))
    width = rng.uniform(0.6, 1.25)
    middle_mm = chiasm_mm + np.array([0, 1, -2.5])
    spaces_mm = [
        ellipsoid(left_mm, middle_mm, np.array([14, 11, 5.5]) * width),
        tube(left_mm, canvas.near([(8, -3, 63), (26, -7, 65)], 1), np.array([3, 1.5]) * width),
        tube(
            left_mm, canvas.near([(0, 8, 46), (0, 8, 61), (0, 14, 66)], 0.7), 3 * width, (2, 1, 1)
        ),
        tube(left_mm, [chiasm_mm + np.array([0, 3, 4]), (0, 14, 80)], 1.4 * width, (1, 3, 2)),
        tube(left_mm, [(0, -8, 67), (0, -16, 82)], 0.8 * width, (1, 4, 1)),
    ]
    fluid_mm = np.min(spaces_mm, axis=0) + 0.7 * canvas.texture(4)
    canvas.paint(fluid_mm, fluid_hu, soft * rng.uniform(0.4, 1))


def _paint_fossa(canvas: Canvas, left_mm: Array, centre_mm: Array, radii_mm: Array) -> Array:
    """The bone of the sella, the sinus beneath it, and the cavernous sinuses beside it."""
    rng = canvas.rng
    x_mm, y_mm, z_mm = np.moveaxis(on_the_left(canvas.points_mm - centre_mm), -1, 0)
    fossa_mm = ellipsoid(canvas.points_mm, centre_mm, radii_mm)
    bone_hu = rng.uniform(300, 1100)
    cavernous_mm = ellipsoid(left_mm, canvas.near((12, -4, 54), 0.6), (5, 10, 6))
    canvas.paint(cavernous_mm, canvas.soft_tissue_hu(20, 55, 100), canvas.hu > -300)
    under_mm = np.maximum(np.maximum(fossa_mm - 5, z_mm + radii_mm[2] / 2), x_mm - radii_mm[0])
    is_pneumatised = rng.random() < 0.7
    canvas.paint(
        np.maximum(under_mm, y_mm - 2), AIR_HU if is_pneumatised else rng.uniform(150, 400)
    )
    if not is_pneumatised:
        marrow_mm = ellipsoid(left_mm, (0, -2, 45), (10, rng.uniform(5, 11), 8))
        canvas.paint(marrow_mm, rng.uniform(100, 400) * (1 + 0.3 * canvas.texture(2)))
    # The floor rises in front to the tuberculum.
    rim_mm = z_mm - np.interp(y_mm, [-radii_mm[1], 0], [radii_mm[2] * 0.9, -1])
    floor_mm = np.maximum(np.maximum(fossa_mm - rng.uniform(0.8, 1.6), rim_mm), x_mm - radii_mm[0])
    canvas.paint(floor_mm, bone_hu)
    back_mm, top_mm = (
        centre_mm[1] + radii_mm[1] + 1.2,
        centre_mm[2] + radii_mm[2] + rng.uniform(-2, 2),
    )
    plate_mm = [(0, back_mm + 3, top_mm - 14), (0, back_mm + 0.5, top_mm - 5), (0, back_mm, top_mm)]
    radii = np.array([2.5, 1.3, 1.0]) * rng.uniform(0.7, 1.3)
    # A tube drawn out sideways makes a plate. Its ends curve forwards.
    flat_mm = left_mm.copy()
    flat_mm[..., 0] = np.maximum(left_mm[..., 0] - rng.uniform(5, 8), 0)
    flat_mm[..., 1] += left_mm[..., 0].clip(max=10) ** 2 * rng.uniform(0, 0.025)
    canvas.paint(tube(flat_mm, plate_mm, radii), bone_hu * rng.uniform(0.25, 0.9))
    return fossa_mm
