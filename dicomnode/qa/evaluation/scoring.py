"""Every reference organ of every case, measured for each method."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from dicomnode.dicom.rtstruct.read import read_structure_set
from dicomnode.offline.archive import Archive, find_cases
from dicomnode.offline.cases import Case, CaseContours
from dicomnode.offline.scans import find_scans
from dicomnode.qa.evaluation.grid import grid_for
from dicomnode.qa.evaluation.metrics import Figures, measure
from dicomnode.qa.evaluation.pairing import pair_cases
from inference.anatomy.names import NameMap, fold, plain_name
from inference.errors import Code, Refusal
from inference.image.geometry import Geometry
from inference.image.mask import Mask
from inference.io import nifti

TOLERANCE_MM = 2.0


@dataclass(frozen=True)
class ScoringSettings:
    """How to score. `organs`, if given, are the only ones. `ct` is a lone reference's scan."""

    names: NameMap = field(default_factory=NameMap)
    organs: Sequence[str] = ()
    tolerance_mm: float = TOLERANCE_MM
    organ_tolerances_mm: Mapping[str, float] = field(default_factory=dict)
    ct: Path | None = None


@dataclass(frozen=True)
class Score:
    """One method's figures for one organ of one case."""

    method: str
    patient: str
    case: str
    organ: str
    missed: bool
    tolerance_mm: float
    figures: Figures


def score_methods(
    reference: Path, methods: Mapping[str, Path], settings: ScoringSettings
) -> tuple[list[Score], list[str]]:
    """Score each method, on the same cases and organs. Also return notes on what was skipped."""
    archive = _find_contours(reference, without=list(methods.values()))
    notes = archive.notes
    references = [case for case in archive.cases if case.ct] or archive.cases
    for case in archive.cases:
        if case not in references:
            notes.append(f"{case} has no CT, unlike the rest.")
        elif case.draft:
            notes.append(f"{case} is a model's drawing, not approved.")
    paired = {}
    every_prediction: list[Case] = []
    for method, path in methods.items():
        paired[method] = _pair_with(references, path, notes)
        every_prediction += paired[method].values()
    grid = _grid_of_ct(settings.ct, references) if settings.ct else None
    settings = replace(settings, names=_names_to_score(reference, every_prediction, settings))
    scores: list[Score] = []
    for case in references:
        predictions = {method: pairs.get(case) for method, pairs in paired.items()}
        try:
            scores += _score_case(case, predictions, grid, settings, notes)
        except Refusal as refusal:
            raise Refusal(refusal.code, f"Case {case}: {refusal.reason}") from refusal

    scored = {score.organ for score in scores}
    absent = [name for name in settings.organs if settings.names.organ_or_plain(name) not in scored]
    if absent:
        raise Refusal(Code.INVALID_INPUT, f"No reference has {', '.join(absent)}. Check --organ.")
    if not scores:
        reason = f"{reference} has no organ with a known name. Give --organ or --names."
        raise Refusal(Code.INVALID_INPUT, reason)
    for organ in sorted(settings.organ_tolerances_mm.keys() - scored):
        notes.append(f"The tolerance of {organ} is unused: it is not scored.")
    return scores, notes


def _find_contours(path: Path, without: Sequence[Path] = ()) -> Archive:
    archive = find_cases(path, without)
    if not archive.cases:
        reason = f"No RTSTRUCT and no masks in or below {path}."
        raise Refusal(Code.INVALID_INPUT, " ".join([reason, *archive.notes[:3]]))
    return archive


def _pair_with(references: list[Case], path: Path, notes: list[str]) -> dict[Case, Case]:
    archive = _find_contours(path)
    pairs = pair_cases(references, archive.cases)
    if not pairs:
        raise Refusal(
            Code.INVALID_INPUT,
            f"Nothing in {path} shows a reference's scan. Structure sets must share its frame of "
            "reference, and folders of masks its name.",
        )
    notes += archive.notes
    used = set(pairs.values())
    for case in archive.cases:
        if case not in used:
            notes.append(f"{case} has no reference.")
    for case in references:
        if case not in pairs:
            notes.append(f"{path} lacks {case}: all missed.")
    return pairs


def _grid_of_ct(ct: Path, references: list[Case]) -> Geometry:
    scans = find_scans(ct)
    if len(scans) > 1 or len(references) > 1:
        raise Refusal(Code.INVALID_INPUT, "--ct takes one CT, for one reference case.")
    volume, stack = scans[0].read(force=True)
    frames = references[0].frame_uids
    if stack and frames and stack.header.frame_of_reference_uid not in frames:
        raise Refusal(Code.INVALID_INPUT, f"{references[0]} was not drawn on the CT in {ct}.")
    return volume.geometry


def _score_case(
    case: Case,
    predictions: Mapping[str, Case | None],
    grid: Geometry | None,
    settings: ScoringSettings,
    notes: list[str],
) -> Iterator[Score]:
    grid = grid or grid_for([case, *filter(None, predictions.values())])

    def read(source: Case) -> CaseContours:
        contours = source.read_contours(grid, settings.names)
        for note in contours.notes:
            notes.append(f"{source}: {note}")
        return contours

    reference = read(case)
    wanted = reference.masks
    if settings.organs:
        only = set(map(settings.names.organ_or_plain, settings.organs))
        wanted = {organ: mask for organ, mask in wanted.items() if organ in only}
    elif case.is_dicom and reference.unmatched:
        notes.append(f"{case}: not scored, as no known organ: {', '.join(reference.unmatched)}.")
    for method, prediction in predictions.items():
        drawn = read(prediction).masks if prediction else {}
        yield from score_masks(method, case, wanted, drawn, grid, settings)


def score_masks(
    method: str,
    case: Case,
    wanted: Mapping[str, Mask],
    drawn: Mapping[str, Mask],
    grid: Geometry,
    settings: ScoringSettings,
) -> list[Score]:
    """Score one method's masks of a case, for each organ that is `wanted`."""
    scores = []
    for organ in sorted(wanted):
        tolerance_mm = settings.organ_tolerances_mm.get(organ, settings.tolerance_mm)
        figures = measure(wanted[organ], drawn.get(organ), grid, tolerance_mm)
        missed = organ not in drawn
        scores.append(
            Score(method, case.patient, title_of(case), organ, missed, tolerance_mm, figures)
        )
    return scores


def title_of(case: Case) -> str:
    """Return what a case is called in a report: its path, or its patient if it has none."""
    if case.name.name:
        return case.name.as_posix()
    return case.patient


def _names_to_score(
    reference: Path, predictions: Sequence[Case], settings: ScoringSettings
) -> NameMap:
    """A name outside TG-263 is scored, in every case, if it is asked for or any method draws it."""
    names = settings.names
    drawn = list(chain.from_iterable(map(_roi_names, predictions)))
    stem = nifti.stem(reference)
    if not stem or not all(nifti.stem(case.root) for case in predictions):
        return names.including([*settings.organs, *drawn])
    # Lone files such as truth.nii.gz and result.nii.gz show the same organ.
    organ = next(filter(None, map(names.organ, [stem, *drawn])), plain_name(stem))
    aliases = {fold(name): organ for name in (stem, *drawn) if not names.organ(name)}
    return replace(names, site={**aliases, **names.site})


def _roi_names(case: Case) -> list[str]:
    if case.is_dicom:
        return [roi.name for roi in read_structure_set(case.files[0]).rois if roi.contours_mm]
    return list(map(nifti.organ_name, case.files))
