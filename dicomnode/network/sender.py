"""C-STORE and C-ECHO to a peer."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import uid
from pynetdicom.association import Association
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from dicomnode.config import Config, Peer
from dicomnode.dicom.ct.suitability import CT_CLASSES
from dicomnode.network import transcode
from dicomnode.network.requestor import PeerFailure, association_with, describe_peer
from dicomnode.network.transcode import UNCOMPRESSED_SYNTAXES, OutgoingFile
from dicomnode.store.spool import Spool
from inference.errors import Refusal

# A destination that takes none of these is set up wrongly. Anything else it may do without.
_ESSENTIAL_CLASSES = (*CT_CLASSES, uid.RTStructureSetStorage, uid.SegmentationStorage)


@dataclass
class SendResult:
    """What came of one attempt to send some files.

    `done` are those that need no other attempt: the stored, and those that never can be.
    """

    done: list[Path] = field(default_factory=list)
    stored: int = 0
    warning: str | None = None
    failure: str | None = None

    def add_stored(self, path: Path) -> None:
        """Count a file that the destination has taken."""
        self.done.append(path)
        self.stored += 1

    def skip(self, path: Path, why: str) -> None:
        """Count a file that can never be sent to this destination."""
        self.done.append(path)
        self.warning = why


def send_files(config: Config, peer: Peer, spool: Spool, paths: Sequence[Path]) -> SendResult:
    """Send files in one association: as they are if the peer takes that, or else uncompressed."""
    outcome = SendResult()
    files = []
    contexts = []
    try:
        for path in paths:
            file = transcode.inspect_file(path)
            if file is None:
                outcome.skip(path, f"A damaged file was not sent to {peer.name}.")
                continue
            files.append(file)
            for syntax in (file.syntax, *UNCOMPRESSED_SYNTAXES):
                contexts.append((file.sop_class, syntax))
        if files:
            with association_with(config, peer, contexts) as association:
                _store_all(association, peer, spool, files, outcome)
    except PeerFailure as failure:
        outcome.failure = f"{describe_peer(peer)} {failure}."
    except (OSError, RuntimeError, Refusal) as error:
        outcome.failure = f"Sending to {describe_peer(peer)} failed: {error}."
    return outcome


def echo(config: Config, peer: Peer) -> str | None:
    """Send a C-ECHO, and return what went wrong, if anything."""
    try:
        with association_with(
            config, peer, [(Verification, uid.ImplicitVRLittleEndian)]
        ) as association:
            if not association.accepted_contexts or association.send_c_echo().get("Status") != 0:
                raise PeerFailure("does not answer C-ECHO")
    except PeerFailure as failure:
        return f"{describe_peer(peer)} {failure}."
    return None


def _store_all(
    association: Association,
    peer: Peer,
    spool: Spool,
    files: list[OutgoingFile],
    outcome: SendResult,
) -> None:
    accepted = set()
    for context in association.accepted_contexts:
        accepted.add((context.abstract_syntax, context.transfer_syntax[0]))
    wanted = {}
    for file in files:
        syntax = _choose_syntax(file, accepted)
        if syntax:
            wanted[file] = syntax
        elif file.sop_class in _ESSENTIAL_CLASSES:
            raise PeerFailure(f"does not accept {file.sop_class.name}")
        else:
            outcome.skip(file.path, f"{peer.name} does not accept {file.sop_class.name}.")
    with ExitStack() as copies:
        for file, path in transcode.transcoded(wanted, spool, copies):
            if path is None:
                outcome.skip(file.path, f"A damaged file was not sent to {peer.name}.")
            else:
                _store(association, peer, file, path, outcome)


def _choose_syntax(
    file: OutgoingFile, accepted: Collection[tuple[uid.UID | None, uid.UID]]
) -> uid.UID | None:
    if file.has_meta and (file.sop_class, file.syntax) in accepted:
        return file.syntax
    for syntax in UNCOMPRESSED_SYNTAXES:
        if (file.sop_class, syntax) in accepted:
            return syntax
    return None


def _store(
    association: Association, peer: Peer, file: OutgoingFile, path: Path, outcome: SendResult
) -> None:
    """Send one file. One that is refused does not keep the others back."""
    if (status := association.send_c_store(path).get("Status")) is None:
        raise PeerFailure("broke off, or did not answer in time")
    if (category := code_to_category(status)) in (STATUS_SUCCESS, STATUS_WARNING):
        outcome.add_stored(file.path)
        if category == STATUS_WARNING:
            outcome.warning = f"{peer.name} stored it with warning 0x{status:04X}."
    else:
        what = file.sop_class.name.removesuffix(" Storage")
        outcome.failure = f"{describe_peer(peer)} refused the {what} with status 0x{status:04X}."
