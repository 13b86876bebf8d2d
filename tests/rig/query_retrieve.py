"""Archives to fetch from, all on loopback: Orthanc, dcmtk's dcmqrscp, and one that misbehaves."""

import json
import os
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase

from pydicom import Dataset, FileMetaDataset, uid
from pynetdicom import evt
from pynetdicom.sop_class import Verification

from dicomnode.network.pynetdicom_patches import new_application_entity, tune_connection
from dicomnode.network.query_retrieve import FIND, GET, GET_CLASSES, MOVE
from tests.rig.cts import noise, slices_of
from tests.rig.node import HOST, PATIENCE_S, eventually, free_port

# dcmtk's own switch. Without it each message waits for the receiver's acknowledgement.
NO_DELAY = {"TCP_NODELAY": "1"}
_COPIED = "PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex"
_COPIED += "StudyInstanceUID", "StudyDate", "SpecificCharacterSet"


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def small_ct(patient_id, **tags):
    return slices_of(noise((4, 8, 8)), PatientID=patient_id, **tags)


def _rt_object(ct, sop_class, modality, tags):
    dataset = item(**{key: ct[0].get(key) for key in _COPIED if key in ct[0]})
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    dataset.SOPClassUID, dataset.Modality = sop_class, modality
    dataset.SOPInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    dataset.update(tags)
    return dataset


def contours_of(ct, approval="APPROVED", names_series=True, **tags):
    """A structure set with one ROI and no contour, which is all that choosing it takes."""
    frame_uid = ct[0].FrameOfReferenceUID
    images = [item(ReferencedSOPInstanceUID=one.SOPInstanceUID) for one in ct]
    series = item(SeriesInstanceUID=ct[0].SeriesInstanceUID, ContourImageSequence=images)
    frame = item(FrameOfReferenceUID=frame_uid)
    if names_series:
        frame.RTReferencedStudySequence = [item(RTReferencedSeriesSequence=[series])]
    own = {
        "ApprovalStatus": approval,
        "ReferencedFrameOfReferenceSequence": [frame],
        "StructureSetROISequence": [item(ROINumber=1, ReferencedFrameOfReferenceUID=frame_uid)],
        "ROIContourSequence": [],
    }
    return _rt_object(ct, uid.RTStructureSetStorage, "RTSTRUCT", own | tags)


def plan_of(structure_set, approval="APPROVED"):
    reference = item(ReferencedSOPInstanceUID=structure_set.SOPInstanceUID)
    tags = {"ApprovalStatus": approval, "ReferencedStructureSetSequence": [reference]}
    return _rt_object([structure_set], uid.RTPlanStorage, "RTPLAN", tags)


def approved_case(patient_id, **tags):
    ct = small_ct(patient_id, **tags)
    return [*ct, contours_of(ct)]


def peer_table(port):
    return f'[[peers]]\nae_title = "ARCHIVE"\nhost = "{HOST}"\nport = {port}\nmay_sign_off = true\n'


def load(folder, port):
    """Send all files below a folder to an archive."""
    command = ["/usr/bin/storescu", "+sd", "+r", "-R", "-aet", "DICOMNODE", "-aec", "ARCHIVE"]
    command += [HOST, str(port), folder]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | NO_DELAY)


@contextmanager
def orthanc(folder, port, node_port, **settings):
    folder.mkdir(exist_ok=True)
    keys = {"DicomAet": "ARCHIVE", "DicomPort": port, "HttpServerEnabled": False}
    keys |= {"StorageDirectory": str(folder), "IndexDirectory": str(folder)}
    keys |= {"SyncStorageArea": False, "DicomModalities": {"node": ["DICOMNODE", HOST, node_port]}}
    (folder / "orthanc.json").write_text(json.dumps(keys | settings))
    with running(["/usr/sbin/Orthanc", folder / "orthanc.json"], port) as process:
        yield process


@contextmanager
def dcmqrscp(folder, port, node_port):
    """Without a `node_port` it knows no destination."""
    (folder / "db").mkdir(parents=True, exist_ok=True)
    node = f"node = (DICOMNODE, {HOST}, {node_port})" if node_port else ""
    (folder / "dcmqrscp.cfg").write_text(
        f"NetworkTCPPort = {port}\nMaxPDUSize = 131072\nMaxAssociations = 16\n"
        f"HostTable BEGIN\n{node}\nHostTable END\nVendorTable BEGIN\nVendorTable END\n"
        f"AETable BEGIN\nARCHIVE {folder}/db RW (500, 1024mb) ANY\nAETable END\n"
    )
    with running(["/usr/bin/dcmqrscp", "-c", folder / "dcmqrscp.cfg"], port) as process:
        yield process


@contextmanager
def running(command, port):
    """A server's process, once it listens."""

    def listens():
        with suppress(OSError), socket.create_connection((HOST, port)):
            return True
        return False

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | NO_DELAY, **quiet) as process:
        try:
            eventually(listens)
            yield process
        finally:
            process.terminate()


class ScriptedArchive:
    """Holds datasets. It matches loosely, and its C-STOREs do not name the node's C-MOVE.

    `before_sending` is called with each instance and the association that asked for it.
    `answers_first` makes it answer a C-MOVE before it sends anything, and without
    `reports_progress` it sends no pending response.
    """

    def __init__(self, datasets, node_port, services=(FIND, MOVE, GET)):
        self.datasets, self.node_port, self.port = list(datasets), node_port, free_port()
        self.services = services
        self.before_sending = lambda dataset, association: None
        self.answers_first, self.most_answers = False, None
        self.reports_progress, self.sent = True, []

    def __enter__(self):
        self._entity = new_application_entity("ARCHIVE", PATIENCE_S)
        for service in Verification, *self.services:
            self._entity.add_supported_context(service)
        for sop_class in GET_CLASSES:
            self._entity.add_supported_context(sop_class, scu_role=False, scp_role=True)
            self._entity.add_requested_context(sop_class)
        handlers = [(evt.EVT_CONN_OPEN, tune_connection), (evt.EVT_C_FIND, self._find)]
        handlers += [(evt.EVT_C_MOVE, self._move), (evt.EVT_C_GET, self._send)]
        self._entity.start_server((HOST, self.port), False, evt_handlers=handlers)
        return self

    def __exit__(self, *_):
        self._entity.shutdown()

    def go_away(self):
        """Stop listening, and break off every association, without waiting for them."""
        for server in list(self._entity._servers):
            server.shutdown()
            for association in server.active_associations:
                association.dul.socket.close()

    def _matches(self, query):
        matches = self.datasets
        for keyword in "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID":
            if query.get(keyword):
                matches = [one for one in matches if one.get(keyword) == query.get(keyword)]
        if query.get("PatientID"):
            pattern = f"*{query.PatientID.upper()}*"
            matches = [one for one in matches if fnmatchcase(one.PatientID.upper(), pattern)]
        if query.get("StudyDate"):
            first, last = query.StudyDate.split("-")
            matches = [one for one in matches if first <= one.StudyDate <= last]
        return matches

    def _find(self, event):
        query = event.identifier
        level = query.QueryRetrieveLevel
        key = {"STUDY": "Study", "SERIES": "Series", "IMAGE": "SOP"}[level] + "InstanceUID"
        groups = {}
        for one in self._matches(query):
            groups.setdefault(one.get(key), []).append(one)
        for number, group in enumerate(groups.values()):
            if number == self.most_answers:
                yield 0xA700, None
                return
            answer = item(**{asked.keyword: group[0].get(asked.keyword) for asked in query})
            answer.QueryRetrieveLevel, answer.SpecificCharacterSet = level, "ISO_IR 192"
            if level == "SERIES":
                answer.NumberOfSeriesRelatedInstances = len(group)
            yield 0xFF00, answer

    def _move(self, event):
        if self.node_port is None:
            yield None, None
            return
        if not self.reports_progress:
            send = event.assoc.dimse.send_msg
            event.assoc.dimse.send_msg = lambda response, context_id: (
                (response.Status == 0xFF00 and "MOVE" in response.msg_type)
                or send(response, context_id)
            )
        options = {"evt_handlers": [(evt.EVT_CONN_OPEN, tune_connection)]}
        yield HOST, self.node_port, options
        if self.answers_first:
            threading.Timer(0.2, self.push, [self._matches(event.identifier)]).start()
            yield 0
        else:
            yield from self._send(event)

    def _send(self, event):
        matches = self._matches(event.identifier)
        yield len(matches)
        for one in matches:
            self.before_sending(one, event.assoc)
            self.sent.append(one)
            yield 0xFF00, one

    def push(self, datasets, **originator):
        """Send datasets to the node unasked, and return the statuses."""
        handlers = [(evt.EVT_CONN_OPEN, tune_connection)]
        association = self._entity.associate(
            HOST, self.node_port, ae_title="DICOMNODE", evt_handlers=handlers
        )
        statuses = [association.send_c_store(one, **originator).Status for one in datasets]
        association.release()
        return statuses
