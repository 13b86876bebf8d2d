"""`import-nnunet`: results folders become one model folder, behind the starter's locator."""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date
from pathlib import Path

from finetune.nnunet import catalogue, results
from finetune.nnunet.catalogue import PublishedModel
from finetune.nnunet.results import ImportOptions
from finetune.nnunet.self_test import run_self_test
from inference.errors import Code, Refusal
from inference.model.manifest import (
    FILE_NAME,
    STARTER_MODEL,
    ImportedSegmenter,
    Manifest,
    NnUnetPart,
    TrainingRecord,
    copy_graphs,
    read_manifest,
    write_manifest,
)

NOTICE = "NOTICE.txt"


def check_free(output: Path) -> None:
    """Refuse an output folder that holds a model already."""
    if (output / FILE_NAME).exists():
        raise Refusal(Code.INVALID_INPUT, f"{output} holds a model. Choose another --output.")


def import_model(
    roots: Sequence[Path],
    output: Path,
    name: str,
    options: ImportOptions | None = None,
    *,
    self_test: bool = False,
    say: Callable[[str], None] = lambda _: None,
) -> Manifest:
    """Write one model folder of all the trained configurations in or below `roots`.

    With `self_test`, it is written only if it agrees with the starter on the demo's head.
    """
    check_free(output)
    folders = [folder for root in roots for folder in results.find_configurations(root)]
    published = list(filter(None, map(catalogue.recognise, folders)))
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as temporary:
        draft = Path(temporary)
        say("Converting to ONNX.")
        manifest = _write_model(folders, draft, name, options or ImportOptions())
        for model in published:
            if lacking := sorted(set(model.organ_names) - set(manifest.organ_names)):
                say(f"{model.dataset} has no label for {', '.join(lacking)}.")
        if self_test:
            say("Testing it on the demo's head. On a CPU, that may take many minutes.")
            test = run_self_test(draft)
            # A site's own model may draw what this head lacks. A published one may not.
            test.check(must_show=[model.organ_names for model in published])
            say(str(test))
        for graph in manifest.graphs:
            (draft / graph.file).replace(output / graph.file)
    if published:
        (output / NOTICE).write_text("\n".join(map(_credit, published)))
    write_manifest(output, manifest)
    return manifest


def _write_model(
    folders: Sequence[Path], output: Path, name: str, options: ImportOptions
) -> Manifest:
    starter = read_manifest(STARTER_MODEL)
    parts = []
    for number, folder in enumerate(folders, 1):
        parts.append(_convert(folder, options, output, f"part{number}", starter))
        organ, times = Counter(name for part in parts for name in part.organs).most_common(1)[0]
        if times > 1:
            raise Refusal(
                Code.INVALID_INPUT,
                f"{folder} draws {organ}, as does a model before it. Give only one of them.",
            )
    copy_graphs(starter.locator.graphs, STARTER_MODEL, output)
    manifest = Manifest(
        name=name,
        organs=starter.organs,
        locator=starter.locator,
        segmenter=ImportedSegmenter(parts=tuple(parts)),
        training=TrainingRecord(
            recipe="nnunet",
            data=", ".join(part.source for part in parts),
            cases=max(map(results.training_cases, folders)),
            resolution_mm=starter.training.resolution_mm,
            minutes=0,
            device="unknown",
            finished=date.today(),
        ),
    )
    write_manifest(output, manifest)
    return manifest


def _convert(
    folder: Path, options: ImportOptions, output: Path, prefix: str, starter: Manifest
) -> NnUnetPart:
    """Convert one configuration. A published one is run as its publisher runs it."""
    model = catalogue.recognise(folder)
    if model is None:
        return results.convert(folder, options, output, prefix)
    options = ImportOptions(
        orientation="RAS", folds=[model.publisher.fold], mirroring=False, only=model.organs
    )
    return model.as_served(results.convert(folder, options, output, prefix), starter.organs)


def _credit(model: PublishedModel) -> str:
    """Return the attribution that the licences ask of whoever passes the weights on."""
    publisher = model.publisher
    return (
        f"{model.dataset} is by {publisher.credit}, and was converted to ONNX.\n"
        f"Its open release is {model.url()}\n"
        f"That is under {publisher.licence}: {publisher.licence_url}\n"
    )
