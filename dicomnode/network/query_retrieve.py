"""C-FIND, C-MOVE and C-GET to an archive, in the Study Root information model (PS3.4 annex C)."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import cast

from pydicom import Dataset, uid
from pydicom.config import IGNORE
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.status import STATUS_PENDING, code_to_category

from dicomnode.config import Config, Peer
from dicomnode.dicom.ct.suitability import CT_CLASSES, LOSSLESS_SYNTAXES
from dicomnode.intake.fetched import pause_for_rate
from dicomnode.network.dimse import FETCH_MESSAGE_ID, DimseStatus
from dicomnode.network.pynetdicom_patches import wait_while_progressing
from dicomnode.network.requestor import PeerFailure, associate
from dicomnode.network.transcode import UNCOMPRESSED_SYNTAXES
from dicomnode.store.fetch_inbox import instance_file_name

FIND = uid.UID("1.2.840.10008.5.1.4.1.2.2.1")
MOVE = uid.UID("1.2.840.10008.5.1.4.1.2.2.2")
GET = uid.UID("1.2.840.10008.5.1.4.1.2.2.3")
GET_CLASSES = (
    *CT_CLASSES,
    *(uid.RTStructureSetStorage, uid.RTPlanStorage, uid.RTIonPlanStorage),
    # Some scanners put their dose report into the CT's series.
    *(uid.SecondaryCaptureImageStorage, uid.XRayRadiationDoseSRStorage),
)
MOVE_DESTINATION_UNKNOWN = 0xA801

# DICOM keywords and their values. In a query, an empty value asks for the archive's.
Keys = Mapping[str, str]


class FailureStatus(PeerFailure):
    """The archive answered, with a status other than success."""

    def __init__(self, operation: str, response: Dataset) -> None:
        self.status = int(response.Status)
        comment = f" ({response.ErrorComment})" if response.get("ErrorComment") else ""
        super().__init__(f"answered {operation} with status 0x{self.status:04X}{comment}")


class QueryRetrieveClient:
    """One association with an archive, which is opened again whenever it has been lost."""

    def __init__(self, config: Config, peer: Peer) -> None:
        self._config = config
        self._peer = peer
        self._association: Association | None = None

    def supports(self, sop_class: uid.UID) -> bool:
        """Return whether the archive accepts FIND, MOVE or GET."""
        contexts = self._connected().accepted_contexts
        return any(context.abstract_syntax == sop_class for context in contexts)

    def find(self, level: str, keys: Keys) -> Iterator[Dataset]:
        """Yield each match. If one of them cannot be read, the query fails at its end."""
        failure: PeerFailure | None = None
        for response, match in self._request("send_c_find", _identifier(level, keys), FIND):
            if match is not None:
                yield match
            elif code_to_category(response.Status) == STATUS_PENDING:
                failure = PeerFailure("answered C-FIND with a match that cannot be read")
            elif response.Status != DimseStatus.SUCCESS:
                failure = FailureStatus("C-FIND", response)
        if failure:
            raise failure

    def move(self, level: str, keys: Keys, progress: Callable[[], object]) -> int:
        """Have the archive send instances to the node's AE title, and return how many it sent.

        An archive need not answer before it has finished, so the wait lasts as long as the value
        of `progress` keeps changing.
        """
        identifier, title = _identifier(level, keys), self._config.node.ae_title
        with wait_while_progressing(self._connected(), progress):
            responses = self._request("send_c_move", identifier, title, MOVE, FETCH_MESSAGE_ID)
            return _count_sent("C-MOVE", responses)

    def get(self, level: str, keys: Keys, folder: Path, bytes_per_s: float | None) -> int:
        """Write instances into a folder, and return how many the archive sent."""
        write_errors = []

        def store(event: evt.Event) -> int:
            content = event.encoded_dataset()
            name = instance_file_name(str(cast(C_STORE, event.request).AffectedSOPInstanceUID))
            try:
                (folder / name).write_bytes(content)
            except OSError as error:
                write_errors.append(error)
                return DimseStatus.OUT_OF_RESOURCES
            pause_for_rate(len(content), bytes_per_s)
            return DimseStatus.SUCCESS

        self._connected().bind(evt.EVT_C_STORE, store)
        try:
            return _count_sent("C-GET", self._request("send_c_get", _identifier(level, keys), GET))
        finally:
            if write_errors:
                raise write_errors[0]

    def release(self) -> None:
        """End the association in good order."""
        if self._association:
            self._association.release()

    def abort(self) -> None:
        """Break the association off. Another thread may be waiting on it."""
        if self._association and self._association.is_established:
            self._association.abort()
            self._association.dimse.msg_queue.put((None, None))

    def _connected(self) -> Association:
        if self._association is None or not self._association.is_established:
            contexts = []
            for sop_class in FIND, MOVE, GET, *GET_CLASSES:
                syntaxes = LOSSLESS_SYNTAXES if sop_class in CT_CLASSES else UNCOMPRESSED_SYNTAXES
                contexts += [(sop_class, syntax) for syntax in syntaxes]
            self._association = associate(self._config, self._peer, contexts, GET_CLASSES)
        return self._association

    def _request(self, method: str, *arguments: object) -> Iterator[tuple[Dataset, Dataset | None]]:
        """Yield the responses to a request, or raise a PeerFailure if they stop short."""
        try:
            responses = getattr(self._connected(), method)(*arguments)
        except (RuntimeError, ValueError) as error:
            raise PeerFailure("broke off, or does not offer this service") from error
        for response, identifier in responses:
            if "Status" not in response:
                self.abort()
                raise PeerFailure("broke off, or did not answer in time")
            yield response, identifier


def _identifier(level: str, keys: Keys) -> Dataset:
    identifier = Dataset()
    identifier.QueryRetrieveLevel = level
    if not all(value.isascii() for value in keys.values()):
        identifier.SpecificCharacterSet = "ISO_IR 192"
    for keyword, value in keys.items():
        # Archives hold UIDs that break the rules, and must be asked for them as they are.
        identifier.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=IGNORE))
    return identifier


def _count_sent(operation: str, responses: Iterable[tuple[Dataset, Dataset | None]]) -> int:
    sent = 0
    for response, _ in responses:
        sent = max(sent, response.get("NumberOfCompletedSuboperations") or 0)
        if code_to_category(response.Status) == STATUS_PENDING:
            continue
        if response.Status != DimseStatus.SUCCESS or response.get("NumberOfFailedSuboperations"):
            raise FailureStatus(operation, response)
    return sent
