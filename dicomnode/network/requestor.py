"""Opening an association to a peer, or saying why not."""

import socket
import ssl
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from pydicom import uid
from pynetdicom import build_role, evt
from pynetdicom.association import Association

from dicomnode.config import Config, Peer
from dicomnode.network import tls
from dicomnode.network.pynetdicom_patches import new_application_entity, tune_connection

_MAX_CONTEXTS = 128


class PeerFailure(Exception):
    """The peer did not do what was asked. The message continues a sentence that names the peer."""


def describe_peer(peer: Peer) -> str:
    """Name a peer and its address."""
    return f"{peer.ae_title} at {peer.host}:{peer.port}"


@contextmanager
def association_with(
    config: Config, peer: Peer, contexts: Iterable[tuple[uid.UID, uid.UID]]
) -> Iterator[Association]:
    """Open an association for the length of the block."""
    association = associate(config, peer, contexts)
    try:
        yield association
    finally:
        association.release()


def associate(
    config: Config,
    peer: Peer,
    contexts: Iterable[tuple[uid.UID, uid.UID]],
    scp_classes: Collection[uid.UID] = (),
) -> Association:
    """Propose each pair of SOP class and transfer syntax, and the SCP's role for `scp_classes`."""
    entity = new_application_entity(config.node.ae_title, config.node.network_timeout_s)
    for sop_class, syntax in list(dict.fromkeys(contexts))[:_MAX_CONTEXTS]:
        entity.add_requested_context(sop_class, syntax)
    tls_args = None
    if config.tls and peer.tls:
        tls_args = tls.context_for(config.tls, server=False), peer.host
    try:
        association = entity.associate(
            peer.host,
            peer.port or 0,
            ae_title=peer.ae_title,
            max_pdu=entity.maximum_pdu_size,
            ext_neg=[build_role(sop_class, scp_role=True) for sop_class in scp_classes],
            evt_handlers=[(evt.EVT_CONN_OPEN, tune_connection)],
            tls_args=tls_args,
        )
    except (OSError, UnicodeError) as error:
        raise PeerFailure(f"cannot be reached: {error}") from error
    if association.is_rejected:
        raise PeerFailure("rejected the association: check that it knows this node's AE title")
    # pynetdicom gives up an association in which no context was accepted.
    if not (association.is_established or association.rejected_contexts):
        if tls_args:
            raise PeerFailure(_why_not_tls(peer, tls_args[0]))
        raise PeerFailure("cannot be reached")
    return association


def _why_not_tls(peer: Peer, context: ssl.SSLContext) -> str:
    """Try the handshake alone, because pynetdicom does not say why it failed."""
    try:
        with socket.create_connection((peer.host, peer.port), 5) as plain:
            context.wrap_socket(plain, server_hostname=peer.host).close()
    except ssl.SSLError as error:
        return f"cannot be reached by TLS: {getattr(error, 'verify_message', error.reason)}"
    except OSError:
        return "cannot be reached"
    return "broke off: check that it trusts this node's certificate"
