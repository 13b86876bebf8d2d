"""The `dicomnode` command. Each subcommand imports what it needs, so that `status` is quick."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dicomnode import console
from dicomnode.console import DEFAULT_CONFIG, AsJson, ConfigFile
from dicomnode.evaluation.command import evaluate
from dicomnode.signoff import commands
from inference.device import Device
from inference.refusal import Refusal

app = console.new_app("Contour head-and-neck organs at risk on CT. Review every contour.")

Models = Annotated[
    list[str] | None,
    Option(help='A model folder, or "starter" (the default). Repeat it to add the organs of more.'),
]


@app.command()
def demo(
    ct_folder: Annotated[
        Path | None, Argument(exists=True, file_okay=False, help="Default: an average head.")
    ] = None,
    output: Annotated[Path, Option(help="Where the results go.")] = Path("dicomnode-demo"),
) -> None:
    """Start a node and a stand-in TPS, send a CT, and draw what comes back."""
    from dicomnode.demo.run import run_demo

    run_demo(ct_folder, output, typer.echo)


@app.command()
def serve(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Run the node until SIGTERM or Ctrl-C."""
    from dicomnode.config import read_config

    settings = read_config(config)

    from dicomnode.serve import serve

    serve(settings)


@app.command()
def status(
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
    limit: Annotated[int, Option(min=0, max=10**6, help="How many series to list.")] = 20,
    patients: Annotated[bool, Option("--patients", help="Show patient IDs.")] = False,
) -> None:
    """Show the node and its recent series. Exits with 0 if up, 1 if degraded, 2 if down."""
    from dicomnode.config import read_config
    from dicomnode.status import Health, describe, read_status

    report = read_status(read_config(config), limit, patients)
    typer.echo(json.dumps(report, indent=2) if as_json else describe(report))
    raise typer.Exit(Health[report["health"].upper()])


@app.command()
def force(
    series: Annotated[str, Argument(help="Its number in `status`, or its Series Instance UID.")],
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Contour and send a held, waiting or failed series as it is, or send its result again."""
    from dicomnode.config import read_config
    from dicomnode.force import force

    number = force(read_config(config), series.strip())
    typer.echo(f"Series {number} is queued. `dicomnode status` shows what becomes of it.")


@app.command()
def segment(
    source: Annotated[
        Path,
        Argument(
            metavar="INPUT", exists=True, help="A DICOM folder, NIfTI file or folder of cases."
        ),
    ],
    output: Annotated[Path, Option(help="A .dcm file for an RTSTRUCT, or a folder for masks.")],
    model: Models = None,
    device: Device = Device.AUTO,
    force: Annotated[
        bool, Option("--force", help="Accept holes, cone-beam CT and the like.")
    ] = False,
) -> None:
    """Contour files, without a node."""
    from dicomnode.config import model_folder
    from dicomnode.scans import find_scans
    from dicomnode.segment import open_model, segment_scans

    scans = find_scans(source)
    panel = open_model([Path(model_folder(name)) for name in model or ["starter"]], device)
    why = f" ({panel.why_not_gpu})" if panel.why_not_gpu else ""
    typer.echo(f"Model {panel.name} on {panel.device}{why}")
    # A lone DICOM CT in a subfolder is one export, not a folder of cases.
    by_case = len(scans) > 1 or isinstance(scans[0].source, Path)
    refused = False
    for outcome in segment_scans(scans, output, panel, force=force, by_case=by_case):
        if isinstance(outcome.result, Refusal):
            refused = True
            typer.echo(f"Error: {source / outcome.case}: {outcome.result}", err=True)
        else:
            notes = [f"{len(outcome.result.masks)} structures", *outcome.result.messages]
            typer.echo(f"Wrote {outcome.written}: {'; '.join(notes)}")
    raise typer.Exit(console.EXIT_REFUSED if refused else 0)


app.command()(evaluate)
app.command()(commands.sign_off)
app.add_typer(commands.patients, name="patients")


def main() -> None:
    console.run(app)
