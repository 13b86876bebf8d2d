"""`models add`: from names in the catalogue to one model folder."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from finetune.nnunet import download, importing
from finetune.nnunet.catalogue import PublishedModel
from finetune.progress import ProgressDisplay
from inference.model.manifest import Manifest

DOWNLOADS = "downloads"


def add_models(
    models: Mapping[str, PublishedModel],
    output: Path,
    name: str,
    mirror: str | None,
    display: ProgressDisplay,
    *,
    self_test: bool = True,
) -> Manifest:
    """Download, check and import published models.

    The archives stay in the output folder until it is a model, so a second run resumes.
    """
    importing.check_free(output)
    for key, model in models.items():
        publisher = model.publisher
        display.say(
            f"{key}: {model.size}, checked by {model.checked_by}. By {publisher.credit}, "
            f"under {publisher.licence}: {publisher.licence_url}"
        )
    downloads = output / DOWNLOADS
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=downloads) as unpacked:
        archives, folders = [], []
        for key, model in models.items():
            report = display.counter(f"Downloading {key}", model.archive_bytes)
            archives.append(download.fetch(model, mirror, downloads, report))
            folders.append(download.unpack(model, archives[-1], Path(unpacked)))
        manifest = importing.import_model(
            folders, output, name, self_test=self_test, say=display.say
        )
    for archive in archives:
        archive.unlink()
    # It stays if the user keeps other files in it.
    with suppress(OSError):
        downloads.rmdir()
    return manifest
