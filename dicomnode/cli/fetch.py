"""The `fetch` command."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dicomnode.cli.console import DEFAULT_CONFIG, ConfigFile
from dicomnode.fetch.outcome import PatientOutcome, Status
from dicomnode.fetch.request import FetchRequest, Method
from dicomnode.text import printable

EXIT_INCOMPLETE = 1
_DATE_FORMATS = ["%Y-%m-%d"]


def fetch(
    peer: Annotated[str, Option("--from", help="The archive's AE title, as in the config.")],
    output: Annotated[Path, Option(file_okay=False, help="The folder of cases.")],
    patients: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="A CSV file of patient IDs.")
    ] = None,
    column: Annotated[
        str | None, Option(help="The heading of the list's IDs. Default: PatientID or the like.")
    ] = None,
    since: Annotated[
        datetime | None, Option(formats=_DATE_FORMATS, help="The first study date.")
    ] = None,
    until: Annotated[
        datetime | None, Option(formats=_DATE_FORMATS, help="The last study date.")
    ] = None,
    include_unapproved: Annotated[
        bool,
        Option("--include-unapproved", help="Where none is approved, take the latest."),
    ] = False,
    max_rate: Annotated[
        float | None, Option(min=0.1, metavar="MB/S", help="Megabytes a second, at most.")
    ] = None,
    method: Annotated[Method, Option(help="C-MOVE, C-GET, or the first that works.")] = Method.AUTO,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Fetch approved structure sets and their CTs from an archive. Run it again to resume."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from dicomnode.config import read_config
    from dicomnode.fetch.output import REPORT
    from dicomnode.fetch.patient_list import read_patient_list
    from dicomnode.fetch.run import run_fetch

    if not (patients or since):
        raise typer.BadParameter("give --patients, or --since for a range of dates")
    if since and since > (until or datetime.now()):
        raise typer.BadParameter("--since is after --until, or after today")
    listed = None
    if patients:
        patient_list = read_patient_list(patients, column)
        listed = patient_list.patients
        for line in patient_list.lines_without_id:
            typer.echo(f"Warning: line {line} of {patients} has no patient ID.", err=True)
    request = FetchRequest(
        peer,
        output,
        since.date() if since else None,
        until.date() if until else None,
        include_unapproved,
        method,
        max_rate * 1e6 if max_rate else None,
    )
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Patients", total=None)

        def show(outcome: PatientOutcome, total: int) -> None:
            bar.update(task, total=total, advance=1)
            console.print(f"{bar.tasks[0].completed:.0f}/{total} {_describe(outcome)}")

        outcomes = run_fetch(read_config(config), request, listed, show)

    counts = Counter(outcome.status for outcome in outcomes)
    summary = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    typer.echo(f"Patients: {summary or 'none in the range of dates'}. See {output / REPORT}.")
    is_incomplete = counts[Status.FAILED] or (listed and counts[Status.FETCHED] < len(outcomes))
    if is_incomplete or not counts[Status.FETCHED]:
        raise typer.Exit(EXIT_INCOMPLETE)


def _describe(outcome: PatientOutcome) -> str:
    text = f"{outcome.patient_id}: {outcome.status}"
    if outcome.cases:
        text += f"; cases: {len(outcome.cases)}, new: {outcome.new_cases}"
    return printable(f"{text}. {outcome.remarks}".strip())
