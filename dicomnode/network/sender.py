"""One C-STORE of a structure set to a peer."""

from pathlib import Path

from pydicom import dcmread, uid
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from dicomnode.config import Config
from dicomnode.network.entity import new_entity, tune_connection


class SendFailure(Exception):
    """The destination does not have the object, as far as the node can tell."""


def send_file(config: Config, destination: str, path: Path) -> str | None:
    """Returns the peer's warning, if it stored the object with one."""
    peer = config.peer(destination)
    if peer is None or peer.port is None:
        raise SendFailure(f"{destination} is no longer a peer with a port.")
    where = f"{destination} at {peer.host}:{peer.port}"
    entity = new_entity(config.node.ae_title, config.node.network_timeout_s)
    for syntax in uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian:
        entity.add_requested_context(uid.RTStructureSetStorage, syntax)
    try:
        dataset = dcmread(path)
        association = entity.associate(
            peer.host,
            peer.port,
            ae_title=destination,
            evt_handlers=[(evt.EVT_CONN_OPEN, tune_connection)],
        )
        if not association.is_established:
            raise SendFailure(f"{where} {_why_not(association)}.")
        status = association.send_c_store(dataset).get("Status")
    except (OSError, RuntimeError) as error:
        raise SendFailure(f"Sending to {where} failed: {error}.") from error
    association.release()
    if status is None:
        raise SendFailure(f"{where} broke off, or did not answer in time.")
    if (category := code_to_category(status)) not in (STATUS_SUCCESS, STATUS_WARNING):
        raise SendFailure(f"{where} refused the structure set with status 0x{status:04X}.")
    return f"Stored with warning 0x{status:04X}." if category == STATUS_WARNING else None


def _why_not(association: Association) -> str:
    if association.is_rejected:
        return "rejected the association: check that it knows this node's AE title"
    if association.rejected_contexts:
        return "does not accept RT Structure Sets"
    return "cannot be reached"
