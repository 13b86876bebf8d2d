"""The `studies` commands."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from dicomnode.cli.console import DEFAULT_CONFIG, AsJson, ConfigFile, show_table
from dicomnode.text import printable
from inference.anatomy.names import read_name_map
from inference.errors import Code, Refusal

if TYPE_CHECKING:
    from dicomnode.qa.blinded_review.study import Study

app = typer.Typer(help="Make blinded reviews, and read their results.", no_args_is_help=True)


@app.command()
def create(
    name: Annotated[str, Argument(help="Observers see it, so let it give nothing away.")],
    manual: Annotated[Path, Argument(exists=True, help="Cases contoured by hand, with their CTs.")],
    automatic: Annotated[
        list[str], Argument(metavar="METHOD=FOLDER...", help="Each method's contours of them.")
    ],
    config: ConfigFile = DEFAULT_CONFIG,
    organ: Annotated[list[str] | None, Option(help="Show only this. May be repeated.")] = None,
    questions: Annotated[int, Option(min=1, help="At most so many of each of the 3 kinds.")] = 66,
    names: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Default: the config's name map.")
    ] = None,
) -> None:
    """Make a study that observers take on the web page."""
    from dicomnode.config import read_config
    from dicomnode.jobs.sent_names import configured_renames
    from dicomnode.qa.blinded_review.create import StudyBuilder
    from dicomnode.qa.blinded_review.study import Study
    from dicomnode.store.process_lock import check_user

    settings = read_config(config)
    study = Study(settings.node.data_dir, name)
    name_map = read_name_map(names or settings.adaptation.names)
    name_map = name_map.with_renames(configured_renames(settings, "", None))
    builder = StudyBuilder(name_map.including(organ or []), organ or [])
    check_user(settings.node)
    os.umask(0o077)
    design = builder.create(study, manual, _parse_methods(automatic), questions)
    for note in builder.notes:
        typer.echo(printable(f"Note: {note}"), err=True)
    patients = {question.exhibit.patient for question in design.questions}
    typer.echo(f"Study {name} has {len(design.questions)} questions. Patients: {len(patients)}.")


@app.command("list")
def list_(config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show each study, and how far it has come."""
    from dicomnode.config import read_config
    from dicomnode.qa.blinded_review.study import find_studies

    show_table([one.summary() for one in find_studies(read_config(config).node.data_dir)], as_json)


@app.command()
def results(
    name: str,
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
    csv: Annotated[Path | None, Option(dir_okay=False, help="Write the table here too.")] = None,
) -> None:
    """Show the answers per method, organ and role, with 95% confidence intervals."""
    from dicomnode.qa.blinded_review.results import result_rows
    from dicomnode.text import as_csv

    study = _open_study(config, name)
    rows = result_rows(study.design(), study.sheets())
    show_table(rows, as_json)
    if csv:
        csv.write_bytes(as_csv(rows))


@app.command()
def remove(
    name: str,
    config: ConfigFile = DEFAULT_CONFIG,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Delete a study, with its pictures and answers."""
    if not (folder := _open_study(config, name).folder).exists():
        raise Refusal(Code.INVALID_INPUT, f"There is no study {name}.")
    if not yes:
        typer.confirm(f"Delete study {name} and its answers, for good?", abort=True)
    shutil.rmtree(folder)


def _open_study(config: Path, name: str) -> "Study":
    from dicomnode.config import read_config
    from dicomnode.qa.blinded_review.study import Study

    return Study(read_config(config).node.data_dir, name)


def _parse_methods(arguments: list[str]) -> dict[str, Path]:
    from dicomnode.qa.blinded_review.design import MANUAL

    methods: dict[str, Path] = {}
    for argument in arguments:
        method, _, folder = argument.partition("=")
        path = Path(folder).expanduser()
        if not (method and folder and path.exists()):
            reason = f"{argument}: give a method's name and its contours, as in general=results/."
            raise Refusal(Code.INVALID_INPUT, reason)
        if method in (MANUAL, *methods):
            raise Refusal(Code.INVALID_INPUT, f"The name {method} is taken. Choose another.")
        methods[method] = path
    return methods
