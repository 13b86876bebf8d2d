"""The tables that the docs take from the code. `python -m docs.tables` writes them in.

Each stands between `<!-- name -->` and `<!-- end -->`, and a test holds the pages to this file.
"""

import io
import re
import tempfile
from pathlib import Path

from pydicom import dcmread, uid
from pydicom.uid import UID_dictionary
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID

from dicomnode.config import sections
from dicomnode.dicom import pydicom_patches
from dicomnode.dicom.ct import stack, suitability
from dicomnode.dicom.export import ResultExporter
from dicomnode.dicom.rtstruct import fill, read
from dicomnode.dicom.rtstruct.label import label_of
from dicomnode.fetch import output, patient_list
from dicomnode.intake import receiver
from dicomnode.jobs.approval_records import PLAN_CLASSES
from dicomnode.network import admission, negotiation, pynetdicom_patches, query_retrieve, transcode
from dicomnode.network.dimse import DimseStatus
from dicomnode.rules import lifecycle
from inference.image import geometry
from inference.model.author import Author
from tests.rig import archives

FOLDER = Path(__file__).parent
_NODE, _LIMITS = (
    {key: field.default for key, field in section.model_fields.items()}
    for section in (sections.NodeSettings, sections.LimitSettings)
)


def filled(page):
    def table(match):
        headings, *rows = globals()[f"_{match[1]}"]()
        lines = [headings, ["---"] * len(headings), *rows]
        body = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
        return f"<!-- {match[1]} -->\n{body}<!-- end -->"

    return re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", table, page, flags=re.DOTALL)


def _known(kind):
    return [uid.UID(key) for key, entry in UID_dictionary.items() if entry[1] == kind]


def _roles():
    yield "SOP class", "UID", "As SCP", "As SCU"
    yield "Verification", "1.2.840.10008.1.1", "Answered", "By `check`"
    for one in suitability.CT_CLASSES:
        yield one.name, one, "Contoured", "Forwarded"
    for one in uid.RTStructureSetStorage, *PLAN_CLASSES:
        made = "Created, or forwarded" if one == uid.RTStructureSetStorage else "Forwarded"
        yield one.name, one, "Kept; may be a sign-off", made
    yield uid.SegmentationStorage.name, uid.SegmentationStorage, "Kept", "Created, or forwarded"
    for one in query_retrieve.FIND, query_retrieve.MOVE, query_retrieve.GET:
        yield one.name, one, "No", "By `fetch`"


def _storage():
    yield "SOP class", "UID"
    yield from ((one.name, one) for one in _known("SOP Class") if negotiation.is_supported(one))


def _syntaxes():
    yield "Transfer syntax", "UID", "Preferred", "Offered for any object"
    for one in suitability.READABLE_SYNTAXES:
        marks = (
            one in group
            for group in (suitability.LOSSLESS_SYNTAXES, transcode.UNCOMPRESSED_SYNTAXES)
        )
        yield one.name, one, *("yes" if mark else "no" for mark in marks)


def _associations():
    yield "Parameter", "Value"
    yield "Application context", negotiation.APPLICATION_CONTEXT
    yield "Implementation class UID", PYNETDICOM_IMPLEMENTATION_UID
    yield "AE title", f"`{_NODE['ae_title']}`, configurable"
    tls_port = sections.TlsSettings.model_fields["port"].default
    yield "Port", f"{_NODE['port']}, and {tls_port} for TLS; configurable"
    yield (
        "Maximum PDU length",
        f"{pynetdicom_patches.MAX_PDU_BYTES:,} bytes; a longer one is taken too",
    )
    yield "Simultaneous associations", f"{_LIMITS['associations']}, configurable"
    yield "Timeout", f"{_NODE['network_timeout_s']} s, configurable"


def _rejections():
    yield "Result", "Source", "Reason", "When"
    yield *admission.UNKNOWN_CALLED, "The called title is none of the node's"
    yield *admission.UNKNOWN_CALLER, "An unlisted caller, another host, or no fitting certificate"
    yield *admission.BUSY, "Too many associations; the caller may try again"


def _statuses():
    meanings = {
        DimseStatus.SUCCESS: "The instance is on disk and synced, as it was sent",
        DimseStatus.OUT_OF_RESOURCES: (
            "Not stored: disk, database or a limit. ErrorComment says which"
        ),
    }
    yield "Status", "Meaning"
    yield from ((f"0x{status:04X}", meanings[status]) for status in DimseStatus)


def _limits():
    yield "What", "Limit", "Beyond it"
    yield "Associations", f"{_LIMITS['associations']}\\*, half for one peer", "Rejected for now"
    unnamed = f"{admission.MAX_PENDING_CONNECTIONS}, for {admission.ASSOCIATE_TIMEOUT_S:g} s each"
    yield "Connections that have sent no request yet", unnamed, "The oldest is closed"
    yield "Silence, also within a PDU", f"{_NODE['network_timeout_s']} s\\*", "Aborted"
    yield "Instance", f"{_LIMITS['instance_mb']:,} MB\\*", "Status 0xA700"
    yield "Instances in a series", f"{receiver.MAX_INSTANCES:,}", "Status 0xA700"
    yield "Free disk space", f"{_LIMITS['reserve_mb']} MB\\* at least", "Status 0xA700"
    scan = f"{geometry.MAX_VOXELS:,} voxels, {geometry.MAX_EXTENT_MM / 1000:g} m"
    points = (
        f"{pydicom_patches.MAX_CONTOUR_POINTS:,}, and {read.MAX_POINTS_IN_CONTOUR:,} in one contour"
    )
    for what, limit in {
        "Slices": f"{stack.MAX_SLICES:,}",
        "Rows or columns": f"{pydicom_patches.MAX_PIXELS_A_SIDE:,}",
        "Decoded scan": scan,
        "Deflated file, once inflated": f"{pydicom_patches.MAX_INFLATED_BYTES // 2**20} MiB",
        "Nesting of sequences, as far as they are read": pydicom_patches.MAX_NESTING,
        "Elements in a file": f"{pydicom_patches.MAX_ELEMENTS:,}",
        "Sequence items in a file": f"{pydicom_patches.MAX_ITEMS:,}",
        "One value of text or numbers": f"{pydicom_patches.MAX_VALUE_BYTES // 2**20} MiB",
        "Contour points in a structure set": points,
        "Crossings of image rows by one ROI": f"{fill.MAX_CROSSINGS:,}",
    }.items():
        yield what, limit, "`too-large`"
    yield "Time on one series", f"{_NODE['job_timeout_s']} s\\*", "The worker is replaced"
    listed = f"{patient_list.MAX_PATIENTS:,} patients, {patient_list.MAX_LIST_BYTES // 10**6} MB"
    yield "A list for `fetch`", listed, "`invalid-input`"
    margin = (
        f"{output.DISK_MARGIN_BYTES / 1e9:g} GB over the reserve and over retention's `free_gb`"
    )
    yield "Free space that `fetch` leaves on the node's disk", margin, "`too-large`"


def _transitions():
    yield "Event", "From", "To", "Voids work"
    for event, transition in lifecycle.TRANSITIONS.items():
        voids = "yes" if transition.voids_work else "no"
        sentence = event[0].upper() + event[1:]
        yield sentence, _states(transition.sources), f"`{transition.target}`", voids


def _states(states):
    """Name the states, or all the others if that is shorter."""
    others = set(lifecycle.SeriesState) - states
    if len(others) < len(states):
        return f"Any but {_states(others)}"
    return ", ".join(f"`{state}`" for state in lifecycle.SeriesState if state in states)


def _attributes(write):
    """Of an object that is really written, for a small CT."""
    with tempfile.TemporaryDirectory() as folder:
        ct = archives.ct_series(Path(folder))
        masks = {"Brainstem": archives.STEM}
        _, file = write(ResultExporter(ct, archives.result_of(ct.geometry, masks, Author("model"))))
    yield "Attribute", "Tag"
    yield from _walk(dcmread(io.BytesIO(file)), "")


def _walk(dataset, indent):
    for element in dataset:
        yield f"{indent}{element.name}", element.tag
        if element.VR == "SQ" and element.value:
            yield from _walk(element.value[0], f"{indent}> ")


def _rtstruct():
    return _attributes(ResultExporter.structure_set)


def _seg():
    rows = _attributes(lambda exporter: exporter.segmentation(label_of(exporter.result), {}))
    # What lies deeper is highdicom's to decide, and changes with its releases.
    return (row for row in rows if ">" not in row[0])


if __name__ == "__main__":
    for path in FOLDER.rglob("*.md"):
        path.write_text(filled(path.read_text()))
