"""Telling people, by email and webhook, why nothing came back."""

import json
import smtplib
import ssl
import urllib.request
from collections.abc import Callable
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from http.client import HTTPException
from typing import Any

import structlog
from sqlalchemy import Connection, exists, select

from dicomnode.config import Config
from dicomnode.config.sections import Notify
from dicomnode.console import printable
from dicomnode.jobs.queue import Queue
from dicomnode.store import audit, ledger, notices
from dicomnode.store.ledger import SeriesRow
from dicomnode.store.notices import Notice
from dicomnode.store.tables import series
from inference.refusal import Code

_TIMEOUT_S = 15
_SAME_VISIT_S = 1800

Message = dict[str, Any]

log = structlog.get_logger()


def tell(config: Config, queue: Queue) -> None:
    """Each notice that is due. One that cannot be sent is tried again later."""
    with queue.database.connect() as connection:
        due = notices.due(connection)
    for notice in due:
        with queue.transaction() as connection:
            if not notices.claim(connection, notice, 10 * _TIMEOUT_S):
                continue
            row = ledger.get(connection, notice.series_id) if notice.series_id else None
            if row and _is_void(connection, notice, row):
                notices.drop(connection, notice)
                continue
        message = message_for(config, notice.kind, notice.text, row)
        emailed = notice.emailed or not failure_of(email, config.notify, message)
        posted = notice.posted or not failure_of(post, config.notify, message)
        with queue.transaction() as connection:
            notices.record(connection, notice, emailed=emailed, posted=posted)


def message_for(config: Config, kind: str, text: str, row: SeriesRow | None = None) -> Message:
    """`text` is the key that chat systems' webhooks show."""
    node = config.node.ae_title
    message: Message = {"node": node, "kind": kind, "subject": f"{node}: {kind}", "text": text}
    if row:
        received = audit.stamp(row.received_at)
        whose = f" of patient {row.patient_id}" if config.notify.patient_ids else ""
        what = f"Series {row.id}{whose} ({row.instances} files from {row.sender}, at {received})"
        message |= {"series": row.id, "code": row.code, "sender": row.sender, "received": received}
        message |= {"subject": f"{node}: series {row.id} {kind}", "text": f"{what}, {kind}. {text}"}
    return message | {"text": printable(message["text"])}


def failure_of(
    channel: Callable[[Notify, Message], None], settings: Notify, message: Message
) -> str | None:
    try:
        channel(settings, message)
    except (OSError, ValueError, HTTPException) as error:
        # A webhook's URL is a secret, and the other errors would quote it.
        quotes = not isinstance(error, OSError)
        why = type(error).__name__ if quotes else str(error)
        log.warning("not-told", by=channel.__name__, why=why)
        return why
    return None


def email(settings: Notify, message: Message) -> None:
    if not settings.email_to:
        return
    mail = EmailMessage()
    mail["From"], mail["To"] = settings.email_from, ", ".join(settings.email_to)
    mail["Subject"], mail["Date"] = message["subject"], formatdate(localtime=True)
    mail["Message-ID"] = make_msgid(domain=settings.email_from.partition("@")[2])
    mail.set_content(message["text"])
    address, context = (settings.smtp_host, settings.smtp_port), ssl.create_default_context()
    with (
        smtplib.SMTP_SSL(*address, timeout=_TIMEOUT_S, context=context)
        if settings.smtp_security == "tls"
        else smtplib.SMTP(*address, timeout=_TIMEOUT_S)
    ) as server:
        if settings.smtp_security == "starttls":
            server.starttls(context=context)
        if settings.smtp_user:
            server.login(settings.smtp_user, settings.smtp_password.get_secret_value())
        server.send_message(mail)


def post(settings: Notify, message: Message) -> None:
    if settings.webhook:
        body, headers = json.dumps(message).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(settings.webhook.get_secret_value(), body, headers)
        urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S).close()


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, lose the message, and report success."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _is_void(connection: Connection, notice: Notice, row: SeriesRow) -> bool:
    if notice.revision not in (None, row.revision):
        return True
    # Scanners send a localizer with every CT, and nobody waits for its contours.
    beside = exists().where(
        series.c.patient_id == row.patient_id,
        series.c.modality == "CT",
        series.c.code.is_distinct_from(Code.LOCALIZER),
        series.c.received_at > row.received_at - _SAME_VISIT_S,
    )
    routine = notice.revision is not None and row.code == Code.LOCALIZER
    return routine and bool(connection.scalar(select(beside)))
