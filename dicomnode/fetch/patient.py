"""Fetching one patient: the structure sets first, and then the CTs of those that are approved."""

import filecmp
from collections.abc import Iterable, Sequence
from pathlib import Path

from dicomnode.dicom.ct.header import read_header
from dicomnode.dicom.identity import IdentityReader
from dicomnode.dicom.patient import Patient
from dicomnode.fetch.approval import RtFile, choose_structure_sets, read_rt_file
from dicomnode.fetch.archive import Archive, Series, Study
from dicomnode.fetch.identity import contradicts, own_identities
from dicomnode.fetch.outcome import NotFetched, PatientOutcome, Status
from dicomnode.fetch.output import STRUCTURE_SET, OutputFolder
from dicomnode.fetch.patient_list import ListedPatient
from dicomnode.fetch.request import FetchRequest
from dicomnode.rules.ct_matching import CtReferences
from dicomnode.rules.sign_off import ApprovalRecord, CtScan, SignOffDecision
from dicomnode.store.fetch_inbox import INSTANCE_FILES, instance_file_name
from inference.durable import write_durably
from inference.errors import Refusal
from inference.hashing import sha256_v1


def fetch_patient(
    listed: ListedPatient, request: FetchRequest, archive: Archive, output: OutputFolder
) -> PatientOutcome:
    """Bring each of a patient's cases that the output lacks, and say what came of it."""
    with output.workspace() as workspace:
        return _PatientFetch(listed, request, archive, output, workspace).run()


class _PatientFetch:
    def __init__(
        self,
        listed: ListedPatient,
        request: FetchRequest,
        archive: Archive,
        output: OutputFolder,
        workspace: Path,
    ) -> None:
        self._listed = listed
        self._request = request
        self._archive = archive
        self._output = output
        self._workspace = workspace
        self._cts: list[Series] = []
        self._rt_files: dict[int, RtFile] = {}
        self._cases: list[Path] = []
        self._new_cases = 0
        self._problems: list[NotFetched] = []
        self._remarks: list[str] = []

    def run(self) -> PatientOutcome:
        try:
            for decision in self._choose_cases():
                try:
                    self._fetch_case(decision)
                except NotFetched as problem:
                    self._problems.append(problem)
        except NotFetched as problem:
            self._problems.append(problem)
        statuses = [problem.status for problem in self._problems]
        if Status.FAILED in statuses:
            status = Status.FAILED
        elif self._cases:
            status = Status.FETCHED
        else:
            status = statuses[0]
        remarks = dict.fromkeys([*(problem.reason for problem in self._problems), *self._remarks])
        cases = tuple(str(case.relative_to(self._output.root)) for case in self._cases)
        return PatientOutcome(self._listed.id, status, " ".join(remarks), cases, self._new_cases)

    def _choose_cases(self) -> list[SignOffDecision]:
        studies = self._find_studies()
        series = self._find_series(studies)
        self._cts = [one for one in series if one.modality == "CT"]
        if self._cts and not any(self._request.covers(ct.study.date) for ct in self._cts):
            raise NotFetched(Status.NO_CT, "No CT is in the range of dates.")

        for one in series:
            if one.modality == "RTSTRUCT":
                self._retrieve_rt_files(one)
        structure_sets = [file.record for file in self._rt_files.values()]
        if not structure_sets:
            raise NotFetched(Status.NO_STRUCTURE_SET, "The archive has no usable structure set.")
        if any(record.approval != "APPROVED" for record in structure_sets):
            self._retrieve_plans(series)

        # The files have the last word, because a query may not return the issuer.
        identities = [file.record.patient for file in self._rt_files.values()]
        own = own_identities(self._listed, [*identities, *self._comparable_identities(studies)])
        records = [file.record for file in self._rt_files.values() if file.record.patient in own]
        if not records:
            reason = "No structure set is plainly this patient's, and not another's with this ID."
            raise NotFetched(Status.NO_STRUCTURE_SET, reason)

        scans = self._scans([record for record in records if record.plan_of is None])
        decisions = choose_structure_sets(records, scans, self._request.include_unapproved)
        self._note_withdrawn(set(scans) - {decision.scan for decision in decisions})
        if not decisions:
            raise NotFetched(
                Status.NOT_APPROVED,
                "No structure set is approved, by itself or by a plan. "
                "--include-unapproved takes the latest that is not rejected.",
            )
        in_range = [one for one in decisions if self._is_in_range(one)]
        if not in_range:
            raise NotFetched(Status.NO_CT, "No CT with approved contours is in the range of dates.")
        return in_range

    def _find_studies(self) -> list[Study]:
        similar = self._archive.studies_of(self._listed.id)
        studies = [study for study in similar if study.patient.id == self._listed.id and study.uid]
        if not studies:
            reason = "The archive has no study under this ID."
            if similar:
                reason += f" It has {similar[0].patient.id}, whose letter case differs."
            elif self._listed.id.isdecimal() and not self._listed.id.startswith("0"):
                reason += " Has a spreadsheet dropped leading zeros?"
            raise NotFetched(Status.NOT_FOUND, reason)
        identities = self._comparable_identities(studies)
        if len(identities) == len(studies):
            # This raises before anything of the wrong person is retrieved.
            own_identities(self._listed, identities)
        return studies

    def _find_series(self, studies: Sequence[Study]) -> list[Series]:
        by_uid = {}
        for study in studies:
            if not contradicts(self._listed, study.patient):
                for series in self._archive.series_of(study):
                    by_uid[series.uid] = series
        return list(by_uid.values())

    def _comparable_identities(self, studies: Sequence[Study]) -> list[Patient]:
        """Leave out those that lack the issuer by which the list tells people apart."""
        return [one.patient for one in studies if one.patient.issuer or not self._listed.issuer]

    def _retrieve_plans(self, series: Sequence[Series]) -> None:
        """Go on without a plan that does not come, such as one of a vendor's private class."""
        for one in series:
            if one.modality == "RTPLAN":
                try:
                    self._retrieve_rt_files(one)
                except NotFetched as problem:
                    reason = (
                        f"A plan, which may approve other contours, is missing. {problem.reason}"
                    )
                    self._problems.append(NotFetched(problem.status, reason))

    def _retrieve_rt_files(self, series: Series) -> None:
        folder = self._workspace / f"rt-{sha256_v1(series.uid)}"
        self._archive.retrieve(series, folder)
        for path in sorted(folder.iterdir()):
            number = len(self._rt_files)
            try:
                file = read_rt_file(number, path)
            except Refusal as refusal:
                self._remarks.append(f"An {series.modality} cannot be read ({refusal.code}).")
                continue
            if file.is_draft:
                self._remarks.append("dicomnode's own unapproved contours are never taken.")
            else:
                self._rt_files[number] = file

    def _scans(self, structure_sets: Sequence[ApprovalRecord]) -> list[CtScan]:
        """Describe the CTs that the structure sets may be drawn on, without retrieving them."""
        must_look = any(not record.series_uids for record in structure_sets)
        scans = []
        for place, ct in enumerate(self._cts):
            naming = [record for record in structure_sets if ct.uid in record.series_uids]
            frame_uids = {uid for record in naming for uid in record.frame_uids} - {""}
            if must_look or len(frame_uids) > 1:
                scans += self._look_at(place)
            elif naming:
                frame_uid = min(frame_uids, default="")
                scans.append(CtScan(place, ct.uid, frame_uid, naming[0].patient, ct.study.date))
        return scans

    def _look_at(self, place: int) -> list[CtScan]:
        """Learn a CT's frame of reference from one slice. A localizer gives no scan."""
        ct, folder = self._cts[place], self._workspace / f"slice-{place}"
        self._archive.retrieve_one(ct, folder)
        for path in folder.glob(INSTANCE_FILES):
            header = read_header(path)
            if header.frames and not header.look_alike:
                frame_uid = header.frame_of_reference_uid
                return [CtScan(place, ct.uid, frame_uid, header.patient, ct.study.date)]
        return []

    def _is_in_range(self, decision: SignOffDecision) -> bool:
        return decision.scan is None or self._request.covers(decision.scan.scanned)

    def _note_withdrawn(self, unchosen: Iterable[CtScan]) -> None:
        for scan in unchosen:
            case = self._output.case_folder(self._listed.id, self._cts[scan.series_id])
            if case.exists():
                self._remarks.append(f"{case} is from an earlier run, and has no approval now.")

    def _fetch_case(self, decision: SignOffDecision) -> None:
        if decision.scan is None:
            reason = "The archive does not have exactly one CT that a structure set is drawn on."
            raise NotFetched(Status.NO_CT, reason)
        ct, structure_set = self._cts[decision.scan.series_id], self._rt_files[decision.record.id]
        case = self._output.case_folder(self._listed.id, ct)
        kept = case / STRUCTURE_SET
        if kept.exists() and not self._fault_of_ct(case, ct, structure_set):
            if not filecmp.cmp(structure_set.path, kept, shallow=False):
                write_durably(kept, structure_set.path.read_bytes())
        else:
            self._output.check_room()
            folder = self._workspace / case.name
            self._archive.retrieve(ct, folder)
            fault = self._fault_of_ct(folder, ct, structure_set)
            if fault:
                raise NotFetched(Status.NO_CT, f"The CT of {ct.study.date or 'no date'} {fault}.")
            structure_set.path.replace(folder / STRUCTURE_SET)
            self._output.add_case(folder, case)
            self._new_cases += 1
        self._cases.append(case)
        if not decision.basis:
            self._remarks.append(f"The structure set of {case.name} is not approved.")

    def _fault_of_ct(self, folder: Path, ct: Series, structure_set: RtFile) -> str:
        """Say why the files in a folder are not the whole CT of a structure set, or return ""."""
        paths = list(folder.glob(INSTANCE_FILES))
        listed = set(map(instance_file_name, structure_set.image_uids.get(ct.uid, ())))
        missing = listed - {path.name for path in paths}
        # An anonymiser may have renamed every image, and left the list as it was.
        if missing and missing != listed:
            return f"lacks {len(missing)} of the {len(listed)} images that its structure set lists"
        if len(paths) < max(ct.instances, 1):
            return "is not whole"
        reader = IdentityReader()
        record = structure_set.record
        references = CtReferences(record.patient, record.series_uids, record.frame_uids)
        # One slice stands for all that name the same series and patient.
        for path in {reader.read(path): path for path in paths}.values():
            header = read_header(path)
            if header.series_uid != ct.uid:
                return "has a damaged file, or one of another series"
            if contradicts(self._listed, header.patient) or not record.patient.agrees_with(
                header.patient
            ):
                return "has images of another patient than its structure set"
            if header.frames and not references.fit(
                header.patient, ct.uid, header.frame_of_reference_uid
            ):
                return "has another frame of reference than its structure set"
        return ""
