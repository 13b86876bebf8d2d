"""The `dicomnode-finetune` command. PyTorch loads only once a command runs."""

import importlib.util
import os
import signal
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer
from typer import Argument, Option

from dicomnode.cli import console
from dicomnode.cli.console import DEFAULT_CONFIG, AsJson, ConfigFile, TemplatePath
from dicomnode.text import printable
from finetune import learning_cli
from finetune.nnunet import catalogue
from finetune.train.recipes import Recipe
from inference.anatomy.names import plain_name, read_name_map
from inference.model.device import Device
from inference.model.manifest import Manifest
from inference.model.patient_record import DEFAULT_STEPS, AdaptationMethod

app = console.new_app("Train, import and adapt models for dicomnode.")
models = console.new_app("Published models: list them, and add one.")
app.add_typer(models, name="models")
app.add_typer(learning_cli.app, name="learning")

Cases = Annotated[
    list[Path],
    Argument(exists=True, file_okay=False, help="Folders with cases in or below them."),
]
ModelOutput = Annotated[Path, Option(file_okay=False, help="The model folder to write.")]
ModelName = Annotated[str | None, Option(help="Default: the output folder's name.")]
NamesFile = Annotated[
    Path | None, Option(exists=True, dir_okay=False, help="The site's map of ROI names, in TOML.")
]
SelfTest = Annotated[bool, Option(help="Refuse it if it differs from the starter on the demo.")]
Mirror = Annotated[str | None, Option(help="A mirror of the publisher's releases.")]


@app.callback()
def _need_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise typer.BadParameter("PyTorch is not installed. Install the 'finetune' extra.")


@app.command()
def train(
    data: Cases,
    output: Annotated[Path | None, Option(file_okay=False, help="The model folder.")] = None,
    report_only: Annotated[
        bool, Option("--report-only", help="Show the whole report on the cases, and stop.")
    ] = False,
    names: NamesFile = None,
    template: TemplatePath = None,
    curate: Annotated[bool, Option(help="End cord, canal and oesophagus alike.")] = True,
    minutes: Annotated[
        float | None,
        Option(min=0.01, help="Training time, resumed runs included. Default: 60; 4 with --from."),
    ] = None,
    validation: Annotated[
        list[Path] | None, Option(exists=True, help="Other patients' cases, to score the model on.")
    ] = None,
    hold_out: Annotated[
        float, Option(min=0, max=0.9, help="Or: the share of DATA's patients to score it on.")
    ] = 0,
    name: ModelName = None,
    description: Annotated[str, Option(help="What the cases are, for the manifest.")] = "",
    recipe: Annotated[Recipe | None, Option(help="Default: `default`.")] = None,
    parent: Annotated[
        str | None, Option("--from", help='A model folder, or "starter", to teach these organs.')
    ] = None,
    whole: Annotated[
        bool, Option("--whole", help="With --from: train all its weights, not only a new branch.")
    ] = False,
    spacing_mm: Annotated[float | None, Option(min=1, max=6, help="The voxel size.")] = None,
    width: Annotated[
        int | None, Option(min=2, max=128, help="First-level features, or DenseNet's growth rate.")
    ] = None,
    learning_rate: Annotated[float | None, Option(min=1e-6, max=0.1)] = None,
    ensemble: Annotated[bool, Option("--ensemble", help="Five folds, for pseudo-label.")] = False,
    steps: Annotated[
        int | None, Option(min=1, help="Stop by this count instead of by the clock.")
    ] = None,
    max_cases: Annotated[int | None, Option(min=1, help="Train on only so many cases.")] = None,
    pseudo_contours: Annotated[
        Path | None, Option(file_okay=False, help="Write pseudo-contours here, for review.")
    ] = None,
    device: Device = Device.AUTO,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Train a model on contoured cases. Repeat the command to resume."""
    from rich.progress import Progress

    from dicomnode.config import model_folder
    from dicomnode.offline.site_names import read_site_names
    from finetune.data.selection import CaseSources
    from finetune.progress import ProgressDisplay
    from finetune.train import run
    from finetune.train.plan import Overrides

    sources = CaseSources(
        data, validation or (), hold_out, max_cases, read_site_names(names, template)
    )
    if report_only:
        with Progress() as bars:
            sources.select(seed).report(ProgressDisplay(bars))
        return
    if output is None:
        raise typer.BadParameter("Give --output, or --report-only.")
    if pseudo_contours:
        # It will hold patients' CTs.
        pseudo_contours.mkdir(mode=0o700, parents=True, exist_ok=True)
    request = run.TrainingRequest(
        sources=sources,
        output=output,
        name=_model_name(name, output),
        description=description or ", ".join(path.resolve().name for path in data),
        minutes=minutes,
        steps=steps,
        recipe=recipe,
        overrides=Overrides(spacing_mm, width, learning_rate, ensemble),
        parent=Path(model_folder(parent)) if parent else None,
        whole=whole,
        curate=curate,
        pseudo_contours=pseudo_contours,
        device=device,
        seed=seed,
    )
    with Progress() as bars:
        manifest = run.train(request, ProgressDisplay(bars))
    _announce(manifest, output)


@app.command()
def import_nnunet(
    folders: Annotated[
        list[Path],
        Argument(exists=True, file_okay=False, help="nnU-Net v2 or TotalSegmentator results."),
    ],
    output: ModelOutput,
    orientation: Annotated[
        str | None, Option(help="How the training files lay, such as LPS or RAS.")
    ] = None,
    fold: Annotated[list[str] | None, Option(help="Default: every finished fold.")] = None,
    mirroring: Annotated[bool, Option(help="Average over flips, if it trained with them.")] = True,
    names: NamesFile = None,
    name: ModelName = None,
    self_test: SelfTest = True,
) -> None:
    """Make a model folder of trained nnU-Net v2 networks."""
    from finetune.nnunet import importing, results

    choices = results.ImportOptions(read_name_map(names), orientation, fold or (), mirroring)
    manifest = importing.import_model(
        folders, output, _model_name(name, output), choices, self_test=self_test, say=typer.echo
    )
    _announce(manifest, output)


@models.command("list")
def list_models(as_json: AsJson = False) -> None:
    """List the published models, with their licences, sizes and organs."""
    rows = []
    for name, model in catalogue.MODELS.items():
        rows.append(
            {
                "name": name,
                "licence": model.publisher.licence,
                "size": model.size,
                "checked_by": model.checked_by,
                "organs": ", ".join(model.organ_names),
            }
        )
    console.show_table(rows, as_json)
    if not as_json:
        for bundle, members in catalogue.BUNDLES.items():
            typer.echo(f"The name {bundle} stands for {', '.join(members)}.")


@models.command("add")
def add_models(
    names: Annotated[list[str], Argument(help="Names from `models list`.")],
    output: Annotated[Path | None, Option(file_okay=False, help="Default: models/NAME.")] = None,
    url: Mirror = None,
    name: ModelName = None,
    self_test: SelfTest = True,
) -> None:
    """Download published models, and make one model folder of them. Repeat it to resume."""
    chosen = catalogue.choose(names)
    output = output or Path("models", "+".join(names).lower())

    from rich.progress import Progress

    from finetune.nnunet import published
    from finetune.progress import ProgressDisplay

    name = _model_name(name, output)
    with Progress() as bars:
        display = ProgressDisplay(bars)
        manifest = published.add_models(chosen, output, name, url, display, self_test=self_test)
    _announce(manifest, output)


@app.command()
def import_totalsegmentator(
    output: ModelOutput,
    task: Annotated[list[catalogue.Task] | None, Option(help="Default: all.")] = None,
    url: Mirror = None,
    name: ModelName = None,
    self_test: SelfTest = True,
) -> None:
    """Do as `models add totalsegmentator`, or add only some of its tasks."""
    add_models([each.model for each in task or catalogue.Task], output, url, name, self_test)


@app.command()
def adapt(
    case: Annotated[Path, Argument(exists=True, file_okay=False, help="A CT with its contours.")],
    output: Annotated[Path, Option(help="The patient's model folder to write.")],
    model: Annotated[
        str, Option(help="The general model, or this patient's earlier one.")
    ] = "starter",
    method: AdaptationMethod = AdaptationMethod.COMBINED,
    steps: Annotated[int, Option(min=1, help="Of fine-tuning.")] = DEFAULT_STEPS,
    names: Annotated[Path | None, Option(exists=True, help="The site's map of ROI names.")] = None,
    template: TemplatePath = None,
    carry_targets: Annotated[bool, Option("--carry-targets", help="GTV, CTV and PTV too.")] = False,
    device: Device = Device.AUTO,
) -> None:
    """Make a patient's own model of signed-off contours. Repeat the command to resume."""
    from rich.progress import Progress

    from dicomnode.config import model_folder
    from dicomnode.config.template_file import template_or_default
    from dicomnode.offline.site_names import read_site_names
    from finetune.adapt.folders import adapt_case, read_signed

    volume, signed = read_signed(
        case, read_site_names(names, template), carry_targets, template_or_default(template)
    )
    with Progress() as bars:
        task = bars.add_task("Adapting", total=steps)
        before, after = adapt_case(
            volume,
            signed,
            Path(model_folder(model)),
            output,
            device,
            method=method,
            steps=steps,
            report=lambda done: bars.update(task, completed=done),
        )
    typer.echo(f"Wrote {output}, which is patient data. It carries {', '.join(signed.masks)}.")
    if signed.left_out:
        listed = (f"{one.name} ({one.reason})" for one in signed.left_out)
        typer.echo(printable(f"It does not carry {', '.join(listed)}."))
    typer.echo(f"Dice on altered copies of the scan: {after:.3f}; the general model's {before:.3f}")


@app.command()
def serve(config: ConfigFile = DEFAULT_CONFIG) -> None:
    """Run the sidecar, which fine-tunes on each sign-off and, if set to, learns from them all."""
    # Threads inherit both settings, so they come before the imports that start any.
    os.nice(19)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})

    from finetune import sidecar

    sidecar.serve(config)


def _model_name(name: str | None, output: Path) -> str:
    return plain_name(name or output.resolve().name)


def _announce(manifest: Manifest, output: Path) -> None:
    typer.echo(f"Wrote model {manifest.name} ({manifest.digest}) to {output}")
    if manifest.scores and manifest.scores.dice:
        dice = manifest.scores.dice
        for organ, value in {**dice, "Mean Dice": fmean(dice.values())}.items():
            typer.echo(f"{organ:24}{value:.3f}")
    else:
        typer.echo(f"It draws {', '.join(manifest.organ_names)}. It has not been scored.")


def main() -> None:
    """Run the command line."""
    console.run(app)
