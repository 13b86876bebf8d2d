"""A CT and its contours, cut into the three planes as a radiologist reads them.

The planes follow the patient's axes, never the array's, so the patient's position cannot matter.
"""

import json
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import contourpy
import numpy as np

from inference.geometry import Array, Box, Geometry, Volume, box_shape, grown
from inference.mask import SURFACE_LEVEL, Mask
from inference.organs import OPEN_ENDED
from inference.refusal import Code, Refusal
from inference.resample import AIR_HU, resample

MOST_PIXELS_ACROSS = 640
_COARSEST_PIXEL_MM = 1.1
_SAME_PLANE_MM = 0.1


class Plane(StrEnum):
    """In the order of the array axes that they cut."""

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
class Structure:
    """Axial planes show `contours_mm`, if there are any, point for point as a TPS gets them."""

    name: str
    colour: Sequence[int]
    mask: Mask
    contours_mm: Sequence[Array] = ()


class Scene:
    def __init__(self, volume: Volume, structures: Sequence[Structure], focus_mm: Array) -> None:
        """`focus_mm` bounds what is in view at first."""
        self.volume, self._structures, self._focus_mm = volume, structures, focus_mm
        source = volume.geometry
        bounds_mm = source.bounds_mm()
        pixel_mm = min(source.spacing_zyx_mm.min(), _COARSEST_PIXEL_MM)
        pixel_mm = max(pixel_mm, np.ptp(bounds_mm, axis=0).max() / MOST_PIXELS_ACROSS)
        even = Geometry.upright(bounds_mm, [pixel_mm] * 3)
        self._level = np.ptp(source.bounds_mm((slice(0, 1), *source.whole[1:]))[:, 2]) < 0.05
        if self._level:
            z_mm = np.sort(source.slice_origins_mm[:, 2])
        else:
            z_mm = Geometry.upright(bounds_mm, source.spacing_zyx_mm).slice_origins_mm[:, 2]
        origins_mm = np.c_[np.tile(even.slice_origins_mm[0, :2], (len(z_mm), 1)), z_mm]
        axial = Geometry(origins_mm, even.row_step_mm, even.column_step_mm, *even.shape_zyx[1:])
        self._pixel_mm = float(pixel_mm)
        self._grids = {Plane.AXIAL: axial, Plane.CORONAL: even, Plane.SAGITTAL: even}

    @property
    def size_bytes(self) -> int:
        return self.volume.hu.nbytes + sum(one.mask.levels.nbytes for one in self._structures)

    def describe(self) -> dict[str, Any]:
        """`corner_mm` is the centre of a picture's top left pixel, `steps_mm` those to the next."""
        planes = {}
        for axis, (plane, (axes, sides)) in enumerate(_LAYOUTS.items()):
            grid, (across, down, through) = self._grids[plane], axes
            low_mm, high_mm = grid.bounds_mm()
            planes[plane] = {
                "axes": axes,
                "sides": sides,
                "positions_mm": (low_mm[through] + grid.axes_mm[axis]).round(2).tolist(),
                "corner_mm": [low_mm[across], high_mm[down] if axis else low_mm[down]],
                "steps_mm": [self._pixel_mm, -self._pixel_mm if axis else self._pixel_mm],
            }
        structures = [
            {
                "name": one.name,
                "colour": "#{:02x}{:02x}{:02x}".format(*np.clip(one.colour, 0, 255)),
                "centre_mm": self.volume.geometry.bounds_mm(one.mask.box).mean(0).tolist(),
            }
            for one in self._structures
        ]
        return {"planes": planes, "structures": structures, "focus_mm": self._focus_mm.tolist()}

    def cut(self, plane: Plane, index: int) -> bytes:
        """Pixels and outlines in one piece, so that neither is ever shown with another slice's.

        That is: a length (uint32), so much JSON, and Hounsfield units (int16) from the top left.
        """
        grid, axis = self._grids[plane], list(Plane).index(plane)
        if not 0 <= index < grid.shape_zyx[axis]:
            raise Refusal(Code.INVALID_INPUT, f"There is no {plane} slice {index}.")
        box = (*grid.whole[:axis], slice(index, index + 1), *grid.whole[axis + 1 :])
        hu = resample(self.volume.hu, self.volume.geometry, grid, box, fill=AIR_HU).squeeze(axis)
        hu = hu[::-1] if axis else hu
        outlines = [
            [line.round(2).ravel().tolist() for line in self._outlines_mm(one, plane, box)]
            for one in self._structures
        ]
        facts = {"height": hu.shape[0], "width": hu.shape[1], "outlines_mm": outlines}
        header = json.dumps(facts, separators=(",", ":")).encode()
        return len(header).to_bytes(4, "little") + header + np.rint(hu).astype("<i2").tobytes()

    def _outlines_mm(self, structure: Structure, plane: Plane, box: Box) -> list[Array]:
        """Closed lines, in patient millimetres along the picture's two axes."""
        grid, axis = self._grids[plane], list(Plane).index(plane)
        axes = list(_LAYOUTS[plane][0][:2])
        if plane is Plane.AXIAL and self._level and structure.contours_mm:
            z_mm = grid.slice_origins_mm[box[0].start, 2]
            if own := [c for c in structure.contours_mm if abs(c[0, 2] - z_mm) < _SAME_PLANE_MM]:
                return [contour[:, axes] for contour in own]
        source = self.volume.geometry.cropped(structure.mask.box)
        near = grid.box_around(grown(source.bounds_mm(), source.spacing_xyz_mm))
        if not near[axis].start <= box[axis].start < near[axis].stop or 0 in box_shape(near):
            return []
        near = (*near[:axis], box[axis], *near[axis + 1 :])
        levels = resample(structure.mask.levels, source, grid, near).squeeze(axis)
        lines = contourpy.contour_generator(z=np.pad(levels, 1)).lines(SURFACE_LEVEL)
        corner_mm = grid.to_patient([side.start for side in near])[axes]
        return [corner_mm + (np.asarray(line) - 1) * self._pixel_mm for line in lines]


def around_organs(geometry: Geometry, structures: Sequence[Structure]) -> Array:
    """Bounds that hold the organs which end, with some anatomy around; or else the whole CT."""
    boxes = [one.mask.box for one in structures if one.name not in OPEN_ENDED]
    whole_mm = geometry.bounds_mm()
    corners_mm = np.concatenate([geometry.bounds_mm(box) for box in boxes] or [whole_mm])
    return grown(np.stack([corners_mm.min(0), corners_mm.max(0)]), 60).clip(*whole_mm)


class Scenes:
    """Those last looked at. Scenes are read one at a time, so memory has a bound."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._kept = most_bytes, dict[Hashable, Scene]()
        self._keeping, self._reading = threading.Lock(), threading.Lock()

    def get(self, key: Hashable, read: Callable[[], Scene]) -> Scene:
        if scene := self._find(key):
            return scene
        with self._reading:
            scene = self._find(key) or read()
            with self._keeping:
                self._kept[key] = scene
                while len(self._kept) > 1 and self._size() > self._most_bytes:
                    del self._kept[next(iter(self._kept))]
        return scene

    def _find(self, key: Hashable) -> Scene | None:
        with self._keeping:
            if scene := self._kept.pop(key, None):
                self._kept[key] = scene
        return scene

    def _size(self) -> int:
        return sum(scene.size_bytes for scene in self._kept.values())
