"""The structure sets that belong to a CT of the node, and the scene that shows one."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dicomnode.admin.serving import describe_state
from dicomnode.dicom.ct.pixels import read_volume
from dicomnode.dicom.ct.stack import Stack
from dicomnode.dicom.files import get_text, read_dataset, refusing_damage
from dicomnode.dicom.output_rois import DERIVED
from dicomnode.dicom.rtstruct.fill import fill_roi, usual_plane_step
from dicomnode.dicom.rtstruct.read import Roi, read_structure_set
from dicomnode.dicom.rtstruct.style import default_colour
from dicomnode.rules.roi_matching import RoiMatch, match_rois
from dicomnode.rules.routing import ResultKind
from dicomnode.store import results, submissions
from dicomnode.store.database import Connection
from dicomnode.store.results import ResultRow
from dicomnode.store.series import SeriesRow
from dicomnode.store.spool import Spool
from dicomnode.store.stored_ct import read_stack
from dicomnode.store.submissions import SubmissionRow
from dicomnode.web.roi_groups import GROUPS, group_of
from dicomnode.web.scene import RoiSummary, Scene, SceneStructure, around_organs
from dicomnode.web.wording import describe_author
from inference.anatomy.findings import WHOLE_SCAN, Finding
from inference.anatomy.names import NameMap
from inference.errors import Code, Refusal

NO_CONTOURS = "ct"
MAX_VOXELS = 2**29
_DESCRIPTION_TAG = 0x30060006
_EMPTY = "Empty on this CT"


@dataclass(frozen=True)
class StructureSetChoice:
    """A structure set that the viewer offers: a result, a sign-off, or none.

    `key` stands for it in a URL. A result `is_replaced` if its destination has a later one.
    """

    key: str
    title: str
    path: Path | None = None
    result: ResultRow | None = None
    sign_off: SubmissionRow | None = None
    is_replaced: bool = False


class Heading(NamedTuple):
    """What a result's file tells a planner of the whole set. `label` has every word."""

    label: str
    description: str


def structure_sets_of(
    connection: Connection, spool: Spool, row: SeriesRow
) -> dict[str, StructureSetChoice]:
    """Return the node's results and the sign-offs of a CT by key, the latest result first."""
    choices = []
    every = results.of_series(connection, row.id)
    latest = results.latest_by_output(every)
    for result in reversed(every):
        if result.kind is ResultKind.RTSTRUCT:
            is_replaced = latest[result.output] is not result
            title = f"{result.label}, for {result.destination}: {result.state}"
            if is_replaced:
                title = f"Earlier: {title}"
            path = spool.result(result.uid)
            choices.append(
                StructureSetChoice(f"result-{result.id}", title, path, result, None, is_replaced)
            )
    for signed in reversed(submissions.of_patient(connection, row.patient_id)):
        if signed.ct_id == row.id:
            title = f"Sign-off {signed.id}, from {signed.sender}"
            if not signed.is_live:
                title += f": {describe_state(signed)}"
            path = spool.submission(signed.series_id, signed.file)
            choices.append(StructureSetChoice(f"sign-off-{signed.id}", title, path, None, signed))
    choices.append(StructureSetChoice(NO_CONTOURS, "The CT alone"))
    return {choice.key: choice for choice in choices}


def read_heading(spool: Spool, result: ResultRow) -> Heading:
    """Read the start of a result's file. If that fails, the viewer says why."""
    path = spool.result(result.uid)
    with suppress(Refusal, FileNotFoundError), refusing_damage(path):
        start = read_dataset(path, last_tag=_DESCRIPTION_TAG)
        label = get_text(start, "StructureSetName") or result.label
        return Heading(label, get_text(start, "StructureSetDescription"))
    return Heading(result.label, "")


def read_scene(spool: Spool, series_id: int, choice: StructureSetChoice, names: NameMap) -> Scene:
    """Read a CT and one of its structure sets for the viewer.

    Contours and volumes come from the file itself, so that the page shows what the TPS has.
    """
    stack = read_stack(spool, series_id, "The node holds no file of this series.")
    geometry = stack.geometry
    slices, rows, columns = geometry.shape_zyx
    if slices * rows * columns > MAX_VOXELS:
        raise Refusal(Code.TOO_LARGE, f"The page shows CTs of up to {MAX_VOXELS:,} voxels.")
    structures = []
    drawn = []
    empty = []
    matches = _rois_by_group(stack, choice.path, names) if choice.path else []
    step = usual_plane_step([match.roi for match in matches], geometry)
    for match in matches:
        roi, group = match.roi, group_of(match)
        remark = _own_remark(roi, choice.result)
        mask = fill_roi(roi, geometry, step)
        if mask:
            colour = roi.colour or default_colour(roi.name)
            structures.append(SceneStructure(roi.name, colour, mask, roi.contours_mm, group))
            volume_ml = mask.volume_ml(geometry)
            author = _author(roi, choice.result) if choice.result else ""
            drawn.append(RoiSummary(roi.name, group, volume_ml, author, remark))
        else:
            empty.append(RoiSummary(roi.name, _EMPTY, None, "", remark))
    focus_mm = around_organs(geometry, structures)
    return Scene(read_volume(stack), structures, focus_mm, drawn + empty)


def _rois_by_group(stack: Stack, path: Path, names: NameMap) -> list[RoiMatch]:
    if not path.exists():
        raise Refusal(Code.DAMAGED_FILE, "The file of this structure set is gone.")
    rois = read_structure_set(path).rois_in(stack.header.frame_of_reference_uid)
    return sorted(
        match_rois(rois, names),
        key=lambda match: (GROUPS.index(group_of(match)), match.roi.name.casefold()),
    )


def _own_remark(roi: Roi, result: ResultRow | None) -> str:
    """Return an ROI's description without the scan's findings, which every ROI repeats."""
    messages = result.messages if result else None
    remarks = roi.description.split("; ")
    for message in messages or ():
        if isinstance(message, Finding) and message.organ == WHOLE_SCAN and str(message) in remarks:
            remarks.remove(str(message))
    return "; ".join(remarks)


def _author(roi: Roi, result: ResultRow) -> str:
    for author in result.authors.values():
        if roi.generation == str(author):
            return describe_author(author)
    return "The template" if roi.generation == DERIVED else roi.generation
