"""Taking in a folder that another system exports to. Its files are never moved or deleted.

File system events only bring the next scan forward, because network shares send none.
"""

import errno
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer

from dicomnode.config import HotFolder
from dicomnode.dicom.folder import files_below, is_complete_file, is_dicom
from dicomnode.intake.receiver import Receiver
from dicomnode.intake.upload import NotStored
from dicomnode.periodic import PeriodicTask
from dicomnode.rules.completeness import ArrivalEnd
from dicomnode.store import seen_files
from dicomnode.store.arrivals import Origin
from dicomnode.store.queue import JobQueue
from inference.errors import Refusal
from inference.hashing import sha256_v1

# A file is taken once it has stayed the same for this long.
UNCHANGED_S = 0.5
SCAN_EVERY_S = 1.0
# A large archive is scanned less often, so that it takes only this share of a core.
_SCAN_SHARE = 0.05
_BLANK_TAIL_BYTES = 2**14
_CHANGES: list[type[events.FileSystemEvent]] = [
    events.FileClosedEvent,
    events.FileCreatedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
]


class HotFolderWatcher(events.FileSystemEventHandler):
    """Scans one hot folder in a thread, and takes each file again whenever it has changed."""

    def __init__(self, folder: HotFolder, receiver: Receiver, queue: JobQueue) -> None:
        self._folder = folder
        self._receiver = receiver
        self._queue = queue
        self._origin = Origin(folder.name, folder.may_sign_off)
        self._taken: set[str] = set()
        self._unchanged_since: dict[str, float] = {}
        self._last_scan_s = 0.0
        self._changed = threading.Event()
        self._stop = threading.Event()
        self._task = PeriodicTask(f"hot folder {folder.name}", self._scan)
        self._worked_at = time.monotonic()
        # A share that hangs must not keep the node from stopping.
        threading.Thread(target=self._watch, name="hot-folder", daemon=True).start()

    @property
    def problem(self) -> str | None:
        """Why the folder has not been scanned for a while, or None. A scan that hangs counts."""
        node = self._receiver.config.node
        silent_s = time.monotonic() - self._worked_at
        if self._task.problem and silent_s > node.quiet_s:
            why = self._task.problem
        elif silent_s > node.job_timeout_s:
            why = "it hangs"
        else:
            return None
        return f"Hot folder {self._folder.name} cannot be taken in: {why}"

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        """Bring the next scan forward."""
        self._changed.set()

    def stop(self) -> None:
        """Tell the thread to end. It is not waited for."""
        self._stop.set()
        self._changed.set()

    def _watch(self) -> None:
        observer = Observer()
        # The folder may be absent, or have more subfolders than the system will watch.
        with suppress(OSError):
            observer.schedule(self, str(self._folder.path), recursive=True, event_filter=_CHANGES)
            observer.start()
        while not self._stop.is_set():
            self._changed.clear()
            self._task.run()
            self._stop.wait(max(UNCHANGED_S, self._last_scan_s))
            if not self._unchanged_since:
                self._changed.wait(max(SCAN_EVERY_S - UNCHANGED_S, self._last_scan_s / _SCAN_SHARE))
        observer.stop()
        self._receiver.end(self, ArrivalEnd.IDLE)

    def _scan(self) -> None:
        """Take the files that are new. One that cannot be read holds up no other."""
        if not self._folder.path.is_dir():
            raise OSError(errno.ENOENT, "No such folder")
        errors: list[OSError] = []
        started = time.monotonic()
        present = self._list_files(errors)
        now = time.monotonic()
        self._last_scan_s = now - started

        self._taken &= present.keys()
        with self._queue.database.connect() as connection:
            self._taken |= seen_files.known_among(
                connection, self._folder.name, present.keys() - self._taken
            )
        waiting = {key: path for key, path in present.items() if key not in self._taken}
        self._unchanged_since = {key: self._unchanged_since.get(key, now) for key in waiting}
        self._take_all(waiting, now, errors)

        for error in errors:
            # What has vanished since it was listed, or is a link to nowhere, holds no scan.
            if error.errno not in (errno.ENOENT, errno.ELOOP):
                raise error
        self._worked_at = time.monotonic()

    def _list_files(self, errors: list[OSError]) -> dict[str, Path]:
        present = {}
        for path in files_below(self._folder.path, errors.append):
            try:
                present[_key(path, self._folder.path)] = path
            except OSError as error:
                errors.append(error)
        return present

    def _take_all(self, files: dict[str, Path], now: float, errors: list[OSError]) -> None:
        taken = set()
        for key, path in files.items():
            try:
                if self._take(path, now - self._unchanged_since[key]):
                    # One that changed while it was read has a new key, and is taken again.
                    taken.add(key)
                    self._worked_at = time.monotonic()
            except OSError as error:
                errors.append(error)
                # A file that is over a limit would be refused at every scan.
                if isinstance(error, NotStored) and isinstance(error.__cause__, Refusal):
                    taken.add(key)
        if taken:
            with self._queue.transaction() as connection:
                seen_files.add(connection, self._folder.name, taken)
            self._taken |= taken

    def _take(self, path: Path, unchanged_s: float) -> bool:
        """Receive a file if it is ready, and return whether it is done with."""
        is_instance = path.name.upper() != "DICOMDIR" and is_dicom(path)
        if is_instance and self._is_half_copied(path, unchanged_s):
            self._receiver.expect_more(self)
            return False
        if unchanged_s < UNCHANGED_S:
            return False
        if is_instance:
            self._receiver.receive_file(self, self._origin, path)
        return True

    def _is_half_copied(self, path: Path, unchanged_s: float) -> bool:
        """A copy that never finishes is taken in the end, so that it is refused by name."""
        node = self._receiver.config.node
        if unchanged_s < node.quiet_s and _ends_blank(path):
            return True
        return unchanged_s < node.quiet_after_abort_s and not is_complete_file(path)


def _ends_blank(path: Path) -> bool:
    """Windows makes a file its full size first, and then fills it."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _BLANK_TAIL_BYTES, 0))
        return not file.read().strip(b"\0")


def _key(path: Path, root: Path) -> str:
    """Return what stands for one version of a file in the database."""
    status = path.stat()
    return sha256_v1((str(path.relative_to(root)), status.st_size, status.st_mtime_ns))[:32]
