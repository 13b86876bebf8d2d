"""Keeping what `dicomnode fetch` has asked for apart from the node's own work."""

import errno
import time
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from dicomnode.config import Config, Role
from dicomnode.dicom.identity import IdentityReader
from dicomnode.intake.upload import NotStored, Upload
from dicomnode.rules.completeness import ArrivalEnd
from dicomnode.store.arrivals import Origin
from dicomnode.store.database import describe_error
from dicomnode.store.fetch_inbox import FetchInbox
from dicomnode.store.spool import IncomingFile, Spool
from inference.errors import Refusal

# An archive gives up on an answer that takes too long.
_MAX_PAUSE_S = 5


class StoreRequest(NamedTuple):
    """What a C-STORE says of its instance. `names_fetch` is set if a fetch is its originator."""

    sop_instance_uid: str
    names_fetch: bool


def pause_for_rate(size_bytes: int, bytes_per_s: float | None) -> None:
    """Hold back the answer to a C-STORE, and with it the archive's next instance."""
    if bytes_per_s:
        time.sleep(min(size_bytes / bytes_per_s, _MAX_PAUSE_S))


def divert_if_fetched(
    config: Config, origin: Origin, request: StoreRequest, series_uid: str, file: IncomingFile
) -> bool:
    """Hand an instance to the fetch that asked for it. Return False if none did.

    If that fetch has ended, the instance is refused. It never becomes the node's work.
    """
    inbox = FetchInbox(config.node.data_dir)
    try:
        if request.names_fetch:
            # This archive needs no claim, and the fetch sees that it is gone.
            inbox.release_claim(series_uid)
        elif origin.called != config.node.ae_title or not inbox.is_claimed(series_uid):
            return False
        inbox.add(series_uid, request.sop_instance_uid, file.path)
        pause_for_rate(file.size, inbox.bytes_per_s())
    except OSError as error:
        raise NotStored(errno.EIO, f"{describe_error(error)}.") from error
    return True


class FetchOnlyReceiver:
    """Stands in for the receiver of a node that is not running. It refuses clinical scans."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._spool = Spool(config.node.data_dir, config.node.title(Role.LISTENER))
        self._spool.prepare()
        self._identities = IdentityReader()

    @contextmanager
    def receiving(
        self, sender_key: Hashable, origin: Origin, request: StoreRequest
    ) -> Iterator[Upload]:
        """Take one instance, which the caller writes to the upload."""
        with closing(Upload(self._spool, self.config)) as upload:
            yield upload
            try:
                file = upload.finish()
            except (OSError, Refusal) as error:
                raise NotStored(errno.EIO, describe_error(error)) from error
            series_uid = self._identities.read(file.path).uid
            if not divert_if_fetched(self.config, origin, request, series_uid, file):
                raise NotStored(errno.EIO, "The node is not running.")

    def end(self, sender_key: Hashable, ending: ArrivalEnd) -> None:
        """Do nothing, since nothing is kept of a sender."""
