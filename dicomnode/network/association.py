"""One incoming association, from its request to its end."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain

import structlog
from prometheus_client import Counter

from dicomnode.config import Config
from dicomnode.intake.fetched import FetchOnlyReceiver
from dicomnode.intake.receiver import Receiver
from dicomnode.intake.upload import NotStored
from dicomnode.network import admission, negotiation, tls
from dicomnode.network.admission import Caller, ConnectionSlots
from dicomnode.network.dimse import MAX_COMMAND_BYTES, DimseCommand, DimseStatus
from dicomnode.network.negotiation import AcceptedContexts
from dicomnode.network.pdu import Fragment, PduStream, PduType, ProtocolError
from dicomnode.rules.completeness import ArrivalEnd
from dicomnode.store.arrivals import Origin

ASSOCIATIONS = Counter("dicomnode_associations", "Incoming, by how they ended.", ["ending"])
INSTANCES = Counter("dicomnode_instances", "C-STORE requests.", ["sender", "status"])

AnyReceiver = Receiver | FetchOnlyReceiver

log = structlog.get_logger()


def handle_association(
    connection: socket.socket, address: str, receiver: AnyReceiver, slots: ConnectionSlots
) -> None:
    """Accept or reject a new connection's request, and serve it until it ends."""
    config = receiver.config
    connection.settimeout(config.node.network_timeout_s)
    with closing(PduStream(connection)) as stream:
        try:
            certified_names = None
            if isinstance(connection, ssl.SSLSocket):
                connection.do_handshake()
                certified_names = tls.certified_names(connection)
            request = stream.read_request()
            caller = Caller(*negotiation.ae_titles_of(request), address, certified_names)
            rejection = admission.check_caller(config, caller)
            if rejection is None:
                rejection = slots.admit(connection, caller.calling, config.limits.associations)
            if rejection:
                log.warning(
                    "rejected",
                    calling=caller.calling,
                    called=caller.called,
                    host=address,
                    why=rejection.why,
                )
                ASSOCIATIONS.labels("rejected").inc()
                stream.send(negotiation.encode_rejection(*rejection.codes))
            else:
                _serve(stream, negotiation.negotiate(request), _origin(config, caller), receiver)
            stream.await_close()
        except OSError as error:
            # A port scanner or a load balancer connects and leaves all day, which is not logged.
            has_left = isinstance(error, ssl.SSLEOFError)
            if isinstance(error, ProtocolError | ssl.SSLError) and not has_left:
                log.warning("not-understood", host=address, why=str(error))
            with suppress(OSError):
                stream.send_ending(PduType.ABORT)


def _origin(config: Config, caller: Caller) -> Origin:
    peer = config.peer(caller.calling)
    may_sign_off = peer is not None and peer.may_sign_off
    for_sign_off = caller.called == config.node.sign_off_ae_title
    return Origin(caller.calling, may_sign_off, for_sign_off, caller.called)


def _serve(
    stream: PduStream, accepted: AcceptedContexts, origin: Origin, receiver: AnyReceiver
) -> None:
    """Accept the association, and answer each C-ECHO and C-STORE until it is released."""
    stream.send(accepted.acceptance)
    ending = ArrivalEnd.ABORTED
    fragments = stream.fragments()
    try:
        for first in fragments:
            syntax = accepted.syntaxes.get(first.context_id)
            if syntax is None:
                raise ProtocolError("a message in a context that was not accepted")
            command = _read_command(first, fragments)
            status = DimseStatus.SUCCESS
            comment = ""
            if command.is_store:
                request = command.store_request(receiver.config.node.ae_title)
                try:
                    with receiver.receiving(stream, origin, request) as upload:
                        upload.write(command.file_header(syntax))
                        for content in _read_message(fragments, first.context_id, is_command=False):
                            upload.write(content)
                except NotStored as failure:
                    status = DimseStatus.OUT_OF_RESOURCES
                    comment = str(failure.strerror)
            stream.send_command(first.context_id, command.response(status, comment))
            if command.is_store:
                INSTANCES.labels(origin.name, status.name.lower()).inc()
        ending = ArrivalEnd.RELEASED
        stream.send_ending(PduType.RELEASED)
    finally:
        receiver.end(stream, ending)
        ASSOCIATIONS.labels(ending).inc()


def _read_command(first: Fragment, fragments: Iterator[Fragment]) -> DimseCommand:
    if not first.is_command:
        raise ProtocolError("a data set without a command")
    encoded = b""
    for content in _read_message(chain([first], fragments), first.context_id, is_command=True):
        encoded += content
        if len(encoded) > MAX_COMMAND_BYTES:
            raise ProtocolError("a command is too long")
    return DimseCommand.decode(encoded)


def _read_message(
    fragments: Iterator[Fragment], context_id: int, is_command: bool
) -> Iterator[bytes]:
    """Yield the content of one command or data set, up to its last fragment."""
    for fragment in fragments:
        if fragment.context_id != context_id or fragment.is_command != is_command:
            break
        yield fragment.content
        if fragment.is_last:
            return
    raise ProtocolError("a message was left unfinished")
