"""Is this a head and neck, and is each organ where it belongs?

A network labels whatever it is shown, so its answer is held against the layout of the organs in
its training cases.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from inference.findings import Finding, Problem
from inference.geometry import Array
from inference.manifest import Organ
from inference.organs import OPEN_ENDED, side_of
from inference.refusal import Code, Refusal

LANDMARKS_NEEDED = 2
LANDMARK_SHARE_OF_VOLUME = 0.25
PLACE_TOLERANCE_MM = 50.0
_TURN_DAMPING_MM = 20.0


@dataclass(frozen=True, eq=False)
class Sighting:
    centre_mm: Array
    volume_ml: float


def head_shift_mm(seen: Mapping[str, Sighting], organs: Sequence[Organ]) -> Array:
    """How far the patient lies from the typical layout. Refuses a scan that does not fit it."""
    bounded = [organ for organ in organs if organ.name not in OPEN_ENDED] or organs
    shifts_mm = np.array(
        [
            seen[organ.name].centre_mm - organ.centre_mm
            for organ in bounded
            if organ.name in seen
            and seen[organ.name].volume_ml >= LANDMARK_SHARE_OF_VOLUME * organ.volume_ml
        ]
    ).reshape(-1, 3)
    agree = np.linalg.norm(shifts_mm[:, None] - shifts_mm, axis=-1) <= PLACE_TOLERANCE_MM
    votes = agree.sum(1)
    if votes.max(initial=0) < max(min(LANDMARKS_NEEDED, len(bounded)), len(votes) // 2 + 1):
        raise Refusal(
            Code.NOT_HEAD_AND_NECK,
            "No head and neck was found, so nothing was contoured. Check the body part, that the "
            "whole series was sent, and the patient position entered at the scanner.",
        )
    return np.median(shifts_mm[agree[votes.argmax()]], axis=0)


def check_places(seen: Mapping[str, Sighting], organs: Sequence[Organ]) -> list[Finding]:
    """The organs that are missing or must be withheld."""
    shift_mm = head_shift_mm(seen, organs)
    findings = []
    for organ in organs:
        if organ.name not in seen:
            findings.append(Finding(organ.name, Problem.MISSING))
            continue
        centre_mm = seen[organ.name].centre_mm
        error_mm = centre_mm - organ.centre_mm - shift_mm
        side = side_of(organ.name)
        if side and (_left_of_midline_mm(centre_mm, seen, organs, shift_mm) > 0) != (side == "L"):
            findings.append(Finding(organ.name, Problem.WRONG_SIDE))
        elif np.linalg.norm(error_mm[:1] if organ.name in OPEN_ENDED else error_mm) > (
            1.4 * PLACE_TOLERANCE_MM
        ):
            findings.append(Finding(organ.name, Problem.MISPLACED))
    return findings


def _left_of_midline_mm(
    point_mm: Array, seen: Mapping[str, Sighting], organs: Sequence[Organ], shift_mm: Array
) -> float:
    """The midline is the plane through the unpaired organs, so it follows a turned head."""
    unpaired = [s.centre_mm for n, s in seen.items() if not side_of(n) and n not in OPEN_ENDED]
    if not unpaired:
        return point_mm[0] - shift_mm[0] - np.mean([organ.centre_mm[0] for organ in organs])
    middle_mm = np.mean(unpaired, 0)
    x, yz = np.split(np.array(unpaired) - middle_mm, [1], axis=1)
    slope = np.linalg.solve(yz.T @ yz + _TURN_DAMPING_MM**2 * np.eye(2), yz.T @ x[:, 0])
    return float((point_mm - middle_mm) @ [1, *-slope])
