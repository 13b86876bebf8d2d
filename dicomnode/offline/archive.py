"""Finding the contoured cases in an archive: TPS exports in any layout, and NIfTI or NRRD folders.

Only paths and identifiers are kept, so memory does not grow with the archive.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydicom import uid

from dicomnode.dicom.ct.header import Header, read_header
from dicomnode.dicom.ct.suitability import CT_CLASSES
from dicomnode.dicom.files import get_text, read_dataset
from dicomnode.dicom.folder import files_below, is_dicom
from dicomnode.dicom.patient import Patient
from dicomnode.dicom.rtstruct.read import read_structure_set
from dicomnode.dicom.rtstruct.write import MANUFACTURER
from dicomnode.offline import nnunet_layout
from dicomnode.offline.cases import PATIENT_FILE, Case
from dicomnode.offline.scans import common_folder, unique_case_names
from dicomnode.rules.ct_matching import CtReferences
from inference.errors import Code, Refusal
from inference.io import nifti


@dataclass(frozen=True)
class Archive:
    """The cases below a folder. `notes` say what was passed over, and why."""

    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class _CtSeries:
    first: Header
    paths: list[str]


@dataclass(frozen=True, eq=False)
class _FoundStructureSet:
    """A structure set without its contours. Of several for one CT, the highest `rank` is used."""

    case: Case
    patient: Patient
    is_rejected: bool
    rank: tuple[bool, bool, str]


def find_training_cases(roots: Sequence[Path]) -> Archive:
    """Find the cases that a model may learn from or be scored on.

    Those have their CT, are not a model's unapproved drawing, and count once however often copied.
    """
    by_digest: dict[str, Case] = {}
    notes = []
    for root in roots:
        archive = find_cases(root)
        usable = []
        for case in archive.cases:
            if case.draft:
                archive.notes.append(f"{case.files[0]}: drawn by a model and not approved.")
            elif not case.ct:
                why = "no CT of this patient, series and frame of reference was found."
                if not case.is_dicom:
                    why = "no CT was found for it, such as a ct.nii.gz or one in imagesTr."
                archive.notes.append(f"{case.files[0]}: {why}")
            else:
                usable.append(case)
        if not usable:
            reason = f"No CT with contours in or below {root}."
            raise Refusal(Code.INVALID_INPUT, " ".join([reason, *archive.notes[:3]]))
        notes += archive.notes
        for case in usable:
            first = by_digest.setdefault(case.digest, case)
            if first is not case:
                notes.append(f"{case}: a copy of {first}.")
    return Archive(list(by_digest.values()), notes)


def find_cases(root: Path, without: Sequence[Path] = ()) -> Archive:
    """Find all contours at or below `root`, with or without their CT. It may be a single file.

    The files and folders in `without` are passed over where they lie below `root`.
    """
    if root.is_file() and nifti.stem(root):
        return Archive([Case(root, Path(), root.resolve().parent.name, (), (root,))])
    archive = Archive()
    mask_folders: dict[Path, None] = {}
    series: dict[str, _CtSeries] = {}
    structure_sets = []
    for path in _files(root, without):
        if nifti.stem(path):
            mask_folders[_case_folder(root, path)] = None
        elif is_dicom(path):
            header = read_header(path)
            if header.sop_class_uid == uid.RTStructureSetStorage:
                try:
                    structure_sets.append(_read_structure_set(root, header))
                except Refusal as refusal:
                    archive.notes.append(f"{path}: {refusal.reason}")
            elif header.sop_class_uid in CT_CLASSES and _is_slice(header):
                series.setdefault(header.series_uid, _CtSeries(header, [])).paths.append(str(path))
            elif header.refusal and header.refusal.code is Code.DAMAGED_FILE:
                archive.notes.append(f"{path}: {header.refusal.reason}")
    for folder in mask_folders:
        if nnunet_layout.is_label_folder(folder):
            _add_label_maps(root, folder, archive)
        elif nnunet_layout.is_image_folder(folder):
            _note_unlabelled(folder, archive)
        else:
            _add_mask_folder(root, folder, archive)
    _add_dicom_cases(root, list(series.values()), structure_sets, archive)
    archive.cases.sort(key=lambda case: case.name)
    return archive


def _files(root: Path, without: Sequence[Path]) -> Iterator[Path]:
    if root.is_file():
        yield root
        return
    left_out = {path.resolve() for path in without if root.resolve() in path.resolve().parents}
    for path in files_below(root):
        if not left_out or left_out.isdisjoint([path.resolve(), *path.resolve().parents]):
            yield path


def _case_folder(root: Path, volume_file: Path) -> Path:
    folder = volume_file.parent
    if folder.name.lower() in nifti.MASK_FOLDERS and folder != root:
        return folder.parent
    return folder


def _is_slice(header: Header) -> bool:
    """A damaged slice stays with its series, which is then refused and not read with a hole."""
    if header.refusal and header.refusal.code in (Code.LOCALIZER, Code.NOT_PLANNING_CT):
        return False
    return bool(header.series_uid)


def _add_mask_folder(root: Path, folder: Path, archive: Archive) -> None:
    if folder.resolve().name == nifti.PSEUDO_FOLDER:
        archive.notes.append(f"{folder}: pseudo-contours, which no person drew.")
        return
    masks = nifti.find_masks(folder)
    if not masks:
        archive.notes.append(f"{folder}: no masks.")
        return
    patient = ""
    if (folder / PATIENT_FILE).exists():
        patient = (folder / PATIENT_FILE).read_text("utf-8-sig", "replace").strip()
    ct_file = nifti.find_ct(folder)
    ct = (str(ct_file),) if ct_file else ()
    archive.cases.append(
        Case(root, folder.relative_to(root), patient or folder.resolve().name, ct, tuple(masks))
    )


def _add_label_maps(root: Path, folder: Path, archive: Archive) -> None:
    cts = nnunet_layout.cts_for_labels(folder)
    for case, path in nnunet_layout.volume_files(folder).items():
        name = nnunet_layout.case_name(root, folder, case)
        ct = (str(cts[case]),) if case in cts else ()
        archive.cases.append(Case(root, name, case, ct, (path,)))


def _note_unlabelled(folder: Path, archive: Archive) -> None:
    labelled = nnunet_layout.labels_for_cts(folder)
    for case, path in nnunet_layout.find_cts(folder).items():
        if case not in labelled:
            archive.notes.append(f"{path}: no label map.")


def _read_structure_set(root: Path, header: Header) -> _FoundStructureSet:
    structure_set = read_structure_set(header.path)
    is_approved = structure_set.approval == "APPROVED"
    is_draft = (
        not is_approved and get_text(read_dataset(header.path), "Manufacturer") == MANUFACTURER
    )
    name = header.path.relative_to(root)
    if name.suffix.lower() == ".dcm":
        name = name.with_suffix("")
    case = Case(
        root,
        name,
        _patient_key(header),
        ct=(),
        files=(header.path,),
        series_uids=structure_set.series_uids,
        frame_uids=frozenset(structure_set.frame_of_reference_uids - {""}),
        draft=is_draft,
    )
    # A file that is named outright is wanted, whatever its status.
    is_rejected = structure_set.approval == "REJECTED" and header.path != root
    has_contours = any(roi.contours_mm for roi in structure_set.rois)
    rank = has_contours and not is_draft, is_approved, structure_set.written
    return _FoundStructureSet(case, structure_set.patient, is_rejected, rank)


def _add_dicom_cases(
    root: Path, series: list[_CtSeries], structure_sets: list[_FoundStructureSet], archive: Archive
) -> None:
    """Add a case for each CT's best structure set, and for those whose CT is not here."""
    rivals: dict[object, list[_FoundStructureSet]] = defaultdict(list)
    for found in structure_sets:
        case = found.case
        cts = _fitting_series(found, series)
        if found.is_rejected:
            archive.notes.append(f"{case.files[0]}: marked REJECTED.")
        elif len(cts) > 1:
            archive.notes.append(f"{case.files[0]}: fits {len(cts)} CTs. Keep one of them.")
        elif cts:
            rivals[cts[0]].append(found)
        else:
            # Without the CT, only those that name the same series are known to be rivals.
            rivals[case.patient, case.series_uids or found].append(found)

    folders = [common_folder(ct.paths).relative_to(root) for ct in series]
    names = dict(zip(series, unique_case_names(folders), strict=True))
    for ct in series:
        if ct not in rivals:
            archive.notes.append(f"{root / names[ct]}: no structure set.")
    for key, candidates in rivals.items():
        best, *others = sorted(candidates, key=lambda found: found.rank, reverse=True)
        case = best.case
        for other in others:
            archive.notes.append(
                f"{other.case.files[0]}: {case.files[0].name} is used for this CT instead."
            )
        if isinstance(key, _CtSeries):
            case = replace(
                case,
                name=names[key],
                ct=tuple(key.paths),
                series_uids=frozenset([key.first.series_uid]),
                frame_uids=frozenset([key.first.frame_of_reference_uid]),
            )
        archive.cases.append(case)


def _fitting_series(found: _FoundStructureSet, series: list[_CtSeries]) -> list[_CtSeries]:
    references = CtReferences(found.patient, found.case.series_uids, found.case.frame_uids)
    return [
        ct
        for ct in series
        if references.fit(ct.first.patient, ct.first.series_uid, ct.first.frame_of_reference_uid)
    ]


def _patient_key(header: Header) -> str:
    """Without the issuer, which exports often drop: a split may join two people, never part one."""
    return header.patient.id or header.patient.name or header.study_uid or str(header.path)
