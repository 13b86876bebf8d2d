"""The `dicomnode` command: every subcommand, and nothing but parsing and printing.

A subcommand imports what it needs only once it runs, so that `status` starts quickly. Its
docstring is its `--help`. To add one, write it in a module here and register it below.
"""

import gc
from typing import Annotated

import typer

from dicomnode.cli import (
    commission,
    console,
    evaluate,
    fetch,
    jobs,
    monitor,
    node,
    patients,
    records,
    segment,
    studies,
    users,
)

app = console.new_app("Contour head-and-neck organs at risk on CT. Review every contour.")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"dicomnode {version('dicomnode')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the release."),
    ] = False,
) -> None:
    # Collecting garbage among the imports would take a quarter of these commands' time.
    if context.invoked_subcommand in ("status", "jobs"):
        gc.disable()


app.command()(node.demo)
app.command()(node.serve)
app.command()(segment.segment)
app.command()(node.init)
app.command()(node.check)
app.command()(node.reload)
app.command()(node.status)
app.command()(jobs.force)
app.command()(records.audit)
app.command()(records.backup)
app.command()(records.restore)
app.command()(evaluate.evaluate)
app.command()(fetch.fetch)
app.command()(commission.commission)
app.command()(patients.sign_off)
app.command()(monitor.monitor)
app.add_typer(jobs.app, name="jobs")
app.add_typer(patients.app, name="patients")
app.add_typer(users.app, name="users")
app.add_typer(studies.app, name="studies")


def main() -> None:
    """Run the command."""
    console.run(app)
