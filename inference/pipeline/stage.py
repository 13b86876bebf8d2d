"""One trained network at work: from a view of the CT to a mask per organ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from inference.image.components import BY_CORNERS, ConnectedComponents
from inference.image.geometry import Array, Box, Geometry, Volume, overlap_of, with_margin, with_rim
from inference.image.gridded_masks import GriddedMasks
from inference.image.mask import Mask
from inference.model.manifest import NetworkDesign, Vector
from inference.onnx.networks import Network
from inference.onnx.sliding_window import SlidingWindow
from inference.onnx.views import view_on

CROP_GROWTH_MM = 60.0
# A piece this small beside the organ's largest is noise. A resected mandible has two large ones.
STRAY_SHARE = 0.2

OrganCentres = Mapping[str, Array]


@dataclass(frozen=True)
class StageRunner:
    """Runs one trained network, or an ensemble of one design, on a CT.

    `resolution_mm` is that of the training scans, unless the design has its own. Sharper scans are
    blurred to it. `centres_mm`, where the methods take it, says roughly where each organ is.
    """

    networks: Sequence[Network]
    design: NetworkDesign
    resolution_mm: Vector

    def draw(
        self, volume: Volume, grid: Geometry, blur_mm: ArrayLike, centres_mm: OrganCentres
    ) -> GriddedMasks:
        """Run the network on a scan, resampled to a grid that has the network's spacing."""
        design = self.design
        view = view_on(self.networks[0].device, volume, grid, blur_mm)
        logits = SlidingWindow(self.networks, design.window_zyx, design.overlap).predict(view)
        # Beyond the scan the network only guesses; a voxel of that lets the edge interpolate.
        scanned = grid.box_around(volume.geometry.bounds_mm())
        masks = {}
        for channel, tight in enumerate(logits.boxes_above_zero()):
            box = tight and overlap_of(with_rim(tight, grid.shape_zyx), scanned)
            if box is None:
                continue
            names, merged = design.channels[channel], special.expit(logits.crop(channel, box))
            for name, probability in _by_side(names, merged, grid, box, centres_mm):
                mask = Mask.of(_without_strays(probability), box)
                if mask:
                    masks[name] = mask
        return GriddedMasks(grid, masks)

    def draw_within(
        self, volume: Volume, bounds_mm: Array, centres_mm: OrganCentres
    ) -> GriddedMasks:
        """Draw within `bounds_mm` of a scan."""
        spacing_zyx_mm = self.design.spacing_zyx_mm
        blur_mm = np.maximum(self.design.resolution_mm or self.resolution_mm, spacing_zyx_mm[::-1])
        grid = Geometry.upright(self._filling_window(bounds_mm), spacing_zyx_mm)
        return self.draw(volume, grid, blur_mm, centres_mm)

    def draw_around(
        self, volume: Volume, bounds_mm: Array, centres_mm: OrganCentres
    ) -> GriddedMasks:
        """Draw in a crop, and widen it for as long as it cuts an organ short."""
        scan_mm = volume.geometry.bounds_mm()
        bounds_mm = self._filling_window(bounds_mm.clip(*scan_mm))
        while True:
            drawing = self.draw_within(volume, bounds_mm, centres_mm)
            reached = np.zeros((2, 3), bool)
            for mask in drawing.masks.values():
                reached |= mask.faces_reached[:, ::-1]
            reached &= np.stack([bounds_mm[0] > scan_mm[0], bounds_mm[1] < scan_mm[1]])
            if not reached.any():
                return drawing
            bounds_mm = with_margin(bounds_mm, reached * CROP_GROWTH_MM)

    def trimmed(self, bounds_mm: Array, slack_mm: ArrayLike) -> Array:
        """Cut bounds to the size of the window along each axis where they exceed it slightly."""
        excess_mm = np.ptp(bounds_mm, axis=0) - self.design.window_mm
        is_slight = (excess_mm > 0) & (excess_mm < slack_mm)
        return with_margin(bounds_mm, -excess_mm * is_slight / 2)

    def _filling_window(self, bounds_mm: Array) -> Array:
        """Widen bounds to the size of the window, which costs nothing more."""
        return with_margin(
            bounds_mm, np.maximum(self.design.window_mm - np.ptp(bounds_mm, axis=0), 0) / 2
        )


def _by_side(
    names: tuple[str, ...], probability: Array, grid: Geometry, box: Box, centres_mm: OrganCentres
) -> Iterator[tuple[str, Array]]:
    """Split a merged pair at the plane halfway between its two centres."""
    if len(names) == 1:
        yield names[0], probability
        return
    first_mm, second_mm = centres_mm[names[0]], centres_mm[names[1]]
    points_mm = grid.to_patient(np.moveaxis(np.mgrid[box], 0, -1))
    first = (points_mm - (first_mm + second_mm) / 2) @ (first_mm - second_mm) > 0
    yield names[0], probability * first
    yield names[1], probability * ~first


def _without_strays(probability: Array) -> Array:
    pieces = ConnectedComponents.of(probability > 0.5, BY_CORNERS)
    return probability * ~pieces.voxels(pieces.sizes < STRAY_SHARE * pieces.sizes.max(initial=0))
