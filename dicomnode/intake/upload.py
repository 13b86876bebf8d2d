"""An instance on its way into the spool, within the limits of size and disk space."""

import errno

from dicomnode.config import Config
from dicomnode.store.spool import IncomingFile, Spool
from inference.errors import Code, Refusal


class NotStored(OSError):
    """The sender must keep the instance. The message names no patient."""


class Upload:
    """An instance that is being received. After a failure it takes the rest and keeps none of it.

    The failure is raised by `finish`, so that the sender can be answered once it has sent all.
    """

    def __init__(self, spool: Spool, config: Config) -> None:
        self._limits = config.limits
        self._failure: OSError | Refusal | None = None
        self._file: IncomingFile | None = None
        try:
            self._room_bytes = spool.free_bytes() - config.limits.reserve_mb * 1e6
            self._file = spool.new_file()
        except OSError as error:
            self._failure = error

    def write(self, content: bytes) -> None:
        """Append the next part of the instance."""
        if self._file is None or self._failure:
            return
        try:
            self._check_size(self._file.size + len(content))
            self._file.write(content)
        except (OSError, Refusal) as error:
            self._failure = error

    def finish(self) -> IncomingFile:
        """Return the whole file, or raise what went wrong on the way."""
        if self._failure or self._file is None:
            raise self._failure or OSError()
        self._file.flush()
        return self._file

    def close(self) -> None:
        """Delete the file, unless it has been committed."""
        if self._file:
            self._file.close()

    def _check_size(self, size: int) -> None:
        if size > self._limits.instance_mb * 1e6:
            reason = f"An instance is over the limit of {self._limits.instance_mb:g} MB."
            raise Refusal(Code.TOO_LARGE, reason)
        if size > self._room_bytes:
            raise OSError(errno.ENOSPC, "The disk is full, but for its reserve")
