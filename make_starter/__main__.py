"""`python -m make_starter OPENKBP FINE_MASKS WORK OUTPUT`"""

from pathlib import Path
from typing import Annotated

import typer

from inference.model import manifest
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
        list[str] | None,
        typer.Option(help=f"Just train, in this round: {', '.join(model.PLANS)}."),
    ] = None,
    parent: Annotated[
        Path | None,
        typer.Option("--from", exists=True, help="Take this model in place of the first round's."),
    ] = None,
    demo_head: Annotated[Path | None, typer.Option(help="Write the demo's head here too.")] = None,
) -> None:
    """Make the labels and train the networks, in two rounds. Run it again to resume."""
    if unknown := set(only or ()) - model.PLANS.keys():
        raise typer.BadParameter(f"There is no network called {min(unknown)}.")
    if parent and parent.resolve() == output.resolve():
        raise typer.BadParameter("The output must be another folder than that of --from.")
    sources, work = Sources(openkbp, fine_masks), work.resolve()
    first_model = parent or work / "first-model"
    rounds = {output: TrainingData(sources, Store(work / "second-round"), first_model)}
    if not parent and not (first_model / manifest.FILE_NAME).exists():
        rounds = {first_model: TrainingData(sources, Store(work / "first-round")), **rounds}
    for folder, data in rounds.items():
        if only:
            for name in only:
                model.train(data, model.PLANS[name])
            return
        typer.echo(f"Wrote {model.write_model(data, folder).digest} to {folder}")
    if demo_head:
        write_demo_head(rounds[output], demo_head)


if __name__ == "__main__":
    typer.run(main)
