"""Who may call, and in which encodings."""

import socket
from collections.abc import Sequence

from pydicom import uid
from pynetdicom.presentation import PresentationContext, build_context
from pynetdicom.service_class import StorageServiceClass, VerificationServiceClass
from pynetdicom.sop_class import uid_to_service_class

from dicomnode.config import Config
from dicomnode.dicom.suitability import LOSSLESS_SYNTAXES

# A-ASSOCIATE-RJ reasons, PS3.8 table 9-21.
UNKNOWN_CALLER = 3
UNKNOWN_CALLED = 7


def why_rejected(config: Config, calling: str, called: str, address: str) -> tuple[int, str] | None:
    if called not in (config.node.ae_title, config.node.sign_off_ae_title):
        return UNKNOWN_CALLED, f"this node is called {config.node.ae_title}"
    if (peer := config.peer(calling)) is None:
        return UNKNOWN_CALLER, "the caller is no listed peer"
    try:
        addresses = {entry[4][0] for entry in socket.getaddrinfo(peer.host, None)}
    except (OSError, UnicodeError) as error:
        return UNKNOWN_CALLER, f"its host {peer.host} cannot be looked up: {error}"
    if address.removeprefix("::ffff:") not in addresses:
        return UNKNOWN_CALLER, f"it may call only from {peer.host}"
    return None


def contexts_for(requested: Sequence[PresentationContext]) -> list[PresentationContext]:
    """Any standard storage class, so that what cannot be contoured is kept and explained.

    The caller's order holds, except that it is never asked for lossy data if it has better.
    """
    offers: dict[uid.UID, dict[uid.UID, None]] = {}
    for context in requested:
        sop_class = context.abstract_syntax or uid.UID("")
        if uid_to_service_class(sop_class) in (StorageServiceClass, VerificationServiceClass):
            known = [syntax for syntax in context.transfer_syntax if syntax.is_transfer_syntax]
            offers.setdefault(sop_class, {}).update(dict.fromkeys(known))
    return [
        build_context(sop_class, sorted(syntaxes, key=lambda one: one not in LOSSLESS_SYNTAXES))
        for sop_class, syntaxes in offers.items()
        if syntaxes
    ]
