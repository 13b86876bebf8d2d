"""One contoured case: a CT with its structure set, or with its mask files."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dicomnode.dicom.ct.header import Header, read_header
from dicomnode.dicom.ct.stack import build_stack
from dicomnode.dicom.rtstruct.fill import fill_roi, filling_notes, usual_plane_step
from dicomnode.dicom.rtstruct.read import read_structure_set
from dicomnode.offline.scans import ScanSource
from dicomnode.rules.roi_matching import Evidence, match_name, match_rois
from inference.anatomy.names import NameMap, plain_name
from inference.hashing import sha256_v1
from inference.image.geometry import Geometry, Volume
from inference.image.mask import Mask
from inference.io import nifti

PATIENT_FILE = "patient.txt"


@dataclass(frozen=True, eq=False)
class CaseContours:
    """A case's masks by organ; one that it lacks is unknown.

    `unmatched` are the ROI names that spell no organ.
    """

    masks: dict[str, Mask]
    unmatched: list[str]
    notes: list[str]


class _Candidate(NamedTuple):
    """An ROI or a mask file, and the organ that it is matched to."""

    name: str
    organ: str | None
    evidence: Evidence
    mask: Mask | None


@dataclass(frozen=True, eq=False)
class Case:
    """Contours, and the CT that they were drawn on if the archive has it.

    `name` is the path below the archive's root, as `segment` names its output. All scans of one
    person share `patient`. `ct` is one volume file or a series' slices, `files` one RTSTRUCT or
    the masks. `draft` marks a structure set that dicomnode wrote and nobody approved.
    """

    root: Path
    name: Path
    patient: str
    ct: tuple[str, ...]
    files: tuple[Path, ...]
    series_uids: frozenset[str] = frozenset()
    frame_uids: frozenset[str] = frozenset()
    draft: bool = False

    def __str__(self) -> str:
        return str(self.root / self.name)

    @property
    def is_dicom(self) -> bool:
        """Whether its contours are a structure set."""
        return bool(self.files) and not nifti.stem(self.files[0])

    @property
    def states_patient(self) -> bool:
        """Whether `patient` is stated, and not merely the folder's name."""
        return self.is_dicom or (self.root / self.name / PATIENT_FILE).exists()

    @cached_property
    def ct_digest(self) -> str:
        """A hash that is the same for every copy of the scan."""
        if self.is_dicom:
            return sha256_v1(sorted(map(str, self.series_uids)))[:16]
        return _digest(Path(self.ct[0]).read_bytes())

    @cached_property
    def digest(self) -> str:
        """A hash that is the same for every copy of the case, and changes when a contour does."""
        parts = []
        for path in self.files:
            # A mask file's name says which organ it is. A structure set's says nothing.
            name = "" if self.is_dicom else path.name
            parts.append(f"{name} {_digest(path.read_bytes())}")
            if not self.is_dicom and (table := nifti.names_file(path)):
                parts.append(_digest(table.read_bytes()))
        return sha256_v1([self.ct_digest, parts])[:16]

    def scan(self) -> ScanSource:
        """Return its CT, unread."""
        if self.is_dicom:
            return ScanSource(self.name, self._headers())
        return ScanSource(self.name, Path(self.ct[0]))

    def read(self, names: NameMap) -> tuple[Volume, CaseContours]:
        """Read the CT and its contours. A series that the node would refuse is refused."""
        volume, _ = self.scan().read()
        return volume, self.read_contours(volume.geometry, names)

    def read_geometry(self) -> Geometry:
        """Read the CT's grid, without its pixels."""
        if not self.is_dicom:
            return nifti.read_geometry(Path(self.ct[0]))
        return build_stack(self._headers(), force=True).geometry

    def read_contours(self, geometry: Geometry, names: NameMap) -> CaseContours:
        """Read its contours as masks on a grid.

        Somebody chose to save each mask file, so its name is an organ even if unmatched. A
        structure set also holds targets, margins and couches: there `names` decides.
        """
        drawn: dict[str, list[tuple[_Candidate, Mask]]] = defaultdict(list)
        unmatched = []
        notes: list[str] = []
        if self.is_dicom:
            candidates = self._roi_candidates(geometry, names, notes)
        else:
            candidates = self._mask_candidates(geometry, names)
        for candidate in candidates:
            if not candidate.organ:
                unmatched.append(candidate.name)
            if candidate.mask:
                drawn[candidate.organ or plain_name(candidate.name)].append(
                    (candidate, candidate.mask)
                )
        masks = {}
        for organ, rivals in drawn.items():
            best = max(rival.evidence for rival, _ in rivals)
            first, *others = [mask for rival, mask in rivals if rival.evidence == best]
            listed = " and ".join(repr(rival.name) for rival, _ in rivals)
            if not all(_have_same_voxels(first, other) for other in others):
                notes.append(f"{listed} each mean {organ}, so it is left out. Ignore all but one.")
                continue
            masks[organ] = first
            if best is Evidence.OWN_NAME and len(rivals) > 1:
                notes.append(f"{listed} each mean {organ}; {organ!r} is used.")
        return CaseContours(masks, unmatched, notes)

    def _mask_candidates(self, geometry: Geometry, names: NameMap) -> Iterator[_Candidate]:
        if self.ct:
            nifti.check_placed(Path(self.ct[0]), self.files)
        for path in self.files:
            for name, read in nifti.read_rois(path, geometry):
                if not names.ignores(name):
                    yield _Candidate(name, *match_name(name, "", names), read)

    def _roi_candidates(
        self, geometry: Geometry, names: NameMap, notes: list[str]
    ) -> Iterator[_Candidate]:
        """Yield the ROIs that have contours, and add to `notes` what became of an organ's."""
        structure_set = read_structure_set(self.files[0])
        for number in structure_set.unlisted_numbers:
            notes.append(f"The contours with ReferencedROINumber {number} belong to no ROI.")
        rois = []
        for roi in structure_set.rois:
            if not self.frame_uids or roi.frame_of_reference_uid in ("", *self.frame_uids):
                rois.append(roi)
            elif roi.contours_mm:
                notes.append(f"{roi.name!r} lies in another frame of reference, so it is left out.")
        step = usual_plane_step(rois, geometry)
        for match in match_rois(rois, names):
            roi, mask = match.roi, None
            if names.ignores(roi.name):
                continue
            if match.organ:
                mask = fill_roi(roi, geometry, step)
                notes += filling_notes(roi, geometry, step)
                if roi.contours_mm and not mask:
                    notes.append(f"{roi.name!r} encloses no voxel, so it is left out.")
            if roi.contours_mm:
                yield _Candidate(roi.name, match.organ, match.evidence, mask)

    def _headers(self) -> list[Header]:
        return [read_header(Path(path)) for path in self.ct]


def _have_same_voxels(first: Mask, second: Mask) -> bool:
    return first.box == second.box and bool((first.voxels == second.voxels).all())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
