"""The folders through which the listener hands the images of a C-MOVE to `dicomnode fetch`.

An archive sends them to the node's own AE title and port, like any clinical scan. Two things tell
them apart. Most archives name the C-MOVE in each C-STORE, as its Move Originator. For the others,
the fetch claims a series before it asks for it.
"""

import errno
import fcntl
import hashlib
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from inference.errors import Code, Refusal

# An archive may go on sending after the fetch that asked it was killed.
CLAIM_S = 3600
# The pattern that the names of `instance_file_name` fit.
INSTANCE_FILES = "[0-9a-f]" * 32 + ".dcm"


def instance_file_name(sop_instance_uid: str) -> str:
    """Return the name of a fetched instance's file. Nothing that a peer sent is part of a path."""
    return f"{_hashed(sop_instance_uid)}.dcm"


class FetchInbox:
    """`fetch/` in the data folder: a folder for the series that is on its way, and the claims."""

    def __init__(self, data_dir: Path) -> None:
        self.root = data_dir / "fetch"
        self._lock = self.root / "lock"
        self._rate = self.root / "bytes-per-second"

    def prepare(self) -> None:
        """Make the folder. Its presence also shows that the running node knows of fetching."""
        self.root.mkdir(exist_ok=True)

    @contextmanager
    def hold(self, bytes_per_s: float | None) -> Iterator[None]:
        """Be the node's only fetch, or refuse. The system drops the lock however it ends."""
        try:
            lock = FileLock(self._lock).acquire(timeout=2)
        except Timeout as error:
            reason = "Another fetch is running on this node. Let it finish first."
            raise Refusal(Code.INVALID_INPUT, reason) from error
        with lock:
            self._rate.write_text(str(bytes_per_s or 0))
            self._tidy()
            try:
                yield
            finally:
                self._tidy()

    def expect(self, series_uid: str, *, claim: bool) -> Path:
        """Make and return the folder into which a series will arrive."""
        folder = self._folder(series_uid)
        folder.mkdir(exist_ok=True)
        if claim:
            self._claim(series_uid).touch()
        return folder

    def collect(self, series_uid: str, target: Path) -> None:
        """Move a series that has arrived whole to the folder `target`, and give up its claim."""
        # Under another name, nothing can be added while it is copied to another disk.
        closed = self._folder(series_uid).rename(self.root / f"{_hashed(series_uid)}.closed")
        self.release_claim(series_uid)
        shutil.move(closed, target)

    def abandon(self, series_uid: str) -> None:
        """Delete what has arrived of a series. Its claim stays, since more may come."""
        shutil.rmtree(self._folder(series_uid), ignore_errors=True)

    def is_claimed(self, series_uid: str) -> bool:
        """Return whether a fetch has lately claimed this series."""
        return _is_recent(self._claim(series_uid))

    def release_claim(self, series_uid: str) -> None:
        """Let the series be taken for a clinical one again."""
        self._claim(series_uid).unlink(missing_ok=True)

    def add(self, series_uid: str, sop_instance_uid: str, file: Path) -> None:
        """Hand a file to the fetch that expects its series, or raise an OSError if none does."""
        folder = self._folder(series_uid)
        with self._while_no_fetch_runs() as is_idle:
            if is_idle or not folder.exists():
                raise OSError(errno.ECANCELED, "No fetch is waiting for this series any more")
        file.replace(folder / instance_file_name(sop_instance_uid))

    def bytes_per_s(self) -> float:
        """Return the running fetch's limit on its rate, or 0 if it has none."""
        return float(self._rate.read_text() or 0)

    def sweep(self) -> None:
        """Delete what a killed fetch has left, unless another one is running."""
        with self._while_no_fetch_runs() as is_idle:
            if is_idle:
                self._tidy()

    def _tidy(self) -> None:
        for path in self.root.glob("*"):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif path.suffix == ".claim" and not _is_recent(path):
                path.unlink(missing_ok=True)

    @contextmanager
    def _while_no_fetch_runs(self) -> Iterator[bool]:
        """Yield False if a fetch is running. If not, none can start before the block ends."""
        with self._lock.open("a+b") as file:
            is_idle = False
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_idle = True
            yield is_idle

    def _folder(self, series_uid: str) -> Path:
        return self.root / _hashed(series_uid)

    def _claim(self, series_uid: str) -> Path:
        return self.root / f"{_hashed(series_uid)}.claim"


def _is_recent(claim: Path) -> bool:
    try:
        # The clock may have been set back.
        return abs(time.time() - claim.stat().st_mtime) < CLAIM_S
    except FileNotFoundError:
        return False


def _hashed(uid: str) -> str:
    return hashlib.sha256(uid.encode()).hexdigest()[:32]
