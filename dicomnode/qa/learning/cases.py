"""Sign-offs as folders of cases that hold only the clinicians' own work.

A contour that comes back as the node drew it may never have been looked at. It teaches nothing,
and would flatter the model that drew it, so it is kept apart.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from dicomnode.config import Config
from dicomnode.dicom.ct.pixels import read_volume
from dicomnode.dicom.files import read_dataset
from dicomnode.dicom.rtstruct.fill import fill
from dicomnode.dicom.rtstruct.read import Roi
from dicomnode.jobs import sent_names
from dicomnode.jobs.signed_rois import general_models_for, names_for, read_signed_rois
from dicomnode.qa.monitoring.edits import UNTOUCHED_DICE
from dicomnode.rules.roi_kinds import RoiKind
from dicomnode.rules.roi_matching import RoiMatch, best_matches, match_rois
from dicomnode.store import results, series, submissions
from dicomnode.store.database import Database
from dicomnode.store.sign_offs import SignOff
from dicomnode.store.spool import Spool
from dicomnode.store.stored_ct import read_stack
from inference.anatomy.names import NameMap, read_name_map
from inference.anatomy.organs import BODY, organ_with_code
from inference.errors import Refusal
from inference.image.geometry import Volume
from inference.image.mask import Mask, dice
from inference.model.manifest import read_manifest
from inference.pipeline.model import Model

log = structlog.get_logger()


@dataclass(frozen=True)
class SignedCase:
    """A sign-off's organs, as the numbers of their ROIs in the structure set `file`.

    `edited` are those that a clinician changed or drew. `scan` is a hash of the CT's pixels.
    """

    sign_off: int
    series_id: int
    patient: str
    scan: str
    scan_bytes: int
    file: Path
    edited: Mapping[str, int]
    unedited: Mapping[str, int]


class SignedCaseReader:
    """Reads sign-offs for the organs that `serving`, the config's first model, would draw."""

    def __init__(self, config: Config, database: Database, serving: Model) -> None:
        self._config = config
        self._database = database
        self._serving = serving
        self._spool = Spool(config.node.data_dir)
        self._site_names = read_name_map(config.adaptation.names)
        self._organs_of = {
            folder: set(read_manifest(folder).organ_names) for folder in config.model_folders
        }

    def read_all(self, numbers: Sequence[int], pause: Callable[[], None]) -> list[SignedCase]:
        """Read sign-offs, with a pause before each. One whose files are damaged is passed over."""
        cases = []
        for number in numbers:
            pause()
            try:
                case = self._read(number)
            except Refusal as refusal:
                log.warning("not-learned-from", sign_off=number, code=refusal.code)
                continue
            if case:
                cases.append(case)
        return cases

    def _read(self, number: int) -> SignedCase | None:
        config, spool = self._config, self._spool
        with self._database.connect() as connection:
            row = submissions.find(connection, number)
            if row is None or row.ct_id is None:
                return None
            ct = series.get(connection, row.ct_id)
            models = general_models_for(config, connection, spool, ct.id)
            published = results.published_of_series(connection, ct.id)
        if ct.scan is None:
            return None
        own = set(self._serving.manifest.organ_names)
        known = own.union(*(self._organs_of[folder] for folder in models.folders))
        not_ours = (known - own) | {organ for organ, _ in models.chosen} | {BODY, "External"}
        renames = sent_names.configured_renames(config, row.sender, ct.route)
        names = names_for(self._site_names, known, renames)
        signed = read_signed_rois(config, self._database, spool, SignOff(row, ct.scan), names)

        volume = read_volume(read_stack(spool, ct.id))
        sent = [rois for _, rois in sent_names.read_sent_sets(spool, published)]
        drafts = self._drafts(sent, signed.names, volume)
        edited, unedited = {}, {}
        for organ, roi in _organ_rois(signed.rois, signed.names).items():
            mask = None if organ in not_ours else fill(roi.contours_mm, volume.geometry)
            if mask is None:
                continue
            if any(dice(mask, draft) >= UNTOUCHED_DICE for draft in drafts[organ]):
                unedited[organ] = roi.number
            else:
                edited[organ] = roi.number
        scan = hashlib.sha256(volume.hu.tobytes()).hexdigest()[:16]
        file = spool.submission(row.series_id, row.file)
        return SignedCase(
            number, ct.id, ct.patient_id, scan, volume.hu.nbytes, file, edited, unedited
        )

    def _drafts(
        self, sent: Sequence[Sequence[Roi]], names: NameMap, volume: Volume
    ) -> dict[str, list[Mask | None]]:
        """Return every contour of each organ that the node sent for a CT.

        Where it sent none, they may have come from `dicomnode segment`, so it draws them again.
        """
        drafts: dict[str, list[Mask | None]] = defaultdict(list)
        for rois in sent:
            for match in match_rois(rois, names):
                organ = organ_with_code(match.roi.fma_id) or match.organ
                if organ and match.roi.contours_mm:
                    drafts[organ].append(fill(match.roi.contours_mm, volume.geometry))
        if not sent:
            for organ, mask in self._serving.segment(volume).masks.items():
                drafts[organ].append(mask)
        return drafts


def _organ_rois(rois: Sequence[Roi], names: NameMap) -> dict[str, Roi]:
    """Return the ROI of each organ that has exactly one with the best claim to it."""
    rivals: dict[str, list[RoiMatch]] = defaultdict(list)
    for match in match_rois(rois, names):
        if match.organ and match.kind is RoiKind.ORGAN and match.roi.contours_mm:
            rivals[match.organ].append(match)
    chosen = {}
    for organ, matches in rivals.items():
        best, *others = best_matches(matches)
        if not others:
            chosen[organ] = best.roi
    return chosen


def write_case(
    spool: Spool, case: SignedCase, rois: Mapping[str, int], organs: Collection[str], root: Path
) -> None:
    """Write a case with those of `rois` that are among `organs`, each under its organ's name.

    The CT is linked to, not copied. A case that has none of the organs is not written.
    """
    names = {number: organ for organ, number in rois.items() if organ in organs}
    if not names:
        return
    folder = root / f"sign-off-{case.sign_off}"
    folder.mkdir(parents=True)
    for path in spool.instances(case.series_id):
        (folder / path.name).symlink_to(path.resolve())
    dataset = read_dataset(case.file)
    kept = [item for item in dataset.StructureSetROISequence if item.get("ROINumber") in names]
    for item in kept:
        item.ROIName = names[item.ROINumber]
    dataset.StructureSetROISequence = kept
    dataset.ROIContourSequence = [
        item for item in dataset.ROIContourSequence if item.get("ReferencedROINumber") in names
    ]
    # It may have been signed off by its plan, or by the way that it was sent.
    dataset.ApprovalStatus = "APPROVED"
    dataset.save_as(folder / "rtstruct.dcm")
