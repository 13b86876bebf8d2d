"""`python -m make_starter OPENKBP FINE_MASKS WORK OUTPUT`"""

from pathlib import Path
from typing import Annotated

import typer

from make_starter import model
from make_starter.demo_head import write_demo_head
from make_starter.sources import Sources
from make_starter.store import Store
from make_starter.training_data import TrainingData

Folder = Annotated[Path, typer.Argument(exists=True, file_okay=False)]


def main(
    openkbp: Folder,
    fine_masks: Folder,
    work: Path,
    output: Path,
    only: Annotated[
        list[str] | None, typer.Option(help=f"Just train: {', '.join(model.PLANS)}.")
    ] = None,
    parent: Annotated[
        Path | None,
        typer.Option("--from", exists=True, help="Start from the model of an earlier build."),
    ] = None,
    demo_head: Annotated[Path | None, typer.Option(help="Write the demo's head here too.")] = None,
) -> None:
    """Make the labels, train the networks, and write the model. Run it again to resume."""
    if unknown := set(only or ()) - model.PLANS.keys():
        raise typer.BadParameter(f"There is no network called {min(unknown)}.")
    if parent and parent.resolve() == output.resolve():
        raise typer.BadParameter("The output must be another folder than that of --from.")
    data = TrainingData(Sources(openkbp, fine_masks), Store(work.resolve()), parent)
    if demo_head:
        write_demo_head(data, demo_head)
    for name in only or ():
        model.train(data, model.PLANS[name])
    if not only:
        typer.echo(f"Wrote {model.write_model(data, output).digest} to {output}")


if __name__ == "__main__":
    typer.run(main)
