"""A scanner that keeps each slice until it is acknowledged, and then holds the node to its word."""

import time
from collections import defaultdict
from contextlib import suppress
from itertools import count
from typing import NamedTuple

from sqlalchemy import select

from dicomnode.store.database import open_database
from dicomnode.store.tables import series
from tests.rig import raw
from tests.rig.node import PATIENCE_S, eventually, referenced_images
from tests.rig.toy import toy_ct

# A series' number takes the place of this in every UID, and in the patient's ID.
_STAND_IN = "99999999"
_NUMBERS = count(10**7)


class Slice(NamedTuple):
    series_uid: str
    uid: str
    dataset: bytes
    message: bytes


class Scanner:
    def __init__(self, template=None):
        self.acknowledged, self.refusals, self._template = set(), 0, []
        for place, one in enumerate(template or toy_ct()):
            one.SOPInstanceUID, one.PatientID = f"1.2.{_STAND_IN}.4.{place}", f"SECRET{_STAND_IN}"
            for place, kind in enumerate(("StudyInstance", "SeriesInstance", "FrameOfReference")):
                setattr(one, f"{kind}UID", f"1.2.{_STAND_IN}.{place}")
            uids = one.SeriesInstanceUID, one.SOPInstanceUID
            self._template.append(Slice(*uids, raw.encoded(one), raw.message(one)))

    def scan(self):
        number = str(next(_NUMBERS))
        swaps = {bytes: (_STAND_IN.encode(), number.encode()), str: (_STAND_IN, number)}
        return [
            Slice(
                *(part.replace(*swaps[bytes if isinstance(part, bytes) else str]) for part in one)
            )
            for one in self._template
        ]

    def offer(self, slices, port, calling="CT", pause_s=0):
        """One association. Returns what was not acknowledged."""
        left = list(slices)
        with suppress(OSError), raw.Link(port, calling) as link:
            while left and link.answer == 2:
                if link.store(left[0].message) != 0:
                    self.refusals += 1
                    break
                self.acknowledged.add(left.pop(0))
                time.sleep(pause_s)
            link.release()
        return left

    def send(self, slices, port, calling="CT", pause_s=0):
        deadline, left = time.monotonic() + PATIENCE_S, slices
        while left := self.offer(left, port, calling, pause_s):
            assert time.monotonic() < deadline, "the node takes nothing"
            time.sleep(0.2)
        return slices

    def account(self, node, tps):
        """Waits for the node to finish. Each slice is there, and each series has one answer."""
        sent = defaultdict(set)
        for one in self.acknowledged:
            sent[one.series_uid].add(one)
        database = open_database(node.config.node)

        def rows():
            with database.connect() as connection:
                return {r.uid: r for r in connection.execute(select(series)) if r.uid in sent}

        def unfinished():
            return [(r.id, r.state, r.reason) for r in rows().values() if r.state != "delivered"]

        eventually(lambda: not unfinished(), lambda: f"{unfinished()}\n{node.log()[-5000:]}")
        answers = defaultdict(list)
        for result in tps.stored:
            answers[result.StudyInstanceUID.removesuffix("0") + "1"].append(result)
        assert rows().keys() == sent.keys()
        for uid, row in rows().items():
            files = [path.read_bytes() for path in (node.data_dir / f"received/{row.id}").iterdir()]
            assert len(files) == len(sent[uid])
            assert all(any(file.endswith(one.dataset) for file in files) for one in sent[uid])
            assert len({result.SOPInstanceUID for result in answers[uid]}) == 1, row
            assert referenced_images(answers[uid][0]) == {one.uid for one in sent[uid]}
        database.dispose()
        assert "SECRET" not in node.log()
        repeats = sum(len(answers[uid]) - 1 for uid in sent)
        return f"{len(sent)} series, {len(self.acknowledged)} instances, {repeats} sent twice"
