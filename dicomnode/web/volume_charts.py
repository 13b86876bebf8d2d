"""A patient's organ volumes over time, from the scans and contours that can be trusted for that."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, time

from dicomnode.rules.sign_off import SignOffStatus
from dicomnode.store import comparisons
from dicomnode.store.database import Connection
from dicomnode.store.series import SeriesRow
from dicomnode.store.spool import Spool
from dicomnode.store.submissions import SubmissionRow
from dicomnode.web.charts import Chart, Dot, chart
from inference.anatomy.findings import Problem
from inference.anatomy.organs import OPEN_ENDED
from inference.checks.organ import PARTLY_SCANNED
from inference.errors import Refusal
from inference.model.patient_record import read_record


def volume_charts(
    connection: Connection, spool: Spool, rows: Sequence[SeriesRow], signed: Sequence[SubmissionRow]
) -> list[Chart]:
    """Chart each organ's volume. A signed-off volume takes the place of the one the node drew."""
    current = {}
    for one in signed:
        if one.status is SignOffStatus.CURRENT and not one.is_implausible:
            current[one.ct_id] = one
    dots = defaultdict(list)
    for ct in rows:
        if ct.scan is None:
            continue
        at = ct.received_at
        day = ct.scan.day
        if day and 1970 < day.year < 9999:
            at = datetime.combine(day, time(12)).timestamp()
        drawn_ml = {name: organ.volume_ml for name, organ in ct.organs.items()}
        signed_ml = {}
        if ct.id in current:
            signed_ml = _signed_volumes_ml(connection, spool, current[ct.id])
        partial = _partial_organs(ct)
        for organ, volume_ml in (drawn_ml | signed_ml).items():
            if organ not in partial:
                dots[organ].append(Dot(at, volume_ml, ct.id, hollow=organ not in signed_ml))
    return [chart(organ, sorted(dots[organ])) for organ in sorted(dots)]


def _partial_organs(ct: SeriesRow) -> set[str]:
    """Return the organs whose volume says mostly where the scan ended."""
    partial = set(OPEN_ENDED)
    partial.update(one.organ for one in ct.findings if one.problem is Problem.CUT_OFF)
    partial.update(name for name, one in ct.organs.items() if PARTLY_SCANNED in (one.remark or ""))
    return partial


def _signed_volumes_ml(
    connection: Connection, spool: Spool, row: SubmissionRow
) -> dict[str, float]:
    volumes_ml = {}
    for comparison in comparisons.of_sign_off(connection, row.id):
        if "reference_ml" in comparison.figures:
            volumes_ml[comparison.organ] = comparison.figures["reference_ml"]
    if row.folder:
        with suppress(Refusal):
            for organ, structure in read_record(spool.patient_model(row.folder)).structures.items():
                volumes_ml[organ] = structure.volume_ml
    return volumes_ml
