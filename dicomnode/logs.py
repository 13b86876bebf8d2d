"""One line per event on standard error: JSON, or coloured text on a terminal.

Log series numbers and codes, never patients.
"""

import sys

import structlog


def start_logging() -> None:
    for_people = [structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)]
    for_machines = [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            *(for_people if sys.stderr.isatty() else for_machines),
        ],
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
