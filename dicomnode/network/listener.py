"""The C-ECHO and C-STORE service."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

import structlog
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import A_ASSOCIATE
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer
from sqlalchemy.exc import OperationalError

from dicomnode.completeness import Ending
from dicomnode.config import Config
from dicomnode.intake import Intake, Origin
from dicomnode.network import admission
from dicomnode.network.entity import new_entity, tune_connection
from inference.refusal import Code, Refusal

MAX_ASSOCIATIONS = 128
_SUCCESS = 0x0000
_OUT_OF_RESOURCES = 0xA700

log = structlog.get_logger()


class _Server(ThreadedAssociationServer):
    request_queue_size = MAX_ASSOCIATIONS


@contextmanager
def listening(config: Config, intake: Intake) -> Iterator[None]:
    node = config.node
    entity = new_entity(node.ae_title, node.network_timeout_s)
    entity.maximum_associations = MAX_ASSOCIATIONS
    entity.add_supported_context(Verification)
    handlers = [
        (evt.EVT_CONN_OPEN, tune_connection),
        (evt.EVT_REQUESTED, _admit, [config]),
        (evt.EVT_C_STORE, _store, [config, intake]),
        (evt.EVT_RELEASED, lambda event: intake.end(event.assoc, Ending.RELEASED)),
        (evt.EVT_ABORTED, lambda event: intake.end(event.assoc, Ending.ABORTED)),
    ]
    try:
        server = entity.make_server(
            (node.host, node.port),
            evt_handlers=handlers,  # type: ignore[arg-type]
            server_class=_Server,
        )
    except OSError as error:
        reason = f"Cannot listen on {node.host}:{node.port}: {error.strerror}."
        raise Refusal(Code.INVALID_CONFIG, reason) from error
    entity._servers.append(server)
    threading.Thread(target=server.serve_forever, args=(0.1,), name="listener").start()
    log.info("listening", ae_title=node.ae_title, host=node.host, port=node.port)
    try:
        yield
    finally:
        server.shutdown()
        for association in server.active_associations:
            _hang_up(association)


def _hang_up(association: Association) -> None:
    """An A-ABORT would wait for a sender that has stalled in the middle of a PDU."""
    if (wrapper := association.dul.socket) and (connection := wrapper.socket):
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    association.join(0.2)


def _admit(event: evt.Event, config: Config) -> None:
    association = event.assoc
    # pynetdicom ignores an error here and goes on to accept, so nothing is supported until the end.
    association.acceptor.supported_contexts = []
    request = cast(A_ASSOCIATE, association.requestor.primitive)
    calling, called = request.calling_ae_title.strip(), request.called_ae_title.strip()
    address = association.requestor.address
    if rejection := admission.why_rejected(config, calling, called, address):
        log.warning("rejected", calling=calling, called=called, host=address, why=rejection[1])
        association.acse.send_reject(1, 1, rejection[0])
        association.kill()
    else:
        requested = request.presentation_context_definition_list
        association.acceptor.supported_contexts = admission.contexts_for(requested)


def _store(event: evt.Event, config: Config, intake: Intake) -> int:
    sender = event.assoc.requestor.ae_title.strip()
    called = cast(A_ASSOCIATE, event.assoc.requestor.primitive).called_ae_title.strip()
    trusted = any(peer.may_sign_off for peer in config.peers if peer.ae_title == sender)
    origin = Origin(sender, trusted, for_sign_off=called != config.node.ae_title)
    try:
        intake.receive(event.assoc, origin, event.encoded_dataset())
    except (OSError, OperationalError) as error:
        log.error("not-stored", sender=sender, error=str(error))
        return _OUT_OF_RESOURCES
    return _SUCCESS
