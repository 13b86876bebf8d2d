"""A CT and its contours, cut into the three planes as a radiologist reads them.

The planes follow the patient's axes, never the array's, so the patient's position cannot matter.
"""

import json
import threading
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import contourpy
import numpy as np

from inference.anatomy.organs import OPEN_ENDED
from inference.errors import Code, Refusal
from inference.image.geometry import Array, Geometry, Volume, box_shape, with_margin
from inference.image.mask import SURFACE_LEVEL, Mask
from inference.image.resample import AIR_HU, resample

_MAX_PIXELS_ACROSS = 640
# A tilted CT is interpolated pixel by pixel, which is slower.
_MAX_TILTED_PIXELS_ACROSS = 360
_STRAIGHT = 1e-4
_COARSEST_PIXEL_MM = 1.1
_SAME_PLANE_MM = 0.1


class Plane(StrEnum):
    """The three planes of the viewer."""

    AXIAL = "axial"
    CORONAL = "coronal"
    SAGITTAL = "sagittal"


# The patient's axes (x, y, z) along a picture's rows, down its columns and through it; and what
# lies at its left, right, top and bottom.
_LAYOUTS = {
    Plane.AXIAL: ((0, 1, 2), "RLAP"),
    Plane.CORONAL: ((0, 2, 1), "RLSI"),
    Plane.SAGITTAL: ((1, 2, 0), "APSI"),
}


@dataclass(frozen=True, eq=False)
class SceneStructure:
    """An ROI in the viewer.

    Axial planes show `contours_mm`, if there are any, point for point as a TPS gets them.
    `group` is its heading in the list.
    """

    name: str
    colour: Sequence[int]
    mask: Mask
    contours_mm: Sequence[Array] = ()
    group: str = ""


@dataclass(frozen=True)
class RoiSummary:
    """An ROI in the table below the viewer. It has no volume if it encloses nothing of the CT."""

    name: str
    group: str
    volume_ml: float | None
    author: str
    remark: str


class Scene:
    """A CT and its structures. `focus_mm` bounds what is in view at first."""

    def __init__(
        self,
        volume: Volume,
        structures: Sequence[SceneStructure],
        focus_mm: Array,
        summaries: Sequence[RoiSummary] = (),
    ) -> None:
        self.summaries = summaries
        self._volume, self._structures, self._focus_mm = volume, structures, focus_mm
        source = volume.geometry
        self._grids = {plane: _grid(source, plane) for plane in Plane}
        self._crops = {structure: source.cropped(structure.mask.box) for structure in structures}
        self._bounds_mm = {
            structure: with_margin(crop.bounds_mm(), source.spacing_xyz_mm)
            for structure, crop in self._crops.items()
        }

    @property
    def size_bytes(self) -> int:
        """The memory that its voxels take."""
        return self._volume.hu.nbytes + sum(
            structure.mask.levels.nbytes for structure in self._structures
        )

    def describe(self) -> dict[str, Any]:
        """Return the planes and the structures, as the viewer's script reads them.

        `corner_mm` is the centre of a picture's top left pixel, and `steps_mm` lead to the next
        ones.
        """
        planes = {}
        for plane, (axes, sides) in _LAYOUTS.items():
            grid, (across, down, through) = self._grids[plane], axes
            planes[plane] = {
                "axes": axes,
                "sides": sides,
                "positions_mm": grid.slice_origins_mm[:, through].round(2).tolist(),
                "corner_mm": grid.slice_origins_mm[0, [across, down]].tolist(),
                "steps_mm": [grid.column_step_mm[across], grid.row_step_mm[down]],
            }
        structures = [
            {
                "name": structure.name,
                # The browser remembers what is hidden by this, as a name may be a patient's.
                "key": zlib.crc32(structure.name.encode(errors="replace")),
                "group": structure.group,
                "colour": "#{:02x}{:02x}{:02x}".format(*np.clip(structure.colour, 0, 255)),
                "centre_mm": self._bounds_mm[structure].mean(0).tolist(),
            }
            for structure in self._structures
        ]
        return {"planes": planes, "structures": structures, "focus_mm": self._focus_mm.tolist()}

    def cut(self, plane: Plane, index: int) -> bytes:
        """Encode one slice: a length (uint32), so much JSON, and Hounsfield units (int16).

        Pixels and outlines come in one piece, so that neither is ever shown with another slice's.
        """
        grid, volume = self._grids[plane], self._volume
        if not 0 <= index < grid.shape_zyx[0]:
            raise Refusal(Code.INVALID_INPUT, f"There is no {plane} slice {index}.")
        box = (slice(index, index + 1), *grid.whole[1:])
        (hu,) = resample(volume.hu, volume.geometry, grid, box, fill=AIR_HU)
        axes = list(_LAYOUTS[plane][0][:2])
        outlines = [
            [
                line[:, axes].round(2).ravel().tolist()
                for line in self._lines_mm(structure, plane, index)
            ]
            for structure in self._structures
        ]
        facts = {"height": grid.rows, "width": grid.columns, "outlines_mm": outlines}
        header = json.dumps(facts, separators=(",", ":")).encode()
        return len(header).to_bytes(4, "little") + header + np.rint(hu).astype("<i2").tobytes()

    def _lines_mm(self, structure: SceneStructure, plane: Plane, index: int) -> list[Array]:
        grid = self._grids[plane]
        if plane is Plane.AXIAL:
            z_mm = grid.slice_origins_mm[index, 2]
            near = [c for c in structure.contours_mm if abs(c[0, 2] - z_mm) < _SAME_PLANE_MM]
            if near and all(np.ptp(contour[:, 2]) < _SAME_PLANE_MM for contour in near):
                return [ring for contour in near for ring in _without_keyholes(contour)]
        slices, *sides = grid.box_around(self._bounds_mm[structure])
        box = (slice(index, index + 1), *sides)
        if not slices.start <= index < slices.stop or 0 in box_shape(box):
            return []
        (levels,) = resample(structure.mask.levels, self._crops[structure], grid, box)
        lines = contourpy.contour_generator(z=np.pad(levels, 1)).lines(SURFACE_LEVEL)
        corner_mm = grid.to_patient([side.start for side in box])
        steps_mm = np.stack([grid.column_step_mm, grid.row_step_mm])
        return [corner_mm + (np.asarray(line) - 1) @ steps_mm for line in lines]


def _without_keyholes(contour_mm: Array) -> list[Array]:
    """Split a polygon into its rings, leaving out the cuts that join its holes to its outside.

    A keyhole goes to a hole and comes back by the same points. So each return to a point closes a
    ring, and a ring of two points is a cut.
    """
    rings = []
    path: list[tuple[float, ...]] = []
    places: dict[tuple[float, ...], int] = {}
    for point in map(tuple, [*contour_mm.tolist(), contour_mm[0].tolist()]):
        if point in places:
            start = places[point]
            rings.append(path[start:])
            for passed in path[start + 1 :]:
                del places[passed]
            del path[start + 1 :]
        else:
            places[point] = len(path)
            path.append(point)
    return [np.array(ring) for ring in rings if len(ring) > 2]


def _grid(source: Geometry, plane: Plane) -> Geometry:
    """Return a grid whose slices are a plane's pictures. Axial ones are the CT's own, if level."""
    (across, down, through), _ = _LAYOUTS[plane]
    bounds_mm, slanting = source.bounds_mm(), np.abs(source.directions) > _STRAIGHT
    max_pixels = _MAX_PIXELS_ACROSS if slanting.sum() == 3 else _MAX_TILTED_PIXELS_ACROSS
    pixel_mm = min(source.spacing_zyx_mm.min(), _COARSEST_PIXEL_MM)
    pixel_mm = max(pixel_mm, np.ptp(bounds_mm, axis=0).max() / max_pixels)
    steps_mm = [source.spacing_xyz_mm[2] if plane is Plane.AXIAL else pixel_mm, pixel_mm, pixel_mm]
    upright = Geometry.upright(bounds_mm, steps_mm)
    lines_mm = [upright.slice_origins_mm[0, xyz] + upright.axes_mm[2 - xyz] for xyz in range(3)]
    if plane is not Plane.AXIAL:
        lines_mm[2] = lines_mm[2][::-1]
    elif not slanting[1:, 2].any():
        lines_mm[2] = np.sort(source.slice_origins_mm[:, 2])
    origins_mm = np.tile([line[0] for line in lines_mm], (len(lines_mm[through]), 1))
    origins_mm[:, through] = lines_mm[through]
    steps = np.diag([line[1] - line[0] for line in lines_mm])
    return Geometry(
        origins_mm, steps[down], steps[across], len(lines_mm[down]), len(lines_mm[across])
    )


def around_organs(geometry: Geometry, structures: Sequence[SceneStructure]) -> Array:
    """Return bounds around the organs that have two ends, or else around the whole CT."""
    boxes = []
    for structure in structures:
        # Under a site's own name, or with a margin, an open-ended organ is known by its reach.
        if structure.name not in OPEN_ENDED and not structure.mask.faces_reached.any():
            boxes.append(structure.mask.box)
    whole_mm = geometry.bounds_mm()
    corners_mm = np.concatenate([geometry.bounds_mm(box) for box in boxes] or [whole_mm])
    return with_margin(np.stack([corners_mm.min(0), corners_mm.max(0)]), 60).clip(*whole_mm)


class SceneCache:
    """The scenes last looked at. They are read one at a time, so memory has a bound."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._scenes = max_bytes, dict[Hashable, Scene]()
        self._cache_lock, self._read_lock = threading.Lock(), threading.Lock()

    def get(self, key: Hashable, read: Callable[[], Scene]) -> Scene:
        """Return a scene, reading it only if it is not in the cache."""
        if scene := self._find(key):
            return scene
        with self._read_lock:
            scene = self._find(key) or read()
            with self._cache_lock:
                self._scenes[key] = scene
                while len(self._scenes) > 1 and self._size() > self._max_bytes:
                    del self._scenes[next(iter(self._scenes))]
        return scene

    def _find(self, key: Hashable) -> Scene | None:
        with self._cache_lock:
            if scene := self._scenes.pop(key, None):
                self._scenes[key] = scene
        return scene

    def _size(self) -> int:
        return sum(scene.size_bytes for scene in self._scenes.values())
