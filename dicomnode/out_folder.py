"""A folder as a destination. Each series gets a subfolder, named by a hash of its UID."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dicomnode.config import OutFolder
from dicomnode.network.sender import Receipt
from dicomnode.store.spool import copy_durably, sync


def write_files(folder: OutFolder, series_uid: str, kind: str, paths: Sequence[Path]) -> Receipt:
    """Whoever may read the folder may read the files. It is not made: it may be an absent share."""
    receipt = Receipt()
    own = folder.path / hashlib.sha256(series_uid.encode()).hexdigest()[:16]
    try:
        mode = folder.path.stat().st_mode
        own.mkdir(exist_ok=True)
        # Windows shares have no modes to set.
        with suppress(PermissionError):
            own.chmod(mode & 0o2777)
        sync(folder.path)
        for path in paths:
            copy_durably(path, own / f"{kind}-{path.name}", mode & 0o666)
            receipt.add_stored(path)
    except OSError as error:
        receipt.failure = f"{folder.name} at {folder.path} cannot be written: {error.strerror}."
    return receipt
