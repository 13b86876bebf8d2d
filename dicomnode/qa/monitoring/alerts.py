"""Raising one alarm for each drift. After an alarm, its trend is watched afresh."""

import time

from dicomnode.config.sections import MonitoringSettings
from dicomnode.qa.monitoring.drift import find_drift
from dicomnode.qa.monitoring.trends import Trend, trends
from dicomnode.store import audit, comparisons, notices
from dicomnode.store.comparisons import DriftAlarm
from dicomnode.store.queue import JobQueue

_EVENT = "drift"


def check_for_drift(queue: JobQueue, settings: MonitoringSettings) -> None:
    """Record each new drift, and add a notice unless an earlier one has told of its cause."""
    # This looks without the write lock, for which arriving slices would have to wait.
    with queue.database.connect() as connection:
        known = comparisons.alarms(connection)
        rows = comparisons.since(connection, 0)
    last_alarm_at = {trend_of(alarm): alarm.at for alarm in known}
    alarms = []
    is_news = False
    for trend, every_point in trends(rows, settings.tolerance_mm).items():
        points = [point for point in every_point if point.at > last_alarm_at.get(trend, 0)]
        drift = find_drift([point.edited_percent for point in points], settings.drift_threshold)
        if drift is None:
            continue
        alarms.append(
            DriftAlarm(
                time.time(),
                trend.organ,
                trend.adapted,
                drift.upward,
                drift.count,
                drift.before,
                drift.after,
            )
        )
        # One cause moves several organs, and each shows it in its own time.
        began_at = points[-drift.count].at
        if not any(alarm.at >= began_at and alarm.upward == drift.upward for alarm in known):
            is_news = True
    if not alarms:
        return
    with queue.transaction() as connection:
        if comparisons.alarms(connection) != known:
            return
        for alarm in alarms:
            comparisons.add_alarm(connection, alarm)
            audit.record(connection, _EVENT, "monitoring", describe_alarm(alarm))
        if is_news and settings.alerts:
            notices.add(
                connection,
                _EVENT,
                " ".join([*map(describe_alarm, alarms), "See `dicomnode monitor`."]),
            )


def trend_of(alarm: DriftAlarm) -> Trend:
    """Return the trend that an alarm is about."""
    return Trend(alarm.organ, alarm.adapted)


def describe_alarm(alarm: DriftAlarm) -> str:
    """Return an alarm as a sentence."""
    direction = "more" if alarm.upward else "less"
    return (
        f"{trend_of(alarm)}: edited {direction} over the last {alarm.sign_offs} sign-offs, "
        f"a median of {alarm.after_percent:.1f}% of the surface "
        f"against {alarm.before_percent:.1f}% before."
    )
