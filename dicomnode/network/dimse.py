"""C-ECHO and C-STORE commands (PS3.7 9.3), and the start of the file that a C-STORE becomes.

These are packed by hand: through a `Dataset` they take as long as syncing the slice does.
"""

import io
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from pydicom.filereader import data_element_generator
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID

from dicomnode.intake.fetched import StoreRequest
from dicomnode.network.pdu import ProtocolError

MAX_COMMAND_BYTES = 2**14
# Of every C-MOVE that `fetch` sends. Other tools count from 1, even under the node's AE title.
FETCH_MESSAGE_ID = 0x7E7C
_STORE, _ECHO, _RESPONSE = 0x0001, 0x0030, 0x8000
_NO_DATA_SET = struct.pack("<H", 0x0101)
# Element numbers in group 0000 (PS3.7 table E.1-1).
_SOP_CLASS = 0x0002
_COMMAND_FIELD = 0x0100
_MESSAGE_ID = 0x0110
_RESPONDING_TO = 0x0120
_DATA_SET_TYPE = 0x0800
_STATUS = 0x0900
_ERROR_COMMENT = 0x0902
_SOP_INSTANCE = 0x1000
_MOVE_ORIGINATOR_TITLE = 0x1030
_MOVE_ORIGINATOR_MESSAGE_ID = 0x1031


class DimseStatus(IntEnum):
    """The statuses that the node answers with."""

    SUCCESS = 0x0000
    OUT_OF_RESOURCES = 0xA700


@dataclass(frozen=True)
class DimseCommand:
    """A C-STORE or C-ECHO request. Its values stay encoded, as they are only echoed."""

    field: int
    message_id: bytes
    sop_class: bytes
    sop_instance: bytes
    move_originator_title: bytes
    move_originator_message_id: bytes

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """Read a command set, or raise a ProtocolError."""
        try:
            elements = data_element_generator(io.BytesIO(encoded), True, True)
            values = {element.tag.element: element.value or b"" for element in elements}
            (field,) = struct.unpack("<H", values[_COMMAND_FIELD])
            command = cls(
                field,
                values[_MESSAGE_ID],
                values[_SOP_CLASS],
                values.get(_SOP_INSTANCE, b""),
                values.get(_MOVE_ORIGINATOR_TITLE, b""),
                values.get(_MOVE_ORIGINATOR_MESSAGE_ID, b""),
            )
            has_data_set = values[_DATA_SET_TYPE] != _NO_DATA_SET
        except (LookupError, EOFError, OSError, TypeError, struct.error) as error:
            raise ProtocolError("a malformed command") from error
        if (field, has_data_set) not in ((_STORE, True), (_ECHO, False)):
            raise ProtocolError(f"command 0x{field:04X} is neither C-STORE nor C-ECHO")
        return command

    @property
    def is_store(self) -> bool:
        """Whether it is a C-STORE, and so is followed by a data set."""
        return self.field == _STORE

    def store_request(self, own_ae_title: str) -> StoreRequest:
        """Return the instance's UID, and whether a fetch under this AE title asked for it."""
        originator = self.move_originator_title.strip(b" \0"), self.move_originator_message_id
        names_fetch = originator == (own_ae_title.encode(), struct.pack("<H", FETCH_MESSAGE_ID))
        return StoreRequest(self.sop_instance.strip(b" \0").decode("latin-1"), names_fetch)

    def response(self, status: DimseStatus, comment: str = "") -> bytes:
        """Encode the response to this request."""
        values = {
            _SOP_CLASS: _padded(self.sop_class),
            _COMMAND_FIELD: struct.pack("<H", self.field | _RESPONSE),
            _RESPONDING_TO: self.message_id,
            _DATA_SET_TYPE: _NO_DATA_SET,
            _STATUS: struct.pack("<H", status),
            _ERROR_COMMENT: _padded(comment[:64].encode("ascii", "replace"), b" "),
            _SOP_INSTANCE: _padded(self.sop_instance),
        }
        body = b""
        for element, value in values.items():
            if value:
                body += struct.pack("<HHI", 0, element, len(value)) + value
        return struct.pack("<HHII", 0, 0, 4, len(body)) + body

    def file_header(self, transfer_syntax: str) -> bytes:
        """Encode a preamble and file meta information (PS3.10 7.1) for the instance.

        A repeat of the instance must give the same bytes.
        """
        uids = {
            0x0002: self.sop_class,
            0x0003: self.sop_instance,
            0x0010: transfer_syntax.encode(),
            0x0012: PYNETDICOM_IMPLEMENTATION_UID.encode(),
        }
        body = struct.pack("<HH2s2xI", 2, 1, b"OB", 2) + b"\0\1"
        for tag, uid in uids.items():
            body += struct.pack("<HH2sH", 2, tag, b"UI", len(_padded(uid))) + _padded(uid)
        return bytes(128) + b"DICM" + struct.pack("<HH2sHI", 2, 0, b"UL", 4, len(body)) + body


def _padded(value: bytes, padding: bytes = b"\0") -> bytes:
    return value + padding * (len(value) % 2)
