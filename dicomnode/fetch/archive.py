"""Looking up and retrieving an archive's studies and series, through dropped associations."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import TypeVar

from pydicom import Dataset

from dicomnode.config import Config, Peer
from dicomnode.dicom.files import get_patient, get_text
from dicomnode.dicom.patient import Patient
from dicomnode.fetch.destination import MoveDestination
from dicomnode.fetch.outcome import NotFetched, Status
from dicomnode.fetch.request import FetchRequest, Method
from dicomnode.network.query_retrieve import (
    FIND,
    GET,
    MOVE,
    MOVE_DESTINATION_UNKNOWN,
    FailureStatus,
    Keys,
    QueryRetrieveClient,
)
from dicomnode.network.requestor import PeerFailure, describe_peer
from inference.errors import Code, Refusal

RETRY_DELAYS_S = (0.5, 3, 15)
# Archives limit the answers to one query, some without saying so.
_DAYS_PER_QUERY = 7
# If nothing has ever arrived after so many series, the fault is not theirs.
_MAX_FRUITLESS_SERIES = 3
_POLL_S = 0.05
_PATIENT_KEYS = "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex"

_T = TypeVar("_T")


@dataclass(frozen=True)
class Study:
    """A study as the archive lists it. `date` has digits alone, and is empty if it has none."""

    uid: str
    date: str
    patient: Patient


@dataclass(frozen=True)
class Series:
    """A series as the archive lists it. `instances` is 0 where it does not count them."""

    study: Study
    uid: str
    modality: str
    instances: int


class Archive:
    """The peer that is fetched from. Threads take turns on its one association.

    A request that fails raises NotFetched. If no patient can be fetched, it raises a Refusal.
    """

    def __init__(self, config: Config, peer: Peer, request: FetchRequest) -> None:
        self._config = config
        self._name = describe_peer(peer)
        self._request = request
        self._client = QueryRetrieveClient(config, peer)
        self._destination = MoveDestination(config)
        self._listening = ExitStack()
        self._turn = threading.Lock()
        self._stopped = threading.Event()
        self._has_delivered = False
        self._fruitless_series = 0
        self._needs_claims = True
        self._method = request.method

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Connect, choose between C-MOVE and C-GET, and get ready to receive."""
        with self._listening:
            try:
                self._method = self._first_method()
                if self._method is Method.MOVE:
                    self._open_destination()
                yield
            finally:
                self._client.release()

    def stop(self) -> None:
        """Break off the request that another thread is making, and refuse any more."""
        self._stopped.set()
        self._client.abort()

    def studies_of(self, patient_id: str) -> list[Study]:
        """Return the studies under this ID, and under any that differs only in letter case."""
        # A query cannot escape a wildcard. "?" matches "*" too, and little else.
        keys = dict.fromkeys(("StudyInstanceUID", "StudyDate", *_PATIENT_KEYS), "")
        keys["PatientID"] = patient_id.replace("*", "?")

        def find() -> list[Study]:
            studies = map(_study, self._client.find("STUDY", keys))
            return [one for one in studies if one.patient.id.casefold() == patient_id.casefold()]

        return list(dict.fromkeys(self._retrying(find)))

    def patient_ids_between(self, first: date, last: date) -> list[str]:
        """Return the IDs of those who have a study on these days that may have a structure set."""
        patient_ids = {}
        for offset in range(0, (last - first).days + 1, _DAYS_PER_QUERY):
            start = first + timedelta(offset)
            end = min(last, start + timedelta(_DAYS_PER_QUERY - 1))
            patient_ids.update(dict.fromkeys(self._patient_ids_of_days(start, end)))
        return list(filter(None, patient_ids))

    def series_of(self, study: Study) -> list[Series]:
        """Return the series of a study."""
        keys = dict.fromkeys(
            ("SeriesInstanceUID", "Modality", "NumberOfSeriesRelatedInstances"), ""
        )
        keys["StudyInstanceUID"] = study.uid
        matches = self._retrying(lambda: list(self._client.find("SERIES", keys)))
        listed = [_series(study, match) for match in matches]
        return [series for series in listed if series.uid]

    def retrieve(self, series: Series, folder: Path) -> None:
        """Make a folder that holds all of a series."""
        self._retrieve(series, "SERIES", _keys_of(series), series.instances, folder)

    def retrieve_one(self, series: Series, folder: Path) -> None:
        """Make a folder that holds one instance of a series, if it has any."""
        keys = _keys_of(series) | {"SOPInstanceUID": ""}
        matches = self._retrying(lambda: list(self._client.find("IMAGE", keys)))
        if matches:
            keys["SOPInstanceUID"] = get_text(matches[len(matches) // 2], "SOPInstanceUID")
        if keys["SOPInstanceUID"]:
            self._retrieve(series, "IMAGE", keys, 1, folder)

    def _first_method(self) -> Method:
        try:
            offered = {one for one in (FIND, MOVE, GET) if self._client.supports(one)}
        except PeerFailure as failure:
            raise Refusal(Code.UNDELIVERED, f"{self._name} {failure}.") from failure
        if FIND in offered:
            for method, sop_class in (Method.MOVE, MOVE), (Method.GET, GET):
                if sop_class in offered and self._request.method in (method, Method.AUTO):
                    return method
        missing = "C-FIND" if FIND not in offered else self._request.method.services
        reason = (
            f"{self._name} does not offer Study Root {missing} to {self._config.node.ae_title}."
        )
        raise Refusal(Code.INVALID_CONFIG, reason)

    def _open_destination(self) -> None:
        """Get ready for C-MOVE. C-GET needs neither the node's port nor its data folder."""
        try:
            self._listening.enter_context(self._destination.open(self._request.bytes_per_s))
        except (Refusal, PermissionError):
            if self._request.method is Method.MOVE or not self._client.supports(GET):
                raise
            self._method = Method.GET

    def _patient_ids_of_days(self, first: date, last: date) -> list[str]:
        keys = {"PatientID": "", "StudyInstanceUID": "", "ModalitiesInStudy": "RTSTRUCT"}
        keys["StudyDate"] = f"{first:%Y%m%d}-{last:%Y%m%d}"

        def find() -> list[str] | None:
            try:
                return [get_text(match, "PatientID") for match in self._client.find("STUDY", keys)]
            except FailureStatus:
                if first == last:
                    raise
                return None

        try:
            patient_ids = self._retrying(find)
        except NotFetched as failure:
            reason = f"The studies of {first} cannot be listed. {failure.reason}"
            raise Refusal(Code.UNDELIVERED, reason) from failure
        if patient_ids is None:
            # There may have been too many answers.
            middle = first + (last - first) // 2
            patient_ids = self._patient_ids_of_days(first, middle)
            patient_ids += self._patient_ids_of_days(middle + timedelta(1), last)
        return patient_ids

    def _retrieve(self, series: Series, level: str, keys: Keys, count: int, folder: Path) -> None:
        def attempt() -> None:
            started_at = time.monotonic()
            if self._method is Method.MOVE:
                self._move_or_get(series.uid, level, keys, count, folder)
            else:
                self._get(level, keys, count, folder)
            self._has_delivered = True
            if self._request.bytes_per_s:
                # The pause after one very large instance is cut short. The rest is made up here.
                size_bytes = sum(path.stat().st_size for path in folder.iterdir())
                due_s = size_bytes / self._request.bytes_per_s
                self._stopped.wait(due_s - (time.monotonic() - started_at))

        try:
            self._retrying(attempt)
        except NotFetched as failure:
            self._fruitless_series += 1
            if not self._has_delivered and self._fruitless_series >= _MAX_FRUITLESS_SERIES:
                raise self._nothing_arrives(failure.reason) from failure
            if not self._has_delivered:
                raise NotFetched(
                    Status.FAILED, self._nothing_arrives(failure.reason).reason
                ) from failure
            raise

    def _move_or_get(
        self, series_uid: str, level: str, keys: Keys, count: int, folder: Path
    ) -> None:
        """Try C-MOVE. If that has never worked and C-GET does, go on with C-GET."""
        try:
            self._move(series_uid, level, keys, count, folder)
        except PeerFailure as failure:
            if self._has_delivered:
                raise
            if self._request.method is Method.AUTO and self._client.supports(GET):
                self._get(level, keys, count, folder)
                self._method = Method.GET
            elif isinstance(failure, FailureStatus) and failure.status == MOVE_DESTINATION_UNKNOWN:
                raise self._nothing_arrives(f"{self._name} {failure}.") from failure
            else:
                raise

    def _move(self, series_uid: str, level: str, keys: Keys, count: int, folder: Path) -> None:
        inbox = self._destination.inbox
        self._destination.wait_until_listening()
        arriving = inbox.expect(series_uid, claim=self._needs_claims)
        try:
            sent = self._client.move(level, keys, progress=lambda: arriving.stat().st_mtime_ns)
            self._await_files(arriving, max(count, sent))
            _check_count(arriving, max(count, sent))
        except BaseException as error:
            inbox.abandon(series_uid)
            if isinstance(error, FailureStatus):
                # That was the archive's last word, so nothing more is on its way.
                inbox.release_claim(series_uid)
            raise
        self._needs_claims = inbox.is_claimed(series_uid)
        inbox.collect(series_uid, folder)

    def _await_files(self, folder: Path, count: int) -> None:
        """Some archives answer a C-MOVE first, and send afterwards."""
        arrived, changed_at = _count_files(folder), time.monotonic()
        while arrived < count and not self._stopped.wait(_POLL_S):
            if _count_files(folder) > arrived:
                arrived, changed_at = _count_files(folder), time.monotonic()
            elif time.monotonic() - changed_at > self._config.node.network_timeout_s:
                return

    def _get(self, level: str, keys: Keys, count: int, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        sent = self._client.get(level, keys, folder, self._request.bytes_per_s)
        _check_count(folder, max(count, sent))

    def _retrying(self, request: Callable[[], _T]) -> _T:
        with self._turn:
            for delay_s in (0, *RETRY_DELAYS_S):
                if self._stopped.wait(delay_s):
                    raise Refusal(Code.UNDELIVERED, "The fetch was stopped.")
                try:
                    return request()
                except PeerFailure as failure:
                    why = f"{self._name} {failure}."
            try:
                self._client.supports(FIND)
            except PeerFailure as failure:
                self._stopped.set()
                reason = f"{self._name} {failure}. Run this command again to go on."
                raise Refusal(Code.UNDELIVERED, reason) from failure
        raise NotFetched(Status.FAILED, why)

    def _nothing_arrives(self, why: str) -> Refusal:
        node = self._config.node
        remedy = f"Check that it lets {node.ae_title} retrieve"
        if self._method is Method.MOVE:
            remedy += f", and knows it as a destination on this machine's port {node.port}"
            remedy += f", which is open at {node.host}"
        return Refusal(Code.UNDELIVERED, f"{why} Nothing has arrived from it yet. {remedy}.")


def _study(match: Dataset) -> Study:
    study_date = "".join(filter(str.isdecimal, get_text(match, "StudyDate")))[:8]
    return Study(get_text(match, "StudyInstanceUID"), study_date, get_patient(match))


def _series(study: Study, match: Dataset) -> Series:
    count = get_text(match, "NumberOfSeriesRelatedInstances")
    return Series(
        study,
        get_text(match, "SeriesInstanceUID"),
        get_text(match, "Modality").upper(),
        int(count) if count.isdecimal() else 0,
    )


def _keys_of(series: Series) -> dict[str, str]:
    return {"StudyInstanceUID": series.study.uid, "SeriesInstanceUID": series.uid}


def _count_files(folder: Path) -> int:
    return sum(1 for _ in folder.iterdir())


def _check_count(folder: Path, count: int) -> None:
    arrived = _count_files(folder)
    if arrived < max(count, 1):
        raise PeerFailure(f"sent {arrived} of a series' {count or 'listed'} instances")
