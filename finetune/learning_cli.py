"""The `dicomnode-finetune learning` commands."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from dicomnode.cli.console import DEFAULT_CONFIG, AsJson, ConfigFile, show_table

if TYPE_CHECKING:
    from dicomnode.config import Config

app = typer.Typer(
    help="List and accept what the node has learned from its sign-offs.", no_args_is_help=True
)


@app.command("list")
def list_(config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show each candidate, and what has become of it."""
    from dicomnode.admin import learning
    from dicomnode.config import read_written_config

    show_table(learning.list_candidates(read_written_config(config)), as_json)


@app.command()
def show(candidate: int, config: ConfigFile = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show how a candidate and the serving model scored, organ by organ."""
    from dicomnode.admin import learning
    from dicomnode.config import read_written_config

    written = read_written_config(config)
    show_table(learning.list_comparisons(written, candidate), as_json)
    report = learning.report_of(written, candidate)
    if report and not as_json:
        typer.echo(f"Its commissioning report, which holds patient data, is {report}")


@app.command()
def accept(
    candidate: int,
    organ: Annotated[
        list[str] | None, Option(help="Repeat it for several. Default: all that it offers.")
    ] = None,
    config: ConfigFile = DEFAULT_CONFIG,
) -> None:
    """Have the node draw organs as a candidate does."""
    from dicomnode.admin import learning
    from dicomnode.config import read_config, read_written_config
    from finetune.train.branches import take_organs

    acceptance = learning.accept(read_written_config(config), candidate, organ or (), take_organs)
    typer.echo(f"Accepted {', '.join(acceptance.organs)}. The model's hash is {acceptance.digest}.")
    changed = read_config(config)
    if acceptance.digest not in changed.node.commissioned:
        typer.echo("Its results are labelled UNCOM, as are those of the model that it builds on.")
    _reload(changed)


@app.command()
def undo(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Undo the latest acceptance, so that the model before it serves again."""
    from dicomnode.admin import learning
    from dicomnode.config import read_written_config

    written = read_written_config(config)
    typer.echo(f"Undid the acceptance of candidate {learning.undo(written).candidate}.")
    _reload(written)


def _reload(config: "Config") -> None:
    from dicomnode.admin.learning import reload_if_running

    if reload_if_running(config):
        typer.echo("The node has reloaded.")
    else:
        typer.echo("This takes effect when the node starts.")
    if config.node.shared:
        typer.echo("Run `dicomnode reload` on each other host.")
