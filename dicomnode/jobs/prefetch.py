"""Decoding slices while the rest still arrive, whenever the worker has nothing else to do.

A file in the spool is named by its content, so what was read of it can never be out of date.
"""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dicomnode.dicom.ct.header import Frame, Header, read_header
from dicomnode.dicom.ct.pixels import read_planes
from inference.errors import Refusal
from inference.image.geometry import Array

_MAX_BYTES = 700e6
# On several hosts, another worker may take the series.
_KEEP_S = 180


@dataclass(frozen=True)
class _DecodedSlice:
    header: Header
    hu: Array
    read_at: float


class SeriesFiles:
    """The files of one series, some of which have been read already."""

    def __init__(self, paths: Sequence[Path], ready: dict[Path, _DecodedSlice]) -> None:
        self._paths = paths
        self._ready = ready

    @cached_property
    def headers(self) -> list[Header]:
        """The header of each file."""
        headers = []
        for path in self._paths:
            if path in self._ready:
                headers.append(self._ready[path].header)
            else:
                headers.append(read_header(path))
        return headers

    def planes(self, header: Header) -> Iterable[tuple[Frame, Array]]:
        """Return each frame of a file with its Hounsfield units, as `read_planes` does."""
        ready = self._ready.pop(header.path, None)
        if ready is None:
            return read_planes(header)
        return [(header.frames[0], ready.hu)]


class Prefetcher:
    """Decodes the files that it is told to expect, in a thread of low priority."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._expected: dict[Path, None] = {}
        self._ready: dict[Path, _DecodedSlice] = {}
        self._bytes = 0
        self._paused = False
        threading.Thread(target=self._run, name="read-ahead", daemon=True).start()

    def expect(self, path: Path) -> None:
        """Have a file that has just been stored decoded."""
        with self._changed:
            if path not in self._ready:
                self._expected[path] = None
                self._changed.notify()

    @contextmanager
    def taking(self, paths: Sequence[Path]) -> Iterator[SeriesFiles]:
        """Hand over what has been decoded of these files.

        Nothing is prefetched inside the block, so a decoder's crash is that series' own.
        """
        with self._changed:
            self._paused = True
            for path in paths:
                self._expected.pop(path, None)
            ready = {path: self._pop(path) for path in paths if path in self._ready}
        try:
            yield SeriesFiles(paths, ready)
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify()

    def _run(self) -> None:
        # The listener comes first. Behind a thread that is merely nice, it would wait its turn.
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        while True:
            path = self._next()
            if path is None:
                continue
            decoded = _decode(path)
            with self._changed:
                if decoded and not self._paused and path not in self._ready:
                    self._ready[path] = decoded
                    self._bytes += decoded.hu.nbytes

    def _next(self) -> Path | None:
        """Wait a while for a file to decode. Return None if there is none, or no room for it."""
        with self._changed:
            has_work = self._changed.wait_for(lambda: self._expected and not self._paused, 10)
            self._drop_stale()
            if not has_work:
                return None
            path = next(iter(self._expected))
            del self._expected[path]
            if self._bytes >= _MAX_BYTES:
                return None
            return path

    def _drop_stale(self) -> None:
        while self._ready:
            oldest = next(iter(self._ready))
            if time.monotonic() - self._ready[oldest].read_at <= _KEEP_S:
                return
            self._pop(oldest)

    def _pop(self, path: Path) -> _DecodedSlice:
        self._bytes -= self._ready[path].hu.nbytes
        return self._ready.pop(path)


def _decode(path: Path) -> _DecodedSlice | None:
    """Decode a single-frame file. If it is faulty, the contour job will find and report that."""
    with suppress(Refusal, OSError, MemoryError):
        header = read_header(path)
        if len(header.frames) == 1:
            ((_, hu),) = read_planes(header)
            return _DecodedSlice(header, hu, time.monotonic())
    return None
