"""Every change that the node makes to pynetdicom, so that no peer can stall it as a requestor.

These reach into its internals, which is why `setup.cfg` pins its minor version.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pynetdicom import AE, _config, evt, pdu
from pynetdicom.association import Association

MAX_PDU_BYTES = 2**20
# Some senders ignore the agreed length and put a whole image into one PDU.
_PDU_LIMIT_BYTES = 64 * 2**20

# Its own log handlers decode every message, and would log patients.
_config.LOG_HANDLER_LEVEL = "none"
_config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False
# A file given by its path goes byte for byte, without being parsed.
_config.STORE_SEND_CHUNKED_DATASET = True


def new_application_entity(ae_title: str, timeout_s: float) -> AE:
    """Return an AE with the node's PDU size and timeouts."""
    entity = AE(ae_title)
    entity.maximum_pdu_size = MAX_PDU_BYTES
    entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = timeout_s
    entity.connection_timeout = min(timeout_s, 10)
    return entity


def tune_connection(event: evt.Event) -> None:
    """Give a new connection a timeout, a size limit and large reads. Bind it to EVT_CONN_OPEN.

    pynetdicom reads 4 KB at a time, without a timeout or a limit.
    """
    wrapper = event.assoc.dul.socket
    if wrapper is None or wrapper.socket is None:
        return
    connection = wrapper.socket
    connection.settimeout(event.assoc.network_timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def receive(nr_bytes: int) -> bytearray:
        if nr_bytes > _PDU_LIMIT_BYTES:
            raise ConnectionError(f"a PDU of {nr_bytes} bytes is over the limit")
        buffer = bytearray(nr_bytes)
        filled = 0
        while filled < nr_bytes:
            # A peer without TCP_NODELAY would wait 40 ms for each delayed acknowledgement.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            count = connection.recv_into(memoryview(buffer)[filled:])
            if not count:
                return buffer[:filled]
            filled += count
        return buffer

    wrapper.recv = receive  # type: ignore[method-assign]
    if event.assoc.is_requestor:
        event.assoc.bind(evt.EVT_PDU_RECV, _note_rejection)
        # Its thread for incoming requests, of which there are none, can snatch a quick response.
        wait = event.assoc.dimse.get_msg
        event.assoc.dimse.get_msg = lambda block=False: wait(True) if block else (None, None)  # type: ignore[method-assign]


@contextmanager
def wait_while_progressing(
    association: Association, progress: Callable[[], object]
) -> Iterator[None]:
    """Let the wait for a response outlast its timeout, as long as `progress` keeps changing."""
    wait = association.dimse.get_msg

    def wait_longer(block: bool = False) -> Any:
        if not block:
            return wait(block)
        while True:
            before = progress()
            context_id, message = wait(block)
            is_open = association.is_established and not association.acse.is_aborted()
            if message or not is_open or progress() == before:
                return context_id, message

    association.dimse.get_msg = wait_longer  # type: ignore[method-assign]
    try:
        yield
    finally:
        association.dimse.get_msg = wait  # type: ignore[method-assign]


def _note_rejection(event: evt.Event) -> None:
    """Mark a rejection as one. pynetdicom takes a quick one for a connection that failed."""
    if isinstance(event.pdu, pdu.A_ASSOCIATE_RJ):
        event.assoc.is_rejected = True
