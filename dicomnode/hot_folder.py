"""A folder that another system exports to. Its files are read, and never moved or deleted.

It is scanned rather than watched, because network shares send no events.
"""

import hashlib
import threading
from pathlib import Path

import structlog
from sqlalchemy import Engine, select
from sqlalchemy.exc import OperationalError

from dicomnode.config import HotFolder
from dicomnode.dicom.folder import files_below, is_dicom
from dicomnode.intake import Intake, Origin
from dicomnode.store.tables import seen_files

SCAN_EVERY_S = 1.0

log = structlog.get_logger()


class Watcher:
    """A file is taken once it is the same in two scans, and again whenever it has changed."""

    def __init__(self, folder: HotFolder, intake: Intake, database: Engine) -> None:
        self._folder, self._intake, self._database = folder, intake, database
        self._origin = Origin(folder.name, folder.may_sign_off)
        self._own = seen_files.c.folder == folder.name
        self._present: set[str] = set()
        with database.connect() as connection:
            self._taken = set(connection.scalars(select(seen_files.c.key).where(self._own)))

    def watch(self, stop: threading.Event) -> None:
        problem = None
        while not stop.wait(SCAN_EVERY_S):
            before, problem = problem, self._scan()
            if problem and problem != before:
                log.error("hot-folder-unreadable", folder=self._folder.name, error=problem)

    def _scan(self) -> str | None:
        """Returns what went wrong, without the file's name, which may be a patient's."""
        if not self._folder.path.is_dir():
            return "no such folder"
        problem, present = None, set()
        for path in files_below(self._folder.path):
            try:
                present.add(key := _key(path))
                if key in self._present and key not in self._taken:
                    self._take(path, key)
            except (OSError, OperationalError) as error:
                problem = getattr(error, "strerror", None) or type(error).__name__
        self._present = present
        return problem

    def _take(self, path: Path, key: str) -> None:
        if is_dicom(path) and path.name.upper() != "DICOMDIR":
            self._intake.receive(self, self._origin, path.read_bytes())
        with self._database.begin() as connection:
            connection.execute(seen_files.insert().values(folder=self._folder.name, key=key))
        self._taken.add(key)


def _key(path: Path) -> str:
    status = path.stat()
    return hashlib.sha256(repr((path, status.st_size, status.st_mtime_ns)).encode()).hexdigest()[
        :32
    ]
