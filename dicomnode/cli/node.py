"""The commands that set up, run and watch a node."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dicomnode.cli.console import (
    DEFAULT_CONFIG,
    AsJson,
    ConfigFile,
    Limit,
    ShowPatients,
)
from dicomnode.text import printable


def init(
    config: ConfigFile = DEFAULT_CONFIG,
    tps: Annotated[str, Option(help="The planning system, AE@HOST:PORT.")] = "TPS@127.0.0.1:11113",
    scanner: Annotated[
        str | None, Option(help="A scanner whose results go there, AE@HOST.")
    ] = None,
    ae_title: Annotated[str, Option(help="The node's own.")] = "DICOMNODE",
    host: Annotated[str | None, Option(help="Default: all, if a peer is on another host.")] = None,
    port: int = 11112,
    data_dir: Annotated[
        Path | None, Option(help="Default: /var/lib/dicomnode, or `data` beside another --config.")
    ] = None,
    template: Annotated[
        bool, Option("--template", help="Use the TG-263 head-and-neck template.")
    ] = False,
) -> None:
    """Write a first config, with every key explained, and a structure template beside it."""
    from dicomnode.config.initial import write_initial_config

    if data_dir:
        folder = str(data_dir.absolute())
    elif config == DEFAULT_CONFIG:
        folder = "/var/lib/dicomnode"
    else:
        folder = "data"
    node: dict[str, object] = {"ae_title": ae_title, "port": port, "data_dir": folder}
    written = write_initial_config(config, node, host, tps, scanner, use_template=template)
    typer.echo(f"Wrote {config}. Read it through, then run `dicomnode check --config {config}`.")
    if template:
        typer.echo(f"It sends the structures of {written}. Fit that to your protocol.")
    else:
        typer.echo(
            f"For PRVs, unions and empty targets too, fit {written} to your protocol, "
            "and uncomment `template` under [node]."
        )


def check(
    config: ConfigFile = DEFAULT_CONFIG,
    notify: Annotated[bool, Option("--notify", help="Send a test email and webhook.")] = False,
    benchmark: Annotated[
        bool, Option("--benchmark", help="Compare each model's masks with the CPU's, and time it.")
    ] = False,
) -> None:
    """Test config, disk, database, GPU, models and every peer. Exits with 1 if any fails."""
    from dicomnode.admin.preflight import check_all
    from dicomnode.config import Role, read_config
    from dicomnode.config.check_models import config_warnings

    settings = read_config(config)
    failed = False
    for result in check_all(settings, notify=notify, benchmark=benchmark):
        failed |= not result.passed
        mark = "ok" if result.passed else "FAIL"
        lines = f"{mark:5}{result.subject}: {result.detail}".split("\n")
        typer.echo("\n     ".join(map(printable, lines)))
        if result.subject == "config" and result.passed and Role.WORKER in settings.node.roles:
            for warning in config_warnings(settings):
                typer.echo(printable(f"warn {warning}"))
    raise typer.Exit(failed)


def demo(
    ct_folder: Annotated[
        Path | None, Argument(exists=True, file_okay=False, help="Default: an average head.")
    ] = None,
    output: Annotated[Path, Option(help="Where the results go.")] = Path("dicomnode-demo"),
) -> None:
    """Start a node and a stand-in TPS, send a CT, and draw what comes back."""
    from dicomnode.demo.run import run_demo

    if ct_folder:
        os.umask(0o077)
    run_demo(ct_folder, output, typer.echo)


def serve(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Run the node until SIGTERM or Ctrl-C."""
    from dicomnode.service.serve import serve

    serve(config)


def reload(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Make the running node follow its changed config. No association is dropped."""
    from dicomnode.admin.reload import reload_node
    from dicomnode.config import read_config

    reload_node(read_config(config).node)
    typer.echo("Reloaded.")


def status(
    config: ConfigFile = DEFAULT_CONFIG,
    as_json: AsJson = False,
    limit: Limit = 20,
    patients: ShowPatients = False,
) -> None:
    """Show the node and its recent series. Exits with 0 if up, 1 if degraded, 2 if down."""
    from dicomnode.admin.status import Health, read_status
    from dicomnode.cli.status_text import describe
    from dicomnode.config import read_config

    report = read_status(read_config(config, quick=True), limit, patients)
    typer.echo(json.dumps(report, indent=2) if as_json else describe(report))
    raise typer.Exit(Health[report["health"].upper()])
