"""An import's test of itself: it contours the demo's head, and is compared with the starter.

A wrong orientation or label number gives a model that runs well and draws in the wrong place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from dicomnode.qa.average_head import AVERAGE_HEAD
from inference.anatomy.findings import Problem
from inference.anatomy.organs import MAY_BE_CUT, side_of
from inference.errors import Code, Refusal
from inference.image.geometry import Array, Volume
from inference.io import nifti
from inference.model.device import Device
from inference.model.manifest import STARTER_MODEL
from inference.pipeline.model import Model
from inference.pipeline.result import Segmentation

SAME_ORGAN_MM = 10.0
NEIGHBOUR_MM = 30.0
# For organs that the starter does not draw: one of the starter's that they lie in or beside.
_NEIGHBOURS = {
    "Arytenoid": "Larynx",
    "Bone_Hyoid": "Larynx",
    "Cartlg_Thyroid": "Larynx",
    "Cricoid": "Larynx",
    "Cricopharyngeus": "Larynx",
    "Esophagus_S": "Esophagus",
    "Glottis": "Larynx",
    "Larynx_Air": "Larynx",
    "Larynx_SG": "Larynx",
    "Musc_Constrict_I": "Larynx",
    "Musc_Constrict_M": "Pharynx",
    "Musc_Constrict_S": "Pharynx",
    "Musc_Masseter_L": "Bone_Mandible",
    "Musc_Masseter_R": "Bone_Mandible",
    "Pharynx_Air": "Pharynx",
    "Tongue": "Cavity_Oral",
    "Trachea": "Esophagus",
}
_FAULTS = {
    Problem.WRONG_SIDE: "is on the wrong side",
    Problem.MISPLACED: "is far from its place",
}


@dataclass(frozen=True)
class SelfTest:
    """An imported model's organs, by what the demo's head showed of them.

    Where the starter has nothing to compare an organ with, it is `side_only` or, without a side,
    `untested`. `faults` has a sentence for each organ that disagrees.
    """

    agree: list[str] = field(default_factory=list)
    side_only: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    not_found: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lists = {
            "Side and place agree with the starter": self.agree,
            "The side is right, and the place was not tested": self.side_only,
            "Not tested, as the starter draws nothing like it": self.untested,
            "Not tested, as it was not found on the demo's head": self.not_found,
        }
        return "\n".join(f"{title}: {', '.join(names)}." for title, names in lists.items() if names)

    def check(self, must_show: Sequence[Sequence[str]] = ()) -> None:
        """Refuse the model if it disagrees, or if no organ agrees of any list in `must_show`."""
        faults = list(self.faults)
        for organs in must_show:
            if not faults and set(organs).isdisjoint(self.agree):
                faults.append(f"none of {', '.join(organs)} could be confirmed")
        if faults:
            raise Refusal(
                Code.INVALID_MODEL,
                f"The model failed its test on the demo's head: {'; '.join(faults)}. No model was "
                "written. For a model of your own, check --orientation and the labels' names. To "
                "judge it on your own scans instead, add --no-self-test.",
            )


def run_self_test(folder: Path) -> SelfTest:
    """Contour the demo's head with an imported model, and compare it with the starter's."""
    head, starter = _starter_on_demo_head()
    model = Model(folder, Device.AUTO)
    return compare(model.manifest.organ_names, model.segment(head), starter)


def compare(organs: Sequence[str], drawn: Segmentation, starter: Segmentation) -> SelfTest:
    """Compare two results on one scan. The pipeline has checked the sides of both already."""
    withheld = {one.organ: _FAULTS[one.problem] for one in drawn.findings if one.problem in _FAULTS}
    test = SelfTest()
    for organ in organs:
        reference, allowed_mm = organ, SAME_ORGAN_MM
        if organ not in starter.masks:
            reference, allowed_mm = _NEIGHBOURS.get(organ, organ), NEIGHBOUR_MM
        if organ in withheld:
            test.faults.append(f"{organ} {withheld[organ]}")
        elif organ not in drawn.masks:
            test.not_found.append(organ)
        elif reference in starter.masks:
            distance_mm = _median_distance_mm(
                drawn.masks[organ].points_mm(drawn.geometry),
                starter.masks[reference].points_mm(starter.geometry),
                may_run_on=reference in MAY_BE_CUT,
            )
            if distance_mm > allowed_mm:
                test.faults.append(
                    f"{organ} is {distance_mm:.0f} mm from the starter's {reference}"
                )
            else:
                test.agree.append(organ)
        elif side_of(organ):
            test.side_only.append(organ)
        else:
            test.untested.append(organ)
    return test


def _median_distance_mm(points_mm: Array, reference_mm: Array, *, may_run_on: bool) -> float:
    """Return how near the nearer half of the points comes to the reference.

    Where an organ `may_run_on`, its ends are a convention, so only the levels of both count.
    """
    z_mm = points_mm[:, 2]
    shared = (z_mm >= reference_mm[:, 2].min()) & (z_mm <= reference_mm[:, 2].max())
    if may_run_on and shared.any():
        points_mm = points_mm[shared]
    return float(np.median(KDTree(reference_mm).query(points_mm)[0]))


@cache
def _starter_on_demo_head() -> tuple[Volume, Segmentation]:
    head = nifti.read_volume(AVERAGE_HEAD)
    return head, Model(STARTER_MODEL, Device.AUTO).segment(head)
