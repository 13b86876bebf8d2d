"""Reading which series and patient a file is of, quickly enough to ask of every slice."""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import filereader, uid
from pydicom.tag import Tag

from dicomnode.dicom.files import get_text, is_truncated, read_dataset, refusing_damage
from dicomnode.dicom.patient import Patient
from inference.errors import Refusal

_KEYWORDS = (
    *("SeriesInstanceUID", "Modality", "SeriesDescription", "PatientID", "IssuerOfPatientID"),
    *("PatientBirthDate", "PatientSex", "PatientName"),
)
_TAGS = frozenset(map(Tag, (*_KEYWORDS, "SpecificCharacterSet")))
_SERIES_UID, _SYNTAX = 0x0020000E, 0x00020010
_START_BYTES = 2**15
_UNUSUAL_SYNTAXES = uid.ExplicitVRBigEndian.encode(), uid.DeflatedExplicitVRLittleEndian.encode()


@dataclass(frozen=True)
class SeriesIdentity:
    """What a series is filed under. `uid` is empty if the file names no series."""

    uid: str
    modality: str
    description: str
    patient_id: str
    issuer: str = ""
    birth_date: str = ""
    sex: str = ""
    name: str = field(default="", repr=False)

    @property
    def patient(self) -> Patient:
        """What the file says of its patient."""
        name = self.name.rstrip("^")
        return Patient(self.patient_id, self.issuer, name, self.birth_date, self.sex)


class IdentityReader:
    """Reads the files of one sender in turn.

    A file whose raw values are the last one's has the same identity, and needs no `Dataset`.
    """

    def __init__(self) -> None:
        self._last: tuple[dict[int, bytes], SeriesIdentity] | None = None

    def read(self, path: Path) -> SeriesIdentity:
        """Return a file's identity, as far as it can be read."""
        raw = _raw_values(path)
        if self._last and self._last[0] == raw:
            return self._last[1]
        values = [""] * len(_KEYWORDS)
        with suppress(Refusal), refusing_damage(path):
            start = read_dataset(path, last_tag=_SERIES_UID)
            for place, keyword in enumerate(_KEYWORDS):
                values[place] = get_text(start, keyword)[:128]
        identity = SeriesIdentity(*values)
        if identity.uid and raw.get(_SERIES_UID, b"").strip(b"\0 ") == identity.uid.encode():
            self._last = raw, identity
        return identity


def _raw_values(path: Path) -> dict[int, bytes]:
    """Return the identifying values of an ordinary file as bytes, and few or none of any other."""
    with path.open("rb", buffering=0) as file:
        start = file.read(_START_BYTES)
    # The preamble is followed by the length of the meta information.
    if start[128:138] != b"DICM\2\0\0\0UL":
        return {}
    with suppress(Refusal), refusing_damage(path):
        meta_end = 144 + struct.unpack_from("<I", start, 140)[0]
        meta = filereader.data_element_generator(io.BytesIO(start[144:meta_end]), False, True)
        meta_values = {element.tag: element.value for element in meta}
        syntax = (meta_values[Tag(_SYNTAX)] or b"").strip(b"\0 ")
        if syntax in _UNUSUAL_SYNTAXES:
            return {}
        elements = filereader.data_element_generator(
            io.BytesIO(start[meta_end:]),
            is_implicit_VR=syntax == uid.ImplicitVRLittleEndian.encode(),
            is_little_endian=True,
            stop_when=lambda tag, *_: int.__gt__(tag, _SERIES_UID),
            specific_tags=list(_TAGS),
        )
        values = {}
        for element in elements:
            if element.tag in _TAGS and not is_truncated(element):
                values[int(element.tag)] = element.value or b""
        return values
    return {}
